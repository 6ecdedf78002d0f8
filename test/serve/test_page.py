"""The server's page in Chromium, whose microphone plays a tone."""

import pytest
import soundfile
from chromium import open_browser
from selenium.webdriver.support.ui import Select, WebDriverWait
from serving import RATE, Tuner, serving, tone

MARKUP = '<img src=x onerror=alert(1)>  "{{7*7}}'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    microphone = tmp_path_factory.mktemp("microphone") / "tone.wav"
    soundfile.write(microphone, tone(600, seconds=2), RATE)
    flags = "use-fake-ui-for-media-stream", "use-fake-device-for-media-stream"
    with open_browser(*flags, f"use-file-for-fake-audio-capture={microphone}") as opened:
        yield opened


@pytest.fixture
def model(browser):
    model = Tuner(speakers=["ann", MARKUP], languages=["de", "en"])
    with serving(model, name=MARKUP) as address:
        browser.get(address)
        yield model
        assert not browser.find_elements("css selector", "img, b")


def find(browser, selector):
    return browser.find_element("css selector", selector)


def wait_for(browser, selector, attribute, condition):
    def is_met(_):
        return condition(find(browser, selector).get_property(attribute))

    WebDriverWait(browser, 60, poll_frequency=0.05).until(is_met, find(browser, "main").text)


def wait_for_text(browser, section, text):
    wait_for(browser, f"{section} output", "textContent", lambda shown: text in shown)


def test_an_upload_is_transcribed_or_refused_with_the_cause(browser, model, tmp_path):
    soundfile.write(tmp_path / "good.flac", tone(880), RATE)
    for name, size in {"noise.wav": 99, "large.wav": 2 << 20, "noise.m4a": 99}.items():
        (tmp_path / name).write_bytes(bytes(size))
    Select(find(browser, "[name=language]")).select_by_value("de")
    for name, shown in [
        ("noise.wav", "not audio in a known format (noise.wav"),
        ("large.wav", "larger than the limit of 1 MB"),
        ("noise.m4a", "finds no audio"),
        ("good.flac", "<b>880</b> Hz"),
    ]:
        find(browser, "#file").send_keys(str(tmp_path / name))
        wait_for_text(browser, "#listen", shown)
    assert model.calls == [{"language": "de"}]


def test_a_recording_is_transcribed(browser, model):
    find(browser, "#record").click()
    wait_for(browser, "#record", "textContent", lambda label: label == "Stop")
    browser.execute_async_script("setTimeout(arguments[0], 1500)")  # The length of the take.
    find(browser, "#record").click()
    wait_for_text(browser, "#listen", "<b>600</b> Hz")
    assert model.calls == [{}] and find(browser, "#record").text == "Record"


def test_text_is_spoken_in_the_chosen_voice(browser, model):
    assert find(browser, "h1").get_property("textContent") == MARKUP
    Select(find(browser, "[name=voice]")).select_by_index(1)
    find(browser, "#text").send_keys("440\n")
    wait_for(browser, "#speak audio", "ended", bool)
    assert find(browser, "#speak audio").get_property("duration") == pytest.approx(0.5)
    assert model.calls == [{"speaker": MARKUP, "seed": None}]
    find(browser, "#text").send_keys(f"{MARKUP}\n")
    wait_for_text(browser, "#speak", f"nothing like 440{MARKUP}")


@pytest.mark.parametrize(("task", "section"), [("asr", "listen"), ("tts", "speak")])
def test_the_page_offers_only_what_the_model_does(browser, task, section):
    browser.get_log("browser")
    with serving(Tuner(tasks=[task])) as address:
        browser.get(address)
    shown = browser.find_elements("css selector", "section")
    assert [element.get_property("id") for element in shown] == [section]
    assert browser.get_log("browser") == []
