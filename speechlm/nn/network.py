"""What the trainer, a pipeline and the export need of a model of any family."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache

from speechlm.config import Config
from speechlm.config.model import LoraConfig, family_of
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.data.packing import Packed
from speechlm.errors import UserError
from speechlm.nn.cpu.linear import use_cpu_linear
from speechlm.nn.dropout import DRAWN, Dropout, Site
from speechlm.nn.loss import StreamWeights, Sums, sum_losses
from speechlm.nn.scores import chunked_scores, count_chunks, joined, recomputed, token_scores
from speechlm.nn.sources import Sources
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.uploading import on_device

# What passes from one stage of a pipeline to the next.
State = tuple[Tensor, ...]
ByHead = dict[str, Tensor]
Weights = Mapping[str, Tensor]

# With `even_chunks`, any number of rows is cut into as many chunks as these would be.
USUAL_ROWS = 8192


class Network(nn.Module):
    """A family's subclass must give `build`, `layers`, `run_layers` and `head`."""

    EXPORTED_PREFIX = ""
    """Parameters lose it from their names in an export."""
    VOCABULARY_WEIGHTS: tuple[str, ...] = ()
    """How the names begin of the weights whose rows follow the vocabulary."""
    TASK_WEIGHTS: tuple[str, ...] = ()
    """And of those that a model has only if one of its tasks asks for them."""
    backbone: Any
    label_smoothing = 0.0
    """Like the family's penalty, it acts in training only."""
    precision = "fp32"
    """In which it decodes."""
    is_compiled = False
    even_chunks = False
    """Whether the heads are called equally often for any rows, as the ranks of ZeRO-3 must."""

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
        self.score: Callable[..., Tensor] = token_scores
        """A trainer may compile it, like the layers."""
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

    def run_layers(self, packed: Packed, span: range, state: State) -> State | ByHead:
        """The layers in `span`, after those that gave `state`.

        The first span also embeds, and takes no state. The last one returns, for each head, the
        hidden states of the rows that have a target.
        """
        raise NotImplementedError

    def head(self, name: str, hidden: Tensor) -> list[Tensor]:
        """(rows, streams, classes) logits, in pieces along the last axis."""
        raise NotImplementedError

    def logits(self, name: str, hidden: Tensor) -> Tensor:
        return joined(self.head(name, hidden))

    def target_logits(self, packed: Packed) -> ByHead:
        hidden = self.run_layers(packed, range(len(self.layers())), ())
        assert isinstance(hidden, dict)
        return {name: self.logits(name, rows) for name, rows in hidden.items()}

    def run(self, packed: Packed, span: range, state: State) -> State | ByHead:
        """Like `run_layers`, but the last span returns the `token_scores` of the targets."""
        output = self.run_layers(packed, span, state)
        if not isinstance(output, dict):
            return output
        # A head with no rows runs all the same: under ZeRO, every rank must use every parameter.
        return {name: self._scores(name, rows, packed) for name, rows in output.items()}

    def forward(self, packed: Packed) -> ByHead:
        scores = self.run(packed, range(len(self.layers())), ())
        assert isinstance(scores, dict)
        return scores

    def loss(self, scores: ByHead, packed: Packed, stream_weights: StreamWeights) -> Sums:
        """It uses no parameter, so that the last stage of a pipeline can compute it."""
        return sum_losses(scores, packed, stream_weights)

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
        linear = (name for name, one in modules.items() if isinstance(one, nn.Linear | Conv1D))
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        remedy = f"The linear ones are {known}."
        targets = {
            target: [one for name, one in modules.items() if f".{name}".endswith(f".{target}")]
            for target in config.targets
        }
        for target, found in targets.items():
            if not found:
                raise UserError(f"model.lora.targets: no layer is called {target!r}. {remedy}")
        for site in self._parts(Site):
            site.detach()
        try:
            peft.inject_adapter_in_model(settings, self.backbone)
        except ValueError as error:
            for target, found in targets.items():
                if any(f"module {one} " in str(error) for one in found):  # peft prints it whole.
                    raise UserError(
                        f"model.lora.targets: the layer {target!r} takes no adapter. {remedy}"
                    ) from None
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
                yield self.exported_name(name.replace(".base_layer", "")), tensor.contiguous()

    def exported_name(self, name: str) -> str:
        return name.removeprefix(self.EXPORTED_PREFIX)

    def load_exported(self, weights: Weights) -> None:
        own = {self.exported_name(name): t for name, t in self._own_tensors()}
        for name in sorted(own.keys() | weights.keys()):
            shapes = [tuple(one[name].shape) if name in one else "absent" for one in (weights, own)]
            if shapes[0] != shapes[1]:
                raise UserError(f"{name} is {shapes[0]} in the file and {shapes[1]} in the model")
            own[name].copy_(weights[name])

    def copy_vocabulary(self, was: Vocabulary, kept: set[str], old: Weights, new: Weights) -> None:
        """Fills `VOCABULARY_WEIGHTS` in `new` from a model that shares the tokenizers `kept`."""

    def tokenizer_of(self, weight: str) -> str | None:
        """The tokenizer for which alone a weight is there, if any."""
        return None

    def _scores(self, name: str, hidden: Tensor, packed: Packed) -> Tensor:
        if name not in packed.labels:  # The head of a family's second loss, which needs the logits.
            return self.logits(name, hidden)
        cells = on_device(packed.labels[name].cells, self.device)
        rows = USUAL_ROWS if self.even_chunks else len(cells)
        is_lean = self.is_compiled and hidden.element_size() == 2
        chunks = count_chunks(rows, cells.shape[1] * self.vocabulary.classes(name), is_lean)
        options: dict[str, Any] = {}
        if self.training:
            options = {"smoothing": self.label_smoothing, "penalty": self.family.penalty}
        head = partial(self.head, name)
        return chunked_scores(head, hidden, cells, chunks, self.score, **options)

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
    model = kind(config.model, vocabulary, code_vectors, config.tokenizers, Sources(architectures))
    model.label_smoothing = config.train.label_smoothing
    return model


def _recomputed(forward: Callable[..., Any], *given: Any, **options: Any) -> Any:
    drawn = dict(DRAWN)
    # XLM makes a cache unasked, and a second run would add to it.
    options = {key: None if isinstance(one, Cache) else one for key, one in options.items()}

    def run(*arguments: Any) -> Any:
        # In a pipeline, later micro-batches have drawn theirs before this one's backward pass.
        DRAWN.update(drawn)
        return forward(*arguments, **options)

    return recomputed(run, *given)
