// An hour fits the default upload limit.
const RECORDING_BITS_PER_SECOND = 48000;

let recorder = null;

// A section's Record button and file chooser. `take(file, isRecorded)` gets each clip.
// `started(stream)` may return a function, which is called when the recording ends.
function setUpMicrophone(section, show, take, started) {
  const [button, chooser, elapsed] = parts(section, ".record", "[type=file]", "[role=timer]");

  function showRecording(isOn) {
    button.classList.toggle("recording", isOn);
    button.textContent = isOn ? "Stop" : "Record";
    chooser.disabled = isOn;
    elapsed.hidden = !isOn;
  }

  async function startRecording() {
    if (recorder) throw new Error("another recording is running. Stop that one first.");
    if (!navigator.mediaDevices) throw new Error("browsers record only on localhost or over HTTPS. Upload a file.");
    for (const playing of document.querySelectorAll("audio")) playing.pause();
    // Models learn from speech that no such filter has touched.
    const audio = { echoCancellation: false, noiseSuppression: false };
    const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      throw new Error(`the microphone cannot be used (${error.message}). Allow it, or upload a file.`);
    });
    recorder = new MediaRecorder(stream, { audioBitsPerSecond: RECORDING_BITS_PER_SECOND });
    recorder.start();
    const since = performance.now(), ended = started(stream);
    const tick = () => (elapsed.textContent = `Recording: ${Math.floor((performance.now() - since) / 1000)} s`);
    const clock = setInterval(tick, 250);
    recorder.ondataavailable = ({ data }) => {
      clearInterval(clock);
      ended?.();
      for (const track of stream.getTracks()) track.stop();
      recorder = null;
      showRecording(false);
      take(new File([data], `recording.${/\/(\w+)/.exec(data.type)?.[1] ?? "webm"}`, { type: data.type }), true);
    };
    chooser.value = "";
    tick();
    showRecording(true);
    return ["", ""];
  }

  button.onclick = () => {
    if (button.matches(".recording")) recorder.stop();
    else if (!isBusy(button)) show(startRecording);
  };
  // Emptied, so that a file can be chosen again once it has changed.
  chooser.onclick = () => (chooser.value = "");
  chooser.onchange = () => chooser.files.length && take(chooser.files[0], false);
}
