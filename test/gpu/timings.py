"""Checks of speed. Each is a generator: it starts its processes and yields them. It goes on once
it has the machine to itself, and then yields its figures.
"""

from functools import partial

import training
from checks import speech, workdir
from machine import Child, Failed, Timing

# The targets are set for these. On another GPU the figures are only shown.
TARGET_GPUS = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
PEAK_FLOPS = 989e12
LEAST_MFU = 0.5
LEAST_RATIO_TO_TRAINER = 1.3
BYTES_PER_SECOND = dict(zip(TARGET_GPUS, (3.35e12, 4.8e12), strict=True))
LEAST_SHARE_OF_BANDWIDTH = 0.5
# Two timings that are this close are a draw.
NOISE = 0.05
# Between two ways of computing in bf16, relative to the norm of an output or a gradient.
BF16_TOLERANCE = 0.03

# By transformers' name: the tokenizer's type, and a rehearsal's sizes in place of the defaults.
NETWORKS = {
    "encodec": ("codec", {"num_filters": 2, "hidden_size": 8, "num_lstm_layers": 1}),
    "hubert": (
        "encoder",
        {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 8, "conv_dim": [4] * 7},
    ),
}


def _long_speech(machine):
    if machine.rehearses:
        return speech(machine)
    return speech(machine, "long_speech", "--num_train 1000 --num_valid 200 --max_digits 30")


def _require(machine, is_met, target):
    if machine.name in TARGET_GPUS and not is_met:
        raise Failed(f"the target is {target}")


def steps(machine):
    width, feed_forward, layers = (32, 64, 2) if machine.rehearses else (2048, 5504, 20)
    model = {"hidden_size": width, "feed_forward_size": feed_forward, "layers": layers}
    model["heads"] = max(1, width // 128)
    train = {"max_steps": 16, "log_every": 8, "lr": 1e-4, "tensorboard": False}
    train["tokens_per_step"] = 200 if machine.rehearses else 65536
    # One stream, so that the model is a plain Llama to transformers.
    audio = {"type": "residual_mel", "frame_rate": 50, "stack": 1, "streams": 1}
    tokenizers = {"text": {"model_type": "word"}, "audio": audio | {"codebook_size": 64}}
    config = {"tokenizers": tokenizers, "model": model, "train": train}
    folder = workdir(machine, "steps", _long_speech(machine), config)
    Child(machine, "steps_tokens", training.prepare, folder, 4).output()

    batch_tokens = 400 if machine.rehearses else 20480
    peer = Timing(machine, "steps_trainer", "trainer_steps", folder, batch_tokens)
    ours = Timing(machine, "steps", "our_steps", folder)
    # All layers share their kernels, so a model of one leaves them in the compiler's cache.
    arguments = ["--train-config", folder / "config.yaml", "--workdir", folder]
    machine.train("steps_one_layer", machine.device, [*arguments, "model.layers=1"])
    yield ours, peer

    line = ours.result()
    rate, parameters = line["tokens_per_second"], layers * width * (4 * width + 3 * feed_forward)
    yield {"parameters": parameters, "tokens_per_second": rate, "peak_mb": line["peak_memory_mb"]}
    mfu = 6 * parameters * rate / PEAK_FLOPS
    yield {"mfu": mfu if machine.name in TARGET_GPUS else line.get("mfu")}
    ratio = rate / peer.result()
    yield {"ratio_to_trainer": ratio}
    _require(machine, mfu >= LEAST_MFU, f"an MFU of {LEAST_MFU}")
    _require(machine, ratio >= LEAST_RATIO_TO_TRAINER, f"a ratio of {LEAST_RATIO_TO_TRAINER}")


def _flat(results):
    return {f"{side}_{key}": value for side, own in results.items() for key, value in own.items()}


def attention(machine):
    sizes = (16, 2, 16) if machine.rehearses else (1024, 16, 128)
    timing = Timing(machine, "attention", "attentions", *sizes)
    yield (timing,)

    yield _flat(results := timing.result())
    if not all(result["gap"] <= BF16_TOLERANCE for result in results.values()):
        raise Failed("a kernel differs from attention over one sequence at a time")
    preferred, other = (result["ms"] for result in results.values())
    _require(machine, preferred <= other * (1 + NOISE), "that the first kernel is the faster")


def loss(machine):
    rows, width, classes = (64, 16, 500) if machine.rehearses else (16384, 2048, 151936)
    timing = Timing(machine, "loss", "losses", rows, width, classes)
    yield (timing,)

    yield (figures := _flat(timing.result()))
    if not figures["ours_gap"] <= BF16_TOLERANCE:
        raise Failed("the loss or its gradient differs from torch's cross-entropy")
    if figures["ours_mb"] >= 2 * rows * classes / 2**20:
        raise Failed("the loss takes as much memory as all logits would")
    _require(machine, figures["ours_ms"] <= figures["liger_ms"] * (1 + NOISE), "Liger's time")


def decoding(machine):
    width, feed_forward, layers = (32, 64, 2) if machine.rehearses else (2048, 5504, 20)
    sizes = {"hidden_size": width, "intermediate_size": feed_forward, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": max(1, width // 128), "vocab_size": 16 * width}
    lengths = (4, 4) if machine.rehearses else (128, 256)
    timing = Timing(machine, "decoding_speed", "decoding", sizes, (1, 64), *lengths)
    yield (timing,)

    yield (rates := timing.result())
    if peak := BYTES_PER_SECOND.get(machine.name):
        yield {"share_of_bandwidth": (share := rates["weight_bytes"] * rates["ours_1"] / peak)}
        _require(machine, share >= LEAST_SHARE_OF_BANDWIDTH, "half the memory's bandwidth")
    is_ahead = all(rates[f"ours_{count}"] > rates[f"peer_{count}"] for count in (1, 64))
    _require(machine, is_ahead, "to be ahead of `generate` at both batch sizes")


def stage_4(machine, kind):
    tokenizer, tiny = NETWORKS[kind]
    audio = {"type": tokenizer, "model": str(machine.folder / kind / "network")}
    config = {"tokenizers": {"text": {"model_type": "word"}, "audio": audio}}
    config["data"] = {"train_set": "valid", "valid_set": "valid", "test_sets": []}
    folder = workdir(machine, kind, _long_speech(machine), config)
    sizes = tiny if machine.rehearses else {}
    timing = Timing(machine, kind, "tokenizing", folder, kind, sizes)
    yield (timing,)

    seconds, durations = timing.result(), (folder / "dump" / "valid" / "utt2dur").read_text()
    yield {"audio_seconds_per_second": sum(map(float, durations.split()[1::2])) / seconds}


TIMINGS = {
    "training_speed/steps": steps,
    "training_speed/attention": attention,
    "training_speed/loss": loss,
    "decoding/speed": decoding,
    "stage_4/codec": partial(stage_4, kind="encodec"),
    "stage_4/encoder": partial(stage_4, kind="hubert"),
}
