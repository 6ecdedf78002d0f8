"""What a decoding reads of a checked set, a shard at a time."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from speechlm.data.examples import ExampleSet
from speechlm.formats.audio.loading import load_validated
from speechlm.formats.datadir import known_modality
from speechlm.formats.datadir.sorted_table import SortedAudioTable, SortedTable
from speechlm.formats.disk_table import DiskTable
from speechlm.models.decoder import Decoder
from speechlm.sequence.task import Part, Task
from speechlm.stages.common.datasets import open_examples
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import Workspace
from speechlm.tokenizers.base import AudioTokenizer
from speechlm.tokenizers.token_store import encode_ids


class Inputs:
    """Tokenized as they are read. Relative audio paths start at `root`."""

    def __init__(self, folder: Path, root: Path | None = None, language: str | None = None) -> None:
        self.folder, self._root = folder, root
        self.language = language
        """Of every utterance, whatever the set says."""
        self.table = cache(self._table)

    def _table(self, name: str) -> Mapping[str, Any]:
        """Texts, or an `AudioSource` for each id. Empty if the set has no such table."""
        if not (self.folder / name).is_file():
            return {}
        if known_modality(name) == "audio":
            return DiskTable(SortedAudioTable(self.folder, name, self._root).rows())
        return DiskTable(SortedTable(self.folder / name).rows())

    def tokens(self, decoder: Decoder, part: Part, keys: Sequence[str]) -> dict[str, np.ndarray]:
        """Of those keys that have a usable entry in the part's table."""
        table = self.table(part.table)
        if not (values := {key: table[key] for key in keys if key in table}):
            return {}
        tokenizer = decoder.tokenizer(part.tokenizer)
        if isinstance(tokenizer, AudioTokenizer):
            values = dict(load_validated(values.items(), tokenizer.sample_rate))
        found = dict(zip(values, tokenizer.encode_batch(list(values.values())), strict=True))
        for key, tokens in found.items():
            tokenizer.space.check(tokens, part.tokenizer, key)
        return found

    def training_examples(self, task: Task) -> list[ExampleSet]:
        """What the model learnt the task from, if that is at hand."""
        return []


class StoredInputs(Inputs):
    """With the tokens that stage 4 has stored."""

    def __init__(self, workspace: Workspace, use: Use, *, testing: bool = True) -> None:
        super().__init__(workspace.set_dir(use.set_name, testing=testing), workspace.root)
        self._workspace, self._stores = workspace, workspace.stores(use, testing=testing)

    def tokens(self, decoder: Decoder, part: Part, keys: Sequence[str]) -> dict[str, np.ndarray]:
        store = self._stores[part]
        rows = zip(keys, store.find(encode_ids(list(keys))), strict=True)
        return {key: store.read(row) for key, row in rows if row >= 0}

    def training_examples(self, task: Task) -> list[ExampleSet]:
        workspace = self._workspace
        return [open_examples(workspace, use) for use in workspace.train if use.task == task]
