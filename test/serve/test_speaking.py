"""Texts of any length, spoken a sentence at a time and sent as they are made."""

import base64
import io
import threading

import av
import httpx
import numpy as np
import openai
import pytest
import soundfile
import soxr
from serving import RATE, Tuner, connect, pitch, serving, tone
from support import REPO

from speechlm import SpeechLM, UserError
from speechlm.api.speaking import check_voice, cut_to_fit, split_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["One.", "Two!", "three?", "“Four.”", "five"],
        ["Mr. J. Doe owes 3.5 dollars, e.g. to Dr. Who.", "He pays."],
        ["... well.", "Yes. ?!"],
        ["你好。", "再见！"],
        [" as it is \n"],
    ],
)
def test_sentences_are_found(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


def test_a_long_sentence_is_cut_at_a_clause_and_loses_no_word():
    def cut(text, letters):
        return list(cut_to_fit(text, lambda one: len(one) <= letters))

    assert cut("one two three, four five six seven", 20) == [
        "one two three,",
        "four five six seven",
    ]
    assert cut("unbreakable - ", 5) == ["unbreakable - "]
    words = [str(number) for number in np.random.default_rng(0).integers(10**6, size=200)]
    pieces = cut(" ".join(words), 30)
    assert " ".join(pieces).split() == words and max(map(len, pieces)) <= 30


def test_the_pieces_are_the_whole_and_each_says_its_sentence(demo):
    text = "Four two. Six one nine!\n\nzero"
    pieces = list(demo.speak_stream(text, speaker="john", seed=3))
    assert demo.transcribe(pieces) == ["four two", "six one nine", "zero"]
    whole = demo.speak(text, speaker="john", seed=3)
    assert np.array_equal(whole.samples, np.concatenate([one.samples for one in pieces]))
    assert np.array_equal(pieces[0].samples, demo.speak("four two", speaker="john", seed=3).samples)


LONG = "red blue green white " * 5


@pytest.fixture
def vocoded(monkeypatch):
    """It is paced, and has a vocoder. With random weights, that would never settle on a pitch."""
    monkeypatch.setattr("speechlm.tokenizers.vocoder.network.OCTAVE_COST", 0)
    return SpeechLM.from_pretrained(REPO / "test" / "fixtures" / "formats_7" / "model")


def test_a_long_sentence_is_heard_before_its_end_is_made(vocoded):
    stream = vocoded.speak_stream(LONG, speaker="ann", seed=1)
    pieces = [next(stream)]
    assert vocoded._decoder.scheduler.running == 1
    pieces += stream
    whole = vocoded.speak(LONG, speaker="ann", seed=1).samples
    assert 0 < len(pieces[0].samples) < len(whole) / 2
    assert np.concatenate([one.samples for one in pieces]) == pytest.approx(whole, abs=1e-5)


def test_a_sentence_that_ends_before_its_first_piece_is_given_once(vocoded):
    options = {"speaker": "ann", "seed": 1, "max_frames": 9}
    pieces = [one.samples for one in vocoded.speak_stream(LONG, **options)]
    assert len(pieces) > 1
    assert np.array_equal(np.concatenate(pieces), vocoded.speak(LONG, **options).samples)


def test_a_stream_that_is_dropped_frees_its_place(vocoded):
    next(stream := vocoded.speak_stream(LONG, speaker="ann"))
    stream.close()
    vocoded._decoder.scheduler.run(iter([False, True]).__next__)
    assert vocoded._decoder.scheduler.running == 0


def test_the_server_sends_a_sentence_in_pieces_without_seams(vocoded):
    asked = {"model": "-", "voice": "ann", "input": LONG, "response_format": "pcm"}
    with serving(vocoded) as address, connect(address) as client:
        response = client.audio.speech.with_raw_response.create(**asked, extra_body={"seed": 1})
    assert response.headers["transfer-encoding"] == "chunked"
    whole = soxr.resample(*vocoded.speak(LONG, speaker="ann", seed=1), 24000)
    assert decoded(response.content, "pcm")[0] / 2**15 == pytest.approx(whole, abs=1e-4)


def test_a_sentence_beyond_the_context_is_spoken(demo):
    speech = demo.speak("four two six " * 14, speaker="john", tries=1)
    assert len(speech.samples) / speech.sample_rate > demo.max_seconds["tts"]


def test_a_word_that_cannot_be_read_is_refused_before_any_sound(demo):
    with pytest.raises(UserError, match="nothing like 'ten'"):
        demo.speak_stream("one. two. ten")


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.zeros(RATE), "is silent"),
        (tone(300) / 1000, "is silent"),
        (tone(300, 0.05), "too short"),
    ],
)
def test_a_useless_voice_sample_is_named(tmp_path, samples, cause):
    soundfile.write(tmp_path / "me.wav", samples, RATE)
    with pytest.raises(UserError, match=rf"me\.wav.* {cause}"):
        check_voice(tmp_path / "me.wav")
    check_voice((tone(300) / 100, RATE))


def decoded(content, encoding):
    """By FFmpeg, which did not write it."""
    if encoding == "pcm":
        return np.frombuffer(content, "<i2"), 24000
    with av.open(io.BytesIO(content)) as container:
        frames = list(container.decode(audio=0))
    return np.concatenate([one.to_ndarray()[0] for one in frames]), frames[0].sample_rate


@pytest.mark.parametrize("encoding", ["pcm", "wav", "mp3", "opus", "flac"])
def test_a_sentence_is_sent_before_the_next_is_made(encoding):
    model, may_go_on = Tuner(), threading.Event()
    hum = model.hum
    model.hum = lambda text: (text == "440" or may_go_on.wait(60)) and hum(text)
    if encoding == "flac":
        may_go_on.set()
    asked = {"model": "-", "voice": "ann", "input": "440. 600", "response_format": encoding}
    with (
        serving(model) as address,
        connect(address) as client,
        client.audio.speech.with_streaming_response.create(**asked) as response,
    ):
        chunks = response.iter_bytes()
        first = next(chunks)
        may_go_on.set()
        samples, rate = decoded(first + b"".join(chunks), encoding)
    assert len(samples) / rate == pytest.approx(1.25, abs=0.12)
    assert [pitch(half, rate) for half in np.array_split(samples, 2)] == [440, 600]


def test_speech_that_breaks_off_does_not_pass_for_whole():
    with (
        serving(Tuner()) as address,
        connect(address) as client,
        pytest.raises((httpx.RemoteProtocolError, openai.APIConnectionError)),
    ):
        client.audio.speech.create(model="-", voice="ann", input="440. never")


def test_a_voice_sample_that_is_no_audio_is_refused_by_its_name():
    sample = {"voice_sample": base64.b64encode(b"/etc/hostname").decode()}
    with (
        serving(Tuner()) as address,
        connect(address) as client,
        pytest.raises(openai.BadRequestError, match=r"not audio .*\(voice_sample;"),
    ):
        client.audio.speech.create(model="-", voice="ann", input="440", extra_body=sample)
