"""Training, validation and test sets: the corpus's own, or seeded ones."""

import hashlib
import heapq
import logging
import re
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus, combine
from speechlm.formats.disk_table import DiskSet
from speechlm.formats.listing import paths_in
from speechlm.formats.prepare import is_absent, require_utterances, write_corpus
from speechlm.formats.readers.detect import data_folders_below, manifests_in, read_corpus
from speechlm.formats.readers.kaldi import is_kaldi_dir
from speechlm.formats.spool import key_of, ordered, spilling_near

logger = logging.getLogger(__name__)

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT = 2000
"""More utterances than this would cost decoding time and barely narrow the interval."""

# In this order, so that ESPnet's train_dev is a validation set.
_WORDS = {
    "test": ("test", "testing", "eval", "evaluation"),
    "valid": ("valid", "val", "validation", "dev", "development"),
    "train": ("train", "training"),
}


def prepare_sets(source: Path, output: Path, seed: int = 0) -> None:
    """Write `output`/train, valid and test, keeping whatever split the corpus has."""
    sets = {}
    with spilling_near(output):
        for role, paths in _own_sets(source).items():
            logger.info(f"The corpus's own {role} set: {', '.join(map(str, paths))}")
            parts = ((path, read_corpus(path)) for path in paths)
            sets[role] = read_corpus(paths[0]) if len(paths) == 1 else combine(parts)
        write_sets(sets or _by_column(read_corpus(source)), source, output, seed)


def write_sets(given: dict[str, Corpus], source: Path, output: Path, seed: int = 0) -> None:
    """Write the three sets. Those that `given` lacks, or has empty, are taken from "train"."""
    require_utterances(given["train"], source)
    sets = {role: corpus for role, corpus in given.items() if corpus.ids() or corpus.rejected}
    if "test" not in sets and "valid" in sets:
        logger.info("There is no test set, so the corpus's validation set is used as one.")
        sets["test"] = sets.pop("valid")
    for role in ("test", "valid"):
        if role not in sets:
            ids, how = _hold_out(sets["train"], seed, source, sets_left=3 - len(sets))
            logger.info(f"Made the {role} set from the training data with seed {seed}: {how}.")
            sets[role], sets["train"] = sets["train"].select(ids), sets["train"].without(ids)
    for role in ("train", "valid", "test"):
        write_corpus(sets[role], output / role, label=role)


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    """An order that is the same on every machine, and hardly changes when names are added."""
    return sorted(names, key=partial(_rank, seed))


def _rank(seed: int, name: str) -> bytes:
    return hashlib.sha256(f"{seed} {name}".encode()).digest()


def _hold_out(corpus: Corpus, seed: int, source: Path, sets_left: int) -> tuple[DiskSet, str]:
    """Choose one of the `sets_left` sets that are still to be taken from `corpus`."""
    # Faulty utterances stay in training, where they are listed and left out.
    complete = corpus.complete_ids()
    usable = complete
    if "wav.scp" in corpus.tables:
        is_gone = lru_cache(1024)(is_absent)  # A recording's segments are usually close together.
        usable = DiskSet.of(key for key, at in corpus.locations(complete) if not is_gone(at))
    if len(usable) < 2:
        absent = min(complete - usable, default=None)
        example = f" The audio of {absent} is not here: {corpus.location(absent)}" if absent else ""
        raise UserError(
            f"{source} has too few usable utterances to split: training, validation and test "
            f"each need one with both audio and text.{example}"
        )
    target = max(1, min(round(HELD_OUT_FRACTION * len(usable)), MAX_HELD_OUT))
    by_speaker = ordered((corpus.speaker(key), key) for key in usable)
    order = ordered(
        (_rank(seed, speaker), speaker, sum(1 for _ in own))
        for speaker, own in groupby(by_speaker, key_of)
    )
    if len(order) == 1:
        drawn = heapq.nsmallest(target, usable, key=partial(_rank, seed))
        return DiskSet.of(drawn), "there is one speaker, who is in both"
    largest = max(order, key=itemgetter(2))[1]
    speakers: set[str] = set()
    taken = 0
    for _, speaker, size in order:
        if taken >= target or len(order) - len(speakers) <= sets_left:
            break
        if taken + size <= 2 * target and speaker != largest:
            speakers.add(speaker)
            taken += size
    speakers = speakers or {min(order, key=itemgetter(2))[1]}
    ids = DiskSet.of(key for speaker, key in by_speaker if speaker in speakers)
    if all(corpus.speaker(key) == key for key in ids):
        return ids, "speakers are unknown, so utterances are drawn"
    shown = ", ".join(name[:24] for name in sorted(speakers)[:10]) + ", ..." * (len(speakers) > 10)
    return ids, f"all of {shown}"


@lru_cache(256)
def _role(name: str) -> str | None:
    words = set(re.findall("[a-z]+", name.lower()))
    return next((role for role, names in _WORDS.items() if words.intersection(names)), None)


def _by_column(corpus: Corpus) -> dict[str, Corpus]:
    ids = {
        role: DiskSet.of(key for key, name in corpus.sets.items() if _role(name) == role)
        for role in _WORDS
    }
    sets = {role: corpus.select(ids[role]) for role in ("valid", "test") if ids[role]}
    if not sets or not ids["train"]:
        return {"train": corpus}
    logger.info("Using the split that the manifest gives.")
    return {"train": corpus.without(ids["valid"].union(ids["test"])), **sets}


def _own_sets(source: Path) -> dict[str, list[Path]]:
    """The files or folders whose names give a split; empty unless one is for training."""
    if source.is_file():
        if _role(source.name) != "train":
            return {}
        pattern = "|".join(sorted((w for words in _WORDS.values() for w in words), key=len)[::-1])
        shape = re.sub(pattern, "", source.name.lower())
        siblings = paths_in(source.parent, lambda name: re.sub(pattern, "", name.lower()) == shape)
        alike = [path for path in siblings if path.is_file()]
        return {**_by_role(alike), "train": [source]} if _by_role(alike) else {}
    if not source.is_dir() or is_kaldi_dir(source):
        return {}
    if manifests := manifests_in(source):
        return _by_role(manifests)
    folders = paths_in(source, lambda name: name[0] != "." and (source / name).is_dir())
    if sets := _by_role(folders):
        return sets
    if len(folders) == 1:  # As an archive unpacks.
        return _own_sets(folders[0]) if not folders[0].is_symlink() else {}
    below = data_folders_below(source)
    return _own_sets(below[0]) if len(below) == 1 else _by_role(below)


def _by_role(paths: list[Path]) -> dict[str, list[Path]]:
    sets = {}
    for role, words in _WORDS.items():
        found = [path for path in paths if _role(path.name) == role]
        # `train` wins over `train_sp`; without it, `train_clean` and `train_other` are joined.
        exact = [path for path in found if path.name.lower().partition(".")[0] in words]
        if found:
            sets[role] = exact[:1] or found
    return sets if "train" in sets else {}
