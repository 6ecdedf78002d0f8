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
      const speech = await (await ask("v1/audio/speech", "audio/", { method: "POST", body, headers, signal })).blob().catch(lost);
      player.autoplay = !recorder; // The microphone would hear it.
      load(player, speech);
      return ["", ""];
    });
  };
}
