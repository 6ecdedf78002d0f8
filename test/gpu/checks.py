"""Each check takes a `Machine`, and returns its figures or raises `Failed` or `Skipped`."""

import importlib
import json
import math
import os
import statistics
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import training
from machine import REPO, Child, Failed, Skipped

LOSS_TOLERANCE = 1e-3
# Adam hides a gradient that is wrong by a factor, so its norm is compared too.
NORM_TOLERANCE = 1e-2
# In half precision, many micro-batches may be this many times as far from fp32 as one is.
MOST_GROWTH = 2
# Of a loss in bf16 and compiled, relative to that in fp32.
DEFAULTS_TOLERANCE = 0.03
MOST_STARTS = 5
ARCHITECTURE_JOBS = 6
# Relative to the norm of a hidden state.
KERNEL_TOLERANCES = {"fp32": 1e-4, "bf16": 0.05}
_SHRUNK = "smaller pieces"
DEMO_LIMITS = {("asr/test", "wer"): 2.0, ("tts/test", "mcd"): 5.0}
FSDD_LIMITS = {("asr/test", "wer"): 1.5}

# The demo's model, with two tasks and several streams; and AN4's, with convolutions, dropout, CTC
# and a prefix that is seen both ways. Both train on the demo's speech.
MODELS = {
    "demo": {"tokenizers": {"audio_output": {"codebook_size": 32}}},
    "an4": {"augment": {"speeds": [1]}, "tokenizers": {"audio": {"sample_rate": 8000}}},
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
    few = (
        ["--local_data_opts", "--num_train 40 --num_valid 8 --num_test 3"]
        if machine.rehearses
        else []
    )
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


def speech(machine, name="speech", options=None):
    """A data folder of the demo's digit strings."""
    options = options or f"--num_train {40 if machine.rehearses else 400} --num_valid 8"
    options = "--stop_stage", 1, "--local_data_opts", f"{options} --num_test 3"
    machine.once(name, lambda: machine.recipe("demo", name, *options))
    return machine.folder / name / "data"


def workdir(machine, name, data, config):
    (folder := machine.folder / name).mkdir()
    (folder / "data").symlink_to(data)
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def _steps(machine):
    return 6 if machine.rehearses else 60


def _arguments(machine, model="demo"):
    """For `speechlm train`, once the speech is tokenized for that model."""

    def tokenize():
        config = MODELS[model] | {"base": str(REPO / "egs" / model / "conf" / "default.yaml")}
        folder = workdir(machine, f"{model}_tokens", speech(machine), config)
        Child(machine, folder.name, training.prepare, folder, 4).output()
        return folder

    folder, steps = machine.once(f"{model}_tokens", tokenize), _steps(machine)
    train = {"max_steps": steps, "valid_every": steps // 2, "save_every": steps // 3}
    train |= {"lr": 1e-3, "warmup_steps": steps // 6, "log_every": 1, "tensorboard": False}
    train |= {"tokens_per_step": 300 if machine.rehearses else 1000}
    train |= {"precision": "fp32", "compile": False}
    settings = [f"train={json.dumps(train)}", *["model.layers=2"] * machine.rehearses]
    return ["--train-config", folder / "config.yaml", "--workdir", folder, *settings]


def _metrics(machine, name):
    return machine.folder / name / "metrics.jsonl"


def _reference(machine, model="demo"):
    """One unbroken run on the CPU in fp32, in one micro-batch a step and without ZeRO."""
    name = f"{model}_reference"
    machine.once(name, lambda: machine.train(name, "cpu", _arguments(machine, model)))
    return _metrics(machine, name)


def _differences(path, reference):
    """For each line: itself, the gap in the loss, and the relative gap in the gradient's norm."""
    ours, theirs = (list(map(json.loads, p.read_text().splitlines())) for p in (path, reference))
    places = [[(line["step"], line["split"]) for line in lines] for lines in (ours, theirs)]
    if places[0] != places[1]:
        raise Failed(f"{path} does not have the steps of {reference}")
    for one, other in zip(ours, theirs, strict=True):
        # What is not finite is written as null.
        loss_gap = abs((one["loss"] or math.nan) - other["loss"])
        norm_gap = abs((one.get("grad_norm", 1) or math.nan) / other.get("grad_norm", 1) - 1)
        yield one, loss_gap, norm_gap


def gaps(path, reference):
    lines, loss_gaps, norm_gaps = zip(*_differences(path, reference), strict=True)
    for line, loss_gap, norm_gap in zip(lines, loss_gaps, norm_gaps, strict=True):
        if not (loss_gap <= LOSS_TOLERANCE and norm_gap <= NORM_TOLERANCE):
            raise Failed(
                f"at step {line['step']} the {line['split']} loss is {loss_gap:.1e} off, and the "
                f"gradient's norm {norm_gap:.2%}; see {path}"
            )
    return {"steps": lines[-1]["step"], "loss_gap": max(loss_gaps), "norm_gap": max(norm_gaps)}


def growth(whole, pieces, reference):
    """The mean gaps of two runs in half precision. Single steps are too noisy to compare."""
    figures = {}
    for name, path in ("whole", whole), ("pieces", pieces):
        _, loss_gaps, norm_gaps = zip(*_differences(path, reference), strict=True)
        figures[f"loss_gap_{name}"] = statistics.fmean(loss_gaps)
        figures[f"norm_gap_{name}"] = statistics.fmean(norm_gaps)
    for gap, floor in ("loss_gap", LOSS_TOLERANCE), ("norm_gap", NORM_TOLERANCE):
        one, many = figures[f"{gap}_whole"], figures[f"{gap}_pieces"]
        if not many <= MOST_GROWTH * one + floor:
            raise Failed(f"{gap} is {one:.1e} in one micro-batch, {many:.1e} in many; see {pieces}")
    return figures


def _train(machine, name, settings, model="demo", deepspeed=None):
    arguments = [*_arguments(machine, model), *settings]
    if deepspeed:
        (path := machine.folder / f"{name}.json").write_text(json.dumps(deepspeed))
        arguments.append(f"train.deepspeed_config={json.dumps(str(path))}")
    machine.train(name, machine.device, arguments)
    return _metrics(machine, name)


def same_losses(machine, name, settings, model="demo", deepspeed=None):
    return gaps(_train(machine, name, settings, model, deepspeed), _reference(machine, model))


def half_precision(machine, name, settings, deepspeed=None):
    whole = _train(machine, name, settings, deepspeed=deepspeed)
    pieces = _train(machine, f"{name}_pieces", [*settings, _PIECES], deepspeed=deepspeed)
    return growth(whole, pieces, _reference(machine))


def memory(machine, name, after_step, zero_stage=0):
    """Against the same run on the same device, with all its memory."""
    arguments = [*_arguments(machine), "train.micro_batch_tokens=auto"]
    if machine.rehearses:
        reference = partial(_reference, machine)
    else:
        # Its weights and Adam's state take 0.5 GB, and a step's activations several more.
        arguments += ["model={hidden_size: 512, layers: 8, heads: 8}"]
        arguments += ["train={tokens_per_step: 16000, max_steps: 6, lr: 1e-4}"]

        def reference():
            machine.once("roomy", lambda: machine.train("roomy", machine.device, arguments))
            return _metrics(machine, "roomy")

    command = name, machine.device, [*arguments, f"train.zero_stage={zero_stage}"]
    # ZeRO cannot redo a step in place, so it is started again, as stage 5 would do.
    for starts_left in reversed(range(MOST_STARTS if zero_stage else 1)):
        try:
            output = machine.train(*command, short_of_memory=after_step)
            break
        except Failed as why:
            if not (starts_left and _SHRUNK in str(why)):
                raise
    if not (retries := output.count(_SHRUNK)):
        raise Failed(f"it never ran out of memory; see {machine.folder / name}.log")
    return {"retries": retries} | gaps(_metrics(machine, name), reference())


def resume(machine, name, first_on_gpu, zero_stage=0):
    arguments, steps = _arguments(machine), _steps(machine)
    cpu, gpu = ("cpu", arguments), (machine.device, [*arguments, f"train.zero_stage={zero_stage}"])
    first, second = (gpu, cpu) if first_on_gpu else (cpu, gpu)
    checkpoint = machine.folder / name / "checkpoints" / f"step_{steps // 3}"
    machine.train(name, *first, killed_at=steps // 2, once_saved=checkpoint)
    if f"step_{steps // 3}\n" not in machine.train(name, *second).partition("resuming from")[2]:
        raise Failed(f"it did not resume at step {steps // 3}; see {machine.folder / name}.log")
    return gaps(_metrics(machine, name), _reference(machine))


def _call(name, *arguments):
    module, function = name.split(".")
    getattr(importlib.import_module(module), function)(*arguments)


def _apart(machine, log, function, *arguments):
    """By its name, since its module imports torch, which the first process does without."""
    Child(machine, log, _call, function, *arguments).output()


def same_answers(machine):
    _apart(machine, "answers", "generating.answers", machine.device, machine.folder / "answers")
    found = json.loads((machine.folder / "answers" / "answers.json").read_text())
    if not found["replays"]:
        raise Failed("no step was replayed as a graph")
    if found["fp32"] != found["cpu"]:
        raise Failed(f"the answers in fp32 differ from a CPU's; see {machine.folder / 'answers'}")
    alike = statistics.mean(a == b for a, b in zip(found["bf16"], found["cpu"], strict=True))
    return {"replays": found["replays"], "alike_in_bf16": float(alike)}


def architectures(machine):
    def faults_of(number):
        path = machine.folder / f"architectures_{number}.json"
        share = slice(number, number + 1 if machine.rehearses else None, ARCHITECTURE_JOBS)
        _apart(machine, path.stem, "generating.architecture_faults", machine.device, share, path)
        return json.loads(path.read_text())

    with ThreadPoolExecutor() as pool:
        shares = pool.map(faults_of, range(2 if machine.rehearses else ARCHITECTURE_JOBS))
    faults = ChainMap(*shares)
    if found := [f"{kind}: {fault}" for kind, fault in faults.items() if fault]:
        raise Failed(f"{'; '.join(found)}; see {machine.folder}/architectures_*.log")
    return {"architectures": len(faults)}


def kernels(machine):
    path = machine.folder / "kernels.json"
    _apart(machine, "kernels", "generating.kernel_gaps", machine.device, path)
    gaps = json.loads(path.read_text())
    for precision, gap in gaps.items():
        if not gap <= KERNEL_TOLERANCES[precision]:
            raise Failed(f"in {precision}, a step is {gap:.1e} off transformers' own")
    return {f"{precision}_gap": gap for precision, gap in gaps.items()}


def family(machine, name):
    _apart(machine, name, "families.prepare", name, folder := machine.folder / name)
    overrides = json.loads((folder / "overrides.json").read_text())
    overrides += [f"train.max_steps={2 if machine.rehearses else 10}", "train.warmup_steps=1"]
    arguments = ["--train-config", folder / "config.yaml", "--workdir", folder, *overrides]
    plain = ["train.precision=fp32", "train.compile=false"]
    machine.train(f"{name}_cpu", "cpu", [*arguments, *plain])
    machine.train(f"{name}_fp32", machine.device, [*arguments, *plain])
    figures = gaps(_metrics(machine, f"{name}_fp32"), reference := _metrics(machine, f"{name}_cpu"))

    machine.train(f"{name}_default", machine.device, arguments)
    lines = _differences(_metrics(machine, f"{name}_default"), reference)
    gap = statistics.fmean(gap / (line["loss"] or math.nan) for line, gap, _ in lines)
    if not gap <= DEFAULTS_TOLERANCE:
        raise Failed(f"with the defaults, the loss is {gap:.1%} off; see {folder}_default.log")

    given = machine.device, folder, machine.folder / f"{name}_default", overrides
    _apart(machine, f"{name}_answers", "families.answers", *given)
    found = json.loads((folder / "answers.json").read_text())
    if found["fp32"] != found["cpu"]:
        raise Failed(f"the answers in fp32 differ from a CPU's; see {folder / 'answers.json'}")
    return figures | {"gap_with_defaults": gap}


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
_HALVES = {
    "bf16": {"settings": ["train.precision=bf16"]},
    "bf16_zero2": {"settings": ["train.precision=bf16", "train.zero_stage=2"]},
    # From the default scale, the first steps would overflow and be skipped.
    "fp16": {
        "settings": ["train.precision=fp16"],
        "deepspeed": {"fp16": {"initial_scale_power": 7}},
    },
}
_SHORTAGES = {
    "auto": {"after_step": 0},
    "mid_run": {"after_step": 3},
    "mid_run_zero2": {"after_step": 3, "zero_stage": 2},
}
_MOVES = {
    "gpu_to_cpu": {"first_on_gpu": True},
    "cpu_to_gpu": {"first_on_gpu": False},
    "cpu_to_gpu_zero2": {"first_on_gpu": False, "zero_stage": 2},
    "cpu_to_gpu_zero3": {"first_on_gpu": False, "zero_stage": 3},
}
_FAMILIES = "whisper", "audio_llm", "encoder", "lora", "log_mel", "streaming", "padded", "masked_lm"
# The longest start first.
CHECKS = {
    "recipes/fsdd": fsdd,
    "recipes/demo": demo,
    **_named("families", family, {name: {} for name in _FAMILIES}),
    **_named("same_losses", half_precision, _HALVES),
    **_named("same_losses", same_losses, _PARALLELISM),
    "decoding/same_answers": same_answers,
    "decoding/architectures": architectures,
    "decoding/kernels": kernels,
    **_named("resume", resume, _MOVES),
    **_named("memory", memory, _SHORTAGES),
}
