"""A streaming recogniser of tones, whose true times are known. It learns in a few seconds."""

import numpy as np
import soundfile
import torch
import toy
from safetensors.torch import save_file

from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.formats.datadir import write_data_dir
from speechlm.models.folder import WEIGHTS

RATE = toy.RATE
DELAY = 0.16
# Each is spelt in two or three tokens, with the one that begins a word.
PITCHES = {"a": 400, "bc": 1100, "cb": 2400}
CONFIG = {
    "tasks": {"asr": {"streaming": {"delay_seconds": DELAY}}},
    "tokenizers": {
        "text": {"model_type": "char"},
        "audio": {"type": "log_mel", "causal": True, "channels": 8, "frame_rate": 50, "stack": 2},
    },
    "model": {"attention_window": 8, "convolution_blocks": 2},
    "augment": {"speeds": [0.8, 1], "gain_db": 10, "hiss": 0.5},
}
STEPS = 200


def say(words, seed=0, rate=RATE):
    """The samples, and each word's start and end."""
    generator, pieces, times = np.random.default_rng(seed), [], []
    for word in words:
        pause, seconds = generator.uniform([0.08, 0.2], [0.3, 0.35]).round(2)
        start = sum(map(len, pieces)) / rate + pause
        tone = np.sin(2 * np.pi * PITCHES[word] * np.arange(round(seconds * rate)) / rate)
        pieces += [np.zeros(round(pause * rate)), 0.1 * tone * np.hanning(len(tone)) ** 0.25]
        times.append((start, start + seconds))
    return np.concatenate(pieces).astype(np.float32), np.array(times)


def sentence(count, seed):
    return np.random.default_rng(seed).choice(list(PITCHES), count).tolist()


def write_corpus(workdir):
    for first, name, count in (0, "train", 60), (100, "valid", 3), (200, "test", 6):
        tables = {"wav.scp": {}, "text": {}, "utt2times": {}}
        (workdir / "audio").mkdir(exist_ok=True)
        for seed in range(first, first + count):
            samples, times = say(words := sentence(1 + seed % 4, seed), seed)
            soundfile.write(path := workdir / "audio" / f"{seed}.wav", samples, RATE)
            values = str(path), " ".join(words), " ".join(f"{time:.2f}" for time in times.ravel())
            for table, value in zip(tables.values(), values, strict=True):
                table[f"u{seed:03d}"] = value
        write_data_dir(workdir / "data" / name, tables)
    toy.write_config(workdir / "config.yaml", **CONFIG)


class Alone:
    """The ranks of a training that has no process group."""

    rank, count = 0, 1

    def gather(self, value):
        return [value]

    def on_leader(self, action):
        return action()


def timed(run, data):
    from speechlm.stages.s5_train.optional_tables import with_optional_tables

    return with_optional_tables(run, data, Alone())


def train(workdir):
    """In place of stages 1 to 6. The export is in the `experiment` of the run that it returns."""
    write_corpus(workdir)
    toy.tokenize(workdir)
    data, model = toy.export_untrained(run := toy.make_run(workdir))
    sizes = {"tokens_per_step": 500, "micro_batch_tokens": 1000}
    how = {"augmentation": run.config.augment, "model": run.config.model}
    factory = ShardedIterFactory(timed(run, data).train, data.vocabulary, **sizes, **how)
    steps = (step for epoch in range(STEPS) for step in factory.build_iter(epoch))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), fused=True)
    for number, (_, [batch]) in zip(range(STEPS), steps, strict=False):
        optimizer.param_groups[0]["lr"] = 0.01 * min((number + 1) / 20, 1 - number / STEPS)
        sums = model.loss(model(batch.packed), batch.packed, {})
        (sums.loss.sum() / sums.weight.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file(model.exported_weights(), run.experiment / "model" / WEIGHTS)
    return run
