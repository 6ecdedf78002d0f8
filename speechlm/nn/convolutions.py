"""A small convolutional encoder for log-mel frames, which learns from little speech."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import glu, pad, silu

from speechlm.nn.dropout import Dropout
from speechlm.uploading import on_device

MAPS = 32
KERNEL = 7
# oneDNN compiles a kernel for each new length.
LENGTH_MULTIPLE = 128


# By convolution, the last rows of its input. None: a whole clip is at hand.
Past = dict[nn.Module, Tensor] | None


def _convolve(convolution: nn.Conv2d, image: Tensor, past: Past) -> Tensor:
    """Over (clips, maps, rows, channels). One that does not pad its rows reads earlier ones."""
    if reach := 0 if convolution.padding[0] else convolution.kernel_size[0] - 1:
        if past and convolution in past:
            image = torch.cat([past[convolution], image], dim=2)
        else:
            image = pad(image, (0, 0, reach, 0))
        if past is not None:
            past[convolution] = image[:, :, -reach:]
    return convolution(image)


class _TemporalBlock(nn.Module):
    """Conformer's convolution, with a norm that does not look at batch mates."""

    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.expand = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        padding = 0 if causal else KERNEL // 2
        self.mix = nn.Conv2d(width, width, (KERNEL, 1), padding=(padding, 0), groups=width)
        self.output = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, rows: Tensor, real: Tensor, past: Past) -> Tensor:
        gated = glu(self.expand(rows)) * real
        image = gated.view(-1, len(real), 1, rows.shape[1]).permute(0, 3, 1, 2)
        mixed = _convolve(self.mix, image, past)
        return rows + self.output(mixed.permute(0, 2, 3, 1).reshape(rows.shape))


class ConvolutionalEncoder(nn.Module):
    """Clips lie end to end, with empty rows between them for the convolutions' padding."""

    def __init__(
        self,
        channels: int,
        stack: int,
        width: int,
        blocks: int,
        dropout: float,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self._stack, self._gap = stack, KERNEL - 1 if causal else KERNEL // 2
        padding = 0 if causal else 1, 1
        self.first = nn.Conv2d(stack, MAPS, 3, stride=(1, 2), padding=padding)
        self.second = nn.Conv2d(MAPS, MAPS, 3, stride=(1, 2), padding=padding)
        self.linear = nn.Sequential(nn.Linear(MAPS * -(-channels // 4), width), nn.LayerNorm(width))
        self.blocks = nn.ModuleList(_TemporalBlock(width, causal) for _ in range(blocks))
        self.dropout = Dropout(dropout, width, "convolutions")
        self.dropout.follow((block, "output") for block in self.blocks)

    def forward(self, values: Tensor, lengths: list[int], seeds: list[int]) -> Tensor:
        places = np.arange(len(values)) + (self._gap * np.arange(len(lengths))).repeat(lengths)
        total = (places[-1] // LENGTH_MULTIPLE + 1) * LENGTH_MULTIPLE
        self.dropout.draw(seeds, lengths, np.bincount(places, minlength=total) > 0)
        index = on_device(places, values.device)
        real = values.new_zeros(total, 1).index_fill(0, index, 1)
        spaced = values.new_zeros(total, values.shape[1]).index_copy(0, index, values)
        return self._encode(spaced[None], real, None).index_select(0, index)

    def step(self, frames: Tensor, past: dict[nn.Module, Tensor]) -> Tensor:
        """Of a causal one: the next row of each of several streams. `past` is empty at first."""
        return self._encode(frames[:, None], frames.new_ones(1, 1), past)

    def _encode(self, values: Tensor, real: Tensor, past: Past) -> Tensor:
        """Takes one clip of many rows, or many of one row."""
        image = values.unflatten(2, (self._stack, -1)).transpose(1, 2)
        image = image.contiguous(memory_format=torch.channels_last)
        maps = silu(_convolve(self.first, image, past)) * real
        maps = silu(_convolve(self.second, maps, past))
        rows = self.linear(maps.permute(0, 2, 3, 1).flatten(2).flatten(0, 1))
        for block in self.blocks:
            rows = block(rows, real, past)
        return rows
