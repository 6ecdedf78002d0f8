"""Seconds for an epoch of whisper-tiny on part of AN4, against Seq2SeqTrainer.

Both sides take the same steps, from features made beforehand. By default we also join some clips
to teach timestamps, which the peer does not. Without that and untrimmed, the losses must agree.
"""

from functools import partial
from pathlib import Path

import an4
import harness

MODEL = "openai/whisper-tiny"
UTTERANCES = 24
SETTINGS = {
    "ours": {"trim": True},
    "no_timestamps": {"trim": True, "timestamps": 0},
    "untrimmed": {"trim": False, "timestamps": 0},
}


def config(whisper):
    return {
        "model": {
            "family": "whisper",
            "pretrained": MODEL,
            "whisper": {"language": "en", **whisper},
        },
        "train": {
            "max_epochs": 1,
            "tokens_per_step": 1400,  # About eight utterances.
            "lr": 1e-5,
            "warmup_steps": 0,
            "schedule": "constant",
            "log_every": 1,
            "tensorboard": False,
        },
    }


def ours(folder):
    lines = an4.train_ours(folder)
    _, _, sequences, steps = an4.planned_steps(folder)
    sizes = [sequence.length + len(sequence.features[0].values) for sequence in sequences]
    pairs = zip(steps, lines, strict=True)
    seconds = sum(sum(sizes[n] for n in step) / line["tokens_per_second"] for step, line in pairs)
    return {"losses": [line["loss"] for line in lines], "seconds": seconds}


def peer(folder):
    import soundfile
    import torch
    import transformers

    from speechlm.formats.datadir.tables import read_table

    settings, data, sequences, steps = an4.planned_steps(folder)
    paths, examples = read_table(Path(folder, "data/train/wav.scp")), data.train[0].examples
    clips = [soundfile.read(paths[examples.id(n)])[0] for n in range(len(examples))]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(MODEL)
    features = extractor(clips, sampling_rate=16000, return_tensors="pt").input_features

    def collate(step):
        batch = [sequences[number] for number in step]
        return {
            "input_features": features[torch.tensor(step)],
            "decoder_input_ids": an4.padded_ids(batch)[0],
            "labels": an4.padded_labels(batch),
        }

    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    model.model.encoder.embed_positions.requires_grad_(False)
    classes = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
    losses, seconds = an4.train_theirs(*classes, model, steps, collate, settings.train)
    return {"losses": losses, "seconds": sum(seconds)}


def measure():
    folders = {
        name: an4.workdir("whisper", config(whisper), utterances=UTTERANCES)
        for name, whisper in SETTINGS.items()
    }
    sides = {name: partial(harness.in_new_process, ours, one) for name, one in folders.items()}
    sides["peer"] = partial(harness.in_new_process, peer, folders["untrimmed"])
    runs = harness.alternate(sides, 2)
    an4.require_same_losses(runs["untrimmed"][0]["losses"], runs["peer"][0]["losses"])
    seconds = {name: harness.medians(own)["seconds"] for name, own in runs.items()}
    return seconds | {
        "ratio": seconds["peer"] / seconds["ours"],
        "ratio_no_timestamps": seconds["peer"] / seconds["no_timestamps"],
        "ratio_untrimmed": seconds["peer"] / seconds["untrimmed"],
    }
