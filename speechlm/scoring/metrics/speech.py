"""The base of metrics of generated speech, each beside the same score of other audio."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np

from speechlm.progress import Progress
from speechlm.scoring.decoded_set import AudioTable, ScoredSet
from speechlm.scoring.metrics.base import Metric
from speechlm.scoring.score import Score, basis_digest

_BASELINES = {
    "real": "real audio",
    "input": "input",
    "input_resynthesized": "resynthesised input",
    "resynthesized": "resynthesised",
}


class SpeechMetric(Metric):
    outputs = ("speech",)
    sample_rate: ClassVar[int | None] = None
    """At which it gets the audio. Unset: that of the generated speech."""
    beside: ClassVar[tuple[str, ...]] = ("resynthesized",)
    """The audio that is scored too, where the set has it: keys of `_BASELINES`."""

    def statistics(
        self, reference: np.ndarray, generated: np.ndarray, sample_rate: int
    ) -> Sequence[float]:
        """Of one utterance. Both clips are mono, and their lengths may differ."""
        raise NotImplementedError

    def score(self, scored: ScoredSet) -> Score | None:
        rate = self.sample_rate or scored.decoded.sample_rate or 16_000
        systems, measured, lengths = self.systems(scored), {}, []
        for utt_id, (reference, *clips) in self.clips_with_reference(scored, systems, rate):
            clips = [clip if len(clip) else np.zeros_like(reference) for clip in clips]
            measured[utt_id] = [self.statistics(reference, clip, rate) for clip in clips]
            lengths.append(str(len(reference)))
        if not measured:
            return None
        generated, *others = map(self.as_rows, zip(*measured.values(), strict=True))
        basis = {
            "utterances": basis_digest(measured),
            "sample rate": str(rate),
            "references": basis_digest(lengths),
        }
        return Score(generated, list(measured), extras=self.extras(systems, others), basis=basis)

    @classmethod
    def baselines(cls) -> dict[str, str]:
        return {f"{cls.key()}_{name}": _BASELINES[name] for name in cls.beside}

    def systems(self, scored: ScoredSet) -> dict[str, AudioTable]:
        """The generated audio, then that of each baseline."""
        tables = {name: scored.decoded.audio(name) for name in self.beside}
        present = {name: table for name, table in tables.items() if table.sources}
        return {"generated": scored.decoded.audio("generated"), **present}

    def extras(
        self, systems: Mapping[str, AudioTable], rows: Sequence[np.ndarray]
    ) -> dict[str, float | None]:
        """The value of each baseline among `systems`, from its statistics."""
        keys = [f"{self.key()}_{name}" for name in list(systems)[1:]]
        return dict(zip(keys, map(self.value, rows), strict=True))

    def clips(
        self, scored: ScoredSet, ids: Sequence[str], tables: Sequence[AudioTable], rate: int
    ) -> Iterator[tuple[str, list[np.ndarray]]]:
        """Each utterance's clip from every table."""
        streams = [scored.load(table, ids, rate) for table in tables]
        with Progress(f"{scored.decoded.name}, {self.title()}", len(ids), "utterances") as progress:
            for utt_id, *clips in zip(ids, *streams, strict=True):
                yield utt_id, clips
                progress.advance()

    def clips_with_reference(
        self, scored: ScoredSet, systems: Mapping[str, AudioTable], rate: int
    ) -> Iterator[tuple[str, list[np.ndarray]]]:
        """Each utterance's reference clip, then every system's."""
        decoded = scored.decoded
        tables = [decoded.audio("real"), *systems.values()]
        for utt_id, clips in self.clips(scored, decoded.ids, tables, rate):
            if clips[0].any():
                yield utt_id, clips
            else:
                reason = "it has no reference audio to compare with, or only silence"
                scored.list_utterance(utt_id, decoded.target_file, reason)
