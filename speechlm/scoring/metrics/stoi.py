"""Short-time objective intelligibility, by pystoi."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from speechlm.registry import register
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.speech import SpeechMetric
from speechlm.scoring.score import Score, basis_digest

STOI_SAMPLE_RATE = 10_000
"""The rate at which STOI is defined."""
_STOI_WINDOW = 4096


@register("stoi")
class Stoi(SpeechMetric):
    label = "STOI"
    decimals = 3
    higher_is_better = True
    beside = "input", "input_resynthesized", "resynthesized"

    def score(self, scored: ScoredSet) -> Score | None:
        utterances = self.clips_with_reference(scored, STOI_SAMPLE_RATE)
        stretches = list(stoi_by_stretch(clips for _, clips in utterances))
        if not stretches:
            scored.notes.append("STOI was skipped: the whole set holds less than 0.4 s of speech.")
            return None
        sizes, values = map(np.array, zip(*stretches, strict=True))
        if len(sizes) < sizes.sum():
            scored.notes.append(
                f"STOI needs longer speech than some utterances hold, so the {sizes.sum()} were "
                f"joined into {len(sizes)} stretch(es), in the same way for every system."
            )
        generated, *others = (np.column_stack([one * sizes, sizes]) for one in values.T)
        basis = {"utterances": basis_digest([*scored.decoded.ids, *map(str, sizes)])}
        return Score(generated, None, extras=self.extras(scored, others), basis=basis)


def _stoi(clean: np.ndarray, processed: np.ndarray) -> float | None:
    """None where `clean` holds less speech than one window; pystoi would return 1e-5."""
    import pystoi

    if len(clean) <= _STOI_WINDOW or not clean.any():
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not enough STFT frames")
        try:
            return float(pystoi.stoi(clean, processed, STOI_SAMPLE_RATE))
        except RuntimeWarning:
            return None


def _stretches(utterances: Iterable[Sequence[np.ndarray]]) -> Iterator[list[np.ndarray]]:
    """Runs of consecutive utterances that last a second, judged by the clean version alone."""
    complete: list[np.ndarray] = []
    growing: list[np.ndarray] = []
    for clips in utterances:
        size = len(clips[0])  # The others are cut to it, or padded with silence.
        growing.append(np.array([np.pad(clip, (0, size))[:size] for clip in clips], np.float64))
        clean = np.concatenate([versions[0] for versions in growing])
        if len(clean) >= STOI_SAMPLE_RATE and _stoi(clean, clean) is not None:
            if complete:
                yield complete
            complete, growing = growing, []
    if complete or growing:
        yield complete + growing


def stoi_by_stretch(
    utterances: Iterable[Sequence[np.ndarray]],
) -> Iterator[tuple[int, list[float]]]:
    """STOI of several systems, joining utterances that are too short to be measured alone.

    Args:
        utterances: For each, the clean clip and then every system's, at `STOI_SAMPLE_RATE`.

    Yields:
        The number of utterances in a stretch, and each system's STOI on it.
    """
    for stretch in _stretches(utterances):
        clean, *systems = np.hstack(stretch)
        scores = [score for system in systems if (score := _stoi(clean, system)) is not None]
        if scores:
            yield len(stretch), scores
