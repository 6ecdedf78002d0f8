"""What stages 3 and 4 would make, from the settings and from what stage 2 has counted."""

import tempfile
from functools import cache, cached_property
from pathlib import Path

from speechlm.config.schema import BadSetting
from speechlm.formats.datadir.overlap import CLIPS_SUFFIX
from speechlm.registry import TOKENIZERS
from speechlm.sequence.task import Part, resolve_task, tokenizers_of_tasks
from speechlm.sequence.vocabulary import Pace, Vocabulary
from speechlm.stages.common.datasets import build_vocabulary
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import Workspace
from speechlm.text_files import read_lines
from speechlm.tokenizers.base import Forecast, TokenSpace
from speechlm.tokenizers.folder import read_space, train_tokenizer
from speechlm.tokenizers.token_store import TokenFormat

CHARACTERS_A_TOKEN = 4
# In a store, an utterance has a checksum, and its id and place in two indexes.
BYTES_AN_UTTERANCE = 80
BYTES_OF_HEADERS = 1000


def _frame_bytes(space: TokenSpace) -> float:
    return space.streams * TokenFormat.of(space).bits / 8


def hour_bytes(space: TokenSpace) -> float:
    return 3600 * (space.frame_rate or 0) * _frame_bytes(space)


def _stored(folder: Path) -> Forecast:
    networks = sum(path.stat().st_size for path in folder.glob("*/*.safetensors"))
    return Forecast(read_space(folder), networks // 4)


class Tokens:
    def __init__(self, workspace: Workspace, done: int) -> None:
        """The stages up to `done` are up to date."""
        self._workspace, self._config = workspace, workspace.config
        self.has_data, self._has_tokenizers = done >= 2, done >= 3
        self.seconds = cache(self._seconds)

    def _parts(self, use: Use) -> list[Part]:
        return self._workspace.parts(use) if self.has_data else list(use.task.parts)

    @cached_property
    def forecasts(self) -> dict[str, Forecast | None]:
        """For each tokenizer in use. A model that one of them names is checked."""
        workspace = self._workspace
        names = (
            workspace.tokenizer_sources if self.has_data else tokenizers_of_tasks(workspace.config)
        )
        return {name: self._forecast(name) for name in sorted(names)}

    def _forecast(self, name: str) -> Forecast | None:
        if self._has_tokenizers:
            return _stored(self._workspace.tokenizer_dir(name))
        if source := self._workspace.inherited_tokenizer(name):
            return _stored(source)
        settings = self._config.tokenizers[name]
        try:
            found = TOKENIZERS[settings.type].forecast(settings)
        except BadSetting as error:
            raise BadSetting(("tokenizers", name, *error.path), error.problem) from None
        if found or settings.NEEDS_TRAINING_SET or settings.runs_network:
            return found
        with tempfile.TemporaryDirectory() as scratch:  # It needs neither data nor weights.
            train_tokenizer(name, settings, (), Path(scratch))
            return _stored(Path(scratch))

    @cached_property
    def spaces(self) -> dict[str, TokenSpace]:
        """One that is not known yet has a single token."""
        spaces = {}
        for name, found in self.forecasts.items():
            kind = self._config.tokenizers[name]
            least = TokenSpace(
                modality=kind.MODALITY, streams=1, codebook_size=1, continuous=kind.CONTINUOUS
            )
            spaces[name] = found.space if found else least
        return spaces

    def copied_bytes(self) -> int:
        return 4 * sum(found.parameters for found in self.forecasts.values() if found)

    def vocabulary(self) -> Vocabulary:
        workspace, config = self._workspace, self._config
        targets = [part for name in config.tasks for part in resolve_task(name, config).targets]
        if workspace.train:
            read = {part for use in workspace.train + workspace.valid for part in self._parts(use)}
            targets = [part for part in targets if part in read]
        predicted = {part.tokenizer for part in targets if not workspace.family.can_omit(part)}
        paces = {
            name: Pace([], 0, {}, states=[] if config.tasks[name].forced_alignment else None)
            for name in (use.task.name for use in workspace.train if use.task.paced)
        }
        return build_vocabulary(config, self.spaces, predicted, paces)

    def _seconds(self, set_name: str, table: str) -> float:
        path = self._workspace.dump / set_name / (table + CLIPS_SUFFIX)
        clips = (line.split()[-3:] for _, line in read_lines(path)) if path.is_file() else ()
        return sum((int(end) - int(first)) / int(rate) for first, end, rate in clips)

    def store_bytes(self) -> float:
        """Of all token stores. It needs `has_data`."""
        stores = {
            (set_name, part.table, part.tokenizer, speed if part.modality == "audio" else 1)
            for set_name, part, speed, _ in self._workspace.to_tokenize()
        }
        return sum(self._store_bytes(*store) for store in stores)

    def _store_bytes(self, set_name: str, table: str, tokenizer: str, speed: float) -> float:
        space = self.spaces[tokenizer]
        frames = utterances = self._workspace.set_stamp(set_name)["ids"]
        if space.modality == "audio":
            frames = self.seconds(set_name, table) / speed * (space.frame_rate or 0)
        elif space.modality == "text":
            frames = (self._workspace.dump / set_name / table).stat().st_size / CHARACTERS_A_TOKEN
        return frames * _frame_bytes(space) + utterances * BYTES_AN_UTTERANCE + BYTES_OF_HEADERS
