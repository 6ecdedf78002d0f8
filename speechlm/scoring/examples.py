"""What the report shows of single utterances: the worst ones, confusions, and speech to hear."""

import base64
import io
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import soundfile

from speechlm.formats.audio import AudioError, AudioSource, load_audio, load_validated
from speechlm.scoring.alignment import SPLITTERS, Pair
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.scripts import lacks_spaces
from speechlm.scoring.text_metrics import score_text

WORST_UTTERANCES = 10
SPOKEN_UTTERANCES = 6
CONFUSIONS = 10
MAX_CLIP_SECONDS = 20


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

    def reference(self, table: Mapping[str, AudioSource], utt_id: str) -> Clip:
        if utt_id not in table:
            return Clip(remark="none")
        [(_, samples)] = load_validated([(utt_id, table[utt_id])], self._rate)
        return self._embed(samples)

    def output(self, table: Mapping[str, AudioSource], utt_id: str) -> Clip:
        if utt_id not in table:
            return Clip(remark="none")
        try:
            return self._embed(load_audio(table[utt_id], self._rate))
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


def _text_examples(scored: ScoredSet, embed: _Embedder) -> Examples:
    decoded = scored.decoded
    metric = next((name for name in scored.scores if name in SPLITTERS), "mer")
    pairs = scored.pairs.get(metric) or next(iter(scored.pairs.values()))
    if metric == "wer" and lacks_spaces(pairs.references):
        metric = "mer"
    errors, lengths = (scored.scores.get(metric) or score_text(pairs, metric)).rows.T
    # Most errors first; among equals the shorter utterance, whose error rate is higher.
    wrong = np.lexsort((lengths, -errors))[: np.count_nonzero(errors)].tolist()

    audio = decoded.reference_audio(decoded.input_audio_file)
    inputs = decoded.reference_table(decoded.input_text_file)
    worst = []
    for index in wrong[:WORST_UTTERANCES]:
        utt_id = pairs.ids[index]
        texts = _present({"Input": inputs.get(utt_id)})
        clips = {"Input": embed.reference(audio, utt_id)} if audio else {}
        worst.append(Example(utt_id, texts, clips, pairs.alignment(index, metric).pairs()))

    counts = Counter(pair for index in wrong for pair in pairs.alignment(index, metric).errors())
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
    sources = {
        "Input": (embed.reference, decoded.reference_audio(decoded.input_audio_file) or None),
        "Generated": (embed.output, decoded.decoded_audio("wav.scp")),
        "Resynthesised": (embed.output, decoded.decoded_audio("resynthesized.scp")),
        "Reference": (embed.reference, decoded.reference_audio(decoded.target_file)),
    }
    texts = decoded.reference_table(decoded.input_text_file or "text")
    return [
        Example(
            utt_id,
            _present({"Text": texts.get(utt_id), "Judge heard": scored.heard.get(utt_id)}),
            {name: clip(one, utt_id) for name, (clip, one) in sources.items() if one is not None},
        )
        for utt_id in (ids[position] for position in positions)
    ]
