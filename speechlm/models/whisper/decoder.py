"""Decoding with Whisper: the language, then the text, window by window."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from speechlm.config import DecodeConfig, SearchConfig
from speechlm.data.packing import Packed
from speechlm.errors import UserError
from speechlm.formats.audio.activity import quiet_cuts
from speechlm.formats.datadir.tables import read_table
from speechlm.generate.hypothesis import Bounds, Hypothesis, is_loop, scored
from speechlm.generate.output import Head, Job, Output
from speechlm.generate.request import NO_WORDS, Request
from speechlm.languages import whisper_code
from speechlm.models.decoder import Decoder
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.models.whisper.network import WhisperNetwork
from speechlm.models.whisper.phrases import log_likelihoods
from speechlm.models.whisper.predictor import (
    WhisperPredictor,
    Window,
    identify_languages,
    languages_heard,
)
from speechlm.models.whisper.silence import without_silence
from speechlm.models.whisper.token_times import token_frames
from speechlm.nn.network import ByHead
from speechlm.sequence.builder import Segment, TokenSequence
from speechlm.sequence.task import ASSISTANT, LANGUAGE_TABLE, Task
from speechlm.threads import fit_threads

# A loop is cut off at 12 tokens a second, and a few more. Other text may go on: some scripts
# take three tokens a letter.
LOOP_TOKENS_PER_FRAME, SPARE_TOKENS = 12 / 50, 24
RETRY_BEAMS = 5
# What it writes for a chime or a slam. Its doubt alone would also take real words for no speech.
WORD_FOR_NOISE, LIKELY_NO_SPEECH = "you", 0.5


def split_at_pauses(mel: np.ndarray, window: int) -> list[np.ndarray]:
    return np.split(mel, quiet_cuts(mel.mean(axis=1), window))


class WhisperDecoder(Decoder):
    model: WhisperNetwork
    layout: WhisperLayout
    predictor_class = WhisperPredictor
    takes_context = True

    @property
    def languages(self) -> list[str]:
        return list(self.layout.languages or ["en"])

    def languages_in(self, directory: Path, task: Task) -> dict[str, str]:
        """From utt2lang, unless the task has its own table of them, or asks the model to tell."""
        targets = self.folder.config.tasks[task.name].targets
        is_asked = any(target.file == LANGUAGE_TABLE for target in targets)
        is_given = any(part.modality == "label" for part in task.conditions)
        if is_asked or is_given or not (directory / LANGUAGE_TABLE).is_file():
            return {}
        table, known = read_table(directory / LANGUAGE_TABLE), self.languages
        codes = {name: whisper_code(name, known) for name in set(table.values())}
        return {key: str(codes[name]) for key, name in table.items() if codes[name] in known}

    def identify(self, tokens: np.ndarray) -> str:
        if not self.layout.languages:
            return "en"
        return identify_languages(self.layout, self.model, [tokens])[0]

    @torch.inference_mode()
    def log_likelihoods(self, mel: np.ndarray, language: str, texts: Sequence[str]) -> np.ndarray:
        """That each text, spelt just so, is the whole transcript of the first window."""
        fit_threads()
        tokenizer: Any = self.tokenizer("text")
        end = tokenizer.space.specials["end"]
        tokens = [[*tokenizer.inner.encode(text, add_special_tokens=False), end] for text in texts]
        prompt = self.layout.prompt("asr", self.layout.languages.get(language))[:, 0].tolist()
        return log_likelihoods(self.model, mel[: self.layout.window], prompt, tokens)

    def answer(self, task: Task, request: Request, config: DecodeConfig) -> Job:
        search, language = config.search(task.name, "text", is_last=True), self._language(request)
        mel = without_silence(request.segments[0].tokens)
        whole = Window(mel, 0, task.name, language, self._context(request.context))
        if language is None and request.usual_language and self.layout.languages:
            whole.usual_language = self.layout.languages[request.usual_language()]
        whole.avoided = self._digits if request.spells_numbers else ()
        whole.keeps_encoding = request.keeps_encoding and len(mel) <= self.layout.window
        pending = [(one, search) for one in _split(whole, self.layout.window)] if len(mel) else []
        # Only a lone window's text is passed on as it comes.
        on_tokens, settled = request.on_tokens if len(pending) == 1 else None, {}
        while pending:
            found = yield [self._output(request, *pair, on_tokens) for pair in pending]
            tried, pending, on_tokens = zip(pending, found, strict=True), [], None
            for (window, used), hypotheses in tried:
                is_noise = self._is_noise(window, hypotheses[0].tokens)
                settled[window.place] = window, [NO_WORDS] if is_noise else hypotheses
                pending += self._second_try(request, window, used, hypotheses[0])

        windows = [settled[place][0] for place in sorted(settled)]
        language = windows[0].language if windows else language
        codes = {token: code for code, token in self.layout.languages.items()}
        request.heard_language = codes.get(language or 0) if codes else "en"
        request.encoding = windows[0].encoding if len(windows) == 1 else None
        request.no_speech = min((window.no_speech for window in windows), default=1)
        if "label" in request.targets:
            if not codes:  # English's token, which such a model never uses.
                language = self.vocabulary.spaces["text"].specials["start"] + 1
            tokens = NO_WORDS.tokens if language is None else np.array([[language]])
            request.outputs.append([NO_WORDS._replace(tokens=tokens)])
        request.outputs.append(_joined([settled[one.place][1] for one in windows], search))

    @property
    def times_tokens(self) -> bool:
        return True

    def clip_seconds(self, task: Task) -> Sequence[float] | None:
        return super().clip_seconds(task) if self.model.config.whisper.trim else None

    @torch.inference_mode()
    def token_frames(self, task: Task, request: Request, tokens: np.ndarray) -> np.ndarray | None:
        fit_threads()
        mel, model, audio = request.segments[0].tokens, self.model, request.encoding
        room = self.vocabulary.spaces["text"].max_frames or 0
        if len(mel) > self.layout.window:
            return None
        if audio is None or len(without_silence(mel)) < len(mel):
            audio, _ = model.encode([mel])
        tokens_of = self.layout.languages
        language = tokens_of.get(request.heard_language or "") or self._language(request)
        if tokens_of and not language:
            language = tokens_of[languages_heard(self.layout, model, audio, [audio.shape[1]])[0]]
        prompt = self.layout.prompt(task.name, language)[:, 0].tolist()
        return token_frames(model, audio, len(mel), prompt, tokens[:, 0].tolist(), room)

    def _example(self, task: Task, request: Request, text: Segment) -> TokenSequence | None:
        """Of one window: nothing tells which words of a longer recording belong to which."""
        audio = request.segments[0]._replace(tokens=without_silence(request.segments[0].tokens))
        room = self.vocabulary.spaces["text"].max_frames or 0
        if not 0 < len(audio.tokens) <= self.layout.window or len(text.tokens) >= room:
            return None
        token = self.layout.languages.get(request.heard_language or "", 0)
        language = Segment("label", ASSISTANT, np.array([[token]]))
        return self.layout.example(task.name, [audio, language, text], request.seed)

    def _logits(self, request: Request, packed: Packed) -> ByHead:
        if request.encoding is None:
            return super()._logits(request, packed)
        span = range(len(self.model.backbone.model.encoder.layers), len(self.model.layers()))
        hidden = self.model.run_layers(packed, span, (request.encoding,))
        assert isinstance(hidden, dict)
        return {"text": self.model.logits("text", hidden["text"])}

    def _is_noise(self, window: Window, tokens: np.ndarray) -> bool:
        is_doubted = window.no_speech > LIKELY_NO_SPEECH and len(tokens) == 1
        return is_doubted and self.tokenizer("text").decode(tokens).lower() == WORD_FOR_NOISE

    def _second_try(
        self, request: Request, window: Window, search: SearchConfig, best: Hypothesis
    ) -> list[tuple[Window, SearchConfig]]:
        """In parts, if it holds more text than Whisper writes at once; with beams, if it loops."""
        if not best.cut_off or search.max_frames:
            return []
        if len(window.mel) > self.layout.window // 4 and not is_loop(best.tokens):
            return [(part, search) for part in _split(window, 2 * len(window.mel) // 3)]
        if not request.retries_loops or search.beam_size >= RETRY_BEAMS:
            return []
        return [
            (window, replace(search, beam_size=RETRY_BEAMS, temperature=0, top_k=None, top_p=1))
        ]

    def _output(
        self,
        request: Request,
        window: Window,
        search: SearchConfig,
        on_tokens: Callable[[np.ndarray, bool], None] | None,
    ) -> Output:
        space = self.vocabulary.spaces["text"]
        room = (space.max_frames or 0) - len(window.context)
        given = NO_WORDS.tokens if request.given is None or window.place else request.given
        if len(given) >= room:
            raise UserError(f"the start has {len(given)} tokens; Whisper takes {room - 1}.")
        longest = max(min(search.max_frames or room, room - 1), len(given))
        loop = LOOP_TOKENS_PER_FRAME * len(window.mel) + SPARE_TOKENS + len(given)

        def pass_on(tokens: np.ndarray, is_whole: bool) -> None:
            assert on_tokens is not None
            on_tokens(tokens[:0] if self._is_noise(window, tokens) else tokens, is_whole)

        return Output(
            prompts=[window],
            size=max(len(window.mel), self.layout.least_cost),
            head=Head("text", space.specials["end"]),
            bounds=Bounds(0, longest, given, True, math.inf if search.max_frames else loop),
            search=search,
            seed=[*request.seed, window.place],
            on_tokens=pass_on if on_tokens else None,
        )

    @cached_property
    def _digits(self) -> list[int]:
        tokenizer: Any = self.tokenizer("text")
        names = tokenizer.inner.convert_ids_to_tokens(range(tokenizer.space.specials["end"]))
        return [token for token, name in enumerate(names) if re.search("[0-9$%]", name)]

    def _context(self, text: str) -> list[int]:
        """The tokens before the start mark. As in Whisper's training, they take at most half."""
        if not text.strip():
            return []
        tokenizer: Any = self.tokenizer("text")
        tokens = tokenizer.inner.encode(
            f" {text.strip()}", add_special_tokens=False, split_special_tokens=True
        )
        if len(tokens) > (most := (tokenizer.space.max_frames or 0) // 2):
            raise UserError(f"the prompt has {len(tokens)} tokens; Whisper takes {most}.")
        return [self.layout.previous_mark, *tokens]

    def _language(self, request: Request) -> int | None:
        if request.language is not None:
            return self.layout.languages.get(request.language)
        for segment in request.segments[1:]:
            if len(segment.tokens):
                return int(segment.tokens[0, 0])
        # Others' fine-tuned models often name their language, and no longer identify any.
        published = getattr(self.model.generation, "language", None)
        if self.layout.fixed_language or any(self.folder.steps) or not isinstance(published, str):
            return self.layout.fixed_language
        return self.layout.languages.get(whisper_code(published, self.languages) or "")


def _split(whole: Window, size: int) -> Iterator[Window]:
    place = whole.place
    for mel in split_at_pauses(whole.mel, size):
        yield replace(whole, mel=mel, place=place)
        place += len(mel)


def _joined(pieces: list[list[Hypothesis]], search: SearchConfig) -> list[Hypothesis]:
    """Every piece's best; then that with one piece's runner-up, for the least losses."""
    if len(pieces) < 2:
        return pieces[0] if pieces else [NO_WORDS]
    best = [hypotheses[0] for hypotheses in pieces]
    swaps = [(place, other) for place, found in enumerate(pieces) for other in found[1:]]
    swaps.sort(key=lambda swap: best[swap[0]].score - swap[1].score)

    def join(parts: list[Hypothesis]) -> Hypothesis:
        tokens, _, cut_off, log_probs = zip(*parts, strict=True)
        return scored(np.concatenate(tokens), sum(log_probs), any(cut_off), search)

    others = [join([*best[:n], other, *best[n + 1 :]]) for n, other in swaps[: search.nbest - 1]]
    return sorted([join(best), *others], key=lambda one: (one.cut_off, -one.score))
