"""A set's scores again for each of its speakers, and for each kind of question."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from speechlm.registry import METRICS
from speechlm.scoring.resampling import interval
from speechlm.scoring.score import Score

UNKNOWN = "(unknown)"


def groups(ids: Sequence[str] | None, labels: Mapping[str, str]) -> dict[str, list[int]]:
    """By label, the positions of its utterances. Empty if there are no labels."""
    found = defaultdict(list)
    for position, key in enumerate(ids or () if labels else ()):
        found[labels.get(key) or UNKNOWN].append(position)
    return dict(sorted(found.items()))


def by_speaker(name: str, score: Score, speakers: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Of one metric. Empty unless some speaker has several utterances."""
    metric, found = METRICS[name], groups(score.ids, speakers)
    # Kaldi's convention for unknown speakers is to make each utterance its own.
    if len(found) == len(score.rows):
        return {}
    return {
        speaker: {metric.key(): metric.value(score.rows[rows]), "utterances": len(rows)}
        for speaker, rows in found.items()
    }


def by_kind(
    scores: Mapping[str, Score], kinds: Mapping[str, str], seed: int = 0
) -> dict[str, dict[str, Any]]:
    """Of each metric that scores single utterances, with its interval."""
    result: dict[str, dict[str, Any]] = {}
    for name, score in scores.items():
        metric = METRICS[name]
        for kind, rows in groups(score.ids, kinds).items():
            entry, own = result.setdefault(kind, {"utterances": 0}), score.rows[rows]
            entry["utterances"] = max(entry["utterances"], len(rows))
            entry[metric.key()] = metric.value(own)
            entry[f"{metric.key()}_ci95"] = interval(own, metric.formula, seed)
    return result
