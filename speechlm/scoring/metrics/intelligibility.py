"""Whether generated speech says the right words, by the ear of a recogniser."""

import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm import config as sections
from speechlm.config.score import JudgeConfig, ScoreConfig
from speechlm.errors import UserError
from speechlm.languages import known_code, whisper_code
from speechlm.registry import register
from speechlm.scoring.decoded_set import ScoredSet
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
    return _has_recognition(folder.config) and "asr" in folder.vocabulary.tasks


def _has_recognition(config: sections.Config) -> bool:
    return "asr" in config.tasks and len(config.tasks["asr"].conditions) == 1


def _load_judge(whisper: str | None, own_model: Path) -> "Judge":
    from speechlm.scoring.judge import Judge

    try:
        judge = Judge(whisper or str(own_model))
        if whisper and not judge.languages:
            raise UserError("it is no Whisper.")
    except UserError as error:
        raise UserError(
            f"cannot load the judge {whisper or own_model}: {error} Set score.judge to the hub "
            "name or folder of a Whisper model, or unset it."
        ) from error
    return judge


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
    def why_unavailable(cls, config: sections.Config) -> str | None:
        if config.score.judge is None and not _has_recognition(config):
            return "needs a listener. Set score.judge to a Whisper model, or also train asr."
        return None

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
        settings = self.settings
        if settings.judge is None and not _can_listen(scored.model):
            scored.notes.append(
                f"{_SKIPPED}, so the words may be wrong. To measure it, set "
                "score.judge to a Whisper model, such as openai/whisper-base, or also train asr."
            )
            return None
        texts = scored.decoded.reference_table("text")
        if not (ids := [utt_id for utt_id in scored.decoded.ids if utt_id in texts]):
            scored.notes.append(f"{_SKIPPED}: the set has no transcripts.")
            return None
        # A seed of its own: experiments that differ in theirs must be judged on the same clips.
        ids = sorted(random.Random(0).sample(ids, min(len(ids), settings.judge_utterances)))
        references = [texts[utt_id] for utt_id in ids]
        judge = self._judge = self._judge or _load_judge(settings.judge, scored.model)
        choices = self._choices(references) if settings.judge else ()
        name, language, languages = _OWN, None, {}
        if settings.judge is not None:
            languages = self._languages(judge, scored, ids, identifies=not choices)
            if unknown := sorted(set(languages.values()) - judge.languages):
                scored.notes.append(f"{_SKIPPED}: the judge knows no {unknown[0]!r}.")
                return None
            how = f"choosing among {len(choices)} phrases" if choices else "transcribing freely"
            name = f"{scored.redact.name(settings.judge)}, {how}"
            language = ", ".join(sorted(set(languages.values())))

        heard = self._hear(judge, scored, {key: languages.get(key) for key in ids}, choices)
        scored.heard = dict(zip(ids, heard[0], strict=True))
        normalizer = "whisper_english" if language == "en" and not choices else "basic"
        if settings.judge_spelling:
            from speechlm.normalizers.spelling import spelt_out

            normalizer = "whisper_english, spelt out"
            spelt = (zip(*map(spelt_out, references, one), strict=True) for one in heard)
            pairs = [TextPairs(ids, said, written, "basic") for said, written in spelt]
        else:
            pairs = [TextPairs.normalized(ids, references, one, normalizer) for one in heard]
        generated, *others = (MixedErrorRate(ScoreConfig()).measure(one).rows for one in pairs)
        extras = {
            **self.extras(scored, others),
            "judge": name,
            "judge_language": language,
            "judge_normalizer": normalizer,
            "judge_utterances": len(ids),
        }
        basis = pairs[0].basis() | {"judge": name, "judge's language": str(language)}
        return Score(generated, ids, extras=extras, basis=basis)

    def _hear(
        self, judge: "Judge", scored: ScoredSet, languages: dict[str, Any], choices: tuple[str, ...]
    ) -> list[list[str]]:
        """For each system, what was heard in each utterance."""
        heard: dict[tuple[str, str], str] = {}
        systems = self.systems(scored)
        for language in dict.fromkeys(languages.values()):
            group = [utt_id for utt_id, own in languages.items() if own == language]
            utterances = self.clips(scored, group, systems, _SAMPLE_RATE)
            clips = (clip for _, versions in utterances for clip in versions)
            texts = judge.hear(clips, language, choices)
            heard.update(zip(product(group, systems), texts, strict=True))
        return [[heard[utt_id, system] for utt_id in languages] for system in systems]

    def _choices(self, references: Sequence[str]) -> tuple[str, ...]:
        """Empty if they lack a reference, since the judge could not hear that one."""
        from speechlm.normalizers import load_normalizer

        normalize, choices = load_normalizer("basic"), tuple(self.settings.judge_choices)
        known = [normalize(choice).split() for choice in choices]
        return choices if all(normalize(text).split() in known for text in references) else ()

    def _languages(
        self, judge: "Judge", scored: ScoredSet, ids: Sequence[str], *, identifies: bool
    ) -> dict[str, str]:
        if self.settings.judge_language:
            try:
                return dict.fromkeys(ids, known_code(self.settings.judge_language, judge.languages))
            except UserError as error:
                raise UserError(f"the judge cannot use score.judge_language: {error}") from None
        given = scored.decoded.reference_table(LANGUAGE_TABLE)
        languages = {key: whisper_code(given[key]) or given[key] for key in ids if given.get(key)}
        rest = [key for key in ids if key not in languages]
        # Single phrases are too short to tell a language by, and are told apart in any.
        usual = "en"
        if rest and identifies and scored.decoded.audio["real"]:
            usual = judge.identify(scored.load("real", rest, _SAMPLE_RATE))
        return dict.fromkeys(rest, usual) | languages
