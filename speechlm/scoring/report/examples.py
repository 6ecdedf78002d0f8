"""What the report shows of single utterances: the worst ones, confusions, and speech to hear."""

import base64
import io
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import soundfile

from speechlm.config import ScoreConfig
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.loading import load_audio, load_validated
from speechlm.registry import METRICS
from speechlm.scoring.alignment import Pair
from speechlm.scoring.decoded_set import AudioTable, ScoredSet
from speechlm.scoring.metrics.error_rates import ErrorRate, MixedErrorRate
from speechlm.scoring.scripts import lacks_spaces
from speechlm.scoring.text_pairs import TextPairs

WORST_UTTERANCES = 10
SPOKEN_UTTERANCES = 6
CONFUSIONS = 10
MAX_CLIP_SECONDS = 20
_PLAYED = {
    "Input": "input",
    "Generated": "generated",
    "Resynthesised": "resynthesized",
    "Reference": "real",
}


class Clip(NamedTuple):
    url: str = ""
    """A data URL; empty if there is nothing to play."""
    remark: str = ""


@dataclass(frozen=True)
class Example:
    id: str
    texts: dict[str, str]
    clips: dict[str, Clip]
    alignment: list[Pair] = field(default_factory=list)


@dataclass(frozen=True)
class Examples:
    worst: list[Example] = field(default_factory=list)
    confusions: dict[str, list[tuple[Pair, int]]] = field(default_factory=dict)
    """The commonest pairs of each kind of error, with their counts."""
    spoken: list[Example] = field(default_factory=list)


class _Embedder:
    """Turns audio into data URLs until their size reaches the budget."""

    def __init__(self, budget_bytes: int, sample_rate: int) -> None:
        self._bytes_left, self._rate = budget_bytes, sample_rate

    def clip(self, table: AudioTable, utt_id: str) -> Clip:
        if utt_id not in table.sources:
            return Clip(remark="none")
        if table.is_validated:
            [(_, samples)] = load_validated([(utt_id, table.sources[utt_id])], self._rate)
            return self._embed(samples)
        try:
            return self._embed(load_audio(table.sources[utt_id], self._rate))
        except AudioError:
            return Clip(remark="unreadable")

    def _embed(self, samples: np.ndarray) -> Clip:
        kept = samples[: MAX_CLIP_SECONDS * self._rate]
        # Lossless, so that every fault that the listener hears is the model's.
        file = io.BytesIO()
        soundfile.write(file, np.clip(kept, -1, 1), self._rate, format="FLAC", subtype="PCM_16")
        url = "data:audio/flac;base64," + base64.b64encode(file.getvalue()).decode()
        if len(url) > self._bytes_left:
            return Clip(remark="left out to keep this page small")
        self._bytes_left -= len(url)
        return Clip(url, f"first {MAX_CLIP_SECONDS} s" if len(kept) < len(samples) else "")


def pick_examples(scored: ScoredSet, audio_budget_bytes: int) -> Examples:
    embed = _Embedder(audio_budget_bytes, scored.decoded.sample_rate or 16_000)
    if scored.pairs:
        return _text_examples(scored, embed)
    return Examples(spoken=_spoken_examples(scored, embed) if scored.decoded.is_speech else [])


def _present(texts: dict[str, str | None]) -> dict[str, str]:
    return {label: text for label, text in texts.items() if text is not None}


def _errors(scored: ScoredSet) -> tuple[TextPairs, str, np.ndarray]:
    """The texts, units and statistics of the set's first error rate, if that fits its script."""
    name = next((name for name in scored.pairs if issubclass(METRICS[name], ErrorRate)), None)
    pairs = scored.pairs[name or next(iter(scored.pairs))]
    if name and not (METRICS[name].units == "words" and lacks_spaces(pairs.references)):
        return pairs, METRICS[name].units, scored.scores[name].rows
    return pairs, MixedErrorRate.units, MixedErrorRate(ScoreConfig()).measure(pairs).rows


def _text_examples(scored: ScoredSet, embed: _Embedder) -> Examples:
    decoded = scored.decoded
    pairs, units, rows = _errors(scored)
    errors, lengths = rows.T
    # Most errors first; among equals the shorter utterance, whose error rate is higher.
    wrong = np.lexsort((lengths, -errors))[: np.count_nonzero(errors)].tolist()

    audio = decoded.audio("input")
    inputs = decoded.reference_table(decoded.input_text_file)
    worst = []
    for index in wrong[:WORST_UTTERANCES]:
        utt_id = pairs.ids[index]
        texts = _present({"Input": inputs.get(utt_id)})
        clips = {"Input": embed.clip(audio, utt_id)} if audio.sources else {}
        worst.append(Example(utt_id, texts, clips, pairs.alignment(index, units).pairs()))

    counts = Counter(pair for index in wrong for pair in pairs.alignment(index, units).errors())
    ranked = counts.most_common()
    confusions = {
        kind: [(pair, count) for pair, count in ranked if pair.kind == kind][:CONFUSIONS]
        for kind in ("substitution", "deletion", "insertion")
    }
    return Examples(worst=worst, confusions=confusions)


def _spoken_examples(scored: ScoredSet, embed: _Embedder) -> list[Example]:
    """Utterances spread evenly over the set, so that they are neither its best nor its worst."""
    decoded = scored.decoded
    ids = list(scored.heard) or decoded.ids
    positions = np.unique(np.linspace(0, len(ids) - 1, SPOKEN_UTTERANCES).round().astype(int))
    tables = {label: decoded.audio(kind) for label, kind in _PLAYED.items()}
    texts = decoded.reference_table(decoded.input_text_file or "text")
    return [
        Example(
            utt_id,
            _present({"Text": texts.get(utt_id), "Judge heard": scored.heard.get(utt_id)}),
            {label: embed.clip(one, utt_id) for label, one in tables.items() if one.sources},
        )
        for utt_id in (ids[position] for position in positions)
    ]
