"""The `model:` section."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from speechlm.config.schema import BadSetting, KeyPath, leaves, setting
from speechlm.registry import FAMILIES

# Earlier releases stored and hashed these for a model of any family. It is a stored format, so
# nothing is ever added or changed here.
ONCE_SHARED: dict[str, Any] = {
    "bidirectional_conditions": False,
    "ctc_weight": 0.0,
    "mask_share": 0.3,
    "whisper": {"language": None, "language_weight": 1.0, "trim": False, "translate_tasks": ["st"]},
}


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
class ModelConfig:
    """The network, and how sequences are laid out for it. Each family adds its own keys."""

    CHOSEN_BY: ClassVar[Any] = "family", FAMILIES
    family: str = "causal_lm"
    """`causal_lm`, `masked_lm`, `whisper`, `audio_llm` or a plug-in's. Unset: by `pretrained`."""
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
    stream_pattern: Literal["delay", "depth", "parallel"] = "delay"
    """How [the streams of a frame](tasks.md#streams) are predicted."""
    projector: Literal["relu", "voxtral"] = setting("relu", sparse=True)
    """`relu`: a norm, then two layers. `voxtral`: two with GELU and no bias, as Voxtral has."""
    projector_size: int | None = setting(None, low=1)
    """Inner width of the projector for a tokenizer such as `encoder`. Unset: the model's width."""
    convolution_blocks: int = setting(3, low=0)
    """Convolutions over time after a `log_mel` tokenizer."""
    lora: LoraConfig | None = None

    def __post_init__(self) -> None:
        if self.hidden_size % (2 * self.heads):
            raise BadSetting(
                ("heads",),
                f"is {self.heads}; hidden_size ({self.hidden_size}) must be an even multiple.",
            )

    @classmethod
    def own_keys(cls, plain: dict[str, Any], path: KeyPath) -> dict[str, Any]:
        """Without the keys of other families, which stored configs hold, unless they are set."""
        foreign = ONCE_SHARED.keys() - cls.key_names()
        # mask_share has always been ignored outside its family.
        for key in sorted((foreign & plain.keys()) - {"mask_share"}):
            unset = list(leaves(ONCE_SHARED[key]))
            if plain[key] and any(leaf not in unset for leaf in leaves(plain[key])):
                owner = next(name for name in FAMILIES if key in FAMILIES[name].Config.key_names())
                raise BadSetting((*path, key), f"is for the family {owner}; remove it.")
        return {key: value for key, value in plain.items() if key not in foreign}

    @classmethod
    def key_names(cls) -> set[str]:
        return {field.name for field in fields(cls)}

    @property
    def stores_frozen_weights(self) -> bool:
        """Otherwise checkpoints hold only what trains, and the rest comes from its source."""
        return self.pretrained is None and self.lora is None


def family_of(model: ModelConfig) -> Any:
    """Its `speechlm.models.family.Family`, of which the layers below models/ know no more."""
    return FAMILIES[model.family](model)
