"""Training, validation and test sets: the corpus's own, or seeded ones."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio.locations import is_absent
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import plain_label
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.disk_table import DiskSet
from speechlm.formats.prepare import preparing, require_utterances, write_corpora
from speechlm.formats.readers.classes import are_classes, plain_words
from speechlm.formats.readers.detect import read_sets
from speechlm.formats.readers.sources import shown
from speechlm.formats.remote import fetch_audio
from speechlm.formats.splitting.marks import follow_marks
from speechlm.formats.splitting.twins import find_twins
from speechlm.formats.spool import Spool, key_of, ordered

logger = logging.getLogger(__name__)

SETS = "train", "valid", "test"
HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT = 2000
"""More utterances than this would cost decoding time and barely narrow the interval."""


def prepare_sets(
    source: Path,
    output: Path,
    seed: int = 0,
    fetch_to: Path | None = None,
    share_speakers: bool = False,
) -> None:
    """Write `output`/train, valid and test, keeping whatever split the corpus has."""
    folders = [output / role for role in SETS]
    with preparing(source, output, folders):
        sets = read_sets(source, folders)
        if fetch_to:
            for corpus in sets.values():
                fetch_audio(corpus, fetch_to)
        write_sets(sets, source, output, seed, share_speakers)


def write_sets(
    given: dict[str, Corpus],
    source: Path,
    output: Path,
    seed: int = 0,
    share_speakers: bool = False,
) -> None:
    """Write the three sets. Those that `given` lacks, or has empty, are taken from "train"."""
    require_utterances(given["train"], source)
    sets = {role: corpus for role, corpus in given.items() if corpus.ids() or corpus.rejected}
    sets = follow_marks(sets, source)
    if given["train"].ids() and not sets["train"].ids():
        raise UserError(
            f"{source}: every row is marked for validation or testing, so none is left to train "
            "on. Name the whole corpus, or remove the marks."
        )
    if "test" not in sets and "valid" in sets:
        logger.info("There is no test set, so the corpus's validation set is used as one.")
        sets["test"] = sets.pop("valid")
    if missing := [role for role in ("test", "valid") if role not in sets]:
        draw = _Draw(sets["train"], seed, source, len(missing), share_speakers)
        for role in missing:
            ids, faulty, how = draw.take()
            logger.info(f"Made the {role} set from the training data with seed {seed}: {how}.")
            sets[role], sets["train"] = sets["train"].select(ids), sets["train"].without(ids)
            if faulty:
                sets["train"] = _without_faulty(sets["train"], faulty, role)
    write_corpora([(sets[role], output / role, role) for role in SETS])


def _without_faulty(train: Corpus, ids: list[str], role: str) -> Corpus:
    """A task that needs fewer tables would learn a held-out speaker from them."""
    rest = train.without(ids)
    rest.rejected = list(train.rejected)
    for key in set(ids).difference(row.id for row in train.rejected):
        name, cause = _fault(train, key)
        rest.rejected.append(Rejection(key, name, f"{cause} (its speaker is in the {role} set)"))
    return rest


def _fault(corpus: Corpus, key: str) -> tuple[str, str]:
    """The table that makes an utterance unusable, and how."""
    for name in sorted(corpus.content_names() - {"wav.scp"}):
        if key not in corpus.tables[name]:
            return name, f"the id is missing from {name}"
        if not corpus.tables[name][key]:
            return name, f"its line in {name} is empty"
    if location := corpus.location(key):
        return "wav.scp", f"the audio file does not exist ({location})"
    return "wav.scp", "the id is missing from wav.scp"


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    """An order that is the same on every machine, and hardly changes when names are added."""
    return sorted(names, key=partial(_rank, seed))


def _rank(seed: int, name: str) -> bytes:
    return hashlib.sha256(f"{seed} {name}".encode()).digest()


class _Draw:
    """Takes sets from a corpus: whole speakers if it can, and always whole groups of twins."""

    def __init__(
        self, corpus: Corpus, seed: int, source: Path, sets: int, share_speakers: bool
    ) -> None:
        self._rank, self._sets_left = partial(_rank, seed), sets
        ids = _usable(corpus, source, sets)
        twins: Mapping[str, str] = find_twins(corpus, ids)
        copies = sum(key != first for key, first in twins.items())
        if len(ids) - copies <= sets:
            twins = {}  # No split can part them. Stage 2 says what is left to train on.
        elif copies:
            logger.info(f"{copies} utterance(s) repeat another's content, and go to its set.")
        self._left = Spool((key, twins.get(key, key), corpus.speaker(key)) for key in ids)
        """Rows of (id, group of twins, speaker)."""
        self._faulty = Spool((key, corpus.speaker(key)) for key in corpus.ids().difference(ids))
        classes = [table] if (table := corpus.tables.get("utt2class")) else []
        self._how = "speakers are unknown, so utterances are drawn"
        self._has_speakers = any(speaker != key for key, _, speaker in self._left)
        if self._has_speakers and (share_speakers or _speakers_are_words(corpus, ids)):
            classes, self._has_speakers = [*classes, corpus.speakers()], False
            self._how = "utterances are drawn, and their speakers stay in training too"
        phrases = self._one_of_each(lambda key: plain_words(corpus.text(key)))
        own = (self._one_of_each(table.get) for table in classes)
        self._pinned = DiskSet.of(chain(*own, phrases) if classes else ())

    def _one_of_each(self, label: Callable[[str], str | None]) -> Iterator[str]:
        """Groups that stay in training, so that it has every class and every repeated phrase."""
        rows = ordered((label(key) or "", group) for key, group, _ in self._left)
        for _, own in groupby(rows, key_of):
            if len(groups := DiskSet.of(group for _, group in own)) > 1:
                yield max(groups, key=self._rank)

    def take(self) -> tuple[DiskSet, list[str], str]:
        """A set, the faulty utterances of the speakers that it has whole, and how it was drawn."""
        ids, speakers, how = self._choose()
        self._left = Spool(row for row in self._left if row[0] not in ids)
        self._sets_left -= 1
        return ids, [key for key, speaker in self._faulty if speaker in speakers], how

    def _choose(self) -> tuple[DiskSet, set[str], str]:
        how = self._how
        if self._has_speakers:
            linked = _linked_speakers(self._left)
            units = ordered((linked.get(name, name), key, group) for key, group, name in self._left)
            order = self._order(units)
            smallest = min(order, key=itemgetter(2))[1]
            # Enough must be left for the other sets once the smallest speaker is gone.
            rest = DiskSet.of(group for unit, _, group in units if unit != smallest)
            if len(rest) >= self._sets_left:
                ids = self._drawn(units, order, keep_largest=True)
                speakers = {name for key, _, name in self._left if key in ids}
                return ids, speakers, f"all of {shown(sorted({name[:24] for name in speakers}))}"
            how = "there is one speaker, who is in both"
            how = "the speakers share recordings, so they are in both" if linked else how
        units = ordered((group, key) for key, group, _ in self._left)
        free = Spool(row for row in units if row[0] not in self._pinned)
        if len(order := self._order(free)) <= self._sets_left:
            order = self._order(units)
        return self._drawn(units, order, keep_largest=not self._has_speakers), set(), how

    def _order(self, units: Spool) -> Spool:
        """From sorted rows of (unit, id), rows of (rank, unit, size)."""
        groups = groupby(units, key_of)
        return ordered((self._rank(unit), unit, sum(1 for _ in own)) for unit, own in groups)

    def _drawn(self, units: Spool, order: Spool, keep_largest: bool) -> DiskSet:
        target = max(1, min(round(HELD_OUT_FRACTION * len(self._left)), MAX_HELD_OUT))
        largest = max(order, key=itemgetter(2))[1] if keep_largest else None
        chosen: set[str] = set()
        taken = 0
        for _, unit, size in order:
            if taken >= target or len(order) - len(chosen) <= self._sets_left:
                break
            if taken + size <= 2 * target and unit != largest:
                chosen.add(unit)
                taken += size
        chosen = chosen or {min(order, key=itemgetter(2))[1]}
        return DiskSet.of(row[1] for row in units if row[0] in chosen)


def _speakers_are_words(corpus: Corpus, ids: DiskSet) -> bool:
    are_single = 2 * sum(len(corpus.text(key).split()) == 1 for key in ids) > len(ids)
    return are_single and are_classes((corpus.speaker(key), corpus.text(key)) for key in ids)


def _linked_speakers(rows: Spool) -> dict[str, str]:
    """Speakers who share content, or are spelt alike, count as one, under their first name."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.get(name, name)) != name:
            parents[name] = name = parents.get(parent, parent)
        return name

    spellings = ordered((plain_label(name), name) for name in DiskSet.of(row[2] for row in rows))
    contents = ordered(row[1:] for row in rows)
    for _, own in chain(groupby(contents, key_of), groupby(spellings, key_of)):
        first, *others = sorted({root(speaker) for _, speaker in own})
        parents |= dict.fromkeys(others, first)
    return {name: root(name) for name in list(parents)}


def _usable(corpus: Corpus, source: Path, sets: int) -> DiskSet:
    """Faulty utterances are not drawn, since a test set is scored whole."""
    usable = complete = corpus.complete_ids()
    if "wav.scp" in corpus.tables:
        is_gone = lru_cache(16)(is_absent)  # A recording's segments are usually close together.
        usable = DiskSet.of(key for key in complete if not is_gone(corpus.location(key)))
    if len(usable) <= sets:
        absent = min(complete - usable, default=None)
        example = f" The audio of {absent} is not here: {corpus.location(absent)}" if absent else ""
        raise UserError(
            f"{source} has too few usable utterances to split: training, validation and test "
            f"each need one with both audio and text.{example}"
        )
    return usable
