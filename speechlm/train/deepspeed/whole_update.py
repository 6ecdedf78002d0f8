"""The update without ZeRO, where every rank holds whole parameters."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from speechlm.train.optimization import set_clip_and_skip


class WholeUpdate:
    """Gradients are summed in fp32, over the micro-batches and over the ranks."""

    def __init__(
        self,
        adam: torch.optim.AdamW,
        masters: dict[Tensor, Tensor],
        clip_norm: float,
        average: Callable[[list[Tensor]], None],
    ) -> None:
        """`masters` has the fp32 tensor that Adam updates for each parameter: itself, or a copy.

        `average` puts the mean over the ranks into each gradient.
        """
        self._adam, self.masters = adam, masters
        self._clip_norm, self._average = clip_norm, average
        self.param_groups = adam.param_groups
        self._copied = [one for one, master in masters.items() if one is not master]
        for parameter in self._copied:
            parameter.register_post_accumulate_grad_hook(partial(_add_to, masters[parameter]))

    @torch.no_grad()
    def step(self) -> None:
        gradients = []
        for master in self.masters.values():
            if master.grad is None:  # What a step does not use still decays.
                master.grad = torch.zeros_like(master)
            gradients.append(master.grad)
        self._average(gradients)
        self.norm = torch.nn.utils.get_total_norm(gradients)
        set_clip_and_skip(self._adam, self.norm, self._clip_norm)
        self._adam.step()
        if self._copied:
            torch._foreach_copy_(self._copied, [self.masters[one] for one in self._copied])

    def zero_grad(self) -> None:
        for parameter, master in self.masters.items():
            parameter.grad = master.grad = None


def _add_to(master: Tensor, parameter: Tensor) -> None:
    given, parameter.grad = parameter.grad, None
    assert given is not None
    master.grad = given.float() if master.grad is None else master.grad.add_(given)
