"""Whether generated speech says the right words, by the ear of a recogniser."""

import random
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from speechlm.config.score import JudgeConfig, ScoreConfig
from speechlm.languages import known_code, whisper_code
from speechlm.registry import register
from speechlm.scoring.decoded_set import AudioTable, ScoredSet
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.error_rates import MixedErrorRate
from speechlm.scoring.metrics.speech import SpeechMetric
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import TextPairs
from speechlm.sequence.task import LANGUAGE_TABLE

if TYPE_CHECKING:
    from speechlm.scoring.judge import Judge

_OWN = "the model's own recognition"
_SKIPPED = "Intelligibility was skipped"
_SAMPLE_RATE = 16_000


def _can_listen(model: Path) -> bool:
    from speechlm.models.folder import HEADER, ModelFolder

    if not (model / HEADER).is_file():
        return False
    folder = ModelFolder.open(model)
    asr = folder.config.tasks.get("asr")
    return asr is not None and "asr" in folder.vocabulary.tasks and len(asr.conditions) == 1


@register("intelligibility")
class Intelligibility(SpeechMetric):
    Config = JudgeConfig
    label = "judge WER"
    unit = "%"
    beside = "real", "resynthesized"
    is_shown_first = True
    why_undefined = MixedErrorRate.why_undefined
    _judge: "Judge | None" = None

    @classmethod
    def key(cls) -> str:
        return "judge_wer"

    @classmethod
    def is_implied(cls, scored: ScoredSet) -> bool:
        """No other score of spoken text tells if the words are right."""
        return scored.decoded.is_speech and scored.decoded.input_text_file == "text"

    @classmethod
    def title(cls, result: Result | None = None) -> str:
        if result is None or result["judge"] != _OWN:
            return cls.label
        if any(name.endswith(".tries") for name in result.get("settings", ())):
            return "WER by its own recognition (which also chose the samples)"
        return "WER by its own recognition"

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        language = f"; language: {result['judge_language']}" if result["judge_language"] else ""
        return f"{result['judge']}{language}; normalizer: {result['judge_normalizer']}"

    @classmethod
    def warning(cls, result: Result) -> str | None:
        is_skipped = any(note.startswith(_SKIPPED) for note in result.get("notes", ()))
        return "words not checked" if is_skipped else None

    def score(self, scored: ScoredSet) -> Score | None:
        if self.settings.judge is None and not _can_listen(scored.model):
            scored.notes.append(
                f"{_SKIPPED}, so the words may be wrong. To measure it, set "
                "score.judge to a Whisper model, such as openai/whisper-base, or also train asr."
            )
            return None
        texts = scored.decoded.reference_table("text")
        if not (ids := self._sample(scored, texts)):
            scored.notes.append(f"{_SKIPPED}: the set has no transcripts.")
            return None
        systems, references = self.systems(scored), [texts[utt_id] for utt_id in ids]
        judge, language, choose, languages = _OWN, None, False, {}
        if self.settings.judge is not None:
            choose = self._are_choices(references)
            languages = self._languages(scored, ids, systems.get("real"), choose)
            if unknown := sorted(set(languages.values()) - self._load(scored).languages):
                scored.notes.append(f"{_SKIPPED}: the judge knows no {unknown[0]!r}.")
                return None
            judge = self._describe(scored, choose)
            language = ", ".join(sorted(set(languages.values())))

        heard = self._hear(scored, ids, systems, languages, choose)
        scored.heard = dict(zip(ids, heard[0], strict=True))
        normalizer = "whisper_english" if language == "en" and not choose else "basic"
        pairs = [TextPairs.normalized(ids, references, one, normalizer) for one in heard]
        generated, *others = (MixedErrorRate(ScoreConfig()).measure(one).rows for one in pairs)
        extras = {
            **self.extras(systems, others),
            "judge": judge,
            "judge_language": language,
            "judge_normalizer": normalizer,
            "judge_utterances": len(ids),
        }
        basis = pairs[0].basis() | {"judge": judge, "judge's language": str(language)}
        return Score(generated, ids, extras=extras, basis=basis)

    def _load(self, scored: ScoredSet) -> "Judge":
        from speechlm.scoring.judge import Judge

        settings = self.settings
        if self._judge is None and settings.judge is None:
            self._judge = Judge(str(scored.model), language=None)
        elif self._judge is None:
            language = settings.judge_language or "en"
            self._judge = Judge(settings.judge, language, settings.judge_choices)
        return self._judge

    def _describe(self, scored: ScoredSet, choose: bool) -> str:
        name = scored.redact.name(self.settings.judge)
        if choose:
            return f"{name}, choosing among {len(self.settings.judge_choices)} phrases"
        return f"{name}, transcribing freely"

    def _sample(self, scored: ScoredSet, texts: Mapping[str, str]) -> list[str]:
        ids = [utt_id for utt_id in scored.decoded.ids if utt_id in texts]
        # A seed of its own: experiments that differ in theirs must be judged on the same clips.
        return sorted(random.Random(0).sample(ids, min(len(ids), self.settings.judge_utterances)))

    def _hear(
        self,
        scored: ScoredSet,
        ids: Sequence[str],
        systems: Mapping[str, AudioTable],
        languages: Mapping[str, str],
        choose: bool,
    ) -> list[list[str]]:
        """For each system, what was heard in each utterance."""
        heard: dict[tuple[str, str], str] = {}
        for language in dict.fromkeys(map(languages.get, ids)):
            group = [utt_id for utt_id in ids if languages.get(utt_id) == language]
            utterances = self.clips(scored, group, list(systems.values()), _SAMPLE_RATE)
            clips = (clip for _, versions in utterances for clip in versions)
            texts = self._load(scored).hear(clips, language, freely=not choose)
            heard.update(zip(product(group, systems), texts, strict=True))
        return [[heard[utt_id, system] for utt_id in ids] for system in systems]

    def _are_choices(self, references: Sequence[str]) -> bool:
        """Among phrases that lack the right one, the judge could not hear it."""
        from speechlm.scoring.normalizers import load_normalizer

        normalize = load_normalizer("basic")
        choices = [normalize(choice).split() for choice in self.settings.judge_choices]
        return bool(choices) and all(normalize(text).split() in choices for text in references)

    def _languages(
        self, scored: ScoredSet, ids: Sequence[str], real: AudioTable | None, choose: bool
    ) -> dict[str, str]:
        if self.settings.judge_language:
            return dict.fromkeys(ids, known_code(self.settings.judge_language))
        given = scored.decoded.reference_table(LANGUAGE_TABLE)
        languages = {key: whisper_code(given[key]) or given[key] for key in ids if given.get(key)}
        rest = [key for key in ids if key not in languages]
        # Single phrases are too short to tell a language by, and are told apart in any.
        usual = "en"
        if rest and real and not choose:
            usual = self._load(scored).identify(scored.load(real, rest, _SAMPLE_RATE))
        return dict.fromkeys(rest, usual) | languages
