"""From what a user names, an export or a published model, to the decoder of its family."""

import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig

from speechlm.config.loading import build_config
from speechlm.config.sources import default_family
from speechlm.devices import computing_on, current_place
from speechlm.errors import UserError, reworded
from speechlm.models.decoder import Decoder
from speechlm.models.folder import WEIGHTS, ModelFolder, is_foreign
from speechlm.nn.network import Network, build_network
from speechlm.nn.precision import set_precision
from speechlm.registry import FAMILIES
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import TURN_END, Tokenizer
from speechlm.tokenizers.folder import train_tokenizer


def open_model(
    name: str, device: str | torch.device | None = None, precision: str | None = None
) -> Decoder:
    """With no `precision`, that of the model's `decode` settings."""
    with computing_on(current_place() if device is None else str(device)):
        if is_foreign(name):
            return _open_published(name, precision)
        return open_export(ModelFolder.open(Path(name)), precision)


def open_export(folder: ModelFolder, precision: str | None = None) -> Decoder:
    model = build_network(folder.config, folder.vocabulary, architectures=folder.architectures)
    try:
        model.load_exported(load_file(folder.directory / WEIGHTS))
    except (SafetensorError, UserError) as error:
        raise UserError(
            f"{folder.directory / WEIGHTS} is damaged ({error}). Copy or export it again."
        ) from None
    return decoder_for(folder, model, precision=precision)


def decoder_for(
    folder: ModelFolder,
    model: Network,
    tokenizers: dict[str, Tokenizer] | None = None,
    precision: str | None = None,
) -> Decoder:
    """Tokenizers that are not given are read from the folder."""
    wanted = precision or folder.config.decode.precision
    model.precision = set_precision(model, wanted, pretrained.compute_device())
    return model.family.decoder_class()(folder, model, tokenizers)


def _open_published(name: str, precision: str | None) -> Decoder:
    with reworded("this is neither an exported model nor a Whisper or an audio LLM: "):
        with pretrained.loading_source(name):
            kind = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
        family = FAMILIES[default_family(name)]
        if not family.published_tasks:
            raise UserError(f"{name} is a {kind} model. Train it first, as `model.pretrained`.")
    plain = {"model": {"pretrained": name}, "data": {"mix": list(family.published_tasks)}}
    config = build_config(plain, {}, (), Path(name))
    with tempfile.TemporaryDirectory() as scratch:
        tokenizers = {}
        for key, settings in config.tokenizers.items():
            (folder := Path(scratch, key)).mkdir()
            tokenizers[key] = train_tokenizer(key, settings, (), folder)
    spaces = {key: tokenizer.space for key, tokenizer in tokenizers.items()}
    vocabulary = Vocabulary(config.tasks, spaces, ["text"], "delay", native="text")
    if TURN_END in spaces["text"].specials:
        vocabulary.templated = vocabulary.tasks
    unbounded = {task: {"text": float(config.model.max_length)} for task in config.tasks}
    unexported = ModelFolder(Path(name), config, vocabulary, unbounded, {}, [])
    return decoder_for(unexported, build_network(config, vocabulary), tokenizers, precision)
