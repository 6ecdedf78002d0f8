"""Refusing a pretrained model before any work is done, from its config alone."""

from typing import Any

import torch

from speechlm.config import Config, ModelConfig
from speechlm.config.model import family_of
from speechlm.config.schema import BadSetting
from speechlm.data.packing import Packed, pack
from speechlm.nn.backbones import text_settings
from speechlm.nn.cuts import cut_layers
from speechlm.nn.miniature import some_ids, working_miniature
from speechlm.nn.network import Network
from speechlm.nn.precision import settled_precision
from speechlm.nn.sources import Sources, backbone_config
from speechlm.nn.spans import check_cut
from speechlm.sequence.builder import Target, TokenSequence
from speechlm.sequence.task import tokenizers_of_tasks
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.base import TokenSpace
from speechlm.tokenizers.pretrained import quiet

# Our names for the sizes of a new Llama, and transformers'.
SIZES = {
    "hidden_size": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "feed_forward_size": "intermediate_size",
}


def check_model(config: Config) -> None:
    """Raises what stage 5 would, by building the network on a miniature of its backbone."""
    model, stages = config.model, config.train.pipeline_stages
    hf_config = backbone_config(model)
    settings = text_settings(hf_config)
    for ours, theirs in SIZES.items():
        value = getattr(model, ours)
        if value not in (getattr(ModelConfig, ours), settings.get(theirs)):
            raise BadSetting(
                ("model", ours), f"is {value}, but {model.pretrained} has its own size. Remove it."
            )
    with quiet():
        if (backbone := working_miniature(hf_config, model)) is None:  # Stage 5 tries it whole.
            cut_layers(settings.get("num_hidden_layers") or stages, stages)
            return
        network = network_over(backbone, model, is_native=_reads_own_text(config))
        settled_precision(network, config.train.precision, has_bf16=False)
        kind = network.backbone.config.model_type
        # SqueezeBERT's layers, for one, return a dict.
        if model.dropout and _runs(network.eval()) and not _runs(network.train()):
            raise BadSetting(
                ("model", "dropout"), f"cannot act on the layers of a {kind} model. Set it to 0."
            )
        if model.lora is not None:
            network.add_lora(model.lora)
            if not _runs(network):  # Llama 4's router is a linear layer that returns a pair.
                raise BadSetting(
                    ("model", "lora", "targets"),
                    f"covers a layer of a {kind} model that cannot be adapted. "
                    "Name the layers, as in [q_proj, v_proj].",
                )
        spans = cut_layers(len(network.layers()), stages)
        if stages > 1 and (example := _example(network)):
            check_cut(network, spans, example)


def _reads_own_text(config: Config) -> bool:
    """A classifier of clips, for one, has no use for the backbone's tokenizer."""
    used = tokenizers_of_tasks(config)
    used.update("text" for task in config.tasks.values() if task.instruction)
    return config.native_tokenizer in used


def _example(network: Network) -> Packed | None:
    """None for an encoder-decoder, which text alone does not run."""
    if network.backbone.config.is_encoder_decoder:
        return None
    text = some_ids(network.backbone).numpy()[:, None]
    sequence = TokenSequence([network.vocabulary.rows("text", text)], [Target("text", 0, text)])
    return pack([sequence], network.vocabulary)


@torch.no_grad()
def _runs(network: Network) -> bool:
    if example := _example(network):
        try:
            network(example)
        except Exception:
            return False
    return True


def network_over(backbone: Any, config: ModelConfig, *, is_native: bool = True) -> Network:
    """For text alone."""
    tokens = len(backbone.get_input_embeddings().weight)
    limit = max(text_settings(backbone.config).get("max_position_embeddings") or 0, 0)
    spaces = {
        "text": TokenSpace(modality="text", streams=1, codebook_size=tokens, max_frames=limit)
    }
    native = "text" if is_native else None
    vocabulary = Vocabulary(["textlm"], spaces, ["text"], config.stream_pattern, native=native)
    return family_of(config).network_class()(config, vocabulary, sources=_Given(backbone))


class _Given(Sources):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self._backbone = backbone

    def backbone(self, config: ModelConfig) -> Any:
        return self._backbone
