"""The engine with its layers spread over ranks, on DeepSpeed's pipeline schedule."""

import io
import itertools
import math
from collections import deque
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import deepspeed
import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import Tensor, nn

from speechlm.config import TrainConfig
from speechlm.data.packing import Packed
from speechlm.errors import UserError
from speechlm.nn.cuts import cut_layers
from speechlm.nn.network import Network, State
from speechlm.nn.spans import check_cut
from speechlm.train.deepspeed import internals
from speechlm.train.deepspeed.engine import Call, Engine
from speechlm.train.on_disk import Evicting
from speechlm.train.partition import Needs, keep_only, stage_needs
from speechlm.train.ranks import Ranks

# DeepSpeed insists on loading inputs and labels, and takes only tensors.
_PLACEHOLDERS = itertools.repeat((torch.empty(0), torch.empty(0)))


class _Header(NamedTuple):
    """Describes the one flat tensor that goes to the next stage."""

    positions: int
    shapes: list[torch.Size]
    dtype: torch.dtype


class Pipeline(Engine):
    """Every stage loads the micro-batches of its data rank, so only hidden states travel."""

    def __init__(
        self,
        model: Network,
        config: TrainConfig,
        ranks: Ranks,
        saves_frozen: bool,
        saved_weights: Path | None,
        example: Packed,
    ) -> None:
        self._spans = cut_layers(len(model.layers()), config.pipeline_stages)
        with torch.compiler.set_stance("force_eager"), Evicting():
            check_cut(model, self._spans, example)
            self._needs = stage_needs(model, self._spans, example)
        super().__init__(model, config, ranks, saves_frozen, saved_weights)
        internals.replace_shape_messages(self._engine, self._send_header, self._receive_header)
        internals.tie_gradient_sums(self._engine)

    def train(self, calls: Sequence[Call], lr: float) -> None:
        self._begin_step(lr)
        self._engine.set_train_batch_size(len(calls) * self.place.data_ranks)
        # DeepSpeed averages over the micro-batches too.
        self._stage.begin(calls, len(calls) * self.place.data_ranks)
        self._engine.train_batch(_PLACEHOLDERS)

    def evaluate(self, calls: Sequence[Call]) -> None:
        self._stage.begin(calls, 1)
        self._engine.eval_batch(
            _PLACEHOLDERS, compute_loss=False, reduce_output=None, num_micro_batches=len(calls)
        )

    def _send_header(self, rank: int) -> None:
        self._ranks.send(self._stage.outgoing.popleft(), rank)

    def _receive_header(self, rank: int) -> Tensor:
        header = self._ranks.receive(rank)
        self._stage.incoming.append(header)
        size = sum(map(math.prod, header.shapes))
        return torch.empty(size, dtype=header.dtype, device=self._engine.device)

    def _saves(self, parameter: Tensor) -> bool:
        return _trainers(self._needs, parameter)[0] == self.place.stage

    def _wrap(self, model: nn.Module) -> nn.Module:
        assert isinstance(model, Network)
        tied: dict[tuple[int, ...], list[nn.Parameter]] = {}
        for parameter in model.parameters():
            if len(stages := _trainers(self._needs, parameter)) > 1:
                tied.setdefault(stages, []).append(parameter)
        mine = self.place.stage
        keep_only(model, self._needs[mine])
        self._stage = _Stage(model, self._spans[mine])

        # Each stage lists as many entries, so DeepSpeed's even cut falls between them.
        entries: list[object] = []
        for stage in range(self.place.stages):
            entries += [_tie(s, tied[s]) if stage in s else nn.Identity() for s in tied]
            entries.append(self._stage if stage == mine else nn.Identity())
        deepspeed.init_distributed(torch.distributed.get_backend())
        # It prints the list, and broadcasts the tied parameters.
        with redirect_stdout(io.StringIO()), torch.no_grad():
            return PipelineModule(
                entries, self.place.stages, partition_method="uniform", dynamic_shape=True
            )


class _Stage(nn.Module):
    def __init__(self, network: Network, span: range) -> None:
        super().__init__()
        self.network, self._span = network, span
        # The stages reduce one norm for each group of the optimizer, so each needs both groups,
        # even with all else frozen. These get no gradient and stay 0.
        self.spare = nn.ParameterList([torch.zeros(1, 1), torch.zeros(1)])
        self.incoming: deque[_Header] = deque()
        self.outgoing: deque[_Header] = deque()

    def begin(self, calls: Sequence[Call], scale: int) -> None:
        """DeepSpeed will call `forward` once for each, in order."""
        self._calls, self._scale = iter(calls), scale

    def forward(self, received: Tensor) -> Tensor:
        packed, share_of_loss = next(self._calls)
        positions = sum(packed.sizes)
        state = _unpack(received, self.incoming.popleft(), positions) if self._span.start else ()
        output = self.network.run(packed, self._span, state)
        if isinstance(output, dict):
            return share_of_loss(output) * self._scale
        values = _flatten(output)
        self.outgoing.append(_Header(positions, [one.shape for one in output], values.dtype))
        return values


def _trainers(needs: Sequence[Needs], parameter: Tensor) -> tuple[int, ...]:
    return tuple(stage for stage, one in enumerate(needs) if parameter in one.trained)


def _tie(stages: tuple[int, ...], parameters: list[nn.Parameter]) -> TiedLayerSpec:
    """A layer that computes nothing; it makes DeepSpeed sum these gradients over the stages."""
    return TiedLayerSpec(
        "_".join(map(str, stages)),
        nn.ParameterList,
        parameters,
        forward_fn=lambda _, received: received,
        tied_weight_attr=[str(number) for number in range(len(parameters))],
    )


def _flatten(state: State) -> Tensor:
    """As one tensor, since DeepSpeed would run the stage's backward pass once for each."""
    values = torch.cat([tensor.flatten() for tensor in state])
    if not values.requires_grad:  # After frozen layers. DeepSpeed sends a gradient back anyway.
        values.requires_grad_()
    return values


def _unpack(values: Tensor, header: _Header, positions: int) -> State:
    if header.positions != positions:
        raise UserError(
            "the stages of the pipeline have read different examples. Check that every node "
            "sees the same dump/, then run the same command to resume."
        )
    parts = values.split(list(map(math.prod, header.shapes)))
    return tuple(part.view(shape) for part, shape in zip(parts, header.shapes, strict=True))
