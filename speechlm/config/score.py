"""The `score:` section, and whether the tasks' metrics can be scored with it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from speechlm.config.data import TaskConfig
from speechlm.config.schema import BadSetting, KeyPath, from_plain, setting
from speechlm.errors import suggest
from speechlm.formats.datadir import known_modality
from speechlm.languages import whisper_code
from speechlm.registry import METRICS

# What results.json holds beside the metrics, and so no metric may be called.
_RESULT_KEYS = """
characters ci95 command data deletions insertions judge judge_wer kinds listed normalizer notes
settings speaker_judge speakers substitutions tokens unit units utterances validation words
""".split()  # noqa: SIM905


@dataclass(frozen=True, kw_only=True)
class MetricConfig:
    """Of a metric that has no settings of its own."""


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(MetricConfig):
    """Of the metric `intelligibility`."""

    judge: str | None = None
    """A Whisper model (hub name or folder) that listens to speech. Unset: the model's own `asr`."""
    judge_language: str | None = setting(None, was="en")
    """What the judge listens for. Unset: `utt2lang`, or what it hears in the real audio."""
    judge_choices: tuple[str, ...] = ()
    """If given, the judge picks the likeliest of these phrases, in sets that hold no others."""
    judge_spelling: bool = setting(False, sparse=True)
    """For English that is spelt out: each letter and digit is a word, however it is written."""
    judge_utterances: int = setting(200, low=1)
    """The judge hears a seeded sample of at most this many utterances."""


@dataclass(frozen=True, kw_only=True)
class SpeakerJudgeConfig(MetricConfig):
    """Of the metrics `speaker_accuracy` and `speaker_similarity`."""

    speaker_model: str | None = setting(None, sparse=True)
    """An x-vector model (hub name or folder) that judges voices. Unset: a small classifier."""


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(SpeakerJudgeConfig, JudgeConfig):
    """Stage 8."""

    normalizer: Literal["none", "lower", "basic", "whisper_basic", "whisper_english"] | None = (
        setting(None, was="none")
    )
    """Applied to references and hypotheses alike. Unset: `basic` for error rates, else `none`."""
    # Kept as written, so that a stored config opens without the plug-in.
    metrics: dict[str, Any] = field(default_factory=dict)
    """By name, the settings of [a plug-in's metric](scoring.md#add-a-metric)."""

    def settings_of(self, metric: str) -> Any:
        """An instance of the metric's `Config`."""
        kind, path = METRICS[metric].Config, ("score", "metrics", metric)
        if not isinstance(self, kind):
            return from_plain(kind, self.metrics.get(metric), path)
        if self.metrics.get(metric):
            raise BadSetting(path, "has no settings here. Write them directly under `score:`.")
        return self


def check_scoring(score: ScoreConfig, tasks: Mapping[str, TaskConfig]) -> None:
    """Refuses now what stage 8 would refuse after hours of training. Not for stored configs."""
    if score.judge_language and whisper_code(score.judge_language) is None:
        raise BadSetting(
            ("score", "judge_language"),
            f"is {score.judge_language!r}, which no Whisper knows. "
            "Give a language such as en or de, or unset it.",
        )
    if taken := [name for name in METRICS if name in _RESULT_KEYS]:
        raise BadSetting(
            ("plugins",), f"bring a metric {taken[0]!r}, which is a key of results.json. Rename it."
        )
    for name in score.metrics:
        _check_metric(name, ("score", "metrics", name), score)
    for task_name, task in tasks.items():
        output = "speech" if known_modality(task.targets[-1].file) == "audio" else "text"
        for position, name in enumerate(task.metrics):
            path = "tasks", task_name, "metrics", position
            _check_metric(name, path, score)
            if output not in METRICS[name].outputs:
                fitting = [other for other, kind in METRICS.items() if output in kind.outputs]
                raise BadSetting(
                    path,
                    f"is {name}, which cannot score the {output} that {task_name} produces. "
                    f"Choose from: {', '.join(fitting)}.",
                )


def _check_metric(name: str, path: KeyPath, score: ScoreConfig) -> None:
    if name not in METRICS:
        raise BadSetting(
            path,
            f"names the unknown metric {name!r}. {suggest(name, METRICS)} "
            "One of your own needs its file under `plugins:`.",
        )
    score.settings_of(name)


def reference_tables(metrics: Iterable[str]) -> dict[str, str]:
    """By metric, the table that stage 7 must make for it from the references.

    An exported model may name a metric whose plug-in is not loaded.
    """
    known = (METRICS[name] for name in metrics if name in METRICS)
    return {kind.name: kind.needs for kind in known if kind.needs}
