"""How likely Whisper finds each of many short texts, for one window of audio."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from speechlm.models.whisper.network import WhisperNetwork, both
from speechlm.nn.attention import Attend
from speechlm.nn.transfer import on_device


def log_likelihoods(
    model: WhisperNetwork, mel: np.ndarray, prompt: list[int], texts: Sequence[list[int]]
) -> np.ndarray:
    """Of each text's tokens after the prompt.

    All texts lie in one decoder row, as a prefix tree. With a row for each, the decoder would
    project the encoder's frames once a text, which costs several times as much as the encoder.
    """
    nodes: dict[tuple[int, ...], int] = {}
    steps = []  # A text, one of its nodes, and the token that must follow there.
    for number, text in enumerate(texts):
        tokens = (*prompt, *text)
        for length in range(1, len(tokens)):
            node = nodes.setdefault(tokens[:length], len(nodes))
            if length >= len(prompt):
                steps.append((number, node, tokens[length]))
    ancestors = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
    for prefix, node in nodes.items():
        ancestors[node, [nodes[prefix[: end + 1]] for end in range(len(prefix))]] = True

    audio = model.encoder([len(mel)]).encode(on_device(mel, model.device))
    ids = torch.tensor([prefix[-1] for prefix in nodes])
    positions = torch.tensor([len(prefix) - 1 for prefix in nodes])
    attend = both(_attention(ancestors.to(model.device)), _attention(None))
    hidden = model.decode(model.embed(ids, positions), audio, attend)
    numbers, rows, following = np.array(steps).T
    log_probs = model.logits("text", hidden[0]).log_softmax(dim=-1)[rows, 0, following]
    return np.bincount(numbers, weights=log_probs.cpu().numpy())


def _attention(visible: Tensor | None) -> Attend:
    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        return scaled_dot_product_attention(q, k, v, visible, scale=scale)[0].transpose(0, 1)

    return attend
