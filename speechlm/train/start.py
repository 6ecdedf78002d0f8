"""The model as training starts: its weights, its adapters, and which parameters train."""

import fnmatch
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.initialization import no_init_weights

from speechlm.config import Config
from speechlm.data.dataset import TrainingData
from speechlm.errors import UserError, suggest
from speechlm.nn.network import Network, build_network
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.train.adapting import initialise_from
from speechlm.train.checkpoints import WEIGHTS, Checkpoints
from speechlm.train.on_disk import evict, parameters_in
from speechlm.train.optimization import mark_new
from speechlm.train.tensor_file import FilePlan, Share, Spec, TensorFile


def starting_model(
    config: Config, data: TrainingData, digests: Mapping[str, str], *, resuming: bool = False
) -> Network:
    torch.manual_seed(config.seed)
    model = build_network(config, data.vocabulary, data.code_vectors)
    # A checkpoint that holds every weight does without the experiment that it came from.
    if config.train.init_from and not (resuming and config.model.stores_frozen_weights):
        initialise_from(model, Path(config.train.init_from), digests, resuming=resuming)
    _add_adapters(model, config)
    freeze(model, config.train.freeze)
    return model


def empty_model(config: Config, vocabulary: Vocabulary, architectures: dict[str, Any]) -> Network:
    """Like the starting model, but its weights are never written, and so take no memory."""
    with no_init_weights():
        model = build_network(config, vocabulary, architectures=architectures)
        _add_adapters(model, config)
    return model


def _add_adapters(model: Network, config: Config) -> None:
    mark_new(model.new_parameters())
    if config.model.lora is not None:
        model.add_lora(config.model.lora)


@torch.no_grad()
def averaged_model(
    config: Config,
    data: TrainingData,
    digests: Mapping[str, str],
    checkpoints: Checkpoints,
    steps: Sequence[int],
    scratch: Path,
    unsaved: Mapping[str, torch.Tensor] | None = None,
) -> tuple[TensorFile, dict[str, Any]]:
    """The weights to export, in a file in `scratch`, and `Network.architectures`.

    Adapters are merged, then averaged. One tensor at a time is in memory.
    `unsaved` weights, as a checkpoint would hold them, take the place of `steps`.
    """
    saved = [unsaved] if unsaved else [TensorFile(checkpoints.weights(step)) for step in steps]
    with parameters_in(scratch):
        model = starting_model(config, data, digests, resuming=True)
        if not unsaved:
            check_frozen(model, config, checkpoints.read_state(steps[0]).frozen_digest)
        specs = {name: Spec.of(tensor) for name, tensor in model.exported_tensors()}
        plan, path = FilePlan(specs, {"format": "pt"}), scratch / WEIGHTS
        plan.create(path)
        own, mean = model.state_dict(), TensorFile(path)
        for count, weights in enumerate(saved, 1):
            for name in weights.keys() & own.keys():
                own[name].copy_(weights[name])
            plan.write(path, _next_mean(mean, model, count))
    return mean, model.architectures


def _next_mean(mean: TensorFile, model: Network, count: int) -> Iterator[tuple[str, Share]]:
    """With the model as the last of `count`."""
    for name, tensor in model.exported_tensors():
        if count == 1:
            yield name, Share(Spec.of(tensor), 0, tensor.flatten().clone())
        elif tensor.is_floating_point():
            yield name, Share(Spec.of(tensor), 0, mean[name].lerp_(tensor, 1 / count).flatten())


def frozen_digest(model: Network, config: Config) -> str:
    """Of the weights that checkpoints leave out; empty if there are none."""
    frozen = [p for p in model.parameters() if not p.requires_grad]
    if config.model.stores_frozen_weights or not frozen:
        return ""
    content = hashlib.sha256()
    # Not the new parts: seeded noise may differ in its last bits on another machine.
    for parameter in model.backbone.parameters():
        if not parameter.requires_grad and (config.model.pretrained or config.train.init_from):
            content.update(parameter.detach().contiguous().numpy().data)
            evict(parameter)
    return content.hexdigest()[:16]


def check_frozen(model: Network, config: Config, saved_digest: str) -> None:
    if frozen_digest(model, config) != saved_digest:
        raise UserError(
            f"the weights of {config.train.init_from or config.model.pretrained} have changed "
            "since training began, and the checkpoints hold only what trains. Restore that "
            "model, or train again under another --tag."
        )


def freeze(model: torch.nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        names = fnmatch.filter(parameters, pattern) + fnmatch.filter(parameters, f"{pattern}.*")
        if not names:
            raise UserError(
                f"train.freeze: no parameter matches {pattern!r}. {suggest(pattern, parameters)}"
            )
        for name in names:
            parameters[name].requires_grad = False
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("train.freeze matches every parameter; leave some to train.")
