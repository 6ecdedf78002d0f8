"""Checking what scoring will be asked for, without its slow imports."""

from collections.abc import Iterable

from speechlm.config import ScoreConfig
from speechlm.errors import UserError
from speechlm.languages import whisper_code
from speechlm.scoring.metrics import find_metric
from speechlm.scoring.normalizers import load_normalizer


def check_settings(settings: ScoreConfig, metrics: Iterable[str]) -> None:
    """Refuse an unknown normaliser, language or metric now, not after hours of training."""
    load_normalizer(settings.normalizer or "none")
    if settings.judge_language and whisper_code(settings.judge_language) is None:
        raise UserError(
            f"score.judge_language is {settings.judge_language!r}, which no Whisper knows. "
            "Give a language such as en or de, or unset it."
        )
    for metric in metrics:
        find_metric(metric)
