"""The DeepSpeed engine, behaving alike under every ZeRO stage and precision."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from deepspeed import utils as zero
from torch import Tensor, nn

from speechlm.config import TrainConfig
from speechlm.errors import UserError
from speechlm.nn.audio_encoders import ClipByClip
from speechlm.nn.network import Network
from speechlm.threads import fit_threads
from speechlm.train.deepspeed import internals
from speechlm.train.deepspeed.accelerator import current_device, is_cpu
from speechlm.train.deepspeed.config import deepspeed_json
from speechlm.train.deepspeed.whole_update import WholeUpdate
from speechlm.train.model_loss import DTYPES
from speechlm.train.optimization import MOMENTS, add_moments, build_optimizer
from speechlm.train.ranks import Ranks
from speechlm.train.starting_weights import StartingWeights
from speechlm.train.tensor_file import Share, Spec, TensorFile

# The model's inputs, and what turns its output into their share of the step's loss.
Call = tuple[Any, Callable[[Any], Tensor]]


class Engine:
    def __init__(
        self,
        model: nn.Module,
        config: TrainConfig,
        ranks: Ranks,
        saves_frozen: bool,
        saved_weights: Path | None = None,
    ) -> None:
        """The model must be the same on every rank. Only this rank's share of it is copied."""
        self._model, self._ranks, self.place = model, ranks, ranks.place(config.pipeline_stages)
        fit_threads()
        # Compiled code is made for one number of threads, and would be made again for the next.
        self._fits_threads = config.compile is not True and is_cpu()
        self._parameters = dict(model.named_parameters())
        start = StartingWeights(model, saved_weights)
        self._specs = {name: start.spec(name) for name in self._parameters}
        self._frozen = {}
        for name, parameter in self._parameters.items():
            if saves_frozen and not parameter.requires_grad:
                span = self._even_share(name)
                self._frozen[name] = Share(self._specs[name], span.start, start.read(name, span))
        stored = set(model.state_dict()) if saves_frozen else set()
        self._buffers = [name for name, _ in model.named_buffers() if name in stored]
        for name in self._buffers:
            model.get_buffer(name).copy_(start.whole(name))
        model = self._wrap(model)
        settings = deepspeed_json(config, sum(p.numel() for p in model.parameters()))
        self._zero_stage = settings["zero_optimization"]["stage"]
        if self._zero_stage == 3:
            _prepare_for_zero_3(model, config.compile is True)
        self._adam = build_optimizer(model, config)
        internals.forget_topology()
        try:
            self._load(start, DTYPES[config.precision], settings)
            engine = internals.initialize(model.to(current_device()), self._adam, settings)
        except (ValueError, AssertionError, NotImplementedError) as error:
            if config.deepspeed_config is None:
                raise
            raise UserError(f"{config.deepspeed_config}: DeepSpeed refuses it: {error}") from None
        self._engine = engine

        self._update: WholeUpdate | internals.ShardedUpdate | None = None
        if self._zero_stage == 0:
            self._update = internals.replace_optimizer(engine, self._adam, config.clip_norm)
        # DeepSpeed has made the master weights from rounded ones.
        for name, span in self._held().items():
            self._assign(name, None, start.read(name, span))
        del start  # Before the moments take their memory.
        if isinstance(self._update, WholeUpdate):
            for master in self._update.masters.values():
                add_moments(self._adam, master)
        else:
            internals.create_moments(engine, self._adam)
            if internals.ShardedUpdate.supports(engine):
                self._update = internals.ShardedUpdate(engine, self._adam, config.clip_norm)
        engine.train()
        self.runs_passes_alone = self._zero_stage == 0
        """Whether ranks meet only in the update, so that each can run its passes anew."""
        self.is_updating = False

    def set_training(self, training: bool) -> None:
        self._engine.train(training)
        if not training:  # Each rank has running statistics of its own, and rank 0's are saved.
            for name in self._buffers:
                torch.distributed.broadcast(self._model.get_buffer(name), 0)

    def train(self, calls: Sequence[Call], lr: float) -> None:
        self._begin_step(lr)
        for number, (inputs, share_of_loss) in enumerate(calls, 1):
            self._engine.set_gradient_accumulation_boundary(number == len(calls))
            # DeepSpeed takes the mean over the ranks.
            loss = share_of_loss(self._engine(inputs)) * self._ranks.count
            self._engine.backward(loss, scale_wrt_gas=False)
            self.is_updating = number == len(calls)
            self._engine.step()
        self.is_updating = False

    def evaluate(self, calls: Sequence[Call]) -> None:
        for inputs, share_of_loss in calls:
            share_of_loss(self._engine(inputs))

    def gradient_norm(self) -> Tensor:
        """Of the last step, before clipping, and still on the device. Not finite if skipped."""
        if self._update is not None:
            return self._update.norm
        applied = self._engine.was_step_applied()
        return torch.as_tensor(self._engine.get_global_grad_norm() if applied else math.nan)

    def settle(self, applied: bool) -> None:
        """Tells the loss scale whether a step's norm was finite. In fp16, the next needs that."""
        if isinstance(self._update, internals.ShardedUpdate):
            self._update.settle(applied)

    def weights(self) -> dict[str, Tensor]:
        """Whole fp32 tensors on rank 0. Every rank must call it."""
        mine, wholes = self.weight_shares(), {}
        if not self._ranks.is_rank_0:
            self._ranks.send(mine, 0)
            return {}
        for shares in itertools.chain(
            [mine], map(self._ranks.receive, range(1, self._ranks.count))
        ):
            for name, (whole, start, values) in shares.items():
                if name not in wholes:
                    wholes[name] = values.new_empty(whole.shape)
                wholes[name].view(-1)[start : start + len(values)] = values
        return wholes

    def weight_shares(self) -> dict[str, Share]:
        """Copies of this rank's part of a checkpoint's weights. No two ranks' overlap."""
        shares = self._shares(None) | self._frozen
        for name in self._buffers if self._ranks.is_rank_0 else ():
            buffer = self._model.get_buffer(name)
            shares[name] = Share(Spec.of(buffer), 0, _on_host(buffer))
        return shares

    def moment_shares(self) -> dict[str, Share]:
        """The same of Adam's state."""
        return {f"{n}.{key}": share for key in MOMENTS for n, share in self._shares(key).items()}

    def loss_scaler_state(self) -> dict[str, float]:
        return internals.loss_scaler_state(self._engine)

    def restore(self, moments: Path, updates: int, scaler: dict[str, float]) -> None:
        """The rest of the checkpoint whose weights it was made with."""
        file = TensorFile(moments)
        for name, span in self._held().items():
            for key in MOMENTS if updates else ():
                self._assign(name, key, file.read(f"{name}.{key}", span))
        for state in filter(None, self._adam.state.values()):
            state["step"].fill_(updates)
        internals.restore_loss_scaler(self._engine, scaler)

    def _wrap(self, model: nn.Module) -> nn.Module:
        """What DeepSpeed is given."""
        return model

    def _saves(self, parameter: Tensor) -> bool:
        """Whether a checkpoint takes this rank's share of it."""
        return True

    def _begin_step(self, lr: float) -> None:
        if self._fits_threads:
            fit_threads()
        if isinstance(self._update, WholeUpdate):
            self._update.zero_grad()  # Of a try that ran out of memory.
        for group in self._adam.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)

    def _load(self, start: StartingWeights, dtype: torch.dtype, settings: dict[str, Any]) -> None:
        """One parameter at a time: DeepSpeed would cast and move the whole model."""
        partition = internals.partitioner(settings)
        for name, parameter in self._parameters.items():
            if not parameter.numel():  # Another stage's.
                continue
            is_sent = self._zero_stage == 3 and not self._ranks.is_rank_0
            values = torch.empty_like(parameter) if is_sent else start.whole(name)
            kind = dtype if parameter.is_floating_point() else parameter.dtype
            parameter.data = values.to(current_device(), kind)
            if self._zero_stage == 3:
                partition(parameter)

    def _even_share(self, name: str) -> range:
        """Of a tensor that every rank has."""
        size, rank, count = self._specs[name].size, self._ranks.rank, self._ranks.count
        return range(size * rank // count, size * (rank + 1) // count)

    def _held(self) -> dict[str, range]:
        """By parameter, the elements whose master weights and moments are on this rank."""
        spans = {}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                span = range(self._specs[name].size)
                spans[name] = span[internals.shard(parameter)] if self._zero_stage else span
        return {name: span for name, span in spans.items() if span}

    def _shares(self, moment: str | None) -> dict[str, Share]:
        shares = {}
        for name, held in self._held().items():
            if self._saves(self._parameters[name]):
                span = held if self._zero_stage else self._even_share(name)
                values = self._state(name, moment)[span.start - held.start : span.stop - held.start]
                whole = Spec(values.dtype, self._specs[name].shape)
                shares[name] = Share(whole, span.start, _on_host(values))
        return shares

    def _state(self, name: str, moment: str | None) -> Tensor:
        """The held part of the master weights or of a moment, flat. Padding may follow."""
        parameter = self._parameters[name]
        if isinstance(self._update, WholeUpdate):
            master = self._update.masters[parameter]
            return (master if moment is None else self._adam.state[master][moment]).view(-1)
        if self._zero_stage < 3:
            return internals.fragment(parameter, moment)
        if moment is None:
            return zero.safe_get_local_fp32_param(parameter)
        return zero.safe_get_local_optimizer_state(parameter, moment)

    @torch.no_grad()
    def _assign(self, name: str, moment: str | None, values: Tensor) -> None:
        parameter, state = self._parameters[name], self._state(name, moment)
        state[: len(values)] = values
        # With an offloaded optimizer, ZeRO-3 has handed out a copy.
        if self._zero_stage == 3 and moment is None:
            zero.safe_set_local_fp32_param(parameter, state)
        elif self._zero_stage == 3:
            zero.safe_set_local_optimizer_state(parameter, state, moment)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().to("cpu", copy=True)


def _prepare_for_zero_3(model: nn.Module, is_compiled: bool) -> None:
    """Its ranks must call the same modules, and it gathers the weights of a leaf as one."""
    leaves: list[nn.Module] = [one for one in model.modules() if isinstance(one, ClipByClip)]
    if isinstance(model, Network):
        model.even_chunks = True
        if is_compiled:  # Hooks on a layer's parts would cut its graph at each weight.
            leaves += model.layers()
    for leaf in leaves:
        zero.set_z3_leaf_module(leaf, True)
        if any(parameter.requires_grad for parameter in leaf.parameters()):
            leaf.register_forward_pre_hook(_with_gradient)


def _with_gradient(leaf: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 sums a leaf's gradients when its input's arrives, or too early if there is none."""
    return given if given[0].requires_grad else (given[0].detach().requires_grad_(), *given[1:])
