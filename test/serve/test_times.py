"""Subtitles, word times and long uploads, with the demo's model and clips at known times."""

import io
import re

import openai
import pytest
import soundfile
from openai.types.audio import TranscriptionVerbose
from serving import TALK, connect, serving, talk

from speechlm.api import transcription


@pytest.fixture(scope="module")
def upload():
    soundfile.write(file := io.BytesIO(), *talk(), format="FLAC")
    return "talk.flac", file.getvalue()


@pytest.fixture(scope="module")
def create(demo):
    with serving(demo) as address, connect(address) as client:
        yield client.audio.transcriptions.with_raw_response.create


def test_words_and_segments_have_their_times_and_openai_s_types(create, upload):
    timed = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    raw = create(model="-", file=upload, **timed)
    heard = TranscriptionVerbose.model_validate_json(raw.text, strict=True)
    assert heard.text == " ".join(TALK.values()) and "x-ignored-fields" not in raw.headers
    assert [word.word for word in heard.words] == heard.text.split()
    assert [segment.text for segment in heard.segments] == list(TALK.values())
    for found in heard.segments, heard.words[::2]:
        assert [one.start for one in found] == pytest.approx(list(TALK), abs=0.2)

    *deltas, done = create(model="-", file=upload, stream=True, **timed).parse()
    assert "".join(one.delta for one in deltas) == done.text == heard.text
    assert done.to_dict()["words"] == [word.to_dict() for word in heard.words]


@pytest.mark.parametrize(("form", "point"), [("srt", ","), ("vtt", r"\.")])
def test_subtitles_come_as_text(create, upload, form, point):
    text = create(model="-", file=upload, response_format=form).parse()
    assert text.startswith("1\n" if form == "srt" else "WEBVTT\n")
    cues = re.findall(rf"^00:(\d\d):(\d\d){point}(\d\d\d) --> \S+\n(.*)", text, re.MULTILINE)
    assert [cue[-1] for cue in cues] == list(TALK.values())
    starts = [60 * int(minute) + float(f"{second}.{part}") for minute, second, part, _ in cues]
    assert starts == pytest.approx(list(TALK), abs=0.2)


def test_a_long_upload_is_not_lost_for_one_piece(create, upload, monkeypatch):
    finished = transcription.Transcription._finished

    def cut_off(*arguments):
        piece = finished(*arguments)
        return piece._replace(why_cut_off="it loops" if piece.start > 9 else None)

    monkeypatch.setattr(transcription.Transcription, "_finished", cut_off)
    raw = create(model="-", file=upload)
    assert raw.parse().text == " ".join(TALK.values())
    assert raw.parse().warning == raw.headers["x-warning"] and "loops" in raw.parse().warning


def test_the_limit_on_length_is_the_operators(demo, upload):
    with (
        serving(demo, max_minutes=1) as address,
        connect(address) as client,
        pytest.raises(openai.BadRequestError, match=r"1 minutes.*--max-minutes"),
    ):
        client.audio.transcriptions.create(model="-", file=upload)
