"""Finding the items that two validated sets share: audio, or texts."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

from speechlm.formats.datadir import AUDIO_TURNS, ORIGINALS_TABLE, TEXT_TURNS, original_of
from speechlm.formats.datadir.tables import strict_table
from speechlm.formats.spool import Row, key_of, ordered
from speechlm.storage import digest
from speechlm.text_files import read_lines

CLIPS_SUFFIX = ".clips"
"""Beside each cleaned audio table. A line is "id content-hash first-frame end-frame rate"."""

COPY_TABLES = ORIGINALS_TABLE, "text"

# An item is a row (content hash, id, first frame, end frame, channel or "", is weak).
# Two weak ones are not equal.


def audio_items(folder: Path, table: str) -> Iterator[Row]:
    for _, line in read_lines(folder / (table + CLIPS_SUFFIX)):
        key, content, first, last, _rate = line.split()
        content, _, channel = content.partition(":")
        yield content, key, int(first), int(last), channel, False


def copy_items(folder: Path, tables: Collection[str]) -> Iterator[Row]:
    """A copy at another speed has other samples, but its original's id and words.

    Each set may number its utterances anew, so the words are needed, and originals are weak.
    """
    originals = strict_table(folder / ORIGINALS_TABLE) if ORIGINALS_TABLE in tables else {}
    for key, text in _values(folder / "text") if "text" in tables else ():
        if text:
            original = original_of(key, originals)
            yield f"{original} {text}", key, 0, 1, "", original == key


def has_copies(folder: Path, tables: Collection[str]) -> bool:
    ids = (key for _, key in read_lines(folder / "ids"))
    return ORIGINALS_TABLE in tables or any(original_of(key, {}) != key for key in ids)


def whole_items(folder: Path, tables: Sequence[str]) -> Iterator[Row]:
    """An id's values in all `tables` together, in any order: a pair equals its reverse."""
    in_order = [ordered(_values(folder / table)) for table in tables]
    for key, own in groupby(heapq.merge(*in_order, key=key_of), key_of):
        values = sorted(value for _, value in own)
        if any(values) and len(values) == len(tables):
            yield digest(values), key, 0, 1, "", False


def conversation_items(folder: Path, tables: Collection[str]) -> Iterator[Row]:
    """Its clips count if it has any, so another question about a clip is no new item.

    One of several clips equals only a lone one, since all may share a voice or an example.
    """
    clips = audio_items(folder, AUDIO_TURNS) if AUDIO_TURNS in tables else ()
    texts = _values(folder / TEXT_TURNS) if TEXT_TURNS in tables else ()
    turns = chain(((turn, (content, *span)) for content, turn, *span, _ in clips), texts)
    for key, own in groupby(ordered((t.rpartition("#")[0], value) for t, value in turns), key_of):
        values = [value for _, value in own]
        heard = [value for value in values if isinstance(value, tuple)]
        yield from ((content, key, *span, len(heard) > 1) for content, *span in heard)
        if len(heard) != 1 and any(values):
            yield digest(sorted(heard or values)), key, 0, 1, "", False


def _values(path: Path) -> Iterator[tuple[str, str]]:
    for _, line in read_lines(path):
        key, _, value = line.partition(" ")
        yield key, value.casefold()


def shared_items(training: Iterable[Row], held_out: Iterable[Row]) -> tuple[dict[str, str], ...]:
    """For each training item that equals a held-out one, such a one's id; and the reverse."""
    both = ordered(
        (content, is_training, *rest)
        for is_training, items in ((False, held_out), (True, training))
        for content, *rest in items
    )
    of_training: dict[str, str] = {}
    of_held_out: dict[str, str] = {}
    for _, alike in groupby(both, key_of):
        # By span, so that thousands of equal items on each side are not compared in pairs.
        spans: dict[tuple, list[str]] = {}
        matched: set[tuple] = set()
        for _, is_training, key, *span in alike:
            if not is_training:
                spans.setdefault(tuple(span), []).append(key)
                continue
            for other in (other for other in spans if _overlap(span, other)):
                of_training.setdefault(key, spans[other][0])
                if other not in matched:
                    matched.add(other)
                    of_held_out.update((one, key) for one in spans[other])
    return of_training, of_held_out


def _overlap(span: Sequence, other: Sequence) -> bool:
    first, last, channel, is_weak = span
    other_first, other_last, other_channel, other_is_weak = other
    if is_weak and other_is_weak:
        return False
    # Neighbouring segments of one recording often share a little padding.
    common = min(last, other_last) - max(first, other_first)
    is_same_voice = channel == other_channel or not (channel and other_channel)
    return is_same_voice and 2 * common >= min(last - first, other_last - other_first)
