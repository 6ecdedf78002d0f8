"""Real tokens a second, training a Llama of 25M parameters for asr on AN4.

The peer is transformers' Trainer on the same weights and steps, padded; and again on steps that
its length grouping makes. The first steps, in which the heap still grows, are not timed.
"""

import random
import statistics
import time
from functools import partial

import an4
import harness

WIDTH, FEED_FORWARD, LAYERS = 512, 1376, 8
TOKENS_PER_STEP = 1500
UNTIMED, TIMED = 2, 12
# Padded steps take twice as long, and that lead is too wide to need many.
TIMED_PADDED = 4
CONFIG = {
    "tokenizers": an4.ONE_STREAM,
    "model": {
        "hidden_size": WIDTH,
        "layers": LAYERS,
        "heads": WIDTH // 64,
        "feed_forward_size": FEED_FORWARD,
    },
    "train": {
        "max_steps": UNTIMED + TIMED,
        "tokens_per_step": TOKENS_PER_STEP,
        "micro_batch_tokens": 2 * TOKENS_PER_STEP,
        "precision": "fp32",
        "lr": 1e-4,
        "warmup_steps": 0,
        "schedule": "constant",
        "log_every": 1,
        "tensorboard": False,
    },
}
# Forward and backward, in the layers' linear maps alone. Of the last layer, only keys and values
# count: we spare the rest for rows without a loss, which are most.
FLOPS_PER_TOKEN = 6 * ((LAYERS - 1) * (4 * WIDTH**2 + 3 * WIDTH * FEED_FORWARD) + 2 * WIDTH**2)


def ours(folder):
    lines = an4.train_ours(folder)
    return {
        "losses": [line["loss"] for line in lines],
        "rate": statistics.harmonic_mean(line["tokens_per_second"] for line in lines[UNTIMED:]),
        "data_wait": statistics.mean(line["data_wait_share"] for line in lines[UNTIMED:]),
        "best_gflops": best_matmul_rate() / 1e9,
    }


def best_matmul_rate():
    """The best of any of the model's shapes, forward or backward, by any kernel that torch has."""
    import torch

    kernels, best = [torch.nn.functional.linear], 0
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        kernels.append(lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    shapes = [(WIDTH, WIDTH), (WIDTH, FEED_FORWARD), (FEED_FORWARD, WIDTH)]
    products = [(TOKENS_PER_STEP, *shape) for shape in shapes]
    for rows, inner, columns in products + [(a, TOKENS_PER_STEP, b) for a, b in shapes]:
        left, right = torch.randn(rows, inner), torch.randn(columns, inner)
        for kernel in kernels:
            kernel(left, right)
            began = time.perf_counter()
            for _ in range(10):
                kernel(left, right)
            best = max(best, 10 * 2 * rows * inner * columns / (time.perf_counter() - began))
    return best


def peer(folder, grouped):
    import torch
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from speechlm.train.start import starting_model

    config, data, sequences, steps = an4.planned_steps(folder)
    lengths = [sequence.length for sequence in sequences]
    if grouped:
        # A fair sample of an epoch's batches: its first ones are the longest.
        size, generator = round(statistics.mean(map(len, steps))), torch.Generator().manual_seed(0)
        order = list(LengthGroupedSampler(size, lengths=lengths, generator=generator))
        batches = [order[first : first + size] for first in range(0, len(order), size)]
        steps = random.Random(0).sample(batches, len(steps))
    else:
        steps = steps[: UNTIMED + TIMED_PADDED]

    def collate(step):
        batch = [sequences[number] for number in step]
        ids, mask = an4.padded_ids(batch)
        # transformers shifts labels by one itself; these are in place already.
        labels = an4.padded_labels(batch)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels, "shift_labels": labels}

    model = an4.as_llama(starting_model(config, data, {}))
    losses, seconds = an4.train_theirs(
        Trainer, TrainingArguments, model, steps, collate, config.train
    )
    tokens = sum(lengths[number] for step in steps[UNTIMED:] for number in step)
    return {"losses": losses, "rate": tokens / sum(seconds[UNTIMED:])}


def measure():
    folder = an4.workdir("train", CONFIG)
    sides = {
        "ours": partial(harness.in_new_process, ours, folder),
        "grouped": partial(harness.in_new_process, peer, folder, True),
    }
    runs = harness.alternate(sides, 2)
    padded = harness.in_new_process(peer, folder, False)
    an4.require_same_losses(runs["ours"][0]["losses"][: len(padded["losses"])], padded["losses"])
    own, grouped = map(harness.medians, runs.values())
    gflops = own["rate"] * FLOPS_PER_TOKEN / 1e9
    return {
        "ours": own["rate"],
        "peer": padded["rate"],
        "ratio": own["rate"] / padded["rate"],
        "peer_grouped": grouped["rate"],
        "ratio_grouped": own["rate"] / grouped["rate"],
        "gflops": gflops,
        "best_matmul_gflops": own["best_gflops"],
        "share_of_matmul_rate": gflops / own["best_gflops"],
        "data_wait": own["data_wait"],
    }
