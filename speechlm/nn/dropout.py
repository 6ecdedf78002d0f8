"""Dropout whose masks belong to the example, whatever its batch, rank or device.

One long mask is drawn once, on the host. A row's mask is a window of it, at a place that is a hash
of the example's seed and the row's position. That costs a copy, where a generator for each example
would cost a launch, and it leaves nothing to a device's own random numbers.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from speechlm.uploading import on_device

# Few enough that the mask stays in a CPU's cache.
PLACE_BITS = 16
# Over the golden ratio, which spreads any number of sites evenly.
SITE_STRIDE = 40503
WIDEST_ROW = 1 << 15

# For the micro-batch that is running, by kind of row: where each row's window begins.
# In a module's attribute, the compiler would make a graph for each number of rows.
DRAWN: dict[str, Tensor] = {}


class Dropout(nn.Module):
    """For rows of one kind, such as an encoder's. `draw` must precede each micro-batch."""

    mask: Tensor

    def __init__(self, rate: float, width: int, kind: str) -> None:
        super().__init__()
        self.rate, self.width, self._kind, self._sites = rate, width, kind, nn.ModuleList()
        if rate:
            size = (2 << PLACE_BITS) + WIDEST_ROW
            kept = np.random.default_rng(list(kind.encode())).random(size, np.float32) >= rate
            self.register_buffer("mask", torch.from_numpy(kept) / (1 - rate), persistent=False)

    @property
    def is_on(self) -> bool:
        return self.training and self.rate > 0

    def draw(self, seeds: Sequence[int], lengths: Sequence[int], real: Any = None) -> None:
        """For sequences that lie end to end, or in the true cells of the array `real`."""
        if not self.is_on:
            return
        sizes = np.array(lengths)
        positions = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
        starts = _places(np.array(seeds, np.uint64).repeat(sizes), positions)
        if real is not None:
            starts, own = np.zeros(real.size, np.int64), starts
            starts[real.ravel()] = own
        DRAWN[self._kind] = on_device(starts, self.mask.device)

    def forward(self, rows: Tensor) -> Tensor:
        """For the embeddings."""
        return self.drop(rows, 0) if self.is_on else rows

    def follow(self, branches: Iterable[tuple[nn.Module, str]]) -> None:
        """Drops from the output of each of these, given by a module and a name within it."""
        for number, (holder, name) in enumerate(branches if self.rate else (), 1):
            self._sites.append(Site(self, holder, name, number * SITE_STRIDE % (1 << PLACE_BITS)))

    def drop(self, rows: Tensor, shift: Tensor | int) -> Tensor:
        # The compiler recomputes by itself, and torch 2.11's would lose `_Drop`'s gradient.
        apply = _masked if torch.compiler.is_compiling() else _Drop.apply
        return apply(rows, self.mask, DRAWN[self._kind] + shift)


def _masked(rows: Tensor, mask: Tensor, starts: Tensor) -> Tensor:
    windows = embedding(starts.view(rows.shape[:-1]), mask.unfold(0, rows.shape[-1], 1))
    return windows.to(rows.dtype).mul_(rows)


class _Drop(torch.autograd.Function):
    """Copying the windows again is faster than keeping them, and takes no memory."""

    @staticmethod
    def forward(context: Any, rows: Tensor, mask: Tensor, starts: Tensor) -> Tensor:
        context.save_for_backward(mask, starts)
        return _masked(rows, mask, starts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _masked(gradient, *context.saved_tensors), None, None


class Site(nn.Module):
    """One place where rows are dropped. Its windows lie `shift` further along the mask."""

    shift: Tensor

    def __init__(self, dropout: Dropout, holder: nn.Module, name: str, shift: int) -> None:
        super().__init__()
        self._place = dropout, holder, name  # In a tuple, they do not become submodules.
        # As a number, it would make the compiler give each layer a graph of its own.
        self.register_buffer("shift", torch.tensor([shift]), persistent=False)
        self.attach()

    def attach(self) -> None:
        _, holder, name = self._place
        self._hook = holder.get_submodule(name).register_forward_hook(self._after)

    def detach(self) -> None:
        self._hook.remove()

    def _after(self, branch: nn.Module, given: Any, output: Any) -> Any:
        dropout = self._place[0]
        rows = output[0] if isinstance(output, tuple | list) else output
        if not dropout.is_on or rows.shape[-1] != dropout.width:
            return output
        rows = dropout.drop(rows, self.shift)
        return type(output)([rows, *output[1:]]) if isinstance(output, tuple | list) else rows


def _places(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The top bits of SplitMix64's output number `position`."""
    state = seeds + (positions.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return (state >> 64 - PLACE_BITS).astype(np.int64)


def layer_dropout(rate: float, layers: Iterable[nn.Module], width: int, kind: str) -> Dropout:
    dropout = Dropout(rate, width, kind)
    dropout.follow(residual_branches(layers, width))
    return dropout


def residual_branches(layers: Iterable[nn.Module], width: int) -> Iterator[tuple[nn.Module, str]]:
    """The parts of transformer layers whose output is added to the hidden state."""
    for layer in layers:
        for name, child in layer.named_children():
            if isinstance(child, nn.ModuleList):
                yield from residual_branches([child], width)
            elif any(parameter.ndim > 1 for parameter in child.parameters()):
                yield layer, _before_the_sum(name, child, width)


def _before_the_sum(name: str, branch: nn.Module, width: int) -> str:
    """BERT's branches add the residual and normalise by themselves, and BLOOM's add it."""
    parts = dict(branch.named_modules(prefix=name))
    has_norm = any(getattr(part, "normalized_shape", 0) == (width,) for part in parts.values())
    if has_norm or "residual" in inspect.signature(branch.forward).parameters:
        ends = [key for key, part in parts.items() if getattr(part, "out_features", 0) == width]
        return ends[-1] if ends else name
    return name
