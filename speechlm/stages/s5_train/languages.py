"""Part of stage 5: the language of each example, which Whisper's prompt must name."""

import logging
from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from speechlm.data.dataset import Dataset, TrainingData
from speechlm.data.examples import ExampleSet
from speechlm.data.packing import pack
from speechlm.formats.datadir.tables import read_table, write_table
from speechlm.languages import whisper_code
from speechlm.nn.network import Network
from speechlm.sequence.builder import Segment
from speechlm.sequence.layouts import WhisperLayout
from speechlm.sequence.task import ASSISTANT, LANGUAGE_TABLE
from speechlm.stages.common import experiment
from speechlm.stages.common.run import Run
from speechlm.stages.common.workspace import Use
from speechlm.tokenizers.pretrained import compute_device
from speechlm.train.checkpoints import Checkpoints
from speechlm.train.ranks import Ranks
from speechlm.train.start import starting_model

logger = logging.getLogger(__name__)


def with_languages(run: Run, data: TrainingData, ranks: Ranks) -> TrainingData:
    """From utt2lang, else `model.whisper.language`, else as the starting model hears it."""
    if run.config.model.family != "whisper":
        return data
    languages, workspace = _Languages(run, data, ranks), run.workspace()
    train = list(map(languages.add, workspace.train, data.train))
    return replace(data, train=train, valid=list(map(languages.add, workspace.valid, data.valid)))


class _InLanguages(ExampleSet):
    def __init__(self, examples: ExampleSet, tokens: np.ndarray) -> None:
        vars(self).update(vars(examples))
        self._tokens = tokens

    def segments(self, example: int) -> list[Segment]:
        return _in_language(super().segments(example), self._tokens[example])


def _in_language(segments: list[Segment], token: int) -> list[Segment]:
    audio, text = segments
    return [audio, Segment("label", ASSISTANT, np.array([[token]])), text]


class _Languages:
    def __init__(self, run: Run, data: TrainingData, ranks: Ranks) -> None:
        self._run, self._data, self._ranks = run, data, ranks
        self._layout = WhisperLayout(data.vocabulary, run.config.model)

    def add(self, use: Use, dataset: Dataset) -> Dataset:
        examples, layout, run = dataset.examples, self._layout, self._run
        if not layout.languages or any(part.modality == "label" for part in examples.task.parts):
            return dataset
        ids, table = (
            list(map(examples.id, range(len(examples)))),
            f"{use.set_name}/{LANGUAGE_TABLE}",
        )
        if layout.fixed_language is None:
            named = self._identified(dataset, ids)
        # A run that began without reading the table goes on so.
        elif table in self._ranks.on_leader(lambda: experiment.read_record(run.experiment)["data"]):
            named = read_table(
                run.workspace().set_dir(use.set_name, testing=False) / LANGUAGE_TABLE
            )
        else:
            return dataset
        tokens = {
            name: layout.languages.get(whisper_code(name) or "") for name in {*named.values()}
        }
        own = [tokens.get(named.get(key, "")) or layout.fixed_language for key in ids]
        return replace(dataset, examples=_InLanguages(examples, np.array(own, np.int32)))

    def _identified(self, dataset: Dataset, ids: list[str]) -> dict[str, str]:
        ranks, folder = self._ranks, self._run.experiment
        path = folder / "identified" / dataset.name / LANGUAGE_TABLE
        if ranks.on_leader(lambda: path.is_file() and Checkpoints(folder / "checkpoints").steps()):
            return read_table(path)
        logger.info(f"{dataset.name} has no {LANGUAGE_TABLE}; identifying its languages")
        examples = {key: number for number, key in enumerate(ids)}  # One for all of its speeds.
        mine = list(examples)[ranks.rank :: ranks.count]
        heard: dict[str, str] = {}
        size = max(1, self._run.config.train.micro_batch_tokens // self._layout.window)
        for keys in (mine[first : first + size] for first in range(0, len(mine), size)):
            batch = [dataset.examples.segments(examples[key]) for key in keys]
            heard.update(zip(keys, self._hear(batch), strict=True))
        heard = {key: code for share in ranks.gather(heard) for key, code in share.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        ranks.on_leader(lambda: write_table(path, heard))
        counts = ", ".join(f"{n} {code}" for code, n in Counter(heard.values()).most_common(5))
        logger.info(f"the model hears {counts}; see {path}")
        return heard

    @torch.no_grad()
    def _hear(self, batch: list[list[Segment]]) -> list[str]:
        codes, tokens = map(list, zip(*self._layout.languages.items(), strict=True))
        # The language is predicted before it is read, so any will do here; and no text is needed.
        blanks = ([audio, text._replace(tokens=text.tokens[:0])] for audio, text in batch)
        sequences = [self._layout.example("", _in_language(b, tokens[0]), [0]) for b in blanks]
        packed = pack(sequences, self._data.vocabulary)
        logits = self._model(packed)["text"][:, 0, tokens].cpu()[packed.labels["text"].auxiliary]
        return [codes[best] for best in logits.argmax(dim=1).tolist()]

    @cached_property
    def _model(self) -> Network:
        digests = self._run.workspace().tokenizer_digests()
        model = starting_model(self._run.located_config(), self._data, digests)
        return model.to(compute_device()).eval()
