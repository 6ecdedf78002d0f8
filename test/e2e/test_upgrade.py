"""A work folder made by an earlier release's own code, and what this one does with it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import soundfile
import toy
from earlier_release import unpack_release
from support import REPO

from speechlm import SpeechLM
from speechlm.formats.datadir.tables import read_rejections, read_table
from speechlm.models.folder import ModelFolder

pytestmark = pytest.mark.usefixtures("warm")

STEPS = 120


def write_corpus(corpus):
    """The release read only one shard of each set. A test clip is also in each training shard."""
    corpus.mkdir()
    shards = {"train.00": 20, "train.01": 20, "valid": 4, "test.00": 3, "test.01": 3}
    for seed, (name, count) in enumerate(shards.items()):
        rows = []
        for number, sentence in enumerate(toy.random_sentences(count, seed)):
            is_twin = number == 0 and name != "valid"
            sentence, noise = (
                ("red blue", 0) if is_twin else (sentence, 1e-5 * (seed * 20 + number))
            )
            path = corpus / f"{name.replace('.', '_')}_{number}.wav"
            soundfile.write(path, toy.say(sentence.split(), "ann", noise), toy.RATE)
            rows.append(json.dumps({"audio_filepath": path.name, "text": sentence}) + "\n")
        (corpus / f"{name}.jsonl").write_text("".join(rows))


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Its experiment `whole` was trained and scored; `half` is the same run, stopped early."""
    root = tmp_path_factory.mktemp("upgrade")
    release = unpack_release(root / "release", "egs/TEMPLATE")
    write_corpus(root / "corpus")
    # No rate and no warm-up: this run depends on the defaults.
    config = root / "config.yaml"
    train = {"max_steps": STEPS, "tokens_per_step": 100, "log_every": 1, "tensorboard": False}
    config.write_text(json.dumps(toy.CONFIG | {"train": train}))
    workdir = root / "work"

    def command(tree, tag, *options):
        where = [f"SPEECHLM_BIN={Path(sys.executable).parent}"]
        where += [f"PYTHONPATH={tree}"] * (tree != REPO)
        script = ["env", "-C", root, *where, tree / "egs/TEMPLATE/run.sh", "--config", config]
        return [*script, "--workdir", workdir, "--tag", tag, "--nj", "1", *options]

    def run(tag, *options, tree=REPO, status=0):
        words = list(map(str, command(tree, tag, *options)))
        result = subprocess.run(words, capture_output=True, text=True, timeout=400, check=False)
        assert result.returncode == status, result.stderr
        return result.stderr

    half, whole = workdir / "exp/half", workdir / "exp/whole"
    with toy.Background(
        root / "log", *command(release, "half", "--corpus", root / "corpus")
    ) as job:
        metrics = half / "metrics.jsonl"
        job.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        os.killpg(job.process.pid, signal.SIGTERM)
        assert job.wait() == 75, job.output
    assert toy.read_metrics(half, "train")[-1]["step"] < STEPS
    shutil.copytree(half, whole)
    run("whole", "--stop_stage", 8, tree=release)  # Its stage 9 fails on Python before 3.11.4.
    assert len(read_table(workdir / "data/train/text")) < 40
    folders = {"dir": workdir, "half": half, "whole": whole, "corpus": root / "corpus"}
    return SimpleNamespace(run=run, release=release, **folders)


def test_its_model_opens_and_says_the_same(work):
    model = SpeechLM.from_pretrained(work.whole / "model")
    for key, words in read_table(work.whole / "decode/asr/test/text").items():
        assert model.transcribe(read_table(work.dir / "data/test/wav.scp")[key]) == words


def test_its_run_resumes_on_its_own_tokens_and_is_scored_on_the_mended_set(work):
    said = work.run("half", "--stage", 5)
    assert "resuming from" in said and "goes on with the tokens that it began with" in said
    ours, theirs = (toy.read_metrics(one, "train") for one in (work.half, work.whole))
    assert len(ours) == STEPS
    assert [one["loss"] for one in ours] == pytest.approx([one["loss"] for one in theirs], rel=1e-4)
    assert len(read_table(work.dir / "data/train/text")) == 40
    results = json.loads((work.half / "results.json").read_text())["asr/test"]
    assert (results["utterances"], results["seen_in_training"]) == (6, 2)


def test_its_lost_tokenizers_are_made_again_and_still_fit_its_model(work):
    shutil.rmtree(work.dir / "dump/tokenizers")
    said = work.run("half", "--stage", 3, "--stop_stage", 5)
    assert "text: sentencepiece" in said and said.count("up to date") == 2


def test_its_export_learns_how_long_its_clips_were_without_the_checkpoints(work):
    weights = (work.whole / "model/model.safetensors").read_bytes()
    shutil.rmtree(work.whole / "checkpoints")
    work.run("whole", "--stop_stage", 6)
    usual, longest = ModelFolder.open(work.whole).clip_seconds["asr"]
    assert usual < longest == pytest.approx(5 * 0.12, abs=0.05)
    assert (work.whole / "model/model.safetensors").read_bytes() == weights


def test_a_new_experiment_beside_it_gets_the_mended_data(work):
    work.run("new", "--stop_stage", 4)
    left_out = read_rejections(work.dir / "dump/train/rejected.tsv")
    assert len(left_out) == 2 and all("equals a validation or test" in r.reason for r in left_out)
    headers = work.dir.glob("dump/tokens/train/wav*/tokens.json")
    assert 40 in {json.loads(path.read_text())["utterances"] for path in headers}


def test_its_fine_tuning_of_whisper_resumes(work, tiny_models, tmp_path):
    train = {"max_steps": 8, "tokens_per_step": 200, "log_every": 1, "save_every": 4}
    model = {"family": "whisper", "pretrained": str(tiny_models / "whisper")}
    settings = {"model": model | {"whisper": {"language": "en"}}, "train": train}
    (config := tmp_path / "whisper.yaml").write_text(json.dumps(settings))
    for seed, name in enumerate(["train", "valid", "test"]):
        toy.write_set(tmp_path / "data" / name, toy.random_sentences(12, seed))
    options = "--config", config, "--workdir", tmp_path, "--stage", 2, "--stop_stage", 5
    work.run("tuned", *options, tree=work.release)
    theirs = toy.read_metrics(experiment := tmp_path / "exp/tuned", "train")
    # As if it had been killed before its last checkpoint.
    shutil.rmtree(experiment / "checkpoints/step_8")
    record = json.loads((experiment / "experiment.json").read_text())
    del record["best_steps"]
    (experiment / "experiment.json").write_text(json.dumps(record))

    assert "checkpoints/step_4" in work.run("tuned", *options)
    ours = toy.read_metrics(experiment, "train")
    assert [one["loss"] for one in ours] == pytest.approx([one["loss"] for one in theirs], rel=1e-4)


def test_a_change_by_the_user_is_not_taken_for_a_mend(work):
    manifest = work.corpus / "train.00.jsonl"
    manifest.write_text(manifest.read_text().replace("green", "white"))
    assert "train/text has changed" in work.run("whole", status=2)
