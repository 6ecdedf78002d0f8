"""What the report shows of single utterances: the worst ones, answers, and speech to hear."""

import base64
import heapq
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import soundfile

from speechlm.formats.audio import AudioSource
from speechlm.registry import METRICS
from speechlm.scoring.alignment import Pair
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.groups import groups
from speechlm.scoring.metrics.answers import AnswerMetric
from speechlm.scoring.metrics.error_rates import ErrorRate
from speechlm.scoring.scripts import lacks_spaces

WORST_UTTERANCES = 10
SPOKEN_UTTERANCES = 6
ANSWERS = 16
CONFUSIONS = 10
MAX_CLIP_SECONDS = 20
_RATE = 16_000
_PLAYED = {
    "input": "Input",
    "generated": "Generated",
    "resynthesized": "Resynthesised",
    "real": "Reference",
}


class Example(NamedTuple):
    id: str
    texts: Sequence[tuple[str, str | None]]
    """Each with its label."""
    clips: dict[str, tuple[str, str]]
    """By label, a data URL (empty if there is nothing to play) and a remark."""
    alignment: Sequence[Pair] = ()
    remark: str = ""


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
        self.answers: list[Example] = []
        is_asked = any(issubclass(METRICS[name], AnswerMetric) for name in scored.pairs)
        if is_asked or (scored.pairs and scored.decoded.turns):
            self._pick_answers(scored)
        elif scored.pairs:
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
            Example(key, [("Input", inputs.get(key))], self._clips(key, ["input"]), one.pairs())
            for *_, key, one in heapq.nsmallest(WORST_UTTERANCES, ranks)
            if one.edits
        ]
        columns = (pair for one in pairs.alignments(units) if one.edits for pair in one.pairs())
        counts = Counter(columns).most_common()
        for kind in "substitution", "deletion", "insertion":
            self.confusions[kind] = [item for item in counts if item[0].kind == kind][:CONFUSIONS]

    def _pick_answers(self, scored: ScoredSet) -> None:
        """Of each kind, the worst by the set's first text metric, and the best."""
        name, decoded, pairs = next(iter(scored.pairs)), scored.decoded, scored.pairs_for("none")
        metric, sign = METRICS[name], 1 if METRICS[name].higher_is_better else -1
        values = [metric.value(row[None]) for row in scored.scores[name].rows]
        kinds = groups(pairs.ids, decoded.kinds) or {"": list(range(len(values)))}
        inputs, each = decoded.reference_table(decoded.input_text_file), ANSWERS // len(kinds)
        for kind, rows in list(kinds.items())[:ANSWERS]:
            rows.sort(key=lambda row: sign * (values[row] or 0))
            for row in dict.fromkeys(rows[: max(each - 1, 1)] + rows[-1:] * (each > 1)):
                key = pairs.ids[row]
                texts, clips = self._asked(key, inputs.get(key))
                texts += [("Answer", pairs.hypotheses[row]), ("Reference", pairs.references[row])]
                remark = f"{kind}{', ' * bool(kind)}{metric.title()} {metric.show(values[row])}"
                self.answers.append(Example(key, texts, clips, remark=remark))

    def _asked(
        self, utt_id: str, question: str | None
    ) -> tuple[list[tuple[str, str | None]], dict[str, tuple[str, str]]]:
        """The texts and clips before an answer. A conversation's texts name its clips."""
        from speechlm.formats.audio.loading import load_validated

        if not (turns := self._scored.decoded.turns.get(utt_id)):
            return [("Question", question)], self._clips(utt_id, ["input"])
        texts: list[tuple[str, str | None]] = []
        clips: dict[str, tuple[str, str]] = {}
        for role, parts in groupby(turns, attrgetter("role")):
            words = []
            for _, content in parts:
                if isinstance(content, str):
                    words.append(content)
                    continue
                words.append(f"[{(label := f'Clip {len(clips) + 1}')}]")
                clips[label] = "", "unreadable"
                if isinstance(content, AudioSource):
                    [(_, samples)] = load_validated([(utt_id, content)], _RATE)
                    clips[label] = self._budget.embed(samples, _RATE)
            texts.append(("Question" if role == "user" else role.capitalize(), " ".join(words)))
        return texts, clips

    def _pick_speech(self, scored: ScoredSet) -> None:
        """Spread evenly over the set, so that they are neither its best nor its worst."""
        ids = list(scored.heard) or scored.decoded.ids
        positions = np.unique(np.linspace(0, len(ids) - 1, SPOKEN_UTTERANCES).round().astype(int))
        inputs = scored.decoded.reference_table(scored.decoded.input_text_file or "text")
        for key in (ids[position] for position in positions):
            texts = [("Text", inputs.get(key)), ("Judge heard", scored.heard.get(key))]
            self.spoken.append(Example(key, texts, self._clips(key, _PLAYED)))

    def _clips(self, utt_id: str, kinds: Iterable[str]) -> dict[str, tuple[str, str]]:
        present = (kind for kind in kinds if self._scored.decoded.audio[kind])
        return {_PLAYED[kind]: self._embed(utt_id, kind) for kind in present}

    def _embed(self, utt_id: str, kind: str) -> tuple[str, str]:
        rate = self._scored.decoded.sample_rate or _RATE
        [samples] = self._scored.load(kind, [utt_id], rate)
        if len(samples) == 0:
            return "", "unreadable" if utt_id in self._scored.decoded.audio[kind] else "none"
        return self._budget.embed(samples, rate)
