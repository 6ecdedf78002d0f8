"""Which tasks a config trains, validates and tests, and on which sets."""

from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from speechlm.config import Config, MixEntry
from speechlm.errors import UserError
from speechlm.formats.datadir import DIALOGUE_FILE
from speechlm.sequence.task import LANGUAGE_TABLE, Task, resolve_task, tokenizers_of_tasks


class Use(NamedTuple):
    """One task on one set."""

    task: Task
    set_name: str
    entry: MixEntry
    speeds: tuple[float, ...] = (1.0,)
    corpus: str | None = None
    """Of `data.corpora`, if it is trained on by that one's share."""

    @property
    def name(self) -> str:
        return f"{self.task.name}/{self.set_name}"


class Uses:
    def __init__(self, data_dir: Path, config: Config) -> None:
        self.data, self.config = data_dir, config
        data = config.data
        pairs = [(resolve_task(entry.task, config), entry) for entry in data.mix]
        speeds = tuple(dict.fromkeys(config.augment.speeds))
        self.train = [
            Use(task, name, entry, speeds, corpus)
            for task, entry in pairs
            if entry.weight and not self.needs_no_training_set
            for name, corpus in data.folders(entry.train_set or data.train_set).items()
        ]
        valid = [
            Use(task, name, entry)
            for task, entry in pairs
            for name in data.folders(entry.valid_set or data.valid_set)
        ]
        if data.corpora and self.train and not (valid or config.trains_nothing):
            raise UserError("none of data.corpora has a valid_set. Give one of them its own back.")
        self.valid = _distinct(valid)
        if self.needs_no_training_set:
            self.valid = [use for use in self.valid if (self.data / use.set_name).is_dir()]
        test = [
            Use(task, name, entry)
            for task, entry in pairs
            for name in data.folders(
                *(data.test_sets if entry.test_sets is None else entry.test_sets)
            )
        ]
        named = {name for _, entry in pairs for name in data.folders(*entry.test_sets or ())}
        for name in (name for name in data.folders(*data.more_test_sets) if name not in named):
            every = [Use(task, name, entry) for task, entry in pairs if entry.test_sets != ()]
            # With none, stage 2 says what the set lacks.
            test += list(filter(self._has_tables, every)) or [Use(pairs[0][0], name, pairs[0][1])]
        self.test = _distinct(test)
        if len(_distinct(self.train)) < len(self.train):
            raise UserError("data.mix trains one task twice on one set. Use `weight` instead.")
        untrained = config.tasks.keys() - {use.task.name for use in self.train}
        if untrained and not self.needs_no_training_set:
            raise UserError(
                f"the task {min(untrained)} is evaluated but never trained. Train it, or remove it."
            )

    @cached_property
    def needs_no_training_set(self) -> bool:
        """A pretrained model is scored as it is, and its tokenizers have nothing to learn."""
        config = self.config
        tokenizers = (config.tokenizers[name] for name in tokenizers_of_tasks(config))
        return config.trains_nothing and not any(one.NEEDS_TRAINING_SET for one in tokenizers)

    @cached_property
    def sets(self) -> list[str]:
        return list(dict.fromkeys(use.set_name for use in self.train + self.valid + self.test))

    @cached_property
    def training_sets(self) -> set[str]:
        return {use.set_name for use in self.train}

    def _has_tables(self, use: Use) -> bool:
        tables = {DIALOGUE_FILE} if use.task.is_dialogue else {p.table for p in use.task.parts}
        return all((self.data / use.set_name / name).exists() for name in tables - {LANGUAGE_TABLE})


def _distinct(uses: list[Use]) -> list[Use]:
    return list({use.name: use for use in uses}.values())
