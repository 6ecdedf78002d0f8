"""From what a user names, an export or a published Whisper, to the decoder of its family."""

import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from speechlm.config.loading import build_config
from speechlm.devices import computing_on, current_place
from speechlm.errors import UserError
from speechlm.generate.decoder import CausalDecoder, Decoder
from speechlm.models.families import build_network
from speechlm.models.folder import WEIGHTS, ModelFolder, is_foreign
from speechlm.models.masked_lm.decoder import MaskedDecoder
from speechlm.models.whisper.decoder import WhisperDecoder
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.store import train_tokenizer

Device = str | torch.device | None

DECODERS: dict[str, type[Decoder]] = {
    "causal_lm": CausalDecoder,
    "masked_lm": MaskedDecoder,
    "whisper": WhisperDecoder,
}


def open_model(name: str, device: Device = None) -> Decoder:
    with computing_on(current_place() if device is None else str(device)):
        if is_foreign(name):
            return _published_whisper(name)
        return open_export(ModelFolder.open(Path(name)))


def open_export(folder: ModelFolder) -> Decoder:
    model = build_network(folder.config, folder.vocabulary, architectures=folder.architectures)
    try:
        model.load_exported(load_file(folder.directory / WEIGHTS))
    except (SafetensorError, UserError) as error:
        raise UserError(
            f"{folder.directory / WEIGHTS} is damaged ({error}). Copy or export it again."
        ) from None
    return DECODERS[folder.config.model.family](folder, model.to(pretrained.compute_device()))


def _published_whisper(name: str) -> Decoder:
    try:
        with pretrained.loading_source(name):
            pretrained.source_config(name, ["whisper"])
    except UserError as error:
        raise UserError(f"this is neither an exported model nor a Whisper: {error}") from None
    plain = {"model": {"family": "whisper", "pretrained": name}, "data": {"mix": ["asr", "st"]}}
    config = build_config(plain, {}, (), Path(name))
    with tempfile.TemporaryDirectory() as scratch:
        tokenizers = {}
        for key, settings in config.tokenizers.items():
            (folder := Path(scratch, key)).mkdir()
            tokenizers[key] = train_tokenizer(key, settings, (), folder)
    spaces = {key: tokenizer.space for key, tokenizer in tokenizers.items()}
    vocabulary = Vocabulary(config.tasks, spaces, ["text"], "delay", native="text")
    model = build_network(config, vocabulary).to(pretrained.compute_device())
    return WhisperDecoder(
        ModelFolder(Path(name), config, vocabulary, {}, {}, []), model, tokenizers
    )
