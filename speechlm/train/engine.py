"""The DeepSpeed engine, behaving alike under every ZeRO stage and precision."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from speechlm.config import Config
from speechlm.errors import UserError
from speechlm.model.listeners import WaveformEars
from speechlm.train.deepspeed_config import deepspeed_json
from speechlm.train.optimization import build_optimizer
from speechlm.train.ranks import Ranks

MOMENTS = "exp_avg", "exp_avg_sq"
_SCALER_FIELDS = "cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"


class Engine:
    def __init__(self, model: nn.Module, experiment: Config, ranks: Ranks) -> None:
        config = experiment.train
        self._ranks, self._clip_norm = ranks, config.clip_norm
        self._parameters = dict(model.named_parameters())
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._frozen = {
            name: parameter.detach().clone()
            for name, parameter in self._parameters.items()
            if not parameter.requires_grad
            and ranks.leads
            and experiment.model.stores_frozen_weights
        }
        settings = deepspeed_json(config, sum(shape.numel() for shape in self._shapes.values()))
        if config.zero_stage < 3:
            model.to(get_accelerator().current_device_name())
        elif any(isinstance(module, WaveformEars) for module in model.modules()):
            zero.set_z3_leaf_modules(model, [WaveformEars])
        self._adam = build_optimizer(model, config)

        # In this one mode DeepSpeed reports no norm, and writes a NaN into the weights.
        self._plain_norm: float | None = None
        if config.zero_stage == 0 and config.precision == "fp32":
            settings["gradient_clipping"] = 0.0
            self._adam.register_step_pre_hook(self._clip_or_drop_gradients)
        try:
            self._engine = deepspeed.initialize(model=model, optimizer=self._adam, config=settings)[
                0
            ]
        except (ValueError, AssertionError) as error:
            if config.deepspeed_config is None:
                raise
            raise UserError(f"{config.deepspeed_config}: DeepSpeed refuses it: {error}") from None

        if config.zero_stage in (1, 2):
            # DeepSpeed looks for Adam's tensors once, when only the first group has stepped.
            for group in self._adam.param_groups:
                for flat in group["params"]:
                    self._adam.state[flat] = {key: torch.zeros_like(flat) for key in MOMENTS}
                    self._adam.state[flat]["step"] = flat.new_zeros(())

        self._set_updates(0)  # Its dummy step must not count.

        # Without ZeRO, Adam works on the parameters themselves or on fp32 copies of them.
        self._masters: dict[Tensor, Tensor] | None = None
        if config.zero_stage == 0:
            masters = [group["params"] for group in self._adam.param_groups]
            working = getattr(self._engine.optimizer, "fp16_groups", masters)
            pairs = zip(working, masters, strict=True)
            self._masters = {w: m for pair in pairs for w, m in zip(*pair, strict=True)}

    def set_training(self, training: bool) -> None:
        self._engine.train(training)

    def forward(self, inputs: Any, *, ends_step: bool = False) -> Any:
        self._engine.set_gradient_accumulation_boundary(ends_step)
        return self._engine(inputs)

    def backward(self, loss: Tensor, lr: float) -> None:
        """`loss` is this micro-batch's share of the step's. The step's last one also updates."""
        # A loss that is not finite must show in the gradient, where every rank will see it.
        scale = torch.where(loss.detach().isfinite(), self._ranks.count, math.nan)
        self._engine.backward(loss * scale, scale_wrt_gas=False)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._engine.step()

    def gradient_norm(self) -> float | None:
        """Of the last step, before clipping; None if it was not finite and the step was skipped."""
        if self._plain_norm is not None:
            return self._plain_norm if math.isfinite(self._plain_norm) else None
        return (
            float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None
        )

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
        for name, parameter in self._trainable():
            self._assign(parameter, None, weight(name))
            for key in MOMENTS if updates else ():
                self._assign(parameter, key, moment(f"{name}.{key}"))
        self._set_updates(updates)
        for name, value in scaler_state.items():
            if hasattr(self._scaler(), name):
                setattr(self._scaler(), name, value)

    def _set_updates(self, updates: int) -> None:
        for state in filter(None, self._adam.state.values()):
            state["step"].fill_(updates)

    def _scaler(self) -> Any:
        optimizer = self._engine.optimizer
        return getattr(optimizer, "loss_scaler", getattr(optimizer, "loss_scale_config", None))

    def _trainable(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, p) for name, p in self._parameters.items() if p.requires_grad)

    def _collect(self, moment: str | None) -> dict[str, Tensor]:
        collected = {}
        for name, parameter in self._trainable():
            if self._masters is not None:
                whole = self._unsharded(parameter, moment)
            elif moment is None:
                whole = zero.safe_get_full_fp32_param(parameter)
            else:
                whole = zero.safe_get_full_optimizer_state(parameter, moment)
            if self._ranks.leads:
                collected[name] = whole.detach().to("cpu", copy=True).reshape(self._shapes[name])
        return collected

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

    def _clip_or_drop_gradients(self, *_: Any) -> None:
        parameters = [parameter for _, parameter in self._trainable()]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        self._plain_norm = norm.item()
        if not math.isfinite(self._plain_norm):
            self._adam.zero_grad()
        elif self._clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._clip_norm, norm)
