import csv
import json
import shutil
import sys

import numpy as np
import pytest
import yaml
from scipy import stats
from support import speechlm

from speechlm.bin import compare as command
from speechlm.errors import UserError

REFERENCES = {f"u{number:02}": "seven" for number in range(40)}


def scored(work, wrong, references=REFERENCES, metrics=("wer", "accuracy"), **settings):
    hypotheses = {key: "six" if n in wrong else "seven" for n, key in enumerate(references)}
    work.add("asr", metrics, {"text": references}, {"text": hypotheses})
    work.score(**settings)
    return work.experiment


@pytest.fixture
def compare(monkeypatch, capsys):
    """The command, in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["compare", *map(str, words)])
        command.main()
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


@pytest.fixture
def add(work, tmp_path):
    """Scores `exp/NAME`, which gets these utterances wrong."""

    def add(name, wrong, config=None, references=REFERENCES, set_name="test", audio="a"):
        work.experiment, work.sets = tmp_path / "exp" / name, []
        hypotheses = {key: "six" if n in wrong else "seven" for n, key in enumerate(references)}
        facts = {"data": {f"{set_name}/wav.scp": audio}}
        tables = {"text": references}, {"text": hypotheses}
        work.add("asr", ["wer"], *tables, set_name=set_name, facts=facts)
        settings = {"train": {"lr": 0.5}, "decode": {}, "score": {}} | (config or {})
        work.score({"config": yaml.safe_dump(settings)})
        (work.experiment / "config.yaml").write_text("seed: 0")
        return work.experiment

    return add


def test_the_command_gives_the_sign_tests_answer_without_the_data(work, other_work, compare):
    first, second = scored(work, range(12)), scored(other_work, range(10, 14))
    shutil.rmtree(work.dump)
    shutil.rmtree(second / "decode")
    result = json.loads(speechlm("compare", first, second, "--json").stdout)["asr/test"]
    wer = result["wer"]
    assert (wer["first"], wer["second"], wer["difference"]) == (30, 10, -20)
    # One-word utterances: 10 only the first gets wrong, 2 only the second.
    assert wer["p_value"] == pytest.approx(stats.binomtest(2, 12).pvalue, abs=0.006)
    assert wer["ci95"][0] < -20 < wer["ci95"][1] < 0
    assert wer["better"] == result["accuracy"]["better"] == "second"
    assert "second is better" in compare(first, second)
    assert "first is better" in compare(second, first)


def test_a_small_difference_is_not_significant(work, other_work, compare, caplog):
    pair = scored(work, {1, 2}), scored(other_work, {3}, metrics=("wer",))
    [wer] = compare(*pair, "--json")["asr/test"].values()
    assert (wer["difference"], wer["better"]) == (-2.5, None)
    assert "not compared: asr/test accuracy: only" in caplog.text


def test_no_verdict_comes_of_too_few_utterances(work, other_work, compare):
    few = dict(list(REFERENCES.items())[:5])
    pair = scored(work, range(4), few), scored(other_work, (), few)
    wer = compare(*pair, "--json")["asr/test"]["wer"]
    assert (wer["difference"], wer["ci95"], wer["better"]) == (-80, None, None)
    assert "too few utterances" in compare(*pair)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"references": {"u00": "seven"}}, "utterances"),
        ({"references": {**REFERENCES, "u00": "eight"}}, "references"),
        ({"normalizer": "lower"}, "normalizer"),
    ],
)
def test_scores_of_different_things_are_not_compared(work, other_work, compare, change, cause):
    with pytest.raises(UserError, match=f"differ in their {cause}"):
        compare(scored(work, {1}), scored(other_work, {1}, **change))


def test_an_unscored_or_damaged_experiment_is_named(work, tmp_path, compare):
    experiment = scored(work, {1})
    with pytest.raises(UserError, match="not a scored experiment"):
        compare(experiment, tmp_path)
    whole = (experiment / "statistics.npz").read_bytes()
    for length in range(0, len(whole), 50):
        (tmp_path / "statistics.npz").write_bytes(whole[:length])
        with pytest.raises(UserError, match="damaged"):
            compare(experiment, tmp_path)


def test_what_cannot_be_compared_is_named(add, compare, tmp_path):
    good, wordless = add("good", {1}), add("wordless", {1}, references={"u": ""})
    with pytest.raises(UserError, match="asr/test wer: the score of wordless is undefined"):
        compare(good, wordless)
    with pytest.raises(UserError, match="absent does not exist"):
        compare(good, tmp_path / "absent")
    with pytest.raises(UserError, match=r"not among those compared\. Did you mean '.*good'"):
        compare(good, wordless, "--baseline", f"{good}s")
    np.savez(wordless / "statistics.npz", header=json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="written by a newer release"):
        compare(good, wordless)


def test_a_glob_is_one_table_with_p_values_adjusted_for_its_size(add, compare, tmp_path, caplog):
    best = add("b", ())
    add("a", range(7), {"train": {"lr": 0.25}})
    add("a/decode_wide", range(20), {"train": {"lr": 0.25}, "decode": {"text": {"beam_size": 4}}})
    add("c", {1})
    (tmp_path / "exp/unfinished").mkdir()
    (tmp_path / "exp/notes.txt").touch()
    (tmp_path / "exp/latest").symlink_to(best)
    glob = sorted(tmp_path.glob("exp/*"))

    def rows(*options):
        found = compare(*glob, "--json", *options)["asr/test"]["wer"]["experiments"]
        return {row["experiment"]: row for row in found}

    found = rows()
    assert list(found) == ["a", "a/decode_wide", "b", "c"]
    assert "unfinished is not a scored" in caplog.text and "notes.txt is no folder" in caplog.text
    assert found["a/decode_wide"]["settings"] == {"train.lr": 0.25, "decode.text.beam_size": 4}
    assert [row["score"] for row in found.values()] == [17.5, 50, 0, 2.5]
    assert (
        found["a"]["ci95"] == json.loads((glob[0] / "results.json").read_text())["asr/test"]["ci95"]
    )
    # Seven losses in seven would do for two experiments. It is the second of six pairs here.
    assert found["a"]["p_value"] == pytest.approx(stats.binomtest(0, 7).pvalue, abs=0.003)
    assert found["a"]["adjusted_p"] == 5 * found["a"]["p_value"]
    assert [row["significant"] for row in found.values()] == [False, True, False, False]
    # With a baseline named beforehand, there are only three.
    found = rows("--baseline", best)
    assert found["a"]["adjusted_p"] == 2 * found["a"]["p_value"] and found["a"]["significant"]

    [line] = [line for line in compare(*glob).splitlines() if "decode_wide" in line]
    assert line.split()[3:6] == ["0.25", "4", "50.00%"] and line.endswith("significantly worse")
    assert "first is better" in compare(glob[0], glob[0] / "decode_wide")
    assert compare(best, glob[0], "--json")["asr/test"]["wer"]["better"] == "first"


def test_sets_are_told_apart_by_their_content_and_not_their_names(add, compare, caplog):
    folders = [
        add("a", {1}),
        add("renamed", {2}, set_name="mine"),
        add("noisy", {2}, set_name="noisy", audio="b"),
        add("denoised", {2}, audio="c"),
        add("mended", {1}, references=REFERENCES | {"u00": "eight"}),
    ]
    found = {
        name: {row["experiment"]: row["remarks"] for row in scores["wer"]["experiments"]}
        for name, scores in compare(*folders, "--json").items()
    }
    assert found == {
        "asr/test": {"a": [], "renamed": [], "denoised": ["its wav.scp differs"]},
        "asr/noisy": {"noisy": []},
        "asr/test (2)": {"mended": []},
    }
    assert "a and mended differ in their references" in caplog.text


def test_an_earlier_releases_scores_have_the_settings_of_their_record(work, add, compare):
    old = scored(work, {1}, metrics=("wer",))
    (old / "config.yaml").write_text("train: {lr: 0.125, zero_stage: 2}")
    found = compare(old, add("new", {2}), "--json")["asr/test"]["wer"]["experiments"]
    assert [row["settings"]["train.lr"] for row in found] == [0.125, 0.5]
    assert "train.zero_stage" not in found[0]["settings"]


def test_the_csv_and_the_page_keep_text_as_text(add, compare, tmp_path):
    folders = [add("=1+1", range(9), {"score": {"judge": "@x"}}), add("<i>b", {1}), add("-c", ())]
    for number, folder in enumerate(folders[:2]):
        records = [{"split": "valid", "step": n, "asr/valid/loss": n + number} for n in (1, 2)]
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    table, page = tmp_path / "table.csv", tmp_path / "page.html"
    for _ in range(2):
        compare(*folders, "--csv", table, "--html", page, "--baseline", folders[0])
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["experiment"] for row in rows] == ["'=1+1", "<i>b", "'-c"]
    assert (rows[0]["score.judge"], float(rows[1]["difference"])) == ("'@x", -20)
    text = page.read_text()
    assert "<i>b" not in text and "&lt;i&gt;b" in text and str(tmp_path) not in text
    assert text.count("<svg") == 1 and "curve-0" in text and "curve-1" in text

    table.write_text("mine")
    with pytest.raises(UserError, match="not overwritten"):
        compare(*folders, "--csv", table)
