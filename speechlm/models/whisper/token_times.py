"""When each token is spoken, by where the decoder attends as it predicts that token."""

from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from speechlm.models.whisper.network import WhisperNetwork, both
from speechlm.nn.attention import packed_attention

MEDIAN_FRAMES = 7


def token_frames(
    model: WhisperNetwork, audio: Tensor, frames: int, prompt: list[int], text: list[int], room: int
) -> np.ndarray:
    """(tokens, 2): the first of the encoded `audio`'s `frames` for each, and that of the next.

    A text of more than `room` tokens is read in parts that overlap, so that each finds its place.
    """
    found = _attention(model, audio, frames, prompt, text[:room])
    while (done := found.shape[1] - 1) < len(text):
        first = min(done - room // 2, len(text) - room)
        more = _attention(model, audio, frames, prompt, text[first : first + room])
        found = np.concatenate([found, more[:, done + 1 - first :]], axis=1)
    found = (found - found.mean(1, keepdims=True)) / (found.std(1, keepdims=True) + 1e-9)
    starts = warping_path(ndimage.median_filter(found.mean(0), (1, MEDIAN_FRAMES)))
    return np.stack([starts[:-1], starts[1:]], axis=1)


def _attention(
    model: WhisperNetwork, audio: Tensor, frames: int, prompt: list[int], text: list[int]
) -> np.ndarray:
    """(heads, tokens + 1, frames)"""
    rows, heads = [*prompt, *text], _alignment_heads(model)
    listening = packed_attention([len(rows)], model.device, [audio.shape[1]], [audio.shape[1]])
    weights = []

    def watched(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        own = [head for layer, head in heads if layer == module.layer_idx]
        asking, heard = query[len(prompt) - 1 :, own].float(), key[:frames, own].float()
        weights.append((torch.einsum("thd,fhd->htf", asking, heard) * scale).softmax(-1))
        return listening(module, query, key, value, scale)

    attend = both(packed_attention([len(rows)], model.device), watched)
    model.decode(model.embed(np.array(rows), np.arange(len(rows))), audio, attend)
    return torch.cat(weights).cpu().numpy()


def warping_path(scores: np.ndarray) -> np.ndarray:
    """The column at which the best path from corner to corner enters each row.

    It steps right, down, or both, and gains the score of each cell that it visits.
    """
    sums = np.pad(scores.cumsum(axis=1, dtype=np.float64), ((0, 0), (1, 0)))
    entries = np.full(scores.shape, -np.inf)
    entries[0, 0] = 0
    bests = np.empty(scores.shape)
    for row in range(len(scores)):
        if row:
            above = bests[row - 1]
            entries[row] = np.maximum(above, np.append(-np.inf, above[:-1])) - sums[row, :-1]
        bests[row] = sums[row, 1:] + np.maximum.accumulate(entries[row])
    starts, column = np.zeros(len(scores), np.int64), scores.shape[1] - 1
    for row in range(len(scores) - 1, 0, -1):
        starts[row] = column = int(entries[row, : column + 1].argmax())
        column -= bool(column and bests[row - 1, column - 1] >= bests[row - 1, column])
    return starts


def _alignment_heads(model: WhisperNetwork) -> list[tuple[int, int]]:
    """(layer, head): those that the publisher found to follow the speech, or else the last half.

    A distilled model may still name the layers of its teacher.
    """
    config = model.backbone.config
    layers, heads = config.decoder_layers, config.decoder_attention_heads
    named = getattr(model.generation, "alignment_heads", None) or ()
    if named and all(layer < layers and head < heads for layer, head in named):
        return list(map(tuple, named))
    return [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
