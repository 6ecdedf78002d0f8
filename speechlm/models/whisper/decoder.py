"""Decoding with Whisper: the language, then the text, window by window."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from speechlm.config import DecodeConfig, SearchConfig
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_table
from speechlm.generate.request import NO_WORDS, Request
from speechlm.generate.search import Bounds, Hypothesis, find, is_loop, scored
from speechlm.languages import whisper_code
from speechlm.models.decoder import Decoder
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.models.whisper.network import WhisperNetwork, both
from speechlm.models.whisper.phrases import log_likelihoods
from speechlm.models.whisper.silence import without_silence
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.transfer import on_device
from speechlm.sequence.task import LANGUAGE_TABLE, Task
from speechlm.threads import fit_threads

# Encoder positions in one batch, over all beams: they decide the memory.
BATCH_FRAMES = 24_000
# A long recording is cut at the quietest stretch of this many frames in a window's last half.
PAUSE_FRAMES = 15
# A loop is cut off at 12 tokens a second, and a few more. Other text may go on: some scripts
# take three tokens a letter.
LOOP_TOKENS_PER_FRAME, SPARE_TOKENS = 12 / 50, 24
RETRY_BEAMS = 5


def split_at_pauses(mel: np.ndarray, window: int) -> list[np.ndarray]:
    loudness = np.convolve(mel.mean(axis=1), np.ones(PAUSE_FRAMES), "same")
    cuts = [0]
    while (left := len(mel) - cuts[-1]) > window:
        # Whisper makes words up for a scrap of audio, so the last piece is no scrap.
        first, last = cuts[-1] + window // 2, cuts[-1] + min(window, left - window // 6)
        cuts.append(first + int(loudness[first:last].argmin()))
    return np.split(mel, cuts[1:])


class WhisperPredictor:
    """Starts after the first token of the prompt."""

    delays = np.zeros(1, np.int64)

    def __init__(self, model: WhisperNetwork, windows: Sequence[np.ndarray]) -> None:
        fit_threads()
        marks, device = model.vocabulary.spaces["text"].specials, model.device
        self._model, self.end, self._begun = model, marks["end"], False
        encoder, ones = model.encoder(list(map(len, windows))), [1] * len(windows)
        audio = encoder.encode(on_device(np.concatenate(windows), device))
        self._own = KeyValueCache(ones, device)
        self._audio = KeyValueCache(encoder.lengths, device, encoder.lengths)
        text = model.embed(np.full(len(windows), marks["start"]), np.zeros(len(windows), np.int64))
        self._hidden = model.decode(
            text, audio, both(self._own.prefill(), self._audio.prefill(ones))
        )
        self._stub = audio[:, :1]  # The layers project it to no use: their keys are stored.

    def identify(self, languages: Sequence[int]) -> list[int]:
        best = self._model.logits("text", self._hidden[0])[:, 0, languages].argmax(dim=1)
        return [languages[number] for number in best.tolist()]

    def read(self, prompts: np.ndarray) -> None:
        """The (sequences, tokens) rest of the prompt."""
        for tokens in prompts.T:
            self.advance(np.arange(len(prompts)), tokens[:, None])
        self._begun = False

    def log_probs(self) -> Tensor:
        """Over the text tokens and the end, which follows them."""
        logits, settings = self._model.logits("text", self._hidden[0]), self._model.generation
        banned = [*(settings.suppress_tokens or ())]
        banned += () if self._begun else settings.begin_suppress_tokens or ()
        logits[..., banned] = -torch.inf
        return logits[..., : self.end + 1].log_softmax(dim=-1)

    def advance(self, parents: np.ndarray, cells: np.ndarray) -> None:
        fit_threads()
        self._own.select(parents)
        self._audio.select(parents)
        text = self._model.embed(cells[:, 0], self._own.lengths)
        attend = both(self._own.extend(), self._audio.read())
        self._hidden, self._begun = self._model.decode(text, self._stub, attend), True


@torch.no_grad()
def identify_languages(
    layout: WhisperLayout, model: WhisperNetwork, recordings: Sequence[np.ndarray]
) -> list[str]:
    """The code of the language in the first window of each."""
    codes = {token: code for code, token in layout.languages.items()}
    predictor = WhisperPredictor(model, [mel[: layout.window] for mel in recordings])
    return [codes[token] for token in predictor.identify(list(codes))]


class _Window(NamedTuple):
    request: Request
    place: int
    """Its first frame, in the recording without its long silences."""
    mel: np.ndarray


# A window's language token and hypotheses.
_Found = tuple[int | None, list[Hypothesis]]


class WhisperDecoder(Decoder):
    model: WhisperNetwork
    layout: WhisperLayout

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
        codes = {name: whisper_code(name) for name in set(table.values())}
        return {key: str(codes[name]) for key, name in table.items() if codes[name] in known}

    def identify(self, mel: np.ndarray) -> str:
        if not self.layout.languages:
            return "en"
        return identify_languages(self.layout, self.model, [mel])[0]

    @torch.inference_mode()
    def log_likelihoods(self, mel: np.ndarray, language: str, texts: Sequence[str]) -> np.ndarray:
        """That each text, spelt just so, is the whole transcript of the first window."""
        fit_threads()
        tokenizer: Any = self.tokenizer("text")
        end = tokenizer.space.specials["end"]
        tokens = [[*tokenizer.inner.encode(text, add_special_tokens=False), end] for text in texts]
        prompt = self.layout.prompt("asr", self.layout.languages.get(language))[:, 0].tolist()
        return log_likelihoods(self.model, mel[: self.layout.window], prompt, tokens)

    @torch.inference_mode()
    def generate(self, task: Task, requests: Sequence[Request], config: DecodeConfig) -> None:
        search = config.search(task.name, "text", is_last=True)
        windows = [
            window
            for request in requests
            if len(mel := without_silence(request.segments[0].tokens))
            for window in _split(_Window(request, 0, mel), self.layout.window)
        ]
        found: dict[Request, dict[int, _Found]] = {request: {} for request in requests}
        looped = []
        for window, result in self._search(task, windows, search, config.batch_size):
            found[window.request][window.place] = result
            if result[1][0].cut_off and window.request.retries_loops:
                looped.append(window)
        if search.beam_size < RETRY_BEAMS and not search.max_frames:
            wider = replace(search, beam_size=RETRY_BEAMS, temperature=0, top_k=None, top_p=1)
            for window, result in self._search(task, looped, wider, config.batch_size):
                found[window.request][window.place] = result
        for request, by_place in found.items():
            pieces = [by_place[place] for place in sorted(by_place)]
            if "label" in request.targets:
                language = pieces[0][0] if pieces else self._language(request)
                if not self.layout.languages:  # English's token, which such a model never uses.
                    language = self.vocabulary.spaces["text"].specials["start"] + 1
                tokens = NO_WORDS.tokens if language is None else np.array([[language]])
                request.outputs.append([NO_WORDS._replace(tokens=tokens)])
            request.outputs.append(_joined([hypotheses for _, hypotheses in pieces], search))

    def _search(
        self, task: Task, windows: list[_Window], search: SearchConfig, size: int
    ) -> Iterator[tuple[_Window, _Found]]:
        """A window that overflows comes back in parts, the first of them at its own place."""
        windows = sorted(windows, key=lambda window: -len(window.mel))
        while windows:
            frames = max(len(windows[0].mel), self.layout.least_cost)
            count = max(1, min(size, BATCH_FRAMES // frames) // search.beam_size)
            batch, windows = windows[:count], windows[count:]
            for window, result in zip(batch, self._decode(task, batch, search), strict=True):
                if self._overflows(window, result[1][0], search):
                    parts = list(_split(window, 2 * len(window.mel) // 3))
                    yield from self._search(task, parts, search, size)
                else:
                    yield window, result

    def _overflows(self, window: _Window, best: Hypothesis, search: SearchConfig) -> bool:
        """Whether it holds more text than Whisper writes at once, so that its parts may fit."""
        is_long = len(window.mel) > self.layout.window // 4
        return best.cut_off and is_long and not search.max_frames and not is_loop(best.tokens)

    def _decode(self, task: Task, batch: list[_Window], search: SearchConfig) -> list[_Found]:
        predictor = WhisperPredictor(self.model, [window.mel for window in batch])
        languages = [self._language(window.request) for window in batch]
        if None in languages and self.layout.languages:
            heard = predictor.identify(list(self.layout.languages.values()))
            languages = [given or own for given, own in zip(languages, heard, strict=True)]
        predictor.read(np.stack([self.layout.prompt(task.name, one)[1:, 0] for one in languages]))

        room = self.vocabulary.spaces["text"].max_frames or 0
        bounds, seeds = [], []
        for request, place, mel in batch:
            given = request.given if place == 0 else None
            given = np.empty((0, 1), np.int64) if given is None else given
            if len(given) >= room:
                raise UserError(f"the start has {len(given)} tokens; Whisper takes {room - 1}.")
            longest = max(min(search.max_frames or room, room - 1), len(given))
            loop = LOOP_TOKENS_PER_FRAME * len(mel) + SPARE_TOKENS + len(given)
            bounds.append(Bounds(0, longest, given, True, math.inf if search.max_frames else loop))
            seeds.append([*request.seed, place])
        return list(zip(languages, find(predictor, bounds, search, seeds), strict=True))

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
        return self.layout.languages.get(whisper_code(published) or "")


def _split(whole: _Window, size: int) -> Iterator[_Window]:
    place = whole.place
    for mel in split_at_pauses(whole.mel, size):
        yield _Window(whole.request, place, mel)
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
