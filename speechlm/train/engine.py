"""The DeepSpeed engine, behaving alike under every ZeRO stage and precision."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed import utils as zero
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from speechlm.config import Config
from speechlm.data.packing import Packed
from speechlm.errors import UserError
from speechlm.nn.audio_encoders import WaveformEncoder
from speechlm.nn.network import Logits
from speechlm.threads import fit_threads
from speechlm.train.deepspeed_config import deepspeed_json
from speechlm.train.optimization import build_optimizer
from speechlm.train.ranks import Ranks
from speechlm.train.update import ShardedUpdate, WholeUpdate

MOMENTS = "exp_avg", "exp_avg_sq"
_SCALER_FIELDS = "cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"


class Pass(NamedTuple):
    """One micro-batch's way through the model."""

    packed: Packed
    score: Callable[[Logits], Tensor]
    """Gives its share of the step's loss."""

    def loss(self, logits: Logits) -> Tensor:
        # A loss that is not finite must show in the gradient, where every rank will see it.
        loss = self.score(logits)
        return loss * torch.where(loss.detach().isfinite(), 1.0, math.nan)


class Engine:
    def __init__(self, model: nn.Module, experiment: Config, ranks: Ranks) -> None:
        config = experiment.train
        self._ranks, self._place = ranks, ranks.place(config.pipeline_stages)
        fit_threads()
        # Compiled code is made for one number of threads, and would be made again for the next.
        self._fits_threads = not config.compile and get_accelerator().device_name() == "cpu"
        self._parameters = dict(model.named_parameters())
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._frozen = {
            name: parameter.detach().clone()
            for name, parameter in self._parameters.items()
            if not parameter.requires_grad
            and ranks.is_rank_0
            and experiment.model.stores_frozen_weights
        }
        self._writers = {n: self._writer(p) for n, p in self._parameters.items() if p.requires_grad}
        model = self._wrap(model)
        settings = deepspeed_json(config, sum(p.numel() for p in model.parameters()))
        zero_stage = settings["zero_optimization"]["stage"]
        if zero_stage < 3:
            model.to(get_accelerator().current_device_name())
        else:
            _gather_ears_as_one(model)
        self._adam = build_optimizer(model, config)
        zero.groups.mpu = None  # DeepSpeed would keep the topology of an earlier pipeline.
        try:
            engine, *_ = deepspeed.initialize(model=model, optimizer=self._adam, config=settings)
        except (ValueError, AssertionError, NotImplementedError) as error:
            if config.deepspeed_config is None:
                raise
            raise UserError(f"{config.deepspeed_config}: DeepSpeed refuses it: {error}") from None
        self._engine = engine

        if zero_stage in (1, 2):
            # DeepSpeed looks for Adam's tensors once, when only the first group has stepped.
            for group in self._adam.param_groups:
                for flat in group["params"]:
                    self._adam.state[flat] = {key: torch.zeros_like(flat) for key in MOMENTS}
                    self._adam.state[flat]["step"] = flat.new_zeros(())

        self._set_updates(0)  # Its dummy step must not count.

        # Without ZeRO, Adam works on the parameters themselves or on fp32 copies of them.
        self._masters: dict[Tensor, Tensor] | None = None
        self._update: WholeUpdate | ShardedUpdate | None = None
        if zero_stage == 0:
            masters = [group["params"] for group in self._adam.param_groups]
            working = getattr(self._engine.optimizer, "fp16_groups", masters)
            pairs = zip(working, masters, strict=True)
            self._masters = {w: m for pair in pairs for w, m in zip(*pair, strict=True)}
            self._update = WholeUpdate(self._adam, self._masters, config.clip_norm)
            self._engine.optimizer = self._update
            # A rank that is alone would still copy its gradients to a buffer and back.
            self._engine.enable_backward_allreduce = ranks.count > 1
        elif ShardedUpdate.supports(engine.optimizer):
            self._update = ShardedUpdate(engine.optimizer, self._adam, config.clip_norm)

    def set_training(self, training: bool) -> None:
        self._engine.train(training)

    def train(self, passes: Sequence[Pass], lr: float) -> None:
        for number, one in enumerate(passes, 1):
            self.backward(one.loss(self.forward(one.packed, ends_step=number == len(passes))), lr)

    def evaluate(self, passes: Sequence[Pass]) -> None:
        for one in passes:
            one.score(self.forward(one.packed))

    def forward(self, inputs: Any, *, ends_step: bool = False) -> Any:
        self._engine.set_gradient_accumulation_boundary(ends_step)
        return self._engine(inputs)

    def backward(self, loss: Tensor, lr: float) -> None:
        """`loss` is this micro-batch's share of the step's. The step's last one also updates."""
        self._engine.backward(loss * self._ranks.count, scale_wrt_gas=False)
        self._set_rate(lr)
        self._engine.step()

    def gradient_norm(self) -> Tensor:
        """Of the last step, before clipping, and still on the device. Not finite if skipped."""
        if self._update is not None:
            return self._update.norm
        applied = self._engine.was_step_applied()
        return torch.as_tensor(self._engine.get_global_grad_norm() if applied else math.nan)

    def settle(self, applied: bool) -> None:
        """Ends a step, once the host has learnt whether its norm was finite."""
        if isinstance(self._update, ShardedUpdate):
            self._update.settle(applied)
        if self._fits_threads:
            fit_threads()

    def weights(self) -> dict[str, Tensor]:
        """Whole fp32 tensors on rank 0. Every rank must call it."""
        return self._collect(None) | self._frozen

    def moments(self) -> dict[str, Tensor]:
        """Like `weights`, for Adam's state, once there has been an update."""
        return {
            f"{name}.{moment}": tensor
            for moment in MOMENTS
            for name, tensor in self._collect(moment).items()
        }

    def loss_scaler_state(self) -> dict[str, float]:
        scaler = self._scaler()
        return {name: getattr(scaler, name) for name in _SCALER_FIELDS if hasattr(scaler, name)}

    def restore(
        self,
        weight: Callable[[str], Tensor],
        moment: Callable[[str], Tensor],
        updates: int,
        scaler_state: dict[str, float],
    ) -> None:
        """Take up a saved state. Adam's tensors must exist: run one step of no weight first."""
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                self._assign(parameter, None, weight(name))
                for key in MOMENTS if updates else ():
                    self._assign(parameter, key, moment(f"{name}.{key}"))
        self._set_updates(updates)
        for name, value in scaler_state.items():
            if hasattr(self._scaler(), name):
                setattr(self._scaler(), name, value)

    def _wrap(self, model: nn.Module) -> nn.Module:
        """What DeepSpeed is given."""
        return model

    def _writer(self, parameter: Tensor) -> int:
        """The rank that supplies it to a checkpoint."""
        return 0

    def _set_rate(self, lr: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1.0)

    def _set_updates(self, updates: int) -> None:
        for state in filter(None, self._adam.state.values()):
            state["step"].fill_(updates)

    def _scaler(self) -> Any:
        return getattr(self._engine.optimizer, "loss_scaler", None)

    def _collect(self, moment: str | None) -> dict[str, Tensor]:
        collected = {}
        for name, writer in self._writers.items():
            parameter = self._parameters[name]
            whole = self._whole(parameter, moment) if parameter.requires_grad else None
            if (copy := self._ranks.to_leader(whole, self._shapes[name], writer)) is not None:
                collected[name] = copy
        return collected

    def _whole(self, parameter: Tensor, moment: str | None) -> Tensor:
        if self._masters is not None:
            return self._unsharded(parameter, moment)
        if moment is None:
            return zero.safe_get_full_fp32_param(parameter)
        return zero.safe_get_full_optimizer_state(parameter, moment)

    def _unsharded(self, parameter: Tensor, moment: str | None) -> Tensor:
        assert self._masters is not None
        master = self._masters[parameter]
        return master if moment is None else self._adam.state[master][moment]

    @torch.no_grad()
    def _assign(self, parameter: Tensor, moment: str | None, value: Tensor) -> None:
        if self._masters is not None:
            self._unsharded(parameter, moment).copy_(value)
        elif hasattr(parameter, "ds_tensor"):
            # ZeRO-3's setter for whole tensors fails when the ranks do not divide their size.
            size = parameter.ds_tensor.ds_numel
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


def _gather_ears_as_one(model: nn.Module) -> None:
    """For ZeRO-3, since ranks call these encoders once for each clip that they happen to have."""
    for encoder in model.modules():
        if isinstance(encoder, WaveformEncoder):
            zero.set_z3_leaf_module(encoder, True)
            if any(parameter.requires_grad for parameter in encoder.parameters()):
                # It sums the gradients when the input's arrives, or too early if there is none.
                encoder.register_forward_pre_hook(
                    lambda _, given: (given[0].detach().requires_grad_(), *given[1:])
                )
