"""Score a file of hypotheses against a file of references."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from speechlm.config import ScoreConfig, from_plain
from speechlm.errors import UserError, suggest
from speechlm.formats.datadir.tables import read_table
from speechlm.registry import METRICS
from speechlm.scoring.groups import by_kind, by_speaker
from speechlm.scoring.markup import choose_paths
from speechlm.scoring.metrics import TextMetric
from speechlm.scoring.scripts import lacks_spaces
from speechlm.scoring.text_pairs import PairsFor, TextPairs, of_kinds
from speechlm.scoring.transcripts import Transcripts, read_both

logger = logging.getLogger(__name__)


def text_metrics() -> dict[str, type[TextMetric]]:
    return {name: kind for name, kind in METRICS.items() if issubclass(kind, TextMetric)}


def _unmatched(references: Transcripts, hypotheses: Transcripts) -> list[dict[str, str]]:
    listed = []
    for ids, reason in (
        (references.texts.keys() - hypotheses.texts.keys(), "no hypothesis; scored as empty"),
        (hypotheses.texts.keys() - references.texts.keys(), "no reference; not scored"),
    ):
        listed += [{"id": utt_id, "reason": reason} for utt_id in sorted(ids)]
        if ids:
            shown = ", ".join(sorted(ids)[:5]) + (", ... (--json lists all)" * (len(ids) > 5))
            logger.warning(f"{len(ids)} id(s) with {reason}: {shown}")
    return listed


def _respelt(table: Mapping[str, str], ids: Collection[str]) -> dict[str, str]:
    """With each key that differs from just one unmatched id, and only in case, spelt as that id."""
    unmatched = [key for key in ids if key not in table]
    strangers = [key for key in table if key not in ids]
    counts = Counter(map(str.lower, unmatched + strangers))
    spellings = {key.lower(): key for key in unmatched if counts[key.lower()] == 2}
    renamed = {key: spellings.get(key.lower(), key) for key in strangers}
    return {renamed.get(key, key): value for key, value in table.items()}


def _pairs_for(references: Transcripts, hypotheses: Transcripts, units: str) -> PairsFor:
    ids = list(references.texts)
    texts = list(references.texts.values()), [hypotheses.texts.get(key, "") for key in ids]
    if any(marked := (references.is_marked(), hypotheses.is_marked())):
        return cache(partial(choose_paths, ids, *texts, units=units, marked=marked))
    return cache(partial(TextPairs.normalized, ids, *texts))


def _labels(path: Path, ids: Collection[str], ignores_case: bool, name: str) -> dict[str, str]:
    labels = _respelt(read_table(path), ids) if ignores_case else read_table(path)
    if labels.keys().isdisjoint(ids):
        raise UserError(f"no id of {path} is among the references. Give that set's {name}.")
    return labels


def score_files(
    reference_file: Path,
    hypothesis_file: Path,
    metric: str = "wer",
    *,
    normalizer: str = "none",
    file_format: str | None = None,
    utt2spk: Path | None = None,
    utt2kind: Path | None = None,
    seed: int = 0,
) -> tuple[dict[str, Any], TextPairs]:
    """Return what `speechlm score --json` prints, and the texts as they were compared."""
    kinds = text_metrics()
    if metric not in kinds:
        raise UserError(f"{metric!r} is not a metric for text. {suggest(metric, kinds)}")
    config = from_plain(ScoreConfig, {"normalizer": normalizer})
    main = kinds[metric](config)
    references, hypotheses = read_both(reference_file, hypothesis_file, file_format)
    ignores_case = "trn" in (references.format, hypotheses.format)  # In ids, as sclite does.
    if ignores_case:
        hypotheses = hypotheses._replace(texts=_respelt(hypotheses.texts, references.texts))
    if references.texts.keys().isdisjoint(hypotheses.texts):
        first, second = (
            f"{path} (read as {side.format}, with ids like {next(iter(side.texts))[:60]!r})"
            for path, side in ((reference_file, references), (hypothesis_file, hypotheses))
        )
        raise UserError(
            f"no id of {first} is in {second}. Check that both files are of the same set, and "
            "that each line is `id words` or `words (id)`."
        )
    ids = references.texts
    speakers = _labels(utt2spk, ids, ignores_case, "utt2spk") if utt2spk else references.speakers()
    questions = _labels(utt2kind, ids, ignores_case, "utt2kind") if utt2kind else {}
    listed = _unmatched(references, hypotheses)

    pairs_for = of_kinds(_pairs_for(references, hypotheses, main.path_units), questions)
    pairs, score = pairs_for(normalizer), main.score_texts(pairs_for)
    if main.value(score.rows) is None:
        logger.warning(f"There is no {main.title()}: {main.why_undefined}.")
    result = main.summary(score, seed=seed)
    if metric == "wer" and lacks_spaces(pairs.references):
        cer = kinds["cer"](config)
        beside = cer.score_texts(_pairs_for(references, hypotheses, cer.path_units))
        result |= cer.summary(beside, main=False, seed=seed)
    result |= {"utterances": len(pairs.ids), "listed": listed}
    parts = {
        "speakers": by_speaker(metric, score, speakers),
        "kinds": by_kind({metric: score}, questions, seed),
    }
    return result | {key: part for key, part in parts.items() if part}, pairs
