"""A small convolutional encoder for log-mel frames, which learns from little speech."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import glu, silu

from speechlm.nn.dropout import Dropout
from speechlm.nn.transfer import on_device

MAPS = 32
KERNEL = 7
# oneDNN compiles a kernel for each new length.
LENGTH_MULTIPLE = 128


class _TemporalBlock(nn.Module):
    """Conformer's convolution, with a norm that does not look at batch mates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.mix = nn.Conv2d(width, width, (KERNEL, 1), padding="same", groups=width)
        self.output = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, rows: Tensor, real: Tensor) -> Tensor:
        gated = glu(self.expand(rows)) * real
        mixed = self.mix(gated[None, :, None].permute(0, 3, 1, 2))
        return rows + self.output(mixed.permute(0, 2, 3, 1).reshape(rows.shape))


class ConvolutionalEncoder(nn.Module):
    """Clips lie end to end, with empty rows between them for the convolutions' padding."""

    def __init__(self, channels: int, stack: int, width: int, blocks: int, dropout: float) -> None:
        super().__init__()
        self._stack = stack
        self.first = nn.Conv2d(stack, MAPS, 3, stride=(1, 2), padding=1)
        self.second = nn.Conv2d(MAPS, MAPS, 3, stride=(1, 2), padding=1)
        self.linear = nn.Sequential(nn.Linear(MAPS * -(-channels // 4), width), nn.LayerNorm(width))
        self.blocks = nn.ModuleList(_TemporalBlock(width) for _ in range(blocks))
        self.dropout = Dropout(dropout, width, "convolutions")
        self.dropout.follow((block, "output") for block in self.blocks)

    def forward(self, values: Tensor, lengths: list[int], seeds: list[int]) -> Tensor:
        places = np.arange(len(values)) + (KERNEL // 2 * np.arange(len(lengths))).repeat(lengths)
        total = (places[-1] // LENGTH_MULTIPLE + 1) * LENGTH_MULTIPLE
        self.dropout.draw(seeds, lengths, np.bincount(places, minlength=total) > 0)
        index = on_device(places, values.device)
        real = values.new_zeros(total, 1).index_fill(0, index, 1)
        spaced = values.new_zeros(total, values.shape[1]).index_copy(0, index, values)
        image = spaced.unflatten(1, (self._stack, -1)).transpose(0, 1)[None]
        image = image.contiguous(memory_format=torch.channels_last)
        maps = silu(self.second(silu(self.first(image)) * real))
        rows = self.linear(maps.permute(0, 2, 3, 1).reshape(total, -1))
        for block in self.blocks:
            rows = block(rows, real)
        return rows.index_select(0, index)
