"""The set that a row is marked for: in a column, or by the folder that its audio lies in."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import starmap
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus, combine
from speechlm.formats.datadir import MARKS_TABLE
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.readers.classes import plain_words
from speechlm.formats.readers.entries import common_folder
from speechlm.formats.readers.field_names import chosen_field
from speechlm.formats.readers.names import HOLD_OUT, is_mark, is_plain_role, role_of
from speechlm.formats.spool import Spool

logger = logging.getLogger(__name__)

# These also have other meanings, so they count only if they name a set somewhere.
_MAYBE_MARKS = re.compile(r"utt2(\w+_)?(split|set|subset|partition|usage|fold)")
_MOST_MARKS = 8
_YES, _NO = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")


def follow_marks(given: dict[str, Corpus], source: Path) -> dict[str, Corpus]:
    """Move the rows of "train" that are marked for another set. Unmarked rows stay."""
    sets = dict(given)
    train = sets["train"]
    tables = [marks for name, marks in train.tables.items() if _holds_marks(name, marks)]
    if not tables and len(sets) == 1:
        tables = list(filter(None, starmap(_marks_by_content, train.tables.items())))
        tables = tables or [_folder_marks(train)]
    for corpus in sets.values():
        corpus.tables.pop(MARKS_TABLE, None)
    for marks in tables:
        for key, mark in marks.items():
            if not all(map(role_of, filter(None, mark.split("+")))):
                raise UserError(
                    f"{source}: {key!r} is marked {mark[:40]!r}, which is no set that is known. "
                    "Mark rows as train, valid or test, or rename the column, folder or list."
                )
    for role in ("test", "valid"):
        if ids := DiskSet.of(k for marks in tables for k, m in marks.items() if role_of(m) == role):
            moved, train = train.select(ids), train.without(ids)
            logger.info(f"The corpus marks {len(moved.ids())} utterance(s) for the {role} set.")
            sets[role] = combine([(source, sets[role]), (source, moved)]) if role in sets else moved
    return sets | {"train": train}


def _holds_marks(name: str, marks: Mapping[str, str]) -> bool:
    return name == MARKS_TABLE or (
        _MAYBE_MARKS.fullmatch(name) is not None and any(map(is_mark, marks.values()))
    )


def _marks_by_content(name: str, table: Mapping[str, str]) -> Mapping[str, str]:
    """Of a column of any name that holds only sets' names; or of a flag such as `is_test`."""
    column = name.removeprefix("utt2")
    if column in (name, "spk", "class") or chosen_field(column):
        return {}
    counts: Counter[str] = Counter()
    for value in table.values():
        counts[value.lower()] += 1
        if len(counts) > _MOST_MARKS:
            return {}
    values = counts.keys() - {""}
    if all(map(is_plain_role, values)) and {"train"} < set(map(role_of, values)):
        return table
    column = column.removeprefix("is").removeprefix("_")
    if not (is_plain_role(column) and values <= {*_YES, *_NO}):
        return {}
    role = str(role_of(column))
    mark, held_out = ("test", _NO) if role == "train" else (role, _YES)
    # If it is most rows, `is_valid` says that they are sound, and `train` is a vehicle.
    if not 0 < 2 * sum(counts[value] for value in held_out) < len(table):
        return {}
    return DiskTable((key, mark * (value.lower() in held_out)) for key, value in table.items())


def _folder_marks(corpus: Corpus) -> Mapping[str, str]:
    """As in wav/train/a.wav and wav/test/b.wav."""
    paths = corpus.tables.get("wav.scp", {}).values() or map(corpus.heard_in, corpus.ids())
    start = len(common_folder(paths))

    def folders() -> Iterator[tuple[str, str]]:
        for key in corpus.ids():
            location = corpus.heard_in(key)
            names = location[start:].split("/")[:-1] if location.startswith("/") else []
            name = next(filter(is_mark, reversed(names)), "")
            is_word = name and plain_words(corpus.text(key)) == plain_words(name)
            yield key, "" if is_word else name

    rows = Spool(folders())
    roles = {role_of(name) for _, name in rows}
    if "train" in roles and None not in roles:
        return DiskTable(rows)
    if None not in roles:
        return {}  # Such as dev-clean and test-clean, given in order to train on them.
    # Among other folders, `dev` and `val` may be speakers, and `test_runs` anything.
    return DiskTable(
        (key, name)
        for key, name in rows
        if HOLD_OUT.fullmatch(name)
        or (is_plain_role(name) and ("train" in roles or name.lower() not in ("dev", "val")))
    )
