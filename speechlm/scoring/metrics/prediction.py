"""How well the model predicts the reference's tokens, from what stage 7 counted."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_table
from speechlm.registry import register
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.base import Metric, Result
from speechlm.scoring.score import Score, basis_digest


class _PerToken(Metric):
    needs: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]
    """Of the table that it needs. The second counts tokens."""

    def score(self, scored: ScoredSet) -> Score | None:
        path = scored.decoded.directory / self.needs
        lines = {utt_id: line for utt_id, line in read_table(path).items() if line}
        scored.list_absent(lines, self.needs, "the model could not score it")
        if not (ids := [utt_id for utt_id in scored.decoded.ids if utt_id in lines]):
            return None
        try:
            table = np.array([lines[utt_id].split() for utt_id in ids], float)
            table = table.reshape(len(ids), len(self.columns))
        except ValueError as error:
            raise UserError(
                f"{path} is damaged: each line must be `id {' '.join(self.columns)}`. Decode again."
            ) from error
        tokens = table[:, 1]
        # Scores of different token sequences say nothing about each other.
        basis = {"utterances": basis_digest(ids), "tokens": basis_digest(map(str, tokens.tolist()))}
        return Score(table, ids, counts={"tokens": int(tokens.sum())}, basis=basis)

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"over {result[prefix + 'tokens']} tokens"


@register("masked_accuracy")
class MaskedAccuracy(_PerToken):
    outputs = ("text",)
    needs = "masked"
    columns = "right", "masked"
    label = "masked-token accuracy"
    unit = "%"
    higher_is_better = True
    why_undefined = "the references are all empty"


@register("perplexity")
class Perplexity(_PerToken):
    needs = "likelihood"
    columns = "nll", "tokens", "unigram_nll"
    why_undefined = "the model's likelihoods are not finite"

    def score(self, scored: ScoredSet) -> Score | None:
        if (score := super().score(scored)) is None:
            return None
        unigram = self.value(score.rows[:, [2, 1]])  # None without the training data.
        extras = {} if unigram is None else {"unigram_perplexity": unigram}
        return replace(score, rows=score.rows[:, :2], extras=extras)

    @classmethod
    def formula(cls, sums: np.ndarray) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().formula(sums)))

    @classmethod
    def baselines(cls) -> dict[str, str]:
        return {"unigram_perplexity": "unigram"}
