"""Each check takes a `Machine`, and returns its figures or raises `Failed` or `Skipped`."""

import json
import math
import os
from functools import partial
from pathlib import Path

from machine import REPO, Failed, Skipped

LOSS_TOLERANCE = 1e-3
# Adam hides a gradient that is wrong by a factor, so its norm is compared too.
NORM_TOLERANCE = 1e-2
DEMO_LIMITS = {("asr/test", "wer"): 2.0, ("tts/test", "mcd"): 5.0}
FSDD_LIMITS = {("asr/test", "wer"): 1.5}
FEW_STRINGS = "--num_train {} --num_valid 8 --num_test 3"

# The demo's model, with two tasks and several streams; and AN4's, with convolutions, dropout, CTC
# and a prefix that is seen both ways. Both train on the demo's speech.
MODELS = {
    "demo": ["egs/demo/conf/default.yaml", "tokenizers.audio_output.codebook_size=32"],
    "an4": ["egs/an4/conf/default.yaml", "augment.speeds=[1]", "tokenizers.audio.sample_rate=8000"],
}


def _recipe(machine, name, limits, *options):
    options = [
        *options,
        "--ngpu",
        int(not machine.rehearses),
        "--nj",
        1 if machine.rehearses else 4,
    ]
    if machine.rehearses:
        for setting in ("train.max_steps=4", "train.tensorboard=false", "decode.max_utterances=1"):
            options += ["--set", setting]
    output = machine.recipe(name, name, *options)
    experiment = machine.folder / name / "exp" / "default"
    output += (experiment / "log" / "decode.1.log").read_text()
    for work in ("training", "decoding"):
        if f"{work} on {machine.device}" not in output:
            raise Failed(f"{work} was not on {machine.device}; see {experiment / 'log'}")
    if not (experiment / "default.tar.gz").is_file():
        raise Failed(f"stage 9 left no archive in {experiment}")
    results = json.loads((experiment / "results.json").read_text())
    for (use, metric), limit in limits.items():
        # Four steps teach nothing, so a rehearsal only needs a score.
        if not results[use][metric] <= (math.inf if machine.rehearses else limit):
            raise Failed(f"{metric} is {results[use][metric]:.3g}, above {limit}")
    return {metric: results[use][metric] for use, metric in limits}


def demo(machine):
    few = ["--local_data_opts", FEW_STRINGS.format(40)] if machine.rehearses else []
    return _recipe(machine, "demo", DEMO_LIMITS, *few)


def fsdd(machine):
    corpora = Path(os.environ.get("CORPORA") or REPO.parent / "shared" / "corpora")
    corpus = Path(os.environ.get("FSDD") or corpora / "fsdd").absolute()
    if not corpus.is_dir():
        why = f"there is no {corpus}, and nothing is downloaded; set FSDD or CORPORA"
        raise Skipped(why) if machine.rehearses else Failed(why)
    if machine.rehearses:
        clips, corpus = sorted(corpus.rglob("[01]_*_[058].wav")), machine.folder / "fsdd_clips"
        corpus.mkdir()
        for clip in clips:
            (corpus / clip.name).symlink_to(clip)
    return _recipe(machine, "fsdd", FSDD_LIMITS, "--corpus", corpus)


def _steps(machine):
    return 6 if machine.rehearses else 60


def _arguments(machine, model):
    """For `speechlm train`, once the speech is tokenized for that model."""
    config, *settings = MODELS[model]
    workdir = f"{model}_tokens"

    def tokenize():
        options = ["--config", REPO / config, "--stop_stage", 4, "--nj", 1, "--ngpu", 0]
        options += ["--local_data_opts", FEW_STRINGS.format(40 if machine.rehearses else 400)]
        machine.recipe("demo", workdir, *options, *(f"--set={one}" for one in settings))

    machine.once(workdir, tokenize)
    steps = _steps(machine)
    train = {"max_steps": steps, "valid_every": steps // 2, "save_every": steps // 3}
    train |= {"lr": 1e-3, "warmup_steps": steps // 6, "log_every": 1, "tensorboard": False}
    train |= {"tokens_per_step": 300 if machine.rehearses else 1000, "precision": "fp32"}
    settings += [f"train={json.dumps(train)}", *["model.layers=2"] * machine.rehearses]
    return ["--train-config", REPO / config, "--workdir", machine.folder / workdir, *settings]


def _compare(machine, name, model="demo"):
    """With one unbroken run on the CPU, in one micro-batch a step and without ZeRO."""
    reference = f"{model}_reference"
    machine.once(reference, lambda: machine.train(reference, "cpu", _arguments(machine, model)))
    return gaps(*(machine.folder / one / "metrics.jsonl" for one in (name, reference)))


def gaps(path, reference):
    ours, theirs = (list(map(json.loads, p.read_text().splitlines())) for p in (path, reference))
    places = [[(line["step"], line["split"]) for line in lines] for lines in (ours, theirs)]
    if places[0] != places[1]:
        raise Failed(f"{path} does not have the steps of {reference}")
    figures = {"steps": ours[-1]["step"], "loss_gap": 0.0, "norm_gap": 0.0}
    for one, other in zip(ours, theirs, strict=True):
        # What is not finite is written as null.
        loss_gap = abs((one["loss"] or math.nan) - other["loss"])
        norm_gap = abs((one.get("grad_norm", 1) or math.nan) / other.get("grad_norm", 1) - 1)
        if not (loss_gap <= LOSS_TOLERANCE and norm_gap <= NORM_TOLERANCE):
            raise Failed(
                f"at step {one['step']} the {one['split']} loss is {loss_gap:.1e} off, and the "
                f"gradient's norm {norm_gap:.2%}; see {path}"
            )
        figures["loss_gap"] = max(figures["loss_gap"], loss_gap)
        figures["norm_gap"] = max(figures["norm_gap"], norm_gap)
    return figures


def same_losses(machine, name, settings=(), model="demo", deepspeed=None):
    arguments = [*_arguments(machine, model), *settings]
    if deepspeed:
        (path := machine.folder / f"{name}.json").write_text(json.dumps(deepspeed))
        arguments.append(f"train.deepspeed_config={json.dumps(str(path))}")
    machine.train(name, machine.device, arguments)
    return _compare(machine, name, model)


def resume(machine, name, first_on_gpu, zero_stage=0):
    arguments, steps = _arguments(machine, "demo"), _steps(machine)
    cpu, gpu = ("cpu", arguments), (machine.device, [*arguments, f"train.zero_stage={zero_stage}"])
    first, second = (gpu, cpu) if first_on_gpu else (cpu, gpu)
    machine.train(name, *first, killed_at=steps // 2)
    if f"step_{steps // 3}\n" not in machine.train(name, *second).partition("resuming from")[2]:
        raise Failed(f"it did not resume at step {steps // 3}; see {machine.folder / name}.log")
    return _compare(machine, name)


def _named(part, check, variants):
    return {f"{part}/{name}": partial(check, name=name, **one) for name, one in variants.items()}


_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# By default ZeRO-3 would leave the parameters of so small a model whole.
_PARTITION = {"stage3_param_persistence_threshold": 0}
_PIECES = "train.micro_batch_tokens=150"
_PARALLELISM = {
    "compiled": {"settings": ["train.compile=true"]},
    "dropout_ctc": {"settings": [_PIECES], "model": "an4"},
    **{f"zero{stage}": {"settings": [f"train.zero_stage={stage}"]} for stage in range(3)},
    "zero3": {"settings": ["train.zero_stage=3"], "deepspeed": {"zero_optimization": _PARTITION}},
    "micro_batches": {"settings": [_PIECES]},
    "micro_batches_zero2": {"settings": [_PIECES, "train.zero_stage=2"]},
    "recomputed": {"settings": ["train.activation_checkpointing=true"]},
    "offloaded": {
        "settings": [_PIECES, "train.zero_stage=2"],
        "deepspeed": {"zero_optimization": _OFFLOAD},
    },
}
_MOVES = {
    "gpu_to_cpu": {"first_on_gpu": True},
    "cpu_to_gpu": {"first_on_gpu": False},
    "cpu_to_gpu_zero2": {"first_on_gpu": False, "zero_stage": 2},
    "cpu_to_gpu_zero3": {"first_on_gpu": False, "zero_stage": 3},
}
# The longest start first.
CHECKS = {
    "recipes/fsdd": fsdd,
    "recipes/demo": demo,
    **_named("same_losses", same_losses, _PARALLELISM),
    **_named("resume", resume, _MOVES),
}
