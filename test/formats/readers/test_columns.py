"""No field of a manifest is lost."""

import csv
import io
import logging

import numpy as np
import pytest
from sample_data import json_lines, kaldi_dir, lhotse_recording, save_wav, table, tone, write_files
from support import speechlm

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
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
        (",path,text\n0,a,hi", {"column_1": "0"}),  # The index, as pandas saves it.
    ],
)
def test_columns_that_would_give_one_table_are_all_kept(prepared, content, expected):
    tables = {path.name[4:]: table(path)["a"] for path in prepared(content).glob("utt2*")}
    assert tables == expected | {"spk": "a"}


ODD_ROWS = [
    {"take": f"t{n}", "mic": f"{name}.wav", "said": f"I say {name}", "source": f"person{n % 2}"}
    | {"id": "7", "target": "1", "start_frame": str(n)}
    for n, name in enumerate("abc")
]
ODD_COLUMNS = "id=take", "audio=mic", "text=Said", "speaker=source", "other=id", "other=target"


def odd_csv(folder):
    lines = [",".join(ODD_ROWS[0]), *(",".join(row.values()) for row in ODD_ROWS)]
    write_files(folder, {"rows.csv": "\n".join(lines)})


def odd_json(folder):
    write_files(folder, {"rows.jsonl": json_lines(ODD_ROWS)})


def odd_parquet(folder):
    import pyarrow.parquet

    rows = [row | {"mic": {"bytes": (folder / row["mic"]).read_bytes()}} for row in ODD_ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")


def odd_webdataset(folder):
    import webdataset

    with webdataset.TarWriter(str(folder / "rows.tar")) as tar:
        for row in ODD_ROWS:
            audio = (folder / row["mic"]).read_bytes()
            tar.write({"__key__": row["mic"][0], "wav": audio, "json": row})


def with_columns(source, output, *options):
    return speechlm("prepare", source, output, *(f"--column={option}" for option in options))


@pytest.mark.usefixtures("prepared")
@pytest.mark.parametrize("write", [odd_csv, odd_json, odd_parquet, odd_webdataset])
def test_the_user_says_which_column_is_which_field(tmp_path, write):
    write(tmp_path)
    out = tmp_path / "out"
    result = with_columns(next(tmp_path.glob("rows.*")), out, *ODD_COLUMNS)
    assert result.returncode == 0, result.stderr
    assert table(out / "text") == {"t0": "I say a", "t1": "I say b", "t2": "I say c"}
    assert table(out / "utt2spk") == {"t0": "person0", "t1": "person1", "t2": "person0"}
    assert set(table(out / "utt2id").values()) == {"7"}
    assert set(table(out / "utt2target").values()) == {"1"}
    clip = load_audio(dict(SortedAudioTable(out, "wav.scp").rows())["t1"], 16000)
    np.testing.assert_equal(clip, load_audio(AudioSource(str(tmp_path / "b.wav")), 16000))


@pytest.mark.usefixtures("prepared")
def test_a_column_that_is_other_divides_no_recording(tmp_path):
    write_files(tmp_path, {"m.csv": "id,audio,text,start_frame\nu,a.wav,x,0\nv,a.wav,y,9\n"})
    refused = with_columns(tmp_path / "m.csv", tmp_path / "out")
    assert "--column other=start_frame" in refused.stderr
    assert with_columns(tmp_path / "m.csv", tmp_path / "out", "other=start_frame").returncode == 0
    assert table(tmp_path / "out" / "utt2start_frame") == {"u": "0", "v": "9"}


@pytest.mark.usefixtures("prepared")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["text=sayd"], "has that column"),
        (["txt=said"], "Did you mean 'text'?"),
        (["start=start_frame"], "its unit is not read"),
        (["said"], "FIELD=NAME"),
        (["text=said", "text=take"], "given twice"),
        (["text=said", "speaker=SAID"], "given twice"),
    ],
)
def test_a_wrong_choice_of_columns_writes_nothing(tmp_path, options, cause):
    odd_parquet(tmp_path)
    result = with_columns(tmp_path / "rows.parquet", tmp_path / "out", *options)
    assert result.returncode == 2 and cause in result.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["text_normalized", "tgt_text"])
def test_the_transcripts_of_libritts_and_fairseq_are_found(prepared, name):
    output = prepared(json_lines([{"audio": "a.wav", "text_original": "Mr. A", name: "mister a"}]))
    assert table(output / "text") == {"a": "mister a"}


def test_a_manifest_without_a_transcript_tells_how_to_name_one(prepared, caplog):
    with caplog.at_level(logging.INFO):
        prepared(json_lines([{"audio": "a.wav", "ref_orig": "what was said"}]))
    assert "--column text=NAME" in caplog.text


@pytest.mark.parametrize("blank", ["N/A", "None", "null", float("nan")])
def test_a_placeholder_is_no_speaker(prepared, blank):
    speakers = {"a": blank, "b": blank, "c": "NA"}
    rows = [{"audio": f"{key}.wav", "text": "x", "speaker": who} for key, who in speakers.items()]
    assert table(prepared(json_lines(rows)) / "utt2spk") == {"a": "a", "b": "b", "c": "NA"}


def test_a_segment_marked_as_untranscribed_is_listed_and_not_scored(prepared, tmp_path):
    output = prepared("id,audio,text\na,a.wav,hello\nb,b.wav,IGNORE_TIME_SEGMENT_IN_SCORING\n")
    report = validate_dir(output, tmp_path / "dump", held_out=True)
    assert table(tmp_path / "dump" / "text") == {"a": "hello"}
    assert [(row.id, "not transcribed" in row.reason) for row in report.rejected] == [("b", True)]


def three_columns(tmp_path, row, texts):
    """Six clips of two speakers, in a list without a header."""
    lines = []
    for n in range(6):
        save_wav(tmp_path / "wavs" / f"u{n}.wav", tone())
        lines.append(row.format(n=n, who=n // 3, text=texts[n % len(texts)]))
    return write_files(tmp_path, {"metadata.csv": "\n".join(lines)})


SENTENCES = [f"This is sentence {n}." for n in range(6)]


@pytest.mark.parametrize("texts", [SENTENCES, SENTENCES[:3], list("一二三四五六")])
@pytest.mark.parametrize(
    "row", ["u{n}|{who}|{text}", "wavs/u{n}.wav|{who}|{text}", "u{n}|{text}|{who}"]
)
def test_the_speaker_of_a_list_without_a_header_is_not_its_text(tmp_path, row, texts):
    tables = read_corpus(three_columns(tmp_path, row, texts)).tables
    assert dict(tables["text"]) == {f"u{n}": texts[n % len(texts)] for n in range(6)}
    assert dict(tables["utt2spk"]) == {f"u{n}": str(n // 3) for n in range(6)}


@pytest.mark.parametrize("text", ["Mr. Lee has {}|Mister Lee has {}", "我有{}个|我有{}十个"])
def test_a_normalised_text_may_differ_in_every_row(tmp_path, text):
    texts = [text.format(n, n) for n in range(6)]
    tables = read_corpus(three_columns(tmp_path, "u{n}|{text}", texts)).tables
    assert list(tables["text"].values()) == [one.split("|")[1] for one in texts]


def test_a_text_in_two_forms_is_no_speaker_though_it_repeats(tmp_path):
    tables = read_corpus(three_columns(tmp_path, "u{n}|{text}", ["7|seven", "8|eight"])).tables
    assert list(tables["text"].values()) == ["seven", "eight"] * 3
    assert list(tables["text.raw_text"].values()) == ["7", "8"] * 3


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ("u{n}|{text}|mood{who}", SENTENCES),
        ("u{n}|{text}|1.{n}", SENTENCES),
        ("u{n}|name{who}|{text}", ["yes", "no", "stop"]),
        ("u{n}|{text}|Das ist Satz {n}.", SENTENCES),
    ],
)
def test_three_columns_that_could_be_anything_need_a_header(tmp_path, row, texts):
    with pytest.raises(UserError, match=r"metadata.csv:1: .* needs a header row"):
        read_corpus(three_columns(tmp_path, row, texts))


def test_qwens_prefix_gives_the_language_and_is_no_part_of_the_transcript(prepared):
    texts = "language German<asr_text>Ja.", "language None<asr_text>No.", "language is hard"
    rows = [{"audio": f"{key}.wav", "text": text} for key, text in zip("abc", texts, strict=True)]
    output = prepared(json_lines(rows))
    assert table(output / "text") == {"a": "Ja.", "b": "No.", "c": "language is hard"}
    assert table(output / "utt2lang") == {"a": "German", "b": "", "c": ""}


@pytest.mark.parametrize("header", ["audio,text\n", ""])
def test_a_transcripts_cell_may_name_its_file(prepared, tmp_path, header):
    write_files(tmp_path, {"texts/a.txt": "so it is\n", "b b.lab": "or not"})
    output = prepared(f"{header}a.wav,texts/a.txt\nb.wav,b b.lab\nc.wav,notes.txt\n")
    assert table(output / "text") == {"a": "so it is", "b": "or not", "c": "notes.txt"}


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("<|0.00|> So it<|1.20|><|1.20|> is.<|2.00|>", "So it is."),
        ("<|startoftranscript|><|en|><|notimestamps|>So.<|endoftext|>", "So."),
        ("<|en|><|transcribe|><|notimestamps|> So.<|endoftext|>", "So."),
        ("<|en|><|EMO_UNKNOWN|><|Speech|><|woitn|>so it is", "so it is"),
        ("<|happy|> so it is", "<|happy|> so it is"),
        ("So_x000D_\nit is_x000D_", "So it is"),
        ("type <|en|> first", "type <|en|> first"),
    ],
)
def test_whispers_tokens_and_excels_line_ends_are_no_words(prepared, cell, words):
    assert table(prepared(json_lines([{"audio": "a.wav", "text": cell}])) / "text") == {"a": words}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("audio,text,spk\na,x,ann\naudio,spk,text\nb,bob,y", ":3: this header differs"),
        ("audio,spk,text\na,ann,x\naudio,text\nb,y", ":3: this header differs"),
        ("a|x,,\nb|x, y, z\nc|x, y,", ":1: a spreadsheet has padded the rows with ','"),
        ("audio|text;\na|x;\nb|x; y", ":1: a spreadsheet has padded the rows with ';'"),
        ("source,target\na.wav,b.wav", ":2: 'target' .* names clips.*other=target"),
        ("a.wav,b.wav\nb.wav,c.wav", ":1: .* needs a header row"),
        ("audio,sentence,transcript\na,1,so it is", ":2: .* only numbers.*text=transcript"),
        ("audio,words,Utterance\na,3,so it is", ":2: .* only numbers.*text=Utterance"),
    ],
)
def test_a_table_whose_transcripts_would_be_something_else_stops(prepared, content, message):
    with pytest.raises(UserError, match=f"manifest{message}"):
        prepared(content)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("audio,text,kind\na,text,audio\nb,b.wav,x", ["text", "b.wav"]),
        ("a|x,\nb|x, y,\nc|x", ["x,", "x, y,", "x"]),
        ("audio,text,normalized_text\na,123,one two three", ["123"]),
        ("audio,target,note\na,7,it is loud", ["7"]),
    ],
)
def test_transcripts_that_only_look_like_something_else_are_kept(prepared, content, texts):
    assert list(table(prepared(content) / "text").values()) == texts


def test_a_target_that_names_clips_can_be_kept_as_audio(tmp_path):
    clips = [save_wav(tmp_path / f"{name}.wav", tone()) for name in "ab"]
    manifest = write_files(tmp_path, {"pairs.csv": "source,target\na.wav,b.wav"}) / "pairs.csv"
    speechlm("prepare", manifest, tmp_path / "out", "--column", "other=target")
    assert table(tmp_path / "out/target.scp") == {"a": str(clips[1])}


def test_milliseconds_after_a_colon_are_not_taken_for_seconds(prepared):
    output = prepared("id,audio,start,end,text\na,a,0:00,0:00:100,x\nb,b,0:00,0:00:00.1,y")
    ((key, _, reason),) = validate_dir(output).rejected
    assert key == "a" and "not in seconds" in reason


@pytest.mark.parametrize("cells", ["wav,1", "audio,text"])
def test_a_row_is_not_taken_for_the_header_by_its_cells(tmp_path, cells):
    rows = "".join(f"{name}.wav,{cells}\n" for name in "abc")
    with pytest.raises(UserError, match=r"list.csv:1: .*'mixture,from,to'.* needs a header row"):
        read_corpus(write_files(tmp_path, {"list.csv": "mixture,from,to\n" + rows}) / "list.csv")


@pytest.mark.parametrize("end", [{"end_time": 0.2}, {"duration": 0.1}])
def test_times_inside_the_audio_field_choose_a_part(prepared, end):
    row = {"id": "u", "audio": {"path": "a.wav", "start_time": 0.1, **end}, "duration": 9}
    assert table(prepared(json_lines([row | {"text": "x"}])) / "segments") == {"u": "a 0.1 0.2"}


def parts(texts, **times):
    rows = [{"id": f"u{n}", "audio": "a.wav", "text": text} for n, text in enumerate(texts)]
    return json_lines(row | {k: v[n] for k, v in times.items()} for n, row in enumerate(rows))


@pytest.mark.parametrize(
    "times",
    [
        {"start_ts": [0, 0.1]},
        {"segBegin": [0, 0.1]},
        {"timestamp": [[0, 0.1], [0.1, 0.2]]},
        {"start": [0, 0.1], "until": [0.1, 0.2]},
    ],
)
def test_times_of_another_name_never_give_each_text_the_whole_recording(prepared, times):
    with pytest.raises(UserError, match=f"manifest:2: '{min(times)}' divides .* --column end="):
        prepared(parts(["one", "two"], **times))
    assert len(table(prepared(parts(["same", "same"], **times)) / "text")) == 2


def test_unread_times_are_also_found_among_rows_that_lie_on_disk(prepared, monkeypatch):
    monkeypatch.setattr("speechlm.formats.spool.HELD_PAGES", 0)
    with pytest.raises(UserError, match="manifest:2: 'start_ts' divides"):
        prepared(parts(["one", "two"], start_ts=[0, 0.1]))


def test_a_sound_event_ends_at_its_offset(prepared):
    output = prepared("filename\tonset\toffset\tevent_label\na.wav\t0.1\t0.2\tdog\n")
    assert list(table(output / "segments").values()) == ["a 0.1 0.2"]


@pytest.mark.usefixtures("prepared")
def test_the_user_names_the_times(tmp_path):
    write_files(tmp_path, {"m.json": parts(["one", "two"], from_s=[0, 0.1], to_ms=[100, 200])})
    with_columns(tmp_path / "m.json", tmp_path / "out", "start=from_s", "end=to_ms")
    assert table(tmp_path / "out" / "segments") == {"u0": "a 0.0 0.1", "u1": "a 0.1 0.2"}


def test_ends_without_starts_that_divide_a_recording_stop(prepared):
    with pytest.raises(UserError, match=r"manifest:3: 'end' divides .*--column start="):
        prepared("path,end,text\na.wav,0.1,x\na.wav,0.2,y\n")
    assert table(prepared("path,end,text\na.wav,0.1,x\n") / "text") == {"a-00000000-00000100": "x"}


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"text": float("nan")}, "missing from text"),
        ({"text": "#NAME?"}, "a spreadsheet saved an error"),
        ({"_skipme": "wrong language"}, "_skipme is 'wrong language'"),
        ({"text": str("café".encode())}, "printed as Python's bytes"),
        ({"text": "texts/a.txt"}, "the transcript's file does not exist"),
        ({"_skipme": True}, "to be skipped"),
    ],
)
def test_what_stands_for_no_transcript_is_not_trained_on(prepared, cells, cause):
    rows = [{"id": key, "audio": key, "text": "nan", "_skipme": 0} for key in "ab"]
    output = prepared(json_lines([rows[0] | cells, rows[1]]))
    assert table(output / "text") == {"b": "nan"}
    ((key, _, reason),) = validate_dir(output).rejected
    assert key == "a" and cause in reason


@pytest.mark.parametrize("mark", ["NA", "nan", "None", "<NA>", "NULL", "\\N"])
def test_a_missing_value_is_no_transcript_among_sentences(prepared, mark):
    output = prepared(f"id,audio,text\na,a.wav,{mark}\nb,b.wav,so it is\n")
    assert table(output / "text") == {"b": "so it is"}
    ((key, _, reason),) = validate_dir(output).rejected
    assert key == "a" and f"missing value ({mark};" in reason
    output = prepared(f"id,audio,text\na,a.wav,{mark}\nb,b.wav,BA\n")
    assert table(output / "text") == {"a": mark, "b": "BA"}


@pytest.mark.parametrize(
    "content",
    [
        "audio,text\na.wav,so it\nis here\nb.wav,whole\n",
        "audio\ttext\tspeaker\na.wav\tso it\nis here\tann\nb.wav\twhole\tann\n",
        "text;audio\nso it\nis here;a.wav\nwhole;b.wav\n",
        "b|whole\na|so it\nis here\n",
    ],
)
def test_half_of_a_broken_transcript_is_not_kept(prepared, content):
    output = prepared(content)
    assert table(output / "text")["b"] == "whole" and "a" not in table(output / "text")
    assert sum("broken over lines 2 and 3" in r.reason for r in validate_dir(output).rejected) == 1


@pytest.mark.parametrize("below", ["b.wav", "\nTyped by Ann"])
def test_a_row_before_a_bare_clip_or_a_note_is_whole(prepared, below):
    assert table(prepared(f"audio,text\na.wav,so it is\n{below}\n") / "text") == {"a": "so it is"}


@pytest.mark.parametrize(
    "content",
    [
        '{"audio": "a", "text": "x"}\n{"audio": "b", "text": "y", "text": "z"}\n',
        '[{"audio": "b", "text": "y", "text": "z"}, {"audio": "a", "text": "x"}]',
        '[{"audio": "a", "text": "x"}, {"audio": "b", "text": "y", "text": "z"}]',
        '{"u": {"audio": "b", "text": "y", "text": "z"}}',
        '{"audio": "b", "text": "y", "text": "z"}',
    ],
)
def test_a_key_with_two_values_stops(prepared, content):
    with pytest.raises(UserError, match=r"manifest(:2)?: 'text' is given twice, with 'y' first"):
        prepared(content)
    assert "y" in table(prepared(content.replace('"z"', '"y"')) / "text").values()


def test_a_column_of_clips_stays_audio_with_a_blank_cell(prepared, tmp_path):
    output = prepared("path,text,clean\na,x,b.wav\nb,y,\nc,z,a.wav\n")
    assert table(output / "clean.scp") == {
        "a": f"{tmp_path}/b.wav",
        "b": "",
        "c": f"{tmp_path}/a.wav",
    }


def test_a_table_of_no_known_kind_in_a_kaldi_directory_is_named(tmp_path, caplog):
    files = {"text_spk1": "u1 a\n", "emotion.txt": "u2 sad\n", "README": "See it.\n"}
    write_files(kaldi_dir(tmp_path), files | {"utt2dur": "u1 0.1\n", "spk2utt": "ann u1 u2 u3\n"})
    read_corpus(tmp_path)
    assert "no kind of table: emotion.txt, text_spk1. To use" in caplog.text


@pytest.mark.parametrize(("column", "film"), [("video_path", "a.mp4"), ("original", "a.avi")])
def test_a_column_of_films_does_not_make_the_audio_unusable(prepared, tmp_path, column, film):
    write_files(tmp_path, {film: "no sound"})
    output = prepared(f"path,text,{column}\na,x,{film}\nb,y,{film}\n")
    assert validate_dir(output).utterances == 2 and len(table(output / f"utt2{column}")) == 2


@pytest.mark.parametrize("form", ["SPEAKER_{:02}", "spk_{}", "Speaker {}"])
@pytest.mark.parametrize(
    ("numbers", "people"),
    [
        ({"a": [0, 1, 0], "b": [0, 1, 2], "c": [1]}, 6),
        ({"a": [0, 1], "b": [0, 2], "c": [0, 3]}, 4),  # A host and guests.
        ({"a": [0, 1, 3], "b": [0, 2]}, 5),  # Some were filtered out.
        ({"a": [1], "b": [2]}, 2),
        ({"a": [1, 2], "b": [1, 2]}, 4),
        ({"a": [1, 2], "b": [2], "c": [2]}, 2),
        ({"a": [0, 0], "b": [0]}, 1),
    ],
)
def test_a_diarizers_numbers_count_within_their_recording(prepared, form, numbers, people):
    rows = [
        {"audio": name, "start": at / 50, "duration": 0.02, "text": "hi", "spk": form.format(one)}
        for name, own in numbers.items()
        for at, one in enumerate(own)
    ]
    speakers = table(prepared(json_lines(rows)) / "utt2spk")
    assert len(speakers) == len(rows) and len(set(speakers.values())) == people


@pytest.mark.parametrize("name", ["ActorID", "SpkrID", "Participant_ID", "talker"])
def test_the_speaker_has_other_names_in_other_fields_of_research(prepared, name):
    output = prepared(f"path,text,{name}\na,x,1001\nb,y,1002\n")
    assert table(output / "utt2spk") == {"a": "1001", "b": "1002"}
