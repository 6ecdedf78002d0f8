"""Subtitles as FFmpeg reads them."""

import re
from itertools import pairwise

import av
import numpy as np
import pytest

from speechlm.formats.transcript import Transcript, Word, join_words, split_words


def transcript(text, start=0.0):
    generator, words = np.random.default_rng(0), []
    for word in split_words(text):
        start += generator.choice([0, 0.3, 3], p=[0.85, 0.13, 0.02])
        words.append(Word(word, round(start, 3), round(start := start + len(word) * 0.07, 3)))
    return Transcript(text, words, start + 0.2)


def shown(path, text):
    """(start, end, lines) of each cue, without what FFmpeg takes for styling."""
    path.write_text(text, encoding="utf-8")
    with av.open(path) as file:
        return [
            (
                float(packet.pts * packet.time_base),
                float((packet.pts + packet.duration) * packet.time_base),
                re.sub(r"(?<!\\){\\[^}]*}|\u2060", "", cue.ass.decode().split(",", 8)[8]).split(
                    r"\N"
                ),
            )
            for packet in file.demux()
            if packet.size
            for cue in packet.decode()
        ]


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_cues_are_readable_and_hold_every_word_at_its_time(tmp_path, form):
    text = " ".join(
        ["We go on, and on and on without a mark for far more than two lines. No."] * 30
    )
    whole = transcript(text, start=3590)
    cues = shown(tmp_path / f"a.{form}", getattr(whole, form)())
    assert " ".join(line for *_, lines in cues for line in lines) == text
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for *_, lines in cues)
    assert (
        all(0 < end - start <= 7 for start, end, _ in cues) and cues[-1][1] <= whole.seconds + 1e-3
    )
    assert all(before[1] <= after[0] for before, after in pairwise(cues))
    assert np.mean([len(" ".join(lines)) for *_, lines in cues]) > 35
    words = iter(whole.words)
    for start, end, lines in cues:
        own = [next(words) for _ in " ".join(lines).split()]
        assert start == pytest.approx(own[0].start, abs=1e-3) and own[-1].end <= end + 1e-3
        assert all(after.start - before.end < 1 for before, after in pairwise(own))


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_text_is_never_markup(tmp_path, form):
    text = "<i>a</i> & b --> c"
    whole = Transcript(text, [Word(word, 1, 2) for word in text.split()], 3)
    assert shown(tmp_path / f"a.{form}", getattr(whole, form)()) == [(1, 2, [text])]


def test_a_script_without_spaces_is_cut_between_its_signs():
    text = "今天天气很好，我们去 Berlin 吧。" * 9
    assert split_words(text)[5:10] == ["好，", "我", "们", "去", "Berlin"]
    assert join_words(split_words(text)) == text
    assert all(len(segment.text) <= 84 for segment in transcript(text).segments)
