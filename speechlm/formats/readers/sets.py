"""A corpus's sets. A row of a further manifest is in one already, joins one, or is listed."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus, combine
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.readers.columns import name_alike


class Sets(dict[str, Corpus]):
    """By role. `name` is what messages call a manifest; for `has_ids`, see `Source`."""

    def __init__(self) -> None:
        self.listed: list[Rejection] = []
        self._indexed: list[Corpus] = []
        self._texts = DiskTable()

    def without_known(self, corpus: Corpus) -> Corpus:
        return corpus.without(key for key, text in self._known(corpus) if text is not None)

    def join(self, role: str, corpus: Corpus, name: str, has_ids: bool = False) -> None:
        """Add to a set the rows that are in none."""
        if self.setdefault(role, corpus) is corpus:
            return
        own, new = self[role], self._new_ids(corpus, name, has_ids)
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
        self._list(self._new_ids(corpus, name, has_ids) + faulty, name, cause)

    def _list(self, ids: Iterable[str], name: str, cause: str) -> None:
        self.listed += [Rejection(key, name, f"{cause} ({name})") for key in ids]

    def _new_ids(self, corpus: Corpus, name: str, has_ids: bool) -> list[str]:
        """Also lists those that are in a set with another text."""
        new, changed = [], []
        for key, text in self._known(corpus):
            own = corpus.text(key)
            if text is not None:
                changed += [key] * (own not in (text, ""))
            # Under its own id, an utterance is the same though its audio is stored otherwise.
            elif not has_ids or not any(
                other.location(key) and own in (other.text(key), "") for other in self.values()
            ):
                new.append(key)
        self._list(changed, name, "another manifest gives its audio another text")
        return new

    def _known(self, corpus: Corpus) -> Iterator[tuple[str, str | None]]:
        """Each id, with the text that its audio has in the sets, if it is in one."""
        sets = list(self.values())
        if list(map(id, sets)) != list(map(id, self._indexed)):
            texts = ((place, own.text(key)) for own in sets for key, place in own.places())
            self._indexed, self._texts = sets, DiskTable(texts)
        return ((key, self._texts.get(place)) for key, place in corpus.places())
