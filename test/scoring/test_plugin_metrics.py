"""The plug-in and the config of docs/scoring.md, and what a config may say of metrics."""

import json
import re
import subprocess
import sys

import pytest
from support import REPO, speechlm

from speechlm.config.loading import load_config, read_stored_config, save_config
from speechlm.errors import UserError
from speechlm.registry import METRICS, load_plugin

SECTION = (REPO / "docs/scoring.md").read_text().partition("## Add a metric")[2]
PLUGIN, CONFIG = re.findall(r"```\w+\n(.*?)```", SECTION, re.DOTALL)[:2]
SETTINGS = {"keyword_recall": {"keywords": ["seven", "nine"]}}


def forget_plugins():
    for name in ("keyword_recall", "duration_error", "insertions"):
        METRICS.registered.pop(name, None)


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "my_metrics.py").write_text(PLUGIN)
    yield tmp_path / "my_metrics.py"
    forget_plugins()


def score_keywords(work, missed, settings=SETTINGS):
    references = {f"u{number:02}": "seven or nine" for number in range(20)}
    hypotheses = references | dict.fromkeys(list(references)[:missed], "seven or five")
    work.add("asr", ("wer", "keyword_recall"), {"text": references}, {"text": hypotheses})
    return work.score(metrics=settings)["asr/test"]


def test_a_text_metric_gets_an_interval_and_is_shown(plugin, work):
    load_plugin(str(plugin))
    result = score_keywords(work, missed=10)
    low, high = result["keyword_recall_ci95"]
    assert 50 < low < result["keyword_recall"] == 75 < high < 100
    assert "| keyword recall | 75.00% |" in (work.experiment / "RESULTS.md").read_text()
    assert "<td>keyword recall</td>" in (work.experiment / "report.html").read_text()


def test_a_speech_metric_stands_beside_the_resynthesised_reference(plugin, work, voice):
    load_plugin(str(plugin))
    real = {"u1": voice(0.5, 1), "u2": voice(1, 2)}
    outputs = {"wav.scp": {"u1": voice(0.75, 1), "u2": voice(0.5, 2)}, "resynthesized.scp": real}
    work.add("tts", ("duration_error",), {"wav.scp": real}, outputs)
    result = work.score()["tts/test"]
    assert (result["duration_error"], result["duration_error_resynthesized"]) == (0.375, 0)
    assert result["ci95"] == [0.25, 0.5]
    assert "resynthesised 0.00 s" in (work.experiment / "RESULTS.md").read_text()


def test_compare_takes_the_plugin_or_says_which_it_lacks(plugin, work, other_work):
    load_plugin(str(plugin))
    score_keywords(work, missed=10)
    score_keywords(other_work, missed=0)
    command = "compare", work.experiment, other_work.experiment, "--json"
    without = speechlm(*command)
    assert list(json.loads(without.stdout)["asr/test"]) == ["wer"]
    assert "--plugin my_metrics.py" in without.stderr
    recall = json.loads(speechlm(*command, "--plugin", plugin).stdout)["asr/test"]["keyword_recall"]
    assert (recall["difference"], recall["better"]) == (25, "second")

    other_work.score(metrics={"keyword_recall": {"keywords": ["nine"]}})
    assert "differ in their settings" in speechlm(*command, "--plugin", plugin).stderr


def test_the_score_command_takes_the_plugin(plugin, tmp_path):
    (tmp_path / "ref").write_text("u1 yes\nu2 no thanks\n")
    options = "--ref", tmp_path / "ref", "--hyp", "/dev/stdin", "--metric", "keyword_recall"
    done = speechlm("score", *options, "--plugin", plugin, input="u1 yes\nu2 know thanks\n")
    assert done.stdout.startswith("keyword recall 50.00%")


def test_statistics_that_cannot_be_summed_are_refused(plugin, work):
    plugin.write_text(PLUGIN.replace(", len(said)\n", "\n"))
    load_plugin(str(plugin))
    with pytest.raises(UserError, match=r"my_metrics.py: .* returned 2\. Return numbers"):
        score_keywords(work, missed=0)


def test_a_stored_config_opens_without_the_plugin(plugin, tmp_path):
    (tmp_path / "conf.yaml").write_text(CONFIG)
    config = load_config(tmp_path / "conf.yaml")
    assert config.score.settings_of("keyword_recall").keywords == ("seven", "nine")
    save_config(config, tmp_path / "stored.yaml")
    forget_plugins()
    assert read_stored_config(tmp_path / "stored.yaml").tasks["asr"].metrics[1] == "keyword_recall"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[wer,", "[blue,", ":3: .*unknown metric 'blue'. Did you mean 'bleu'"),
        ("[wer,", "[stoi,", ":3: .*stoi, which cannot score the text that asr produces"),
        ("plugins:", "#", "unknown metric 'keyword_recall'.*under `plugins:`"),
        ("keywords:", "keyword:", ":7: .*is not a setting. Did you mean 'keywords'"),
        ("[seven, nine]", "true", ":7: .*keywords.0 is True; it must be text"),
        ("[seven, nine]", "[seven, no]", ":7: .*keywords.1 is False; .* Put it in quotes"),
        ("keyword_recall: {", "wer: {", ":7: .*directly under `score:`"),
        ("score:", "score:\n  normalizer: whisper-english", ":6: .*mean 'whisper_english'"),
        ("score:", "score:\n  judge_language: klingon", ":6: .*which no Whisper knows"),
    ],
)
def test_a_fault_in_the_config_is_refused_with_its_line(plugin, tmp_path, old, new, message):
    (tmp_path / "conf.yaml").write_text(CONFIG.replace(old, new))
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "conf.yaml")


def test_a_metric_cannot_take_the_name_of_a_count(plugin, tmp_path):
    plugin.write_text(PLUGIN.replace("duration_error", "insertions"))
    (tmp_path / "conf.yaml").write_text(CONFIG)
    with pytest.raises(UserError, match=r":1: .*'insertions', which is a key of results.json"):
        load_config(tmp_path / "conf.yaml")


def test_the_metrics_import_nothing_slow():
    program = (
        "import sys, speechlm.registry\n"
        "assert 'stoi' in speechlm.registry.METRICS\n"
        "print(*sys.modules)\n"
        "import speechlm.bin.score, speechlm.bin.compare, speechlm.scoring.experiment\n"
        "print('torch' in sys.modules)"
    )
    *loaded, has_torch = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    slow = {"torch", "scipy", "sacrebleu", "pystoi", "soundfile", "regex", "rapidfuzz"}
    assert (slow & set(loaded), has_torch) == (set(), "False")
