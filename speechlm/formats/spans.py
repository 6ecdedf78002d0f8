"""Joining stretches of a recording into pieces of a bounded length."""

from collections.abc import Sequence
from itertools import pairwise


def joined_spans(spans: Sequence[Sequence[float]], longest: float, pause: float) -> list[range]:
    """Runs of the (start, end) spans, which are in order. None holds a gap as long as `pause`.

    The shortest gaps are closed first, so that the cuts which remain are in the longest.
    No run grows beyond `longest`, and a span that is longer stays alone.
    """
    gaps = [after[0] - before[1] for before, after in pairwise(spans)]
    other_end = list(range(len(spans)))  # Right only at the two ends of a run.
    for gap in sorted(range(len(gaps)), key=lambda gap: round(gaps[gap], 3)):
        first, last = other_end[gap], other_end[gap + 1]
        if gaps[gap] < pause and spans[last][1] - spans[first][0] <= longest:
            other_end[first], other_end[last] = last, first
    runs, first = [], 0
    while first < len(spans):
        runs.append(range(first, first := other_end[first] + 1))
    return runs
