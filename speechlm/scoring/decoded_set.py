"""One decoded test set: where its outputs and references lie, and what scoring made of them."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import Rejection, read_table
from speechlm.formats.transcript import Word
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import PairsFor, TextPairs, of_kinds
from speechlm.text_files import read_lines

if TYPE_CHECKING:
    from speechlm.scoring.privacy import Redactor

# A corpus's column `kind` becomes the second if its values are of several words.
KIND_TABLES = "utt2kind", "text.kind"
SPEAKER_TABLE, PROMPT_TABLE = "utt2spk", "prompt.scp"
_DECODED_AUDIO = {
    "generated": "wav.scp",
    "resynthesized": "resynthesized.scp",
    "input_resynthesized": "resynthesized_input.scp",
}


def named_speakers(rows: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Kaldi's convention for unknown speakers is to make each utterance its own."""
    return {key: name for key, name in rows if name and name != key}


class Turn(NamedTuple):
    role: str
    content: str | AudioSource | None
    """None for a clip that stage 2 could not read."""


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
    root: Path | None = None
    """Where the relative audio paths of the references start."""
    word_times: Callable[[], Mapping[str, Sequence[Word]]] | None = None
    """For a streaming task: gives the references' words with their times, which may take long."""
    turns: Mapping[str, Sequence[Turn]] = field(default_factory=dict)
    """By conversation, all that comes before the answer."""
    voice_file: str | None = None
    """The table that told the model which voice to speak in."""
    training_clips: Callable[[], list[tuple[str, AudioSource]]] = list
    """Gives a sample of the real speech that the model was trained on, with its speakers."""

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

    @cached_property
    def kinds(self) -> dict[str, str]:
        return next(filter(None, map(self.reference_table, KIND_TABLES)), {})

    @cached_property
    def speakers(self) -> dict[str, str]:
        return named_speakers(self.reference_table(SPEAKER_TABLE).items())

    @cached_property
    def audio(self) -> dict[str, Mapping[str, AudioSource]]:
        """By kind: `input`, `real`, and what decoding wrote. Empty where the set has none."""
        audio: dict[str, Mapping[str, AudioSource]] = {}
        target = self.target_file if self.is_speech else None
        for kind, name in ("input", self.input_audio_file), ("real", target):
            rows = SortedAudioTable(self.references, name, self.root).rows() if name else ()
            audio[kind] = dict(rows)
        for kind, name in _DECODED_AUDIO.items():
            paths = read_table(table) if (table := self.directory / name).is_file() else {}
            audio[kind] = {key: AudioSource(str(self.directory / paths[key])) for key in paths}
        return audio


@dataclass
class ScoredSet:
    decoded: DecodedSet
    model: Path
    """The export that decoded it."""
    redact: "Redactor"
    scores: dict[str, Score] = field(default_factory=dict)
    """By metric name. A metric that could not be computed is absent, and a note says why."""
    pairs: dict[str, TextPairs] = field(default_factory=dict)
    """By metric name, the text output beside its references."""
    heard: dict[str, str] = field(default_factory=dict)
    """What the judge heard in the generated speech."""
    listed: dict[str, Rejection] = field(default_factory=dict)
    """What was wrong with utterances that are scored all the same, by id."""
    notes: list[str] = field(default_factory=list)

    def list_utterance(self, utt_id: str, file: str, reason: str) -> None:
        self.listed.setdefault(utt_id, Rejection(utt_id, file, reason))

    def list_absent(
        self, present: Container[str], file: str, reason: str = "no output; scored as empty"
    ) -> None:
        for utt_id in self.decoded.ids:
            if utt_id not in present:
                self.list_utterance(utt_id, file, reason)

    @cached_property
    def pairs_for(self) -> PairsFor:
        ids, path = self.decoded.ids, self.decoded.references / self.decoded.target_file
        references = read_table(path)
        if lacking := [utt_id for utt_id in ids if utt_id not in references]:
            raise UserError(
                f"{path} has no reference for {len(lacking)} decoded utterance(s), such as "
                f"{lacking[0]!r}. If the data changed, decode again."
            )
        hypotheses = read_table(self.decoded.directory / "text")
        self.list_absent(hypotheses, "text")
        texts = [references[key] for key in ids], [hypotheses.get(key, "") for key in ids]
        return of_kinds(partial(TextPairs.normalized, ids, *texts), self.decoded.kinds)

    def load(self, kind: str, ids: Sequence[str], rate: int) -> Iterator[np.ndarray]:
        """Each utterance's samples; none at all for a clip that is absent or unreadable."""
        from speechlm.formats.audio.loading import load_many, load_validated

        # Stage 2 could read the references, so a failure now is a fault of the run.
        load = load_many if kind in _DECODED_AUDIO else load_validated
        sources = self.decoded.audio[kind]
        loaded = load(((utt_id, sources[utt_id]) for utt_id in ids if utt_id in sources), rate)
        for utt_id in ids:
            clip = next(loaded)[1] if utt_id in sources else None
            if isinstance(clip, AudioError):
                self.list_utterance(utt_id, "audio", str(clip))
            yield clip if isinstance(clip, np.ndarray) else np.zeros(0, np.float32)
