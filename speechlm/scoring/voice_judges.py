"""What turns a clip into a speaker embedding: a verification model, or LDA of its cepstra."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from speechlm.formats.audio import AudioSource
from speechlm.progress import Progress
from speechlm.tokenizers import pretrained

_MOST_SECONDS = 20
_MEL_CHANNELS = 40
_CEPSTRA = 30
_SPEECH_DB = 30
"""A frame that is further below the loudest counts as silence."""
_FLOOR_DB = 60
_SHRINKAGE = 0.1


def unit(vectors: np.ndarray) -> np.ndarray:
    """Zeros stay zeros."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def sounding_clips(
    sources: Iterable[AudioSource], rate: int
) -> Iterator[tuple[AudioSource, np.ndarray]]:
    """Those that can be read and are not silent. Training audio may be gone by stage 8."""
    from speechlm.formats.audio.loading import load_many

    sources = list(sources)
    loaded = load_many((("", source) for source in sources), rate)
    for source, (_, clip) in zip(sources, loaded, strict=True):
        if isinstance(clip, np.ndarray) and clip.any():
            yield source, clip


class VoiceJudge:
    sample_rate: int

    def __init__(self) -> None:
        self._known: dict[AudioSource, np.ndarray | None] = {}

    def _embed(self, samples: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def embed(self, sources: Iterable[AudioSource]) -> dict[AudioSource, np.ndarray]:
        """Unit vectors, of the clips that have a sound. Each clip is heard once."""
        sources = list(sources)
        new = dict.fromkeys(source for source in sources if source not in self._known)
        self._known |= new
        with Progress("Speaker embeddings", len(new), "clips") as progress:
            for source, clip in sounding_clips(new, self.sample_rate):
                self._known[source] = unit(self._embed(clip))
                progress.advance()
        return {one: vector for one in sources if (vector := self._known[one]) is not None}

    def forget(self, sources: Iterable[AudioSource]) -> None:
        """For files that will be written again, as by the next validation."""
        for source in sources:
            self._known.pop(source, None)


def _excerpt(samples: np.ndarray, rate: int) -> np.ndarray:
    return np.trim_zeros(samples)[: _MOST_SECONDS * rate]


class VerificationModel(VoiceJudge):
    def __init__(self, name: str) -> None:
        from transformers import AutoFeatureExtractor, AutoModelForAudioXVector

        super().__init__()
        with pretrained.loading_source(name, ("score", "speaker_model")):
            network = pretrained.source_network(name, None, AutoModelForAudioXVector)
            self._extractor = AutoFeatureExtractor.from_pretrained(name)
        self._network = network.to(pretrained.compute_device()).eval()
        self.sample_rate = self._extractor.sampling_rate

    def _embed(self, samples: np.ndarray) -> np.ndarray:
        """Alone, since padding changes what a network with group norm makes of a clip."""
        import torch

        samples = _excerpt(samples, self.sample_rate)
        # Its convolutions fail on less than about a third of a second, so a short clip repeats.
        samples = np.tile(samples, -(-self.sample_rate // (2 * len(samples))))
        inputs = self._extractor(samples, sampling_rate=self.sample_rate, return_tensors="pt")
        with torch.inference_mode(), pretrained.quiet():
            return self._network(**inputs.to(self._network.device)).embeddings[0].cpu().numpy()


class CepstralClassifier(VoiceJudge):
    """Whitens what varies within a speaker. With no further projection onto the training
    speakers, it also tells apart speakers that it has not met.
    """

    def __init__(self, speakers: Mapping[str, Sequence[AudioSource]], sample_rate: int) -> None:
        from speechlm.tokenizers.mel import MelFrontEnd

        super().__init__()
        self.sample_rate = sample_rate
        self._front_end = MelFrontEnd(sample_rate, _MEL_CHANNELS, 100, 0.032)
        clips = sounding_clips(chain(*speakers.values()), sample_rate)
        features = {source: self._features(clip) for source, clip in clips}
        groups = [[features[one] for one in own if one in features] for own in speakers.values()]
        usable = [np.array(group) for group in groups if len(group) > 1]
        self.speakers, self.clips = len(usable), sum(map(len, usable))
        if self.speakers < 2:
            return
        self._mean = np.mean([group.mean(axis=0) for group in usable], axis=0)
        within = np.cov(np.concatenate([group - group.mean(axis=0) for group in usable]).T)
        within += _SHRINKAGE * np.diag(np.diag(within)) + 1e-6 * np.eye(len(within))
        self._whiten = np.linalg.inv(np.linalg.cholesky(within))
        self._known |= {source: unit(self._project(one)) for source, one in features.items()}

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """The mean and deviation of the cepstra of speech, whatever its loudness."""
        from scipy.fft import dct

        samples = _excerpt(samples, self.sample_rate)
        decibels = self._front_end.log_mel(samples / np.abs(samples).max()) * (20 / np.log(10))
        levels = 10 * np.log10((10 ** (decibels / 10)).sum(axis=1))
        speech = np.maximum(
            decibels[levels > levels.max() - _SPEECH_DB], decibels.max() - _FLOOR_DB
        )
        cepstra = dct(speech.astype(np.float64), norm="ortho")[:, 1 : _CEPSTRA + 1]
        return np.r_[cepstra.mean(axis=0), cepstra.std(axis=0)]

    def _project(self, features: np.ndarray) -> np.ndarray:
        return self._whiten @ (features - self._mean)

    def _embed(self, samples: np.ndarray) -> np.ndarray:
        return self._project(self._features(samples))
