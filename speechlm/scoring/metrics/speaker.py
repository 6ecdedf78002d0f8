"""Whether generated speech has the wanted voice."""

import random
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from weakref import WeakValueDictionary

import numpy as np

from speechlm import config as sections
from speechlm.config.score import ScoreConfig, SpeakerJudgeConfig
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.commands import CommandsNotAllowed
from speechlm.registry import register
from speechlm.scoring.decoded_set import PROMPT_TABLE, ScoredSet
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.speech import SpeechMetric
from speechlm.scoring.score import Score, basis_digest
from speechlm.scoring.voice_judges import CepstralClassifier, VerificationModel, VoiceJudge, unit

_TRAINING_SPEAKERS = 100
_TRAINING_CLIPS = 2000
_ENROLLED_CLIPS = 20
_FEW_CLIPS = 5
_FEW_CANDIDATES = 10
_NAME_A_MODEL = "Set score.speaker_model to a speaker-verification model."

Clips = dict[str, list[AudioSource]]
"""By speaker."""
Voice = dict[AudioSource, np.ndarray]
"""The embeddings of a speaker's real clips."""

# Both metrics use one model, which lives as long as either does.
_models: WeakValueDictionary[str, VerificationModel] = WeakValueDictionary()


class _VoiceMetric(SpeechMetric):
    Config = SpeakerJudgeConfig
    higher_is_better = True
    beside = "real", "resynthesized", "input"

    def __init__(self, config: ScoreConfig) -> None:
        super().__init__(config)
        self._judges: dict[object, VoiceJudge] = {}

    @classmethod
    def is_implied(cls, scored: ScoredSet) -> bool:
        return scored.decoded.is_speech and scored.decoded.voice_file is not None

    def systems(self, scored: ScoredSet) -> list[str]:
        """A prompt has the wanted voice by definition."""
        is_prompted = scored.decoded.voice_file == PROMPT_TABLE
        return [kind for kind in super().systems(scored) if kind != "input" or not is_prompted]

    def _model(self) -> VoiceJudge:
        name = self.settings.speaker_model
        _models[name] = self._judges[name] = model = _models.get(name) or VerificationModel(name)
        return model

    def _skip(self, scored: ScoredSet, reason: str) -> None:
        scored.notes.append(f"There is no {self.label}: {reason}")

    def _heard(self, scored: ScoredSet, judge: VoiceJudge, ids: Sequence[str]) -> list[list]:
        """For each system, each utterance's embedding, or None for no sound."""
        heard = []
        for kind in self.systems(scored):
            sources = scored.decoded.audio[kind]
            vectors = judge.embed(sources[key] for key in ids if key in sources)
            heard.append([vectors.get(sources[key]) if key in sources else None for key in ids])
            if kind not in ("real", "input"):
                judge.forget(sources.values())
        return heard

    def _result(
        self, scored: ScoredSet, ids: list[str], values: list, judge: str, among: Collection = ()
    ) -> Score:
        if lacking := len(scored.decoded.ids) - len(ids):
            scored.notes.append(
                f"{lacking} utterance(s) have no {self.label}: "
                "there is no other real clip of the wanted voice."
            )
        generated, *others = (np.column_stack([one, np.ones(len(one))]) for one in values)
        extras = {**self.extras(scored, others), "speaker_judge": judge}
        basis = {"utterances": basis_digest(ids), "judge": judge, "speakers": basis_digest(among)}
        return Score(generated, ids, {"candidates": len(among)} if among else {}, extras, basis)


@register("speaker_accuracy")
class SpeakerAccuracy(_VoiceMetric):
    label = "voice match"
    unit = "%"

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"{result['speaker_judge']}; among {result[prefix + 'candidates']} speakers"

    def score(self, scored: ScoredSet) -> Score | None:
        decoded, speakers, trained = (
            scored.decoded,
            scored.decoded.speakers,
            _training_clips(scored),
        )
        candidates = dict.fromkeys(sorted(set(speakers.values())))
        others = (name for name in trained if name not in candidates)
        candidates |= dict.fromkeys(islice(others, max(0, _FEW_CANDIDATES - len(candidates))))
        if not speakers or len(candidates) < 2:
            cause = "there is only one speaker" if speakers else "the set names no speakers"
            self._skip(scored, f"{cause}.")
            return None
        if name := self.settings.speaker_model:
            judge, name, most = self._model(), scored.redact.name(name), _ENROLLED_CLIPS
        elif (judge := self._classifier(scored, trained)).speakers > 1:
            name = f"a classifier of {judge.clips} real training clips"
            most = max(_ENROLLED_CLIPS, _TRAINING_CLIPS // len(trained))
        else:
            self._skip(scored, f"no training clips of two speakers can be read. {_NAME_A_MODEL}")
            return None
        voices = _enrol(scored, judge, list(candidates), trained, most)
        ids = [
            key for key in decoded.ids if _others(scored, key, voices.get(speakers.get(key, "")))
        ]
        if not ids or len(voices) < 2:
            self._skip(scored, "its speakers have too few real clips to know their voices by.")
            return None
        matches = self._matches(scored, ids, voices, self._heard(scored, judge, ids))
        return self._result(scored, ids, matches, name, voices)

    def _classifier(self, scored: ScoredSet, trained: Clips) -> CepstralClassifier:
        rate, chosen = _shared_rate(scored), dict(islice(trained.items(), _TRAINING_SPEAKERS))
        sample = {name: clips[: _TRAINING_CLIPS // len(chosen)] for name, clips in chosen.items()}
        key = rate, *chain(*sample.values())
        if not isinstance(judge := self._judges.get(key), CepstralClassifier):
            self._judges[key] = judge = CepstralClassifier(sample, rate)
        return judge

    @staticmethod
    def _matches(
        scored: ScoredSet, ids: Sequence[str], voices: Mapping[str, Voice], heard: list[list]
    ) -> list[list[float]]:
        """For each system and utterance, whether the nearest voice is the wanted one."""
        speakers, row_of = scored.decoded.speakers, {name: row for row, name in enumerate(voices)}
        owners = {source: name for name, voice in voices.items() for source in voice}
        sums = np.array([np.sum(list(voice.values()), axis=0) for voice in voices.values()])
        matches = []
        for key, *vectors in zip(ids, *heard, strict=True):
            means = sums.copy()
            for name in {owners[one] for one in _own_clips(scored, key) if one in owners}:
                means[row_of[name]] = np.sum(_others(scored, key, voices[name]), axis=0)
            means, wanted = unit(means), row_of[speakers[key]]
            matches.append(
                [one is not None and (means @ one).argmax() == wanted for one in vectors]
            )
        return np.array(matches, float).T.tolist()


@register("speaker_similarity")
class SpeakerSimilarity(_VoiceMetric):
    label = "speaker similarity"
    decimals = 3

    @classmethod
    def why_unavailable(cls, config: sections.Config) -> str | None:
        return None if config.score.speaker_model else f"needs a judge. {_NAME_A_MODEL}"

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"cosine, by {result['speaker_judge']}"

    def score(self, scored: ScoredSet) -> Score | None:
        decoded = scored.decoded
        if not self.settings.speaker_model:
            if self.name in decoded.metrics:
                self._skip(scored, f"it needs a judge. {_NAME_A_MODEL}")
            return None
        wanted = self._wanted(scored, judge := self._model())
        if not (ids := list(wanted)):
            self._skip(scored, "there is no prompt, and no other real clip of the same speaker.")
            return None
        values = [
            [0 if one is None else one @ wanted[key] for key, one in zip(ids, own, strict=True)]
            for own in self._heard(scored, judge, ids)
        ]
        return self._result(scored, ids, values, scored.redact.name(self.settings.speaker_model))

    @staticmethod
    def _wanted(scored: ScoredSet, judge: VoiceJudge) -> dict[str, np.ndarray]:
        """By utterance: the embedding of its prompt, or else the mean of its speaker's."""
        decoded = scored.decoded
        if decoded.voice_file == PROMPT_TABLE:
            inputs = decoded.audio["input"]
            prompts = {key: inputs[key] for key in decoded.ids if key in inputs}
            vectors = judge.embed(prompts.values())
            return {key: vectors[source] for key, source in prompts.items() if source in vectors}
        speakers, trained = scored.decoded.speakers, _training_clips(scored)
        voices = _enrol(scored, judge, sorted(set(speakers.values())), trained, _ENROLLED_CLIPS)
        others = {
            key: _others(scored, key, voices.get(speakers.get(key, ""))) for key in decoded.ids
        }
        return {key: unit(np.sum(vectors, axis=0)) for key, vectors in others.items() if vectors}


def _training_clips(scored: ScoredSet) -> Clips:
    try:
        return _by_speaker(scored.decoded.training_clips())
    except CommandsNotAllowed:
        note = "The training audio needs --allow_commands, so no voice was learnt from it."
        scored.notes += [] if note in scored.notes else [note]
        return {}


def _by_speaker(clips: Sequence[tuple[str, AudioSource]]) -> Clips:
    """In a seeded order, so that the first few are a sample."""
    found = defaultdict(list)
    for name, source in random.Random(0).sample(clips, len(clips)):
        found[name].append(source)
    return dict(found)


def _enrol(
    scored: ScoredSet, judge: VoiceJudge, names: Sequence[str], trained: Clips, most: int
) -> dict[str, Voice]:
    """From training clips, and from the set's real clips for a speaker who has few of those."""
    real = scored.decoded.audio["real"]
    own = _by_speaker(
        [(name, real[key]) for key, name in scored.decoded.speakers.items() if key in real]
    )
    chosen = {name: trained.get(name, [])[:most] for name in names}
    known = judge.embed(chain(*chosen.values()))
    for name, clips in chosen.items():
        if sum(source in known for source in clips) < _FEW_CLIPS:
            clips += own.get(name, [])[:_ENROLLED_CLIPS]
    known = judge.embed(chain(*chosen.values()))
    voices = {name: {one: known[one] for one in chosen[name] if one in known} for name in names}
    return {name: voice for name, voice in voices.items() if voice}


def _own_clips(scored: ScoredSet, key: str) -> set[AudioSource]:
    """Its reference and, unless that is a prompt, its input. No clip may vouch for itself."""
    kinds = ("real",) if scored.decoded.voice_file == PROMPT_TABLE else ("real", "input")
    return {sources[key] for kind in kinds if key in (sources := scored.decoded.audio[kind])}


def _others(scored: ScoredSet, key: str, voice: Voice | None) -> list[np.ndarray]:
    own = _own_clips(scored, key)
    return [vector for source, vector in (voice or {}).items() if source not in own]


def _shared_rate(scored: ScoredSet) -> int:
    """A band that only the real or only the generated audio has would mislead the classifier."""
    from speechlm.formats.audio.loading import inspect_audio

    rates = [16_000, scored.decoded.sample_rate or 16_000]
    for source in islice(scored.decoded.audio["real"].values(), 1):
        with suppress(AudioError):
            rates.append(inspect_audio(source.location).rate)
    return min(rates)
