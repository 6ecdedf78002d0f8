"""From log-mel frames to a pitch and two filters, and from those to sound."""

import numpy as np
import torch
from torch import Tensor, nn

from speechlm.tokenizers.common.stacked_mel import MelConfig
from speechlm.tokenizers.mel import MelFrontEnd
from speechlm.tokenizers.vocoder import pitch

# Stored weights depend on all of these.
WIDTH, BLOCKS, KERNEL = 128, 4, 5
FRAME_RATE = 100
WINDOW_SECONDS = 0.032
# About the level and the spread of speech's log-mel values.
CENTRE, SPREAD = -8.0, 2.0
# In nats, of a jump of the pitch by an octave.
OCTAVE_COST = 30.0
CORRECTIONS = 3


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.across = nn.Conv2d(WIDTH, WIDTH, (KERNEL, 1), padding="same", groups=WIDTH)
        self.within = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, frames: Tensor) -> Tensor:
        mixed = self.across(frames[:, :, None].permute(0, 3, 1, 2))
        return frames + self.within(mixed.permute(0, 2, 3, 1)[:, :, 0])


class Vocoder(nn.Module):
    def __init__(self, config: MelConfig) -> None:
        super().__init__()
        self.rate, channels = config.sample_rate, config.channels
        hop = self.rate // config.frame_rate
        wanted = max(1, FRAME_RATE // config.frame_rate)
        self.factor = max(parts for parts in range(1, wanted + 1) if hop % parts == 0)
        """Its own frames for each of the tokenizer's."""
        window = max(WINDOW_SECONDS, 2 / (config.frame_rate * self.factor))
        self.front_end = MelFrontEnd(self.rate, channels, config.frame_rate * self.factor, window)
        self._spread = torch.from_numpy(self.front_end.spread)
        self.body = nn.Sequential(nn.Linear(channels, WIDTH), *(_Block() for _ in range(BLOCKS)))
        self.pitch = nn.Linear(WIDTH, self.factor * len(pitch.CANDIDATES))
        self.gains = nn.Linear(WIDTH, self.factor * 2 * channels)
        nn.init.zeros_(self.gains.weight)

    @classmethod
    def from_weights(cls, config: MelConfig, weights: dict[str, np.ndarray]) -> "Vocoder":
        with torch.random.fork_rng(devices=[]):  # The caller's random numbers stay as they were.
            vocoder = cls(config)
        vocoder.load_state_dict({name: torch.from_numpy(one) for name, one in weights.items()})
        return vocoder

    def forward(self, log_mel: Tensor) -> tuple[Tensor, Tensor]:
        """Of (clips, frames, channels): the pitch's logits, and (clips, frames, 2, bins) gains."""
        hidden = self.body((log_mel - CENTRE) / SPREAD)
        shape = len(hidden), hidden.shape[1] * self.factor
        gains = self.gains(hidden).view(*shape, 2, -1)
        levels = log_mel.repeat_interleave(self.factor, dim=1)[:, :, None] + gains
        return self.pitch(hidden).view(*shape, -1), levels.exp() @ self._spread

    def source_spectrum(self, source: np.ndarray) -> np.ndarray:
        """Scaled so that white noise of unit power has that in every bin."""
        return self.front_end.spectrum(source) / np.linalg.norm(self.front_end.window)

    @torch.inference_mode()
    def to_audio(self, log_mel: np.ndarray, goes_on: bool = False) -> np.ndarray:
        """Equal frames give equal sound. If more are to come, only what they will not change."""
        if (frames := len(log_mel) - goes_on * BLOCKS * (KERNEL // 2)) <= 0:
            return np.zeros(0, np.float32)
        logits, filters = self(torch.tensor(log_mel, dtype=torch.float32)[None])
        scores = logits[0, : frames * self.factor].log_softmax(dim=-1).numpy()
        if len(path := pitch.best_path(scores, OCTAVE_COST, goes_on)) == 0:
            return np.zeros(0, np.float32)
        pulses = pitch.pulses(path, self.rate, self.front_end.hop)
        noise = np.random.default_rng(0).standard_normal(len(pulses), np.float32)
        voiced, noisy = filters[0, : len(path)].numpy().swapaxes(0, 1)
        voiced = voiced * self.source_spectrum(pulses)
        front_end = self.front_end
        samples = front_end.overlap_add(voiced + noisy * self.source_spectrum(noise), front_end.hop)
        # Noise has its level only on average, and that flutter costs intelligibility.
        wanted = (np.abs(voiced) ** 2 + noisy**2) @ front_end.filters
        for _ in range(CORRECTIONS):
            spectrum = front_end.spectrum(samples)
            gains = np.sqrt(wanted / (np.abs(spectrum) ** 2 @ front_end.filters + 1e-20))
            samples = front_end.overlap_add(spectrum * (gains @ front_end.spread), front_end.hop)
        # Each pass reaches a window further back from the end.
        unsettled = goes_on * ((CORRECTIONS + 1) * len(front_end.window) + front_end.hop)
        return np.clip(samples[: max(0, len(samples) - unsettled)], -1, 1)
