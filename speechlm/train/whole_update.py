"""The update without ZeRO, which clips and skips without asking the device for anything."""

import torch
from torch import Tensor, nn


class WholeUpdate:
    """Stands in for DeepSpeed's optimizer.

    That one writes a NaN into fp32 weights, and in bf16 waits for the device at every parameter.
    """

    def __init__(self, adam: torch.optim.AdamW, masters: dict[Tensor, Tensor], clip_norm: float):
        """`masters` has the fp32 tensor that Adam updates for each parameter: itself, or a copy."""
        self._adam, self._masters, self._clip_norm = adam, masters, clip_norm
        self.param_groups = adam.param_groups

    @torch.no_grad()
    def step(self) -> None:
        gradients = []
        for parameter, master in self._masters.items():
            # What a step does not use still decays.
            given = parameter.grad
            master.grad = torch.zeros_like(master) if given is None else given.float()
            gradients.append(master.grad)
        # DeepSpeed's engine reads this name.
        self._global_grad_norm = norm = nn.utils.get_total_norm(gradients)
        # The fused kernel divides by the first, and does nothing if the second is 1.
        excess = ((norm + 1e-6) / self._clip_norm).clamp(min=1) if self._clip_norm else None
        vars(self._adam).update(grad_scale=excess, found_inf=(~norm.isfinite()).float())
        self._adam.step()
        for parameter, master in self._masters.items():
            if parameter is not master:
                parameter.copy_(master)

    def zero_grad(self) -> None:
        for parameter, master in self._masters.items():
            parameter.grad = master.grad = None
