"""Decoding with Whisper: the language, then the text, window by window."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from speechlm.config import DecodeConfig, SearchConfig
from speechlm.errors import UserError
from speechlm.inference.decoder import Decoder, Request
from speechlm.inference.search import Bounds, Hypothesis, find
from speechlm.model.cache import KeyValueCache
from speechlm.model.network import on_device
from speechlm.model.whisper import Whisper, both
from speechlm.sequence.layouts import WhisperLayout
from speechlm.sequence.task import Task

# Encoder positions in one batch, over all beams: they decide the memory.
BATCH_FRAMES = 24_000
# A long recording is cut at the quietest stretch of this many frames in a window's last half.
PAUSE_FRAMES = 15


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

    def __init__(self, model: Whisper, windows: Sequence[np.ndarray]) -> None:
        marks, device = model.vocabulary.spaces["text"].specials, model.device
        self._model, self.end, self._begun = model, marks["end"], False
        encoder, ones = model.encoder(list(map(len, windows))), [1] * len(windows)
        audio = encoder.encode(on_device(torch.from_numpy(np.concatenate(windows)), device))
        self._own = KeyValueCache(ones, device)
        self._audio = KeyValueCache(encoder.lengths, device, encoder.lengths)
        text = model.embed(torch.tensor(ones) * marks["start"], torch.tensor(ones) * 0)
        self._hidden = model.decode(
            text, audio, both(self._own.prefill(), self._audio.prefill(ones))
        )
        self._stub = audio[:, :1]  # The layers project it to no use: their keys are stored.

    def identify(self, languages: Sequence[int]) -> list[int]:
        best = self._model.logits(self._hidden[0])[:, languages].argmax(dim=1)
        return [languages[number] for number in best.tolist()]

    def read(self, prompts: np.ndarray) -> None:
        """The (sequences, tokens) rest of the prompt."""
        for tokens in prompts.T:
            self.advance(np.arange(len(prompts)), tokens[:, None])
        self._begun = False

    def log_probs(self) -> Tensor:
        """Over the text tokens and the end, which follows them."""
        logits, settings = self._model.logits(self._hidden[0]), self._model.generation
        banned = [*(settings.suppress_tokens or ())]
        banned += () if self._begun else settings.begin_suppress_tokens or ()
        logits[:, banned] = -torch.inf
        return logits[:, None, : self.end + 1].log_softmax(dim=-1)

    def advance(self, parents: np.ndarray, cells: np.ndarray) -> None:
        self._own.select(parents)
        self._audio.select(parents)
        text = self._model.embed(torch.from_numpy(cells[:, 0]), torch.from_numpy(self._own.lengths))
        attend = both(self._own.extend(), self._audio.read())
        self._hidden, self._begun = self._model.decode(text, self._stub, attend), True


class _Window(NamedTuple):
    request: int
    place: int
    mel: np.ndarray


class WhisperDecoder(Decoder):
    model: Whisper
    layout: WhisperLayout

    @torch.inference_mode()
    def generate(self, task: Task, requests: Sequence[Request], config: DecodeConfig) -> None:
        search = config.search(task.name, "text", is_last=True)
        windows = [
            _Window(number, place, mel)
            for number, request in enumerate(requests)
            for place, mel in enumerate(
                split_at_pauses(request.segments[0].tokens, self.layout.window)
            )
        ]
        found: list[dict[int, tuple[int | None, list[Hypothesis]]]] = [{} for _ in requests]
        for batch in self._batches(windows, search, config.batch_size):
            results = self._decode(task, batch, requests, search)
            for window, result in zip(batch, results, strict=True):
                found[window.request][window.place] = result
        for request, pieces in zip(requests, found, strict=True):
            if "label" in request.targets:
                language = pieces[0][0] or self.vocabulary.spaces["text"].specials["start"] + 1
                request.outputs.append([Hypothesis(np.array([[language]]), 0.0, False)])
            texts = [pieces[place][1] for place in sorted(pieces)]
            request.outputs.append(texts[0] if len(texts) == 1 else [_joined(texts)])

    def _batches(
        self, windows: list[_Window], search: SearchConfig, size: int
    ) -> Iterator[list[_Window]]:
        windows = sorted(windows, key=lambda window: -len(window.mel))
        while windows:
            frames = max(len(windows[0].mel), self.layout.least_cost)
            count = max(1, min(size, BATCH_FRAMES // frames) // search.beam_size)
            yield windows[:count]
            windows = windows[count:]

    def _decode(
        self, task: Task, batch: list[_Window], requests: Sequence[Request], search: SearchConfig
    ) -> list[tuple[int | None, list[Hypothesis]]]:
        predictor = WhisperPredictor(self.model, [window.mel for window in batch])
        languages = [self._language(requests[window.request]) for window in batch]
        if None in languages and self.layout.languages:
            heard = predictor.identify(list(self.layout.languages.values()))
            languages = [given or own for given, own in zip(languages, heard, strict=True)]
        predictor.read(np.stack([self.layout.prompt(task.name, one)[1:, 0] for one in languages]))

        room = self.vocabulary.spaces["text"].max_frames or 0
        bounds, seeds = [], []
        for window in batch:
            request = requests[window.request]
            given = request.given if window.place == 0 else None
            given = np.empty((0, 1), np.int64) if given is None else given
            if len(given) >= room:
                raise UserError(f"the start has {len(given)} tokens; Whisper takes {room - 1}.")
            bounds.append(
                Bounds(0, max(min(search.max_frames or room, room - 1), len(given)), given)
            )
            seeds.append([*request.seed, window.place])
        return list(zip(languages, find(predictor, bounds, search, seeds), strict=True))

    def _language(self, request: Request) -> int | None:
        if request.language is not None:
            return self.layout.language_token(request.language)
        for segment in request.segments[1:]:
            if len(segment.tokens):
                return int(segment.tokens[0, 0])
        return self.layout.fixed_language


def _joined(pieces: list[list[Hypothesis]]) -> Hypothesis:
    tokens, scores, cut_off = zip(*(hypotheses[0] for hypotheses in pieces), strict=True)
    return Hypothesis(np.concatenate(tokens), sum(scores), any(cut_off))
