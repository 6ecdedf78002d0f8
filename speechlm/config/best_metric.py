"""The keys of a validation that `train.best_metric` can name."""

from dataclasses import replace
from typing import Any, NamedTuple

from speechlm.config.decode import DecodeConfig
from speechlm.config.model import family_of
from speechlm.config.schema import BadSetting, from_plain, to_plain
from speechlm.config.score import ScoreConfig, check_scoring
from speechlm.config.sections import Config
from speechlm.errors import suggest
from speechlm.registry import METRICS

# What a validation counts of the reference's tokens, without decoding.
TOKEN_FIGURES = "loss", "accuracy", "perplexity", "examples", "tokens"
_KEY = "train", "best_metric"


class Decoded(NamedTuple):
    """A metric of stage 8, on one task's validation set."""

    task: str
    set_name: str
    metric: str


def decoded_figures() -> dict[str, str]:
    """By the last part of its key in metrics.jsonl, the name of each metric of stage 8."""
    return {
        f"decoded_{figure}" if figure in TOKEN_FIGURES else figure: name
        for name, kind in METRICS.items()
        for figure in (name, kind.key())
    }


def decoded_sets(config: Config) -> list[Decoded]:
    """What validations must decode for `train.best_metric`: nothing, one set, or each corpus's."""
    *use, figure = config.train.best_metric.split("/")
    if len(use) != 2 or not (metric := decoded_figures().get(figure)):
        return []
    return [Decoded(use[0], name, metric) for name in config.data.folders(use[1])]


def validation_defaults(config: Config) -> dict[str, Any]:
    """Copies, since `decode` and `score` may change later, and validations must be alike."""
    decode = to_plain(config.decode, keep=lambda field: not field.metadata.get("free"))
    return {"train": {"valid_decode": decode, "valid_score": to_plain(config.score)}}


def validation_config(config: Config) -> Config:
    """With the `decode` and `score` of its validations."""
    if not decoded_sets(config):
        return config
    train = config.train
    try:
        plain = {"batch_size": config.decode.batch_size} | train.valid_decode
        decode = from_plain(DecodeConfig, plain, ("decode",))
        score = from_plain(ScoreConfig, train.valid_score, ("score",))
        check_scoring(score, {})
        return replace(config, decode=decode, score=score)
    except BadSetting as error:
        section, *keys = error.path
        raise BadSetting(("train", f"valid_{section}", *keys), error.problem) from None


def check_best_metric(config: Config) -> None:
    """Refuses now what would otherwise stop the first validation."""
    data, name = config.data, config.train.best_metric
    named = [(e.task, one) for e in data.mix if (one := e.valid_set or data.valid_set)]
    uses = [f"{task}/{folder}" for task, one in named for folder in data.folders(one)]
    counted = [*TOKEN_FIGURES, *family_of(config.model).auxiliary_metrics(1, 1, 1)]
    known = ["step", *counted]
    known += [f"{use}/{figure}" for use in uses for figure in (*counted, *decoded_figures())]
    known += [f"{task}/{one}/{figure}" for task, one in named for figure in decoded_figures()]
    if uses and name not in known:
        ending = f"/{name.rpartition('/')[2].lower()}"
        alike = [key for key in known if key.endswith(ending)]
        raise BadSetting(_KEY, f"is {name!r}. {suggest(name, alike or known)}")
    if uses and (decoded := decoded_sets(config)):
        _check_decoded(validation_config(config), decoded[0])
    elif uses and (config.train.valid_decode or config.train.valid_score):
        raise BadSetting(
            ("train", "valid_decode" if config.train.valid_decode else "valid_score"),
            f"has no effect, since train.best_metric is {name!r}, which needs no decoding. "
            f"Remove it, or name a metric such as {uses[0]}/wer.",
        )


def _check_decoded(config: Config, decoded: Decoded) -> None:
    task = replace(config.tasks[decoded.task], metrics=(decoded.metric,))
    try:
        check_scoring(config.score, {decoded.task: task})
    except BadSetting as error:
        raise BadSetting(_KEY, error.problem) from None
    kind, family = METRICS[decoded.metric], family_of(config.model)
    if kind.needs and kind.needs not in family.measures:
        problem = f"is not measured on a {family.name} model. Choose another metric."
    else:
        problem = kind.why_unavailable(config)
    if problem:
        raise BadSetting(_KEY, f"names {decoded.metric}, which {problem}")
