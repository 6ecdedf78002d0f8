import json
import shutil

import numpy as np
import pytest
from chromium import open_browser

from speechlm.formats.tables import Rejection, write_rejections
from speechlm.scoring.loss_chart import loss_chart

MARKUP = "<img/src=x/onerror=alert(1)></span><b>&amp;\"'{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


def write_losses(path, records):
    lines = [
        json.dumps({"step": step, "split": split, "loss": loss}) for step, split, loss in records
    ]
    path.write_text("\n".join(lines) + '\n{"step": 9')


@pytest.fixture
def page(browser, work, voice, tmp_path):
    """A report in which every text that a user controls holds markup, opened away from its data."""
    clips = {"u1": voice(0.5, 1), "u2": voice(0.7, 2), MARKUP: voice(0.6, 3)}
    texts = {"u1": "one two three four", "u2": "right", MARKUP: f"{MARKUP} said"}
    references = {"text": texts, "wav.scp": clips, "utt2spk": dict.fromkeys(clips, MARKUP)}
    hypotheses = {"u1": "two tree four five", "u2": "right", MARKUP: "said"}
    work.add("asr", ("wer",), references, {"text": hypotheses}, input_audio_file="wav.scp")
    outputs = {"wav.scp": {**clips, "u1": voice(0.9, 4)}, "resynthesized.scp": clips}
    spoken = work.add("<b>tts", ("mcd",), {"wav.scp": clips}, outputs, input_text_file="text")
    write_rejections(spoken / "listed.tsv", [Rejection("u2", "wav.scp", f"cut off {MARKUP}")])
    write_rejections(work.dump / "test" / "rejected.tsv", [Rejection("u8", "text", MARKUP)])
    write_rejections(work.experiment / "rejected.tsv", [Rejection("u9", "text", "too long")])
    (work.experiment / "config.yaml").write_text(f"seed: 3 # </pre>{MARKUP}\n")
    records = [(1, "train", 5.0), (2, "train", 3.0), (3, "train", 2.0), (3, "valid", 2.5)]
    write_losses(work.experiment / "metrics.jsonl", records)
    work.score(provenance={"command": f"run.sh {MARKUP}", "commit": "0123abc"})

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
    heights = [dot.rect["y"] for dot in page.find_elements("css selector", "g.train circle")]
    assert heights[0] < heights[1] < heights[2]

    page.set_window_size(500, 800)
    assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_markup_in_users_text_stays_text_and_nothing_is_fetched(page):
    assert page.find_elements("css selector", "img, script, link, h2 b, td.text b") == []
    assert MARKUP in texts(page, ".alignment .deletion span")
    assert texts(page, "pre") == [f"seed: 3 # </pre>{MARKUP}"]
    assert f"run.sh {MARKUP}" in texts(page, "dd")
    assert texts(page, ".speakers .text") == [f"{MARKUP[:37]}... (3)"] * 2
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.get_log("browser") == []


def test_every_clip_plays_and_is_the_right_one(page):
    seconds = page.execute_script(
        """return Promise.all([...document.querySelectorAll('audio')].map(async audio => {
            await audio.play();
            return [audio.ariaLabel, audio.duration];
        }))"""
    )
    assert len(seconds) == 2 + 3 * 3
    expected = {"Input of u1": 0.5, "Generated of u1": 0.9, "Reference of u1": 0.5}
    assert {label: dict(seconds)[label] for label in expected} == pytest.approx(expected, abs=0.01)


def test_the_page_stays_small_whatever_the_set_holds(work, monkeypatch):
    monkeypatch.setattr("speechlm.scoring.report.AUDIO_BUDGET_BYTES", 1_000_000)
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
def test_any_loss_curve_fits_its_axes(tmp_path, records):
    write_losses(tmp_path / "metrics.jsonl", records)
    chart = loss_chart(tmp_path / "metrics.jsonl")
    [points] = chart.curves.values()
    assert 1 <= len(points) <= 400
    assert np.all((np.array(points) >= 0) & (np.array(points) <= 1))
    assert len(chart.loss_ticks) >= 2
    assert chart.last_losses == {records[-1][1]: records[-1][2]}
