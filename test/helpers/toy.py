"""A tiny synthetic corpus, in which each word is a tone, and a recipe that reads it."""

import json
import os
import signal
import subprocess
import sys
import time
import zlib
from contextlib import suppress

import numpy as np
import soundfile
import yaml
from support import REPO
from warm_start import warm_starts

from speechlm.config import load_config
from speechlm.formats.datadir import write_data_dir
from speechlm.sequence.layouts import layout_for
from speechlm.stages.common import pipeline
from speechlm.stages.common.run import Run

RATE = 8000
WORDS = {"red": "rot", "green": "grün", "blue": "blau", "white": "weiß"}
SPEAKERS = ("ann", "bob")

CONFIG = {
    "tokenizers": {
        "text": {"model_type": "word"},
        "audio": {"sample_rate": RATE, "channels": 12, "frame_rate": 25},
        "audio_output": {
            "type": "residual_mel",
            "sample_rate": RATE,
            "channels": 12,
            "frame_rate": 25,
            "streams": 2,
            "codebook_size": 16,
        },
    },
    # Sizes that three ranks cannot share evenly.
    "model": {"hidden_size": 32, "layers": 2, "heads": 2, "feed_forward_size": 50},
    "train": {
        "max_steps": 20,
        "tokens_per_step": 70,
        "lr": 0.003,
        "warmup_steps": 3,
        "log_every": 1,
        "valid_every": 10,
        "tensorboard": False,
    },
}


def say(words, speaker, noise=0.0, take=0):
    time_axis = np.arange(int(0.12 * RATE)) / RATE
    pitches = [400 + 700 * list(WORDS).index(word) for word in words]
    tones = np.concatenate([np.sin(2 * np.pi * pitch * time_axis) for pitch in pitches])
    hiss = np.random.default_rng(len(words) + 1000 * take).normal(0, 0.001 + noise, len(tones))
    return tones * (0.5 if speaker == "ann" else 0.05) + hiss


def write_set(directory, sentences):
    """Every table that a built-in task reads. Speakers alternate, and each set has its own hiss."""
    take = 0 if directory.name == "train" else zlib.crc32(directory.name.encode())
    audio = directory.parent / "audio" / directory.name
    audio.mkdir(parents=True, exist_ok=True)
    tables, dialogues = {}, []
    for number, sentence in enumerate(sentences):
        key, words = f"u{number:04d}", sentence.split()
        speaker, other = SPEAKERS[number % 2], SPEAKERS[1 - number % 2]
        entries = {"text": sentence, "utt2spk": speaker}
        entries["src_text"] = " ".join(WORDS[word] for word in words)
        clips = {"wav": say(words, speaker, 0, take), "noisy": say(words, speaker, 0.02, take)}
        clips |= {"source": say(words, other, 0, take), "prompt": say(["white"], speaker)}
        for name, samples in clips.items():
            entries[f"{name}.scp"] = str(audio / f"{key} {name}.wav")
            soundfile.write(entries[f"{name}.scp"], samples, RATE)
        for name, value in entries.items():
            tables.setdefault(name, {})[key] = value
        messages = [
            ["system", "text", "white"],
            ["user", "audio", entries["wav.scp"]],
            ["assistant", "text", sentence],
            ["user", "text", "white white"],
            ["assistant", "text", entries["src_text"]],
        ]
        dialogues.append(json.dumps({"example_id": key, "messages": messages}) + "\n")
    write_data_dir(directory, tables)
    (directory / "dialogue.jsonl").write_text("".join(dialogues))


def random_sentences(count, seed):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(list(WORDS), generator.integers(1, 6))) for _ in range(count)]


def write_plain_workdir(workdir):
    """Three sets, and a config that chooses no tokenizer or model. Returns the sets' folders."""
    sizes = {workdir / "data" / name: n for name, n in [("train", 24), ("valid", 5), ("test", 4)]}
    for seed, (folder, count) in enumerate(sizes.items()):
        write_set(folder, random_sentences(count, seed))
    (workdir / "config.yaml").write_text(yaml.safe_dump({"train": CONFIG["train"]}))
    return list(sizes)


def write_config(path, **sections):
    path.parent.mkdir(parents=True, exist_ok=True)
    base = path.with_name("toy_base.yaml")
    base.write_text(yaml.safe_dump(CONFIG))
    path.write_text(yaml.safe_dump({"base": base.name, **sections}))
    return path


def make_recipe(recipe, corpus, **sections):
    """Its stage 1 copies the corpus's Kaldi directories."""
    (recipe / "local").mkdir(parents=True)
    (recipe / "local" / "data.sh").write_text('cp -r "$1"/{train,valid,test} "$2"\n')
    write_config(recipe / "conf" / "default.yaml", **sections)
    for seed, (name, count) in enumerate([("train", 40), ("valid", 6), ("test", 5)]):
        write_set(corpus / name, random_sentences(count, seed))
    script = recipe / "run.sh"
    shared = REPO / "egs" / "TEMPLATE" / "speechlm.sh"
    script.write_text(f'#!/usr/bin/env bash\nexec "{shared}" --recipe "$(dirname "$0")" "$@"\n')
    script.chmod(0o755)
    return script


def add_stage(script, number, command):
    """To a copy of speechlm.sh, as docs/stages.md tells."""
    following = f"if stage_selected {int(number) + 1};"
    block = f'if stage_selected {number}; then\n log "Stage {number}: mine"\n {command}\nfi\n'
    script.write_text(script.read_text().replace(following, block + following))


def make_run(workdir, *overrides, experiment=None):
    config = load_config(workdir / "config.yaml", [f"data.workdir={workdir}", *overrides])
    return Run(config=config, workdir=workdir, experiment=experiment or workdir / "exp" / "toy")


def tokenize(workdir, *overrides):
    """Stages 2 to 4, in this process."""
    for stage in (2, 3, 4):
        pipeline.execute(make_run(workdir, *overrides), stage)


def save_checkpoint(checkpoints, state, weights, moments):
    from safetensors.torch import save_file

    with checkpoints.staging(state) as folder:
        save_file(weights, folder / "model.safetensors")
        save_file(moments, folder / "optimizer.safetensors")


def export_untrained(run):
    """In place of stages 5 and 6, which would start a process."""
    from safetensors.torch import save_file

    from speechlm.models.folder import WEIGHTS, ModelFolder
    from speechlm.stages.common.datasets import training_data
    from speechlm.train.start import starting_model

    workspace = run.workspace()
    data, digests = training_data(workspace), workspace.tokenizer_digests()
    model = starting_model(run.config, data, digests)
    ratios = {task: dict.fromkeys(data.vocabulary.predicted, 9) for task in run.config.tasks}
    folder = ModelFolder(
        run.experiment / "model",
        run.config,
        data.vocabulary,
        ratios,
        digests,
        [0],
        model.architectures,
    )
    folder.copy_tokenizers({name: workspace.tokenizer_dir(name) for name in digests})
    save_file(model.exported_weights(), folder.directory / WEIGHTS)
    folder.write_header()
    return data, model


def read_metrics(experiment, split):
    lines = map(json.loads, (experiment / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


class Background:
    """A command in its own process group, which is killed on leaving the context."""

    def __init__(self, log, *command, **environment):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def wait(self, timeout=300):
        return self.process.wait(timeout)

    def wait_until(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.01)


def run_program(log, script, *arguments, timeout):
    """One of the tests' own, which may import the helpers."""
    with warm_starts(), Background(log, sys.executable, script, *arguments) as job:
        assert job.wait(timeout) == 0, job.output[-6000:]


def torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]


def examples(config, data, count=8):
    """The first of the training set, laid out for the config's family."""
    layout, source = layout_for(data.vocabulary, config.model), data.train[0].examples
    return [layout.example(source.task.name, source.segments(n), [n]) for n in range(count)]
