"""Each clip in a folder gets its own words, though other speakers' clips have its name."""

import random
from collections import defaultdict

import pytest
from sample_data import save_wav, table, tone, write_files

from speechlm.errors import UserError
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.detect import read_corpus, read_sets

# A clip, the file with its words, and what comes before those in a list.
LAYOUTS = [
    ("{s}/{n}.wav", "{s}/{n}.txt", ""),
    ("{s}/wav/{n}.wav", "{s}/txt/{n}.txt", ""),
    ("{s}/wav/{n}.wav", "{s}/{n}.lab", ""),
    ("wav/{s}/{n}.wav", "txt/{s}/{n}.txt", ""),
    ("audio/16k/{s}/{n}.wav", "labels/{S}/final/{n}.txt", ""),
    ("wav/{a}/{b}/{n}.wav", "txt/{a}/{b}/{n}.txt", ""),
    ("{s}/{n}.wav", "{s}/transcripts.txt", "{n} "),
    ("{s}/wav/{n}.wav", "{s}/etc/transcripts.txt", "{n} "),
    ("wav/{s}/{n}.wav", "transcripts.txt", "{s}/{n} "),
    ("wav/{s}/{n}.wav", "transcripts.txt", "D:\\old\\{s}\\{n}.wav "),
]
SPEAKERS = {"ann": (1, 2), "bob": (2, 1), "cy": (1, 1)}


def texts_by_clip(folder):
    corpus = read_corpus(folder)
    texts, clips = corpus.tables.get("text", {}), corpus.tables["wav.scp"]
    return {clips[key].removeprefix(f"{folder}/"): text for key, text in texts.items()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("clip", "text", "start"), LAYOUTS)
def test_with_files_missing_each_clip_has_its_own_words_or_none(tmp_path, clip, text, start, seed):
    draw, files, pairs, orphans = random.Random(seed), defaultdict(str), {}, 0
    for speaker, (a, b) in SPEAKERS.items():
        for number in range(30):
            names = {"s": speaker, "S": speaker.upper(), "a": a, "b": b, "n": number}
            has_clip, has_text = (number == 0 or draw.random() < 0.6 for _ in range(2))
            words = f"{speaker} says number {number}"
            if has_clip:
                files[clip.format(**names)] = ""
            if has_text:
                files[text.format(**names)] += f"{start.format(**names)}{words}\n"
            if has_clip and has_text:
                pairs[clip.format(**names)] = words
            orphans += has_text and not has_clip
    folder = write_files(tmp_path / "ann", files)  # The corpus's own name tells nothing.
    assert texts_by_clip(folder) == pairs
    reasons = [row.reason for row in read_corpus(folder).rejected]
    assert len(reasons) == orphans and all("has no audio file" in reason for reason in reasons)


def test_where_no_names_repeat_a_transcript_may_lie_among_other_clips(tmp_path):
    files = {"may/a.wav": "", "june/b.wav": "", "may/a.txt": "first", "may/b.txt": "second"}
    expected = {"may/a.wav": "first", "june/b.wav": "second"}
    assert texts_by_clip(write_files(tmp_path, files)) == expected


@pytest.mark.parametrize(("file", "content"), [("txt/1.txt", "hi"), ("transcripts.txt", "1 hi")])
def test_a_transcript_that_fits_several_clips_is_listed_with_them(tmp_path, file, content):
    write_files(tmp_path, {"noise/1.wav": "", "speech/wav/1.wav": "", file: content})
    [row] = (corpus := read_corpus(tmp_path)).rejected
    assert "text" not in corpus.tables and "may be for several clips" in row.reason
    assert all(name in row.reason for name in (file, "noise/1.wav", "speech/wav/1.wav"))


def test_a_line_without_its_clip_does_not_cost_another_speaker_the_clip_of_that_name(tmp_path):
    for name in "ann/1.wav", "bob/1.wav", "bob/2.wav":
        save_wav(tmp_path / "in" / name, tone())
    lists = {"ann/transcripts.txt": "1 a\n2 b\n", "bob/transcripts.txt": "1 c\n2 d\n"}
    prepare(write_files(tmp_path / "in", lists), tmp_path / "out")
    assert table(tmp_path / "out/text") == {"ann-1": "a", "bob-1": "c", "2": "d"}
    assert [row.id for row in validate_dir(tmp_path / "out").rejected] == ["ann/2"]


WORDS = ["- so, it is", "note: a | b", "open a.wav now", "你好", "1 - 2 = -1"]
SIGNS = [" ", "\t", "|", " | ", ": ", " : ", " = ", " - ", " \u2014 "]


@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize("name", ["a{}", "a{}.wav", "New Recording {}.WAV", "at_11:0{}:07"])
def test_a_sign_after_the_names_in_a_list_is_no_word(tmp_path, name, sign):
    names = [name.format(number) for number in range(len(WORDS))]
    clips = [one if "." in one else f"{one}.wav" for one in names]
    lines = "".join(f"{one}{sign}{words}\n" for one, words in zip(names, WORDS, strict=True))
    write_files(tmp_path, dict.fromkeys(clips, "") | {"transcripts.txt": lines})
    assert texts_by_clip(tmp_path) == dict(zip(clips, WORDS, strict=True))


@pytest.mark.parametrize("sign", SIGNS)
def test_nor_is_one_after_the_name_in_a_clips_own_file(tmp_path, sign):
    files = {"a.wav": "", "a.txt": f"a.wav{sign}so it is\n", "b.wav": "", "b.txt": "b - c: d\n"}
    expected = {"a.wav": "so it is", "b.wav": "b - c: d"}
    assert texts_by_clip(write_files(tmp_path, files)) == expected


def test_a_line_that_lacks_the_sign_of_the_others_is_read(tmp_path):
    files = dict.fromkeys(["a.wav", "b.wav", "c.wav"], "") | {"transcripts.txt": "a|x\nb y\nc|z"}
    assert texts_by_clip(write_files(tmp_path, files)) == {"a.wav": "x", "b.wav": "y", "c.wav": "z"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{}.wav|ann|so it is", "has further columns"),
        ("{} | so it is | 1.5", "has further columns"),
        ("{}.wav,so it is", "is a table"),
        ('{}\t"say ""so"""', "is a table"),
        ("{};so it is", "is a table"),
    ],
)
def test_a_list_that_is_a_table_stops(tmp_path, line, message):
    files = {"a.wav": "", "b.wav": "", "transcripts.txt": "\n".join(map(line.format, "ab"))}
    with pytest.raises(UserError, match=rf"transcripts\.txt.* {message}"):
        read_corpus(write_files(tmp_path, files))


@pytest.mark.parametrize("line", ['{}.wav,"say ""so"""', '{}|"say ""so"""', '{}\t"say ""so"""'])
def test_such_a_table_is_read_under_the_name_that_is_advised(tmp_path, line):
    files = {"a.wav": "", "b.wav": "", "transcripts.csv": "\n".join(map(line.format, "ab"))}
    assert texts_by_clip(write_files(tmp_path, files)) == {"a.wav": 'say "so"', "b.wav": 'say "so"'}


ROLES = {"ann": "train", "bob": "train", "cy": "dev", "di": "test"}


def split_corpus(folder, clip, text, start, speakers=ROLES):
    files = defaultdict(str)
    for speaker, role in speakers.items():
        for number in range(2):
            names = {"r": role, "s": speaker, "n": number}
            files[clip.format(**names)] = ""
            files[text.format(**names)] += f"{start.format(**names)}{speaker} says {number}\n"
    return write_files(folder, files)


@pytest.mark.parametrize(
    "layout",
    [
        ("{r}/{s}/{s}{n}.wav", "transcripts.txt", "{s}{n} "),
        ("audio/{r}/{s}/{s}{n}.wav", "transcripts.txt", "{s}{n} "),
        ("{r}/{s}/{s}{n}.wav", "{r}_transcripts.txt", "{s}{n} "),
        ("{r}_wav/{s}/{s}{n}.wav", "{r}_txt/{s}{n}.txt", ""),
        ("{r}/{s}/{n}.wav", "texts/{r}/{s}/{n}.txt", ""),
        ("{r}/{s}/{n}.wav", "transcripts.txt", "{r}/{s}/{n}.wav|"),
    ],
)
def test_transcripts_outside_the_folders_of_the_sets_are_read(tmp_path, layout):
    sets = read_sets(split_corpus(tmp_path, *layout))
    for role, speakers in {"train": ["ann", "bob"], "valid": ["cy"], "test": ["di"]}.items():
        texts, clips = sets[role].tables["text"], sets[role].tables["wav.scp"]
        assert sorted(texts.values()) == [f"{one} says {n}" for one in speakers for n in range(2)]
        assert all(clips[key].split("/")[-2] == text.split()[0] for key, text in texts.items())
        assert not sets[role].rejected
    assert set(sets["train"].speakers().values()) == {"ann", "bob"}


def test_what_is_wrong_with_those_is_listed_in_its_set(tmp_path):
    layout = "{r}/{s}/{s}{n}.wav", "transcripts.txt", "{s}{n} "
    split_corpus(tmp_path, *layout, ROLES | {"ed": "extra"})
    write_files(tmp_path, {"a/di0.txt": "yes", "b/di0.txt": "no"})
    (tmp_path / "dev/cy/cy1.wav").unlink()
    sets = read_sets(tmp_path)
    listed = {role: {r.id: r.reason.split(" (")[0] for r in sets[role].rejected} for role in sets}
    assert listed == {
        "train": {"cy1": "the transcript has no audio file"}
        | dict.fromkeys(["ed0", "ed1"], "its folder is in no set"),
        "valid": {},
        "test": {"di0": "the clip has several transcripts"},
    }
    assert list(sets["train"].ids()) == ["ann0", "ann1", "bob0", "bob1"]


def test_sets_without_transcripts_say_why(tmp_path, caplog):
    caplog.set_level("INFO")
    read_sets(split_corpus(tmp_path / "a", "{r}/{s}{n}.wav", "content.txt", "{s}{n} "))
    assert "other file(s), such as content.txt" in caplog.text
    sets = read_sets(split_corpus(tmp_path / "b", "{r}/{s}/{n}.wav", "{s}.trans.txt", "{n} "))
    assert ["several clips" in row.reason for row in sets["train"].rejected] == [True] * 8


def test_a_set_that_is_a_link_into_the_corpus_is_kept(tmp_path):
    speakers = {"ann": "train", "di": "all"}
    split_corpus(tmp_path, "{r}/{s}{n}.wav", "{r}/{s}{n}.txt", "", speakers)
    write_files(tmp_path, {f"train/b{n}.wav": "" for n in range(3)})
    write_files(tmp_path, {f"texts/b{n}.txt": "words" for n in range(3)})
    (tmp_path / "test").symlink_to("all")
    assert list(read_sets(tmp_path)["test"].ids()) == ["di0", "di1"]
