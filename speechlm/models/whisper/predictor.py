"""Whisper's next-token probabilities, from a cache of the text and one of the audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechlm.generate.output import Head, Output, Predictor
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.models.whisper.network import WhisperNetwork, both
from speechlm.nn.attention import packed_attention
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.replay import Replayed
from speechlm.nn.transfer import on_device
from speechlm.threads import fit_threads

# Encoder positions in one batch, which decide the memory. A window's beams share them.
BATCH_FRAMES = 24_000
ACCELERATOR_BATCH_FRAMES = 96_000


@dataclass(eq=False)
class Window:
    """At most 30 s of a recording. The predictor fills in what it finds out."""

    mel: np.ndarray
    place: int
    """Its first frame, in the recording without its long silences."""
    task: str
    language: int | None
    context: Sequence[int] = ()
    avoided: Sequence[int] = ()
    """Tokens that it is not to write. Those of all windows that have any are the same."""
    no_speech: float = 0.0
    keeps_encoding: bool = False
    encoding: Tensor | None = None


class WhisperPredictor(Predictor):
    def __init__(self, model: WhisperNetwork) -> None:
        self._model, self._device = model, model.device
        self._layout = WhisperLayout(model.vocabulary, model.config)
        self._marks = model.vocabulary.spaces["text"].specials
        is_cpu = self._device.type == "cpu"
        self._most_frames = BATCH_FRAMES if is_cpu else ACCELERATOR_BATCH_FRAMES
        self.prefill_size = 1500 if is_cpu else BATCH_FRAMES
        self._step = Replayed(self._device)
        self._text, self._audio = (KeyValueCache(self._device, self._step.replays) for _ in "ta")
        width = model.backbone.config.d_model
        self._hidden = torch.empty(0, width, device=self._device, dtype=model.dtype)
        # The layers project it to no use: their keys are stored.
        self._stub = self._hidden.new_zeros(1, 1, width)
        self._windows, self._begun = np.empty(0, np.int64), np.empty(0, np.int64)
        """For each sequence: its place in the audio's cache, and its row of the bans."""
        # The odd rows are for after the first token, and the last two for windows that avoid some.
        bans = np.zeros((4, 1, model.backbone.config.vocab_size), np.float32)
        bans[..., list(model.generation.suppress_tokens or ())] = -np.inf
        bans[::2, :, list(model.generation.begin_suppress_tokens or ())] = -np.inf
        self._bans = on_device(bans[..., : self._marks["end"] + 1].copy(), self._device)

    def fits(self, outputs: Sequence[Output]) -> bool:
        return len(outputs) * max(one.size for one in outputs) <= self._most_frames

    def add(self, new: Sequence[Output], running: Sequence[Output]) -> dict:
        windows, first = [output.prompts[0] for output in new], len(self._audio.slots)
        self.listen(windows)
        prompts = [[*w.context, *self._layout.prompt(w.task, w.language)[:, 0]] for w in windows]
        lengths, owners = list(map(len, prompts)), first + np.arange(len(new))
        slots = max(sum(one.sequences for one in (*running, *new)), len(self._windows) + len(new))
        if self._text.reserve(slots, self._model.backbone.config.max_target_positions):
            self._step.forget()

        plan = self._audio.plan_read(owners.repeat(lengths), first)
        askers, cells, visible = (on_device(array, self._device) for array in plan)
        attend = both(self._text.add(lengths), self._audio.read(askers, cells, visible, first))
        positions = np.concatenate([np.arange(length) for length in lengths])
        text = self._model.embed(np.concatenate(prompts), positions)
        last = on_device(np.cumsum(lengths) - 1, self._device)
        hidden = self._model.decode(text, self._stub, attend)[0].index_select(0, last)
        self._hidden = torch.cat([self._hidden, hidden])
        self._windows = np.append(self._windows, owners)
        self._begun = np.append(self._begun, [2 * bool(one.avoided) for one in windows])
        if avoided := max((one.avoided for one in windows), key=len):
            self._bans[2:, :, list(avoided)] = -torch.inf
        return {}

    def listen(self, windows: Sequence[Window]) -> None:
        """Encode them. The token after the start tells the language, or that nobody speaks."""
        model, ones = self._model, [1] * len(windows)
        encoder = model.encoder([len(window.mel) for window in windows])
        mel = on_device(np.concatenate([one.mel for one in windows]), self._device, model.dtype)
        audio = encoder.encode(mel)
        if self._audio.reserve(len(self._audio.slots) + len(windows), max(encoder.lengths)):
            self._step.forget()
        listening = self._audio.add(encoder.lengths, encoder.lengths, ones)
        text = model.embed(np.full(len(ones), self._marks["start"]), np.zeros(len(ones), np.int64))
        hidden = model.decode(text, audio, both(packed_attention(ones, self._device), listening))
        languages = list(self._layout.languages.values())
        log_probs = model.logits("text", hidden[0])[:, 0].log_softmax(-1, dtype=torch.float32)
        rows = log_probs[:, [*languages, self._layout.no_speech_mark]].cpu().numpy()
        for window, row, own in zip(windows, rows, audio.split(encoder.lengths, 1), strict=True):
            window.encoding = own if window.keeps_encoding else None
            window.no_speech = float(np.exp(row[-1]))
            if window.language is None and languages:
                window.language = languages[row[:-1].argmax()]

    def log_probs(self, head: Head, sequences: np.ndarray, guidance: float) -> Tensor:
        """Over the text tokens and the end, which follows them."""
        rows, begun = on_device(np.stack([sequences, self._begun[sequences]]), self._device)
        logits = self._model.logits("text", self._hidden.index_select(0, rows))
        return self._bans.index_select(0, begun).add_(logits[..., : head.end + 1]).log_softmax(-1)

    def advance(self, parents: np.ndarray, blocks: Sequence[tuple[Head, np.ndarray]]) -> None:
        kept, self._windows = np.unique(self._windows[parents], return_inverse=True)
        self._begun = self._begun[parents] | 1
        self._text.select(parents)
        self._audio.select(kept)
        if not blocks:
            self._hidden = self._hidden[:0]
            return
        order, places, visible = self._text.plan_step()
        askers, cells, heard = self._audio.plan_read(self._windows[order[: len(parents)]])
        tokens = np.concatenate([block[:, 0] for _, block in blocks])[order]
        cells = np.resize(cells, len(order))
        by_slot = self._step(self._extend, tokens, places, visible, askers, cells, heard)
        self._hidden = by_slot.index_select(0, on_device(self._text.slots, self._device))

    def _extend(self, tokens: Tensor, places: Tensor, visible: Tensor, *audio_plan: Any) -> Tensor:
        attend = both(self._text.extend(places, visible), self._audio.read(*audio_plan))
        return self._model.decode(self._model.embed(tokens, places), self._stub, attend)[0]


@torch.no_grad()
def identify_languages(
    layout: WhisperLayout, model: WhisperNetwork, recordings: Sequence[np.ndarray]
) -> list[str]:
    """The code of the language in the first window of each."""
    fit_threads()
    codes: dict[int | None, str] = {token: code for code, token in layout.languages.items()}
    windows = [Window(mel[: layout.window], 0, "asr", None) for mel in recordings]
    WhisperPredictor(model).listen(windows)
    return [codes[window.language] for window in windows]
