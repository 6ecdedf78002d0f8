"""The weights that an engine starts with, read a share at a time."""

from pathlib import Path

from torch import Tensor, nn

from speechlm.errors import UserError
from speechlm.train.on_disk import evict
from speechlm.train.tensor_file import Spec, TensorFile


class StartingWeights:
    """A checkpoint's, and the model's own where there is none or it leaves out what is frozen."""

    def __init__(self, model: nn.Module, saved: Path | None) -> None:
        self._own = {name: parameter.data for name, parameter in model.named_parameters()}
        self._own |= model.state_dict()
        self._saved = None if saved is None else _fitting(model, TensorFile(saved))

    def spec(self, name: str) -> Spec:
        return Spec.of(self._own[name])

    def read(self, name: str, span: range) -> Tensor:
        """A copy of those elements of the flattened tensor."""
        if self._saved is not None and name in self._saved:
            return self._saved.read(name, span)
        values = self._own[name].flatten()[span.start : span.stop].to("cpu", copy=True)
        evict(self._own[name])
        return values

    def whole(self, name: str) -> Tensor:
        spec = self.spec(name)
        return self.read(name, range(spec.size)).view(spec.shape)


def _fitting(model: nn.Module, saved: TensorFile) -> TensorFile:
    own = model.state_dict()
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name in sorted(saved.keys() | trainable):
        shapes = [tuple(one[name].shape) if name in one else "absent" for one in (saved.specs, own)]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"{name} is {shapes[0]} in {saved.path} and {shapes[1]} in the model. Resume with "
                "the model that the run began with, or train in another directory."
            )
    return saved
