"""The `augment:` section."""

from dataclasses import dataclass

from speechlm.config.schema import BadSetting, setting


@dataclass(frozen=True, kw_only=True)
class AugmentConfig:
    """Changes to the training data; the random ones are seeded by (seed, epoch, example)."""

    speeds: tuple[float, ...] = (1.0,)
    """Stage 4 tokenizes all training audio at each of these speeds; an epoch holds them all."""
    time_mask: float = setting(0.0, low=0, high=0.9)
    """Average share of the input audio's frames that are hidden."""
    time_mask_frames: int = setting(2, low=1)
    """Frames in each hidden span."""
    time_masks: int | None = setting(None, low=1, high=100, sparse=True)
    """Instead, as in SpecAugment: so many spans, of random widths up to both settings above."""
    time_warp: float = setting(0.0, low=0, high=0.9)
    """Largest change in local speed; the length stays."""
    channel_mask: float = setting(0.0, low=0, high=0.9)
    """Widest hidden band, as a share of mel channels: `dmel`, `log_mel`, a Whisper that trains."""
    channel_masks: int = setting(1, low=1, high=100, sparse=True)
    """The number of such bands."""
    mask_with_mean: bool = setting(False, sparse=True)
    """Hidden mel channels and frames take the clip's mean. Otherwise they are empty."""
    channel_shift: int = setting(0, low=0)
    """Largest move up or down, in mel channels. For the same inputs as `channel_mask`."""
    level_shift: int = setting(0, low=0)
    """`dmel` only: largest change of loudness, in levels."""
    equalize: float = setting(0.0, low=0, high=0.5, sparse=True)
    """`copy_voice` only: spread of a random filter on prompt and target, as a share of levels."""
    span_mask: float = setting(0.0, low=0, high=0.9, sparse=True)
    """Share of a target's tokens that a causal LM is not shown as context. All are predicted."""
    span_mask_tokens: float = setting(3.0, low=1, sparse=True)
    """Mean length of those spans."""
    span_mask_probability: float = setting(1.0, low=0, high=1, sparse=True)
    """Share of the examples that have them."""
    gain_db: float = setting(0.0, low=0, high=60, sparse=True)
    """Streaming only: largest change of loudness. Half as much tilts the spectrum."""
    hiss: float = setting(0.0, low=0, high=1, sparse=True)
    """Streaming only: share of the examples that get noise, 15 to 45 dB below the speech."""
    condition_dropout: float = setting(0.0, low=0, high=0.9)
    """Share of the speaking examples whose conditions, or voice, are hidden. For guidance."""

    def __post_init__(self) -> None:
        if not self.speeds or not all(0.5 <= speed <= 2 for speed in self.speeds):
            raise BadSetting(("speeds",), "must be numbers from 0.5 to 2, such as [0.9, 1, 1.1].")
        if self.time_masks and not self.time_mask:
            raise BadSetting(("time_masks",), "needs `time_mask`, the largest share of each: 0.1.")
        if self.channel_masks != 1 and not self.channel_mask:
            raise BadSetting(("channel_masks",), "needs `channel_mask`, the widest band: 0.3.")
