// An hour fits the default upload limit.
const RECORDING_BITS_PER_SECOND = 48000;

// The key lives only here: another program may be the next to have this address, and its storage.
const credentials = {};
let recorder = null;

// The answer, if it is a success of the media type `expected`. A proxy's pages are neither.
async function ask(path, expected, options = {}) {
  const lost = () => {
    throw new Error("the server does not answer. Is it still running?");
  };
  const headers = { ...credentials, ...options.headers };
  const response = await fetch(path, { ...options, headers }).catch(lost);
  const body = await response.blob().catch(lost);
  if (response.ok && body.type.startsWith(expected)) return body;
  const refusal = await new Response(body).json().catch(() => null);
  const status = `${response.status} ${response.statusText}`.trim();
  const message = response.status === 401 && refusal ? "the key is wrong." : refusal?.error?.message;
  throw new Error(message ?? `something other than the server, such as a proxy, answered with status ${status}.`);
}

function load(player, blob) {
  URL.revokeObjectURL(player.src);
  if (blob) player.src = URL.createObjectURL(blob);
  else player.removeAttribute("src");
  player.hidden = false;
  player.load(); // Without its source, a clip would play on.
}

// Returns a function that runs `work` and shows the [kind, text] that it gives, or why it failed.
// Newer work takes the place of older.
function presenter(section) {
  const output = section.querySelector("output");
  let latest = null;
  const set = (className, textContent) => {
    Object.assign(output, { className, textContent });
    // A disabled button would lose the keyboard's focus.
    for (const button of section.querySelectorAll("button")) button.ariaDisabled = className === "busy";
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

function setUpListening(section) {
  const [button, chooser, player, elapsed, kept, again, save] = [
    "#record", "#file", "audio", "#elapsed", "#kept", "#again", "#save",
  ].map((selector) => section.querySelector(selector));
  const show = presenter(section), limit = section.dataset.maxUploadMb;

  // Whatever becomes of the request, the recording can be heard, sent again and saved.
  function take(file, isRecorded) {
    load(player, file);
    Object.assign(save, { href: player.src, download: file.name, hidden: !isRecorded });
    kept.hidden = false;
    const send = () => show((signal) => transcribe(file, signal));
    again.onclick = () => void (isBusy(again) || send());
    send();
  }

  async function transcribe(file, signal) {
    if (file.size > limit * 2 ** 20) throw new Error(`the recording is larger than the limit of ${limit} MB.`);
    const body = new FormData(section.querySelector("form"));
    body.set("file", file);
    const answer = await ask("v1/audio/transcriptions", "application/json", { method: "POST", body, signal });
    const { text } = JSON.parse(await answer.text());
    if (typeof text !== "string") throw new Error("the answer holds no transcript.");
    return text ? ["", text] : ["note", "No words were heard."];
  }

  function showRecording(isOn) {
    Object.assign(button, { className: isOn ? "recording" : "", textContent: isOn ? "Stop" : "Record" });
    chooser.disabled = isOn;
    elapsed.hidden = !isOn;
  }

  async function startRecording() {
    if (!navigator.mediaDevices) throw new Error("browsers record only on localhost or over HTTPS. Upload a file.");
    for (const playing of document.querySelectorAll("audio")) playing.pause();
    // Models learn from speech that no such filter has touched.
    const audio = { echoCancellation: false, noiseSuppression: false };
    const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      throw new Error(`the microphone cannot be used (${error.message}). Allow it, or upload a file.`);
    });
    recorder = new MediaRecorder(stream, { audioBitsPerSecond: RECORDING_BITS_PER_SECOND });
    recorder.start();
    const started = performance.now();
    const tick = () => (elapsed.textContent = `Recording: ${Math.floor((performance.now() - started) / 1000)} s`);
    const clock = setInterval(tick, 250);
    recorder.ondataavailable = ({ data }) => {
      clearInterval(clock);
      for (const track of stream.getTracks()) track.stop();
      recorder = null;
      showRecording(false);
      take(new File([data], `recording.${/\/(\w+)/.exec(data.type)?.[1] ?? "webm"}`, { type: data.type }), true);
    };
    load(player, null);
    kept.hidden = true;
    chooser.value = "";
    tick();
    showRecording(true);
    return ["", ""];
  }

  button.onclick = () => {
    if (recorder) recorder.stop();
    else if (!isBusy(button)) show(startRecording);
  };
  // Emptied, so that a file can be chosen again once it has changed.
  chooser.onclick = () => (chooser.value = "");
  chooser.onchange = () => chooser.files.length && take(chooser.files[0], false);
  player.onerror = () => (player.hidden = true); // The server reads formats that no browser plays.
}

function setUpSpeaking(section) {
  const show = presenter(section), player = section.querySelector("audio");
  let sent = null;
  section.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    const body = JSON.stringify({ ...Object.fromEntries(new FormData(event.target)), response_format: "wav" });
    if (body === sent && isBusy(section.querySelector("button"))) return;
    sent = body;
    load(player, null);
    show(async (signal) => {
      const headers = { "Content-Type": "application/json" };
      const speech = await ask("v1/audio/speech", "audio/", { method: "POST", body, headers, signal });
      player.autoplay = !recorder; // The microphone would hear it.
      load(player, speech);
      return ["", ""];
    });
  };
}

function setUpUnlocking(section) {
  const show = presenter(section);
  section.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    // No key has other characters, and fetch would refuse some of them.
    credentials.Authorization = `Bearer ${section.querySelector("#key").value.trim().replace(/[^ -~]/g, "\u00ff")}`;
    show(async () => {
      await ask("v1/models", "application/json");
      const html = await (await ask("./", "text/html")).text();
      const page = new DOMParser().parseFromString(html, "text/html");
      document.title = page.title;
      document.querySelector("main").replaceWith(document.importNode(page.querySelector("main"), true));
      document.querySelector("h1").focus();
      setUp();
      return ["", ""];
    });
  };
}

function setUp() {
  document.querySelectorAll("#unlock").forEach(setUpUnlocking);
  document.querySelectorAll("#listen").forEach(setUpListening);
  document.querySelectorAll("#speak").forEach(setUpSpeaking);
}

setUp();
