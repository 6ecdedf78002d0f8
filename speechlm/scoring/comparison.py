"""Which gaps between scores are significant, from the per-utterance statistics of scoring."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from speechlm.errors import UserError
from speechlm.progress import Progress
from speechlm.registry import METRICS
from speechlm.scoring.entries import Entry
from speechlm.scoring.metrics.base import Metric
from speechlm.scoring.resampling import (
    FEWEST_TO_TEST,
    LEVEL,
    PERMUTATIONS,
    difference_interval,
    holm,
    interval,
    paired_p_value,
)
from speechlm.scoring.score import Score

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Standing:
    """One entry's score, and its gap to that of its group's reference."""

    entry: Entry
    set_name: str
    score: Score
    value: float
    ci95: list[float] | None = None
    difference: float | None = None
    """None for the reference."""
    difference_ci95: list[float] | None = None
    p_value: float | None = None
    adjusted_p: float | None = None

    @property
    def result(self) -> dict[str, Any]:
        return self.entry.results.get(self.set_name, {})

    @property
    def is_significant(self) -> bool:
        return self.adjusted_p is not None and self.adjusted_p < LEVEL


@dataclass
class Group:
    """Scores by one metric on the same utterances."""

    label: str
    metric: type[Metric]
    standings: list[Standing] = field(default_factory=list)
    against_best: bool = False

    @property
    def reference(self) -> Standing:
        return next(one for one in self.standings if one.difference is None)

    @property
    def is_testable(self) -> bool:
        """Whether there are utterances enough for any difference to be significant."""
        return 2.0 ** (1 - min(len(self.standings[0].score.rows), 99)) * self.tests < LEVEL

    @property
    def tests(self) -> int:
        """The scores choose the best, so a gap to it is one of those between all pairs."""
        count = len(self.standings)
        return max(1, count * (count - 1) // 2 if self.against_best else count - 1)

    def is_better(self, one: Standing) -> bool:
        return (one.value > self.reference.value) == self.metric.higher_is_better


def compare(entries: Sequence[Entry], baseline: Entry | None = None, seed: int = 0) -> list[Group]:
    """Each score against the baseline's; or, where that has none, against the best."""
    groups, skipped = _grouped(entries)
    if not groups or (len(entries) == 2 and all(len(one.standings) < 2 for one in groups)):
        raise UserError(
            f"{' and '.join(str(one.folder) for one in entries)} have no score to compare "
            f"({'; '.join(skipped) or 'no scores'}). Decode the same test set in each, and score "
            "it with the same settings."
        )
    for reason in skipped:
        logger.warning(f"not compared: {reason}.")
    with Progress("comparing", sum(len(one.standings) for one in groups), "scores") as progress:
        for group in groups:
            _test(group, baseline, seed, progress)
    return groups


def _grouped(entries: Sequence[Entry]) -> tuple[list[Group], list[str]]:
    groups: list[Group] = []
    skipped = []
    for entry in entries:
        for (name, metric), score in entry.scores.items():
            if (kind := METRICS.get(metric)) is None:
                plugin = entry.plugins.get(metric, "FILE")
                skipped.append(f"{name} {metric}: its plug-in is not loaded; add --plugin {plugin}")
            elif (value := kind.value(score.rows)) is None:
                skipped.append(f"{name} {metric}: the score of {entry.name} is undefined")
            else:
                skipped += _place(Standing(entry, name, score, value), kind, groups)
    names = Counter((group.standings[0].set_name, group.metric) for group in groups)
    for group in groups if len(entries) > 1 else ():
        first = group.standings[0]
        if len(group.standings) == names[first.set_name, group.metric] == 1:
            skipped.append(f"{first.set_name} {group.metric.name}: only {first.entry.name} has it")
    order = list(dict.fromkeys(group.label for group in groups))
    groups.sort(key=lambda group: order.index(group.label))
    return groups, list(dict.fromkeys(skipped))


def _place(new: Standing, metric: type[Metric], groups: list[Group]) -> list[str]:
    """Into the group that it can be compared with, or a new one. Returns why that was needed."""
    rivals = [group for group in groups if group.metric is metric]
    namesakes = [group for group in rivals if group.standings[0].set_name == new.set_name]
    # `evaluate` names a set after its file, so the same data may go by another name.
    aliases = [group for group in rivals if _is_same_data(group.standings[0], new)]
    for group in namesakes + aliases:
        first = group.standings[0]
        if not _unlike(first.score, new.score) and group.standings[-1].entry is not new.entry:
            group.standings.append(new)
            return []
    label = f"{new.set_name} ({len(namesakes) + 1})" if namesakes else new.set_name
    groups.append(Group(label, metric, [new]))
    return [
        f"{new.set_name} {metric.name}: {first.entry.name} and {new.entry.name} differ in their "
        f"{_unlike(first.score, new.score)}"
        for first in (group.standings[0] for group in namesakes)
    ]


def _unlike(one: Score, other: Score) -> str | None:
    unlike = [key for key, own in one.basis.items() if other.basis.get(key, own) != own]
    return next(iter(unlike), "statistics" if one.rows.shape != other.rows.shape else None)


def other_tables(one: Standing, other: Standing) -> list[str] | None:
    """The tables of the set that both read, and whose content differs. None if that is unknown."""
    ours, theirs = (
        {key.partition("/")[2]: value for key, value in side.result.get("data", {}).items()}
        for side in (one, other)
    )
    shared = sorted(ours.keys() & theirs.keys())
    return [name for name in shared if ours[name] != theirs[name]] if shared else None


def _is_same_data(one: Standing, other: Standing) -> bool:
    tasks = {side.set_name.partition("/")[0] for side in (one, other)}
    return len(tasks) == 1 and other_tables(one, other) == []


def _test(group: Group, baseline: Entry | None, seed: int, progress: Progress) -> None:
    formula, sign = group.metric.formula, -1 if group.metric.higher_is_better else 1
    reference = next((one for one in group.standings if one.entry is baseline), None)
    if reference is None:
        reference, group.against_best = min(group.standings, key=lambda one: sign * one.value), True
    # The least p-value that the draws can give must stay significant once it is adjusted.
    draws = max(PERMUTATIONS, round(2 * group.tests / LEVEL))
    others = [one for one in group.standings if one is not reference]
    for one in group.standings:
        one.ci95 = interval(one.score.rows, formula, seed)
        if one is not reference:
            paired = reference.score.rows, one.score.rows, formula, seed
            one.difference = one.value - reference.value
            one.p_value = paired_p_value(*paired, draws)
            if len(one.score.rows) >= FEWEST_TO_TEST:
                one.difference_ci95 = difference_interval(*paired)
        progress.advance()
    adjusted = holm(np.array([one.p_value for one in others], float), group.tests)
    for one, p_value in zip(others, adjusted.tolist(), strict=True):
        one.adjusted_p = p_value
