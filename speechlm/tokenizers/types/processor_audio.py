"""An audio LLM's input: a clip's samples, spread over the positions that the model gives it.

The features are made again whenever they are needed, since most are padded to 30 s.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from speechlm.config.tokenizers import AudioConfig
from speechlm.errors import UserError
from speechlm.registry import register
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import AudioTokenizer, Clips, Forecast, TokenSpace

if TYPE_CHECKING:
    from speechlm.tokenizers.common.audio_processor import AudioProcessor

PROCESSOR = "processor"
USUAL_WINDOW_SECONDS = 30
# A processor that rounds down leaves more samples to each position of a short clip.
SLACK = 1.3


@dataclass(frozen=True, kw_only=True)
class ProcessorAudioConfig(AudioConfig):
    """Audio, by an audio LLM's own processor. The default in the family `audio_llm`."""

    CONTINUOUS = True
    CAN_DECODE = False
    NEEDS_TRAINING_SET = False
    model: str
    """A hub name or a folder."""


@register("processor_audio")
class ProcessorAudioTokenizer(AudioTokenizer):
    """A row begins with the number of samples that it holds."""

    Config = ProcessorAudioConfig

    def __init__(self, config: ProcessorAudioConfig, directory: Path) -> None:
        from speechlm.tokenizers.common.audio_processor import AudioProcessor

        self._processor = AudioProcessor(directory / PROCESSOR)
        self.sample_rate, self.space = self._processor.sample_rate, _space(self._processor)

    @classmethod
    def forecast(cls, config: ProcessorAudioConfig) -> Forecast:
        return Forecast(_space(source_processor(config.model)))

    @classmethod
    def train(cls, config: ProcessorAudioConfig, data: Clips, directory: Path) -> None:
        source_processor(config.model).save(directory / PROCESSOR)

    def encode(self, value: np.ndarray) -> np.ndarray:
        space = self.space
        # The processor would cut a longer clip off. With more rows, it is refused instead.
        count = math.ceil(len(value) * (space.frame_rate or 0) / self.sample_rate)
        if count <= (space.max_frames or math.inf):
            count = self._processor.positions(value)
        if len(value) > count * (space.streams - 1):
            raise UserError(
                f"the model's processor gives {len(value) / self.sample_rate:.1f} s of audio only "
                f"{count} positions, and so leaves some of it out. Cut the clip into shorter ones."
            )
        rows = np.zeros((count, space.streams), np.float32)
        for row, piece in zip(rows, np.array_split(value, count), strict=True):
            row[0], row[1 : 1 + len(piece)] = len(piece), piece
        return rows


def samples_of(rows: np.ndarray) -> np.ndarray:
    return rows[:, 1:][np.arange(rows.shape[1] - 1) < rows[:, :1]]


def source_processor(model: str) -> "AudioProcessor":
    from speechlm.tokenizers.common.audio_processor import AudioProcessor

    with pretrained.loading_source(model):
        return AudioProcessor(model)


def _space(processor: "AudioProcessor") -> TokenSpace:
    seconds = getattr(processor.extractor, "chunk_length", USUAL_WINDOW_SECONDS)
    window, twice = (processor.positions(processor.silence(n * seconds)) for n in (1, 2))
    return TokenSpace(
        modality="audio",
        streams=1 + math.ceil(SLACK * seconds * processor.sample_rate / window),
        codebook_size=0,
        continuous=True,
        frame_rate=window / seconds,
        max_frames=window if twice == window else None,
    )
