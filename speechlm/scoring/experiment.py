"""Score every decoded set of an experiment, and write its results and report."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from speechlm.config import ScoreConfig
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import LISTED_FILE, Rejection, read_rejections, read_table
from speechlm.scoring.about import About
from speechlm.scoring.comparison import save_statistics
from speechlm.scoring.decoded_set import DecodedSet, ScoredSet
from speechlm.scoring.metrics import METRICS, TEXT_METRICS, Score, basis_digest
from speechlm.scoring.report import render_report
from speechlm.scoring.settings import check_settings
from speechlm.scoring.speech_metrics import SpeechScorer
from speechlm.scoring.summary import results_markdown, summary_lines
from speechlm.scoring.text_metrics import (
    TextPairs,
    score_both_ways,
    usual_normalizer,
    with_companions,
)
from speechlm.storage import write_json, write_text

__all__ = ["DecodedSet", "check_settings", "score_experiment", "summary_lines"]

logger = logging.getLogger(__name__)


def score_experiment(
    experiment: Path,
    decoded: Sequence[DecodedSet],
    settings: ScoreConfig,
    *,
    data_dirs: Mapping[str, Path],
    about: About,
) -> dict[str, dict[str, Any]]:
    """Write results.json, RESULTS.md, report.html and statistics.npz, and return the first.

    Args:
        data_dirs: Each set's validated directory, whose rejected data the report lists.
    """
    check_settings(settings, [metric for one in decoded for metric in one.metrics])
    speech_scorer = SpeechScorer(settings, about.redact, experiment / "model")
    scored_sets = [_score_set(one, settings.normalizer, speech_scorer) for one in decoded]
    results = {scored.decoded.name: _summarize(scored) for scored in scored_sets}
    page = render_report(experiment, scored_sets, results, data_dirs, about)
    save_statistics(experiment, {scored.decoded.name: scored.scores for scored in scored_sets})
    write_text(experiment / "report.html", page)
    write_text(experiment / "RESULTS.md", results_markdown(results, about))
    write_json(experiment / "results.json", results)
    return results


def _score_set(
    decoded: DecodedSet, normalizer: str | None, speech_scorer: SpeechScorer
) -> ScoredSet:
    scored = ScoredSet(decoded)
    if (decoded.directory / LISTED_FILE).is_file():
        scored.listed = {one.id: one for one in read_rejections(decoded.directory / LISTED_FILE)}
    if decoded.is_speech:
        _list_absent(scored, "wav.scp", read_table(decoded.directory / "wav.scp"))
    metrics = list(decoded.metrics)
    if not decoded.is_speech and set(metrics) & set(TEXT_METRICS):
        references, hypotheses = _read_texts(scored)
        pairs_for = cache(partial(TextPairs.normalized, decoded.ids, references, hypotheses))
        metrics = with_companions(metrics, references)
    if decoded.is_speech and decoded.input_text_file == "text" and "intelligibility" not in metrics:
        metrics.append("intelligibility")  # No other score of speech tells if the words are right.
    for metric in metrics:
        score: Score | None
        if metric == "perplexity":
            score = _score_perplexity(scored)
        elif metric == "masked_accuracy":
            score = _score_masked(scored)
        elif (metric in TEXT_METRICS) == decoded.is_speech:
            raise UserError(
                f"task {decoded.task} produces {'speech' if decoded.is_speech else 'text'}, which "
                f"{metric} cannot score. Remove {metric} from the task's metrics."
            )
        elif metric in TEXT_METRICS:
            chosen = normalizer or usual_normalizer(metric)
            scored.pairs[metric] = pairs_for(chosen)
            score = score_both_ways(pairs_for, metric, chosen)
        else:
            score = speech_scorer.score(scored, metric)
        if score is not None:
            scored.scores[metric] = score
            if score.value is None:
                scored.notes.append(score.why_undefined())
    for note in scored.notes:
        logger.info(f"{decoded.name}: {note}")
    return scored


def _list_absent(scored: ScoredSet, file: str, outputs: Mapping[str, str]) -> None:
    for utt_id in scored.decoded.ids:
        if utt_id not in outputs:
            scored.listed.setdefault(utt_id, Rejection(utt_id, file, "no output; scored as empty"))


def _read_texts(scored: ScoredSet) -> tuple[list[str], list[str]]:
    decoded = scored.decoded
    references = read_table(decoded.references / decoded.target_file)
    if lacking := [utt_id for utt_id in decoded.ids if utt_id not in references]:
        raise UserError(
            f"{decoded.references / decoded.target_file} has no reference for {len(lacking)} "
            f"decoded utterance(s), such as {lacking[0]!r}. If the data changed, decode again."
        )
    hypotheses = read_table(decoded.directory / "text")
    _list_absent(scored, "text", hypotheses)
    ids = decoded.ids
    return [references[key] for key in ids], [hypotheses.get(key, "") for key in ids]


def _read_counts(scored: ScoredSet, file: str, *columns: str) -> tuple[list[str], np.ndarray]:
    """A table of numbers from stage 7: its ids, and a row for each column."""
    path = scored.decoded.directory / file
    table = read_table(path)
    ids = [utt_id for utt_id in scored.decoded.ids if table.get(utt_id)]
    for utt_id in sorted(set(scored.decoded.ids) - set(ids)):
        scored.listed.setdefault(utt_id, Rejection(utt_id, file, "the model could not score it"))
    try:
        rows = np.array([table[utt_id].split() for utt_id in ids], float)
        return ids, rows.reshape(len(ids), len(columns)).T
    except ValueError as error:
        raise UserError(
            f"{path} is damaged: each line must be `id {' '.join(columns)}`. Decode again."
        ) from error


def _score_masked(scored: ScoredSet) -> Score | None:
    ids, counts = _read_counts(scored, "masked", "right", "masked")
    if not ids:
        return None
    basis = {"utterances": basis_digest(ids), "tokens": basis_digest(map(str, counts[1].tolist()))}
    total = {"tokens": int(counts[1].sum())}
    return Score(METRICS["masked_accuracy"], counts.T, ids, counts=total, basis=basis)


def _score_perplexity(scored: ScoredSet) -> Score | None:
    ids, (nll, tokens, unigram_nll) = _read_counts(
        scored, "likelihood", "nll", "tokens", "unigram_nll"
    )
    if not ids:
        return None
    metric = METRICS["perplexity"]
    return Score(
        metric,
        np.column_stack([nll, tokens]),
        ids,
        counts={"tokens": int(tokens.sum())},
        extras={"unigram_perplexity": metric.value(np.array([unigram_nll.sum(), tokens.sum()]))},
        # Perplexities of different token sequences say nothing about each other.
        basis={"utterances": basis_digest(ids), "tokens": basis_digest(map(str, tokens.tolist()))},
    )


def _summarize(scored: ScoredSet) -> dict[str, Any]:
    """The set's entry in results.json. Its main metric is the first that could be computed.

    Whether the words of speech are right comes first all the same, and is shown first.
    """
    result: dict[str, Any] = {}
    scores = list(scored.scores.values())
    for score in sorted(scores, key=lambda one: one.metric is not METRICS["intelligibility"]):
        result |= score.summary(main=score is scores[0])
        if score.utterances < len(scored.decoded.ids):
            result[f"{score.metric.key}_utterances"] = score.utterances
    result["utterances"] = len(scored.decoded.ids)
    result["listed"] = len(scored.listed)
    for pairs in scored.pairs.values():
        result.setdefault("normalizer", pairs.normalizer)
    if scored.notes:
        result["notes"] = scored.notes
    result |= scored.decoded.facts
    if scores and (speakers := scores[0].by_speaker(scored.decoded.reference_table("utt2spk"))):
        result["speakers"] = speakers
    return result
