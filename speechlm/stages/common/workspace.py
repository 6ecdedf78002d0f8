"""Where things lie in a work folder. What is in dump/ is named by a hash of what made it."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from speechlm.config import Config, to_plain
from speechlm.config.data import INPUT_MARK
from speechlm.config.model import family_of
from speechlm.config.schema import changed_keys, flattened, from_plain
from speechlm.config.score import reference_tables
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.config.train import lengthened
from speechlm.errors import UserError, reworded, suggest
from speechlm.formats.datadir import UNKNOWN_SPEAKER
from speechlm.models.folder import ModelFolder, plugin_classes
from speechlm.registry import TOKENIZERS
from speechlm.sequence.task import TURNS_TABLE, Part, tokenizers_of_tasks
from speechlm.stages.common.model_digests import init_source, model_digests
from speechlm.stages.common.overlap import Shared, Side, find_shared
from speechlm.stages.common.record import Begun
from speechlm.stages.common.stamps import REVISIONS, read_stamp
from speechlm.stages.common.unsayable import find_unsayable
from speechlm.stages.common.uses import Use, Uses
from speechlm.storage import digest
from speechlm.tokenizers.base import HEADER
from speechlm.tokenizers.token_store import TokenStore

EARLIER = ".earlier"
"""Under dump/: what stage 2 made of a set's present data before it, or stage 1, was mended."""
_FOLDERS_OF_DUMP = "tokenizers", "tokens", "examples", "log"


def old_settings(config: TokenizerConfig) -> dict[str, Any]:
    """Version 1 of the experiment format named, and hashed, a tokenizer without its defaults."""
    return {str(key): to_plain(config)[key] for key, *_ in changed_keys(config)}


class Workspace(Uses):
    """It remembers the stamps that it has read, so each stage makes a new one.

    While the user has changed nothing about the experiment `begun`, it gives the tables,
    tokenizers and tokens that this began with, whatever the stages would make now.
    """

    def __init__(self, root: Path, config: Config, begun: Begun | None = None) -> None:
        super().__init__(root / "data", config)
        self.root, self.dump, self.begun = root, root / "dump", begun
        self.family = family_of(config.model)
        self._init_source = init_source(config, root)
        self._stamp = cache(read_stamp)
        self.left_out = cache(self._left_out)
        self.tokenizer_dir = cache(self._find_tokenizer)
        if taken := set(_FOLDERS_OF_DUMP) & set(self.sets):
            raise UserError(f"a set cannot be called {min(taken)!r}. Rename it.")

    @cached_property
    def model_digests(self) -> dict[str, str]:
        return model_digests(self.config, self.root)

    @cached_property
    def changes(self) -> list[str]:
        """What the user has changed since the experiment began: settings, models, code, data."""
        if (begun := self.begun) is None:
            return []
        was = replace(begun.config, train=lengthened(begun.config.train, self.config.train))
        old, new = flattened(was.identity()), flattened(self.config.identity())
        changes = []
        for key in sorted(old.keys() | new.keys()):
            if key in begun.models and key in self.model_digests:  # It may have been moved.
                if begun.models[key] != self.model_digests[key]:
                    changes.append(f"the files at {key} ({new[key]}) have changed")
            elif old.get(key) != new.get(key):
                changes.append(f"{key} was {old.get(key)!r}, now {new.get(key)!r}")
        for name, plugin in plugin_classes(self.config).items():
            if name in begun.models and begun.models[name] != plugin.code_digest():
                changes.append(f"the code of the {name} ({plugin.plugin}) has changed")
        for name, value in sorted(begun.data.items()):
            set_name, table = name.split("/")
            now = self._stamp(self.dump / set_name).get("digests", {}).get(table)
            if now != value and self._begun_dir(set_name) is None:
                changes.append(f"data/{name} has changed (hash {value}, now {now})")
        return changes

    @property
    def kept(self) -> Begun | None:
        return None if self.changes else self.begun

    def _begun_dir(self, set_name: str) -> Path | None:
        """The version of a set that the experiment began with, if its data is still the same."""
        assert self.begun is not None
        tables = {
            name.partition("/")[2]: value
            for name, value in self.begun.data.items()
            if name.startswith(f"{set_name}/")
        }
        now = self.dump / set_name
        versions = now, *(self.dump / EARLIER / n for n in self._stamp(now).get("earlier", ()))
        alike = (v for v in versions if tables.items() <= self._stamp(v).get("digests", {}).items())
        return next(alike, None)

    def set_dir(self, set_name: str, *, testing: bool = True) -> Path:
        """Training and validation may go on with an earlier version; a test never does."""
        earlier = self._begun_dir(set_name) if not testing and self.kept else None
        return earlier or self.dump / set_name

    def set_stamp(self, set_name: str, *, testing: bool = True) -> dict[str, Any]:
        return self._stamp(self.set_dir(set_name, testing=testing))

    def table_digests(self, set_name: str, *, testing: bool = True) -> dict[str, str]:
        return self.set_stamp(set_name, testing=testing)["digests"]

    def _shared(self, training: Use, held_out: Use, without: Collection[str] = ()) -> Shared:
        def side(use: Use, testing: bool, left_out: Collection[str]) -> Side:
            folder = self.set_dir(use.set_name, testing=testing)
            return Side(use.task, folder, self._stamp(folder)["digests"], left_out)

        kept_in = self.dump / "examples" / training.set_name
        return find_shared(side(training, False, without), side(held_out, True, ()), kept_in)

    def equal_to_held_out(self, use: Use) -> dict[str, str]:
        """For each id of a training set that equals a validation or test item, "set/id" of that."""
        held_out = [u for u in self.valid + self.test if u.set_name not in self.training_sets]
        return {
            key: f"{other.set_name}/{twin}"
            for other in held_out
            for key, twin in self._shared(use, other).of_training.items()
        }

    def unsayable(self, use: Use, *, testing: bool = False) -> dict[str, str]:
        """The reason for each id whose transcript nobody could say in its clip's time."""
        folder, kept_in = self.set_dir(use.set_name, testing=testing), self.dump / "examples"
        digests = self._stamp(folder)["digests"]
        return find_unsayable(use.task, folder, digests, kept_in / use.set_name)

    def _left_out(self, use: Use) -> set[str]:
        """The ids that a task is not trained on."""
        if kept := self.kept:
            return set(kept.left_out.get(use.name, ()))
        return self.equal_to_held_out(use).keys() | self.unsayable(use).keys()

    def leaks(self, held_out: Use) -> dict[str, int]:
        """Training utterances left out for equalling its items, and its items trained on."""
        is_training_set = held_out.set_name in self.training_sets
        left_out: set[tuple[str, str]] = set()
        seen: set[str] = set()
        for use in self.train:
            ids, twins = self.left_out(use), self._shared(use, held_out).of_training.keys()
            if not is_training_set:
                left_out |= {(use.set_name, key) for key in ids & twins}
            if not ids.issuperset(twins):
                seen.update(self._shared(use, held_out, without=ids).of_held_out)
        counts = {"left_out_of_training": len(left_out), "seen_in_training": len(seen)}
        return {"is_training_set": is_training_set, **counts}

    def parts(self, use: Use, *, testing: bool = False) -> list[Part]:
        """The parts that need tokens. A test reference that is only compared with needs none."""
        task, tables = use.task, self.table_digests(use.set_name, testing=testing)
        if task.is_dialogue:
            turns = self.set_stamp(use.set_name, testing=testing)["turns"]
            if not turns:
                raise UserError(
                    f"{self.data / use.set_name} has no dialogue.jsonl for {task.name}."
                )
            with reworded(f"{self.data / use.set_name}: "):
                found = {task.turn(*word.split(":")) for word in turns}
            return [part for part in task.parts if part in found]
        parts = [p for p in task.parts if p.table in tables or not self.family.can_omit(p)]
        for part in parts:
            if part.table not in tables:
                raise UserError(
                    f"{self.data / use.set_name} has no {part.table}, which the task {task.name} "
                    f"needs. Add it, or change data.mix. {suggest(part.table, tables)}"
                )
        if testing and not task.prompt_share and not reference_tables(task.metrics):
            return list(task.conditions)
        return parts

    def to_tokenize(self) -> Iterator[tuple[str, Part, float, bool]]:
        """(set, part, speed, testing) for each use. Several may share a token store."""
        for uses, testing in (self.train + self.valid, False), (self.test, True):
            for use in uses:
                for part in self.parts(use, testing=testing):
                    yield from ((use.set_name, part, speed, testing) for speed in use.speeds)

    @cached_property
    def tokenizer_sources(self) -> dict[str, list[tuple[str, str]]]:
        """For each tokenizer in use, the (set, table) pairs that it is trained on."""
        sources: dict[str, set[tuple[str, str]]] = {}
        if self.needs_no_training_set:
            sources = {name: set() for name in tokenizers_of_tasks(self.config)}
        for use in self.train:
            for part in filter(self.family.can_omit, use.task.parts):
                sources.setdefault(part.tokenizer, set())
            if use.task.instructions:
                sources.setdefault("text", set())
            for part in self.parts(use):
                sources.setdefault(part.tokenizer, set()).add((use.set_name, part.table))
        return {name: sorted(sources[name]) for name in sorted(sources)}

    def instructions_for(self, name: str) -> list[str]:
        """The tasks' instructions, if this tokenizer has to learn their words."""
        if name != "text" or not self.config.tokenizers[name].NEEDS_TRAINING_SET:
            return []
        texts = {text for use in self.train for text in use.task.instructions}
        return sorted(text.replace(INPUT_MARK, " ") for text in texts)

    def left_out_of(self, set_name: str, table: str) -> set[str]:
        """The ids whose entries in a table no task is trained on, nor therefore its tokenizer."""
        uses = (use for use in self.train if use.set_name == set_name)
        readers = (use for use in uses if any(part.table == table for part in use.task.parts))
        return set.intersection(*map(self.left_out, readers))

    def inherited_tokenizer(self, name: str) -> Path | None:
        """That of `train.init_from`, which this one extends."""
        # An experiment of format version 1 trained its own.
        source = None if self.kept and self.revision("train") == 1 else self._init_source
        folder = source and ModelFolder.open(source).tokenizer_dir(name)
        return folder if folder and folder.is_dir() else None

    def as_learnt(self, table: str, key: str, value: str) -> str:
        """What a tokenizer is trained on for an entry of a table."""
        return UNKNOWN_SPEAKER if value == key and self._joins_unknown_speakers(table) else value

    def _joins_unknown_speakers(self, table: str) -> bool:
        """An experiment of an earlier revision has a label for each of their utterances."""
        return table == "utt2spk" and self.revision("train") > 1

    def revision(self, stage: str) -> int:
        return self.kept.revisions.get(stage, 1) if self.kept else REVISIONS[stage]

    def _find_tokenizer(self, name: str) -> Path:
        config, parent = self.config.tokenizers[name], self.dump / "tokenizers"
        if kept := self.kept:
            for folder in sorted(parent.glob(f"{name}-*")):
                if read_stamp(folder).get("digest") == kept.tokenizers.get(name, ""):
                    return folder
        sources = self.tokenizer_sources[name]
        tables = [self.table_digests(one, testing=False)[table] for one, table in sources]
        others: list = [
            [[*source, sorted(ids)] for source in sources if (ids := self.left_out_of(*source))],
            self.model_digests.get(f"tokenizers.{name}.model"),
            self.model_digests.get("train.init_from"),
            self.revision("train_tokenizers") - 1,
        ]
        if code := TOKENIZERS[config.type].code_digest():
            others.append(code)
        if instructions := self.instructions_for(name):
            others.append(instructions)
        if any(self._joins_unknown_speakers(table) for _, table in sources):
            others.append(UNKNOWN_SPEAKER)
        old = parent / f"{name}-{digest([old_settings(config), tables])}"
        stored = None if any(others) else read_stamp(old, HEADER).get("config")
        if stored and from_plain(type(config), stored, stored=True) == config:
            return old
        return parent / f"{name}-{digest([to_plain(config), tables, others])}"

    def tokenizer_digests(self) -> dict[str, str]:
        """Of what each one does: new training data may well give the same tokenizer."""
        return {
            name: self._stamp(self.tokenizer_dir(name))["digest"] for name in self.tokenizer_sources
        }

    def tokens_dir(
        self, set_name: str, part: Part, speed: float = 1.0, *, testing: bool = False
    ) -> Path:
        if part.tokenizer not in self.tokenizer_sources:
            raise UserError(
                f"{self.data / set_name} has {part.role} turns of {part.modality}, and the "
                "training data has none. Add some there, or remove them here."
            )
        table = self.table_digests(set_name, testing=testing)[part.table]
        revision = REVISIONS["tokenize"] if testing else self.revision("tokenize")
        inputs = [table, self.tokenizer_digests()[part.tokenizer], *[revision] * (revision > 1)]
        mark = f"-x{speed}" if speed != 1 and part.modality == "audio" else ""
        return self.dump / "tokens" / set_name / f"{part.table}-{digest(inputs)}{mark}"

    def check_can_tokenize(self, set_name: str, part: Part, *, testing: bool = False) -> None:
        now = self.table_digests(set_name).get(part.table), REVISIONS["tokenize"]
        then = self.table_digests(set_name, testing=testing)[part.table], self.revision("tokenize")
        if not testing and now != then:
            raise UserError(
                f"the tokens of {set_name}/{part.table} that this experiment began with are gone "
                "or damaged, and a stage that has been mended since would give others. Restore "
                f"{self.dump / 'tokens' / set_name}, or train again under another --tag."
            )

    def stores(
        self, use: Use, *, testing: bool = False, speed: float = 1.0
    ) -> dict[Part, TokenStore]:
        return {
            part: TokenStore(self.tokens_dir(use.set_name, part, speed, testing=testing))
            for part in self.parts(use, testing=testing)
        }

    def input_digests(self, use: Use, *, testing: bool = False) -> dict[str, str]:
        """Of each table whose tokens it reads."""
        digests = self.table_digests(use.set_name, testing=testing)
        tables = [part.table for part in self.parts(use, testing=testing)]
        tables += [TURNS_TABLE] if use.task.is_dialogue else []
        return {f"{use.set_name}/{table}": digests[table] for table in tables}
