"""No words from nothing, and no speech taken for nothing."""

import numpy as np
import pytest
import soundfile
import soxr
import toy
from scipy.signal import lfilter
from transformers import WhisperFeatureExtractor

from speechlm import SpeechLM
from speechlm.models.whisper.silence import without_silence
from speechlm.tokenizers.whisper_encoder import whisper_mel

RATE = 16000


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE))


def kept_seconds(*pieces):
    mel = whisper_mel(WhisperFeatureExtractor(), np.concatenate(pieces).astype(np.float32))
    return len(without_silence(mel)) / 50


@pytest.mark.parametrize("level", [0, 3e-5, 1e-3, 1e-2])
def test_hiss_hum_and_clicks_hold_no_speech(level):
    noise, clicked = hiss(5, level), hiss(5, level)
    clicked[RATE : RATE + 40] += 0.05
    hum = 3 * level * np.sin(np.arange(len(noise)) * 2 * np.pi * 60 / RATE)
    rumble = lfilter([0.3], [1, -0.95], noise)
    for pieces in [noise], [noise[:4000]], [noise + hum], [rumble], [clicked], [0 * noise, noise]:
        assert kept_seconds(*pieces) == 0


def test_real_speech_stays_whole_however_quiet_and_long_silence_goes(corpora):
    digits = sorted(corpora.glob("fsdd/recordings/*_5.wav"))[::4]
    for path in [*digits, *sorted(corpora.glob("librispeech/*/train*/*/*/*.flac"))[:2]]:
        samples, rate = soundfile.read(path)
        speech = soxr.resample(samples / samples.std(), rate, RATE)
        seconds = len(speech) / RATE
        for clip in 0.05 * speech, 3e-4 * speech + hiss(seconds, 3e-5):
            assert kept_seconds(clip) >= seconds
    assert seconds <= kept_seconds(hiss(20, 1e-3), 0.05 * speech, hiss(65, 0)) < seconds + 2.5


def test_whisper_writes_nothing_for_silence_around_a_clip_or_alone(tiny_models):
    model = SpeechLM.from_pretrained(tiny_models / "whisper")
    nothing = [(hiss(5, 0), RATE), (hiss(5, 1e-3), RATE)]
    assert model.transcribe(nothing) == model.transcribe(nothing, beam_size=2) == ["", ""]
    for word in toy.WORDS:  # A steady sound is not silence if it is loud.
        assert model.transcribe((toy.say([word], "bob"), toy.RATE), max_frames=3)
    clip = np.concatenate([toy.say(["red", "blue"], "ann"), np.zeros(65 * toy.RATE)])
    assert 0 < len(model.transcribe((clip, toy.RATE), max_frames=3)) <= 9
