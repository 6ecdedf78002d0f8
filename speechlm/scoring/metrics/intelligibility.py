"""Whether generated speech says the right words, by the ear of a recogniser."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from speechlm.config.score import JudgeConfig, ScoreConfig
from speechlm.languages import known_code, whisper_code
from speechlm.registry import register
from speechlm.scoring.decoded_set import AudioTable, ScoredSet
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.error_rates import MixedErrorRate
from speechlm.scoring.metrics.speech import SpeechMetric
from speechlm.scoring.normalizers import load_normalizer
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import TextPairs
from speechlm.sequence.task import LANGUAGE_TABLE

if TYPE_CHECKING:
    from speechlm.scoring.judge import Judge

_OWN = "the model's own recognition"
_SKIPPED = "Intelligibility was skipped"


class _Hearing(NamedTuple):
    texts: list[Sequence[str]]
    """For each system, what was heard in each clip."""
    judge: str
    language: str | None
    normalizer: str


@register("intelligibility")
class Intelligibility(SpeechMetric):
    Config = JudgeConfig
    label = "judge WER"
    unit = "%"
    beside = "real", "resynthesized"
    is_shown_first = True
    why_undefined = MixedErrorRate.why_undefined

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

    @cached_property
    def _judge(self) -> "Judge":
        from speechlm.scoring.judge import Judge

        settings = self.settings
        return Judge(str(settings.judge), settings.judge_language or "en", settings.judge_choices)

    def _sample(self, scored: ScoredSet, texts: Mapping[str, str]) -> list[str]:
        ids = [utt_id for utt_id in scored.decoded.ids if utt_id in texts]
        # A seed of its own: experiments that differ in theirs must be judged on the same clips.
        sample = random.Random(0).sample(ids, min(len(ids), self.settings.judge_utterances))
        return sorted(sample)

    def score(self, scored: ScoredSet) -> Score | None:
        from speechlm.scoring.own_judge import OwnJudge, can_listen

        if self.settings.judge is None and not can_listen(scored.model):
            scored.notes.append(
                f"{_SKIPPED}, so the words may be wrong. To measure it, set "
                "score.judge to a Whisper model, such as openai/whisper-base, or also train asr."
            )
            return None
        texts = scored.decoded.reference_table("text")
        if not (ids := self._sample(scored, texts)):
            scored.notes.append(f"{_SKIPPED}: the set has no transcripts.")
            return None
        systems = self.systems(scored)
        references = [texts[utt_id] for utt_id in ids]
        heard: _Hearing | None
        if self.settings.judge is None:
            own = OwnJudge(scored.model)
            clips = (scored.load(table, ids, 16_000) for table in systems.values())
            heard = _Hearing([own.hear(one, 16_000) for one in clips], _OWN, None, "basic")
        elif not (heard := self._ask_whisper(scored, ids, references, systems)):
            return None
        scored.heard = dict(zip(ids, heard.texts[0], strict=True))
        pairs = [
            TextPairs.normalized(ids, references, one, heard.normalizer) for one in heard.texts
        ]
        generated, *others = (MixedErrorRate(ScoreConfig()).measure(one).rows for one in pairs)
        extras = {
            **self.extras(systems, others),
            "judge": heard.judge,
            "judge_language": heard.language,
            "judge_normalizer": heard.normalizer,
            "judge_utterances": len(ids),
        }
        basis = pairs[0].basis() | {"judge": heard.judge, "judge's language": str(heard.language)}
        return Score(generated, ids, extras=extras, basis=basis)

    def _ask_whisper(
        self,
        scored: ScoredSet,
        ids: list[str],
        references: list[str],
        systems: Mapping[str, AudioTable],
    ) -> _Hearing | None:
        settings, choose = self.settings, self._are_choices(references)
        languages = self._languages(scored, ids, systems.get("real"), choose)
        if unknown := sorted(set(languages.values()) - self._judge.languages):
            scored.notes.append(f"{_SKIPPED}: the judge knows no {unknown[0]!r}.")
            return None
        utterances = self.clips(scored, ids, list(systems.values()), 16_000)
        rows = (
            self._judge.hear(clips, languages[key], freely=not choose) for key, clips in utterances
        )
        language = ", ".join(sorted(set(languages.values())))
        how = f"choosing among {len(settings.judge_choices)} phrases"
        how = how if choose else "transcribing freely"
        return _Hearing(
            list(zip(*rows, strict=True)),
            f"{scored.redact.name(str(settings.judge))}, {how}",
            language,
            "whisper_english" if language == "en" and not choose else "basic",
        )

    def _are_choices(self, references: Sequence[str]) -> bool:
        """Among phrases that lack the right one, the judge could not hear it."""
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
            usual = self._judge.identify(scored.load(real, rest, 16_000))
        return dict.fromkeys(rest, usual) | languages
