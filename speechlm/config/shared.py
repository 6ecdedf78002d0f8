"""Settings that are written once, and hold in several sections."""

from collections.abc import Collection
from dataclasses import replace
from typing import get_args

from speechlm.config.data import DataConfig, Normalizer
from speechlm.config.model import family_of
from speechlm.config.schema import BadSetting
from speechlm.config.score import ScoreConfig
from speechlm.config.sections import Config
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.registry import METRICS


def with_shared_settings(config: Config, written: Collection[str]) -> Config:
    """`written` are the dotted keys that the user gave."""
    tokenizers = {name: _tokenizer(one, config) for name, one in config.tokenizers.items()}
    config = replace(config, data=_data(config.data, written), tokenizers=tokenizers)
    return replace(config, score=_score(config))


def _data(data: DataConfig, written: Collection[str]) -> DataConfig:
    # A begun experiment's settings lie under the user's, and would bring a removed corpus back.
    named = {key.split(".")[2] for key in written if key.startswith("data.corpora.")}
    corpora = {name: one for name, one in data.corpora.items() if name in named}
    for key in "temperature", "share_of":
        if not corpora and getattr(data, key) != getattr(DataConfig, key):
            raise BadSetting(("data", key), "is for data.corpora, which names none. Remove it.")
    if data.temperature != 1 and all(one.share is not None for one in corpora.values()):
        raise BadSetting(("data", "temperature"), "changes nothing: every corpus has a `share`.")
    return replace(data, corpora=corpora)


def _tokenizer(own: TokenizerConfig, config: Config) -> TokenizerConfig:
    of_family = family_of(config.model).tokenizer_settings()
    shared = {key: of_family[key] for key in of_family.keys() & vars(own).keys()}
    if own.MODALITY == "text" and (normalizer := config.data.normalizer):
        shared["text_normalizer"] = None if normalizer == "none" else normalizer
    return replace(own, **shared)


def _strength(normalizer: str) -> int:
    """Those that only scoring has hide the most."""
    return (*get_args(Normalizer), normalizer).index(normalizer)


def _score(config: Config) -> ScoreConfig:
    """A model is never scored on differences that its training hid."""
    names: list[Normalizer] = [one.text_normalizer or "none" for one in config.tokenizers.values()]
    trained, score = max(names, key=_strength), config.score
    if score.normalizer is None:
        metrics = (METRICS[m] for t in config.tasks.values() for m in t.metrics if m in METRICS)
        usual = (getattr(metric, "usual_normalizer", trained) for metric in metrics)
        is_enough = all(_strength(name) >= _strength(trained) for name in usual)
        return score if is_enough else replace(score, normalizer=trained)
    if _strength(score.normalizer) < _strength(trained):
        raise BadSetting(
            ("score", "normalizer"),
            f"is {score.normalizer}, but the model learns text after data.normalizer: {trained}, "
            f"and would be faulted for writing it so. Unset it, or set it to {trained}.",
        )
    return score
