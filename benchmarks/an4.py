"""What the model benchmarks share: AN4 in a work folder, our trainer, and transformers' side."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import harness
import yaml

from speechlm.formats.datadir.tables import read_table, write_table

# One stream, so that the model is a plain Llama to transformers.
ONE_STREAM = {
    "text": {"model_type": "word"},
    "audio": {"type": "residual_mel", "channels": 40, "stack": 2, "streams": 1},
}


def workdir(name, config, *, utterances=None, trained=False):
    """Tokenized, with `utterances` for training, spread over the set."""
    corpus = harness.find_corpus("an4")

    def build(folder):
        script = harness.REPO / "egs" / "an4" / "local" / "prepare.py"
        subprocess.run([sys.executable, script, corpus, folder / "data", folder], check=True)
        for set_name, count in (("train", utterances), ("valid", 1), ("test", 1)):
            (folder / "data" / set_name / "spk2utt").unlink()
            for path in (folder / "data" / set_name).iterdir() if count else ():
                rows = list(read_table(path).items())
                write_table(path, dict(rows[:: len(rows) // count][:count]))
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        harness.run_stages(folder, 2, 4)
        if trained:
            harness.in_new_process(train_and_export, folder)

    return harness.cached(name, build, config, utterances, str(corpus))


def train_and_export(folder):
    from speechlm.stages.s5_train.rank import train_rank

    train_rank(harness.open_run(folder, ngpu=0))
    harness.run_stages(folder, 6, 6)


def train_ours(folder):
    """The training lines of metrics.jsonl, one a step."""
    from speechlm.stages.s5_train.rank import train_rank

    with tempfile.TemporaryDirectory() as scratch:
        train_rank(replace(harness.open_run(folder, ngpu=0), experiment=Path(scratch)))
        lines = map(json.loads, Path(scratch, "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["split"] == "train"]


def planned_steps(folder):
    """The config, the data, and the sequences of each step that our trainer takes."""
    from speechlm.data.plan import StepPlan
    from speechlm.sequence.layouts import layout_for
    from speechlm.stages.common.datasets import training_data

    run = harness.open_run(folder)
    config, data = run.config, training_data(workspace := run.workspace())
    examples = workspace.family.for_training(data.train[0].examples, data.vocabulary)
    layout = layout_for(data.vocabulary, config.model)
    sequences = [layout.example("asr", examples.segments(n), [0]) for n in range(len(examples))]
    plan = StepPlan([examples.lengths], [1], config.train.tokens_per_step, config.seed)
    count, epoch = config.train.max_steps or plan.steps_per_epoch, plan.epoch(1, shuffle=True)
    return config, data, sequences, [epoch.step(n).indices.tolist() for n in range(count)]


def as_llama(model):
    """transformers' own model with our weights. It reads our ids, and predicts text classes."""
    import copy

    import torch
    from transformers import LlamaForCausalLM

    config = copy.deepcopy(model.backbone.config)
    config.vocab_size, config._attn_implementation = model.vocabulary.classes("text"), "sdpa"
    llama = LlamaForCausalLM(config)
    llama.model.load_state_dict(model.backbone.state_dict(), strict=False)
    table = model.embedding.weight.detach().clone()
    llama.model.embed_tokens = torch.nn.Embedding.from_pretrained(table, freeze=False)
    llama.lm_head.load_state_dict(model.heads["text_head"].state_dict())
    return llama


def train_theirs(trainer_class, arguments_class, model, steps, collate, settings):
    """Each step's loss and seconds. An item of the data set is one whole step."""
    from transformers import TrainerCallback

    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    with tempfile.TemporaryDirectory() as scratch:
        arguments = arguments_class(
            scratch,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            optim="adamw_torch_fused",
            learning_rate=settings.lr,
            lr_scheduler_type="constant",
            adam_beta1=settings.betas[0],
            adam_beta2=settings.betas[1],
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.clip_norm,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
            use_cpu=True,
        )
        trainer = trainer_class(
            model, arguments, lambda items: collate(items[0]), steps, callbacks=[Clock]
        )
        trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return losses, [later - earlier for earlier, later in itertools.pairwise(times)]


def padded_labels(sequences):
    """(sequences, longest): at each row, what it predicts, or -100."""
    import torch

    labels = torch.full((len(sequences), max(one.length for one in sequences)), -100)
    for row, sequence in zip(labels, sequences, strict=True):
        for target in sequence.targets:
            row[target.first_row :][: len(target.cells)] = torch.from_numpy(target.cells[:, 0])
    return labels


def padded_ids(sequences, side="right"):
    """The ids, and their attention mask."""
    import numpy as np
    import torch
    from torch.nn.utils.rnn import pad_sequence

    ids = [torch.from_numpy(np.concatenate(one.blocks)[:, 0]) for one in sequences]
    return [
        pad_sequence(rows, batch_first=True, padding_side=side)
        for rows in (ids, list(map(torch.ones_like, ids)))
    ]


def require_same_losses(ours, theirs):
    close = all(abs(a - b) < 2e-3 * abs(b) for a, b in zip(ours, theirs, strict=True))
    harness.require(close, f"the losses differ: {ours} and {theirs}")
