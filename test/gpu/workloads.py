"""What is timed, each in a process of its own. It must have the GPU alone only after `turn()`."""

import json
import random
import statistics
import time
from contextlib import suppress
from functools import partial
from unittest import mock

import torch
import training
import transformers
from torch.nn.functional import cross_entropy, linear, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import LengthGroupedSampler

from speechlm.sequence.layouts import layout_for
from speechlm.stages.common import pipeline
from speechlm.stages.common.datasets import training_data
from speechlm.stages.s5_train.rank import train_rank
from speechlm.train import DeepSpeedTrainer

IGNORED = -100


def _now():
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


class _Timed(BaseException):
    """Leaves the trainer before it validates and saves."""


def our_steps(turn, device, workdir):
    """Stage 5. Of its two lines in the log, the second tells of the timed steps."""
    run, build = training.open_run(workdir), DeepSpeedTrainer.__init__

    def build_in_turn(*arguments, **options):
        turn()
        build(*arguments, **options)

    def leave():
        raise _Timed

    training.AtLine(f"step {run.config.train.max_steps}/", leave)
    with suppress(_Timed), mock.patch.object(DeepSpeedTrainer, "__init__", build_in_turn):
        train_rank(run, require_accelerator=device != "cpu")
    return json.loads((run.experiment / "metrics.jsonl").read_text().splitlines()[-1])


def trainer_steps(turn, device, workdir, batch_tokens):
    """Real tokens a second, for the same model and examples under transformers' `Trainer`."""
    run = training.open_run(workdir)
    sizes, settings, data = run.config.model, run.config.train, training_data(run.workspace())
    examples, layout = data.train[0].examples, layout_for(data.vocabulary, sizes)
    rows = [_row(layout.example("asr", examples.segments(n), [0])) for n in range(len(examples))]
    lengths = [len(ids) for ids, _ in rows]
    # Its batches have one size, so the longest examples decide it.
    size = batch_tokens // max(lengths)
    accumulated = max(1, round(settings.tokens_per_step / (size * statistics.mean(lengths))))
    batches = _grouped_batches(lengths, size, settings.max_steps * accumulated)

    def collate(items):
        ids, labels = zip(*(rows[number] for number in items[0]), strict=True)
        # With the padding at the end no mask is needed, and torch takes its fastest kernel.
        return {
            "input_ids": pad_sequence(ids, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }

    def train(layers, steps):
        config = transformers.LlamaConfig(
            vocab_size=data.vocabulary.size,
            hidden_size=sizes.hidden_size,
            intermediate_size=sizes.feed_forward_size,
            num_hidden_layers=layers,
            num_attention_heads=sizes.heads,
            use_cache=False,
        )
        arguments = transformers.TrainingArguments(
            str(workdir / "trainer"),
            max_steps=steps,
            per_device_train_batch_size=1,  # An item is a whole batch.
            gradient_accumulation_steps=accumulated,
            train_sampling_strategy="sequential",
            optim="adamw_torch_fused",
            learning_rate=settings.lr,
            logging_steps=settings.log_every,
            logging_nan_inf_filter=False,  # It would wait for the device after every batch.
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
            use_cpu=device == "cpu",
            bf16=device != "cpu",
            use_liger_kernel=device != "cpu",
        )
        with torch.device(device):
            model = transformers.LlamaForCausalLM(config)
        clock = _Clock()
        transformers.Trainer(model, arguments, collate, batches, callbacks=[clock]).train()
        return clock.times

    # Kernels are compiled or planned for every shape that is to come.
    train(layers=1, steps=settings.max_steps)
    _wait_for(turn)
    start, end = train(sizes.layers, settings.max_steps)[:2]
    timed = batches[settings.log_every * accumulated :]
    return sum(lengths[number] for batch in timed for number in batch) / (end - start)


class _Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_log(self, *_, **__):
        self.times.append(_now())


def _row(sequence):
    """The ids, and the labels as transformers wants them: each at its own position."""
    ids = torch.cat([torch.from_numpy(block[:, 0]) for block in sequence.blocks]).long()
    labels = torch.full_like(ids, IGNORED)
    first = sequence.targets[0].first_row + 1
    labels[first:] = ids[first:]
    return ids, labels


def _grouped_batches(lengths, size, count):
    """A fair sample of those that it makes of a large corpus. Its first would be the longest."""
    generator = torch.Generator().manual_seed(0)
    order = LengthGroupedSampler(size, lengths=lengths * 50, generator=generator)
    numbers = [number % len(lengths) for number in order]
    batches = [numbers[first : first + size] for first in range(0, len(numbers), size)]
    return random.Random(0).sample(batches, count)


def _wait_for(turn):
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
    turn()


def _race(turn, sides, inputs, rounds):
    """By side: milliseconds forward and backward, peak memory, and the gap to the first side."""

    def run(side):
        output = side(*inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, output.detach())

    def gap(ours, theirs):
        return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()

    expected = run(sides.pop("reference"))
    gaps = {name: max(map(gap, run(side), expected)) for name, side in sides.items()}
    del expected
    _wait_for(turn)
    results, has_gpu = {}, inputs[0].device.type != "cpu"
    held = torch.accelerator.memory_allocated() if has_gpu else 0
    for name, side in sides.items():
        if has_gpu:
            torch.accelerator.reset_peak_memory_stats()
        run(side)
        start = _now()
        for _ in range(rounds):
            run(side)
        results[name] = {"ms": 1000 * (_now() - start) / rounds, "gap": gaps[name]}
        peak = torch.accelerator.max_memory_allocated() if has_gpu else 0
        results[name]["mb"] = (peak - held) // 2**20
    return results


def attentions(turn, device, longest, heads, head_size):
    """Both packed kernels, the preferred one first, on 64 sequences."""
    from speechlm.nn import attention

    generator = random.Random(0)
    lengths = [generator.randint(1, longest) for _ in range(64)]
    shape = sum(lengths), heads, head_size
    inputs = [torch.randn(shape).to(device, torch.bfloat16).requires_grad_() for _ in "qkv"]

    def one_by_one(*tensors):
        sequences = zip(
            *(x.float().transpose(0, 1).split(lengths, 1) for x in tensors), strict=True
        )
        outputs = [scaled_dot_product_attention(*one, is_causal=True) for one in sequences]
        return torch.cat(outputs, 1).transpose(0, 1)

    sides = {"reference": one_by_one}
    for kernel in attention.KERNELS:
        with mock.patch.object(attention, "KERNELS", (kernel,)):
            attend = attention.packed_attention(lengths, torch.device(device))
            if device != "cpu" and not isinstance(attend.kernel(*inputs), kernel):
                raise RuntimeError(f"{kernel.__name__} cannot run here")
        sides[kernel.__name__] = partial(attend, None, scale=None)
    return _race(turn, sides, inputs, rounds=2 if device == "cpu" else 50)


def losses(turn, device, rows, width, classes):
    """The head and the cross-entropy, as stage 5 computes them and as Liger does."""
    from speechlm.nn.compiling import compiled
    from speechlm.nn.scores import chunked_scores, count_chunks, token_scores

    torch.manual_seed(0)
    inputs = torch.randn(rows, width), torch.randn(classes, width) / width**0.5
    inputs = [tensor.to(device, torch.bfloat16).requires_grad_() for tensor in inputs]
    labels = torch.randint(classes, (rows,), device=device)

    def plain(hidden, weight):
        def summed(hidden, labels):
            return cross_entropy(linear(hidden, weight).float(), labels, reduction="sum")

        pieces = zip(hidden.split(1024), labels.split(1024), strict=True)
        return sum(checkpoint(summed, *piece, use_reentrant=False) for piece in pieces) / rows

    if device == "cpu":  # Liger's kernels need a GPU.
        training.compile_cheaply()
        liger = plain
    else:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        def liger(hidden, weight):
            return LigerFusedLinearCrossEntropyLoss()(weight, hidden, labels)

    score, chunks = compiled(token_scores), count_chunks(rows, classes, is_lean=True)

    def ours(hidden, weight):
        def head(chunk):
            return [linear(chunk, weight)[:, None]]

        return chunked_scores(head, hidden, labels[:, None], chunks, score)[..., 0].mean()

    sides = {"reference": plain, "ours": ours, "liger": liger}
    return _race(turn, sides, inputs, rounds=2 if device == "cpu" else 10)


def tokenizing(turn, device, workdir, kind, sizes):
    """Seconds that stage 4 takes in one job, with a network of random weights."""
    folder = workdir / "network"
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    training.prepare(workdir, 3)
    _wait_for(turn)
    start = _now()
    pipeline.execute(training.open_run(workdir), 4)
    if device != "cpu" and not torch.accelerator.max_memory_allocated():
        raise RuntimeError(f"the network did not run on {device}")
    return _now() - start


def decoding(turn, device, *sizes):
    import generating

    return generating.speeds(partial(_wait_for, turn), _now, device, *sizes)
