import csv
import gzip
import io
import json
import os

import numpy as np
import pytest
import soundfile
from sample_data import (
    append,
    every_format,
    json_lines,
    kaldi_dir,
    lhotse_recording,
    save_wav,
    snapshot,
    table,
    tone,
    write_files,
)
from support import speechlm

from speechlm.errors import UserError
from speechlm.formats.audio.loading import load_audio
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.detect import read_corpus


@pytest.fixture
def prepared(tmp_path):
    """Prepare a manifest that lies beside a.wav and b.wav, of one second each."""
    for name in "ab":
        save_wav(tmp_path / f"{name}.wav", tone(1))

    def run(content, name="manifest"):
        prepare(write_files(tmp_path, {name: content}) / name, tmp_path / "out")
        return tmp_path / "out"

    return run


def test_every_format_gives_the_same_utterances(tmp_path):
    for name, source in every_format(tmp_path / "in").items():
        prepare(source, tmp_path / name)
        report = validate_dir(tmp_path / name)
        assert table(tmp_path / name / "text") == {"a": "go left", "b": "café, 我"}, name
        assert (report.utterances, report.seconds, report.rejected) == (2, 1.5, []), name


def test_ids_from_file_names_are_distinct_and_do_not_depend_on_the_place(tmp_path):
    names = ["a", "a 2", "a_2", "x/a"]
    for place in ("one", "two"):
        for name in names:
            save_wav(tmp_path / place / f"{name}.wav", tone())
            write_files(tmp_path / place, {f"{name}.txt": name})
        prepare(tmp_path / place, tmp_path / f"{place}.out")
    texts = table(tmp_path / "one.out/text")
    assert sorted(texts.values()) == names
    assert texts == table(tmp_path / "two.out/text")
    for key, path in table(tmp_path / "one.out/wav.scp").items():
        assert path == f"{tmp_path}/one/{texts[key]}.wav"


def test_a_folder_lists_lone_files_and_finds_parallel_transcripts(tmp_path):
    for name in ("wav/ann/a.WAV", "wav/bob/b.wav", "wav/bob/._b.wav", "wav/bob/lone.wav"):
        save_wav(tmp_path / "in" / name, tone())
    write_files(
        tmp_path / "in/txt", {"a.txt": "x", "b.lab": "y", "gone.txt": "z", "README.txt": "r"}
    )
    prepare(tmp_path / "in", tmp_path / "out")
    assert table(tmp_path / "out/text") == {"a": "x", "b": "y"}
    assert table(tmp_path / "out/spk2utt") == {"ann": "a", "bob": "b lone"}
    assert [row.id for row in validate_dir(tmp_path / "out").rejected] == ["gone.txt", "lone"]


def test_a_transcript_goes_to_its_own_clip_or_is_listed(tmp_path):
    files = dict.fromkeys(["ann/same.wav", "bob/same.wav", "ann/both.wav", "bob/twice.wav"], "")
    files |= {"ann/same.txt": "beside", "en/same.txt": "whose?", "ann/both.lab": "phones"}
    files |= {"ann/both.txt": "words", "transcripts.txt": "both listed\n"}
    files |= {"en/twice.txt": "yes", "fr/twice.txt": "oui"}
    prepare(write_files(tmp_path / "in", files), tmp_path / "out")
    assert table(tmp_path / "out/text") == {"ann-same": "beside", "both": "words"}
    unclaimed, row = (tmp_path / "out/rejected.tsv").read_text().splitlines()[1:]
    assert "en/same.txt" in unclaimed
    assert row.startswith("twice\t") and "en/twice.txt" in row and "fr/twice.txt" in row


@pytest.mark.parametrize(
    "odd",
    [
        {2: '"Never closed'},
        {2: '"Opens here', 6: 'and closes here"'},
        {2: '"Whole, quoted."', 3: '"Yes," she said'},
        {2: '"Whole, quoted."'},
    ],
)
def test_one_line_of_a_tsv_is_one_row(prepared, odd):
    sentences = {f"c{n}": odd.get(n, f"row {n}") for n in range(10)}
    rows = "".join(f"ann\t{key}.mp3\t{text}\t2\n" for key, text in sentences.items())
    assert table(prepared("client_id\tpath\tsentence\tup_votes\n" + rows) / "text") == sentences


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('path\ttext\na.wav\t"Yes, please"\n', "Yes, please"),  # As Excel writes it.
        ('client_id\tpath\tsentence\nann\ta.wav\t"Yes, please"\n', '"Yes, please"'),
        ('\tclient_id\tpath\tsentence\n0\tann\ta.wav\t"""Yes"" it is"\n', '"Yes" it is'),  # pandas
        ('path|text\na.wav|"this|that"\n', "this|that"),
        ('a|"Dr. No," I said|"Doctor No," I said\n', '"Doctor No," I said'),
        ('a|"Dr. No|"Doctor No\nb|is out."|is out."\n', '"Doctor No'),
    ],
)
def test_quotes_with_tabs_and_pipes_are_removed_only_if_a_program_added_them(
    prepared, content, text
):
    assert table(prepared(content) / "text")["a"] == text


@pytest.mark.parametrize("word", ["null", "nan", "NA", "007"])
@pytest.mark.parametrize(
    "row",
    ["path\tsentence\na.wav\t{}\n", "path,text\na.wav,{}", '{{"audio": "a.wav", "text": "{}"}}'],
)
def test_words_that_look_like_values_stay_text(prepared, word, row):
    assert table(prepared(row.format(word)) / "text") == {"a": word}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_spreadsheet_exports(prepared, delimiter, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [
            ["Recordings, May", "", ""],
            [],
            [" Transcription", "File Name", "Speaker ID"],
            ['say "é", twice; go', "a.wav", "Ann Lee"],
            ["", "", ""],
            ["two\nlines", ".\\b.wav", "Bob"],
            ["", "", "Total: 2"],
        ]
    )
    output = prepared(text.getvalue().encode(encoding))
    assert table(output / "text") == {"a": 'say "é", twice; go', "b": "two lines"}
    assert table(output / "utt2spk") == {"a": "Ann_Lee", "b": "Bob"}
    assert validate_dir(output).utterances == 2


@pytest.mark.parametrize(
    "content",
    [
        "file,text,duration\na.wav,x,1\nTotal,,1\n",
        "id;file;text;duration\na;a.wav;x;1\nSUMME:;1;;0:00:01,0\n",
        "file\ttext\tspeaker\na.wav\tx\t7\n\t\tGrand Total: 1\n",
    ],
)
def test_a_row_of_totals_is_no_utterance(prepared, caplog, content):
    caplog.set_level("INFO")
    report = validate_dir(prepared(content), held_out=True)
    assert (report.utterances, report.rejected) == (1, [])
    assert "manifest:3: a row of totals" in caplog.text


def test_an_utterance_may_be_called_total_or_say_it(prepared, tmp_path):
    save_wav(tmp_path / "total.wav", tone(1))
    output = prepared("file,text\ntotal,42\n,total\n")
    assert table(output / "text") == {"total": "42", "line3": "total"}


def test_a_question_that_asks_for_a_sum_is_no_row_of_totals(prepared):
    output = prepared("file;question;answer\na.wav;Who?;Ann\n;Sum 2, 3;5\n")
    assert "Sum 2, 3" in (output / "dialogue.jsonl").read_text()


@pytest.mark.parametrize("name", ["wav.scp", "segments"])
def test_an_empty_table_of_audio_is_named(tmp_path, name):
    files = {"wav.scp": "r a.wav\n", "segments": "u r 0 1\n", "text": "u yes\n"}
    with pytest.raises(UserError, match=f"{name} is empty"):
        prepare(write_files(tmp_path / "in", files | {name: "\n"}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "content",
    [
        "file;text;start;end\na.wav;x;0;0,25\na.wav;y;0,5;1\n",
        "file,text,Start (ms),End (ms)\na.wav,x,0,250\na.wav,y,500,1000\n",
        "```csv\nfile,text,start,end\na.wav,x,0,0.25\na.wav,y,0.5,1\n```\n",
        "file,text,start,end\n,,s,s\na.wav,x,0,0.25\na.wav,y,0.5,1\n",
        "file;text;start;end;snr\n-;-;[ms];[ms];[dB]\na.wav;x;0;250;9\na.wav;y;500;1000;9\n",
        "file\ttext\tstart_ms\tduration\n\t\tms\t(MS)\na.wav\tx\t0\t250\na.wav\ty\t500\t500\n",
        "file,text,start_ms,end\n,,-,sec\na.wav,x,0,0.25\na.wav,y,500,1\n",
        "file,text,start_msec,End in milliseconds\na.wav,x,0,250\na.wav,y,500,1000\n",
        "file,text,start,end,f0\npath,words,msec,millis,Bark\na.wav,x,0,250,9\na.wav,y,500,1e3,9\n",
        "file,text,Start (m:s),End (h:mm:ss)\na.wav,x,0:00,0:00:00.25\na.wav,y,0:00.5,0:00:01\n",
        "file,text,start,end\n,,mm:ss,mm:ss\na.wav,x,0:00,0:00.25\na.wav,y,0:00.5,0:01\n",
        "file,text,start_sample,start,end\na.wav,x,0,0,0.25\na.wav,y,4000,0.5,1\n",
        "file,text,start,end\na.wav,x,0:00:00,0:00:00.25\na.wav,y,0:00.5,0:01\n",
        json_lines(
            [
                {"audio_filepath": "a.wav", "text": "x", "duration": 0.25},
                {"audio_filepath": "a.wav", "text": "y", "duration": 0.5, "offset": 0.5},
            ]
        ),
    ],
)
def test_times_become_segments(prepared, content):
    output = prepared(content)
    assert list(table(output / "segments").values()) == ["a 0.0 0.25", "a 0.5 1.0"]
    assert not (output / "rejected.tsv").exists()


def test_samples_that_say_where_each_clip_was_cut_from_are_only_a_column(prepared):
    output = prepared("id,file,text,start_sample\nu,a.wav,x,70\nv,b.wav,y,9\nw,b.wav,z,9\n")
    assert table(output / "utt2start_sample") == {"u": "70", "v": "9", "w": "9"}
    assert not (output / "segments").exists()


def test_a_clip_with_a_unit_for_its_time_is_listed(prepared):
    output = prepared("file,text,start\na.wav,x,ms\nb.wav,y,0.5\n")
    assert list(table(output / "segments").values()) == ["b 0.5 -1"]
    assert "start is 'ms'" in (output / "rejected.tsv").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,text\na.wav,yes, please\n", ":2: .*more cells"),
        ("path,text,end_s\n,,ms\na.wav,x,1\n", ":2: 'end_s' is given the unit 'ms'"),
        ("path,text,end_ms\n,,s\na.wav,x,1\n", ":2: 'end_ms' is given the unit 's'"),
        ("path,text,end\n,,min\na.wav,x,1\n", ":2: 'end' is given the unit 'min', which is not"),
        ("path,text,start\n,,[samples]\na.wav,x,1\n", ":2: .*'samples'.* in seconds"),
        ("id,path,text,start_frame\nu,a.wav,x,0\nw,b.wav,z,0\nv,a.wav,y,5\n", ":4: 'start_frame'"),
        ("path,text,start,duration_min\na.wav,x,0,.01\na.wav,y,1,.01\n", ":3: 'duration_min' div"),
        ("path,text,speaker\na.wav,x,\nb.wav,yes, please,\n", ":3: .*more cells"),
        ('path,text\na.wav,"opens\nb.wav,closes"\n', ":2: .*quote"),
        ('path\ttext\na.wav\t"Open\nb.wav\t"say ""hi"""\n', ":3: .*as in CSV, but line 2"),
        ('path\ttext\na.wav\t"two\nlines"\nb.wav\tsay "hi"\n', ":3: .*as in CSV, but line 4"),
        ("path,text,Text\na.wav,x,y\n", ":2: .*twice"),
        ("clip name,what was said\na,x\n", ":1: .*header"),
        ("a.wav|x|y\n", ":1: .*header"),
        ('{"audio": "a.wav"}\n{"audio": \n', ":2: not valid JSON"),
        ('{"sound": "a.wav", "text": "x"}\n', "audio_filepath"),
        ('{"type": "MonoCut", "supervisions": []}', ":1: .*lacks 'id'"),
        (
            '{"data_entry": [{"name": "text1", "path": "x", "reader": "no_such_reader"}],'
            ' "samples": []}',
            "no_such_reader",
        ),
        ("path,text\n", "empty"),
        (b"PK\3\4", "Save it as CSV"),
    ],
)
def test_an_ambiguous_manifest_stops_with_the_cause(prepared, tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        prepared(content)
    assert not (tmp_path / "out").exists()


def test_one_bad_row_is_listed_and_keeps_its_reference(prepared):
    output = prepared("id,path,text,start\nu1,a.wav,x,0\nu2,b.wav,y,n/a\n")
    (rejection,) = validate_dir(output, held_out=True).rejected
    assert "start is 'n/a') [manifest:3]" in rejection.reason
    assert table(output / "text") == {"u1": "x", "u2": "y"}


def test_duplicates_in_a_manifest(prepared, caplog):
    output = prepared("path,text\na.wav,x\nb.wav,y\na.wav,x\nb.wav,other\n")
    assert table(output / "text") == {"a": "x"}
    assert "manifest:4: 'a' is a duplicate" in caplog.text
    assert "manifest:3 and 5" in validate_dir(output).rejected[0].reason
    with pytest.raises(UserError, match="manifest:3 and 5"):
        validate_dir(output, held_out=True)


@pytest.mark.parametrize("kind", ["csv", "json", "lhotse"])
def test_a_manifest_runs_no_command_and_fetches_no_url(prepared, tmp_path, kind):
    command = f"touch {tmp_path}/ran"
    sources = {"good": "a.wav", "pipe": f"{command} |", "url": "https://example.invalid/c.wav"}
    content = {
        "csv": "id,path,text\n" + "".join(f"{key},{value},x\n" for key, value in sources.items()),
        "json": json_lines({"key": k, "source": v, "target": "x"} for k, v in sources.items()),
        "lhotse": json_lines(
            [lhotse_recording(key, value) for key, value in sources.items()]
            + [lhotse_recording("typed", command, kind="command")]
        ),
    }[kind]
    report = validate_dir(prepared(content))
    assert report.utterances == 1
    for row in report.rejected:
        assert ("URL" if row.id == "url" else "commands are run only from wav.scp") in row.reason
    assert not (tmp_path / "ran").exists()


def test_lhotse_supervisions_keep_their_channel_and_their_offset_in_the_cut(prepared, tmp_path):
    call = np.stack([tone(1, 301), tone(1, 703)], axis=1)
    save_wav(tmp_path / "call.wav", call)
    cut = {"id": "c", "type": "MultiCut", "start": 0.25, "duration": 0.75, "channel": [0, 1]}
    cut["recording"] = lhotse_recording("r", "call.wav", channels=(0, 1))
    cut["supervisions"] = [
        {"id": f"s{side}", "start": 0.25, "duration": 0.25, "channel": side, "text": "x"}
        for side in (0, 1)
    ]
    fast = {**cut["recording"], "transforms": [{"name": "Tempo", "kwargs": {"factor": 1.1}}]}
    cuts = [cut, {**cut, "id": "fast", "supervisions": cut["supervisions"][:1], "recording": fast}]
    cuts.append({**cut, "id": "pause", "supervisions": []})
    output = prepared(gzip.compress(json_lines(cuts).encode()))
    sources = dict(SortedAudioTable(output, "wav.scp").rows())
    for side in (0, 1):
        samples = load_audio(sources[f"s{side}"], 8000)
        np.testing.assert_allclose(samples, call[4000:6000, side], atol=1e-4)
    perturbed, pause = validate_dir(output, held_out=True).rejected
    assert "Tempo" in perturbed.reason
    assert "no supervision" in pause.reason


def lhotse_pair(folder, channel=1, recording=None, heading=""):
    sources = [{"type": "file", "channels": [n], "source": f"{n}.wav"} for n in (0, 1)]
    sound = {"id": "r", "sources": sources, "sampling_rate": 8000, "duration": 1}
    span = {"id": "u", "recording_id": "r", "start": 0, "duration": 1, "channel": channel}
    files = {
        "recordings.jsonl": heading + json_lines([sound | {"id": "q"}, sound | (recording or {})]),
        "supervisions.jsonl": json_lines([span | {"text": "yes"}]),
    }
    return write_files(folder, files)


def test_lhotses_features_are_not_taken_for_the_supervisions_of_its_recordings(tmp_path):
    source = lhotse_pair(tmp_path / "in")
    (source / "supervisions.jsonl").rename(source / "spans.jsonl")
    features = {"type": "fbank", "recording_id": "r", "start": 0, "storage_type": "lilcom_files"}
    write_files(source, {"features.jsonl": json_lines([features])})
    prepare(source / "recordings.jsonl", tmp_path / "out")
    assert table(tmp_path / "out/text") == {"u": "yes"}


@pytest.mark.parametrize("channel", [1, 1.0, "1", ["1"]])
def test_a_lhotse_channel_is_a_number_however_it_is_written(tmp_path, channel):
    prepare(lhotse_pair(tmp_path / "in", channel), tmp_path / "out")
    assert table(tmp_path / "out" / "wav.scp") == {"u": str(tmp_path / "in" / "1.wav")}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"recording": {"duration": None}}, "recordings.jsonl:2: .*duration"),
        ({"recording": {"sources": [{"channels": [1]}]}}, "recordings.jsonl:2: .*lacks 'type'"),
        ({"heading": "// exported\n"}, "recordings.jsonl: not valid JSON at line 1"),
        ({"channel": "left"}, "supervisions.jsonl:1: .*'left'"),
    ],
)
def test_a_fault_in_lhotses_two_files_is_named_where_it_is(tmp_path, fault, message):
    with pytest.raises(UserError, match=message):
        prepare(lhotse_pair(tmp_path / "in", **fault), tmp_path / "out")


@pytest.mark.parametrize("folder", ["caf\udce9", "two\nlines"])
@pytest.mark.parametrize(
    "files",
    [{"wav.scp": "a a.wav\n"}, {"a.jsonl": '{"audios": ["a.wav"], "query": "?", "answer": "!"}'}],
)
def test_a_corpus_in_a_folder_that_no_table_can_name_stops(tmp_path, folder, files):
    save_wav(write_files(tmp_path / folder, files) / "a.wav", tone())
    with pytest.raises(UserError, match="Rename that folder"):
        prepare(tmp_path / folder, tmp_path / "out")


def test_espnet_entries_become_tables(prepared, tmp_path):
    cut = {"id": "u", "type": "MonoCut", "start": 0.5, "duration": 0.25, "channel": 0}
    cut |= {"supervisions": [], "recording": lhotse_recording("r", "a.wav")}
    files = {"dump/cuts.jsonl.gz": gzip.compress(json.dumps(cut).encode()), "i": "u b.wav\n"}
    write_files(tmp_path, {**files, "t1": "u one\n", "t2": "u two\n", "s": "u ann\n"})
    triplets = (
        "audio1,dump,lhotse_audio audio2,i,kaldi_audio text1,t1,text text2,t2,text speaker,s,text"
    )
    entries = [
        dict(zip(("name", "path", "reader"), t.split(","), strict=True)) for t in triplets.split()
    ]
    output = prepared(json.dumps({"data_entry": entries, "samples": ["u", "unknown"]}, indent=2))
    values = [
        table(output / name)["u"]
        for name in ("segments", "audio2.scp", "text", "text.2", "utt2spk")
    ]
    assert values == ["a 0.5 0.75", f"{tmp_path}/b.wav", "one", "two", "ann"]
    assert [row.id for row in validate_dir(output).rejected] == ["unknown"]


def test_dialogues_get_absolute_paths(prepared, tmp_path):
    output = prepared(json_lines([{"example_id": "d", "messages": [["user", "audio", "a.wav"]]}]))
    record = json.loads((output / "dialogue.jsonl").read_text())
    assert record == {"example_id": "d", "messages": [["user", "audio", f"{tmp_path}/a.wav"]]}


def test_a_rerun_drops_old_ids_and_keeps_the_users_files(prepared):
    output = prepared("path,text,start\na.wav,x,0.5\nb.wav,y,0\n")
    write_files(output, {"notes": "mine"})
    prepared("path,text\na.wav,x\n")
    assert not (output / "segments").exists()
    assert (table(output / "text"), (output / "notes").read_text()) == ({"a": "x"}, "mine")
    append(output / "text", "c added\n")
    before = snapshot(output)
    with pytest.raises(UserError, match=r"text was .* not overwritten"):
        prepared("path,text\nb.wav,y\n")
    assert snapshot(output) == before


def test_the_command_does_not_write_over_its_source(tmp_path):
    before = snapshot(kaldi_dir(tmp_path, ["u2", "u1"]))
    result = speechlm("prepare", tmp_path, tmp_path)
    assert (result.returncode, snapshot(tmp_path)) == (2, before)
    assert "not overwritten" in result.stderr


@pytest.mark.parametrize(
    ("source", "count"),
    [
        ("manifests/nemo/tests/data/asr/an4_train.json", 30),
        ("manifests/lhotse/test/fixtures/ljspeech/cuts.json", 2),
        ("manifests/lhotse/test/fixtures/libri/cuts.json", 1),
        ("commonvoice/tw/test.tsv", 10),
        ("ljspeech/LJSpeech-1.1", 32),
        ("librispeech/LibriSpeech/test-clean", 160),
    ],
)
def test_real_corpora(corpora, tmp_path, source, count):
    prepare(corpora / source, tmp_path)
    report = validate_dir(tmp_path)
    assert (report.utterances, len(table(tmp_path / "text")), report.rejected) == (count, count, [])


def test_speakers_come_from_spk2utt_alone_unless_it_gives_two(tmp_path):
    source = kaldi_dir(tmp_path / "in")
    (source / "utt2spk").unlink()
    (source / "text").rename(source / "text.txt")
    prepare(write_files(source, {"spk2utt": "ann u1 u2\nbob u2 u3\n"}), out := tmp_path / "out")
    assert table(out / "utt2spk") == {"u1": "ann", "u2": "u2", "u3": "bob"}
    assert table(out / "text")["u3"] == "say u3"
    (row,) = read_rejections(out / "rejected.tsv")
    assert row.id == "u2" and "spk2utt:1 and 2" in row.reason


@pytest.mark.parametrize(
    ("folders", "speakers"),
    [
        ("DR1/ann DR1/bob DR2/cy", "ann bob cy"),
        ("female/ann male/bob", "ann bob"),
        ("female male", "female male"),
        ("ann/day1 ann/day2 bob/day1", "ann ann bob"),
    ],
)
def test_a_folder_of_a_dialect_or_a_gender_is_no_speaker(tmp_path, folders, speakers):
    for number, folder in enumerate(folders.split()):
        save_wav(tmp_path / f"in/{folder}/{number}.wav", tone())
        write_files(tmp_path, {f"in/{folder}/{number}.txt": f"say {number}"})
    prepare(tmp_path / "in", tmp_path / "out")
    assert list(table(tmp_path / "out/utt2spk").values()) == speakers.split()


def test_two_columns_without_a_header_are_clips_and_transcripts(prepared):
    assert table(prepared("a.wav\tgo left\nb\tstop\n") / "text") == {"a": "go left", "b": "stop"}


def test_no_recording_in_a_folder_is_passed_over_for_its_suffix(tmp_path):
    soundfile.write(save_wav(tmp_path / "in/a.wav", tone()).with_name("b.caf"), tone(), 8000)
    film = b"RIFF\x20\0\0\0AVI LIST" + bytes(24)
    texts = {"a.txt": "one", "b.txt": "two", "c.txt": "three"}
    write_files(tmp_path / "in", texts | {"a.avi": film, "c.avi": film})
    prepare(tmp_path / "in", tmp_path / "out")
    report = validate_dir(tmp_path / "out")
    assert table(tmp_path / "out/text") == {"a": "one", "b": "two", "c": "three"}
    [(key, _, reason)] = report.rejected
    assert key == "c" and "not audio in a known format" in reason


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("film/a.mp4 wav/a.wav txt/a.txt", {"wav/a.wav": "txt/a.txt"}),
        ("ann/a.wav bob/a.mp3 bob/a.txt", {"bob/a.mp3": "bob/a.txt"}),
        ("film/a.flv wav/a.wav", {"wav/a.wav": None}),
        ("a.wav a.mp3", {"a.wav": None, "a.mp3": None}),
        ("a.wav a.mp3 a.wav.txt a.mp3.txt", {"a.wav": "a.wav.txt", "a.mp3": "a.mp3.txt"}),
        ("x/a.wav x/a.txt y/a.mp3 y/a.txt", {"x/a.wav": "x/a.txt", "y/a.mp3": "y/a.txt"}),
        ("x/a.wav x/a.mp3 x/a.txt y/a.wav y/a.txt", {"x/a.wav": "x/a.txt", "y/a.wav": "y/a.txt"}),
    ],
)
def test_only_a_copy_in_another_format_is_left_unread(tmp_path, names, expected):
    source = write_files(tmp_path / "in", {name: name for name in names.split()})
    corpus = read_corpus(source)
    paths = {key: os.path.relpath(corpus.location(key), source) for key in corpus.ids()}
    assert {paths[key]: corpus.text(key) or None for key in paths} == expected
    assert not corpus.rejected
