"""The server's page in Chromium and Firefox, whose microphones play a tone."""

import base64
import io
import os
import threading

import numpy as np
import pytest
import soundfile
from chromium import open_browser
from fastapi.responses import HTMLResponse
from firefox import open_firefox
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait
from serving import (
    RATE,
    TALK,
    Tuner,
    digits,
    running,
    said,
    serving,
    talk,
    tone,
    until,
    write_compressed,
)

from speechlm import SpeechLM
from speechlm.serve.access import Access
from speechlm.serve.app import create_app

MARKUP = '<img src=x onerror=alert(1)>  "{{7*7}}'
SYSTEM = [{"role": "system", "content": "white"}]


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    if request.param == "firefox":
        fake = {"streams.fake": True, "permission.disabled": True, "audio.fake_frequency": 600}
        opened = open_firefox({f"media.navigator.{name}": value for name, value in fake.items()})
    else:
        microphone = tmp_path_factory.mktemp("microphone") / "tone.wav"
        soundfile.write(microphone, tone(600, seconds=2), RATE)
        flags = "use-fake-ui-for-media-stream", "use-fake-device-for-media-stream"
        opened = open_browser(*flags, f"use-file-for-fake-audio-capture={microphone}")
    with opened:
        yield opened


@pytest.fixture
def model(browser):
    model = Tuner(speakers=["ann", MARKUP], languages=["de", "en", "zh"])
    with serving(model, name=MARKUP) as address:
        browser.get(address)
        yield model
        assert not browser.find_elements("css selector", "img, b")


def find(browser, selector):
    return browser.find_element("css selector", selector)


def wait_for(browser, selector, attribute, condition):
    def is_met(_):
        return condition(find(browser, selector).get_property(attribute))

    try:
        WebDriverWait(browser, 60, poll_frequency=0.1).until(is_met)
    except Exception as error:
        raise AssertionError(find(browser, "main").text) from error


def wait_for_text(browser, section, text, kind=""):
    wait_for(browser, f"{section} output", "textContent", lambda shown: text in shown)
    assert find(browser, f"{section} output").get_property("className") == kind


def press_enter(browser):
    ActionChains(browser).send_keys(Keys.ENTER).perform()


def test_an_upload_is_sent_as_it_is_or_refused_with_the_cause(browser, model, tmp_path):
    # As a WAV it would be above the limit.
    write_compressed(tmp_path / "long.m4a", "aac", tone(880, seconds=40, rate=16000), 16000)
    for name, size in {"noise.m4a": 99, "large.wav": 2 << 20}.items():
        (tmp_path / name).write_bytes(bytes(size))
    for name, shown, kind in [
        ("noise.m4a", "not audio in a known format (noise.m4a", "error"),
        ("large.wav", "larger than the limit of 1 MB", "error"),
        ("long.m4a", "<b>880</b> Hz", ""),
    ]:
        find(browser, "#file").send_keys(str(tmp_path / name))
        wait_for_text(browser, "#listen", shown, kind)
    languages = Select(find(browser, "[name=language]"))
    assert [option.text for option in languages.options[1:]] == ["Chinese", "English", "German"]
    languages.select_by_visible_text("German")
    find(browser, "#again").click()
    wait_for_text(browser, "#listen", "880")
    assert model.calls == [{}, {"language": "de"}]


def test_the_keyboard_alone_records_and_a_playing_clip_stops(browser, model, tmp_path):
    soundfile.write(tmp_path / "clip.wav", tone(880, seconds=20, rate=8000), 8000)
    find(browser, "#file").send_keys(str(tmp_path / "clip.wav"))
    wait_for_text(browser, "#listen", "880")
    find(browser, "#text").send_keys("440", Keys.ENTER)
    wait_for(browser, "#speak audio", "ended", bool)
    players = "[...document.querySelectorAll('audio')]"
    browser.execute_script(f"for (const one of {players}) {{ one.loop = true; one.play(); }}")
    assert browser.execute_script(f"return {players}.map(one => one.paused)") == [False, False]

    find(browser, "#record").send_keys(Keys.ENTER)
    wait_for(browser, "#elapsed", "textContent", lambda shown: shown not in ("", "Recording: 0 s"))
    assert browser.execute_script(f"return {players}.map(one => one.paused)") == [True, True]
    press_enter(browser)
    wait_for_text(browser, "#listen", "<b>600</b> Hz")
    assert browser.switch_to.active_element.text == "Record"
    assert find(browser, "#save").is_displayed()


def test_text_is_spoken_in_the_chosen_voice_and_speak_keeps_the_focus(browser, model):
    assert find(browser, "h1").get_property("textContent") == MARKUP
    Select(find(browser, "[name=voice]")).select_by_index(1)
    find(browser, "#text").send_keys(find(browser, "#example").text.strip("“”"))
    speak, may_answer = model.sentences, threading.Event()
    model.sentences = lambda *inputs: may_answer.wait(60) and speak(*inputs)
    find(browser, "#speak button").send_keys(Keys.ENTER)
    wait_for_text(browser, "#speak", "Working", "busy")
    press_enter(browser)  # Impatience sends nothing more.
    may_answer.set()
    wait_for(browser, "#speak audio", "ended", bool)
    assert find(browser, "#speak audio").get_property("duration") == pytest.approx(0.5)
    assert model.calls == [{"speaker": MARKUP, "seed": None}]
    assert browser.switch_to.active_element.text == "Speak"
    find(browser, "#text").send_keys(MARKUP, Keys.ENTER)
    wait_for_text(browser, "#speak", f"nothing like 440{MARKUP}", "error")
    assert not find(browser, "#speak audio").is_displayed()


def test_words_come_live_from_the_microphone_and_the_key_goes_with_them(browser):
    if browser.name == "firefox" and "PULSE_SERVER" not in os.environ:
        pytest.skip("Firefox runs no AudioContext without a sound server; set PULSE_SERVER")
    with serving(Tuner(can_listen=True), access=Access(key="s3 cret"), max_streams=1) as address:
        browser.get(address)
        find(browser, "#key").send_keys("s3 cret", Keys.ENTER)
        WebDriverWait(browser, 60, poll_frequency=0.1).until(lambda _: "tuner" in browser.title)
        find(browser, "#record").click()
        wait_for(browser, "#growing", "textContent", lambda shown: "<b>600 <b>600" in shown)
        assert find(browser, "#record").text == "Stop"
        find(browser, "#record").click()
        wait_for_text(browser, "#listen", "<b>600</b> Hz")
        assert not find(browser, "#growing").is_displayed()


def test_a_recording_goes_on_when_no_live_stream_is_free(browser):
    with serving(Tuner(can_listen=True), max_streams=0) as address:
        browser.get(address)
        find(browser, "#record").click()
        wait_for(browser, "#trouble", "textContent", lambda shown: "is busy" in shown)
        assert find(browser, "#record").text == "Stop"


def test_a_conversation_is_held_and_a_failed_turn_is_no_part_of_it(browser, talker, tmp_path):
    model, sent = SpeechLM.from_pretrained(talker), []
    begin = model.begin_chat
    model.begin_chat = lambda messages, *more: begin(
        SYSTEM + (sent.append(messages) or messages), *more
    )
    soundfile.write(tmp_path / "clip.wav", *said(0))

    def send(text, answer):
        find(browser, "#question").send_keys(text, Keys.ENTER)
        wait_for(browser, "#log", "textContent", lambda shown: shown.endswith(answer))
        wait_for(browser, "#send", "ariaDisabled", lambda busy: busy == "false")

    with serving(model) as address:
        browser.get(address)
        assert "This model can answer questions." in find(browser, "main").text
        find(browser, "#chat [type=file]").send_keys(str(tmp_path / "clip.wav"))
        send("", "white red blue")
        find(browser, "#question").send_keys(MARKUP, Keys.ENTER)
        wait_for_text(browser, "#chat", "nothing like '<img'", "error")
        assert find(browser, "#question").get_property("value") == MARKUP
        find(browser, "#question").clear()
        send("white white", "weiß rot blau")
        turns = [one.text for one in browser.find_elements("css selector", "#log li")]
        assert turns == ["", "white red blue", "white white", "weiß rot blau"]
        assert find(browser, "#log audio").get_property("duration") == pytest.approx(0.36, abs=0.01)
        assert [one["role"] for one in sent[-1]] == ["user", "assistant", "user"]

        find(browser, "#restart").click()
        find(browser, "#chat .record").click()
        wait_for(browser, "#chat [role=timer]", "textContent", lambda shown: "1 s" in shown)
        find(browser, "#chat .record").click()
        wait_for(browser, "#clip", "src", bool)
        find(browser, "#question").send_keys("red", Keys.ENTER)
        until(lambda: len(sent) == 4)
        assert [[part["type"] for part in one["content"]] for one in sent[-1]] == [
            ["audio", "text"]
        ]


def test_a_proxys_page_is_no_answer(browser, tmp_path):
    app, statuses = create_app(Tuner(), "tuner", 1, Access()), [200, 200, 502]

    async def proxy(scope, receive, send):
        is_post = scope["method"] == "POST"
        answer = HTMLResponse("<h1>Sign in</h1>", statuses.pop()) if is_post else app
        await answer(scope, receive, send)

    soundfile.write(tmp_path / "clip.wav", tone(880), RATE)
    with running(proxy) as address:
        browser.get(address)
        for status in (502, 200):
            find(browser, "#text").send_keys("4", Keys.ENTER)
            wait_for_text(browser, "#speak", f"a proxy, answered with status {status}", "error")
        find(browser, "#file").send_keys(str(tmp_path / "clip.wav"))
        wait_for_text(browser, "#listen", "a proxy, answered with status 200", "error")
    find(browser, "#again").click()
    wait_for_text(browser, "#listen", "the server does not answer", "error")


def test_the_page_asks_for_the_key(browser):
    with serving(Tuner(), access=Access(key="s3cret")) as address:
        browser.get(address)
        find(browser, "#key").send_keys("s3cre€", Keys.ENTER)
        wait_for_text(browser, "#unlock", "the key is wrong", "error")
        find(browser, "#key").send_keys(Keys.BACKSPACE, "t ", Keys.ENTER)
        WebDriverWait(browser, 60, poll_frequency=0.1).until(lambda _: "tuner" in browser.title)
        find(browser, "#text").send_keys("440", Keys.ENTER)
        wait_for(browser, "#speak audio", "ended", bool)
        assert "s3cret" not in browser.current_url + browser.page_source


def test_a_page_on_another_port_can_only_link_to_the_server(browser, model):
    address = browser.current_url
    page = f"""<a href="{address}">Try it</a><iframe src="{address}"></iframe>
        <form method="post" enctype="multipart/form-data" action="{address}v1/audio/transcriptions">
        <input type="file" name="file"><button>Send</button></form>"""
    with running(HTMLResponse(page)) as other:
        browser.get(other)
        browser.switch_to.frame(0)
        assert not browser.find_elements("css selector", "#record")
        browser.switch_to.default_content()
        find(browser, "button").click()
        WebDriverWait(browser, 60, 0.1).until(lambda _: "may not use" in browser.page_source)
        browser.get(other)
        find(browser, "a").click()
        WebDriverWait(browser, 60, 0.1).until(lambda _: find(browser, "#record"))


@pytest.mark.parametrize(
    ("tasks", "sections", "words"),
    [
        (["asr", "st"], ["listen"], "write down speech. From Python, but not here, it can also tr"),
        (["tts"], ["speak"], "This model can speak text."),
        (["tts_prompt"], ["speak"], "This model can speak in the voice of a recording."),
        (["textlm", "sing"], [], "not here, this model can continue text and do the task “sing”."),
    ],
)
def test_the_page_offers_only_what_the_model_does(browser, tasks, sections, words):
    with serving(Tuner(tasks=tasks)) as address:
        browser.get(address)
    shown = browser.find_elements("css selector", "section")
    assert [element.get_property("id") for element in shown] == sections
    text = find(browser, "main").text
    assert words in text and "asr" not in text and "tts" not in text
    assert ("owner's consent" in text) == ("tts_prompt" in tasks)


def test_a_recording_gives_the_voice(browser, tmp_path):
    soundfile.write(tmp_path / "me.wav", tone(300), RATE)
    with serving(model := Tuner(tasks=["tts", "tts_prompt"])) as address:
        browser.get(address)
        find(browser, "#voice-sample").send_keys(str(tmp_path / "me.wav"))
        find(browser, "#text").send_keys("440. 600", Keys.ENTER)
        wait_for(browser, "#speak audio", "ended", bool)
    assert find(browser, "#speak audio").get_property("duration") == pytest.approx(1.25, abs=0.01)
    assert model.calls == [{"speaker": None, "seed": None, "prompt": 300}]


# The demo's own model behind the page.
SPOKEN = """
const blob = await (await fetch(document.querySelector("#speak audio").src)).blob();
const files = new DataTransfer(), chooser = document.querySelector("#file");
files.items.add(new File([blob], "said.wav"));
chooser.files = files.files;
chooser.dispatchEvent(new Event("change"));
"""
# The browser's own recorder still encodes it.
MICROPHONE = """
const bytes = Uint8Array.from(atob(arguments[0]), (letter) => letter.charCodeAt(0));
navigator.mediaDevices.getUserMedia = async () => {
  const source = new Audio(URL.createObjectURL(new Blob([bytes], { type: "audio/wav" })));
  source.ontimeupdate = () => {
    if (source.currentTime < source.duration - 0.6) return;
    source.ontimeupdate = null;
    document.querySelector("#record").click();
  };
  await source.play();
  return (source.captureStream ?? source.mozCaptureStream).call(source);
};
"""


def read_back(browser):
    wait_for_text(browser, "#listen", "four")
    return find(browser, "#listen output").text


@pytest.mark.parametrize("voice", ["cori", "john", "ljspeech"])
def test_it_says_what_is_typed(demo, voice):
    assert demo.transcribe(tuple(demo.speak("four two", speaker=voice))) == "four two"


def test_by_listening_to_itself_it_mends_what_it_said_wrongly(demo):
    def wrong(tries):
        texts = ["eight six", "seven zero", "four eight eight", "six zero", "two one"]
        careless = {"temperature": 1.5, "guidance": 1}
        said = (demo.speak(text, speaker="cori", tries=tries, **careless) for text in texts)
        return sum(
            demo.transcribe(tuple(one)) != text for one, text in zip(said, texts, strict=True)
        )

    assert wrong(6) < wrong(1)


def test_spoken_digits_are_read_back(browser, demo):
    with serving(demo) as address:
        browser.get(address)
        Select(find(browser, "[name=voice]")).select_by_visible_text("john")
        find(browser, "#text").send_keys("four two nine", Keys.ENTER)
        wait_for(browser, "#speak audio", "ended", bool)
        browser.execute_script(f"return (async () => {{{SPOKEN}}})()")
        assert read_back(browser) == "four two nine"


def test_a_quiet_recording_with_pauses_is_understood(browser, demo):
    words, rate = digits("four seven")
    samples = 0.2 * np.concatenate([np.zeros(2 * rate), words, np.zeros(2 * rate)])
    file = io.BytesIO()
    hiss = np.random.default_rng(0).normal(0, 1e-4, len(samples))
    soundfile.write(file, samples + hiss, rate, format="WAV")
    with serving(demo) as address:
        browser.get(address)
        browser.execute_script(MICROPHONE, base64.b64encode(file.getvalue()).decode())
        find(browser, "#record").click()
        assert read_back(browser) == "four seven"


# The browser's own parser reads the WebVTT.
SUBTITLES = """return (async () => {
  const track = Object.assign(document.createElement("track"), { src: vtt.href });
  document.createElement("video").append(track);
  await new Promise((resolve) => { track.onload = resolve; track.track.mode = "hidden"; });
  const cues = [...track.track.cues].map((cue) => [Math.round(cue.startTime), cue.text]);
  return [cues, vtt.download, srt.download, await (await fetch(srt.href)).text()];
})()"""


def test_a_word_plays_from_its_time_and_subtitles_can_be_saved(browser, demo, tmp_path):
    soundfile.write(tmp_path / "my.talk.flac", *talk())
    with serving(demo) as address:
        browser.get(address)
        find(browser, "#file").send_keys(str(tmp_path / "my.talk.flac"))
        assert read_back(browser) == " ".join(TALK.values())
    watch = "const a = arguments[0]; a.onplay = () => { a.title = a.currentTime; a.pause(); }"
    browser.execute_script(watch, find(browser, "#listen audio"))
    browser.find_elements("css selector", ".word")[4].click()
    wait_for(browser, "#listen audio", "title", lambda at: abs(float(at or 0) - 65) < 0.5)
    ActionChains(browser).send_keys(Keys.LEFT, Keys.LEFT, Keys.ENTER).perform()
    wait_for(browser, "#listen audio", "title", lambda at: abs(float(at) - 9) < 0.5)
    wait_for(browser, ".playing", "textContent", lambda word: word == "two")
    cues, *names, srt = browser.execute_script(SUBTITLES)
    assert dict(cues) == TALK and names == ["my.talk.vtt", "my.talk.srt"]
    assert srt.startswith("1\n00:00:0") and find(browser, "#srt").is_displayed()
