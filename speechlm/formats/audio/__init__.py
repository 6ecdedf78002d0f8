"""Audio files as the models take them: mono float32 at one sample rate.

`loading` does the same for any value of wav.scp. Stages import this package just to name files,
so numpy and the decoders are imported only by the functions that handle samples.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from speechlm.formats.audio.locations import AudioError, AudioSource
from speechlm.storage import staged

if TYPE_CHECKING:
    import numpy as np

__all__ = ["AudioError", "AudioSource", "from_array", "load_audio_file", "to_mono_at", "write_wav"]


def load_audio_file(path: Path | str, sample_rate: int) -> np.ndarray:
    """Load a file. Its name is never taken for a command."""
    from speechlm.formats.audio.cutting import load_from_recording
    from speechlm.formats.audio.decoding import open_recording

    with open_recording(str(path)) as recording:
        return load_from_recording(recording, AudioSource(str(path)), [sample_rate])[0]


def from_array(samples: np.ndarray, rate: int, wanted_rate: int) -> np.ndarray:
    """`to_mono_at` for what a user hands over."""
    import numpy as np

    from speechlm.formats.audio.decoding import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE

    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.size == 0 or samples.ndim > 2 or not np.isfinite(samples).all():
        raise AudioError("audio must be finite (samples,) or (samples, channels), and not empty.")
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise AudioError(f"the sample rate is {rate}; give it in Hz, such as 16000.")
    return to_mono_at(samples, rate, wanted_rate)


def to_mono_at(samples: np.ndarray, rate: int, target_rate: float) -> np.ndarray:
    """Mix (frames,) or (frames, channels) down and resample. Integers are taken as PCM."""
    import numpy as np

    from speechlm.formats.audio.cutting import mono_at_rates
    from speechlm.formats.audio.decoding import check_range

    if np.issubdtype(samples.dtype, np.integer):
        if samples.itemsize > 2 and samples.any() and np.abs(samples).max() <= 1 << 15:
            raise AudioError(
                f"the samples are {samples.dtype} at the scale of 16-bit integers, and would be "
                "taken for silence. Convert them to int16."
            )
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    block = check_range(samples, "an array").astype(np.float32, copy=False)
    block = block if block.ndim == 2 else block[:, None]
    return mono_at_rates(lambda: [block], None, rate, [target_rate])[0]


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """Write 16-bit WAV atomically. Samples beyond full scale are clipped."""
    import numpy as np
    import soundfile

    pcm = np.clip(np.round(np.nan_to_num(samples) * 32768.0), -32768, 32767).astype(np.int16)
    with staged(path) as partial, partial.open("wb") as file:
        soundfile.write(file, pcm, rate, format="WAV", subtype="PCM_16")
