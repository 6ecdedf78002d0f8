"""The DeepSpeed engine, behaving alike under every ZeRO stage and precision."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from deepspeed import utils as zero
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from speechlm.config import TrainConfig
from speechlm.errors import UserError
from speechlm.nn.audio_encoders import WaveformEncoder
from speechlm.threads import fit_threads
from speechlm.train.deepspeed import internals
from speechlm.train.deepspeed.accelerator import current_device, is_cpu
from speechlm.train.deepspeed.config import deepspeed_json
from speechlm.train.deepspeed.whole_update import WholeUpdate
from speechlm.train.optimization import MOMENTS, add_moments, build_optimizer
from speechlm.train.ranks import Ranks

# The model's inputs, and what turns its output into their share of the step's loss.
Call = tuple[Any, Callable[[Any], Tensor]]


def load_weights(model: nn.Module, path: Path) -> None:
    """Before an engine takes the model. A checkpoint may leave out what is frozen."""
    weights, own = load_file(path), model.state_dict()
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name in sorted(weights.keys() | trainable):
        shapes = [tuple(one[name].shape) if name in one else "absent" for one in (weights, own)]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"{name} is {shapes[0]} in {path} and {shapes[1]} in the model. Resume with the "
                "model that the run began with, or train in another directory."
            )
    model.load_state_dict(weights, strict=False)


class Engine:
    def __init__(
        self, model: nn.Module, config: TrainConfig, ranks: Ranks, saves_frozen: bool
    ) -> None:
        self._model, self._ranks, self.place = model, ranks, ranks.place(config.pipeline_stages)
        fit_threads()
        # Compiled code is made for one number of threads, and would be made again for the next.
        self._fits_threads = not config.compile and is_cpu()
        self._parameters = dict(model.named_parameters())
        self._frozen = {
            name: _on_host(parameter)
            for name, parameter in self._parameters.items()
            if saves_frozen and ranks.is_rank_0 and not parameter.requires_grad
        }
        stored = set(model.state_dict()) if saves_frozen else set()
        self._buffers = [name for name, _ in model.named_buffers() if name in stored]
        self._writers = {n: self._writer(p) for n, p in self._parameters.items() if p.requires_grad}
        model = self._wrap(model)
        settings = deepspeed_json(config, sum(p.numel() for p in model.parameters()))
        self._zero_stage = settings["zero_optimization"]["stage"]
        if self._zero_stage < 3:
            model.to(current_device())
        else:
            _gather_encoders_whole(model)
        self._adam = build_optimizer(model, config)
        internals.forget_topology()
        try:
            engine = internals.initialize(model, self._adam, settings)
        except (ValueError, AssertionError, NotImplementedError) as error:
            if config.deepspeed_config is None:
                raise
            raise UserError(f"{config.deepspeed_config}: DeepSpeed refuses it: {error}") from None
        self._engine = engine

        self._update: WholeUpdate | internals.ShardedUpdate | None = None
        if self._zero_stage == 0:
            self._update = internals.replace_optimizer(engine, self._adam, config.clip_norm)
            for master in self._update.masters.values():
                add_moments(self._adam, master)
        else:
            internals.create_moments(engine, self._adam)
            if internals.ShardedUpdate.supports(engine):
                self._update = internals.ShardedUpdate(engine, self._adam, config.clip_norm)
        engine.train()

    def set_training(self, training: bool) -> None:
        self._engine.train(training)
        if not training:  # Each rank has running statistics of its own, and rank 0's are saved.
            for name in self._buffers:
                torch.distributed.broadcast(self._model.get_buffer(name), 0)

    def train(self, calls: Sequence[Call], lr: float) -> None:
        self._set_rate(lr)
        for number, (inputs, share_of_loss) in enumerate(calls, 1):
            self._engine.set_gradient_accumulation_boundary(number == len(calls))
            # DeepSpeed takes the mean over the ranks.
            loss = share_of_loss(self._engine(inputs)) * self._ranks.count
            self._engine.backward(loss, scale_wrt_gas=False)
            self._engine.step()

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
        """Ends a step, once the host has learnt whether its norm was finite."""
        if isinstance(self._update, internals.ShardedUpdate):
            self._update.settle(applied)
        if self._fits_threads:
            fit_threads()

    def weights(self) -> dict[str, Tensor]:
        """Whole fp32 tensors on rank 0. Every rank must call it."""
        buffers = {name: _on_host(self._model.get_buffer(name)) for name in self._buffers}
        return self._collect(None) | self._frozen | buffers

    def moments(self) -> dict[str, Tensor]:
        """Like `weights`, for Adam's state, once there has been an update."""
        return {
            f"{name}.{moment}": tensor
            for moment in MOMENTS
            for name, tensor in self._collect(moment).items()
        }

    def loss_scaler_state(self) -> dict[str, float]:
        return internals.loss_scaler_state(self._engine)

    def restore(self, weights: Path, moments: Path, updates: int, scaler: dict[str, float]) -> None:
        with safe_open(weights, "pt") as weight_file, safe_open(moments, "pt") as moment_file:
            for name, parameter in self._parameters.items():
                if parameter.requires_grad:
                    self._assign(parameter, None, weight_file.get_tensor(name))
                    for key in MOMENTS if updates else ():
                        self._assign(parameter, key, moment_file.get_tensor(f"{name}.{key}"))
        for state in filter(None, self._adam.state.values()):
            state["step"].fill_(updates)
        internals.restore_loss_scaler(self._engine, scaler)

    def _wrap(self, model: nn.Module) -> nn.Module:
        """What DeepSpeed is given."""
        return model

    def _writer(self, parameter: Tensor) -> int:
        """The rank that supplies it to a checkpoint."""
        return 0

    def _set_rate(self, lr: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)

    def _collect(self, moment: str | None) -> dict[str, Tensor]:
        collected, rank = {}, self._ranks.rank
        for name, writer in self._writers.items():
            parameter = self._parameters[name]
            if parameter.requires_grad:  # Under ZeRO, all its ranks take part in gathering it.
                whole = self._whole(parameter, moment)
            if rank == writer == 0:
                collected[name] = _on_host(whole)
            elif rank == writer:
                self._ranks.send(_on_host(whole), 0)
            elif rank == 0:
                collected[name] = self._ranks.receive(writer)
        return collected

    def _whole(self, parameter: Tensor, moment: str | None) -> Tensor:
        if isinstance(self._update, WholeUpdate):
            master = self._update.masters[parameter]
            return master if moment is None else self._adam.state[master][moment]
        if moment is None:
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, moment)

    @torch.no_grad()
    def _assign(self, parameter: Tensor, moment: str | None, value: Tensor) -> None:
        if self._zero_stage == 0:
            self._whole(parameter, moment).copy_(value)
        elif self._zero_stage == 3:
            size = internals.shard_size(parameter)
            mine = value.flatten()[self._ranks.rank * size :][:size]
            mine = nn.functional.pad(mine, (0, size - len(mine)))
            if moment is None:
                zero.safe_set_local_fp32_param(parameter, mine)
            else:
                zero.safe_set_local_optimizer_state(parameter, mine, moment)
        elif moment is None:
            zero.safe_set_full_fp32_param(parameter, value)
        else:
            zero.safe_set_full_optimizer_state(parameter, value, moment)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _gather_encoders_whole(model: nn.Module) -> None:
    """For ZeRO-3, since ranks call these encoders once for each clip that they happen to have."""
    for encoder in model.modules():
        if isinstance(encoder, WaveformEncoder):
            zero.set_z3_leaf_module(encoder, True)
            if any(parameter.requires_grad for parameter in encoder.parameters()):
                # It sums the gradients when the input's arrives, or too early if there is none.
                encoder.register_forward_pre_hook(
                    lambda _, given: (given[0].detach().requires_grad_(), *given[1:])
                )
