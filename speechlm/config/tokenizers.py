"""The settings of each kind of tokenizer, chosen by `type`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from speechlm.config.schema import BadSetting, setting


@dataclass(frozen=True, kw_only=True)
class _Base:
    MODALITY: ClassVar[str] = "text"
    """What it reads: `text`, `label` or `audio`."""
    CONTINUOUS: ClassVar[bool] = False
    """It gives floats, not tokens."""
    CAN_DECODE: ClassVar[bool] = True
    """False if it serves only as a model's input."""
    NEEDS_TRAINING_SET: ClassVar[bool] = True
    """False if it comes whole from a pretrained model."""
    IS_LANGUAGE: ClassVar[bool] = False
    """Its labels are Whisper's languages, which a model can predict where a set names none."""

    @property
    def keeps_time(self) -> bool:
        """Its frames are evenly spaced, as an aligned task needs."""
        return True

    @property
    def runs_network(self) -> bool:
        """Encoding is worth an accelerator."""
        return False

    @property
    def trains_encoder(self) -> bool:
        """It gives the input of a pretrained encoder that is trained as a part of the model."""
        return False

    @property
    def vocabulary_of(self) -> str | None:
        """The transformers model whose own token ids it gives."""
        return None


@dataclass(frozen=True, kw_only=True)
class SentencePieceConfig(_Base):
    """Text, as SentencePiece units."""

    MODALITY: ClassVar[str] = "text"
    type: Literal["sentencepiece"] = "sentencepiece"
    model_type: Literal["bpe", "unigram", "char", "word"] = "bpe"
    """The kind of unit."""
    vocab_size: int | None = setting(None, low=1)
    """Number of units. Unset: every word or letter, or as many as the text allows up to 500."""


@dataclass(frozen=True, kw_only=True)
class LabelConfig(_Base):
    """One token for each distinct value, such as a speaker's name."""

    MODALITY: ClassVar[str] = "label"
    type: Literal["label"] = "label"


@dataclass(frozen=True, kw_only=True)
class PretrainedTextConfig(_Base):
    """Text, by a transformers model's tokenizer. The default with `model.pretrained`."""

    MODALITY: ClassVar[str] = "text"
    NEEDS_TRAINING_SET = False
    type: Literal["pretrained"] = "pretrained"
    model: str
    """A hub name or a folder. It may be left out if it is `model.pretrained`."""
    lowercase: bool = False
    """Lower the text first: capitals take many more tokens."""
    lower_capitals: bool = setting(False, was=False)
    """Lower a text that is all in capitals, as LibriSpeech's are. On by default for Whisper."""

    @property
    def vocabulary_of(self) -> str:
        return self.model


@dataclass(frozen=True, kw_only=True)
class WhisperLanguageConfig(_Base):
    """Whisper's token for a language's code or English name. That family's `label` tokenizer."""

    MODALITY: ClassVar[str] = "label"
    NEEDS_TRAINING_SET = False
    IS_LANGUAGE = True
    type: Literal["whisper_language"] = "whisper_language"
    model: str
    """A hub name or a folder."""


@dataclass(frozen=True, kw_only=True)
class AudioConfig(_Base):
    MODALITY: ClassVar[str] = "audio"
    trim_silence: bool | None = setting(None, was=False)
    """Cut silence and steady noise from each end, and shorten long pauses. Unset: if it listens."""
    normalize_loudness: bool | None = setting(None, was=False)
    """Bring every clip to one level. Unset: if it listens."""


@dataclass(frozen=True, kw_only=True)
class MelConfig(AudioConfig):
    sample_rate: int = setting(16000, low=2000, high=192000)
    """Audio is resampled to this rate, in Hz."""
    channels: int = setting(80, low=2, high=512)
    """Mel channels."""
    frame_rate: int = setting(50, low=5, high=500)
    """Mel frames a second."""
    window_seconds: float = setting(0.04, low=0.005, high=1)
    """Length of the analysis window."""
    stack: int = setting(1, low=1, high=16)
    """Mel frames joined into one position of the sequence."""

    def __post_init__(self) -> None:
        if self.sample_rate % self.frame_rate:
            raise BadSetting(
                ("frame_rate",), f"is {self.frame_rate}; it must divide {self.sample_rate}."
            )


@dataclass(frozen=True, kw_only=True)
class DMelConfig(MelConfig):
    """Log-mel channels quantised to a few levels, one stream a channel (arXiv 2407.15835)."""

    type: Literal["dmel"] = "dmel"
    levels: int = setting(16, low=2, high=256)
    """Levels in each channel."""


@dataclass(frozen=True, kw_only=True)
class LogMelConfig(MelConfig):
    """Log-mel frames less the clip's mean, read by convolutions that train. For input only."""

    CONTINUOUS = True
    CAN_DECODE = False
    type: Literal["log_mel"] = "log_mel"


@dataclass(frozen=True, kw_only=True)
class ResidualMelConfig(MelConfig):
    """Residual k-means over log-mel frames; each stream quantises what the earlier ones left."""

    type: Literal["residual_mel"] = "residual_mel"
    streams: int = setting(4, low=1, high=64)
    """Number of codebooks."""
    codebook_size: int = setting(256, low=2, high=65536)
    """Entries in each codebook."""


@dataclass(frozen=True, kw_only=True)
class EncoderKMeansConfig(AudioConfig):
    """K-means over one layer of a pretrained speech encoder. For input only."""

    CAN_DECODE = False
    runs_network = True
    type: Literal["encoder_kmeans"] = "encoder_kmeans"
    model: str = "facebook/wav2vec2-base-960h"
    """A hub name or a folder."""
    layer: int = setting(6, low=0)
    """The hidden state to cluster; 0 is the input of the first transformer layer."""
    codebook_size: int = setting(500, low=2, high=65536)
    """Number of clusters."""
    deduplicate: bool = False
    """Collapse each run of equal tokens into one."""

    @property
    def keeps_time(self) -> bool:
        return not self.deduplicate


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(AudioConfig):
    """A speech encoder's continuous output, through a projector. For input only."""

    CONTINUOUS = True
    CAN_DECODE = False
    NEEDS_TRAINING_SET = False
    type: Literal["encoder"] = "encoder"
    model: str
    """A hub name or a folder: Whisper, wav2vec2, HuBERT or WavLM."""
    layer: int | None = setting(None, low=0)
    """Keep this many of its transformer layers. Unset: all."""
    stack: int = setting(1, low=1, high=64)
    """Frames joined into one position of the sequence."""
    trainable: bool = False
    """Train it with the model. Otherwise stage 4 stores its features, once."""
    trim: bool = False
    """Whisper's encoder only: each utterance at its own length, not padded to 30 s."""

    @property
    def runs_network(self) -> bool:
        return not self.trainable  # Otherwise stage 4 stores only its input.

    @property
    def trains_encoder(self) -> bool:
        return self.trainable


@dataclass(frozen=True, kw_only=True)
class CodecConfig(AudioConfig):
    """A neural codec from transformers: EnCodec, DAC, Mimi or X-codec."""

    runs_network = True
    type: Literal["codec"] = "codec"
    model: str
    """A hub name or a folder."""
    streams: int = setting(8, low=1)
    """How many of its codebooks to keep."""


@dataclass(frozen=True, kw_only=True)
class EspnetCodecConfig(AudioConfig):
    """A neural codec through ESPnet's `AudioCoding`. Needs the `espnet` extra."""

    runs_network = True
    type: Literal["espnet_codec"] = "espnet_codec"
    model: str
    """A model tag, a weights file, or a folder that holds its config.yaml and weights."""
    streams: int = setting(8, low=1)
    """How many of its codebooks to keep."""


# They give floats, not tokens.
CONTINUOUS_TYPES = ("encoder", "log_mel")
# They come whole from a pretrained model, and need no training data.
PRETRAINED_TYPES = ("pretrained", "whisper_language", "encoder")

TokenizerConfig = (
    SentencePieceConfig
    | PretrainedTextConfig
    | LabelConfig
    | WhisperLanguageConfig
    | DMelConfig
    | LogMelConfig
    | ResidualMelConfig
    | EncoderKMeansConfig
    | EncoderConfig
    | CodecConfig
    | EspnetCodecConfig
)
