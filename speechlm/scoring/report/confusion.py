"""A classifier's confusion matrix."""

from collections import Counter
from typing import NamedTuple

from speechlm.formats.datadir import known_modality
from speechlm.scoring.decoded_set import ScoredSet

MOST_CLASSES = 30
"""The rarer ones share a row and a column."""


class Matrix(NamedTuple):
    answers: list[str | None]
    rows: dict[str | None, list[int]]
    """By reference, the count of each of `answers`. None stands for all other classes."""


def confusion_matrix(scored: ScoredSet) -> Matrix | None:
    if not scored.pairs or known_modality(scored.decoded.target_file) != "label":
        return None
    pairs = next(iter(scored.pairs.values()))
    counts = Counter(pairs.references) + Counter(set(pairs.hypotheses) - set(pairs.references))
    shown = {name: name for name in sorted(dict(counts.most_common(MOST_CLASSES)))}
    cells = Counter((shown.get(right), shown.get(answer)) for right, answer in pairs)
    names = [*shown, *[None] * (len(counts) > len(shown))]
    rows = {right: [cells[right, answer] for answer in names] for right in names}
    return Matrix(names, {right: row for right, row in rows.items() if any(row)})
