"""Which parameters each stage of a pipeline needs, found by running an example through it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from speechlm.data.packing import Packed
from speechlm.nn.network import Network, State


class Needs(NamedTuple):
    read: set[Tensor]
    """With those of small modules that the backbone calls though the stage drops their result."""
    trained: set[Tensor]


def stage_needs(model: Network, spans: Sequence[range], example: Packed) -> list[Needs]:
    """A parameter that several stages train is tied across them."""
    layers, needs = model.layers(), []
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    state: State = ()
    for span in spans:
        # Only the graph's shape matters, so no activation is kept.
        dropping = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda kept: kept)
        with dropping, _Reads() as reads:
            output = model.run(example, span, state)
        results = list(output.values() if isinstance(output, dict) else output)
        # One example need not reach all of a layer, as with a mixture of experts.
        inside = {parameter for number in span for parameter in layers[number].parameters()}
        needs.append(Needs(reads.parameters | inside, (_leaves(results) | inside) & trainable))
        state = tuple(result.detach() for result in results)
    # What gets no gradient still decays, and has its place in a checkpoint.
    unused = trainable.difference(*(one.trained for one in needs))
    needs[0] = Needs(needs[0].read | unused, needs[0].trained | unused)
    return needs


def keep_only(model: Network, needs: Needs) -> None:
    for parameter in model.parameters():
        parameter.requires_grad = parameter in needs.trained
        if parameter not in needs.read:
            parameter.data = parameter.new_empty(0)


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.parameters: set[Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, torch.dtype | torch.device):  # An emptied tensor knows these.
            given = tree_leaves((args, kwargs))
            self.parameters.update(one for one in given if isinstance(one, nn.Parameter))
        return result


def _leaves(results: Sequence[Tensor]) -> set[Tensor]:
    """The tensors to which a backward pass from `results` would give a gradient."""
    seen: set[Any] = set()
    pending = [result.grad_fn for result in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
