function setUpUnlocking(section) {
  const show = presenter(section);
  section.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    // No key has other characters, and fetch would refuse some of them.
    key = section.querySelector("#key").value.trim().replace(/[^ -~]/g, "\u00ff");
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
  document.querySelectorAll("#chat").forEach(setUpChat);
  document.querySelectorAll("#listen").forEach(setUpListening);
  document.querySelectorAll("#speak").forEach(setUpSpeaking);
}

setUp();
