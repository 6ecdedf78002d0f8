import json

import pyarrow
import pyarrow.parquet
import pytest
from sample_data import json_lines, save_wav, table, tone, write_files

from speechlm.api.inputs import clips_of_corpus
from speechlm.errors import UserError
from speechlm.formats.readers.detect import read_corpus, read_sets
from speechlm.formats.splitting import prepare_sets

SPEAKERS = {f"u{n}": ("ann", "bob", "cy", "dee")[n % 4] for n in range(12)}
TEST = {"u1", "u2", "u3"}
MARKS = {key: "test" if key in TEST else "train" for key in SPEAKERS}

each_source = pytest.mark.parametrize(
    ("has_manifest", "name"), [(False, ""), (True, ""), (True, "all.csv")]
)


def lines(head, row, values=SPEAKERS):
    return head + "".join(row.format(key, value) + "\n" for key, value in values.items())


def only(mark):
    return {key: SPEAKERS[key] for key in MARKS if MARKS[key] == mark}


def corpus(folder, files, has_manifest=False, place=lambda key: f"wavs/{key}"):
    for number, key in enumerate(SPEAKERS):
        save_wav(folder / f"{place(key)}.wav", tone(hertz=200 + number))
    texts = {f"{place(key)}.txt": f"I say {key}" for key in SPEAKERS}
    rows = "".join(f"{place(key)}.wav,I say {key}\n" for key in SPEAKERS)
    return write_files(
        folder, ({"all.csv": "file,text\n" + rows} if has_manifest else texts) | files
    )


def split(folder, name=""):
    prepare_sets(folder / name, output := folder.with_name("out"))
    return [table(output / name / "utt2spk") for name in ("train", "valid", "test")]


@each_source
@pytest.mark.parametrize(
    "files",
    [
        {"speakers.csv": lines("file,speaker\n", "{}.wav,{}")},
        {"meta/info.tsv": lines("Speaker ID\tPath\n", "{1}\twavs\\{0}.wav")},
        {"info.csv": lines("speaker;id;note\n", "{1};{0};said at home alone")},
        {"info.jsonl": json_lines({"id": key, "spk": name} for key, name in SPEAKERS.items())},
        {"info.json": json.dumps({key: {"speaker": name} for key, name in SPEAKERS.items()})},
        {"who.jsonl": lines("", '{{"audio": "wavs/{}.wav", "speaker": "{}"}}')},
        {"utt2spk": lines("", "{} {}")},
        {"utt2spk.txt": lines("", "{}\t{}")},
        {"spk2utt": "ann u0 u4 u8\nbob u1 u5 u9\ncy u2 u6 u10\ndee u3 u7 u11\n"},
    ],
    ids=min,
)
def test_speakers_beside_the_transcripts_are_kept_apart(tmp_path, files, has_manifest, name):
    train, valid, test = split(corpus(tmp_path / "in", files, has_manifest), name)
    assert train | valid | test == SPEAKERS
    assert sum(len(set(part.values())) for part in (train, valid, test)) == 4


@each_source
@pytest.mark.parametrize(
    "files",
    [
        {"splits.csv": lines("file,split\n", "wavs/{}.wav,{}", MARKS)},
        {"splits/a.csv": lines("id,subset\n", "{},{}", MARKS)},
        {"flags.csv": lines("id,is_test\n", "{},{}", {key: key in TEST for key in MARKS})},
        {f"{m}.csv": lines("file,speaker\n", "{}.wav,{}", only(m)) for m in ("train", "test")},
        {"test.csv": lines("file\n", "{}.wav", only("test"))},
        {"test_ids.csv": lines("", "{}", only("test"))},
        {"split.json": json.dumps({"seed": 1} | {m: list(only(m)) for m in ("train", "test")})},
        {"meta/ids_test.txt": lines("", "{}", only("test"))},
        {"sets.jsonl": lines("", '{{"path": "wavs/{}.wav", "split": "{}"}}', MARKS)},
        {"split.json": json.dumps(MARKS)},
        {f"{m}.json": json.dumps(list(only(m)), indent=1) for m in ("train", "test")},
        {"utt2split": lines("", "{} {}", MARKS)},
        {"testing_list.txt": lines("", "{}.wav", dict.fromkeys([*TEST, *"abcdefg"]))},
    ],
    ids=min,
)
def test_the_test_set_of_another_file_is_not_trained_on(tmp_path, files, has_manifest, name):
    train, valid, test = split(corpus(tmp_path / "in", files, has_manifest), name)
    assert set(test) == TEST and set(train) | set(valid) == set(only("train"))


@each_source
@pytest.mark.parametrize("list_name", ["holdout.txt", "held_out_ids.csv"])
def test_a_list_that_holds_clips_out_must_say_for_what(tmp_path, has_manifest, name, list_name):
    files = {list_name: lines("", "{}", only("test")), "train.txt": lines("", "{}", only("train"))}
    with pytest.raises(UserError, match=f"'u1' is marked '{list_name[:-4]}', which is no set"):
        split(corpus(tmp_path / "in", files, has_manifest), name)


def test_other_corpora_give_a_named_manifest_nothing_and_the_log_says_so(tmp_path, caplog):
    caplog.set_level("INFO")
    files = {
        "old/who.csv": lines("file,speaker\n", "{}.wav,{}"),
        "more.csv": lines("file,speaker,text\n", "{}.wav,{},yes"),
        "broken.jsonl": "{,",
    }
    names = "train.csv", "test.00.csv", "test.01.csv"
    files |= {name: f"file,text\nwavs/u{n}.wav,yes\n" for n, name in enumerate(names)}
    sets = read_sets(corpus(tmp_path, files) / "train.csv")
    assert [one.speakers() for one in sets.values()] == [{"u1": "u1", "u2": "u2"}, {"u0": "u0"}]
    assert caplog.messages[-1] == "Not read, beside train.csv: more.csv, broken.jsonl"


@pytest.mark.parametrize("name", ["", "train.jsonl"])
@pytest.mark.parametrize("more", ["", ', "mood": "sad"'])
def test_json_of_speakers_is_the_manifest_where_nothing_has_transcripts(tmp_path, name, more):
    row = '{{"audio": "wavs/{0}.wav", "id": "x{0}", "speaker": "{1}"' + more + "}}"
    source = corpus(tmp_path, {f"{m}.jsonl": lines("", row, only(m)) for m in ("train", "test")})
    for path in source.glob("wavs/*.txt"):
        path.unlink()
    found = {role: dict(one.speakers()) for role, one in read_sets(source / name).items()}
    assert found == {m: {f"x{k}": v for k, v in only(m).items()} for m in ("train", "test")}


def test_a_further_column_of_utt2spk_stops(tmp_path):
    with pytest.raises(UserError, match=r"utt2spk:1: 'ann u0.wav' seems to be a speaker and"):
        read_corpus(corpus(tmp_path, {"utt2spk": lines("", "{0} {1} {0}.wav")}))


def test_a_table_gives_each_speaker_a_set_and_labels(tmp_path):
    people = "speaker,gender,split\nAnn,f,train\nbob,m,test\ncy,m,dev\ndee,f,train\n"
    files = {"a.csv": people, "utt2spk": lines("", "{} {}")}
    found = split(corpus(tmp_path / "in", files))
    assert [set(part.values()) for part in found] == [{"ann", "dee"}, {"cy"}, {"bob"}]
    assert table(tmp_path / "out/test/utt2gender") == {"u1": "m", "u5": "m", "u9": "m"}


def test_the_ids_in_a_table_of_speakers_are_not_those_of_clips(tmp_path):
    def place(key):
        return f"{int(key[1:]) // 3}/{key[1:]}"

    files = {"speakers.csv": "id,split\n0,train\n1,test\n2,val\n3,train\n"}
    assert set(split(corpus(tmp_path / "in", files, place=place))[2]) == {"3", "4", "5"}


def test_a_table_outweighs_the_names_of_folders_but_no_manifest(tmp_path):
    def place(key):
        return f"day{len(key)}/{key}"

    files = {"utt2spk": lines("", "{} {}")}
    assert read_corpus(corpus(tmp_path / "a", files, place=place)).speakers() == SPEAKERS
    files["all.csv"] = "file,text,speaker\nwavs/u0.wav,a b,eve\nwavs/u1.wav,c d,\n"
    assert read_corpus(corpus(tmp_path / "b", files, True)).speakers() == {"u0": "eve", "u1": "bob"}


def test_each_set_gets_its_own_speakers_where_the_names_of_clips_repeat(tmp_path):
    def place(key):
        return f"{MARKS[key]}/{list(only(MARKS[key])).index(key)}"

    files = {
        f"{mark}/who.csv": lines(
            "file,speaker\n", "{}.wav,{}", dict(enumerate(only(mark).values()))
        )
        for mark in ("train", "test")
    }
    sets = read_sets(corpus(tmp_path, files, place=place))
    found = {
        one.text(key).split()[-1]: one.speaker(key) for one in sets.values() for key in one.ids()
    }
    assert found == SPEAKERS


@pytest.mark.parametrize(
    ("column", "one", "other"), [("split", "train", "test"), ("spk", "a", "b")]
)
def test_two_sets_or_speakers_for_one_clip_stop_all_but_transcription(tmp_path, column, one, other):
    files = {"a.csv": f"id,{column}\nu0,{one}\n", "b.csv": f"file,{column}\n\nu0.wav,{other}\n"}
    with pytest.raises(UserError, match=rf"b.csv:3 gives 'u0' .* '{other}', but .*a.csv:2 gives"):
        read_sets(corpus(tmp_path, files))
    assert set(clips_of_corpus(tmp_path, 16000)[0]) == set(SPEAKERS)


def test_other_columns_become_tables_and_a_disputed_label_is_blank(tmp_path, caplog):
    rows = "file,mood,lang\nu0.wav,sad,de\nu1.wav,sad,en\nu1.wav,glad,en\nu2.wav,,\nu2.wav,glad,\n"
    tables = read_corpus(corpus(tmp_path, {"moods.csv": rows})).tables
    blank = dict.fromkeys(SPEAKERS, "")
    assert tables["utt2mood"] == blank | {"u0": "sad", "u2": "glad"}
    assert tables["utt2lang"] == blank | {"u0": "de", "u1": "en"}
    assert "1 label(s) have two values and get neither, such as mood of 'u1'" in caplog.text


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("ann u0\nbob u1\n", "utt2spk is not used"),
        ("u0 ann\n", "No file gives the speaker of 11 utterance(s), such as 'u1'"),
        ("u0 ann\nu99 bob\n", "1 line(s), such as 'u99', fit no clip"),
    ],
)
def test_speakers_that_do_not_fit_get_a_warning(tmp_path, caplog, rows, warning):
    read_corpus(corpus(tmp_path, {"utt2spk": rows}))
    assert warning in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"turns.csv": "file,start,end,speaker\nu0.wav,0,1,a\nu0.wav,1,2,b\n"},
        {"clip_durations.tsv": lines("clip\tduration[ms]\n", "{}.wav\t1000")},
        {"topics.csv": "id,topic\nu0,food\n"},
        {"results.csv": "file,hypothesis\nu0.wav,we say u0\n"},
        {"dataset_infos.json": '{"default": {"splits": {"train": {"rows": 1}}}}'},
    ],
    ids=min,
)
def test_other_tables_change_nothing(tmp_path, caplog, files):
    caplog.set_level("INFO")
    found = read_corpus(corpus(tmp_path, files))
    assert set(found.tables) == {"wav.scp", "text", "utt2spk"}
    assert all(key == name for key, name in found.speakers().items())
    assert [record.message.rpartition(": ")[2] for record in caplog.records] == list(files)


def test_a_faulty_table_stops_if_it_gives_speakers_and_else_gets_a_warning(tmp_path, caplog):
    read_corpus(corpus(tmp_path, {"a.csv": "file,note\nu0.wav,a,b\n"}))
    assert "they are not used: " in caplog.text and "a.csv:2: the row has more" in caplog.text
    with pytest.raises(UserError, match=r"b.csv:2: the row has more cells"):
        read_corpus(write_files(tmp_path, {"b.csv": "file,speaker\nu0.wav,Lee, Ann\n"}))


def test_labels_without_a_header_do_not_replace_the_transcripts(tmp_path):
    source = corpus(tmp_path, {"who.csv": lines("", "wavs/{}.wav,{}")})
    with pytest.raises(UserError, match=r"who.csv has no header, so cells such as 'ann' would"):
        read_corpus(source)
    write_files(source, {f"wavs/{key}.txt": f"{name.title()}!" for key, name in SPEAKERS.items()})
    assert read_corpus(source).tables["text"] == SPEAKERS


def test_a_table_names_the_clips_in_a_shard(tmp_path):
    clips = corpus(tmp_path / "loose", {}).glob("wavs/*.wav")
    rows = [{"audio": {"bytes": c.read_bytes(), "path": c.name}, "text": c.stem} for c in clips]
    source = write_files(tmp_path / "in", {"who.csv": lines("file,speaker\n", "{}.wav,{}")})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source / "data.parquet")
    assert read_corpus(source).speakers() == SPEAKERS
    assert read_corpus(source / "data.parquet").speakers() == SPEAKERS


def test_text_that_is_named_for_a_set_is_no_table(tmp_path):
    text = "order\nthank you, speaker, and so\none, two, three, four, five\n"
    assert "utt2split" not in read_corpus(corpus(tmp_path, {"test.txt": text})).tables


def test_speakers_in_another_encoding_stop(tmp_path):
    corpus(tmp_path, {"who.csv": "file,speaker\nu0.wav,José\n".encode("cp1252")})
    with pytest.raises(UserError, match=r"who.csv:2: this line is not UTF-8"):
        read_corpus(tmp_path)
