"""Copying a voice from the frames of a prompt.

A model that has heard few speakers can only blend those. So each frame of speech also attends to
the prompt's own frames, and what it finds there is added to the levels that the head predicts.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from speechlm.models.causal_lm.levels import SPREAD
from speechlm.nn.attention import packed_attention
from speechlm.uploading import on_device

# Stored weights depend on it.
HEADS = 4
# At first a head copies half of its own band of channels, and hardly any of the others.
OTHER_BANDS_LOGIT = -4


class VoiceCopy(nn.Module):
    def __init__(self, width: int, channels: int, stack: int) -> None:
        super().__init__()
        self._channels, self._stack, inner = channels, stack, HEADS * channels
        self.keys = nn.Sequential(
            nn.Linear(channels, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        ).append(nn.Linear(width, inner, bias=False))
        self.queries, self.found = nn.Linear(width, inner), nn.Linear(inner, width)
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )
        self.gates = nn.Linear(width, inner)
        is_own = torch.arange(channels) * HEADS // channels == torch.arange(HEADS)[:, None]
        self.gates.bias.data.copy_(OTHER_BANDS_LOGIT * ~is_own.flatten())

    def memories(self, voices: Sequence[np.ndarray | None], like: Tensor) -> Sequence[Tensor]:
        """For each, (frames, HEADS + 1, channels): the keys, and last the frames themselves."""
        none = np.zeros((1, self._channels), np.float32)
        frames = [none if voice is None else voice for voice in voices]
        values = on_device(np.concatenate(frames) / SPREAD, like.device).to(like.dtype)
        joined = torch.cat([self.keys(values), values], dim=1)
        return joined.unflatten(1, (HEADS + 1, -1)).split(list(map(len, frames)))

    def forward(
        self, hidden: Tensor, counts: Sequence[int], voices: Sequence[np.ndarray | None]
    ) -> Tensor:
        """`attend`, for sequences of which any or all may have no rows."""
        used = [(count, voice) for count, voice in zip(counts, voices, strict=True) if count]
        # One row more: under ZeRO, every rank must use every parameter.
        counts, voices = zip(*used, (1, None), strict=True)
        return self.attend(pad(hidden, (0, 0, 0, 1)), counts, self.memories(voices, hidden))[:-1]

    def attend(self, hidden: Tensor, counts: Sequence[int], memories: Sequence[Tensor]) -> Tensor:
        """The new hidden state of each row, and after it the levels that it copies."""
        sizes, memory = list(map(len, memories)), torch.cat(list(memories))
        keys, values = memory[:, :-1].contiguous(), memory[:, -1:].repeat(1, HEADS, 1)
        queries = self.queries(hidden).unflatten(1, (HEADS, -1))
        attention = packed_attention(counts, hidden.device, sizes, sizes)
        found = attention(self, queries, keys, values, None)
        hidden = hidden + self.found(found.flatten(1))
        hidden = hidden + self.feed_forward(hidden)
        copied = (self.gates(hidden).sigmoid().view_as(found) * found).sum(dim=1)
        return torch.cat([hidden, copied.repeat(1, self._stack)], dim=1)
