// Formats that browsers and phones record in, which only the browser can decode.
const BROWSER_FORMATS = /\.(webm|weba|m4a|mp4|aac)$/i;
const WAV_RATE = 24000;

async function toWav(blob) {
  const context = new OfflineAudioContext(1, 1, WAV_RATE);
  const audio = await context.decodeAudioData(await blob.arrayBuffer()).catch(() => {
    throw new Error("the browser finds no audio in this recording.");
  });
  const channels = Array.from({ length: audio.numberOfChannels }, (_, n) => audio.getChannelData(n));
  const pcm = Int16Array.from(channels[0], (_, frame) => {
    const mean = channels.reduce((sum, channel) => sum + channel[frame], 0) / channels.length;
    return 32767 * Math.max(-1, Math.min(1, mean));
  });
  const u16 = (...values) => new Uint16Array(values), u32 = (...values) => new Uint32Array(values);
  const format = [u32(16), u16(1, 1), u32(WAV_RATE, 2 * WAV_RATE), u16(2, 16)]; // PCM, mono, 16 bits
  const parts = ["RIFF", u32(36 + pcm.byteLength), "WAVEfmt ", ...format, "data", u32(pcm.byteLength), pcm];
  return new File(parts, "recording.wav", { type: "audio/wav" });
}

async function post(path, options) {
  const response = await fetch(path, { method: "POST", ...options }).catch(() => {
    throw new Error("the server does not answer. Is it still running?");
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

function play(section, blob) {
  const player = section.querySelector("audio");
  URL.revokeObjectURL(player.src);
  if (blob) player.src = URL.createObjectURL(blob);
  else player.removeAttribute("src");
}

// Shows the text that `work` returns, or why it failed.
async function show(section, work) {
  const output = section.querySelector("output");
  const controls = section.querySelectorAll("button, [type=file]");
  const set = (className, textContent) => {
    Object.assign(output, { className, textContent });
    for (const control of controls) control.disabled = className === "busy";
  };
  play(section, null);
  set("busy", "Working…");
  try {
    set("", await work());
  } catch (error) {
    set("error", error.message);
  }
}

function setUpListening(section) {
  const button = section.querySelector("#record"), chooser = section.querySelector("#file");
  const limit = section.dataset.maxUploadMb;
  let recorder = null;

  const transcribe = (blob) => show(section, async () => {
    const file = !blob.name || BROWSER_FORMATS.test(blob.name) ? await toWav(blob) : blob;
    if (file.size > limit * 2 ** 20) throw new Error(`the recording is larger than the limit of ${limit} MB.`);
    play(section, file);
    const body = new FormData(section.querySelector("form"));
    body.set("file", file);
    const { text } = await (await post("v1/audio/transcriptions", { body })).json();
    return text || "(no words)";
  });

  async function startRecording() {
    if (!navigator.mediaDevices) throw new Error("browsers record only on localhost or over HTTPS. Upload a file.");
    // Models learn from speech that no such filter has touched.
    const audio = { echoCancellation: false, noiseSuppression: false };
    const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      throw new Error(`the microphone cannot be used (${error.message}). Allow it, or upload a file.`);
    });
    recorder = new MediaRecorder(stream);
    recorder.ondataavailable = ({ data }) => {
      for (const track of stream.getTracks()) track.stop();
      recorder = null;
      Object.assign(button, { className: "", textContent: "Record" });
      transcribe(data);
    };
    recorder.start();
    Object.assign(button, { className: "recording", textContent: "Stop" });
    return "";
  }

  button.onclick = () => (recorder ? recorder.stop() : show(section, startRecording));
  // Emptied, so that the same file can be chosen again, say in another language.
  chooser.onclick = () => (chooser.value = "");
  chooser.onchange = () => chooser.files.length && transcribe(chooser.files[0]);
}

function setUpSpeaking(section) {
  section.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    const body = JSON.stringify({ ...Object.fromEntries(new FormData(event.target)), response_format: "wav" });
    show(section, async () => {
      const headers = { "Content-Type": "application/json" };
      play(section, await (await post("v1/audio/speech", { body, headers })).blob());
      return "";
    });
  };
}

document.querySelectorAll("#listen").forEach(setUpListening);
document.querySelectorAll("#speak").forEach(setUpSpeaking);
