"""For `speechlm doctor`: real training steps of a tiny model, alone or under torchrun.

Rank 0 prints a line of JSON for each finding as it is made, so a crash loses only the later ones.
"""

import json
import sys

import torch
from deepspeed.accelerator import get_accelerator

from speechlm.config import TrainConfig, from_plain
from speechlm.errors import UserError
from speechlm.signals import die_with_parent
from speechlm.train.deepspeed.engine import Engine
from speechlm.train.ranks import Ranks, join_ranks

SIZE = 8


def _step(ranks: Ranks, precision: str) -> None:
    """Each rank sees its own input, so only a true sum over ranks gives the right gradient."""
    config = from_plain(TrainConfig, {"precision": precision, "zero_stage": 2})
    model = torch.nn.Linear(SIZE, SIZE)
    engine = Engine(model, config, ranks, saves_frozen=False)
    inputs = torch.full((1, SIZE), ranks.rank + 1.0).to(model.weight)
    # Small enough not to overflow under fp16's first loss scale.
    scale = 2.0**-10
    engine.train([(inputs, lambda output: output.float().sum() * scale)], lr=0.1)
    weight, bias = sum(range(1, ranks.count + 1)), ranks.count
    expected = scale * (SIZE * SIZE * weight**2 + SIZE * bias**2) ** 0.5
    norm = engine.gradient_norm().item()
    if not abs(norm / expected - 1) <= 0.01:
        raise ArithmeticError(f"the gradient's norm is {norm}, not {expected:.4g}")


def _report(ranks: Ranks, **finding: object) -> None:
    if ranks.is_rank_0:
        print(json.dumps(finding), flush=True)


def main(precisions: list[str]) -> None:
    with join_ranks() as ranks:
        kind = get_accelerator().device_name()
        count = 0 if kind == "cpu" else get_accelerator().device_count()
        module = torch.get_device_module(kind)
        name = getattr(module, "get_device_name", lambda _: kind)
        _report(ranks, accelerators=[name(number) for number in range(count)])
        for precision in precisions:
            try:
                _step(ranks, precision)
            except UserError:
                continue  # The device does not have it, which is no fault.
            _report(ranks, **{precision: True})


if __name__ == "__main__":
    die_with_parent()
    main(sys.argv[1:])
