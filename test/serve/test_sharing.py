"""Many clients and one real scheduler: streams, clients that go, a full queue, and a stop."""

import http.client
import io
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import soundfile
import toy
from openai.types import Model
from openai.types.audio import (
    TranscriptionTextDeltaEvent,
    TranscriptionTextDoneEvent,
    TranscriptionVerbose,
    TranslationVerbose,
)
from serving import connect, get, metric, serving, until
from support import REPO

from speechlm import SpeechLM
from speechlm.serve.access import Access

MODEL = REPO / "test" / "fixtures" / "formats_1" / "model"
WORDS = ["white", "red", "blue"]


def wav(samples):
    soundfile.write(data := io.BytesIO(), samples, toy.RATE, format="WAV")
    return "a.wav", data.getvalue()


def hear(client, words=WORDS, **options):
    return client.audio.transcriptions.create(model="-", file=wav(toy.say(words, "ann")), **options)


@pytest.fixture
def model():
    return SpeechLM.from_pretrained(MODEL)


def test_a_word_is_sent_before_the_next_is_known(model, steps):
    with serving(model) as address, connect(address) as client:
        events = hear(client, stream=True)
        deltas = []
        for _ in WORDS:
            steps.release()
            deltas.append(TranscriptionTextDeltaEvent.model_validate(next(events).to_dict()).delta)
        steps.release()
        [done] = events
    assert deltas == ["white", " red", " blue"]
    assert TranscriptionTextDoneEvent.model_validate(done.to_dict()).text == "white red blue"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_is_dropped_when_its_client_goes(model, steps, stream):
    with serving(model) as address, connect(address) as client:
        if stream:
            events = hear(client, stream=True)
            until(lambda: model.batched)
            events.close()
        else:
            with pytest.raises(openai.APITimeoutError):
                hear(client, timeout=3)
        until(lambda: metric(address, "speechlm_requests_total", status="499"))
        steps.release()  # The one that has begun, of the four that it would take.
        until(lambda: not metric(address, "speechlm_batched_outputs"))
        assert metric(address, "speechlm_open_requests") == 0
        steps.release(4)
        assert hear(client).text == "white red blue"


def test_a_request_is_dropped_when_its_client_goes_while_it_is_read(model, steps, monkeypatch):
    has_gone, begun, begin_text = threading.Event(), [], model.begin_text

    def slowly(*arguments):
        begun.append(begin_text(*arguments))
        assert has_gone.wait(60)
        return begun[0]

    monkeypatch.setattr(model, "begin_text", slowly)
    route, file = "/v1/audio/transcriptions", wav(toy.say(WORDS, "ann"))
    with serving(model) as address:
        form = httpx.Request("POST", address, data={"model": "-"}, files={"file": file})
        connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=60)
        connection.request("POST", route, form.read(), form.headers)
        until(lambda: begun)
        connection.close()
        until(lambda: metric(address, "speechlm_requests_total", status="499"))
        has_gone.set()
        until(begun[0].future.cancelled)


def test_a_full_server_says_when_to_come_back_and_is_still_healthy(model, steps):
    with (
        serving(model, max_requests=3) as address,
        connect(address) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        taken = [pool.submit(hear, client) for _ in range(3)]
        until(lambda: metric(address, "speechlm_open_requests") == 3)
        with pytest.raises(openai.RateLimitError, match="--max-requests") as caught:
            hear(client)
        assert caught.value.response.headers["retry-after"] == "1"
        assert get(address, "/health") == (200, '{"status":"ok"}')
        steps.release(100)
        assert {one.result(60).text for one in taken} == {hear(client).text} == {"white red blue"}
        until(lambda: metric(address, "speechlm_request_seconds_count") == 4)
        assert metric(address, "speechlm_requests_total", status="429") == 1
        seconds = len(toy.say(WORDS, "ann")) / toy.RATE
        assert metric(address, "speechlm_audio_seconds_total") == pytest.approx(4 * seconds)


def test_only_the_health_check_needs_no_key(model):
    with serving(model, access=Access(key="s3cret")) as address:
        statuses = [get(address, path)[0] for path in ("/health", "/metrics", "/v1/models/tuner")]
    assert statuses == [200, 401, 401]


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client, of its translations.
def test_a_whisper_answers_in_the_types_of_openai_s_client(tiny_models, monkeypatch):
    model = SpeechLM.from_pretrained(tiny_models / "whisper")
    begin_text = model.begin_text  # With random weights, it would never end.
    monkeypatch.setattr(model, "begin_text", lambda *a, **o: begin_text(*a, **o, max_frames=9))
    samples = soundfile.read(io.BytesIO(wav(toy.say(WORDS, "ann"))[1]), dtype="f4")
    options = {"response_format": "verbose_json", "prompt": "a name"}
    with serving(model, "openai/tiny") as address, connect(address) as client:
        file = wav(toy.say(WORDS, "ann"))
        raw = client.audio.transcriptions.with_raw_response.create(model="-", file=file, **options)
        translated = client.audio.translations.create(model="-", file=file, **options)
        entry = Model.model_validate(client.models.retrieve("openai/tiny").to_dict())
        with pytest.raises(openai.NotFoundError, match="one model is"):
            client.models.retrieve("whisper-1")
    heard = TranscriptionVerbose.model_validate_json(raw.text, strict=True)
    assert "x-ignored-fields" not in raw.headers and entry.id == "openai/tiny"
    expected = model.generate("asr", samples, prompt="a name", max_frames=9)
    assert heard.text == expected.output != model.transcribe(samples, max_frames=9)
    [segment] = heard.segments
    assert model._decoder.tokenizer("text").decode(np.array([segment.tokens]).T) == heard.text
    assert segment.avg_logprob < 0 < segment.no_speech_prob < 1 and heard.language in ("en", "de")
    translated = TranslationVerbose.model_validate(translated.to_dict())
    assert translated.text == model.generate("st", samples, prompt="a name", max_frames=9).output


def test_an_answer_that_is_cut_off_ends_its_stream_with_an_error(model, monkeypatch):
    monkeypatch.setattr(model._decoder, "room", lambda *_: 2)
    monkeypatch.setattr("speechlm.api.inputs.FAR_TOO_LONG", 1000)
    monkeypatch.setattr("speechlm.api.pieces.longest_seconds", lambda *_: 1000)
    with (
        serving(model) as address,
        connect(address) as client,
        pytest.raises(openai.APIError, match="cut off"),
    ):
        list(hear(client, stream=True))


def test_sigterm_finishes_what_is_running(tmp_path):
    command = sys.executable, "-m", "speechlm.bin.main", "serve", MODEL, "--port", "0"
    with toy.Background(tmp_path / "log", *command) as server:
        server.wait_until(lambda: "Ctrl-C" in server.output)
        (address,) = (line for line in server.output.splitlines() if "http://127.0.0.1:" in line)
        body = json.dumps({"input": "red blue", "response_format": "wav"}).encode()
        connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=60)
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        connection.request("POST", "/v1/audio/speech", body[:5], headers)
        until(lambda: metric(address, "speechlm_open_requests"))
        server.process.terminate()

        def has_stopped_listening():
            try:
                return not get(address, "/health")
            except OSError:
                return True

        until(has_stopped_listening)
        connection.send(body[5:])
        response = connection.getresponse()
        assert response.status == 200 and len(soundfile.read(io.BytesIO(response.read()))[0])
        connection.close()
        assert server.wait(60) == 0 and "Traceback" not in server.output
