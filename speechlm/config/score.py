"""The `score:` section."""

from dataclasses import dataclass

from speechlm.config.schema import setting


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """Stage 8."""

    normalizer: str | None = setting(None, was="none")
    """Applied to references and hypotheses alike. Unset: `basic` for error rates, else `none`."""
    judge: str | None = None
    """A Whisper model (hub name or folder) that listens to speech. Unset: the model's own `asr`."""
    judge_language: str | None = setting(None, was="en")
    """What the judge listens for. Unset: `utt2lang`, or what it hears in the real audio."""
    judge_choices: tuple[str, ...] = ()
    """If given, the judge picks the likeliest of these phrases, in sets that hold no others."""
    judge_utterances: int = setting(200, low=1)
    """The judge hears a seeded sample of at most this many utterances."""
