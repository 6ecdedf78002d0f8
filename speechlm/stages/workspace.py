"""Where things lie in a work folder. What is in dump/ is named by a hash of what made it."""

import dataclasses
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from speechlm.config import Config, MixEntry, to_plain
from speechlm.config.tokenizers import PRETRAINED_TYPES
from speechlm.errors import UserError, suggest
from speechlm.formats.token_store import TokenStore
from speechlm.sequence.task import TURNS_TABLE, Part, Task, resolve_task
from speechlm.storage import digest, read_json

STAMP = "stamp.json"
_FOLDERS_OF_DUMP = "tokenizers", "tokens", "examples", "log"
# These are computed from the reference's tokens.
REFERENCE_METRICS = {"perplexity", "masked_accuracy"}


class Use(NamedTuple):
    """One task on one set."""

    task: Task
    set_name: str
    entry: MixEntry
    speeds: tuple[float, ...] = (1.0,)

    @property
    def name(self) -> str:
        return f"{self.task.name}/{self.set_name}"


def read_stamp(directory: Path, name: str = STAMP) -> dict[str, Any]:
    """What a stage recorded when it finished there; empty if it has not."""
    return read_json(directory / name) if (directory / name).is_file() else {}


class Workspace:
    """It remembers the stamps that it has read, so each stage makes a new one."""

    def __init__(self, root: Path, config: Config) -> None:
        self.root, self.config = root, config
        self.data, self.dump = root / "data", root / "dump"
        self._stamps: dict[Path, dict[str, Any]] = {}
        data = config.data
        pairs = [(resolve_task(entry.task, config), entry) for entry in data.mix]
        self.train = [
            Use(t, e.train_set or data.train_set, e, config.augment.speeds)
            for t, e in pairs
            if e.weight and not self.needs_no_training_set
        ]
        self.valid = _distinct(
            [Use(t, name, e) for t, e in pairs if (name := e.valid_set or data.valid_set)]
        )
        if self.needs_no_training_set:
            self.valid = [use for use in self.valid if (self.data / use.set_name).is_dir()]
        self.test = _distinct(
            [
                Use(task, name, entry)
                for task, entry in pairs
                for name in (data.test_sets if entry.test_sets is None else entry.test_sets)
            ]
        )
        if len(_distinct(self.train)) < len(self.train):
            raise UserError("data.mix trains one task twice on one set. Use `weight` instead.")
        untrained = config.tasks.keys() - {use.task.name for use in self.train}
        if untrained and not self.needs_no_training_set:
            raise UserError(
                f"the task {min(untrained)} is evaluated but never trained. Train it, or remove it."
            )
        if taken := set(_FOLDERS_OF_DUMP) & set(self.sets):
            raise UserError(f"a set cannot be called {min(taken)!r}. Rename it.")

    @cached_property
    def needs_no_training_set(self) -> bool:
        """A pretrained model is scored as it is, and its tokenizers have nothing to learn."""
        config = self.config
        kinds = {config.tokenizers[name].type for name in self._tokenizers_of_tasks()}
        return config.trains_nothing and kinds <= set(PRETRAINED_TYPES)

    def _tokenizers_of_tasks(self) -> set[str]:
        tasks = (resolve_task(name, self.config) for name in self.config.tasks)
        return {part.tokenizer for task in tasks for part in task.parts}

    @cached_property
    def sets(self) -> list[str]:
        return list(dict.fromkeys(use.set_name for use in self.train + self.valid + self.test))

    def set_stamp(self, set_name: str) -> dict[str, Any]:
        return self._stamp(self.dump / set_name)

    def table_digests(self, set_name: str) -> dict[str, str]:
        return self.set_stamp(set_name)["digests"]

    def parts(self, use: Use, *, testing: bool = False) -> list[Part]:
        """The parts that need tokens. A test reference that is only compared with needs none."""
        task, tables = use.task, self.table_digests(use.set_name)
        if task.is_dialogue:
            turns = self.set_stamp(use.set_name)["turns"]
            if not turns:
                raise UserError(
                    f"{self.data / use.set_name} has no dialogue.jsonl for {task.name}."
                )
            return [part for part in task.parts if f"{part.role}:{part.modality}" in turns]
        for part in task.parts:
            is_language = self.config.model.family == "whisper" and part.modality == "label"
            # In a test set, Whisper identifies the language by itself.
            is_optional = (
                is_language and part in task.targets and use not in self.train + self.valid
            )
            if part.table not in tables and not is_optional:
                other = "set model.whisper.language" if is_language else "change data.mix"
                raise UserError(
                    f"{self.data / use.set_name} has no {part.table}, which the task {task.name} "
                    f"needs. Add it, or {other}. {suggest(part.table, tables)}"
                )
        if testing and not task.prompt_share and not REFERENCE_METRICS & set(task.metrics):
            return list(task.conditions)
        return list(task.parts)

    @cached_property
    def tokenizer_sources(self) -> dict[str, list[tuple[str, str]]]:
        """For each tokenizer in use, the (set, table) pairs that it is trained on."""
        sources: dict[str, set[tuple[str, str]]] = {}
        if self.needs_no_training_set:
            sources = {name: set() for name in self._tokenizers_of_tasks()}
        for use in self.train:
            for part in self.parts(use):
                sources.setdefault(part.tokenizer, set()).add((use.set_name, part.table))
        return {name: sorted(sources[name]) for name in sorted(sources)}

    def tokenizer_settings(self, name: str) -> dict[str, Any]:
        """Without the defaults, so that a setting added later changes no hash."""
        config = self.config.tokenizers[name]
        defaults = {field.name: field.default for field in dataclasses.fields(config)}
        changed = {key: value for key, value in to_plain(config).items() if value != defaults[key]}
        return changed | {"type": config.type}

    def tokenizer_dir(self, name: str) -> Path:
        sources = self.tokenizer_sources[name]
        inputs = [self.table_digests(set_name)[table] for set_name, table in sources]
        key = digest([self.tokenizer_settings(name), inputs])
        return self.dump / "tokenizers" / f"{name}-{key}"

    def tokenizer_digests(self) -> dict[str, str]:
        """Of what each one does: new training data may well give the same tokenizer."""
        return {
            name: self._stamp(self.tokenizer_dir(name))["digest"] for name in self.tokenizer_sources
        }

    def tokens_dir(self, set_name: str, part: Part, speed: float = 1.0) -> Path:
        if part.tokenizer not in self.tokenizer_sources:
            raise UserError(
                f"{self.data / set_name} has {part.role} turns of {part.modality}, and the "
                "training data has none. Add some there, or remove them here."
            )
        inputs = self.table_digests(set_name)[part.table], self.tokenizer_digests()[part.tokenizer]
        mark = f"-x{speed}" if speed != 1 and part.modality == "audio" else ""
        return self.dump / "tokens" / set_name / f"{part.table}-{digest(inputs)}{mark}"

    def stores(
        self, use: Use, *, testing: bool = False, speed: float = 1.0
    ) -> dict[Part, TokenStore]:
        parts = self.parts(use, testing=testing)
        return {part: TokenStore(self.tokens_dir(use.set_name, part, speed)) for part in parts}

    def input_digests(self, use: Use, *, testing: bool = False) -> dict[str, str]:
        """Of each table whose tokens it reads."""
        digests = self.table_digests(use.set_name)
        tables = [part.table for part in self.parts(use, testing=testing)]
        tables += [TURNS_TABLE] if use.task.is_dialogue else []
        return {f"{use.set_name}/{table}": digests[table] for table in tables}

    def _stamp(self, directory: Path) -> dict[str, Any]:
        if directory not in self._stamps:
            self._stamps[directory] = read_stamp(directory)
        return self._stamps[directory]


def _distinct(uses: list[Use]) -> list[Use]:
    return list({use.name: use for use in uses}.values())
