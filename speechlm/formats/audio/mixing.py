"""Rendering a `mix:` location. Its tracks are never run as commands."""

import io
from functools import lru_cache

import numpy as np
import soundfile

from speechlm.formats.audio.archives import open_stored
from speechlm.formats.audio.cutting import (
    MAX_CLIP_SECONDS,
    Decoded,
    can_seek_to,
    load_from_recording,
)
from speechlm.formats.audio.decoding import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, open_recording
from speechlm.formats.audio.locations import (
    AudioError,
    AudioSource,
    Track,
    parse_mixture,
    split_archive,
)
from speechlm.storage import file_status


def render(location: str) -> io.BytesIO:
    """A WAV file at the sample rate of the first track."""
    tracks, seconds = parse_mixture(location)
    with open_recording(tracks[0].file, open_stored) as first:
        rate = first.rate
    clips = [_load(track, rate) for track in tracks]
    starts = [round(track.offset * rate) for track in tracks]
    length = max(start + len(clip) for start, clip in zip(starts, clips, strict=True))
    length = length if seconds is None else round(seconds * rate)
    if not 0 < length <= MAX_CLIP_SECONDS * rate:
        raise AudioError(f"the mixture is empty, or beyond {MAX_CLIP_SECONDS // 3600} hours")

    powers = [float(np.mean(clip**2)) for clip in clips]
    reference = next((p for p, track in zip(powers, tracks, strict=True) if track.snr is None), 0)
    mixed = np.zeros(length, np.float32)
    for track, clip, start, power in zip(tracks, clips, starts, powers, strict=True):
        if track.snr is not None and power and reference:
            clip = clip * (reference / power / 10 ** (track.snr / 10)) ** 0.5
        mixed[start : start + len(clip)] += clip[: max(0, length - start)]
    file = io.BytesIO()
    soundfile.write(file, mixed, rate, format="WAV", subtype="FLOAT")
    return file


def _load(track: Track, rate: int) -> np.ndarray:
    # Fewer samples, heard at the same rate, are faster speech.
    sampled = rate / track.speed
    if not MIN_SAMPLE_RATE <= sampled <= MAX_SAMPLE_RATE:
        raise AudioError(f"a speed of {track.speed} is out of range ({track.file})")
    with open_recording(track.file, open_stored) as recording:
        source = AudioSource(track.file, track.start, track.end, track.channel)
        if can_seek_to(recording, source) or (not track.start and track.end is None):
            (samples,) = load_from_recording(recording, source, [sampled])
        else:
            status = file_status(split_archive(track.file)[0])
            (samples,) = _decoded(track.file, status).load(source, [sampled])
    if len(samples) == 0:
        raise AudioError(f"a track of the mixture is empty ({track.file})")
    return track.gain * samples


# Mixtures that follow each other tend to be cut from the same recordings.
@lru_cache(8)
def _decoded(location: str, _status: bytes) -> Decoded:
    with open_recording(location, open_stored) as recording:
        return Decoded(recording)
