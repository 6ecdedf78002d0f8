"""Training the vocoder to give the spectrum of real speech, from what the tokens keep of it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from speechlm.progress import Progress
from speechlm.threads import fit_threads
from speechlm.tokenizers.common.stacked_mel import MelConfig
from speechlm.tokenizers.vocoder import pitch
from speechlm.tokenizers.vocoder.network import Vocoder

# Half an hour at 16 kHz. It bounds the memory, whatever the corpus.
MOST_SAMPLES = 30_000_000
CROPS, CROP_FRAMES = 16, 32
RATE = 3e-3
PITCH_WEIGHT = 0.3
# Magnitudes are compared at this power, which is about how loud they sound.
COMPRESSION = 0.3


class _Speech(NamedTuple):
    """Clips end to end. All but `log_mel` is by the vocoder's own frames."""

    log_mel: np.ndarray
    samples: np.ndarray
    pulses: np.ndarray
    path: np.ndarray
    voicing: np.ndarray


def train_vocoder(
    config: MelConfig,
    steps: int,
    clips: Iterable[np.ndarray],
    kept: Callable[[np.ndarray], np.ndarray],
) -> Vocoder:
    """`kept` gives the (frames, channels) that a clip's tokens stand for."""
    fit_threads()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        vocoder = Vocoder(config)
    speech = _analysed(vocoder, clips, kept)
    frames, generator = len(speech.log_mel), np.random.default_rng(0)
    size = min(CROP_FRAMES, frames)
    optimizer = torch.optim.AdamW(vocoder.parameters(), RATE, weight_decay=0.1, fused=True)
    with Progress("Training the vocoder", steps, "steps") as progress:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 50, 1 - step / steps)
            rows = generator.integers(frames - size + 1, size=(CROPS, 1)) + np.arange(size)
            optimizer.zero_grad()
            _loss(vocoder, _Speech(*(part[rows] for part in speech))).backward()
            torch.nn.utils.clip_grad_norm_(vocoder.parameters(), 1)
            optimizer.step()
            progress.advance()
    return vocoder


def _analysed(
    vocoder: Vocoder, clips: Iterable[np.ndarray], kept: Callable[[np.ndarray], np.ndarray]
) -> _Speech:
    """With one row for each of the tokenizer's frames."""
    taken, count, hop = [], 0, vocoder.front_end.hop
    for clip in clips:
        log_mel = kept(clip := clip[: MOST_SAMPLES - count]).astype(np.float32)
        samples = np.pad(clip, (0, len(log_mel) * vocoder.factor * hop - len(clip)))
        path, voicing = pitch.track(samples, vocoder.rate, hop)
        parts = log_mel, samples, pitch.pulses(path, vocoder.rate, hop), path, voicing
        taken.append([part.reshape(len(log_mel), -1) for part in parts])
        if (count := count + len(samples)) >= MOST_SAMPLES:
            break
    return _Speech(*map(np.concatenate, zip(*taken, strict=True)))


def _loss(vocoder: Vocoder, crops: _Speech) -> Tensor:
    """The spectrum to expect of the sound stands in for it, so none has to be made."""
    logits, filters = vocoder(torch.from_numpy(crops.log_mel))
    shape = *filters.shape[:2], -1
    real = torch.from_numpy(np.abs(vocoder.front_end.spectrum(crops.samples.ravel()))).view(shape)
    comb = torch.from_numpy(np.abs(vocoder.source_spectrum(crops.pulses.ravel()))).view(shape)
    voiced, noisy = filters.unbind(dim=2)
    powers = (voiced * comb) ** 2 + noisy**2, real**2
    # The bins tell pulses from noise, and the channels keep the energy right.
    bands = [power @ torch.from_numpy(vocoder.front_end.filters) for power in powers]
    spectral = sum(_distance(*pair) for pair in (powers, bands))
    path, voicing = (torch.from_numpy(part).flatten() for part in (crops.path, crops.voicing))
    near = (-((torch.arange(logits.shape[-1]) - path[:, None]) ** 2) / 4).softmax(dim=-1)
    misses = cross_entropy(logits.flatten(0, 1), near, reduction="none")
    return spectral + PITCH_WEIGHT * (misses * voicing**2).mean()


def _distance(power: Tensor, real: Tensor) -> Tensor:
    """The first and the last frame of a crop reach into its neighbours."""
    ours, wanted = (((one + 1e-13).log() * (COMPRESSION / 2)).exp() for one in (power, real))
    return (ours - wanted)[:, 1:-1].abs().mean() / wanted.mean()
