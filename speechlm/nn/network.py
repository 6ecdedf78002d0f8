"""What the trainer, a pipeline and the export need of a model of any family."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from speechlm.config import Config, TrainConfig
from speechlm.config.model import LoraConfig, family_of
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.data.packing import Packed
from speechlm.errors import UserError
from speechlm.nn.cpu.linear import use_cpu_linear
from speechlm.nn.dropout import DRAWN, Dropout, Site
from speechlm.nn.loss import StreamWeights, Sums, add_at_targets, sum_losses
from speechlm.nn.sources import Sources
from speechlm.sequence.vocabulary import Vocabulary

# What passes from one stage of a pipeline to the next.
State = tuple[Tensor, ...]
Logits = dict[str, Tensor]
Weights = Mapping[str, Tensor]


def on_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Without waiting for the device."""
    return tensor.to(device, non_blocking=True).to(dtype or tensor.dtype)


class Network(nn.Module):
    """A family's subclass must give `build`, `layers` and `run`."""

    EXPORTED_PREFIX = ""
    """Parameters lose it from their names in an export."""
    VOCABULARY_WEIGHTS: tuple[str, ...] = ()
    """How the names begin of the weights whose rows follow the vocabulary."""
    backbone: Any

    def __init__(
        self,
        config: Any,
        vocabulary: Vocabulary,
        code_vectors: Mapping[str, np.ndarray] | None = None,
        tokenizers: Mapping[str, TokenizerConfig] | None = None,
        sources: Sources | None = None,
    ) -> None:
        """`config` is the `model:` section."""
        super().__init__()
        self.config, self.family, self.vocabulary = config, family_of(config), vocabulary
        self.code_vectors, self.tokenizers = code_vectors or {}, tokenizers or {}
        self.sources = sources or Sources()
        self.architectures = self.sources.architectures
        """What rebuilds its pretrained parts without their source."""
        self.register_buffer("_anchor", torch.zeros(0), persistent=False)
        self.build()
        use_cpu_linear(self)
        self.train()

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def train(self, mode: bool = True) -> "Network":
        """transformers' modules never enter their training mode.

        Their dropout, layer drop, masking and router noise would come from the device's generator.
        """
        super().train(False)
        self.training = mode
        for dropout in self._parts(Dropout):
            dropout.train(mode)
        return self

    def build(self) -> None:
        """Makes its modules. The pretrained ones come from `self.sources`."""
        raise NotImplementedError

    def layers(self) -> list[nn.Module]:
        """The transformer layers, in the order in which they run."""
        raise NotImplementedError

    def run(self, packed: Packed, span: range, state: State) -> State | Logits:
        """The layers in `span`, after those that gave `state`.

        The first span also embeds, and takes no state; the last one returns the logits.
        """
        raise NotImplementedError

    def forward(self, packed: Packed) -> Logits:
        """By tokenizer, (rows, streams, classes) logits, only for the rows that have a target."""
        logits = self.run(packed, range(len(self.layers())), ())
        assert isinstance(logits, dict)
        return logits

    def loss(
        self,
        logits: Logits,
        packed: Packed,
        stream_weights: StreamWeights,
        label_smoothing: float = 0.0,
    ) -> Sums:
        """It uses no parameter, so that the last stage of a pipeline can compute it."""
        return sum_losses(logits, packed, stream_weights, label_smoothing)

    def training_loss(self, logits: Logits, packed: Packed, settings: TrainConfig) -> Sums:
        """With what validation leaves out: label smoothing, and the family's penalty."""
        sums = self.loss(logits, packed, settings.stream_weights, settings.label_smoothing)
        for name, labels in packed.labels.items():
            if (penalty := self.family.penalty(logits[name])) is not None:
                weights = settings.stream_weights.get(name)
                sums = sums._replace(loss=add_at_targets(sums.loss, penalty, labels, weights))
        return sums

    def new_parameters(self) -> list[nn.Parameter]:
        """Those that no published model brings, and that take `train.new_lr`."""
        published = {one for part in self.published_parts() for one in part.parameters()}
        return [parameter for parameter in self.parameters() if parameter not in published]

    def published_parts(self) -> list[nn.Module]:
        return [self.backbone] if self.config.pretrained else []

    def checkpoint_activations(self) -> None:
        for layer in self.layers():
            layer.forward = partial(_recomputed, layer.forward)

    def add_lora(self, config: LoraConfig) -> None:
        """Freezes the backbone."""
        import peft
        from transformers.pytorch_utils import Conv1D

        settings = peft.LoraConfig(
            r=config.rank,
            lora_alpha=config.alpha,
            target_modules=list(config.targets) or "all-linear",
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in self.backbone.modules()),
        )
        modules = dict(self.backbone.named_modules())
        for target in config.targets:
            if not any(f".{name}".endswith(f".{target}") for name in modules):
                linear = (n for n, m in modules.items() if isinstance(m, nn.Linear | Conv1D))
                known = sorted({name.rpartition(".")[2] for name in linear})
                raise UserError(
                    f"model.lora.targets: no layer is called {target!r}. "
                    f"The linear ones are {', '.join(known)}."
                )
        for site in self._parts(Site):
            site.detach()
        try:
            peft.inject_adapter_in_model(settings, self.backbone)
        except ValueError as error:
            raise UserError(f"model.lora: {str(error).splitlines()[0]}") from None
        named = list(self.backbone.named_parameters(remove_duplicate=False))
        for _, weight in self._adapted():
            holders = [name for name, parameter in named if parameter is weight]
            # A layer that runs several times has several names too, and one adapter for them all.
            if len({self.backbone.get_submodule(name.rpartition(".")[0]) for name in holders}) > 1:
                tied = " and ".join(name.replace(".base_layer", "") for name in holders[:2])
                raise UserError(
                    f"model.lora.targets: {tied} are one tensor, so an export would merge the "
                    "adapter of one into both. Name other layers."
                )
        use_cpu_linear(self)
        for site in self._parts(Site):  # Now after the adapters.
            site.attach()
        self.train(self.training)

    def exported_weights(self) -> dict[str, Tensor]:
        return dict(self.exported_tensors())

    @torch.no_grad()
    def exported_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor once, with any adapter merged as its turn comes."""
        names = {parameter: name for name, parameter in self.named_parameters()}
        adapters = {names[parameter]: adapter for adapter, parameter in self._adapted()}
        for name, tensor in self._own_tensors():
            if name in adapters:
                tensor = tensor + adapters[name].get_delta_weight("default")
            if ".lora_" not in name:
                exported = name.replace(".base_layer", "").removeprefix(self.EXPORTED_PREFIX)
                yield exported, tensor.contiguous()

    def load_exported(self, weights: Weights) -> None:
        own = {name.removeprefix(self.EXPORTED_PREFIX): t for name, t in self._own_tensors()}
        for name in sorted(own.keys() | weights.keys()):
            shapes = [tuple(one[name].shape) if name in one else "absent" for one in (weights, own)]
            if shapes[0] != shapes[1]:
                raise UserError(f"{name} is {shapes[0]} in the file and {shapes[1]} in the model")
            own[name].copy_(weights[name])

    def copy_vocabulary(self, was: Vocabulary, kept: set[str], old: Weights, new: Weights) -> None:
        """Fills `VOCABULARY_WEIGHTS` in `new` from a model that shares the tokenizers `kept`."""

    def tokenizer_of(self, weight: str) -> str | None:
        """The tokenizer for whose input alone a weight is there, if any."""
        return None

    def _adapted(self) -> list[tuple[Any, nn.Parameter]]:
        """Each adapter, with the weight that it changes. Experts' weights have other names."""
        return [
            (one, getattr(one.get_base_layer(), getattr(one, "parameter_name", "weight")))
            for one in self._parts(nn.Module)
            if hasattr(one, "get_delta_weight")
        ]

    def _parts(self, kind: type) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, kind)]

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        """The state, without the second names of tied weights."""
        first_names = {id(t): n for n, t in reversed(self.state_dict(keep_vars=True).items())}
        state = self.state_dict()
        return [(name, state[name]) for name in first_names.values()]


def build_network(
    config: Config,
    vocabulary: Vocabulary,
    code_vectors: Mapping[str, np.ndarray] | None = None,
    architectures: dict[str, Any] | None = None,
) -> Network:
    """With an export's `architectures`, nothing is fetched, and its weights must be loaded."""
    kind = family_of(config.model).network_class()
    return kind(config.model, vocabulary, code_vectors, config.tokenizers, Sources(architectures))


def _recomputed(forward: Callable[..., Any], *given: Any, **options: Any) -> Any:
    drawn = dict(DRAWN)

    def run(*arguments: Any) -> Any:
        # In a pipeline, later micro-batches have drawn theirs before this one's backward pass.
        DRAWN.update(drawn)
        return forward(*arguments, **options)

    # ZeRO-3 has released a layer's weights by the time their shapes would be compared.
    return checkpoint(
        run, *given, use_reentrant=False, determinism_check="none", preserve_rng_state=False
    )
