"""A head for dMel that knows the order of the levels."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

# A new head expects the middle level, give or take this share of them all.
SPREAD = 1 / 6
# A new head seldom ends, as the speech does.
END_LOGIT = -5


class LevelHead(nn.Module):
    """Each stream's levels follow a bell curve, so the likeliest one is also the mean.

    A logit of its own for each level would learn each from the few frames that have just that one,
    and the likeliest would jump about from channel to channel.
    """

    def __init__(self, width: int, streams: int, levels: int) -> None:
        super().__init__()
        self._width, self._levels = width, levels
        self.weight = nn.Parameter(torch.zeros(3 * streams, width))

    def forward(self, hidden: Tensor) -> Tensor:
        """(rows, streams, levels + 1) logits. The last is the end's.

        After its hidden state, a row may have a copied level for each stream.
        """
        hidden, copied = hidden.tensor_split([self._width], dim=1)
        mean, sharpness, end = linear(hidden, self.weight).float().unflatten(1, (-1, 3)).split(1, 2)
        if copied.shape[1]:
            mean = mean + copied[..., None]
        levels = torch.linspace(-0.5 / SPREAD, 0.5 / SPREAD, self._levels, device=hidden.device)
        distances = (levels - mean) * softplus(sharpness + 0.5)
        return torch.cat([-0.5 * distances**2, end + END_LOGIT], dim=2)
