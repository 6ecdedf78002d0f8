import json
import shutil

import pytest
from scipy import stats
from support import speechlm

from speechlm.errors import UserError
from speechlm.scoring.comparison import compare

REFERENCES = {f"u{number:02}": "seven" for number in range(40)}


def scored(work, wrong, references=REFERENCES, metrics=("wer", "accuracy"), **settings):
    hypotheses = {key: "six" if n in wrong else "seven" for n, key in enumerate(references)}
    work.add("asr", metrics, {"text": references}, {"text": hypotheses})
    work.score(**settings)
    return work.experiment


def test_the_command_gives_the_sign_tests_answer_without_the_data(work, other_work):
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
    assert "second is better" in speechlm("compare", first, second).stdout


def test_a_small_difference_is_not_significant(work, other_work, caplog):
    [wer] = compare(scored(work, {1, 2}), scored(other_work, {3}, metrics=("wer",)))
    assert (wer.difference, wer.better) == (-2.5, None)
    assert "not compared: asr/test accuracy: only" in caplog.text


def test_no_verdict_comes_of_too_few_utterances(work, other_work):
    few = dict(list(REFERENCES.items())[:5])
    first, second = scored(work, range(4), few), scored(other_work, (), few)
    wer = compare(first, second)[0]
    assert (wer.difference, wer.ci95, wer.better, wer.is_testable) == (-80, None, None, False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"references": {"u00": "seven"}}, "utterances"),
        ({"references": {**REFERENCES, "u00": "eight"}}, "references"),
        ({"normalizer": "lower"}, "normalizer"),
    ],
)
def test_scores_of_different_things_are_not_compared(work, other_work, change, cause):
    with pytest.raises(UserError, match=f"differ in their {cause}"):
        compare(scored(work, {1}), scored(other_work, {1}, **change))


def test_an_unscored_or_damaged_experiment_is_named(work, tmp_path):
    experiment = scored(work, {1})
    with pytest.raises(UserError, match="not a scored experiment"):
        compare(experiment, tmp_path)
    whole = (experiment / "statistics.npz").read_bytes()
    for length in range(0, len(whole), 50):
        (tmp_path / "statistics.npz").write_bytes(whole[:length])
        with pytest.raises(UserError, match="damaged"):
            compare(experiment, tmp_path)
