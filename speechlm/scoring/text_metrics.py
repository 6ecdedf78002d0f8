"""Error rates, exact match, BLEU and chrF."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from operator import eq

import numpy as np

from speechlm.scoring.alignment import SPLITTERS, Alignment, align, count_edits, splitter
from speechlm.scoring.metrics import METRICS, Score, basis_digest
from speechlm.scoring.normalizers import load_normalizer, restore_small_letters
from speechlm.scoring.scripts import HAN_OR_KANA, OTHER_UNSPACED, lacks_spaces, share

_UNITS = {
    "wer": ("words", "word"),
    "cer": ("characters", "character"),
    "mer": ("units", "CJK character or other word"),
}
# sacrebleu holds every n-gram of the references that it is given at once.
_SENTENCES_AT_ONCE = 2000


@dataclass(frozen=True)
class TextPairs:
    """References and hypotheses after normalisation, in the order of `ids`."""

    ids: Sequence[str]
    references: Sequence[str]
    hypotheses: Sequence[str]
    normalizer: str

    @classmethod
    def normalized(
        cls,
        ids: Sequence[str],
        references: Iterable[str],
        hypotheses: Iterable[str],
        normalizer: str,
    ) -> "TextPairs":
        normalize = load_normalizer(normalizer)
        upper, lower = [], []
        for reference, hypothesis in zip(references, hypotheses, strict=True):
            if not (reference.isascii() and hypothesis.isascii()):
                reference, hypothesis = restore_small_letters(reference, hypothesis, normalizer)
            upper.append(normalize(reference))
            lower.append(normalize(hypothesis))
        return cls(ids, upper, lower, normalizer)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(self.references, self.hypotheses, strict=True)

    def alignment(self, index: int, metric: str) -> Alignment:
        split = splitter(metric, self.normalizer)
        return align(split(self.references[index]), split(self.hypotheses[index]))

    def alignments(self, metric: str) -> Iterator[tuple[str, Alignment]]:
        for index, utt_id in enumerate(self.ids):
            yield utt_id, self.alignment(index, metric)

    def counts(self, metric: str) -> Iterator[tuple[int, int, int, int]]:
        """Each utterance's reference units, substitutions, deletions and insertions."""
        split = splitter(metric, self.normalizer)
        for reference, hypothesis in self:
            units = split(reference)
            yield len(units), *count_edits(units, split(hypothesis))


PairsFor = Callable[[str], TextPairs]
"""The same texts after the normaliser of that name."""


def usual_normalizer(metric: str) -> str:
    """BLEU and chrF are cased by convention, and a label may be made of punctuation."""
    return "basic" if metric in SPLITTERS else "none"


def with_companions(metrics: Sequence[str], references: Sequence[str]) -> list[str]:
    """Where a "word" is a whole phrase, WER comes with CER."""
    needs_cer = "wer" in metrics and "cer" not in metrics and lacks_spaces(references)
    return [*metrics, "cer"] if needs_cer else list(metrics)


def score_both_ways(pairs_for: PairsFor, metric: str, normalizer: str) -> Score:
    """A normalised error rate has the exact one beside it, and an exact one the normalised."""
    pairs = pairs_for(normalizer)
    score = score_text(pairs, metric)
    score = replace(score, counts={**score.counts, "normalizer": normalizer})
    if metric not in SPLITTERS:
        return score
    key, name = ("normalized", "basic") if normalizer == "none" else ("exact", "none")
    other = pairs_for(name)
    is_same = metric == "wer" and all(map(eq, pairs, other))
    value = score.value if is_same else _error_rate(other, metric).value
    if key == "normalized" and value == score.value:
        return score
    return replace(score, extras={f"{metric}_{key}": value})


def score_text(pairs: TextPairs, metric: str) -> Score:
    if metric in SPLITTERS:
        score = _error_rate(pairs, metric)
    elif metric == "accuracy":
        rows = [(reference.split() == hypothesis.split(), 1) for reference, hypothesis in pairs]
        score = Score(METRICS[metric], np.array(rows, dtype=np.int64), pairs.ids)
    else:
        score = _translation_score(pairs, metric)
    references: Iterable[str] = pairs.references
    if pairs.normalizer != "none":  # These two letters follow the hypotheses.
        references = (text.replace("ı", "i").replace("ß", "ss") for text in references)
    basis = {
        "utterances": basis_digest(pairs.ids),
        "normalizer": pairs.normalizer,
        "references": basis_digest(references),
    }
    return replace(score, basis=basis)


def _error_rate(pairs: TextPairs, metric: str) -> Score:
    table = np.fromiter(chain.from_iterable(pairs.counts(metric)), np.int64).reshape(-1, 4)
    plural, unit = _UNITS[metric]
    if metric == "mer" and share(OTHER_UNSPACED, pairs.references):
        unit = "character of a script without spaces, or other word"
    names = (plural, "substitutions", "deletions", "insertions")
    return Score(
        METRICS[metric],
        np.column_stack([table[:, 1:].sum(axis=1), table[:, 0]]),
        pairs.ids,
        counts={**dict(zip(names, table.sum(axis=0).tolist(), strict=True)), "unit": unit},
    )


def _bleu_tokenizer(references: Sequence[str]) -> str:
    """sacrebleu's default splits at spaces, which gives a script without them a BLEU near 0."""
    han, both, others = (
        share(one, references) for one in (r"\p{Han}", HAN_OR_KANA, OTHER_UNSPACED)
    )
    if both + others <= 1 / 3:
        return "13a"
    return "char" if both - han + others > han / 10 else "zh"


def _translation_score(pairs: TextPairs, metric: str) -> Score:
    from sacrebleu import BLEU, CHRF

    scorer = BLEU(tokenize=_bleu_tokenizer(pairs.references)) if metric == "bleu" else CHRF()
    blocks = []
    for start in range(0, len(pairs.ids), _SENTENCES_AT_ONCE):
        block = slice(start, start + _SENTENCES_AT_ONCE)
        # The statistics that sacrebleu's own significance tests resample.
        statistics = scorer._extract_corpus_statistics(
            pairs.hypotheses[block], [pairs.references[block]]
        )
        blocks.append(np.array(statistics, dtype=np.int64))
    signature = str(scorer.get_signature())
    if pairs.normalizer != "none":
        signature += f"|normalizer:{pairs.normalizer}"
    return Score(
        METRICS[metric], np.vstack(blocks), pairs.ids, extras={f"{metric}_signature": signature}
    )
