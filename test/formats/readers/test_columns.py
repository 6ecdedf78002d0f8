"""No field of a manifest is lost."""

import csv
import io
import logging

import numpy as np
import pytest
from sample_data import json_lines, lhotse_recording, save_wav, table, tone, write_files

from speechlm.errors import UserError
from speechlm.formats.audio.loading import load_audio
from speechlm.formats.corpus import combine
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.splitting import prepare_sets


@pytest.fixture
def prepared(tmp_path):
    for number, name in enumerate("abc"):
        save_wav(tmp_path / f"{name}.wav", tone(hertz=200 + number))

    def run(content):
        prepare(write_files(tmp_path, {"manifest": content}) / "manifest", tmp_path / "out")
        return tmp_path / "out"

    return run


@pytest.mark.parametrize("names", [(0, 1), (1, 2), ("A", "B"), ("left", "right"), ([0], [1])])
@pytest.mark.parametrize("times", [{}, {"offset": 0.0, "duration": 0.1}])
def test_each_row_gets_its_channel(prepared, tmp_path, names, times):
    call = np.stack([tone(hertz=301), tone(hertz=703)], axis=1)
    save_wav(tmp_path / "call.wav", call)
    rows = [{"audio": "call.wav", "channel": c, "text": n, **times} for n, c in enumerate(names)]
    output = prepared(json_lines(rows))
    sources = dict(SortedAudioTable(output, "wav.scp").rows())
    assert len(sources) == 2
    for key, side in table(output / "text").items():
        np.testing.assert_allclose(load_audio(sources[key], 8000), call[:, int(side)], atol=1e-4)


@pytest.mark.parametrize("names", [(0, 1), (1, 1), ("BBC", "radio")])
def test_mono_files_are_whole_whatever_their_channel(prepared, names):
    output = prepared(f"path,text,channel\na,x,{names[0]}\nb,y,{names[1]}\n")
    assert validate_dir(output).utterances == 2
    assert not (output / "segments").exists()


def test_channels_that_no_file_tells_how_to_count_stop(prepared):
    rows = "path,text,channel\nmemory://a.wav,x,{}\nmemory://a.wav,y,{}\n"
    with pytest.raises(UserError, match="manifest: the channels may count from 0 or from 1"):
        prepared(rows.format(1, 2))
    segments = table(prepared(rows.format("left", "right")) / "segments")
    assert sorted(line.split()[-1] for line in segments.values()) == ["0", "1"]


def test_a_misspelt_channel_is_listed(prepared, tmp_path):
    save_wav(tmp_path / "call.wav", np.stack([tone(), tone()], axis=1))
    output = prepared("id,path,text,channel\nx,call,x,\uff11\ny,call,y,lfet\nz,call,z,both\n")
    assert table(output / "segments") == {"x": "call 0.0 -1 1", "z": "call 0.0 -1"}
    assert [row.id for row in validate_dir(output).rejected] == ["y"]


def test_columns_become_tables_and_blank_cells_cost_no_row(prepared, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    output = prepared(
        "path,text,Emotion,translation,German,noisy,lang,notes,num_takes,duration\n"
        "a.wav,x,very sad,non,eins zwei drei,b.wav,en,,1,9\n"
        "b.wav,y,,,vier,c.wav,,,2,9\n"
    )
    assert table(output / "utt2emotion") == {"a": "very sad", "b": ""}
    assert table(output / "text.translation") == {"a": "non", "b": ""}
    assert table(output / "text.german")["b"] == "vier"
    assert table(output / "noisy.scp")["b"] == str(tmp_path / "c.wav")
    assert table(output / "utt2lang") == {"a": "en", "b": ""}
    assert table(output / "utt2column_num_takes") == {"a": "1", "b": "2"}
    assert validate_dir(output).rejected == validate_dir(output, held_out=True).rejected == []
    for name in (tmp_path / "manifest").read_text().partition("\n")[0].split(","):
        assert f"'{name}' -> " in caplog.text
    assert "'notes' -> not kept" in caplog.text


def test_several_prompts_for_one_clip_are_several_utterances(prepared):
    rows = [("a.wav", "Who?", "Ann"), ("a.wav", "When?", "Now"), ("b.wav", "Who?", "Bob")]
    output = prepared(json_lines({"audio": a, "prompt": p, "text": t} for a, p, t in rows))
    tables = [table(output / name) for name in ("wav.scp", "text.prompt", "text")]
    assert {tuple(own[key][-5:] for own in tables) for key in tables[0]} == set(rows)
    assert "b" in tables[0]


def test_lhotse_and_dialogue_fields_are_kept(prepared):
    span = {"id": "s", "start": 0, "duration": 0.1, "text": "x", "gender": "f"}
    span["custom"] = {"translated_text": {"fr": "oui"}}
    cut = {"id": "c", "duration": 0.1, "supervisions": [span], "custom": {"snr": 3}}
    output = prepared(json_lines([{**cut, "recording": lhotse_recording("r", "a.wav", 0.1)}]))
    names = "utt2gender", "text.translated_text_fr", "utt2snr"
    assert [table(output / name)["c"] for name in names] == ["f", "oui", "3"]
    record = {"example_id": "d", "messages": [["user", "text", "hi"]], "topic": "x", "spk": "ann"}
    output = prepared(json_lines([record]))
    assert [table(output / name) for name in ("utt2topic", "utt2spk")] == [{"d": "x"}, {"d": "ann"}]


def test_a_column_has_one_name_in_every_set(prepared, tmp_path):
    files = {"train.csv": "path,text,de\na,x,eins zwei drei\nb,x,ja\n"}
    files["test.csv"] = "path,text,de\nc,x,nein\n"
    prepare_sets(write_files(tmp_path / "in", files), tmp_path / "out")
    assert table(tmp_path / "out/test/text.de") == {"c": "nein"}


def test_joining_keeps_a_label_that_one_part_lacks(tmp_path):
    write_files(tmp_path, {"x/text": "a x\n", "x/utt2lang": "a en\n", "y/text": "b y\n"})
    joined = combine((tmp_path / name, read_corpus(tmp_path / name)) for name in "xy")
    assert dict(joined.tables["utt2lang"]) == {"a": "en", "b": ""}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "cell",
    ["long, " * 30_000, "first\nas in b.wav\n\nlast", 'one\nsay "hi" there\nthree', "a\r\nb\n\tc"],
    ids=["long", "file name", "quotes", "tab"],
)
def test_any_cell_that_the_csv_module_writes_is_read(prepared, delimiter, order, cell):
    if delimiter in cell.strip(", ") and "\n" in cell:
        cell = cell.replace("\n\t", "\n")  # That line would be a whole row.
    text = io.StringIO()
    rows = [["path", "text"], ["a.wav", cell], ["b.wav", "y"]]
    csv.writer(text, delimiter=delimiter).writerows(row[::order] for row in rows)
    assert table(prepared(text.getvalue()) / "text") == {"a": " ".join(cell.split()), "b": "y"}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("path,text,Mood,mood,mood_2\na,hi,x,y,z", {"mood": "x", "mood_2": "z", "mood_2_2": "y"}),
        ("path,text,mood,mood,mood 4\na,hi,x,y,z", {"mood": "x", "mood_4": "z", "mood_4_2": "y"}),
        ('{"path": "a", "text": "hi", "m": {"a": 1}, "m.a": 2}', {"m_a": "1", "m_a_2": "2"}),
        ("path,text,speaker,spk,column_spk\na,hi,a,x,y", {"column_spk": "x", "column_spk_2": "y"}),
    ],
)
def test_columns_that_would_give_one_table_are_all_kept(prepared, content, expected):
    tables = {path.name[4:]: table(path)["a"] for path in prepared(content).glob("utt2*")}
    assert tables == expected | {"spk": "a"}
