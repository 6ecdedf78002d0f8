"""The WebSocket of live recognition, as the `websockets` client sees it."""

import json
from socket import create_connection

import numpy as np
import pytest
import soundfile
from live import say
from serving import Tuner, metric, serving, tone, until
from serving import connect as client_of
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from speechlm import SpeechLM
from speechlm.serve import live
from speechlm.serve.access import Access

KEY = "s3cret key"


def open_stream(address, query="sample_rate=8000", **options):
    return connect(f"ws{address.removeprefix('http')}/v1/audio/live?{query}", proxy=None, **options)


def refusal(address, *query, **options):
    with pytest.raises(InvalidStatus) as caught, open_stream(address, *query, **options):
        pass
    response = caught.value.response
    return response.status_code, json.loads(response.body)["error"]["message"]


def pcm(*pitches, rate=8000):
    return (
        (np.concatenate([tone(one, rate=rate) for one in pitches]) * 32767).astype("<i2").tobytes()
    )


def event(socket):
    return json.loads(socket.recv(60))


@pytest.fixture(scope="module")
def address():
    with serving(Tuner(can_listen=True)) as address:
        yield address


@pytest.mark.parametrize(("rate", "size"), [(8000, 333), (44100, 1 << 20)])
def test_words_come_before_the_end_whatever_the_pieces(address, rate, size):
    with open_stream(address, f"sample_rate={rate}") as socket:
        data = pcm(440, 700, 880, rate=rate)[: -rate // 4 * 2]
        for start in range(0, len(data), size):
            socket.send(data[start : start + size])
            socket.send(b"")
        assert event(socket) == {"type": "word", "word": "<b>440", "start": 0, "end": 0.5}
        assert event(socket)["word"] == "<b>700"
        socket.send("finish")
        assert [event(socket).get("word"), event(socket)] == ["<b>880", {"type": "done"}]
        assert list(socket) == [] and socket.close_code == 1000


def test_a_trained_model_gives_over_the_socket_what_it_gives_in_python(live_run):
    model = SpeechLM.from_pretrained(live_run.experiment)
    samples = (say(["a", "bc", "cb"], 1, 48000)[0] * 32767).astype("<i2")
    stream = model.listen()
    words = [word._asdict() for word in stream.feed(samples, 48000) + stream.finish()]
    with serving(model) as address, open_stream(address, "sample_rate=48000") as socket:
        socket.send(samples.tobytes())
        socket.send("finish")
        *events, _ = map(json.loads, socket)
    assert events == [{"type": "word"} | word for word in words]
    assert [word["word"] for word in words] == ["a", "bc", "cb"]


def test_an_upload_that_is_encoded_as_it_is_decoded_gives_the_same_words(live_run, tmp_path):
    model = SpeechLM.from_pretrained(live_run.experiment)
    soundfile.write(path := tmp_path / "a.wav", say(["a", "bc", "cb"], 1, 48000)[0], 48000)
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    with serving(model) as address, client_of(address) as client:
        heard = client.audio.transcriptions.create(model="-", file=path, **options)
    assert heard.text == "a bc cb"
    assert [(w.word, w.start, w.end) for w in heard.words] == model.transcribe_timed(path).words


def test_a_model_that_does_not_stream_says_so(demo):
    with serving(demo) as address:
        status, message = refusal(address)
    assert status == 400 and "streaming" in message


def test_the_key_the_origin_and_the_host_are_checked_before_the_handshake():
    header, offer = {"Authorization": f"Bearer {KEY}"}, f"bearer.{KEY.encode().hex()}"
    with serving(Tuner(can_listen=True), access=Access(key=KEY)) as address:
        assert refusal(address)[0] == refusal(address, subprotocols=[offer[:-2]])[0] == 401
        assert refusal(address, f"sample_rate=8000&api_key={KEY.replace(' ', '+')}")[0] == 401
        for origin in "http://other.example", "http://127.0.0.1:1", "null":
            assert refusal(address, origin=origin, additional_headers=header)[0] == 403
        with create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as own:
            named = refusal("http://other.example", sock=own, additional_headers=header)
        assert named[0] == 403 and "--allow-host" in named[1]
        with open_stream(address, additional_headers=header) as socket:
            assert socket.subprotocol is None
        with open_stream(address, origin=address, subprotocols=[offer, "speechlm"]) as socket:
            assert socket.subprotocol == "speechlm"


@pytest.mark.parametrize(
    "query", ["", "sample_rate=1", "sample_rate=16k", "sample_rate=" + "9" * 5000]
)
def test_a_rate_is_asked_for(address, query):
    status, message = refusal(address, query)
    assert status == 400 and "sample_rate=16000" in message


def test_streams_are_bounded_in_number_and_one_that_ends_in_any_way_frees_its_place(monkeypatch):
    with serving(Tuner(can_listen=True), max_streams=1) as address:

        def wait_for_room():
            until(lambda: not metric(address, "speechlm_open_streams"))

        with open_stream(address) as socket:
            status, message = refusal(address)
            assert status == 429 and "--max-streams" in message
        wait_for_room()
        with open_stream(address) as socket, pytest.raises(ConnectionClosedError, match="1009"):
            socket.send(bytes(live.MAX_MESSAGE_BYTES + 2))
            event(socket)
        wait_for_room()
        with open_stream(address) as socket:
            socket.send("hello")
            assert "16-bit" in event(socket)["error"]["message"]
        wait_for_room()
        monkeypatch.setattr(live, "IDLE_SECONDS", 0.2)
        with open_stream(address) as socket:
            assert "idle" in event(socket)["error"]["message"]
            with pytest.raises(ConnectionClosedError, match="1008"):
                event(socket)
        wait_for_room()
        counts = [metric(address, "speechlm_requests_total", status=s) for s in ("429", "408")]
        assert counts == [1, 1]
