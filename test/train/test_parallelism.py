"""Every model family trains alike on one rank, under ZeRO, in a pipeline and compiled.

All train with dropout.

Ranks are slow to start, so one launch for each number of them runs all these scenarios.
"""

import json
import math
from dataclasses import replace

import pytest
import tiny
import torch
import toy
from architectures import tiny_config
from safetensors.torch import load_file

from speechlm.errors import UserError
from speechlm.stages import s5_train as train_stage
from speechlm.stages.common.datasets import training_data
from speechlm.train.checkpoints import Checkpoints
from speechlm.train.start import averaged_model

CLIP = 0.3
COMMON = ["train.max_steps=10", "train.valid_every=5", f"train.clip_norm={CLIP}"]
COMMON += ["model.dropout=0.1"]
MIXED = ["data.mix=[asr, textlm]", "train.tokens_per_step=45", "train.micro_batch_tokens=24"]
WHISPER = ["train.tokens_per_step=110", "train.micro_batch_tokens=60"]
CODES = "type: residual_mel, sample_rate: 8000, channels: 12, streams: 3, codebook_size: 16"
CLIPS = (
    "conditions: [{file: noisy.scp, tokenizer: mel}], targets: [{file: wav.scp, tokenizer: mel}]"
)
SPEAKING = [
    "data.mix=[audiolm, textlm, {task: se, weight: 0.5}]",
    f"tasks.se={{{CLIPS}, autoregressive: false, copy_voice: true}}",
    "tokenizers.mel={type: dmel, sample_rate: 8000, channels: 4, frame_rate: 25, stack: 2}",
    f"tokenizers.audio_output={{{CODES}, frame_rate: 25}}",
]
DECODED = "asr/valid/decoded_perplexity"
# By name, one of `tiny.settings` and what is added to it.
MODELS = {
    "scratch": ["log_mel", *MIXED, f"train.best_metric={DECODED}", "decode.text.max_frames=3"],
    "tied": ["llama", *MIXED],
    "depth": ["llama", *MIXED, *SPEAKING, "model.stream_pattern=depth"],
    "lora": ["frozen_whisper", *MIXED, "model.lora={rank: 2}"],
    "whisper_encoder": ["trainable_whisper", *MIXED],
    "wav2vec2_encoder": ["trainable_wav2vec2", *MIXED],
    "bert": ["bert", MIXED[1], "train.micro_batch_tokens=21"],
    "whisper": ["whisper_trimmed", *WHISPER],
    "decoder_only": ["whisper_trimmed", *WHISPER, "train.freeze=[backbone.model.encoder]"],
}
WITH_ENCODERS = "scratch", "lora", "whisper_encoder", "wav2vec2_encoder"
FAMILIES = "scratch", "tied", "lora", "whisper", "bert"
SHORT = 5
# (model, ranks, ZeRO stage). These stop after SHORT steps.
SHARDED = [("scratch", 2, zero) for zero in range(4)]
SHARDED += [("lora", 2, 1), ("lora", 2, 3), ("whisper_encoder", 2, 2), ("whisper_encoder", 2, 3)]
SHARDED += [("wav2vec2_encoder", 2, 0), ("wav2vec2_encoder", 2, 3)]
SHARDED += [("whisper", 2, 2), ("bert", 2, 0), ("depth", 2, 3)]
# (model, ranks). With one micro-batch on each rank.
RECUT = [(model, ranks) for model in ("scratch", "whisper") for ranks in (1, 2)]
# (model, ranks, ZeRO stage, pipeline stages). Only four stages part Whisper's tied weights.
PIPED = [(model, 2, 0, 2) for model in (*FAMILIES, "decoder_only", "depth")]
PIPED += [(model, 4, 1, 2) for model in FAMILIES[:4]]
PIPED += [("whisper", 4, 0, 4)]
# Their layers differ in kind. They stop after 3 steps: each step multiplies Qwen's rounding by 10.
LAYERED = "gemma3", "olmo3", "qwen3_5_text"
BF16 = [(model, 2, zero, 1) for model, zero in zip(FAMILIES, (1, 0, 1, 2, 0), strict=True)]
BF16 += [("wav2vec2_encoder", 2, 0, 1), ("tied", 2, 0, 2), ("whisper", 2, 1, 2)]
# (model, ranks, ZeRO stage, pipeline stages, precision)
COUNTED = [(model, 1, 0, 1, "fp32") for model in FAMILIES]
COUNTED += [("tied", 1, 0, 1, "bf16"), ("tied", 2, 0, 1, "fp32"), ("tied", 2, 1, 1, "fp32")]
COUNTED += [("tied", 2, 2, 1, "bf16"), ("tied", 2, 3, 1, "fp16"), ("whisper", 2, 0, 2, "fp16")]
RECOMPUTE = "train.activation_checkpointing=true"
SAVING = "train.save_every=1", "train.keep_last=9"


def name_of(model, ranks=1, zero=0, stages=1, *, kind=""):
    return f"{kind}{model}_{ranks}_{zero}_{stages}"


@pytest.fixture(scope="module")
def settings(family, tmp_path_factory):
    models = dict(MODELS)
    for kind in LAYERED:
        torch.manual_seed(0)
        tiny.save_language_model(kind, folder := tmp_path_factory.mktemp(kind), tiny_config(kind))
        models[kind] = [*MODELS["tied"], f"model.pretrained={folder}"]
    return {model: [*family(*more), *COMMON] for model, more in models.items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_scenarios, plain_workdir, settings, partition_everything):
    launches = {1: [], 2: [], 4: []}

    def add(model, ranks=1, zero=0, stages=1, *more, kind="", **options):
        layout = [f"train.zero_stage={zero}", f"train.pipeline_stages={stages}"]
        overrides = [*settings[model], *layout, partition_everything, *more]
        name = name_of(model, ranks, zero, stages, kind=kind)
        launches[ranks].append({"name": name, "set": overrides, **options})

    for model in MODELS:
        add(model)
    for layout in SHARDED:
        add(*layout, signal_at=SHORT)
    for model, ranks in RECUT:
        add(model, ranks, 0, 1, "train.micro_batch_tokens=1000", kind="recut", signal_at=SHORT)
    for layout in PIPED:
        add(*layout, *[RECOMPUTE] * (layout[1] == 4))
    for model in LAYERED:
        add(model, signal_at=3)
        add(model, 2, 0, 2, RECOMPUTE, signal_at=3)
    for layout in BF16:
        add(*layout, "train.precision=bf16", kind="bf16", signal_at=3)
    add("scratch", 1, 0, 1, "train.compile=true", RECOMPUTE, name="compiled")
    for *layout, precision in COUNTED:
        options = {"kind": f"syncs_{precision}", "count_syncs": True, "has_fp16": True}
        add(*layout, f"train.precision={precision}", "train.log_every=3", signal_at=4, **options)
    add("tied", 1, 0, 1, "train.precision=fp16", kind="fp16", has_fp16=True)
    add("tied", name="moved_tied", signal_at=3)
    add("tied", 2, 0, 2, name="moved_tied", signal_at=6)
    add("tied", 4, 1, 2, name="moved_tied")
    add("lora", 2, 0, 2, name="moved_lora", signal_at=6)
    add("lora", 2, 1, 1, name="moved_lora")
    add("tied", 4, 1, 2, *SAVING, name="spoiled", spoil_at=[2], signal_at=3)
    add("tied", 2, 3, 1, "train.compile=true", name="chunked", most_logits=50_000, signal_at=4)
    add("tied", 2, 0, 3, name="indivisible")
    add("tied", 4, 0, 4, name="shallow")

    output = tmp_path_factory.mktemp("layouts")
    for ranks, scenarios in launches.items():
        train_scenarios(ranks, output, scenarios, plain_workdir)
    return output


def read_lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


def figures(experiment, key, split="train"):
    return [line[key] for line in toy.read_metrics(experiment, split)]


def saved(experiment, step, part="model"):
    return load_file(experiment / "checkpoints" / f"step_{step}" / f"{part}.safetensors")


def assert_alike(experiment, reference, steps=10):
    assert figures(experiment, "step") == list(range(1, steps + 1))
    validations = sum(step <= steps for step in figures(reference, "step", "valid"))
    for split, count in (("train", steps), ("valid", validations)):
        for key in ("loss", "accuracy", "examples", *["grad_norm"] * (split == "train")):
            # At step 0 our end token ties with the backbone's, and rounding picks the winner.
            first = int(key == "accuracy" and figures(reference, "step", split)[0] == 0)
            expected = figures(reference, key, split)[first:count]
            assert figures(experiment, key, split)[first:] == pytest.approx(expected, rel=2e-5), key
    assert sum(norm > CLIP for norm in figures(experiment, "grad_norm")) > steps / 2


@pytest.mark.parametrize("layout", PIPED, ids=str)
def test_a_pipeline_gives_the_losses_and_norms_of_one_stage(runs, layout):
    experiment = runs / name_of(*layout)
    assert_alike(experiment, runs / name_of(layout[0]))
    steps = [line["positions"] for line in read_lines(experiment / "rank0.jsonl")]
    assert len({size for step in steps for size in step}) > 3, "lengths hardly varied"
    assert len(set(map(len, steps))) > 1, "the number of micro-batches never varied"


@pytest.mark.parametrize("model", LAYERED)
def test_so_does_one_whose_layers_differ_in_kind(runs, model):
    assert_alike(runs / name_of(model, 2, 0, 2), runs / name_of(model), 3)


@pytest.mark.parametrize("layout", [("tied", 4, 1, 2), ("lora", 2, 0, 2), ("whisper", 4, 0, 4)])
def test_a_pipeline_saves_and_exports_what_one_stage_does(
    runs, settings, plain_workdir, layout, tmp_path
):
    run = toy.make_run(plain_workdir, *settings[layout[0]])
    data, both = training_data(run.workspace()), (name_of(*layout), name_of(layout[0]))
    moments = (saved(runs / name, 10, "optimizer") for name in both)
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-6)
    folders = (Checkpoints(runs / name / "checkpoints") for name in both)
    exports = (
        dict(averaged_model(run.config, data, {}, one, [5, 10], tmp_path)[0]) for one in folders
    )
    torch.testing.assert_close(*exports, rtol=0, atol=2e-4)


def test_a_stage_holds_only_its_own_layers_and_tables(runs):
    experiment = runs / name_of("whisper", 4, 0, 4)
    held = [read_lines(experiment / f"rank{rank}.jsonl")[-1]["held"] for rank in range(4)]

    def holders(part):
        return [rank for rank, names in enumerate(held) if any(part in name for name in names)]

    layers = [f"{half}.layers.{number}." for half in ("encoder", "decoder") for number in (0, 1)]
    assert list(map(holders, layers)) == [[0], [1], [2], [3]]
    assert (holders("conv1"), holders("embed_tokens")) == ([0], [2, 3])


@pytest.mark.parametrize("model", ["tied", "lora"])
def test_a_run_resumes_across_numbers_of_stages(runs, model):
    experiment = runs / f"moved_{model}"
    assert [one["step"] for one in read_lines(experiment / "outcomes.jsonl")][-2:] == [6, 10]
    assert_alike(experiment, runs / name_of(model))


@pytest.mark.parametrize("name", [name_of("lora"), "moved_lora"])
def test_lora_checkpoints_hold_only_what_trains(runs, name):
    in_backbone = [key for key in saved(runs / name, 10) if key.startswith("backbone.")]
    assert len(in_backbone) == 3 * 7 * 2, "two matrices for each linear layer"
    assert all(".lora_" in key for key in in_backbone)


def test_every_stage_skips_an_update_that_is_not_finite(runs):
    first, second, third = (saved(runs / "spoiled", step) for step in (1, 2, 3))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(
        third[name].isfinite().all() and not third[name].equal(second[name]) for name in third
    )
    assert "step 2 skipped" in (runs / "spoiled" / "log").read_text()


@pytest.mark.parametrize(
    ("name", "message"), [("indivisible", "divide the 2 rank"), ("shallow", "has 3 layer")]
)
def test_ranks_refuse_a_pipeline_that_cannot_run(runs, name, message):
    assert message in read_lines(runs / name / "outcomes.jsonl")[0]["error"]


@pytest.mark.parametrize(
    ("model", "stages", "ranks", "message"),
    [
        ("scratch", 2, None, "divide the 1 rank.*--nproc"),
        ("scratch", 4, 4, "has 3 layer.*3 or less"),
    ],
)
def test_stage_5_refuses_it_before_any_rank_starts(
    tmp_path, plain_workdir, settings, model, stages, ranks, message
):
    overrides = *settings[model], f"train.pipeline_stages={stages}"
    run = toy.make_run(plain_workdir, *overrides, experiment=tmp_path)
    with pytest.raises(UserError, match=message):
        train_stage.execute(replace(run, nproc=ranks))
    assert not list(tmp_path.glob("log/train.*"))


@pytest.mark.parametrize("layout", SHARDED, ids=str)
def test_two_ranks_give_the_figures_of_one(runs, layout):
    experiment = runs / name_of(*layout)
    assert_alike(experiment, runs / name_of(layout[0]), SHORT)
    if layout[0] in WITH_ENCODERS:
        steps = zip(*(read_lines(experiment / f"rank{n}.jsonl") for n in (0, 1)), strict=True)
        tasks = [[set().union(*line["datasets"]) for line in lines] for lines in steps]
        assert any({1} in pair and 0 in set.union(*pair) for pair in tasks), "none had only text"


@pytest.mark.parametrize("layout", [one for one in SHARDED + PIPED if "scratch" in one], ids=str)
def test_the_copy_that_decodes_has_the_weights_that_the_ranks_share(runs, layout):
    """Stage 8's perplexity, on rank 0's copy, against the one that the ranks count together."""
    experiment = runs / name_of(*layout)
    counted = figures(experiment, "asr/valid/perplexity", "valid")
    assert counted and figures(experiment, DECODED, "valid") == pytest.approx(counted, rel=1e-5)


@pytest.mark.parametrize("layout", RECUT, ids=str)
def test_dropout_does_not_follow_the_size_of_micro_batches(runs, layout):
    both = runs / name_of(*layout, kind="recut"), runs / name_of(layout[0])
    assert_alike(*both, SHORT)
    cuts = [[len(line["positions"]) for line in read_lines(one / "rank0.jsonl")] for one in both]
    assert max(cuts[0]) == 1 < max(cuts[1])


def test_zero_3_works_with_compiled_layers_and_a_loss_in_chunks(runs):
    assert_alike(runs / "chunked", runs / name_of("tied"), 4)
    assert read_lines(runs / "chunked" / "rank0.jsonl")[-1]["graphs"] == 4, "layer and loss, twice"


@pytest.mark.parametrize("layout", BF16, ids=str)
def test_bf16_follows_fp32(runs, layout):
    experiment, reference = runs / name_of(*layout, kind="bf16"), runs / name_of(layout[0])
    for key, tolerance in (("loss", 0.03), ("grad_norm", 0.15)):
        expected = figures(reference, key)[:3]
        assert figures(experiment, key) == pytest.approx(expected, rel=tolerance)
        assert figures(experiment, key) != pytest.approx(expected, rel=1e-5)


def test_fp16_without_zero_updates_with_gradients_of_the_right_size(runs):
    experiment = runs / name_of("tied", kind="fp16")
    updates = read_lines(experiment / "outcomes.jsonl")[0]["updates"]
    squares = [v for k, v in saved(experiment, 10, "optimizer").items() if k.endswith("_sq")]
    # Every gradient was clipped, so Adam's mean of their squares is known.
    mean = sum(square.sum() for square in squares) / (1 - 0.98**updates)
    assert math.sqrt(mean) == pytest.approx(CLIP, rel=0.01)


def test_compiled_layers_give_the_same_losses_and_serve_new_lengths(runs):
    assert_alike(runs / "compiled", runs / name_of("scratch"))
    steps = read_lines(runs / "compiled" / "rank0.jsonl")
    assert steps[0]["graphs"] == steps[4]["graphs"] > 0
    assert steps[5]["graphs"] == steps[9]["graphs"], "only validation, after step 5, adds any"


@pytest.mark.parametrize("layout", COUNTED, ids=str)
def test_the_host_waits_for_the_device_only_to_log(runs, layout):
    _, ranks, zero, _, precision = layout
    experiment = runs / name_of(*layout[:4], kind=f"syncs_{precision}")
    first = 2 if zero == 3 else 0  # In its first steps, ZeRO-3 agrees on the order of the layers.
    fetch = ["stepper.py:results"]
    # The log line comes between steps 3 and 4. In fp16 each step needs the last one's loss scale.
    expected = [[], fetch, fetch, fetch] if precision == "fp16" else [[], [], [], fetch]
    for rank in range(ranks):
        steps = read_lines(experiment / f"rank{rank}.jsonl")
        assert [step["syncs"] for step in steps[first:]] == expected[first:]
