// The key lives only here: another program may be the next to have this address, and its storage.
let key = null;

function lost() {
  throw new Error("the server does not answer. Is it still running?");
}

// The response, if it is a success of the media type `expected`. A proxy's pages are neither.
async function ask(path, expected, options = {}) {
  const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...options.headers };
  const response = await fetch(path, { ...options, headers }).catch(lost);
  if (response.ok && response.headers.get("Content-Type")?.startsWith(expected)) return response;
  const refusal = await response.json().catch(() => null);
  const status = `${response.status} ${response.statusText}`.trim();
  const message = response.status === 401 && refusal ? "the key is wrong." : refusal?.error?.message;
  throw new Error(message ?? `something other than the server, such as a proxy, answered with status ${status}.`);
}

// The server-sent events of a request. The caller stops at the last, so their end is a failure.
async function* events(path, options) {
  const reader = (await ask(path, "text/event-stream", options)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
    const lines = (rest + value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function checkSize(section, bytes, what) {
  const limit = section.dataset.maxUploadMb;
  if (bytes > limit * 2 ** 20) throw new Error(`${what} is larger than the limit of ${limit} MB.`);
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.lastIndexOf(",") + 1));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

const parts = (section, ...selectors) => selectors.map((selector) => section.querySelector(selector));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function load(player, blob) {
  URL.revokeObjectURL(player.src);
  if (blob) player.src = URL.createObjectURL(blob);
  else player.removeAttribute("src");
  player.hidden = false;
  player.load(); // Without its source, a clip would play on.
}

// Returns a function that runs `work` and shows the [kind, content] that it gives, or why it failed.
// Newer work takes the place of older.
function presenter(section) {
  const output = section.querySelector("output");
  let latest = null;
  const set = (className, content) => {
    output.className = className;
    output.replaceChildren(content);
    // A disabled button would lose the keyboard's focus.
    for (const button of section.querySelectorAll("button:not(#restart)")) button.ariaDisabled = className === "busy";
  };
  return async (work) => {
    latest?.abort();
    const { signal } = (latest = new AbortController());
    set("busy", "Working…");
    const shown = await work(signal).catch((error) => ["error", `Failed: ${error.message}`]);
    if (!signal.aborted) set(...shown);
  };
}

const isBusy = (button) => button.ariaDisabled === "true";
