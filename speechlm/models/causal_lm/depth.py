"""A small transformer that runs across the streams of one frame, as in Moshi and CSM."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from speechlm.nn.cpu.linear import ROW_MULTIPLE

# Moshi and CSM have this width, and about a quarter of their backbone's layers.
WIDEST = 1024
BACKBONE_LAYERS_PER_LAYER = 4
HEAD_SIZE = 32


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._heads = width // HEAD_SIZE if width % HEAD_SIZE == 0 else 1
        self.attention_norm, self.feed_forward_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.feed_forward_in = nn.Linear(width, 2 * width, bias=False)
        self.feed_forward_out = nn.Linear(2 * width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        projected = self.attention_in(self.attention_norm(states))
        queries, keys, values = projected.unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        # Plain products: fused kernels gain nothing on a few streams, and limit the rows.
        scores = queries @ keys.mT * keys.shape[-1] ** -0.5
        later = scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        attended = (scores + later).softmax(dim=-1) @ values
        states = states + self.attention_out(attended.transpose(1, 2).flatten(2))
        inner = silu(self.feed_forward_in(self.feed_forward_norm(states)))
        return states + self.feed_forward_out(inner)


class DepthTransformer(nn.Module):
    def __init__(self, streams: int, backbone_width: int, backbone_layers: int) -> None:
        super().__init__()
        self.width = width = min(backbone_width, WIDEST)
        self.from_backbone = nn.Linear(backbone_width, width, bias=False)
        # A pretrained backbone's embeddings may have any size.
        self.token_norm = nn.RMSNorm(backbone_width)
        self.from_tokens = nn.Linear(backbone_width, width, bias=False)
        self.places = nn.Parameter(torch.zeros(streams, width))
        count = max(1, backbone_layers // BACKBONE_LAYERS_PER_LAYER)
        self.layers = nn.Sequential(*(_Layer(width) for _ in range(count)))
        self.norm = nn.RMSNorm(width)

    def forward(self, hidden: Tensor, earlier: Tensor) -> Tensor:
        """(rows, n + 1, width) states, from which the first n + 1 streams are predicted.

        Args:
            hidden: The backbone's state for each frame.
            earlier: (rows, n, backbone width) embeddings of the tokens of the first n streams.
        """
        rows = len(hidden)
        if hidden.is_cpu and torch.is_grad_enabled():  # oneDNN compiles a kernel for each size.
            spare = -rows % ROW_MULTIPLE
            hidden, earlier = pad(hidden, (0, 0, 0, spare)), pad(earlier, (0, 0, 0, 0, 0, spare))
        # Residual codes add up to the frame, so each stream is given the sum of those before it.
        known = self.from_tokens(self.token_norm(earlier.cumsum(dim=1)))
        states = self.from_backbone(hidden)[:, None] + pad(known, (0, 0, 1, 0))
        return self.norm(self.layers(states + self.places[: states.shape[1]]))[:rows]


class StreamHeads(nn.Module):
    """The weight of a linear head, with each stream's classes read from that stream's own state."""

    def __init__(self, width: int, streams: int, classes: int) -> None:
        super().__init__()
        self._classes = classes
        self.weight = nn.Parameter(torch.zeros(streams * classes, width))

    def forward(self, states: Tensor, first: int = 0) -> Tensor:
        """(rows, n, classes) logits of the n streams from `first` on."""
        weights = self.weight.unflatten(0, (-1, self._classes))[first : first + states.shape[1]]
        return (states.transpose(0, 1) @ weights.mT).transpose(0, 1)
