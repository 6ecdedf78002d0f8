// It runs on the browser's audio thread, and posts 16-bit samples about twenty times a second.
const SAMPLER = `registerProcessor("sampler", class extends AudioWorkletProcessor {
  samples = [];
  process([[channel = []]]) {
    for (const sample of channel) this.samples.push(Math.max(-1, Math.min(1, sample)) * 32767);
    if (this.samples.length >= sampleRate / 20) this.port.postMessage(Int16Array.from(this.samples.splice(0)));
    return true;
  }
});`;

// Sends a microphone's stream to the server, until the function that it returns is called.
function listenLive(stream, onWord, onFailure) {
  const context = new AudioContext();
  const address = new URL(`v1/audio/live?sample_rate=${context.sampleRate}`, location.href);
  address.protocol = address.protocol.replace("http", "ws");
  const hex = [...(key ?? "")].map((letter) => letter.charCodeAt(0).toString(16)).join("");
  const socket = new WebSocket(address, key ? ["speechlm", `bearer.${hex}`] : ["speechlm"]);
  const opened = new Promise((resolve) => (socket.onopen = resolve));
  const send = (data) => opened.then(() => socket.readyState === WebSocket.OPEN && socket.send(data));
  const stop = () => void (context.state === "closed" || context.close());

  // A browser does not tell a page why a WebSocket was refused.
  let failure = "the server is busy, or does not answer.";
  socket.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "word") onWord(event.word);
    else failure = event.error?.message;
  };
  socket.onclose = () => {
    stop();
    if (failure) onFailure(failure);
  };

  setTimeout(() => {
    if (context.state !== "suspended") return;
    failure = "the browser runs no audio. Firefox needs a loudspeaker or headphones for that.";
    socket.close();
  }, 10000);

  context.audioWorklet.addModule(`data:text/javascript,${encodeURIComponent(SAMPLER)}`).then(() => {
    if (context.state === "closed") return;
    const mono = { channelCount: 1, channelCountMode: "explicit" };
    const sampler = new AudioWorkletNode(context, "sampler", mono);
    sampler.port.onmessage = ({ data }) => send(data);
    context.createMediaStreamSource(stream).connect(sampler).connect(context.destination);
  }).catch((error) => context.state === "closed" || onFailure(error.message));

  return () => {
    stop();
    send("finish");
  };
}
