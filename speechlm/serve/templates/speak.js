function setUpSpeaking(section) {
  const show = presenter(section), player = section.querySelector("audio");
  let sent = null;
  section.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(event.target)), sample = section.querySelector("#voice-sample")?.files[0];
    const asked = JSON.stringify([fields, sample?.name]);
    if (asked === sent && isBusy(section.querySelector("button"))) return;
    sent = asked;
    load(player, null);
    show(async (signal) => {
      if (sample) {
        checkSize(section, (sample.size * 4) / 3, "the recording, as it is sent,");
        Object.assign(fields, { voice: null, voice_sample: await base64(sample) });
      }
      // The one format that always states its length, which the player needs.
      const body = JSON.stringify({ ...fields, response_format: "flac" });
      const headers = { "Content-Type": "application/json" };
      const speech = await (await ask("v1/audio/speech", "audio/", { method: "POST", body, headers, signal })).blob().catch(lost);
      player.autoplay = !recorder; // The microphone would hear it.
      load(player, speech);
      return ["", ""];
    });
  };
}
