// The server keeps nothing, so each request holds the whole conversation.
function setUpChat(section) {
  const [log, question, chooser, player, send, restart] = parts(section, "#log", "#question", "[type=file]", "#clip", "#send", "#restart");
  const show = presenter(section);
  let messages = [], clip = null;

  function attach(file) {
    load(player, (clip = file));
    if (!file) chooser.value = "";
    restart.hidden = !file && !messages.length;
  }

  async function answer(signal) {
    const file = clip, text = question.value.trim(), content = [];
    if (!file && !text) return ["note", "Record or choose a clip, or type a question."];
    checkSize(section, file?.size, "the clip");
    if (file) content.push({ type: "input_audio", input_audio: { data: await base64(file) } });
    if (text) content.push({ type: "text", text });
    const asked = [...messages, { role: "user", content }];
    const body = JSON.stringify({ messages: asked, stream: true });
    checkSize(section, body.length, "the conversation");

    const heard = file ? [element("audio", { controls: true, src: URL.createObjectURL(file) })] : [];
    const mine = element("li", { className: "user", dir: "auto" }, ...heard, text);
    const reply = element("li", { className: "assistant", dir: "auto" });
    log.append(mine, reply);
    question.readOnly = true;
    const options = { method: "POST", body, signal, headers: { "Content-Type": "application/json" } };
    try {
      for await (const { choices: [choice] } of events("v1/chat/completions", options)) {
        reply.append(choice.delta.content ?? "");
        if (!choice.finish_reason) continue;
        messages = [...asked, { role: "assistant", content: reply.textContent }];
        question.value = "";
        attach(clip === file ? null : clip);
        return choice.finish_reason === "length" ? ["note", "The answer was cut off."] : ["", ""];
      }
    } catch (error) {
      mine.remove(); // The question and its clip are still in the form.
      reply.remove();
      throw error;
    } finally {
      question.readOnly = false;
    }
  }

  section.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    if (!isBusy(send) && !section.querySelector(".recording")) show(answer);
  };
  restart.onclick = () => show(async () => {
    for (const old of log.querySelectorAll("audio")) load(old, null);
    log.replaceChildren();
    messages = [];
    attach(null);
    question.focus();
    return ["", ""];
  });
  setUpMicrophone(section, show, attach, () => attach(null));
}
