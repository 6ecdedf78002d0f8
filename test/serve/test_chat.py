"""Conversations: from Python, from the command line, and as OpenAI's own client sees them."""

import base64
import io
import sys

import numpy as np
import openai
import pytest
import soundfile
import toy
from fastapi.responses import Response
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import SENTENCES, connect, metric, running, said, serving, until
from support import REPO

from speechlm import SpeechLM, UserError
from speechlm.api import CutOff
from speechlm.bin import ask
from speechlm.serve.access import Access


@pytest.fixture
def model(talker):
    return SpeechLM.from_pretrained(talker)


@pytest.fixture(scope="module")
def client(talker):
    with serving(SpeechLM.from_pretrained(talker)) as address, connect(address) as client:
        yield client


def as_bytes(samples, rate, kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    return file.getvalue()


def input_audio(data):
    data = data if isinstance(data, str) else base64.b64encode(data).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


CLIP = input_audio(as_bytes(*said(0)))


def asking(*parts):
    return [{"role": "system", "content": "white"}, {"role": "user", "content": list(parts)}]


def follow_up(part, sentence):
    answer = {"role": "assistant", "content": sentence}
    return [*asking(part), answer, {"role": "user", "content": "white white"}]


def complete(client, messages=None, **options):
    return client.chat.completions.create(model="-", messages=messages or asking(CLIP), **options)


def test_chat_hears_a_clip_in_any_form_and_reads_the_earlier_turns(model, tmp_path):
    for number, sentence in enumerate(SENTENCES):
        (path := tmp_path / "a.wav").write_bytes(as_bytes(*said(number)))
        parts = [{"type": "audio", "audio": one} for one in (path, str(path), said(number))]
        for part in [*parts, input_audio(path.read_bytes())]:
            assert model.chat(asking(part)) == sentence
        assert model.chat(follow_up(part, sentence)).split() == [
            toy.WORDS[word] for word in sentence.split()
        ]
    assert list(model.chat_stream(asking(CLIP))) == ["white", "white red", "white red blue"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "nothing to answer"),
        (follow_up(CLIP, "red")[:-1], "nothing to answer"),
        ([{"role": "robot", "content": "red"}], "robot"),
        (asking({"type": "image_url"}), "image_url"),
        (asking(input_audio("a.wav")), "base64"),
        (asking({"type": "audio", "audio": "absent.wav"}), "absent.wav"),
        (asking({"type": "text", "text": "red " * 9000}), r"too long .* Shorten the input\."),
    ],
)
def test_a_mistake_in_the_messages_is_named(model, messages, cause):
    with pytest.raises(UserError, match=cause):
        model.chat(messages)


def test_a_model_that_holds_no_conversation_says_so():
    model = SpeechLM.from_pretrained(REPO / "test" / "fixtures" / "formats_1" / "model")
    with pytest.raises(UserError, match="not trained on dialogue"):
        model.chat(asking(CLIP))


def test_ask_prints_a_line_for_each_file_even_a_bad_one(talker, tmp_path, monkeypatch, capsys):
    paths = [str(tmp_path / name) for name in ("a b.wav", "absent.wav", "c.flac")]
    soundfile.write(paths[0], *said(0))
    soundfile.write(paths[2], *said(1))
    monkeypatch.setattr(sys, "argv", ["ask", str(talker), "", *paths, "--system", "white"])
    assert ask.main() == 2
    answers = SENTENCES[0], "", SENTENCES[1]
    assert capsys.readouterr().out.splitlines() == list(map("{}\t{}".format, paths, answers))
    monkeypatch.setattr(sys, "argv", ["ask", str(talker), "purple", paths[0]])
    assert ask.main() == 2  # So the question reaches the model, which knows no such word.
    monkeypatch.setattr(sys, "argv", ["ask", str(talker), paths[0]])
    with pytest.raises(SystemExit):
        ask.main()


def test_ask_without_a_file_prints_the_answer_alone(model, talker, monkeypatch, capsys):
    question = "weiß " * 60  # More bytes than a file's name may have.
    monkeypatch.setattr(sys, "argv", ["ask", str(talker), question, "--max-tokens", "2"])
    assert ask.main() == 0
    answer = model.chat([{"role": "user", "content": question}], max_frames=2)
    assert answer and capsys.readouterr().out == f"{answer}\n"


def test_a_completion_has_the_types_of_openai_s_client(client):
    raw = complete(client.with_raw_response, temperature=0, top_p=1, n=1, modalities=["text"])
    answer = ChatCompletion.model_validate_json(raw.text, strict=True)
    [choice], usage = answer.choices, answer.usage
    assert (choice.message.content, choice.finish_reason) == (SENTENCES[0], "stop")
    assert usage.completion_tokens == 3 == usage.total_tokens - usage.prompt_tokens
    assert "x-ignored-fields" not in raw.headers
    again = [*asking(CLIP), choice.message, {"role": "user", "content": "white white"}]
    assert complete(client, again).choices[0].message.content == "weiß rot blau"

    raw = complete(client.with_raw_response, max_tokens=2, top_p=0.5, n=2, stop=["red"])
    [choice] = raw.parse().choices
    assert (choice.message.content, choice.finish_reason) == ("white red", "length")
    assert raw.headers["x-ignored-fields"] == "top_p, n, stop"


def test_sampling_follows_the_seed(client):
    texts = [complete(client, temperature=9, seed=n % 3, max_tokens=6) for n in range(6)]
    texts = [one.choices[0].message.content for one in texts]
    assert texts[:3] == texts[3:] and len(set(texts)) > 1


def test_a_word_is_sent_before_the_next_is_known(client, steps):
    events = complete(client, stream=True, stream_options={"include_usage": True})
    chunks = [next(events)]
    for _ in range(3):
        steps.release()
        chunks.append(next(events))
    steps.release()
    *chunks, last = (ChatCompletionChunk.model_validate(c.to_dict()) for c in [*chunks, *events])
    choices = [chunk.choices[0] for chunk in chunks]
    assert [one.delta.content for one in choices] == ["", "white", " red", " blue", None]
    assert [one.finish_reason for one in choices] == [None] * 4 + ["stop"]
    assert last.usage.completion_tokens == 3 and len({one.id for one in [*chunks, last]}) == 1
    steps.release(4)
    with client.chat.completions.stream(model="-", messages=asking(CLIP)) as stream:
        assert stream.get_final_completion().choices[0].message.content == SENTENCES[0]


def test_an_answer_that_fills_the_context_is_not_passed_off_as_whole(model, monkeypatch):
    monkeypatch.setattr(model._decoder, "room", lambda *_: 2)
    monkeypatch.setattr("speechlm.api.inputs.FAR_TOO_LONG", 1000)
    with pytest.raises(CutOff):
        model.chat(asking(CLIP))
    with serving(model) as address, connect(address) as client:
        assert list(complete(client, stream=True))[-1].choices[0].finish_reason == "length"


def test_no_request_makes_the_server_open_a_path_or_an_address(client, tmp_path):
    (path := tmp_path / "mine.wav").write_bytes(as_bytes(*said(0)))
    fetched = []

    async def host(scope, receive, send):
        fetched.append(scope["path"])
        await Response(path.read_bytes())(scope, receive, send)

    with running(host) as other:
        for place in str(path), path.as_uri(), f"{other}/mine.wav":
            playlists = f"#EXTM3U\n#EXTINF:1,\n{place}\n", f"ffconcat version 1.0\nfile {place}\n"
            for part in [
                {"type": "audio", "audio": place},
                {"type": "audio_url", "audio_url": {"url": place}},
                {"type": "input_audio", "input_audio": place},
                {"type": "input_audio", "input_audio": {"url": place}, "audio": place},
                input_audio(place),
                *(input_audio(text.encode()) for text in playlists),
            ]:
                with pytest.raises(openai.BadRequestError):
                    complete(client, asking(part))
            # As text, the mark is a word that this model does not know.
            with pytest.raises(openai.BadRequestError, match="nothing like"):
                marked = asking({"type": "text", "text": "<audio>"})
                complete(client, marked, extra_body={"audios": [place]})
    assert not fetched


HALF_AN_HOUR = input_audio(as_bytes(np.zeros(1801 * 1000, np.int16), 1000, "FLAC"))


@pytest.mark.parametrize(
    ("messages", "status", "cause"),
    [
        ([{"role": "tool", "content": "red"}], 400, "messages[0].role: "),
        (asking({"type": "image_url"}), 400, "messages[1].content[0]: "),
        (asking(CLIP, input_audio(b"no sound" * 99)), 400, "format (messages[1].content[1];"),
        (asking(*[CLIP] * 33), 400, "32 clips"),
        (asking(*[{"type": "text", "text": "red " * 30_000}] * 2), 400, "200,000 characters"),
        (asking(*[{"type": "text", "text": "red"}] * 1001), 400, "1000 parts"),
        (asking({"type": "text", "text": "red " * 5000}), 400, "too long"),
        (asking(HALF_AN_HOUR, HALF_AN_HOUR), 400, "60 minutes"),
        (asking(input_audio(bytes(1 << 20))), 413, "limit of 1 MB"),
    ],
)
def test_a_refusal_names_its_cause_even_before_a_stream(client, messages, status, cause):
    with pytest.raises(openai.APIStatusError) as caught:
        complete(client, messages, stream=True)
    assert caught.value.status_code == status and cause in caught.value.body["message"]
    assert "speechlm-" not in caught.value.body["message"]


def test_chat_needs_the_key_waits_its_turn_and_is_dropped_when_its_client_goes(model, steps):
    with serving(model, access=Access(key="s3cret")) as address, connect(address) as client:
        with pytest.raises(openai.AuthenticationError):
            complete(client)
        with pytest.raises(openai.PermissionDeniedError):
            complete(client, extra_headers={"Origin": "http://other.example"})
    with serving(model, max_requests=1) as address, connect(address) as client:
        events = complete(client, stream=True)
        until(lambda: model.batched)
        with pytest.raises(openai.RateLimitError):
            complete(client)
        events.close()
        until(lambda: metric(address, "speechlm_requests_total", status="499"))
        steps.release()  # The one that has begun, of the four that it would take.
        until(lambda: not model.batched)
