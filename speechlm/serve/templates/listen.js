function setUpListening(section) {
  const [player, growing, trouble, kept, again, save] = parts(section, "audio", "#growing", "#trouble", "#kept", "#again", "#save");
  const show = presenter(section);

  // Words that are not final: those of the microphone, or of an answer that is on its way.
  // Only the newest source may write, and the earlier words stay until it does.
  let source = null;
  function newSource() {
    const own = (source = element("span"));
    return (text) => {
      if (source !== own) return;
      own.append(text);
      if (!own.isConnected) growing.replaceChildren(own);
      growing.scrollTop = growing.scrollHeight;
    };
  }

  function offerSubtitles(subtitles, name) {
    for (const link of parts(section, "#srt", "#vtt")) {
      URL.revokeObjectURL(link.href);
      link.hidden = !subtitles;
      if (!subtitles) continue;
      link.href = URL.createObjectURL(new Blob([subtitles[link.id]], { type: link.type }));
      link.download = `${name.replace(/\.[^.]*$/, "")}.${link.id}`;
    }
  }

  // Whatever becomes of the request, the recording can be heard, sent again and saved.
  function take(file, isRecorded) {
    load(player, file);
    Object.assign(save, { href: player.src, download: file.name, hidden: !isRecorded });
    kept.hidden = false;
    if (!isRecorded) growing.replaceChildren();
    const send = () => show((signal) => transcribe(file, signal));
    again.onclick = () => void (isBusy(again) || send());
    send();
  }

  async function transcribe(file, signal) {
    offerSubtitles(null);
    trouble.textContent = "";
    const write = newSource();
    checkSize(section, file.size, "the recording");
    const body = new FormData(section.querySelector("form"));
    body.set("file", file);
    body.set("stream", true);
    body.set("response_format", "verbose_json");
    body.set("timestamp_granularities[]", "word");
    body.set("include[]", "subtitles");
    for await (const event of events("v1/audio/transcriptions", { method: "POST", body, signal })) {
      if (event.type === "transcript.text.delta") write(event.delta);
      if (event.type !== "transcript.text.done") continue;
      growing.replaceChildren();
      if (event.warning) trouble.textContent = `Some words may be missing: ${event.warning}`;
      if (!event.text) return ["note", "No words were heard."];
      offerSubtitles(event.subtitles, file.name);
      return ["", timedText(event, player)];
    }
  }

  setUpMicrophone(section, show, take, (stream) => {
    load(player, null);
    kept.hidden = true;
    growing.textContent = trouble.textContent = "";
    if (!("live" in section.dataset)) return null;
    const write = newSource(), own = source;
    return listenLive(stream, (word) => write(`${word} `), (why) => {
      if (source === own) trouble.textContent = `No live words: ${why} The recording goes on.`;
    });
  });
  player.onerror = () => (player.hidden = true); // The server reads formats that no browser plays.
}
