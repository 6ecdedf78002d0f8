"""The default criterion: the model computes its own loss."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from speechlm.config import TrainConfig
from speechlm.config.schema import changed_keys
from speechlm.errors import UserError
from speechlm.train.contract import Loss, Pass, Tally
from speechlm.train.deepspeed.accelerator import current_device
from speechlm.uploading import on_device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# By setting that only speechlm's own models and data follow, what a program does in its place.
STAGE_5_ONLY = {
    "tokens_per_step": "Let the factory size its batches",
    "micro_batch_tokens": "Let the factory size its batches",
    "label_smoothing": "Put it into the model's loss",
    "stream_weights": "Put them into the model's loss",
    "freeze": "Set requires_grad on the parameters",
    "init_from": "Load the weights into the model",
    "valid_decode": "Decode in `evaluate`",
    "valid_score": "Score in `evaluate`",
    "new_lr": "All parameters take `lr`",
    "pipeline_stages": "Use `zero_stage`",
    "activation_checkpointing": "Use torch.utils.checkpoint in the model",
    "compile": "Use torch.compile in the model",
}


class ModelLoss:
    unit = "examples"
    peak_speed: float | None = None

    def __init__(self, config: TrainConfig) -> None:
        for name, *_ in changed_keys(config):
            if (remedy := STAGE_5_ONLY.get(str(name))) and getattr(config, str(name)) != "auto":
                raise UserError(
                    f"`{name}` has no effect on a model that computes its own loss. "
                    f"{remedy}, and leave the setting out."
                )
        self._device, self._dtype = current_device(), DTYPES[config.precision]

    def fitted(self, batch: Any) -> Any:
        return batch

    def shrink(self, batch: Any) -> int:
        raise UserError("Let the factory make smaller batches, or raise `zero_stage`.")

    def passes(self, batch: Any) -> list[Pass]:
        return [Pass(tree_map_only(Tensor, self._move, batch), self._score)]

    def tallier(self, ids: Sequence[str], batch: Any) -> Callable[[Tensor], Tally]:
        return partial(_tally, ids)

    def no_sums(self) -> Tensor:
        return torch.zeros(1, 3, dtype=torch.float64)

    def summarise(self, sums: Tensor) -> dict[str, float]:
        loss, weight, examples = sums[0]
        return {"loss": float(loss / weight), "weight": float(weight), "examples": int(examples)}

    def _move(self, tensor: Tensor) -> Tensor:
        return on_device(tensor, self._device, self._dtype if tensor.is_floating_point() else None)

    def _score(self, output: Any) -> Loss:
        _check_output(output)
        loss = output[0].float().reshape(())
        weight = on_device(torch.as_tensor(output[1]), self._device).detach().float().reshape(())
        return Loss(loss, weight, torch.stack([loss.detach(), weight]))


def _tally(ids: Sequence[str], statistics: Tensor) -> Tally:
    loss, weight = statistics.tolist()
    sums = torch.tensor([[loss, weight, len(ids)]], dtype=torch.float64)
    return Tally(sums, len(ids), [] if sums.isfinite().all() else ids)


def _check_output(output: Any) -> None:
    def is_one_number(value: Any) -> bool:
        return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)

    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if not (is_pair and isinstance(output[0], Tensor) and all(map(is_one_number, output))):
        raise UserError(
            f"the model returned {describe(output)}. It must return (loss, weight): a tensor with "
            "the loss summed over the batch, and the number to divide it by."
        )
    if torch.is_grad_enabled() and not output[0].requires_grad:
        raise UserError(
            "the model's loss has no gradient. Return (loss, weight) in that order, "
            "and do not detach the loss."
        )


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    return f"a value of type {type(value).__name__}"
