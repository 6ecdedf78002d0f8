"""Mel-cepstral distortion: the RMS difference in dB between smoothed log-mel spectra."""

import math

import numpy as np

from speechlm.registry import register
from speechlm.scoring.metrics.speech import SpeechMetric

_MEL_CHANNELS = 40
_CEPSTRA = 13


@register("mcd")
class MelCepstralDistortion(SpeechMetric):
    label = "MCD"
    unit = " dB"

    def statistics(
        self, reference: np.ndarray, generated: np.ndarray, sample_rate: int
    ) -> tuple[float, int]:
        from scipy.spatial.distance import cdist

        distances = cdist(_cepstra(reference, sample_rate), _cepstra(generated, sample_rate))
        return 20 / math.log(10) / math.sqrt(_MEL_CHANNELS) * warped_mean(distances), 1


def _cepstra(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    from scipy.fft import dct

    from speechlm.tokenizers.mel import MelFrontEnd

    if not samples.any():
        return np.zeros((1, _CEPSTRA))
    log_mel = MelFrontEnd(sample_rate, _MEL_CHANNELS, 100, 0.032).log_mel(samples)
    # Coefficient 0 is the loudness, which MCD leaves out.
    return dct(log_mel, norm="ortho")[:, 1 : _CEPSTRA + 1]


def warped_mean(costs: np.ndarray) -> float:
    """The mean of (frames, other frames) costs along the cheapest monotonic path.

    A diagonal step weighs double (Sakoe and Chiba's symmetric form), so that every path has the
    same total weight and a detour cannot lower the mean.
    """
    previous = np.r_[0.0, np.full(costs.shape[1], np.inf)]
    for row in costs:
        entering = np.minimum(previous[1:] + row, previous[:-1] + 2 * row)
        # Moving along the row adds its costs, so the best entry point is a running minimum.
        along = np.cumsum(row)
        previous = np.r_[np.inf, along + np.minimum.accumulate(entering - along)]
    return float(previous[-1]) / sum(costs.shape)
