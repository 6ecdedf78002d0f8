"""Until trial.py has moved."""

from speechlm.config import ScoreConfig
from speechlm.registry import METRICS
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import TextPairs


def usual_normalizer(metric: str) -> str:
    return METRICS[metric].usual_normalizer


def score_text(pairs: TextPairs, metric: str) -> Score:
    return METRICS[metric](ScoreConfig()).measure(pairs)
