"""Tokens from a neural codec that was trained with ESPnet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from speechlm.config.schema import BadSetting, setting
from speechlm.config.tokenizers import AudioConfig
from speechlm.registry import register
from speechlm.storage import write_text
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import Clips, TokenSpace
from speechlm.tokenizers.common.residual_codec import ResidualCodec

# Not FunCodec, for which ESPnet reports no usable frame length.
KINDS = ("soundstream", "encodec", "dac")
CONFIG = "config.yaml"
WEIGHTS = "generator.safetensors"


@dataclass(frozen=True, kw_only=True)
class EspnetCodecConfig(AudioConfig):
    """A neural codec through ESPnet's `AudioCoding`. Needs the `espnet` extra."""

    runs_network = True
    model: str
    """A model tag, a weights file, or a folder that holds its config.yaml and weights."""
    streams: int = setting(8, low=1)
    """How many of its codebooks to keep."""


@register("espnet_codec")
class EspnetCodecTokenizer(ResidualCodec):
    Config = EspnetCodecConfig

    def __init__(self, config: EspnetCodecConfig, directory: Path) -> None:
        from safetensors.torch import load_file

        self._device = pretrained.compute_device()
        # With no model file, since ESPnet reads only pickles.
        self._coder = _audio_coding()(directory / CONFIG, device=str(self._device))
        self._coder.codec.generator.load_state_dict(load_file(directory / WEIGHTS))
        del self._coder.codec.discriminator  # Large, and used only to train the codec.
        facts = self._coder.model.meta_info()
        self.sample_rate = int(facts["fs"])
        self._frame_samples = int(facts["frame_shift"])
        self.space = TokenSpace(
            modality="audio",
            streams=config.streams,
            codebook_size=int(facts["code_size_per_stream"][0]),
        )

    @classmethod
    def train(cls, config: EspnetCodecConfig, data: Clips, directory: Path) -> None:
        from safetensors.torch import save_file

        with pretrained.loading_source(config.model):
            coder = _source_coder(config.model)
        pretrained.check_kind(config.model, coder.train_args.codec, KINDS)
        # The rest of ESPnet's config describes its training run, and names files of that run.
        kept = {key: vars(coder.train_args)[key] for key in ("codec", "codec_conf", "model_conf")}
        write_text(directory / CONFIG, yaml.safe_dump({**kept, "use_preprocessor": False}))
        weights = coder.codec.generator.state_dict()
        save_file({key: value.contiguous() for key, value in weights.items()}, directory / WEIGHTS)
        cls(config, directory)._check_streams(config.model)

    def _codes(self, samples: Any) -> Any:
        return self._coder(samples, encode_only=True)["codes"].transpose(0, 1)

    def _sound(self, codes: Any) -> Any:
        return self._coder.decode(codes.transpose(0, 1))["resyn_audio"]


def _audio_coding() -> Any:
    from speechlm.extras import needs_extra

    with needs_extra("espnet"):
        from espnet2.bin.gan_codec_inference import AudioCoding
    return AudioCoding


def _source_coder(model: str) -> Any:
    import torch

    if not (path := Path(model)).exists():  # It is a tag.
        return _audio_coding().from_pretrained(model)
    found = sorted(path.glob("*.pth")) if path.is_dir() else [path]
    if len(found) != 1:
        raise BadSetting(
            ("model",),
            f"is {model!r}, a folder with {len(found)} .pth files. Give the path of the "
            f"checkpoint to use, with its {CONFIG} beside it.",
        )
    [checkpoint] = found
    coder = _audio_coding()(checkpoint.with_name(CONFIG), checkpoint)
    # ESPnet leaves the weights that a checkpoint lacks random, and says nothing.
    stored = torch.load(checkpoint, map_location="cpu", weights_only=True)
    stored = stored.get("module", stored.get("state_dict", stored))
    needed = coder.codec.generator.state_dict(prefix="codec.generator.")
    pretrained.check_complete(model, needed.keys() - stored.keys())
    return coder
