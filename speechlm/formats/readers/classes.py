"""Telling speakers from classes, such as the folders `zero` to `nine` of a corpus of digits."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from speechlm.formats.spool import Row, key_of, ordered


def plain_words(text: str) -> str:
    return " ".join(re.sub(r"[.,!?;:\"_-]", " ", text.casefold()).split())


def are_classes(rows: Iterable[tuple[str, str | None]]) -> bool:
    """From each utterance's group and text: whether groups are held together by what is said.

    Holding such a group out would test words that training never sees.
    """
    by_group = ordered((group, plain_words(text)) for group, text in rows if text)
    typical = 0
    classes: set[str] = set()
    for text, own in groupby(ordered(_flagged(by_group)), key_of):
        counts = Counter(row[1:] for row in islice(own, 1000))
        (group, is_sole), count = counts.most_common(1)[0]
        # Two equal texts among others may be a clip and its copy; more are takes of one phrase.
        is_phrase = count > 2 or is_sole or text == plain_words(group)
        if is_phrase and count >= 0.75 * counts.total():
            typical += counts.total() + sum(1 for _ in own)
            classes.add(group if len(classes) < 2 else "")
    return len(classes) > 1 and 2 * typical > len(by_group)


def _flagged(by_group: Iterable[Row]) -> Iterator[Row]:
    """(text, group, whether the group is two takes of that text)"""
    for group, own in groupby(by_group, key_of):
        head = list(islice(own, 3))
        is_sole = len(head) == 2 and head[0] == head[1]
        yield from ((text, group, is_sole) for _, text in head)
        yield from ((text, group, False) for _, text in own)  # noqa: B031
