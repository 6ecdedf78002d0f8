"""Rows of a manifest that share an id or a clip, and differ in their other columns."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import groupby

from speechlm.formats.datadir.messages import content_fields
from speechlm.formats.readers.columns import is_content, question_in
from speechlm.formats.spool import Row, Spool, key_of
from speechlm.storage import digest

logger = logging.getLogger(__name__)


def told_apart(rows: Spool) -> Iterator[Row]:
    """Of sorted rows (id, content, number, entry), for `unique_rows`.

    Several questions, answers or captions of one clip are several utterances, though its name
    gives one id. Of two labels for one utterance, neither wins.
    """
    disputed, example = 0, ""
    for key, group in groupby(rows, key_of):
        if len(own := list(group)) == 1:
            yield own[0]
            continue
        variants = dict(_variants(own))
        for variant, alike in variants.items():
            if _agree(alike) and (dispute := _join_cells(alike)):
                disputed, example = disputed + 1, example or dispute
            for _, content, number, entry in alike:
                suffix = f"-{digest(variant)[:8]}" if len(variants) > 1 and not entry.id else ""
                yield key + suffix, (*content, variant), number, entry
    if disputed:
        logger.warning(f"{example}, so it gets neither ({disputed} in all). Correct one row.")


def _variants(rows: list[Row]) -> Iterator[tuple[Hashable, list[Row]]]:
    for question, own in _grouped(rows, question_in):
        # Two transcripts stay a conflict, though each has its own normalized form beside it.
        names = _differing_content(entry.columns for *_, entry in own) if _agree(own) else []
        for cells, alike in _grouped(own, partial(_cells_named, names)):
            yield (question, cells), alike


def _cells_named(names: list[str], cells: dict[str, str]) -> tuple[str, ...]:
    return tuple(cells.get(name, "") for name in names)


def _grouped(
    rows: list[Row], key: Callable[[dict[str, str]], Hashable]
) -> Iterable[tuple[Hashable, list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row[-1].columns)].append(row)
    return groups.items()


def _agree(rows: list[Row]) -> bool:
    return len({content for _, content, _, _ in rows}) == 1


def _differing_content(rows: Iterable[dict[str, str]]) -> list[str]:
    """A blank note may be filled from another row. A blank part of a conversation is meant."""
    values, content = defaultdict(set), set()
    for cells in rows:
        said = content_fields(cells).values()
        for name, cell in cells.items():
            if cell or name in said:
                values[name].add(cell)
            if name in said or is_content(name, cell):
                content.add(name)
    return sorted(name for name in content if len(values[name]) > 1)


def _join_cells(rows: list[Row]) -> str:
    """The first row, which is kept, gets the cells that all agree on. Says where two do not."""
    key, *_, first = rows[0]
    cells = ((entry.place, entry.language, entry.columns) for *_, entry in rows)
    first.language, columns, disputes = agreed_cells(cells)
    first.columns |= columns
    for name, one, other in disputes:
        return f"{one} and {other} give {key!r} different values of {name!r}"
    return ""


def agreed_cells(
    rows: Iterable[tuple[str, str, dict[str, str]]],
) -> tuple[str, dict[str, str], list[tuple[str, str, str]]]:
    """Of rows (place, language, columns) about one utterance, the language and the filled columns.

    One that has two values is blank, and is given in a list with the places of both.
    """
    places: dict[str | None, dict[str, str]] = defaultdict(dict)
    for place, language, columns in rows:
        for name, cell in (None, language), *columns.items():
            if cell:
                places[name].setdefault(cell, place)
    agreed, disputes = {}, []
    for name, own in places.items():
        (cell, place), *others = own.items()
        agreed[name] = "" if others else cell
        if others:
            disputes.append((name or "language", place, others[0][1]))
    language = agreed.get(None, "")
    return language, {name: cell for name, cell in agreed.items() if name is not None}, disputes
