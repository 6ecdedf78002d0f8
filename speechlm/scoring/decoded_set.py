"""One decoded test set: where its outputs and references lie, and what scoring made of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.datadir import read_audio_table
from speechlm.formats.datadir.tables import Rejection, read_table
from speechlm.scoring.metrics import Score
from speechlm.scoring.text_metrics import TextPairs
from speechlm.text_files import read_lines


@dataclass(frozen=True)
class DecodedSet:
    task: str
    set_name: str
    metrics: tuple[str, ...]
    """The first is the set's main metric."""
    directory: Path
    """What decoding wrote: `exp/<tag>/decode/<task>/<set>`."""
    references: Path
    """The validated Kaldi directory `dump/<set>`."""
    target_file: str
    """The table in `references` that the output is scored against."""
    input_audio_file: str | None = None
    """The audio table that the model heard."""
    input_text_file: str | None = None
    """The text table that the model read."""
    sample_rate: int | None = None
    """Of the generated audio."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What stands beside its scores in results.json: settings, data, command and so on."""

    @property
    def name(self) -> str:
        return f"{self.task}/{self.set_name}"

    @cached_property
    def ids(self) -> list[str]:
        """The utterances to score: the whole set, or the sample of it that was decoded."""
        ids = sorted(line for _, line in read_lines(self.directory / "ids"))
        if not ids:
            raise UserError(f"{self.directory / 'ids'} is empty, so there is nothing to score.")
        return ids

    @property
    def is_speech(self) -> bool:
        return (self.directory / "wav.scp").is_file()

    def reference_table(self, name: str | None) -> dict[str, str]:
        """A text table of the references; empty if the set has none of that name."""
        if name is None or not (self.references / name).is_file():
            return {}
        return read_table(self.references / name)

    def reference_audio(self, name: str | None) -> dict[str, AudioSource]:
        """All that stage 2 could read."""
        return {} if name is None else read_audio_table(self.references, name)

    def decoded_audio(self, name: str) -> dict[str, AudioSource] | None:
        """An audio table that decoding wrote, or None if it wrote none of that name."""
        if not (self.directory / name).is_file():
            return None
        paths = read_table(self.directory / name)
        return {utt_id: AudioSource(str(self.directory / path)) for utt_id, path in paths.items()}


@dataclass
class ScoredSet:
    decoded: DecodedSet
    scores: dict[str, Score] = field(default_factory=dict)
    """By metric name. A metric that could not be computed is absent, and a note says why."""
    pairs: dict[str, TextPairs] = field(default_factory=dict)
    """By metric name, the text output beside its references."""
    heard: dict[str, str] = field(default_factory=dict)
    """What the judge heard in the generated speech."""
    listed: dict[str, Rejection] = field(default_factory=dict)
    """What was wrong with utterances that are scored all the same, by id."""
    notes: list[str] = field(default_factory=list)
