"""Scores of generated speech, each beside the same score of real and resynthesised audio."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from speechlm.config import ScoreConfig
from speechlm.formats.audio import AudioError, AudioSource, load_many, load_validated
from speechlm.formats.datadir.tables import Rejection
from speechlm.languages import known_code, whisper_code
from speechlm.progress import Progress
from speechlm.scoring.acoustics import STOI_SAMPLE_RATE, MelCepstralDistortion, stoi_by_stretch
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics import METRICS, Score, basis_digest
from speechlm.scoring.normalizers import load_normalizer
from speechlm.scoring.own_judge import OWN, OwnJudge, can_listen
from speechlm.scoring.privacy import Redactor
from speechlm.scoring.text_metrics import TextPairs, score_text
from speechlm.sequence.task import LANGUAGE_TABLE

if TYPE_CHECKING:
    from speechlm.scoring.judge import Judge


class AudioTable(NamedTuple):
    sources: Mapping[str, AudioSource]
    is_validated: bool
    """Stage 2 could read it, so a failure now is a fault of the run and not of the utterance."""


def _load(
    scored: ScoredSet, table: AudioTable, ids: Sequence[str], rate: int
) -> Iterator[np.ndarray]:
    """Each utterance's samples; none at all for a clip that is absent or unreadable."""
    load, sources = load_validated if table.is_validated else load_many, table.sources
    loaded = load(((utt_id, sources[utt_id]) for utt_id in ids if utt_id in sources), rate)
    for utt_id in ids:
        clip = next(loaded)[1] if utt_id in sources else None
        if isinstance(clip, AudioError):
            scored.listed.setdefault(utt_id, Rejection(utt_id, "audio", str(clip)))
        yield clip if isinstance(clip, np.ndarray) else np.zeros(0, np.float32)


def _clips(
    scored: ScoredSet, metric: str, ids: Sequence[str], tables: Sequence[AudioTable], rate: int
) -> Iterator[tuple[str, list[np.ndarray]]]:
    label = f"{scored.decoded.name}, {METRICS[metric].label}"
    streams = [_load(scored, table, ids, rate) for table in tables]
    with Progress(label, len(ids), "utterances") as progress:
        for position, clips in enumerate(zip(*streams, strict=True)):
            yield ids[position], list(clips)
            progress.advance()


def _clips_with_reference(
    scored: ScoredSet, metric: str, systems: Mapping[str, AudioTable], rate: int
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each utterance's reference clip, then every system's."""
    decoded = scored.decoded
    tables = [AudioTable(decoded.reference_audio(decoded.target_file), True), *systems.values()]
    for utt_id, clips in _clips(scored, metric, decoded.ids, tables, rate):
        if clips[0].any():
            yield utt_id, clips
        else:
            reason = "it has no reference audio to compare with, or only silence"
            scored.listed.setdefault(utt_id, Rejection(utt_id, decoded.target_file, reason))


def _systems(scored: ScoredSet, key: str, *baselines: str) -> dict[str, AudioTable]:
    """The generated audio and those baselines that exist, under their keys in results.json."""
    decoded = scored.decoded
    systems = {key: AudioTable(decoded.decoded_audio("wav.scp") or {}, False)}
    references = {"real": decoded.target_file, "input": decoded.input_audio_file}
    outputs = {
        "resynthesized": "resynthesized.scp",
        "input_resynthesized": "resynthesized_input.scp",
    }
    for name in baselines:
        if name in references:
            table = AudioTable(decoded.reference_audio(references[name]), True)
        else:
            table = AudioTable(decoded.decoded_audio(outputs[name]) or {}, False)
        if table.sources:
            systems[f"{key}_{name}"] = table
    return systems


def _score_mcd(scored: ScoredSet) -> Score | None:
    rate = scored.decoded.sample_rate or 16_000
    distortion = MelCepstralDistortion(rate)
    systems = _systems(scored, "mcd", "resynthesized")
    measured, lengths = {}, []
    for utt_id, (reference, *clips) in _clips_with_reference(scored, "mcd", systems, rate):
        measured[utt_id] = [distortion(reference, clip) for clip in clips]
        lengths.append(str(len(reference)))
    if not measured:
        return None
    values = np.array(list(measured.values()))
    return Score(
        METRICS["mcd"],
        np.column_stack([values[:, 0], np.ones(len(values))]),
        list(measured),
        extras=dict(list(zip(systems, values.mean(axis=0).tolist(), strict=True))[1:]),
        basis={
            "utterances": basis_digest(measured),
            "sample rate": str(rate),
            "references": basis_digest(lengths),
        },
    )


def _score_stoi(scored: ScoredSet) -> Score | None:
    systems = _systems(scored, "stoi", "input", "input_resynthesized", "resynthesized")
    utterances = _clips_with_reference(scored, "stoi", systems, STOI_SAMPLE_RATE)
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
    means = np.average(values, axis=0, weights=sizes).tolist()
    return Score(
        METRICS["stoi"],
        np.column_stack([values[:, 0] * sizes, sizes]),
        None,
        extras=dict(list(zip(systems, means, strict=True))[1:]),
        basis={"utterances": basis_digest([*scored.decoded.ids, *map(str, sizes)])},
    )


class _Hearing(NamedTuple):
    texts: list[Sequence[str]]
    """For each system, what was heard in each clip."""
    judge: str
    language: str | None
    normalizer: str


class SpeechScorer:
    """Scores the sets of one experiment, which share a judge that is loaded on first use."""

    def __init__(self, settings: ScoreConfig, redact: Redactor, model: Path) -> None:
        self._settings, self._redact, self._model = settings, redact, model

    def score(self, scored: ScoredSet, metric: str) -> Score | None:
        """None, with a note on `scored`, if the metric cannot be computed."""
        if metric == "intelligibility":
            return self._score_intelligibility(scored)
        return _score_mcd(scored) if metric == "mcd" else _score_stoi(scored)

    @cached_property
    def _judge(self) -> "Judge":
        from speechlm.scoring.judge import Judge

        settings = self._settings
        return Judge(str(settings.judge), settings.judge_language or "en", settings.judge_choices)

    def _sample(self, scored: ScoredSet, texts: Mapping[str, str]) -> list[str]:
        ids = [utt_id for utt_id in scored.decoded.ids if utt_id in texts]
        # A seed of its own: experiments that differ in theirs must be judged on the same clips.
        sample = random.Random(0).sample(ids, min(len(ids), self._settings.judge_utterances))
        return sorted(sample)

    @cached_property
    def _own_judge(self) -> OwnJudge:
        return OwnJudge(self._model)

    def _score_intelligibility(self, scored: ScoredSet) -> Score | None:
        if self._settings.judge is None and not can_listen(self._model):
            scored.notes.append(
                "Intelligibility was skipped, so the words may be wrong. To measure it, set "
                "score.judge to a Whisper model, such as openai/whisper-base, or also train asr."
            )
            return None
        texts = scored.decoded.reference_table("text")
        if not (ids := self._sample(scored, texts)):
            scored.notes.append("Intelligibility was skipped: the set has no transcripts.")
            return None
        systems = _systems(scored, "judge_wer", "real", "resynthesized")
        references = [texts[utt_id] for utt_id in ids]
        heard: _Hearing | None
        if self._settings.judge is None:
            clips = (_load(scored, table, ids, 16_000) for table in systems.values())
            heard = _Hearing(
                [self._own_judge.hear(one, 16_000) for one in clips], OWN, None, "basic"
            )
        elif not (heard := self._ask_whisper(scored, ids, references, systems)):
            return None
        scored.heard = dict(zip(ids, heard.texts[0], strict=True))
        # The mixed rate is WER, except that it also suits scripts without spaces.
        generated, *baselines = (
            score_text(TextPairs.normalized(ids, references, hypotheses, heard.normalizer), "mer")
            for hypotheses in heard.texts
        )
        values = [baseline.value for baseline in baselines]
        basis = {"judge": heard.judge, "judge's language": str(heard.language)}
        return replace(
            generated,
            metric=METRICS["intelligibility"],
            counts={},
            extras={
                **dict(zip(list(systems)[1:], values, strict=True)),
                "judge": heard.judge,
                "judge_language": heard.language,
                "judge_normalizer": heard.normalizer,
                "judge_utterances": len(ids),
            },
            basis={**generated.basis, **basis},
        )

    def _ask_whisper(
        self,
        scored: ScoredSet,
        ids: list[str],
        references: list[str],
        systems: Mapping[str, AudioTable],
    ) -> _Hearing | None:
        settings, choose = self._settings, self._are_choices(references)
        languages = self._languages(scored, ids, systems.get("judge_wer_real"), choose)
        if unknown := sorted(set(languages.values()) - self._judge.languages):
            scored.notes.append(f"Intelligibility was skipped: the judge knows no {unknown[0]!r}.")
            return None
        utterances = _clips(scored, "intelligibility", ids, list(systems.values()), 16_000)
        rows = (
            self._judge.hear(clips, languages[key], freely=not choose) for key, clips in utterances
        )
        language = ", ".join(sorted(set(languages.values())))
        how = f"choosing among {len(settings.judge_choices)} phrases"
        return _Hearing(
            list(zip(*rows, strict=True)),
            f"{self._redact.name(str(settings.judge))}, {how if choose else 'transcribing freely'}",
            language,
            "whisper_english" if language == "en" and not choose else "basic",
        )

    def _are_choices(self, references: Sequence[str]) -> bool:
        """Among phrases that lack the right one, the judge could not hear it."""
        normalize = load_normalizer("basic")
        choices = [normalize(choice).split() for choice in self._settings.judge_choices]
        return bool(choices) and all(normalize(text).split() in choices for text in references)

    def _languages(
        self, scored: ScoredSet, ids: Sequence[str], real: AudioTable | None, choose: bool
    ) -> dict[str, str]:
        if self._settings.judge_language:
            return dict.fromkeys(ids, known_code(self._settings.judge_language))
        given = scored.decoded.reference_table(LANGUAGE_TABLE)
        languages = {key: whisper_code(given[key]) or given[key] for key in ids if given.get(key)}
        rest = [key for key in ids if key not in languages]
        # Single phrases are too short to tell a language by, and are told apart in any.
        usual = "en"
        if rest and real and not choose:
            usual = self._judge.identify(_load(scored, real, rest, 16_000))
        return dict.fromkeys(rest, usual) | languages
