"""The server as OpenAI's own client sees it."""

import http.client
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
from serving import RATE, Tuner, connect, pitch, serving, tone, write_compressed


def upload(samples, rate=RATE, kind="wav"):
    data = io.BytesIO()
    soundfile.write(data, samples, rate, format=kind)
    return f"my clip.{kind}", data.getvalue()


@pytest.fixture(scope="module")
def server():
    model = Tuner()
    with serving(model) as address:
        yield model, address


@pytest.fixture
def audio(server):
    with connect(server[1]) as client:
        yield client.audio


def hear(audio, file=None, **options):
    return audio.transcriptions.create(model="whisper-1", file=file or upload(tone(440)), **options)


def say(audio, **options):
    return audio.speech.create(**{"model": "tts-1", "input": "440", "voice": "alloy"} | options)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg"])
def test_uploads_are_heard(audio, kind):
    stereo = np.stack([tone(700, rate=44100)] * 2, axis=1)
    assert hear(audio, upload(stereo, 44100, kind)).text == "<b>700</b> Hz"


@pytest.mark.parametrize(("kind", "codec"), [("m4a", "aac"), ("aac", "aac"), ("webm", "libopus")])
def test_what_phones_record_is_heard_under_any_name(audio, tmp_path, kind, codec):
    write_compressed(path := tmp_path / f"a.{kind}", codec, tone(700, rate=48000), 48000)
    assert hear(audio, ("blob", path.read_bytes())).text == "<b>700</b> Hz"


def test_transcripts_come_in_each_form(audio):
    assert hear(audio, response_format="text") == "<b>440</b> Hz\n"
    verbose = hear(audio, response_format="verbose_json", timestamp_granularities=["segment"])
    assert verbose.duration == verbose.segments[0].end == 0.5
    assert verbose.text == verbose.segments[0].text == "<b>440</b> Hz"


@pytest.mark.parametrize(
    ("asked", "found", "rate"),
    [
        (openai.omit, "MPEG_LAYER_III", 24000),
        (None, "MPEG_LAYER_III", 24000),
        ("opus", "OPUS", 24000),
        ("wav", "WAV", RATE),
        ("flac", "FLAC", RATE),
        ("pcm", None, 24000),
    ],
)
def test_speech_keeps_its_pitch_and_length_in_each_format(audio, asked, found, rate):
    content = say(audio, response_format=asked, speed=1.0).content
    if found is None:
        samples = np.frombuffer(content, "<i2") / 32768
    else:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            assert found in (file.format, file.subtype) and file.samplerate == rate
            samples = file.read()
    assert pitch(samples, rate) == 440
    assert (len(samples) / rate, samples.std()) == pytest.approx((0.5, 0.5 / 2**0.5), rel=0.05)


@pytest.mark.parametrize(
    ("speakers", "expected"),
    [
        (["ann", "bob"], ["ann", "bob", "ann", "bob"]),
        (["bob", "alloy"], ["alloy", "alloy", "bob", "bob"]),
        ([], [None, None, None, "bob"]),
    ],
)
def test_stock_voices_stand_for_the_speakers(speakers, expected):
    model = Tuner(speakers)
    with serving(model) as address, connect(address) as client:
        for voice in ("alloy", "ash", "ballad", {"id": "bob"}):
            say(client.audio, voice=voice)
    assert [call["speaker"] for call in model.calls] == expected


@pytest.mark.parametrize(("languages", "passed"), [([], {}), (["de", "en"], {"language": "de"})])
def test_a_language_reaches_only_a_model_that_has_some(languages, passed):
    model = Tuner(languages=languages)
    with serving(model) as address, connect(address) as client:
        for spelling in ("de", "DE", "de-AT", "German"):
            answer = hear(client.audio, language=spelling, response_format="verbose_json")
            assert answer.language == passed.get("language", "unknown")
        assert [(m.id, m.languages) for m in client.models.list()] == [("tuner", languages)]
    assert model.calls == [passed] * 4


def test_a_temperature_is_passed_on_and_fields_that_ask_for_nothing_are_taken(server, audio):
    hear(audio, temperature=0, prompt="", language="", chunking_strategy="auto", stream=False)
    hear(audio, temperature=0.5)
    say(audio, instructions="", extra_body={"user": "me", "stream": False, "pitch": None})
    assert server[0].calls[-3:-1] == [{"temperature": 0}, {"temperature": 0.5}]


@pytest.mark.parametrize(
    ("call", "options", "named"),
    [
        (hear, {"prompt": "", "chunking_strategy": "auto", "temperature": 0}, None),
        (hear, {"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities"),
        (hear, {"prompt": "Kaldi", "language": "de"}, "language, prompt"),
        (hear, {"include": ["logprobs"]}, "include[]"),
        (hear, {"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy[type]"),
        (hear, {"extra_body": {"langauge": "de"}}, "langauge"),
        (say, {"instructions": "Whisper it.", "speed": 2}, "speed, instructions"),
        (say, {"extra_body": {"ü\r\nSet-Cookie: a": 1}}, "%C3%BC%0D%0ASet-Cookie%3A%20a"),
    ],
)
def test_a_field_that_has_no_effect_is_named(audio, caplog, call, options, named):
    response = call(audio.with_raw_response, **options)
    assert response.status_code == 200 and response.headers.get("x-ignored-fields") == named
    assert caplog.messages == [f"a request's fields had no effect: {named}"] * bool(named)


def test_twenty_requests_at_once_each_get_their_own_answer(audio):
    pitches = range(300, 2300, 100)
    with ThreadPoolExecutor(20) as pool:
        heard = list(pool.map(lambda hertz: hear(audio, upload(tone(hertz))).text, pitches))
        said = list(pool.map(lambda hertz: say(audio, input=str(hertz)).content, pitches))
    assert heard == [f"<b>{hertz}</b> Hz" for hertz in pitches]
    assert [pitch(*soundfile.read(io.BytesIO(content))) for content in said] == list(pitches)


HOUR_OF_SILENCE = upload(np.zeros(3601 * 1000, np.int16), 1000, "flac")


@pytest.mark.parametrize(
    ("call", "options", "status", "cause"),
    [
        (hear, {"file": ("a.wav", b"")}, 400, "is empty (a.wav)"),
        (hear, {"file": ("ls |", b"no sound" * 99)}, 400, "known format (ls |; convert it"),
        (hear, {"file": ("a.wav", upload(tone(440))[1][:999])}, 400, "cut off (a.wav)"),
        (hear, {"file": HOUR_OF_SILENCE}, 400, "60 minutes"),
        (hear, {"file": ("a.wav", bytes(3 << 20))}, 413, "limit of 1 MB"),
        (hear, {"response_format": "ass"}, 400, "'text', 'srt', 'vtt' or 'verbose_json'"),
        (hear, {"timestamp_granularities": ["letter"]}, 400, "'segment' or 'word'"),
        (hear, {"temperature": -1}, 400, "temperature: "),
        (say, {"input": "hello"}, 400, "nothing like hello"),
        (say, {"input": ""}, 400, "input: "),
        (say, {"input": "4" * 4097}, 400, "at most 4096"),
        (say, {"voice": 3}, 400, "voice: "),
        (say, {"response_format": "aac"}, 400, "'mp3', 'opus', 'flac', 'wav' or 'pcm'"),
        (say, {"stream_format": "sse"}, 400, "stream_format: "),
        (say, {"input": "crash"}, 500, "(RuntimeError); its log"),
    ],
)
def test_a_failure_names_its_cause_and_the_server_goes_on(audio, call, options, status, cause):
    with pytest.raises(openai.APIStatusError) as caught:
        call(audio, **options)
    assert caught.value.status_code == status and cause in caught.value.body["message"]
    assert hear(audio).text == "<b>440</b> Hz"


JSON = {"Content-Type": "application/json"}
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("route", "headers", "body", "status", "cause"),
    [
        ("speech", JSON, b'{"input": ', 400, "must be a JSON object"),
        ("speech", JSON, b'{"input": "\\ud800"}', 400, "input: "),
        ("speech", JSON, b'{"input": "\xff"}', 400, "parsing the body"),
        ("speech", {}, b"input=440", 400, "application/json"),
        ("transcriptions", JSON, b"{}", 400, "file: Field required"),
        ("transcriptions", FORM, b"nonsense", 400, "multipart"),
        ("summaries", JSON, b"{}", 404, "no POST /v1/audio/summaries"),
        # The body never comes, so only a refusal that does not wait for it can pass.
        ("transcriptions", FORM | {"Content-Length": str(10**10)}, None, 413, "1 MB"),
        ("speech", JSON, [b" " * 2**19] * 3, 413, "1 MB"),  # In chunks, with no length.
    ],
)
def test_what_no_good_client_sends(server, route, headers, body, status, cause):
    connection = http.client.HTTPConnection(server[1].removeprefix("http://"), timeout=30)
    connection.request("POST", f"/v1/audio/{route}", body, headers)
    response = connection.getresponse()
    assert response.status == status and cause in json.load(response)["error"]["message"]
    connection.close()
