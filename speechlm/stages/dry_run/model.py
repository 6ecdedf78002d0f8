"""The network's sizes, from a copy on the meta device, which has shapes and no weights."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from speechlm.config import Config, TrainConfig
from speechlm.config.model import family_of
from speechlm.nn.cuts import cut_layers
from speechlm.nn.network import Network
from speechlm.nn.sources import Sources, backbone_config
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.common.speech_encoders import encoder_config
from speechlm.train.start import freeze

FP32 = 4
MOMENTS = 2 * FP32


def weightless_network(config: Config, vocabulary: Vocabulary) -> Network:
    """Built as from an export's description, and then with its adapters and what is frozen."""
    sources = Sources({})
    sources.architectures = defaultdict(dict)  # What only the weights can tell stays empty.
    if config.model.pretrained:
        sources.describe("backbone", backbone_config(config.model))
    for name in vocabulary.spaces:
        tokenizer: Any = config.tokenizers[name]
        if tokenizer.trains_encoder:
            sources.describe(f"encoder:{name}", encoder_config(tokenizer.model, tokenizer.layer))
    kind = family_of(config.model).network_class()
    with torch.device("meta"):
        network = kind(config.model, vocabulary, None, config.tokenizers, sources)
        if config.model.lora is not None:
            network.add_lora(config.model.lora)
    freeze(network, config.train.freeze)
    return network


def count(parameters: Iterable[torch.Tensor]) -> tuple[int, int]:
    """The numbers in all of them, and in those that train."""
    sizes = [(one.numel(), one.requires_grad) for one in parameters]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)


def checkpoint_bytes(network: Network) -> int:
    total, trainable = count(network.parameters())
    saved = total if network.config.stores_frozen_weights else trainable
    return FP32 * saved + MOMENTS * trainable


def export_bytes(network: Network) -> int:
    """Adapters are merged."""
    return FP32 * sum(p.numel() for name, p in network.named_parameters() if ".lora_" not in name)


def _number_bytes(train: TrainConfig) -> int:
    return FP32 if train.precision == "fp32" else 2


def state_bytes(network: Network, train: TrainConfig, ranks: int) -> float:
    """Weights, gradients and the optimizer's state, on the rank that holds most."""
    layers, stages = network.layers(), train.pipeline_stages
    # Without ZeRO, DeepSpeed runs neither a pipeline nor fp16.
    zero = max(train.zero_stage, stages > 1 or train.precision == "fp16")
    weights, gradients, optimizer = (ranks // stages if zero >= n else 1 for n in (3, 2, 1))
    has_masters = zero > 0 or train.precision != "fp32"
    in_layers = {one for layer in layers for one in layer.parameters()}
    outside = set(network.parameters()) - in_layers  # Such as embeddings, which two ends may share.

    def of_stage(span: range) -> float:
        total, trainable = count(outside.union(*(layers[n].parameters() for n in span)))
        each = FP32 / gradients + (FP32 * has_masters + MOMENTS) / optimizer
        return total * _number_bytes(train) / weights + trainable * each

    return max(map(of_stage, cut_layers(len(layers), stages)))


def activation_bytes(network: Network, train: TrainConfig) -> int:
    """For one position. The backward pass keeps about each matrix's input and output.

    A pipeline's first stage has its share of the layers, but as many micro-batches as stages.
    """

    def of_layer(layer: torch.nn.Module) -> int:
        own = (one for name, one in layer.named_parameters() if ".lora_" not in name)
        return sum(sum(one.shape[-2:]) for one in own if one.ndim > 1)

    numbers = list(map(of_layer, network.layers()))
    if train.activation_checkpointing:  # Each layer's input, and one layer in full.
        width = network.backbone.config.get_text_config().hidden_size
        numbers = [width * len(numbers), max(numbers)]
    return sum(numbers) * _number_bytes(train)
