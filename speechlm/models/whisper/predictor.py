"""Whisper's next-token probabilities, from a cache of the text and one of the audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechlm.generate.output import Block, Head, Output, Predictor
from speechlm.models.whisper.audio_cache import audio_cache
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.models.whisper.network import WhisperNetwork
from speechlm.nn.attention import Attend, packed_attention
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.replay import Replayed
from speechlm.threads import fit_threads
from speechlm.uploading import on_device, taken

# Encoder positions in one batch, which decide the memory. A window's beams share them.
BATCH_FRAMES = 24_000
ACCELERATOR_BATCH_FRAMES = 96_000
# Another language than the usual one must be likelier by so many nats: 55 times.
USUAL_LANGUAGE_LEAD = 4.0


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
    usual_language: int | None = None
    no_speech: float = 0.0
    keeps_encoding: bool = False
    encoding: Tensor | None = None


class WhisperPredictor(Predictor):
    def __init__(self, model: WhisperNetwork) -> None:
        self._model, self._device = model, model.device
        self._layout = WhisperLayout(model.vocabulary, model.config)
        end = model.vocabulary.spaces["text"].specials["end"]
        is_cpu = self._device.type == "cpu"
        self._most_frames = BATCH_FRAMES if is_cpu else ACCELERATOR_BATCH_FRAMES
        self.prefill_size = 1500 if is_cpu else BATCH_FRAMES
        self._step = Replayed(self._device)
        self._text = KeyValueCache(self._device, self._step.replays)
        self._audio = audio_cache(model, self._step.replays)
        width = model.backbone.config.d_model
        self._hidden = torch.empty(0, width, device=self._device, dtype=model.dtype)
        self._starts: tuple[Sequence[Window], Tensor] = (), self._hidden
        """New windows, and their states at the start token. They share the next step's head."""
        self._windows, self._begun = np.empty(0, np.int64), np.empty(0, np.int64)
        """For each sequence: its place in the audio's cache, and its row of the bans."""
        # The odd rows are for after the first token, and the last two for windows that avoid some.
        bans = np.zeros((4, 1, model.backbone.config.vocab_size), np.float32)
        bans[..., list(model.generation.suppress_tokens or ())] = -np.inf
        bans[::2, :, list(model.generation.begin_suppress_tokens or ())] = -np.inf
        self._bans = on_device(bans[..., : end + 1].copy(), self._device)

    @property
    def runs_ahead(self) -> bool:
        return self._step.replays

    def fits(self, outputs: Sequence[Output]) -> bool:
        return len(outputs) * max(one.size for one in outputs) <= self._most_frames

    def add(self, new: Sequence[Output], running: Sequence[Output]) -> dict:
        windows, model = [output.prompts[0] for output in new], self._model
        owners = self._listen(windows)
        is_unknown = self._layout.languages and any(one.language is None for one in windows)
        if starts_apart := is_unknown or any(one.context for one in windows):
            logits = _start_logits(model, self._audio.attention(owners), len(new))
            _note_starts(self._layout, windows, logits)
        prompts = [[*w.context, *self._layout.prompt(w.task, w.language)[:, 0]] for w in windows]
        lengths = list(map(len, prompts))
        slots = max(sum(one.sequences for one in (*running, *new)), len(self._windows) + len(new))
        # Most texts are far shorter than they may be, but growing would cost the graphs.
        most = model.backbone.config.max_target_positions
        self._reserve(slots, most if self._step.replays else max(lengths))

        positions = np.concatenate([np.arange(length) for length in lengths])
        text = model.embed(np.concatenate(prompts), positions)
        listening = self._audio.attention(owners.repeat(lengths))
        hidden = model.decode_stored(text, self._text.add(lengths), listening)
        ends = np.cumsum(lengths)
        firsts, lasts = hidden[on_device(np.stack([ends - lengths, ends - 1]), self._device)]
        if not starts_apart:
            self._starts = [*self._starts[0], *windows], torch.cat([self._starts[1], firsts])
        self._hidden = torch.cat([self._hidden, lasts])
        self._windows = np.append(self._windows, owners)
        self._begun = np.append(self._begun, [2 * bool(one.avoided) for one in windows])
        if avoided := max((one.avoided for one in windows), key=len):
            self._bans[2:, :, list(avoided)] = -torch.inf
        return {}

    def _reserve(self, slots: int, positions: int) -> None:
        if self._text.reserve(slots, positions):
            self._step.forget()

    def _listen(self, windows: Sequence[Window]) -> np.ndarray:
        """Returns their places in the audio's cache."""
        audio, lengths = self._model.encode([window.mel for window in windows])
        if self._audio.add(audio, lengths):
            self._step.forget()
        for window, own in zip(windows, audio.split(lengths, 1), strict=True):
            window.encoding = own if window.keeps_encoding else None
        return np.arange(len(self._audio) - len(windows), len(self._audio))

    def log_probs(self, head: Head, sequences: np.ndarray, guidance: float) -> Tensor:
        """Over the text tokens and the end, which follows them."""
        rows, begun = on_device(np.stack([sequences, self._begun[sequences]]), self._device)
        (new, starts), hidden = self._starts, self._hidden.index_select(0, rows)
        logits = self._model.logits("text", torch.cat([hidden, starts]) if new else hidden)
        if new:
            _note_starts(self._layout, new, logits[len(hidden) :])
            logits, self._starts = logits[: len(hidden)], ((), starts[:0])
        return self._bans.index_select(0, begun).add_(logits[..., : head.end + 1]).log_softmax(-1)

    def advance(self, parents: np.ndarray, blocks: Sequence[Block]) -> None:
        if not blocks:
            self.keep(parents)
            return
        self._reserve(len(parents), int(self._text.lengths[parents].max()) + 1)
        self._select(parents)
        order, places, visible = self._text.plan_step()
        audio_plan = self._audio.plan(self._windows[order[: len(parents)]], len(order))
        cells = blocks[0][1] if len(blocks) == 1 else np.concatenate([own for _, own in blocks])
        by_slot = self._step(self._extend, taken(cells[:, 0], order), places, visible, *audio_plan)
        self._hidden = taken(by_slot, self._text.slots)

    def keep(self, sequences: np.ndarray) -> None:
        self._select(sequences)
        self._hidden = taken(self._hidden, sequences)

    def _select(self, sequences: np.ndarray) -> None:
        kept, self._windows = np.unique(self._windows[sequences], return_inverse=True)
        self._begun = self._begun[sequences] | 1
        self._text.select(sequences)
        self._audio.select(kept)

    def _extend(self, tokens: Tensor, places: Tensor, visible: Tensor, *audio_plan: Any) -> Tensor:
        own, listening = self._text.extend(places, visible), self._audio.read(*audio_plan)
        return self._model.decode_stored(self._model.embed(tokens, places), own, listening)


def _start_logits(model: WhisperNetwork, listening: Attend, count: int) -> Tensor:
    """After the start token alone, for each of that many windows."""
    start = model.vocabulary.spaces["text"].specials["start"]
    text = model.embed(np.full(count, start), np.zeros(count, np.int64))
    own = packed_attention([1] * count, model.device)
    return model.logits("text", model.decode_stored(text, own, listening))


def _note_starts(layout: WhisperLayout, windows: Sequence[Window], logits: Tensor) -> None:
    """The token after the start tells the language, or that nobody speaks."""
    languages = list(layout.languages.values())
    log_probs = logits[:, 0].log_softmax(-1, dtype=torch.float32)
    rows = log_probs[:, [*languages, layout.no_speech_mark]].cpu().numpy()
    for window, row in zip(windows, rows, strict=True):
        window.no_speech = float(np.exp(row[-1]))
        if window.language is None and languages:
            is_usual = np.array(languages) == window.usual_language
            window.language = languages[(row[:-1] + USUAL_LANGUAGE_LEAD * is_usual).argmax()]


def languages_heard(
    layout: WhisperLayout, model: WhisperNetwork, audio: Tensor, lengths: list[int]
) -> list[str]:
    """The code of the language in each encoded window."""
    (cache := audio_cache(model, False)).add(audio, lengths)
    logits = _start_logits(model, cache.attention(np.arange(len(lengths))), len(lengths))
    best = logits[:, 0, list(layout.languages.values())].argmax(1).tolist()
    return [list(layout.languages)[number] for number in best]


@torch.no_grad()
def identify_languages(
    layout: WhisperLayout, model: WhisperNetwork, recordings: Sequence[np.ndarray]
) -> list[str]:
    """That in the first window of each."""
    fit_threads()
    encoded = model.encode([mel[: layout.window] for mel in recordings])
    return languages_heard(layout, model, *encoded)
