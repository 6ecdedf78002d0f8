import json
import shutil

import numpy as np
import pytest
from chromium import open_browser

from speechlm.formats.datadir.tables import Rejection, write_rejections
from speechlm.scoring.report.loss_chart import draw, read_curves

MARKUP = "<img/src=x/onerror=alert(1)></span><b>&amp;\"'{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


def write_losses(path, records):
    lines = [
        json.dumps({"step": step, "split": split, "loss": 9, f"asr/{split}/loss": loss})
        for step, split, loss in records
    ]
    path.write_text("\n".join(lines) + '\n{"step": 9')


@pytest.fixture
def page(browser, work, voice, tmp_path):
    """A report in which every text that a user controls holds markup, opened away from its data."""
    clips = {"u1": voice(0.2, 1), "u2": voice(0.7, 2), MARKUP: voice(0.6, 3)}
    texts = {"u1": "one two three four", "u2": "right", MARKUP: f"{MARKUP} said"}
    references = {"text": texts, "wav.scp": clips, "utt2spk": dict.fromkeys(clips, MARKUP)}
    hypotheses = {"u1": "two tree four five", "u2": "right", MARKUP: "said"}
    work.add("asr", ("wer",), references, {"text": hypotheses}, input_audio_file="wav.scp")
    outputs = {"wav.scp": {**clips, "u1": voice(0.9, 4)}, "resynthesized.scp": clips}
    spoken = work.add("<b>tts", ("mcd",), {"wav.scp": clips}, outputs, input_text_file="text")
    write_rejections(spoken / "listed.tsv", [Rejection("u2", "wav.scp", f"cut off {MARKUP}")])
    write_rejections(work.dump / "test" / "rejected.tsv", [Rejection("u8", "text", MARKUP)])
    write_rejections(work.experiment / "rejected.tsv", [Rejection("u9", "text", "too long")])
    records = [(1, "train", 5.0), (2, "train", 3.0), (3, "train", 2.0), (3, "valid", 2.5)]
    write_losses(work.experiment / "metrics.jsonl", records)
    facts = {"command": f"run.sh {MARKUP}", "commit": "0123abc"}
    about = {"facts": facts, "config": f"seed: 3 # </pre>{MARKUP}", "best_steps": [3, 2]}
    work.score(about, normalizer="none")

    alone = shutil.copy(work.experiment / "report.html", tmp_path / "report.html")
    shutil.rmtree(work.dump.parent)
    browser.set_window_size(1200, 900)
    browser.get(alone.as_uri())
    return browser


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
    return [" ".join(text.split()) for text in page.execute_script(script, selector)]


def test_the_page_shows_the_run(page):
    assert texts(page, ".headline")[0] == "57.14%"
    assert "95% interval" in texts(page, ".card")[0]
    assert texts(page, ".worst code") == ["u1", MARKUP]
    assert texts(page, ".alignment .substitution span") == ["three", "tree"]
    assert "three → tree" in texts(page, ".confusions td")
    assert texts(page, ".spoken figcaption")[:3] == ["Generated", "Resynthesised", "Reference"]
    assert texts(page, "#rejected td") == ["u8", "text", MARKUP, "u9", "text", "too long"]
    assert "0123abc" in texts(page, "#reproduce dd")
    colours = {
        page.find_element("css selector", f".alignment .{kind}").value_of_css_property(
            "background-color"
        )
        for kind in ("correct", "substitution", "deletion", "insertion")
    }
    assert len(colours) == 4
    assert "audio and transcripts" in texts(page, "header")[0]
    dots = [dot.rect for dot in page.find_elements("css selector", "#train-0 use")]
    assert dots[0]["y"] < dots[1]["y"] < dots[2]["y"]
    for line, dot in (("best", dots[2]), ("averaged-2", dots[1])):
        assert page.find_element("id", line).rect["x"] == pytest.approx(dot["x"], abs=6)
    assert texts(page, ".legend span") == ["train, last 2", "valid, last 2.5"]


def test_on_a_phone_nothing_is_cut_off_and_the_chart_can_be_read(page):
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        assert page.execute_script("return document.documentElement.scrollWidth") <= 360
        cells = [cell.rect for cell in page.find_elements("css selector", ".figures td")]
        assert max(cell["x"] + cell["width"] for cell in cells) <= 360
        labels = page.find_elements("css selector", "svg text")
        assert min(label.rect["height"] for label in labels) >= 10
    finally:
        page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_markup_in_users_text_stays_text_and_nothing_is_fetched(page):
    assert page.find_elements("css selector", "img, script, link, h2 b, td.text b") == []
    assert MARKUP in texts(page, ".alignment .deletion span")
    assert texts(page, "pre") == [f"seed: 3 # </pre>{MARKUP}"]
    assert f"run.sh {MARKUP}" in texts(page, "dd")
    assert texts(page, ".speakers .text") == [f"{MARKUP[:37]}... (3)"] * 2
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.get_log("browser") == []


def test_every_clip_plays_to_its_end_and_is_the_right_one(page):
    seconds = page.execute_script(
        """return Promise.all([...document.querySelectorAll('audio')].map(async audio => {
            const ended = new Promise((resolve, reject) => {
                audio.onended = resolve;
                audio.onerror = () => reject(new Error(audio.error.message));
            });
            await audio.play();
            await ended;
            return [audio.ariaLabel, audio.duration];
        }))"""
    )
    assert len(seconds) == 2 + 3 * 3
    expected = {"Input of u1": 0.2, "Generated of u1": 0.9, "Reference of u1": 0.2}
    assert {label: dict(seconds)[label] for label in expected} == pytest.approx(expected, abs=0.01)


def test_the_page_stays_small_whatever_the_set_holds(work, monkeypatch):
    monkeypatch.setattr("speechlm.scoring.report.page.AUDIO_BUDGET_BYTES", 1_000_000)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 8000 * 40)
    ids = [f"u{number}" for number in range(3000)]
    references = {"text": dict.fromkeys(ids, "a") | {"u0": "a " * 5000}}
    references["wav.scp"] = dict.fromkeys(ids[:4], noise)
    references["utt2spk"] = {utt_id: utt_id[:-1] for utt_id in ids}
    work.add("asr", ("wer",), references, {"text": {}}, input_audio_file="wav.scp")
    work.score()
    html = (work.experiment / "report.html").read_text()
    assert len(html) < 1_100_000
    assert "first 20 s" in html
    assert "left out to keep this page small" in html


@pytest.mark.parametrize(
    "records",
    [
        [(0, "valid", 2.0)],
        [(step, "train", 0.0) for step in range(3)],
        [(1, "train", 9.0), (2, "train", float("nan")), (3, "train", None), (4, "train", 1e-6)],
        [(step, "train", 8 / step) for step in range(1, 5000)],
    ],
    ids=["one point", "zeros", "skipped steps", "long"],
)
def test_any_loss_curve_is_drawn_with_labels(tmp_path, records):
    write_losses(tmp_path / "metrics.jsonl", records)
    curves = read_curves(tmp_path / "metrics.jsonl")["asr"]
    [points] = curves.values()
    assert points[-1].tolist() == [records[-1][0], records[-1][2]]
    svg = draw(curves, [0])
    assert svg.count('id="ytick') >= 2 and "nan" not in svg and len(svg) < 30_000
