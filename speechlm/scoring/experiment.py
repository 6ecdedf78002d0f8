"""Score every decoded set of an experiment, and write its results and report."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from speechlm.config import ScoreConfig, to_plain
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import LISTED_FILE, read_rejections
from speechlm.registry import METRICS
from speechlm.scoring.decoded_set import DecodedSet, ScoredSet
from speechlm.scoring.entries import save_statistics
from speechlm.scoring.groups import by_kind, by_speaker
from speechlm.scoring.metrics import Metric
from speechlm.scoring.report.page import render_report
from speechlm.scoring.report.summary import About, results_markdown
from speechlm.storage import digest, write_json, write_text

logger = logging.getLogger(__name__)


def score_experiment(
    experiment: Path,
    decoded: Sequence[DecodedSet],
    settings: ScoreConfig,
    *,
    data_dirs: Mapping[str, Path],
    about: About,
    output: Path | None = None,
    model: Path | None = None,
) -> dict[str, dict[str, Any]]:
    """Write results.json, RESULTS.md, report.html and statistics.npz, and return the first.

    Args:
        data_dirs: Each set's validated directory, whose rejected data the report lists.
        output: Where to write, if not into the experiment's folder.
        model: The export that decoded the sets, if not the experiment's.
    """
    output, model = output or experiment, model or experiment / "model"
    # The sets share each metric, and so what it has loaded.
    metric_named = cache(lambda name: METRICS[name](settings))
    scored_sets = [ScoredSet(one, model, about.redact) for one in decoded]
    for scored in scored_sets:
        _score_set(scored, metric_named)
    results = {scored.decoded.name: _summarize(scored) for scored in scored_sets}
    page = render_report(experiment, scored_sets, results, data_dirs, about)
    scores = {scored.decoded.name: scored.scores for scored in scored_sets}
    save_statistics(output, scores, about.config)
    write_text(output / "report.html", page)
    write_text(output / "RESULTS.md", results_markdown(results, about))
    write_json(output / "results.json", results)
    return results


def _score_set(scored: ScoredSet, metric_named: Callable[[str], Metric]) -> None:
    decoded = scored.decoded
    if (decoded.directory / LISTED_FILE).is_file():
        scored.listed = {one.id: one for one in read_rejections(decoded.directory / LISTED_FILE)}
    if decoded.is_speech:
        scored.list_absent(decoded.audio["generated"], "wav.scp")
    for name in decoded.metrics:
        _add_score(scored, metric_named(name))
    for name, kind in METRICS.items():
        if name not in decoded.metrics and kind.is_implied(scored):
            _add_score(scored, metric_named(name))
    for note in scored.notes:
        logger.info(f"{decoded.name}: {note}")


def _add_score(scored: ScoredSet, metric: Metric) -> None:
    output = "speech" if scored.decoded.is_speech else "text"
    if output not in metric.outputs:  # The config cannot tell how a dialogue ends.
        raise UserError(
            f"task {scored.decoded.task} produces {output}, which {metric.name} cannot score. "
            f"Remove {metric.name} from the task's metrics."
        )
    if (score := metric.score(scored)) is None:
        return
    if not isinstance(metric.settings, ScoreConfig):
        score = replace(score, basis={**score.basis, "settings": digest(to_plain(metric.settings))})
    scored.scores[metric.name] = score
    if metric.value(score.rows) is None:
        scored.notes.append(f"There is no {metric.title()}: {metric.why_undefined}.")


def _summarize(scored: ScoredSet) -> dict[str, Any]:
    """The set's entry in results.json. Its main metric is the first that could be computed."""
    result: dict[str, Any] = {}
    main = next(iter(scored.scores), None)
    for name in sorted(scored.scores, key=lambda name: not METRICS[name].is_shown_first):
        metric, score = METRICS[name], scored.scores[name]
        result |= metric.summary(score, main=name == main)
        if score.utterances < len(scored.decoded.ids):
            result[f"{metric.key()}_utterances"] = score.utterances
    result["utterances"] = len(scored.decoded.ids)
    result["listed"] = len(scored.listed)
    for pairs in scored.pairs.values():
        result.setdefault("normalizer", pairs.normalizer)
    if scored.notes:
        result["notes"] = scored.notes
    result |= scored.decoded.facts
    utt2spk = scored.decoded.reference_table("utt2spk")
    if main and (speakers := by_speaker(main, scored.scores[main], utt2spk)):
        result["speakers"] = speakers
    if kinds := by_kind(scored.scores, scored.decoded.kinds):
        result["kinds"] = kinds
    return result
