"""Log-mel frames from sound, and sound from log-mel frames."""

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from scipy import fft

# About the noise of 16-bit audio, so that digital silence is not an outlier.
MAGNITUDE_FLOOR = 1e-6
GRIFFIN_LIM_ITERATIONS = 32
GRIFFIN_LIM_MOMENTUM = 0.95
# So few that their spectra stay in the processor's cache, and in memory that is already mapped.
_FRAMES_AT_ONCE = 128


class MelFrontEnd:
    """Frame t is centred on the middle of the t-th hop, so n hops give n frames."""

    def __init__(
        self, sample_rate: int, channels: int, frame_rate: int, window_seconds: float
    ) -> None:
        self.hop = sample_rate // frame_rate
        size = max(round(sample_rate * window_seconds), self.hop)
        self.overlap = size - self.hop
        self.window = np.hanning(size + 2)[1:-1].astype(np.float32)
        self.window /= self.window.sum()
        self._fft_size = fft.next_fast_len(size, real=True)
        self.filters = _mel_filters(sample_rate, self._fft_size, channels)
        self.spread = self.filters.T / (self.filters.sum(axis=1) + 1e-9)
        """From channels back to bins. Those that no channel reaches, at both ends, stay silent."""

    def log_mel(self, samples: np.ndarray) -> np.ndarray:
        """(frames, channels) natural logs of mel magnitudes."""
        mel = self._mel(centred_frames(samples, len(self.window), self.hop))
        return np.log(np.maximum(mel, MAGNITUDE_FLOOR, out=mel), out=mel)

    def magnitudes(self, samples: np.ndarray) -> np.ndarray:
        """(frames, channels), of the windows that lie wholly within the samples."""
        return self._mel(sliding_window_view(samples, len(self.window))[:: self.hop])

    def _mel(self, frames: np.ndarray) -> np.ndarray:
        mel = np.empty((len(frames), self.filters.shape[1]), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            block = slice(start, start + _FRAMES_AT_ONCE)
            np.matmul(np.abs(self._spectrum(frames[block])), self.filters, out=mel[block])
        return mel

    def to_audio(self, log_mel: np.ndarray) -> np.ndarray:
        """Samples, with the phase found by fast Griffin-Lim. Equal frames give equal sound."""
        frames = len(log_mel)
        if frames == 0:
            return np.zeros(0, np.float32)
        # Phase recovery needs windows that overlap far more than those of the tokens do.
        wanted_hop = max(1, len(self.window) // 5)
        hop = max(size for size in range(1, wanted_hop + 1) if self.hop % size == 0)
        factor = self.hop // hop
        centres = (np.arange(frames * factor) + 0.5) / factor - 0.5
        dense = np.stack([np.interp(centres, np.arange(frames), row) for row in log_mel.T], axis=1)
        magnitudes = self._unmix(np.exp(dense).astype(np.float32))

        angles = np.random.default_rng(0).uniform(0, 2 * np.pi, magnitudes.shape)
        spectrum = previous = (magnitudes * np.exp(1j * angles)).astype(np.complex64)
        for _ in range(GRIFFIN_LIM_ITERATIONS):
            rebuilt = self.spectrum(self.overlap_add(spectrum, hop), hop)
            pushed = rebuilt + GRIFFIN_LIM_MOMENTUM * (rebuilt - previous)
            spectrum, previous = pushed * (magnitudes / (np.abs(pushed) + 1e-12)), rebuilt
        return np.clip(self.overlap_add(spectrum, hop), -1, 1)

    def _unmix(self, mel: np.ndarray) -> np.ndarray:
        """Non-negative linear magnitudes that give `mel`, by multiplicative updates."""
        magnitudes = mel @ self.spread
        for _ in range(10):
            magnitudes *= (mel / (magnitudes @ self.filters + 1e-12)) @ self.spread
        return magnitudes

    def spectrum(self, samples: np.ndarray, hop: int | None = None) -> np.ndarray:
        return self._spectrum(centred_frames(samples, len(self.window), hop or self.hop))

    def _spectrum(self, frames: np.ndarray) -> np.ndarray:
        return fft.rfft(frames * self.window, self._fft_size)

    def overlap_add(self, spectrum: np.ndarray, hop: int) -> np.ndarray:
        size, frames = len(self.window), len(spectrum)
        pieces = fft.irfft(spectrum, self._fft_size)[:, :size] * self.window
        summed = np.zeros((2, frames + -(-size // hop), hop), np.float32)
        for shift, start in enumerate(range(0, size, hop)):
            width = min(hop, size - start)
            summed[0, shift : shift + frames, :width] += pieces[:, start : start + hop]
            summed[1, shift : shift + frames, :width] += self.window[start : start + hop] ** 2
        signal, coverage = summed.reshape(2, -1)[:, (size - hop) // 2 :][:, : frames * hop]
        return signal / coverage


def centred_frames(samples: np.ndarray, size: int, hop: int) -> np.ndarray:
    frames = max(1, -(-len(samples) // hop))
    padded = np.zeros((frames - 1) * hop + size, np.float32)
    padded[(size - hop) // 2 :][: len(samples)] = samples
    return as_strided(padded, (frames, size), (hop * padded.itemsize, padded.itemsize))


def _mel_filters(sample_rate: int, fft_size: int, channels: int) -> np.ndarray:
    """(bins, channels) triangles, evenly spaced in mels, that each sum to one."""
    mels = np.linspace(0, np.log1p(sample_rate / 2 / 700), channels + 2)
    edges = 700 * np.expm1(mels)
    bins = fft.rfftfreq(fft_size, 1 / sample_rate)[:, None]
    # At least one bin wide, so that no channel is empty.
    widths = np.maximum(np.diff(edges), sample_rate / fft_size)
    offsets = bins - edges[1:-1]
    triangles = np.maximum(0, 1 - np.maximum(-offsets / widths[:-1], offsets / widths[1:]))
    return (triangles / triangles.sum(axis=0)).astype(np.float32)
