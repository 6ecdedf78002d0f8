"""A corpus's sets. A row of a further manifest is in one already, joins one, or is listed."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus, combine
from speechlm.formats.datadir import MARKS_TABLE, known_modality
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.readers.columns import name_alike, question_in

logger = logging.getLogger(__name__)

_NOT_COMPARED = "wav.scp", MARKS_TABLE

_Cells = dict[str, Any]
"""An utterance's values, by table."""
_Known = tuple[str, _Cells]
"""An utterance of a set, with that set's role."""


class Sets(dict[str, Corpus]):
    """By role. `name` is what messages call a manifest; for `has_ids`, see `Source`."""

    def __init__(self) -> None:
        self.listed: list[Rejection] = []
        self._indexed: list[Corpus] = []
        self._index = DiskTable()

    def without_known(self, corpus: Corpus, name: str) -> Corpus:
        """What a list of everything leaves to train on."""
        return corpus.without(corpus.ids().difference(self._new_ids(corpus, name, False, "train")))

    def join(self, role: str, corpus: Corpus, name: str, has_ids: bool = False) -> None:
        """Add to a set the rows that are in none."""
        if self.setdefault(role, corpus) is corpus:
            return
        own, new = self[role], DiskSet.of(self._new_ids(corpus, name, has_ids, role))
        if new and own.ids() and corpus.content_names() != own.content_names():
            self._list(new, name, "its manifest has other tables than the rest of its set")
            self.listed += corpus.rejected
        elif new or corpus.rejected:
            corpus = corpus.without(corpus.ids().difference(new))
            name_alike([own, corpus])
            try:
                self[role] = combine((Path(name), part) for part in (own, corpus))
            except UserError:  # Its ids mean other utterances here.
                prefix = re.sub(r"\W+", "-", name.partition(",")[0]) + "-"
                corpus = corpus.renamed((prefix, ""), ("", ""), prefix)
                self[role] = combine((Path(name), part) for part in (own, corpus))

    def leave_out(self, corpus: Corpus, name: str, cause: str, has_ids: bool = False) -> None:
        """List the rows that are in no set."""
        faulty = sorted({row.id for row in corpus.rejected}.difference(corpus.ids()))
        self._list([*self._new_ids(corpus, name, has_ids, None), *faulty], name, cause)

    def _list(self, ids: Iterable[str], name: str, cause: str) -> None:
        self.listed += [Rejection(key, name, f"{cause} ({name})") for key in ids]

    def _new_ids(self, corpus: Corpus, name: str, has_ids: bool, role: str | None) -> Iterator[str]:
        """Those that may join the set of `role`. What the others say, and no set does, is told."""
        relabelled, example = 0, ""
        for key, cells, known in self._compared(corpus, has_ids):
            if known is None:
                yield key
                continue
            its_role, others = known[0], {_column(table): one for table, one in known[1].items()}
            changed = [table for table in cells if cells[table] != others.get(_column(table))]
            if any(others.get(_column(table), one) != one for table, one in question_in(cells)):
                if role in (its_role, None):
                    yield key
                else:
                    self._list([key], name, f"its audio is in the {its_role} set")
            elif texts := [table for table in changed if known_modality(table) != "label"]:
                self._list([key], name, f"another manifest gives its audio another {texts[0]}")
            elif changed:
                relabelled, example = relabelled + 1, example or f"{changed[0]} of {key!r}"
        if relabelled:
            logger.warning(
                f"{name}: {relabelled} row(s) are in a set already, with other labels or none, so "
                f"these are not used (such as {example}). To use them, keep one manifest."
            )

    def _compared(
        self, corpus: Corpus, has_ids: bool
    ) -> Iterator[tuple[str, _Cells, _Known | None]]:
        """Each row, with the most alike of those in the sets that have its audio."""
        sets = list(self.values())
        if list(map(id, sets)) != list(map(id, self._indexed)):
            self._indexed, self._index = sets, DiskTable(self._known())
        for key, place, cells in _rows(corpus):
            known = next(filter(None, map(self._index.get, _keys(place, cells))), None)
            # Under its own id, an utterance is the same though its audio is stored otherwise.
            for role, other in self.items() if has_ids and not known else ():
                if other.location(key) and corpus.text(key) in (other.text(key), ""):
                    known = role, _cells(other, _compared_tables(other), key)
            yield key, cells, known

    def _known(self) -> Iterator[tuple[str, _Known]]:
        for role, corpus in reversed(self.items()):  # The last counts, and test comes first.
            for _, place, cells in _rows(corpus):
                yield from ((key, (role, cells)) for key in _keys(place, cells))


def _rows(corpus: Corpus) -> Iterator[tuple[str, str, _Cells]]:
    tables = _compared_tables(corpus)
    return ((key, place, _cells(corpus, tables, key)) for key, place in corpus.places())


def _compared_tables(corpus: Corpus) -> list[str]:
    return [name for name in corpus.tables if known_modality(name) and name not in _NOT_COMPARED]


def _cells(corpus: Corpus, tables: list[str], key: str) -> _Cells:
    cells = {name: cell for name in tables if (cell := corpus.tables[name].get(key))}
    return {name: cell for name, cell in cells.items() if (name, cell) != ("utt2spk", key)}


def _keys(place: str, cells: _Cells) -> list[str]:
    """From the best match down: the same texts, the same question, the same audio."""
    texts = sorted(cell for cell in cells.items() if cell[0].startswith("text."))
    question = list(question_in(cells))
    return [*(f"{place} {own}" for own in (texts and texts + question, question) if own), place]


def _column(table: str) -> str:
    """One column may be text in one manifest, and labels in another."""
    return re.sub(r"^utt2", "text.", table)
