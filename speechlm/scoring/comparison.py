"""Whether two experiments differ, from the per-utterance statistics that scoring leaves."""

import json
import logging
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.errors import UserError
from speechlm.registry import METRICS
from speechlm.scoring.resampling import FEWEST_TO_TEST, difference_interval, paired_p_value
from speechlm.scoring.score import Score
from speechlm.storage import staged

logger = logging.getLogger(__name__)

_FILE = "statistics.npz"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Comparison:
    set_name: str
    metric: str
    first: float
    second: float
    ci95: list[float] | None
    """Of the difference."""
    p_value: float
    is_testable: bool
    """Whether there are utterances enough for any difference to be significant."""

    @property
    def difference(self) -> float:
        return self.second - self.first

    @property
    def better(self) -> str | None:
        """`first` or `second`; None unless the difference is significant at the 5% level."""
        if self.p_value >= 0.05:
            return None
        second_is_higher = self.difference > 0
        return "second" if second_is_higher == METRICS[self.metric].higher_is_better else "first"


def save_statistics(experiment: Path, scores: Mapping[str, Mapping[str, Score]]) -> None:
    """Keep what `compare` needs, so that it works without the data and on a moved folder."""
    flat = [(name, *item) for name, by_metric in scores.items() for item in by_metric.items()]
    plugins = {metric: METRICS[metric].plugin for _, metric, _ in flat}
    header = {
        "format_version": _FORMAT_VERSION,
        "scores": [[name, metric, dict(score.basis)] for name, metric, score in flat],
        "plugins": {metric: plugin.name for metric, plugin in plugins.items() if plugin},
    }
    with staged(experiment / _FILE) as partial, partial.open("wb") as file:
        np.savez_compressed(file, *(score.rows for *_, score in flat), header=json.dumps(header))


def _load_statistics(experiment: Path) -> tuple[dict[tuple[str, str], Score], dict[str, str]]:
    """The scores by set and metric, and the plug-in of each metric that has one."""
    path = experiment / _FILE
    if not path.is_file():
        raise UserError(
            f"{experiment} is not a scored experiment: it has no {_FILE}. Give a folder "
            "exp/<tag> in which the score stage has run."
        )
    try:
        with np.load(path) as archive:
            header = json.loads(archive["header"].item())
            if header["format_version"] > _FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer release. Upgrade speechlm.")
            scores = {
                (name, metric): Score(archive[f"arr_{index}"], None, basis=basis)
                for index, (name, metric, basis) in enumerate(header["scores"])
            }
            return scores, header.get("plugins", {})
    except (ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged. Run the score stage again.") from error


def compare(first: Path, second: Path, seed: int = 0) -> list[Comparison]:
    """Test every score that both experiments have on the same utterances."""
    first_scores, plugins = _load_statistics(first)
    second_scores, _ = _load_statistics(second)
    comparisons, skipped = [], []
    for name, metric in first_scores | second_scores:
        one, other = first_scores.get((name, metric)), second_scores.get((name, metric))
        if one is None or other is None:
            skipped.append(f"{name} {metric}: only {first if other is None else second} has it")
        elif (kind := METRICS.get(metric)) is None:
            plugin = plugins.get(metric, "FILE")
            skipped.append(f"{name} {metric}: its plug-in is not loaded; add --plugin {plugin}")
        elif unlike := [key for key, own in one.basis.items() if other.basis.get(key, own) != own]:
            skipped.append(f"{name} {metric}: the two differ in their {unlike[0]}")
        elif one.rows.shape != other.rows.shape:
            skipped.append(f"{name} {metric}: the two differ in their statistics")
        elif None in (values := [kind.value(one.rows), kind.value(other.rows)]):
            skipped.append(f"{name} {metric}: the score is undefined")
        else:
            paired = (one.rows, other.rows, kind.formula, seed)
            is_testable = len(one.rows) >= FEWEST_TO_TEST
            ci95 = difference_interval(*paired) if is_testable else None
            p_value = paired_p_value(*paired)
            comparisons.append(
                Comparison(name, metric, values[0], values[1], ci95, p_value, is_testable)
            )
    if not comparisons:
        raise UserError(
            f"{first} and {second} have no score to compare ({'; '.join(skipped) or 'no scores'}). "
            "Decode the same test set in both, and score it with the same settings."
        )
    for reason in skipped:
        logger.warning(f"not compared: {reason}.")
    return comparisons
