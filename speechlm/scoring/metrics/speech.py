"""The base of metrics of generated speech, each beside the same score of other audio."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from speechlm.progress import Progress
from speechlm.scoring.decoded_set import ScoredSet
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
        measured, lengths = {}, []
        for utt_id, (reference, *clips) in self.clips_with_reference(scored, rate):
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
        return Score(generated, list(measured), extras=self.extras(scored, others), basis=basis)

    @classmethod
    def baselines(cls) -> dict[str, str]:
        return {f"{cls.key()}_{name}": _BASELINES[name] for name in cls.beside}

    def systems(self, scored: ScoredSet) -> list[str]:
        """The kinds of audio to score: the generated, then each baseline that the set has."""
        return ["generated", *(kind for kind in self.beside if scored.decoded.audio[kind])]

    def extras(self, scored: ScoredSet, rows: Sequence[np.ndarray]) -> dict[str, float | None]:
        """The value of each baseline, from its statistics."""
        keys = [f"{self.key()}_{kind}" for kind in self.systems(scored)[1:]]
        return dict(zip(keys, map(self.value, rows), strict=True))

    def clips(
        self, scored: ScoredSet, ids: Sequence[str], kinds: Sequence[str], rate: int
    ) -> Iterator[tuple[str, list[np.ndarray]]]:
        """Each utterance's clip of every kind."""
        streams = [scored.load(kind, ids, rate) for kind in kinds]
        with Progress(f"{scored.decoded.name}, {self.title()}", len(ids), "utterances") as progress:
            for utt_id, *clips in zip(ids, *streams, strict=True):
                yield utt_id, clips
                progress.advance()

    def clips_with_reference(
        self, scored: ScoredSet, rate: int
    ) -> Iterator[tuple[str, list[np.ndarray]]]:
        """Each utterance's reference clip, then every system's."""
        decoded = scored.decoded
        for utt_id, clips in self.clips(scored, decoded.ids, ["real", *self.systems(scored)], rate):
            if clips[0].any():
                yield utt_id, clips
            else:
                reason = "it has no reference audio to compare with, or only silence"
                scored.list_utterance(utt_id, decoded.target_file, reason)
