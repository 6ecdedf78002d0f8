"""Whisper's input and its encoder, for stored features, training and decoding alike."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from speechlm.uploading import on_device

# Whisper's log-mel values span at most this much, and digital silence is the least there is.
MEL_RANGE, MEL_OF_SILENCE = 2.0, -1.5
# Five minutes. The spectrum of hours at once would take gigabytes.
BLOCK_FRAMES = 15_000
# oneDNN compiles a convolution for each new length.
LENGTH_MULTIPLE = 100


def whisper_mel(extractor: Any, samples: np.ndarray) -> np.ndarray:
    """(frames, 2 x channels): the log-mel pairs of each encoder position, until all is silence."""
    step = 2 * extractor.hop_length
    size = -(-(len(samples) + extractor.n_fft // 2) // step) * step
    if len(samples) <= extractor.n_samples:
        size = min(size, extractor.n_samples)
    options = {"padding": "longest", "truncation": False, "return_tensors": "np"}
    mel = np.empty((size // step, 2 * extractor.feature_size), np.float32)
    for first in range(0, len(mel), BLOCK_FRAMES):
        start, stop = max(0, first - 1), min(len(mel), first + BLOCK_FRAMES + 1)  # With context.
        block = samples[start * step : stop * step]
        block = np.pad(block, (0, (stop - start) * step - len(block)))
        values = extractor(block, sampling_rate=extractor.sampling_rate, **options)
        rows = values["input_features"][0].T.reshape(stop - start, -1)
        mel[first : first + BLOCK_FRAMES] = rows[first - start :][:BLOCK_FRAMES]
    return np.maximum(mel, mel.max() - MEL_RANGE, out=mel)  # A block knew only its own peak.


def chunked_mel(extractor: Any, samples: np.ndarray, seconds: int) -> np.ndarray:
    """Like `whisper_mel`, but of each chunk by itself. Silence fills the last."""
    size = seconds * extractor.sampling_rate
    chunks = [samples[first : first + size] for first in range(0, max(len(samples), 1), size)]
    options = {"max_length": size, "sampling_rate": extractor.sampling_rate, "return_tensors": "np"}
    mel = np.concatenate([extractor(chunk, **options)["input_features"][0].T for chunk in chunks])
    return mel.reshape(-1, 2 * extractor.feature_size)


def pad_with_silence(mel: Tensor, frames: int) -> Tensor:
    """What `whisper_mel` would have given if silence had followed."""
    silence = (mel.max() - MEL_RANGE).clamp(min=MEL_OF_SILENCE)
    return torch.cat([mel, silence.expand(frames - len(mel), mel.shape[1])])


class PackedWhisperEncoder:
    """Runs transformers' encoder on clips laid end to end; no clip hears another.

    Args:
        lengths: Of each clip, in frames of `whisper_mel`.
        trim: Encode each clip at its own length, not padded to 30 s.
        attention: `nn.attention.packed_attention`. `embed` alone can do without.
    """

    def __init__(
        self,
        encoder: Any,
        lengths: Sequence[int],
        trim: bool,
        device: torch.device,
        attention: Callable[..., Any] | None = None,
    ) -> None:
        self._encoder, self._own, self._device = encoder, list(lengths), device
        self.lengths = self._own if trim else [encoder.config.max_source_positions] * len(lengths)
        self.attend: Any = attention(self.lengths, device, self.lengths) if attention else None

    def embed(self, mel: Tensor) -> Tensor:
        """From (frames, 2 x channels) to the first layer's input."""
        encoder, whole = self._encoder, np.array(self.lengths)
        lengths = whole
        if not torch.is_grad_enabled():
            # Of the silence, all rows but the first and the last come out the same.
            lengths = np.minimum(
                whole, -(-np.add(self._own, 3) // LENGTH_MULTIPLE) * LENGTH_MULTIPLE
            )
        # An empty frame after each clip is the convolutions' zero padding.
        clips = [
            pad(pad_with_silence(clip, length), (0, 0, 0, 1))
            for clip, length in zip(mel.split(self._own), lengths.tolist(), strict=True)
        ]
        gaps, places = np.cumsum(lengths + 1) - 1, np.concatenate(list(map(np.arange, whole)))
        sources = np.minimum((gaps - lengths).repeat(whole) + places, (gaps - 2).repeat(whole))
        sources[whole.cumsum() - 1] = gaps - 1
        real = np.isin(np.arange(gaps[-1] + 1), gaps, invert=True)
        keep, rows, positions = (
            on_device(array, self._device) for array in (real.repeat(2), sources, places)
        )
        frames = torch.cat(clips).reshape(1, len(keep), -1).transpose(1, 2)
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(frames)) * keep))[0].T.index_select(0, rows)
        return (hidden + encoder.embed_positions(positions))[None]

    def encode(self, mel: Tensor, dropout: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """(1, frames, width)."""
        hidden = self.embed(mel) if dropout is None else dropout(self.embed(mel))
        for layer in self._encoder.layers:
            hidden = layer(hidden, None, attend=self.attend)
        return self._encoder.layer_norm(hidden)

    def without_padding(self, hidden: Tensor) -> Tensor:
        """Of what `encode` gave, the (frames, width) that belong to the clips themselves."""
        clips = hidden[0].split(self.lengths)
        return torch.cat([clip[:own] for clip, own in zip(clips, self._own, strict=True)])
