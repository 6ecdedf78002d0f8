"""Synthesise the word clips in egs/demo/clips/ with three Piper voices.

The recipe never runs this: the clips are committed. Piper draws its noise inside the ONNX model,
so a new run gives other renditions. It needs an environment of its own:

    pip install piper-tts onnx huggingface_hub soundfile soxr
    python egs/demo/local/synthesize_clips.py egs/demo/clips
"""

import argparse
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

VOICES = {
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
}
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SAMPLE_RATE = 16000
"""At 8 kHz little is left of "s" and "z", and "zero" is heard as "hero"."""
FRAME = SAMPLE_RATE // 100
CANDIDATES, KEPT = 74, 60
"""Renditions of each word by each voice, before and after screening."""
WORDS_PER_PROMPT = 6
CUT_DB = -33
"""A word is cut out only at points this far below its peak."""
SILENCE_DB = -38
MIN_PAUSE_FRAMES = 15
"""Shorter silences lie inside a word, like the closures in "six" and "eight"."""
RMS = 0.08


def trim(power: np.ndarray) -> tuple[int, int]:
    """The first and past-the-last frame of the loudest stretch of sound between pauses."""
    loud = np.flatnonzero(power > power.max() * 10 ** (SILENCE_DB / 10))
    stretches = np.split(loud, np.flatnonzero(np.diff(loud) > MIN_PAUSE_FRAMES) + 1)
    word = max(stretches, key=lambda frames: power[frames].sum())
    return max(word[0] - 1, 0), min(word[-1] + 2, len(power))


def speak(
    voice: PiperVoice, words: list[str], rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield those of `words` that came out with a pause on both sides.

    Piper garbles a word spoken alone, so each is one sentence of a longer passage. The model's
    own durations say roughly where it lies, and the quietest points nearby say exactly.
    """
    phonemes: list[str] = []
    spans = []
    for sentence in ["He said it", *words, "Then he left"]:
        spoken = voice.phonemize(sentence)[0]
        spans.append((len(phonemes), len(phonemes) + len(spoken)))
        phonemes += [*spoken, ".", " "]
    settings = SynthesisConfig(
        length_scale=rng.uniform(0.9, 1.35),
        noise_scale=rng.uniform(0.4, 0.8),
        noise_w_scale=rng.uniform(0.4, 0.9),
    )
    samples, durations = voice.phoneme_ids_to_audio(
        voice.phonemes_to_ids(phonemes[:-1]), settings, include_alignments=True
    )
    samples = soxr.resample(samples, voice.config.sample_rate, SAMPLE_RATE)
    # Every phoneme, and the start mark before them, is followed by a padding id.
    starts = np.cumsum(durations)[1::2] * SAMPLE_RATE // voice.config.sample_rate // FRAME
    power = np.square(samples[: len(samples) // FRAME * FRAME]).reshape(-1, FRAME).mean(axis=1)
    smooth = np.convolve(power, np.ones(3) / 3, "same")
    cuts = [
        starts[end] + np.argmin(smooth[starts[end] : starts[start] + 1])
        for (_, end), (start, _) in pairwise(spans)
    ]
    for word, (left, right) in zip(words, pairwise(cuts), strict=True):
        if smooth[[left, right]].max() < power[left:right].max() * 10 ** (CUT_DB / 10):
            start, end = trim(power[left:right])
            yield word, level(samples[(left + start) * FRAME : (left + end) * FRAME])


def level(clip: np.ndarray) -> np.ndarray:
    """Bring a clip to the common loudness, and fade its ends so that joins do not click."""
    gain = min(RMS / np.sqrt(np.mean(np.square(clip))), 0.8 / np.abs(clip).max())
    distance_to_end = np.minimum(np.arange(len(clip)), np.arange(len(clip))[::-1])
    return clip * gain * np.minimum(distance_to_end / FRAME, 1)


def outline(clip: np.ndarray) -> np.ndarray:
    """A log spectrogram of 20 frames by 16 bands, whatever the clip's length."""
    starts = np.linspace(0, len(clip) - 512, 20).astype(int)
    frames = clip[starts[:, None] + np.arange(512)] * np.hanning(512)
    power = np.square(np.abs(np.fft.rfft(frames)[:, 1:]))
    return np.log(power.reshape(20, 16, 16).mean(axis=2) + 1e-4).ravel()


def screen(clips: list[np.ndarray]) -> list[np.ndarray]:
    """Keep the most typical in length and spectrum, in their random order."""
    outlines = np.stack([outline(clip) for clip in clips])
    lengths = np.log([len(clip) for clip in clips])
    spectral = np.abs(outlines - np.median(outlines, axis=0)).mean(axis=1)
    temporal = np.abs(lengths - np.median(lengths))
    oddness = np.maximum(spectral / np.median(spectral), temporal / np.median(temporal) / 2)
    return [clips[position] for position in sorted(np.argsort(oddness)[:KEPT])]


def synthesize(model: str, rng: np.random.Generator) -> dict[str, list[np.ndarray]]:
    voice = PiperVoice.load(
        hf_hub_download("rhasspy/piper-voices", model),
        hf_hub_download("rhasspy/piper-voices", f"{model}.json"),
        include_alignments=True,
    )
    clips: dict[str, list[np.ndarray]] = {word: [] for word in WORDS}
    while wanted := [word for word in WORDS if len(clips[word]) < CANDIDATES]:
        # A word that only follows itself may never get its pauses, so others come between.
        words = [str(rng.choice(wanted if n % 2 else WORDS)) for n in range(WORDS_PER_PROMPT)]
        for word, clip in speak(voice, words, rng):
            if word in wanted and 0.15 < len(clip) / SAMPLE_RATE < 1:
                clips[word].append(clip)
    return {word: screen(candidates) for word, candidates in clips.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets one Ogg file per voice, and index.tsv")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    rows = ["voice\tword\tstart_sample\tend_sample"]
    for name, model in VOICES.items():
        clips = synthesize(model, rng)
        with soundfile.SoundFile(
            output / f"{name}.ogg", "w", SAMPLE_RATE, 1, "OPUS", compression_level=0.935
        ) as file:
            for word in WORDS:
                for clip in clips[word]:
                    rows.append(f"{name}\t{word}\t{file.frames}\t{file.frames + len(clip)}")
                    # The gap keeps the codec from smearing one clip into the next.
                    file.write(np.pad(clip, (0, 4 * FRAME)))
        print(f"{name}: done", flush=True)
    (output / "index.tsv").write_text("\n".join(rows) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
