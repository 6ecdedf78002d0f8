from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
from data_scripts import prepare, refusal
from support import REPO

CLIPS = REPO / "egs" / "demo" / "clips"
SMALL = ("--num_train", 300, "--num-valid", 60, "--num_test", 60)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return prepare("demo", "", tmp_path_factory.mktemp("demo") / "a b", *SMALL)


def test_the_clips_fit_in_3_megabytes():
    assert sum(path.stat().st_size for path in CLIPS.iterdir()) <= 3_000_000


def test_strings_say_their_text_with_renditions_of_their_own_set(sets):
    # Each rendition is recognised in the written audio by 32 samples from its middle.
    recordings = {path.stem: soundfile.read(path)[0] for path in CLIPS.glob("*.ogg")}
    marks = defaultdict(dict)
    for line in (CLIPS / "index.tsv").read_text().splitlines()[1:]:
        voice, word, start, end = line.split()
        middle = (int(start) + int(end)) // 2
        mark = np.round(recordings[voice][middle : middle + 32] * 32768).astype(np.int16)
        marks[voice][mark.tobytes()] = word
    assert sum(map(len, marks.values())) == 1800

    used = defaultdict(set)
    for name, tables in sets.items():
        for key, path in tables["wav.scp"].items():
            samples, rate = soundfile.read(path, dtype="int16")
            audio, voice = samples.tobytes(), marks[tables["utt2spk"][key]]
            heard = [
                mark for at in range(0, len(audio), 2) if (mark := audio[at : at + 64]) in voice
            ]
            assert rate == 16000
            assert [voice[mark] for mark in heard] == tables["text"][key].split()
            used[name].update(heard)
    assert not used["train"] & (used["valid"] | used["test"])
    assert not used["valid"] & used["test"]


def test_sizes_voices_and_lengths(sets):
    assert [len(sets[name]["text"]) for name in ("train", "valid", "test")] == [300, 60, 60]
    for tables in sets.values():
        assert set(tables["utt2spk"].values()) == {"cori", "john", "ljspeech"}
        assert {len(text.split()) for text in tables["text"].values()} == {1, 2, 3, 4}


def test_the_test_set_is_the_same_whatever_the_size_of_train(sets, tmp_path):
    other = prepare("demo", "", tmp_path, *SMALL, "--num_train", 3)["test"]
    assert other["text"] == sets["test"]["text"]
    for key, path in other["wav.scp"].items():
        assert Path(path).is_relative_to(tmp_path / "store")
        assert Path(path).read_bytes() == Path(sets["test"]["wav.scp"][key]).read_bytes()


def test_mistakes(tmp_path):
    assert "Leave out --corpus" in refusal("demo", tmp_path, tmp_path)
    assert "1 or more" in refusal("demo", "", tmp_path, "--num_train", 0)
