"""Checking what scoring will be asked for, without its slow imports."""

from collections.abc import Iterable

from speechlm.config import ScoreConfig
from speechlm.scoring.metrics import find_metric
from speechlm.scoring.normalizers import load_normalizer


def check_settings(settings: ScoreConfig, metrics: Iterable[str]) -> None:
    """Refuse an unknown normaliser or metric now, not after hours of training."""
    load_normalizer(settings.normalizer or "none")
    for metric in metrics:
        find_metric(metric)
