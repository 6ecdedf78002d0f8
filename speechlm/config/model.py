"""The `model:` section."""

from dataclasses import dataclass
from typing import Literal

from speechlm.config.schema import BadSetting, setting


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """Train low-rank adapters in place of the backbone. Stage 6 merges them into it."""

    rank: int = setting(8, low=1)
    """Of each adapter."""
    alpha: float = setting(16.0, low=1e-6)
    """An adapter's output is scaled by `alpha / rank`."""
    targets: tuple[str, ...] = ()
    """Names of layers, such as `q_proj`. Unset: every linear layer but the head."""


@dataclass(frozen=True, kw_only=True)
class WhisperConfig:
    """For the family `whisper`."""

    language: str | None = None
    """A code such as `en`. Unset: read from utt2lang in training, and identified in decoding."""
    language_weight: float = setting(1.0, low=0)
    """Loss weight of the language token, where each token of the text has 1."""
    trim: bool = False
    """Encode each utterance at its own length, not padded to 30 s. Needs fine-tuning."""
    translate_tasks: tuple[str, ...] = ("st",)
    """The tasks for which Whisper is asked to translate. In the others it transcribes."""


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The network, and how sequences are laid out for it."""

    family: Literal["causal_lm", "masked_lm", "whisper"] = "causal_lm"
    """The last two need `pretrained`."""
    pretrained: str | None = None
    """A transformers model, by hub name or folder. Unset: a new Llama of the four sizes below."""
    hidden_size: int = setting(128, low=2)
    """Width of the model."""
    layers: int = setting(4, low=1)
    """Transformer layers."""
    heads: int = setting(4, low=1)
    """Attention heads."""
    feed_forward_size: int | None = setting(None, low=1)
    """Unset: three times `hidden_size`."""
    dropout: float = setting(0.0, low=0, high=0.9)
    """On embeddings and residual branches. It replaces a pretrained model's own."""
    max_length: int = setting(2048, low=4)
    """The context, in positions. Longer examples are listed and left out of training."""
    stream_pattern: Literal["delay", "parallel"] = "delay"
    """`delay` predicts stream n of a frame n positions after stream 0; `parallel`, all at once."""
    bidirectional_conditions: bool = False
    """Every position of the conditions attends to all of them, later ones too."""
    ctc_weight: float = setting(0.0, low=0, high=0.99)
    """Share of the loss that goes to CTC on the input audio's positions, where text follows."""
    mask_share: float = setting(0.3, low=1e-3, high=1)
    """For the family `masked_lm`: the share of the target that is masked."""
    projector_size: int | None = setting(None, low=1)
    """Inner width of the projector after an `encoder` tokenizer. Unset: the model's width."""
    convolution_blocks: int = setting(3, low=0)
    """Convolutions over time after a `log_mel` tokenizer."""
    lora: LoraConfig | None = None
    whisper: WhisperConfig = WhisperConfig()

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.heads):
            raise BadSetting(
                ("heads",),
                f"is {self.heads}; hidden_size ({self.hidden_size}) must be an even multiple.",
            )
        if self.family != "causal_lm":
            if self.pretrained is None:
                raise BadSetting(("family",), f"is {self.family}; name a model in `pretrained`.")
            for key in ("bidirectional_conditions", "ctc_weight"):
                if getattr(self, key):
                    raise BadSetting((key,), "is for the family causal_lm; remove it.")
        if self.family != "whisper" and self.whisper != WhisperConfig():
            raise BadSetting(("whisper",), "needs `family: whisper` beside it.")

    @property
    def stores_frozen_weights(self) -> bool:
        """Otherwise checkpoints hold only what trains, and the rest comes from its source."""
        return self.pretrained is None and self.lora is None

    @property
    def auxiliary_loss(self) -> str | None:
        """What the logs call the second loss, if there is one."""
        return "language" if self.family == "whisper" else "ctc" if self.ctc_weight else None
