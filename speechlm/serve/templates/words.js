const clockTime = (seconds) => new Date(seconds * 1000).toISOString().slice(seconds < 3600 ? 14 : 11, 19);

// A transcript in which a click on a word plays from there. So does Enter; the arrow keys move.
function timedText({ text, words }, player) {
  const whole = element("span", { className: text.length > 200 ? "long" : "" }), timed = [];
  let position = 0, lit = null;
  for (const { word, start, end } of words) {
    const found = text.indexOf(word, position);
    if (found < 0) continue;
    const node = element("span", { className: "word", role: "button", tabIndex: timed.length ? -1 : 0 }, word);
    const number = timed.push({ node, start, end }) - 1;
    node.title = clockTime(start);
    node.onclick = () => {
      player.currentTime = start;
      player.play().catch(() => {}); // The server reads formats that no browser plays.
    };
    node.onkeydown = (event) => {
      if (event.key === "Enter") node.click();
      else timed[number + { ArrowLeft: -1, ArrowRight: 1 }[event.key]]?.node.focus();
    };
    whole.append(text.slice(position, found), node);
    position = found + word.length;
  }
  whole.append(text.slice(position));
  player.ontimeupdate = () => {
    const now = player.currentTime + 0.001; // A browser rounds the time that it is given.
    lit?.classList.remove("playing");
    lit = timed.find(({ start, end }) => start <= now && now < end)?.node;
    lit?.classList.add("playing");
  };
  return whole;
}
