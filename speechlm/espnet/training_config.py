"""ESPnet's training YAML as a speechlm config. A key that changes the result is never dropped."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.espnet import trainers
from speechlm.espnet.source import Settings, Source, is_within, put

logger = logging.getLogger(__name__)

MARKS = "job_type", "data_loading", "multimodal_io", "preprocessor", "trainer"

_CODEC, _ENCODER = "multimodal_io.discrete_audio.", "multimodal_io.continuous_audio."
_CODEC_TYPES = {"ESPnet": "espnet_codec", "Xcodec": "codec"}
_CONF = "model.model_conf."
_TAG, _FREEZE = "model.model_hf_tag", "trainer.freeze_param"
_ENCODER_WEIGHTS = "multimodal_io_dict.continuous_audio"

# ESPnet ignores them too, or they decide only how fast it is and how weights are first read.
WITHOUT_EFFECT = (
    "vocab_intervals",
    *(f"data_loading.{key}" for key in ("batchfy_method", "num_workers", "seed")),
    *(f"data_loading.{key}" for key in ("save_loader_state", "sequential_load")),
    *(_ENCODER + key for key in ("attn_implementation", "dtype")),
    *(_CONF + key for key in ("attn_implementation", "dtype", "torch_dtype", "use_cache")),
    *(_CONF + key for key in ("compile_transformer_body", "max_loss_interval")),
    *(_CONF + key for key in ("low_cpu_mem_usage", "trust_remote_code")),
)


class Translation(Settings):
    """`plain` is a speechlm config; `places` tells which line gave each of its values."""

    def __init__(self, path: Path, ranks: int, kept_defaults: Collection[str] = ()) -> None:
        """`kept_defaults` are the keys for which a run has begun with speechlm's default."""
        super().__init__(kept_defaults)
        self.deepspeed_rest: dict[str, Any] = {}
        """What the DeepSpeed JSON holds beyond what became settings."""
        self._refusals: list[str] = []
        source = Source(path, self._refusals)
        source.require("job_type", "speechlm", "Only speechlm jobs can be run.")
        self.copy(source, "seed", "seed")
        frozen = source.take(_FREEZE, [])
        self._frozen = [str(name) for name in (frozen if isinstance(frozen, list) else [frozen])]
        self._model(source)
        self._audio(source)
        self._trainer(source, ranks)
        source.pass_over(*WITHOUT_EFFECT)
        source.refuse_unused()
        if self._refusals:
            raise UserError(
                "these settings would not be obeyed, so nothing is trained:\n  "
                + "\n  ".join(self._refusals)
                + "\nChange or remove them. speechlm's own keys are KEY=VALUE arguments."
            )

    def freeze(self, is_pretrained: bool) -> list[str]:
        """`train.freeze`. A pretrained backbone has its head, and so one more level of names."""
        body = "backbone.model" if is_pretrained else "backbone"
        # ESPnet keeps the new tokens' rows in the backbone's own two tables. dMel's rows, though,
        # stand in for the adaptor, which is no part of its `model`.
        names = {
            "model": [body, *["embedding"] * ("audio" in self.plain["tokenizers"])],
            "model.embed_tokens": [f"{body}.embed_tokens"] * is_pretrained + ["embedding"],
            "lm_head": ["backbone.lm_head"] * is_pretrained + ["heads"],
            "adaptor": ["listeners.*.projector"],
            "adaptor.continuous_audio": ["listeners.*.projector"],
        }
        ours = []
        for name in self._frozen:
            if (module := name.removesuffix(".weight")) in names:
                ours += names[module]
            elif is_within(name, ["model"]):
                ours.append(body + name.removeprefix("model"))
            elif not is_within(name, ["multimodal_io_dict"]):  # `_audio` has seen to those.
                ours.append(name)
        return list(dict.fromkeys(ours))

    def _model(self, source: Source) -> None:
        source.require("model.model_choice", "parallel", "speechlm has only that of `parallel`.")
        self.set("model.pretrained", tag := source.take(_TAG), source.place(_TAG))
        self.copy(source, "model.activation_checkpointing", "train.activation_checkpointing")
        source.require(f"{_CONF}freeze_text_embeddings", False, "Use trainer.freeze_param.")
        key = "multimodal_io.text.tokenizer_name"
        if (name := source.take(key)) is not None and tag is None:
            self.set("tokenizers.text", {"type": "pretrained", "model": name}, source.place(key))
        elif name not in (None, tag):
            source.refuse(key, f"The backbone's embeddings go with its own tokenizer: name {tag}.")
        source.require("preprocessor.loss_region", "assistant", "Only `assistant` is possible.")

    def _audio(self, source: Source) -> None:
        self.copy(source, "preprocessor.audio_cfg", "augment.condition_dropout")
        source.require("preprocessor.audio_output", "discrete_audio", "Only tokens can be spoken.")
        inputs = {"discrete_audio": True, "continuous_audio": False}
        if source.choose("preprocessor.audio_input", inputs):
            source.pass_over(_ENCODER[:-1])
            self._codec(source, "audio")
        else:
            self._encoder(source)
            self._codec(source, "audio_output")

    def _encoder(self, source: Source) -> None:
        source.require(f"{_ENCODER}encoder_choice", "huggingface", "Name a transformers model.")
        if (tag := source.take(key := f"{_ENCODER}encoder_hf_model_tag")) is None:
            return
        is_frozen = is_within(_ENCODER_WEIGHTS, self._frozen)
        keys = {"type": "encoder", "model": tag, "trainable": not is_frozen}
        self.set("tokenizers.audio", keys, source.place(key))
        if not is_frozen and any(is_within(name, [_ENCODER_WEIGHTS]) for name in self._frozen):
            source.refuse(_FREEZE, "For part of the encoder, name listeners.audio_input.encoder...")

    def _codec(self, source: Source, name: str) -> None:
        tokenizer = f"tokenizers.{name}"
        if source.take(f"{_CODEC}ssl_choice") is not None:
            source.refuse(f"{_CODEC}ssl_choice", "There is no SSL stream beside a codec's.")
        source.pass_over(f"{_CODEC}ssl_hf_model_tag")
        if (kind := source.choose(f"{_CODEC}codec_choice", _CODEC_TYPES)) is None:
            self.set(f"{tokenizer}.type", "residual_mel")
        else:
            self.set(f"{tokenizer}.type", kind, source.place(f"{_CODEC}codec_choice"))
            self.copy(source, f"{_CODEC}codec_hf_model_tag", f"{tokenizer}.model")
            self.set("model.stream_pattern", "parallel")
        patterns = {True: "delay", False: "parallel"}
        self.set("model.stream_pattern", source.choose(f"{_CODEC}delay_interleave", patterns))
        self.copy(source, f"{_CODEC}codec_max_token_per_frame", f"{tokenizer}.streams")
        self.copy(source, f"{_CODEC}stream_weights", f"train.stream_weights.{name}")

    def _trainer(self, source: Source, ranks: int) -> None:
        last = source.take_count("trainer.max_step")
        if source.choose("trainer.type", {"deepspeed": False, "titan": True}):
            accumulation, per_step = trainers.from_titan(source, self, last), 1
        else:
            # This trainer counts micro-batches, `per_step` of which make an update.
            accumulation = per_step = self._deepspeed(source, ranks, last)
        interval = source.take_count("trainer.save_interval")
        counts = {"max_steps": last, "save_every": interval, "valid_every": interval}
        counts["log_every"] = source.take_count("trainer.log_interval")
        for key, count in counts.items():
            self.set(f"train.{key}", count and max(1, count // per_step))
        if batch := source.take_count("data_loading.batch_size"):
            self.set("train.micro_batch_tokens", batch)
            self.set("train.tokens_per_step", batch * accumulation * ranks)
            logger.info(
                f"train.tokens_per_step is {batch * accumulation * ranks} (batch_size x "
                "accumulation x ranks). Pass that to get the same run on another number of ranks."
            )

    def _deepspeed(self, yaml: Source, ranks: int, last_batch: int | None) -> int:
        if (name := yaml.take("trainer.deepspeed_config")) is None:
            return 1
        if not Path(str(name)).is_file():
            raise UserError(
                f"{yaml.place('trainer.deepspeed_config')}: there is no file {name}. "
                "The path starts at the working directory."
            )
        source = Source(Path(str(name)), self._refusals)
        accumulation = trainers.from_deepspeed(source, self, ranks, last_batch)
        for key, value in source.unused.items():
            put(self.deepspeed_rest, key, value)
        return accumulation
