"""What a metric measured on one set."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


def basis_digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Score:
    rows: np.ndarray
    """(utterances, statistics): the metric's formula takes their column sums."""
    ids: Sequence[str] | None
    """The utterance of each row; None where a row stands for as many as its last column says."""
    counts: Mapping[str, int | str] = field(default_factory=dict)
    """What the score is made of, such as `words` and `deletions`."""
    extras: Mapping[str, float | str | None] = field(default_factory=dict)
    """Baselines and signatures, under their keys in results.json."""
    basis: Mapping[str, str] = field(default_factory=dict)
    """What two scores must have in common to be compared row by row."""

    @property
    def utterances(self) -> int:
        return int(self.rows[:, -1].sum()) if self.ids is None else len(self.ids)
