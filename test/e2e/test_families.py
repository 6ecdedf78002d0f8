"""Each kind of model through the stages, to an export that stands alone."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
import tiny
import torch
import toy
from safetensors.torch import load_file
from support import REPO, speechlm
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from speechlm import SpeechLM, UserError
from speechlm.formats.datadir.tables import read_table, write_table
from speechlm.models.folder import WEIGHTS
from speechlm.registry import METRICS
from speechlm.stages.common import pipeline
from speechlm.stages.dry_run import DryRun
from speechlm.stages.s5_train import trial
from speechlm.storage import read_json, write_json
from speechlm.tokenizers.folder import load_tokenizer

pytestmark = pytest.mark.usefixtures("warm")

SENTENCES = ["red green", "green blue white", "blue red red", "white green"]
OVERFIT = [
    "data={valid_set: train, test_sets: [train]}",
    "train={max_steps: 150, lr: 0.01, valid_every: 150, log_every: 150}",
]
LEARNERS = {
    "whisper": [],
    "whisper_trimmed": ["data.mix=[asr, st]"],
    "lora": ["model.lora.rank=8"],
    "openai-gpt": ["train.lr=0.002", "decode.text.beam_size=2"],
    "frozen_whisper": [],
    "trainable_wav2vec2": [],
    "log_mel": ["decode.text={beam_size: 3, ctc_weight: 0.5}"],
    "bert": ["model.mask_share=0.5", "train.lr=0.003"],
}

# These start from the `whisper` and `log_mel` above.
SHOUTED = "data={train_set: shouted, valid_set: shouted, test_sets: [shouted]}"
FOLLOWERS = {
    "wrecked": [
        OVERFIT[0],
        "train={init_from: exp/whisper, max_steps: 2, lr: 1, valid_every: 1}",
    ],
    "unproven": [
        SHOUTED,
        "train={init_from: exp/whisper, max_steps: 2, lr: 1e-5, keep_start: unless_beaten}",
    ],
    "adapted": [
        "data={train_set: other, valid_set: other, test_sets: [train]}",
        "train={init_from: exp/log_mel, max_steps: 2, lr: 1e-6, keep_start: never, save_every: 1}",
    ],
}

# One start-up for all of them; stage 5 would launch a process for each.
TRAIN = """
import contextlib, json, logging, os, pathlib, sys, toy
from speechlm.stages.common import pipeline
from speechlm.stages.s5_train.rank import train_rank
from speechlm.train import ranks

workdir = pathlib.Path(sys.argv[1])
logging.getLogger("speechlm").setLevel(logging.INFO)
with ranks.join_ranks() as joined:
    ranks.join_ranks = lambda _: contextlib.nullcontext(joined)
    for name, overrides in json.loads(sys.argv[2]).items():
        toy.tokenize(workdir, *overrides)
        run = toy.make_run(workdir, *overrides, experiment=workdir / "exp" / name)
        logging.getLogger("speechlm").handlers = [logging.FileHandler(workdir / f"{name}.log")]
        train_rank(run)
        pipeline.execute(run, 6)
    # The last one's newest checkpoint is cut short.
    os.link(run.experiment / "model/model.safetensors", workdir / "first.safetensors")
    os.truncate(run.experiment / "checkpoints/step_2/model.safetensors", 999)
    train_rank(run)
    pipeline.execute(run, 6)
"""


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, tiny_models, plain_workdir):
    folder = tmp_path_factory.mktemp("families")
    sources = shutil.copytree(tiny_models, folder / "pretrained")
    shutil.copy(plain_workdir / "config.yaml", folder)
    for name in ("train", "shouted", "other"):
        toy.write_set(folder / "data" / name, SENTENCES)
    (folder / "data/train/utt2lang").write_text("u0000 en\nu0001 de\nu0002 en\nu0003 de\n")
    texts = read_table(folder / "data/train/text").items()
    write_table(folder / "data/shouted/text", {key: text.upper() for key, text in texts})
    write_table(folder / "data/other/text", {key: f"{text} aqua" for key, text in texts})
    settings = {n: [*tiny.settings(sources)[n], *OVERFIT, *more] for n, more in LEARNERS.items()}
    settings |= FOLLOWERS
    command = [sys.executable, "-c", TRAIN, folder, json.dumps(settings)]
    subprocess.run(command, cwd=REPO / "test" / "helpers", timeout=900, check=True)
    for name, overrides in settings.items():
        run = toy.make_run(folder, *overrides, experiment=folder / "exp" / name)
        pipeline.execute(run, 7)
        pipeline.execute(run, 8)
    shutil.rmtree(sources)
    return folder


def recordings(workdir):
    return list(read_table(workdir / "data" / "train" / "wav.scp").values())


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "bert"])
def test_it_learns_and_its_export_needs_no_source(workdir, name):
    experiment = workdir / "exp" / name
    assert read_json(experiment / "results.json")["asr/train"]["wer"] == 0
    assert SpeechLM.from_pretrained(experiment).transcribe(recordings(workdir)) == SENTENCES
    assert not any(str(workdir) in path.read_text() for path in experiment.glob("model/**/*.json"))


def test_lora_checkpoints_hold_only_what_trains_and_the_export_no_adapter(workdir):
    saved = load_file(workdir / "exp/lora/checkpoints/step_150/model.safetensors")
    exported = load_file(workdir / "exp/lora/model/model.safetensors")
    in_backbone = [name for name in saved if name.startswith("backbone.")]
    assert in_backbone and all("lora_" in name for name in in_backbone)
    assert "backbone.model.layers.0.mlp.up_proj.weight" in exported
    assert not any("lora_" in name for name in exported)


def test_whisper_logs_its_two_losses_apart_and_identifies_the_language(workdir):
    line = toy.read_metrics(workdir / "exp" / "whisper", "valid")[-1]
    words, languages = line["tokens"], 2 * line["examples"]  # language_weight is 2.
    mixed = words * line["recognition_loss"] + languages * line["language_loss"]
    assert line["loss"] == pytest.approx(mixed / (words + languages), rel=1e-4)
    assert line["language_accuracy"] == 1


def test_without_utt2lang_whisper_trains_in_the_languages_that_it_hears(workdir):
    identified = read_table(workdir / "exp/unproven/identified/asr/shouted/utt2lang")
    assert identified == read_table(workdir / "data/train/utt2lang")
    # Nor do the capitals matter: this is the loss that the source ended with.
    ended, began = (toy.read_metrics(workdir / "exp" / n, "valid") for n in ("whisper", "unproven"))
    for key in ("recognition_loss", "language_loss"):
        assert began[0][key] == pytest.approx(ended[-1][key], rel=1e-2)


@pytest.mark.parametrize("name", ["wrecked", "unproven"])
def test_training_that_does_no_good_leaves_the_starting_model(workdir, name):
    start, end = (load_file(workdir / "exp" / n / "model" / WEIGHTS) for n in ("whisper", name))
    torch.testing.assert_close(end, start, rtol=0, atol=0)
    assert read_json(workdir / "exp" / name / "experiment.json")["best_steps"] == [0]
    assert "step 0 is the best" in (workdir / f"{name}.log").read_text()
    first, *_, last = toy.read_metrics(workdir / "exp" / name, "valid")
    assert (first["step"], last["loss"] < first["loss"]) == (0, name == "unproven")


@pytest.mark.parametrize(
    ("before", "after", "winners"),
    [
        ([1], [0], ("start", "trained")),
        ([2, 2], [2, 2], ("start", "trained")),
        ([3, 2], [1, 0], ("trained", "trained")),
        ([9, 0, 3], [0, 7, 2], ("start", "trained")),
        ([1, 1], [1, 2], ("start", "start")),
        ([10], [9], ("trained", "trained")),
        ([10], [30], ("start", "trained")),
    ],
)
def test_who_wins_with_so_many_errors_in_ten_words(before, after, winners):
    assert who_wins("wer", before, after) == winners


@pytest.mark.parametrize(
    ("before", "after", "winners"),
    [
        ([1] * 8, [2] * 8, ("trained", "trained")),
        ([1] * 8, [1] * 7 + [9], ("start", "trained")),
        ([2] * 8, [2] * 8, ("start", "trained")),
        ([2] * 8, [1] * 8, ("start", "start")),
    ],
)
def test_who_wins_by_a_metric_that_is_better_when_higher(before, after, winners):
    assert who_wins("accuracy", before, after) == winners


def who_wins(metric, before, after):
    rows = [np.array([(count, 10) for count in side]) for side in (before, after)]
    wins = (trial.start_wins(r, METRICS[metric], *rows) for r in ("unless_beaten", "if_better"))
    return tuple("start" if won else "trained" for won in wins)


def test_a_dry_run_takes_only_the_export_of_a_whisper_for_a_judge(workdir):
    def report(judge):
        settings = OVERFIT[0], "data.mix=[tts]", f"score.judge=exp/{judge}"
        return DryRun(toy.make_run(workdir, *settings), start=1).report()

    assert f"  judge: {workdir}/exp/whisper_trimmed" in report("whisper_trimmed")
    with pytest.raises(UserError, match=r"score\.judge is .*log_mel, which is no Whisper"):
        report("log_mel")


def test_adapting_to_new_words_forgets_nothing(workdir):
    assert read_json(workdir / "exp/adapted/results.json")["asr/train"]["wer"] == 0
    text = load_tokenizer(workdir / "exp/adapted/model/tokenizers/text")
    assert text.decode(text.encode("red aqua")) == "red aqua"


def test_a_finished_run_trains_again_from_before_a_damaged_checkpoint(workdir):
    assert re.search("resuming from .*step_1", (workdir / "adapted.log").read_text())
    first, second = workdir / "first.safetensors", workdir / "exp/adapted/model" / WEIGHTS
    assert not first.samefile(second) and first.read_bytes() == second.read_bytes()


def test_whispers_export_runs_in_plain_transformers(workdir):
    folder = workdir / "exp" / "whisper" / "model"
    model, report = WhisperForConditionalGeneration.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    assert read_json(folder / "config.json")["architectures"] == [type(model).__name__]
    processor = WhisperProcessor.from_pretrained(folder)
    clips = [soxr.resample(soundfile.read(p)[0], toy.RATE, 16000) for p in recordings(workdir)]
    mel = processor(clips, sampling_rate=16000, return_tensors="pt").input_features
    texts = processor.batch_decode(model.generate(mel, task="transcribe"), skip_special_tokens=True)
    assert [text.strip() for text in texts] == SENTENCES


def export(model, directory):
    return speechlm("export", model, directory, "--format", "ctranslate2")


def test_an_export_that_would_be_wrong_or_replace_files_is_refused(workdir, tmp_path):
    trimmed = shutil.copytree(workdir / "exp/whisper/model", tmp_path / "trimmed")
    header = read_json(trimmed / "config.json")
    header["config"]["model"]["whisper"]["trim"] = True
    write_json(trimmed / "config.json", header)
    for model, name, cause in [
        (trimmed, "new", "model.whisper.trim: false"),
        (workdir / "exp/bert", "new", "only a Whisper"),
        (workdir / "exp/whisper", "trimmed", "new or empty folder"),
    ]:
        result = export(model, tmp_path / name)
        assert result.returncode == 2 and cause in result.stderr
    assert list(tmp_path.iterdir()) == [trimmed]


def test_the_masked_lm_is_scored_on_its_masks_and_fills_in_a_users(workdir):
    result = read_json(workdir / "exp/bert/results.json")["mlm/train"]
    assert (result["masked_accuracy"], result["tokens"]) == (100, 6)
    model = SpeechLM.from_pretrained(workdir / "exp" / "bert")
    assert model.generate("mlm", "rot grün", start="red [MASK]").output == "red green"
    with pytest.raises(UserError, match="give one with masks"):
        model.generate("mlm", "rot grün")


def test_a_pretrained_model_is_scored_as_it_is_with_a_test_set_alone(tmp_path, tiny_models):
    script = toy.make_recipe(tmp_path / "recipe", tmp_path / "corpus")
    toy.write_set(
        tmp_path / "corpus" / "test", [*SENTENCES, " ".join(SENTENCES * 2)]
    )  # Over 2 windows.
    (tmp_path / "recipe/local/data.sh").write_text('cp -r "$1"/test "$2"\n')
    (tmp_path / "recipe/conf/default.yaml").write_text(
        "model: {pretrained: whisper}\ntrain: {max_steps: 0}\n"
    )
    command = [script, "--corpus", tmp_path / "corpus", "--nj", "1"]
    result = subprocess.run(
        command, cwd=tiny_models, capture_output=True, text=True, timeout=400, check=False
    )
    assert result.returncode == 0, result.stderr
    paths = list(read_table(tmp_path / "corpus/test/wav.scp").values())
    decoded = read_table(tmp_path / "recipe/exp/default/decode/asr/test/text")
    published = SpeechLM.from_pretrained(tiny_models / "whisper")
    assert list(decoded.values()) == [published.generate("asr", path).output for path in paths]


def test_a_source_that_changed_since_training_is_refused(untrained):
    from speechlm.train import start

    config, _, model = untrained("lora")
    digest = start.frozen_digest(model, config)
    start.check_frozen(model, config, digest)
    model.backbone.model.norm.weight[0] += 1
    with pytest.raises(UserError, match="have changed since training began"):
        start.check_frozen(model, config, digest)
