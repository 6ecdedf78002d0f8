"""Stage 5 chooses checkpoints by a decoded metric, and trains on under raised limits."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import toy
from support import REPO

from speechlm.errors import UserError
from speechlm.stages import s5_train
from speechlm.stages.common import pipeline
from speechlm.stages.common.run import Run
from speechlm.storage import read_json

PLUGIN = """
import speechlm
from speechlm.scoring.metrics import TextMetric

@speechlm.register("first_word")
class FirstWord(TextMetric):
    higher_is_better = True

    def statistics(self, reference, hypothesis):
        return reference.split()[:1] == hypothesis.split()[:1], 1
"""
WER, CHRF, OWN = "asr/valid/wer", "asr/valid/chrf", "asr/valid/first_word"
BY_WER = [f"train.best_metric={WER}", "decode.text.beam_size=2"]
BY_OWN = [f"train.best_metric={OWN}", "plugins=[first_word.py]", "train.schedule=cosine"]
BY_OWN += ["train.log_every=1"]
IMPATIENT = ["train={lr: 0, valid_every: 1, max_steps: 9}", f"train.best_metric={WER}"]
CORPORA = "data={corpora: {a: {test_sets: []}, b: {test_sets: []}}, test_sets: [a_valid]}"
# The number of sentences, and their seed.
SETS = {"train": (40, 0), "valid": (8, 1), "a_train": (6, 2), "b_train": (6, 3)}
SETS |= {"a_valid": (2, 4), "b_valid": (3, 5)}
# By experiment, the settings of one command after another.
COMMANDS = {
    "plain": [["train.max_steps=80"]],
    "by_wer": [
        [*BY_WER, "train.max_steps=7"],
        # Later decoding settings must not reach the validations.
        [BY_WER[0], "train.max_steps=80", "decode.text.max_frames=1"],
        [*BY_WER, "train.max_steps=80"],
    ],
    "by_own": [[*BY_OWN, "train.max_epochs=3"], [*BY_OWN, "train.max_epochs=12"]],
    "pooled": [[CORPORA, BY_WER[0], "train.max_steps=3"]],
    "impatient": [[*IMPATIENT, "train.patience=1"], [*IMPATIENT, "train.patience=2"]],
    "tuned": [[f"train={{init_from: exp/plain, best_metric: {CHRF}, max_steps: 20, lr: 0.01}}"]],
}

# One start-up for all of them; stage 5 would launch a process for each.
TRAIN = """
import contextlib, json, logging, pathlib, shutil, sys
from speechlm.stages import s5_train
from speechlm.stages.common import pipeline
from speechlm.stages.common.run import Run
from speechlm.stages.s5_train.rank import train_rank
from speechlm.train import ranks

def command(config, name, overrides):
    run = Run.from_config(config, overrides, workdir, workdir / "exp" / name)
    logging.getLogger("speechlm").handlers = [logging.FileHandler(workdir / f"{name}.log")]
    for stage in (3, 4) if name == "tuned" else ():
        pipeline.execute(run, stage)
    if s5_train.problem(run):
        train_rank(run)
    for stage in {"by_wer": (6, 7, 8, 9), "plain": (6,)}.get(name, ()):
        pipeline.execute(run, stage)

workdir = pathlib.Path(sys.argv[1])
logging.getLogger("speechlm").setLevel(logging.INFO)
with ranks.join_ranks() as joined:
    ranks.join_ranks = lambda _: contextlib.nullcontext(joined)
    for name, commands in json.loads(sys.argv[2]).items():
        for overrides in commands:
            command(workdir / "config.yaml", name, overrides)
    command(workdir / "exp/by_own/config.yaml", "repeated", [])
"""


@pytest.fixture(scope="module")
def tokenized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("longer")
    for name, (count, seed) in SETS.items():
        toy.write_set(folder / "data" / name, toy.random_sentences(count, seed))
    train = {"max_steps": None, "schedule": "constant", "tokens_per_step": 120, "lr": 0.01}
    train |= {"valid_every": 20, "log_every": 2, "keep_best": 1}
    sections = {"data": {"test_sets": ["valid"]}, "model": {"dropout": 0.1}, "train": train}
    toy.write_config(folder / "config.yaml", **sections)
    (folder / "first_word.py").write_text(PLUGIN)
    toy.tokenize(folder)
    toy.tokenize(folder, CORPORA)
    return folder


@pytest.fixture(scope="module")
def workdir(tokenized):
    command = [sys.executable, "-c", TRAIN, tokenized, json.dumps(COMMANDS)]
    subprocess.run(command, cwd=REPO, timeout=600, check=True)
    return tokenized


def make_run(workdir, name, *overrides):
    return Run.from_config(workdir / "config.yaml", overrides, workdir, workdir / "exp" / name)


def figures(workdir, name, split, key):
    return {line["step"]: line[key] for line in toy.read_metrics(workdir / "exp" / name, split)}


def best_steps(workdir, name):
    return read_json(workdir / "exp" / name / "experiment.json")["best_steps"]


@pytest.mark.parametrize("split", ["train", "valid"])
def test_neither_decoding_nor_an_extension_changes_a_loss(workdir, split):
    assert figures(workdir, "by_wer", split, "loss") == figures(workdir, "plain", split, "loss")


def test_the_logged_wer_is_that_of_stages_7_and_8_and_is_plotted(workdir):
    rates, experiment = figures(workdir, "by_wer", "valid", WER), workdir / "exp/by_wer"
    [best] = best_steps(workdir, "by_wer")
    assert 0 < rates[best] == min(rates.values()) < max(rates.values())
    assert read_json(experiment / "results.json")["asr/valid"]["wer"] == rates[best]
    assert "asr, WER (%)" in (experiment / "report.html").read_text()
    assert not list(experiment.glob(".*scratch"))


def test_with_several_corpora_it_is_that_of_all_their_words(workdir):
    [line] = toy.read_metrics(workdir / "exp/pooled", "valid")
    rates = [line[f"asr/{name}_valid/wer"] for name in "ab"]
    words = [len(" ".join(toy.random_sentences(*SETS[f"{name}_valid"])).split()) for name in "ab"]
    assert rates[0] != rates[1] and line[WER] == pytest.approx(np.average(rates, weights=words))


def test_stages_6_to_9_follow_an_extension(workdir):
    run = make_run(workdir, "by_wer", *COMMANDS["by_wer"][-1])
    header = read_json(run.experiment / "model/config.json")
    assert header["steps"] == best_steps(workdir, "by_wer") and header["steps"][0] > 7
    assert header["config"]["train"]["max_steps"] == 80
    assert pipeline.up_to_date_until(run, 5) == 9
    assert "train.extensions=" in read_json(run.experiment / "results.json")["asr/valid"]["command"]


def test_a_plugins_metric_can_be_better_when_higher(workdir):
    shares, [best] = figures(workdir, "by_own", "valid", OWN), best_steps(workdir, "by_own")
    assert shares[best] == max(shares.values()) > min(shares.values())


def test_a_decoded_metric_also_tries_the_trained_model_against_its_start(workdir):
    scores = figures(workdir, "tuned", "valid", CHRF)
    told = f"chrF: {scores[0]:.2f} at step 0, {scores[20]:.2f} after training"
    assert told in (workdir / "tuned.log").read_text() and best_steps(workdir, "tuned") == [20]


def test_a_decayed_rate_rises_again_as_told_and_the_record_repeats_it(workdir):
    rates = figures(workdir, "by_own", "train", "lr")
    [extension] = read_json(workdir / "exp/by_own/experiment.json")["extensions"]
    old_end = extension["step"]
    assert max(rates) == 4 * old_end and rates[old_end] == rates[max(rates)] == pytest.approx(2e-4)
    assert list(figures(workdir, "by_own", "valid", OWN)) == [old_end, 20, 40, 60]
    assert rates[old_end + 4] > 20 * rates[old_end]
    assert "The rate had decayed" in (workdir / "by_own.log").read_text()
    for split, key in ("train", "lr"), ("train", "loss"), ("valid", OWN):
        assert figures(workdir, "repeated", split, key) == figures(workdir, "by_own", split, key)


def test_a_decoded_metric_stops_a_run_early_and_more_patience_takes_it_on(workdir):
    assert list(figures(workdir, "impatient", "valid", WER)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("plain", ["train.max_steps=79"], "was 80, now 79.*not lowered.*--set train.max_steps=80"),
        ("plain", [], "was 80, now unset.*not lowered"),
        ("plain", ["train={max_steps: 90, patience: 9}"], "not lowered.*train.patience=null"),
        ("plain", ["train={max_steps: 90, lr: 1}"], r"left as it is:\n  train.lr was .*\nTrain a"),
        ("by_own", [*BY_OWN, "train={max_epochs: 12, max_steps: 999}"], "max_epochs still ends"),
        (
            "impatient",
            [*IMPATIENT, "train={patience: 2, max_steps: 99}"],
            "stopped early at step 3",
        ),
    ],
)
def test_limits_that_would_train_no_further_are_refused(workdir, name, overrides, message):
    with pytest.raises(UserError, match=message):
        s5_train.problem(make_run(workdir, name, *overrides))


@pytest.mark.parametrize("lost", ["checkpoints", "optimizer.safetensors"])
def test_without_checkpoints_there_is_nothing_to_go_on_from(workdir, lost):
    skipped = shutil.ignore_patterns(lost)
    shutil.copytree(workdir / "exp/plain", workdir / "exp" / lost, ignore=skipped)
    with pytest.raises(UserError, match=r"no checkpoint left.*train.init_from"):
        s5_train.problem(make_run(workdir, lost, "train.max_steps=90"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.best_metric=WER"], "asr/valid/wer"),
        (["train.best_metric=asr/valid/acuracy"], "'asr/valid/accuracy'"),
        (["train.best_metric=asr/test/wer"], "'asr/valid/wer'"),
        (["train.best_metric=asr/valid/bleu4"], "'asr/valid/bleu'"),
        (["train.best_metric=asr/valid/mcd"], "cannot score the text that asr produces"),
        (["train.best_metric=asr/valid/masked_accuracy"], "not measured on a causal_lm"),
        (["data.mix=[tts]", "train.best_metric=tts/valid/judge_wer"], "Set score.judge"),
        ([BY_WER[0], "train.valid_decode.text.beam=2"], "valid_decode.text.beam .*'beam_size'"),
        (["train.valid_score.normalizer=none"], "has no effect"),
    ],
)
def test_a_wrong_metric_is_refused_as_the_config_is_read(tokenized, overrides, message):
    with pytest.raises(UserError, match=f"^{overrides[-1]}: train.*{message}"):
        make_run(tokenized, "new", *overrides)
