import json
import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import soundfile
from data_scripts import prepare, refusal

WORDS = {"0": "zero", "7": "seven"}
INDICES = {"test": {0, 4}, "valid": {5, 7}, "train": {8, 49}}


def make_corpus(folder, speakers=("ann", "bob"), indices=(0, 4, 5, 7, 8, 49)):
    """Tones in place of speech: ann's are quiet, and bob's would clip if noise were added."""
    (folder / "recordings").mkdir(parents=True)
    for digit, speaker, index in product(WORDS, speakers, indices):
        tone = np.sin(np.arange(2001 + index) * 0.3) * (0.05 if speaker == "ann" else 0.99)
        soundfile.write(folder / "recordings" / f"{digit}_{speaker}_{index}.wav", tone, 8000)
    return folder


def fields(path):
    return Path(path).stem.split("_")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("fsdd") / "a b")


@pytest.fixture(scope="module")
def sets(folder):
    return prepare("fsdd", folder, folder)


def test_sets_words_sources_and_prompts(sets):
    for name, indices in INDICES.items():
        tables = sets[name]
        assert len(tables["wav.scp"]) == 8
        for key, path in tables["wav.scp"].items():
            digit, speaker, index = fields(path)
            source, prompt = fields(tables["source.scp"][key]), fields(tables["prompt.scp"][key])
            assert (tables["text"][key], tables["utt2spk"][key]) == (WORDS[digit], speaker)
            assert source[0] == digit and source[1] != speaker
            assert prompt[0] != digit and prompt[1] == speaker
            assert {int(index), int(source[2]), int(prompt[2])} <= indices


def check_questions(folder):
    """Each set asks of its own clips, in words of its own, and has the right answers."""
    wordings = []
    for name, indices in INDICES.items():
        lines = (folder / f"out/questions_{name}/dialogue.jsonl").read_text().splitlines()
        rows = list(map(json.loads, lines))
        asked = {m["content"] for row in rows for m in row["messages"] if m["role"] == "user"}
        wordings.append({re.sub(r"<audio>|\W", "", text.lower()) for text in asked})
        for row in (row for row in rows if "audios" in row):
            digit, speaker, index = fields(*row["audios"])
            assert min(indices) <= int(index) <= max(indices)
            if name != "train" and digit in WORDS:
                right = {"digit": WORDS[digit], "speaker": speaker}
                right["parity"] = "even" if digit == "0" else "odd"
                assert row["messages"][1]["content"] == right[row["id"].rpartition("-")[2]]
    assert len(set.union(*wordings)) == sum(map(len, wordings))


def test_questions(sets, folder):
    check_questions(folder)


def test_noise_has_the_stated_level_and_does_not_clip(sets, folder):
    ratios = []
    for tables in map(sets.get, INDICES):
        for key, path in tables["noisy.scp"].items():
            clean, noisy = soundfile.read(tables["wav.scp"][key])[0], soundfile.read(path)[0]
            assert Path(path).is_relative_to(folder / "store")
            assert len(noisy) == len(clean) and np.abs(noisy).max() < 0.995
            if tables["utt2spk"][key] == "ann":
                ratios.append(10 * np.log10(np.sum(clean**2) / np.sum((noisy - clean) ** 2)))
    assert -5.01 < min(ratios) < -1 and 1 < max(ratios) < 5.01


def test_the_recordings_folder_gives_the_same_data(sets, folder, tmp_path):
    for name, tables in prepare("fsdd", folder / "recordings", tmp_path).items():
        for key, path in tables.pop("noisy.scp", {}).items():
            assert Path(path).read_bytes() == Path(sets[name]["noisy.scp"][key]).read_bytes()
        assert tables.items() <= sets[name].items()


def test_damaged_and_stray_files_are_listed_and_the_test_set_stays_whole(tmp_path):
    recordings = make_corpus(tmp_path, speakers=["ann"]) / "recordings"
    for name in ("0_ann_8.wav", "7_ann_0.wav", "0_ann_9 copy.wav", "._0_ann_0.wav"):
        (recordings / name).write_bytes(b"no audio")
    sets = prepare("fsdd", tmp_path, tmp_path)
    train, test = sets["train"], sets["test"]
    assert len(test["noisy.scp"]) == 4 and "7_ann_0" not in str(test["prompt.scp"])
    assert len((tmp_path / "store/dropped.tsv").read_text().splitlines()) == 2
    assert sorted(train["wav.scp"]) == ["ann-0-49", "ann-7-08", "ann-7-49"]
    assert "source.scp" not in train and "0_ann_8" not in str(train["prompt.scp"])


def test_mistakes(tmp_path):
    assert "is not a folder" in refusal("fsdd", tmp_path / "missing", tmp_path)
    assert "holds no file like" in refusal("fsdd", tmp_path, tmp_path)
    assert "for the valid set" in refusal("fsdd", make_corpus(tmp_path, indices=[0, 8]), tmp_path)


def test_the_real_corpus(corpora, tmp_path):
    sets = prepare("fsdd", corpora / "fsdd", tmp_path)
    assert [len(sets[name]["source.scp"]) for name in INDICES] == [300, 180, 2520]
    check_questions(tmp_path)
