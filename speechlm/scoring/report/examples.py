"""What the report shows of single utterances: the worst ones, confusions, and speech to hear."""

import base64
import heapq
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import soundfile

from speechlm.registry import METRICS
from speechlm.scoring.alignment import Pair
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.error_rates import ErrorRate
from speechlm.scoring.scripts import lacks_spaces

WORST_UTTERANCES = 10
SPOKEN_UTTERANCES = 6
CONFUSIONS = 10
MAX_CLIP_SECONDS = 20
_PLAYED = {
    "input": "Input",
    "generated": "Generated",
    "resynthesized": "Resynthesised",
    "real": "Reference",
}


class Example(NamedTuple):
    id: str
    texts: dict[str, str | None]
    clips: dict[str, tuple[str, str]]
    """By label, a data URL (empty if there is nothing to play) and a remark."""
    alignment: Sequence[Pair] = ()


class Clips:
    """Audio for a page, until it has used up the budget."""

    def __init__(self, budget_bytes: int) -> None:
        self._bytes_left = budget_bytes

    def embed(self, samples: np.ndarray, rate: int) -> tuple[str, str]:
        """A data URL, or an empty one; and a remark."""
        kept = samples[: MAX_CLIP_SECONDS * rate]
        # Lossless, so that every fault that the listener hears is the model's.
        file = io.BytesIO()
        soundfile.write(file, np.clip(kept, -1, 1), rate, format="FLAC", subtype="PCM_16")
        url = "data:audio/flac;base64," + base64.b64encode(file.getvalue()).decode()
        if len(url) > self._bytes_left:
            return "", "left out to keep this page small"
        self._bytes_left -= len(url)
        return url, f"first {MAX_CLIP_SECONDS} s" if len(kept) < len(samples) else ""


class Examples:
    """Of one set."""

    def __init__(self, scored: ScoredSet, audio_budget_bytes: int) -> None:
        self._scored, self._budget = scored, Clips(audio_budget_bytes)
        self.worst: list[Example] = []
        self.confusions: dict[str, list[tuple[Pair, int]]] = {}
        self.spoken: list[Example] = []
        if scored.pairs:
            self._pick_errors(scored)
        elif scored.decoded.is_speech:
            self._pick_speech(scored)

    def _pick_errors(self, scored: ScoredSet) -> None:
        """As the set's first error rate counts them, if that fits its script."""
        name = next((name for name in scored.pairs if issubclass(METRICS[name], ErrorRate)), None)
        pairs = scored.pairs[name or next(iter(scored.pairs))]
        units = METRICS[name].units if name else "units"
        if units == "words" and lacks_spaces(pairs.references):
            units = "units"

        aligned = zip(pairs.ids, pairs.alignments(units), strict=True)
        # Most errors first; among equals the shorter utterance, whose error rate is higher.
        ranks = ((-len(one.edits), len(one.reference), key, one) for key, one in aligned)
        inputs = scored.decoded.reference_table(scored.decoded.input_text_file)
        self.worst = [
            Example(key, {"Input": inputs.get(key)}, self._clips(key, ["input"]), one.pairs())
            for *_, key, one in heapq.nsmallest(WORST_UTTERANCES, ranks)
            if one.edits
        ]
        columns = (pair for one in pairs.alignments(units) if one.edits for pair in one.pairs())
        counts = Counter(columns).most_common()
        for kind in "substitution", "deletion", "insertion":
            self.confusions[kind] = [item for item in counts if item[0].kind == kind][:CONFUSIONS]

    def _pick_speech(self, scored: ScoredSet) -> None:
        """Spread evenly over the set, so that they are neither its best nor its worst."""
        ids = list(scored.heard) or scored.decoded.ids
        positions = np.unique(np.linspace(0, len(ids) - 1, SPOKEN_UTTERANCES).round().astype(int))
        inputs = scored.decoded.reference_table(scored.decoded.input_text_file or "text")
        for key in (ids[position] for position in positions):
            texts = {"Text": inputs.get(key), "Judge heard": scored.heard.get(key)}
            self.spoken.append(Example(key, texts, self._clips(key, _PLAYED)))

    def _clips(self, utt_id: str, kinds: Iterable[str]) -> dict[str, tuple[str, str]]:
        present = (kind for kind in kinds if self._scored.decoded.audio[kind])
        return {_PLAYED[kind]: self._embed(utt_id, kind) for kind in present}

    def _embed(self, utt_id: str, kind: str) -> tuple[str, str]:
        rate = self._scored.decoded.sample_rate or 16_000
        [samples] = self._scored.load(kind, [utt_id], rate)
        if len(samples) == 0:
            return "", "unreadable" if utt_id in self._scored.decoded.audio[kind] else "none"
        return self._budget.embed(samples, rate)
