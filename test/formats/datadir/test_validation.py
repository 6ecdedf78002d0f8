import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import soundfile
from sample_data import append, json_lines, kaldi_dir, save_wav, snapshot, table, tone, write_files
from support import speechlm

from speechlm.errors import UserError
from speechlm.formats.audio.commands import CONSENT_VARIABLE
from speechlm.formats.audio.loading import load_audio
from speechlm.formats.datadir import modality_of
from speechlm.formats.datadir.fingerprint import fingerprint
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir


@pytest.fixture
def data(tmp_path):
    return kaldi_dir(tmp_path / "data")


@pytest.fixture
def check(tmp_path):
    def run(directory, **options):
        output = Path(tempfile.mkdtemp(dir=tmp_path))
        return validate_dir(directory, output, **options), output

    return run


def reasons(report):
    return {row.id: row.reason for row in report.rejected}


def segmented(folder, segments):
    save_wav(folder / "r.wav", tone(2))
    text = "".join(f"{line.split()[0]} hello\n" for line in segments.splitlines())
    return write_files(folder, {"wav.scp": "r r.wav\n", "segments": segments, "text": text})


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="1a_crlf"),
        pytest.param(lambda text: "\n" + text.replace("\n", "  \n\n").rstrip(), id="1b_blanks"),
        pytest.param(lambda text: "\ufeff" + text.replace(" ", "\t"), id="bom_and_tabs"),
    ],
)
def test_resaved_tables_give_the_clean_result(tmp_path, check, resave):
    data = write_files(segmented(tmp_path / "d", "a r 0 1\nb r 1 2\n"), {"utt2spk": "a x\nb y\n"})
    clean_report, clean = check(data)
    for name in ("wav.scp", "segments", "text", "utt2spk"):
        write_files(data, {name: resave((data / name).read_text())})
    report, output = check(data)
    assert (report, snapshot(output), report.utterances) == (clean_report, snapshot(clean), 2)


def test_tables_are_joined_on_the_id_and_left_untouched(tmp_path, check):
    data = kaldi_dir(tmp_path / "d", ["1_4", "13_1", "1_2"])
    write_files(data, {"text": "1_2 two\n1_4 four\n13_1 one\n"})
    before = snapshot(data)
    _, output = check(data, jobs=2)
    assert (output / "text").read_text() == "13_1 one\n1_2 two\n1_4 four\n"
    assert table(output / "wav.scp") == table(data / "wav.scp")
    assert snapshot(data) == before


def test_an_id_in_one_table_only_is_listed(data, check):
    append(data / "text", "t words\n")
    append(data / "wav.scp", f"w {data}/audio/u1.wav\n")
    append(data / "utt2spk", "t ann\nw ann\nstale ann\n")
    report, output = check(data)
    assert [(row.id, row.file) for row in report.rejected] == [
        ("stale", "wav.scp"),
        ("t", "wav.scp"),
        ("w", "text"),
    ]
    assert read_rejections(output / "rejected.tsv") == report.rejected
    assert (report.utterances, report.seconds) == (3, 0.3)
    assert list(table(output / "ids")) == ["t", "u1", "u2", "u3", "w"]
    assert "w" in table(output / "wav.scp")
    with pytest.raises(UserError, match="text has no reference for 'w'"):
        check(data, held_out=True)


def test_no_shared_id_stops(data):
    write_files(data, {"text": "u1.wav a\nu2.wav b\n"})
    with pytest.raises(UserError, match=r"share no id.*'u1'.*'u1.wav'"):
        validate_dir(data)


@pytest.mark.parametrize(
    "value",
    ["{}/audio/a b é.wav", "audio/a b é.wav", "cat 'audio/a b é.wav' |", '"audio\\a b é.wav"'],
)
def test_spaces_and_accents_in_paths(tmp_path, check, value, monkeypatch):
    monkeypatch.setenv(CONSENT_VARIABLE, "1")
    corpus = tmp_path / "my corpus 我"
    save_wav(corpus / "audio/a b é.wav", tone(0.5))
    _, output = check(
        write_files(corpus / "data/train", {"wav.scp": f"u {value.format(corpus)}\n"})
    )
    assert len(load_audio(dict(SortedAudioTable(output, "wav.scp").rows())["u"], 8000)) == 4000


def test_an_empty_transcript_is_listed_in_training_and_kept_in_a_test_set(data, check):
    write_files(data, {"text": "u1 a\nu2\nu3 c\n"})
    report, output = check(data)
    assert reasons(report) == {"u2": "the transcript is empty [text:2]"}
    assert "u2" not in table(output / "text")
    report, output = check(data, held_out=True)
    assert (report.utterances, table(output / "text")["u2"]) == (3, "")


def test_a_test_set_keeps_every_id_and_reference(data, check, monkeypatch):
    monkeypatch.setattr("speechlm.formats.audio.cutting.MAX_CLIP_SECONDS", 1)
    save_wav(data / "audio/u2.wav", tone(2))
    report, output = check(data, held_out=True)
    assert "limit" in reasons(report)["u2"]
    assert list(table(output / "ids")) == list(table(output / "text")) == ["u1", "u2", "u3"]


@pytest.mark.parametrize(("word", "encoding"), [("café", "latin-1"), ("你好", "gbk")])
def test_other_encodings_stop(data, word, encoding):
    write_files(data, {"text": f"u1 a\nu2 {word}\nu3 {word}\n".encode(encoding)})
    with pytest.raises(UserError, match=r"text:2: .*UTF-8"):
        validate_dir(data)


def test_the_c_locale_changes_nothing(tmp_path):
    data = kaldi_dir(tmp_path / "é", ["我", "ü"])
    append(data / "text", "ß Straße\n")
    results = [
        speechlm("validate", data, "--json", env={**os.environ, "LC_ALL": locale})
        for locale in ("C", "C.UTF-8")
    ]
    assert results[0].stdout == results[1].stdout
    result = json.loads(results[0].stdout)
    assert (results[0].returncode, result["utterances"], result["seconds"]) == (0, 2, 0.2)
    assert [(row["id"], set(row)) for row in result["rejected"]] == [("ß", {"id", "reason"})]


def test_an_identical_duplicate_is_used_once(data, caplog):
    append(data / "text", "u2 say u2\n")
    report = validate_dir(data, held_out=True)
    assert (report.utterances, report.rejected) == (3, [])
    assert "text:4: 'u2' is a duplicate" in caplog.text


def test_of_conflicting_duplicates_neither_wins(data, check):
    append(data / "text", "u2 something else\n")
    report, output = check(data)
    assert f"'u2' at {data}/text:2 and 4" in reasons(report)["u2"]
    assert "u2" not in table(output / "text")
    with pytest.raises(UserError, match=r"'u2' at .*text:2 and 4"):
        check(data, held_out=True)


def test_a_segment_that_ends_just_too_late_is_cut(tmp_path, check):
    report, output = check(segmented(tmp_path / "d", "a r 1.5 2.005\n"))
    assert (report.seconds, table(output / "segments")) == (0.5, {"a": "r 1.5 2.0"})


def test_bad_segments_are_listed_and_the_others_kept(tmp_path, check):
    bad = {
        "r 1 12": "s after the recording",
        "r 3 4": "starts after",
        "r 1 1": "zero length",
        "r 1 0.5": "ends before it starts",
        "r -1 1": "starts before",
        "q 0 1": "unknown recording",
        "r 0,5 1": "decimal point",
        "r nan 1": "seconds",
        "r 0 1 1": "no channel 1",
    }
    lines = "".join(f"s{number} {line}\n" for number, line in enumerate(bad, 1))
    report, _ = check(segmented(tmp_path / "d", lines + "good r 0.5 -1\n"))
    assert (report.utterances, report.seconds) == (1, 1.5)
    for number, (row, cause) in enumerate(zip(report.rejected, bad.values(), strict=True), 1):
        assert cause in row.reason
        assert f"segments:{number}]" in row.reason


@pytest.mark.parametrize("held_out", [False, True])
def test_durations_in_the_place_of_ends_cut_no_clip_short(tmp_path, check, held_out):
    lines = "".join(f"s{n} r {0.1 + 0.4 * n:.1f} 0.3\n" for n in range(4))
    with pytest.raises(UserError, match=r"segments: 3 of 4 segments end before .* line 2: 'r 0.5"):
        check(segmented(tmp_path / "d", lines), held_out=held_out)
    lines += "".join(f"t{n} r 0.{n} 1\n" for n in range(9))
    assert len(check(segmented(tmp_path / "e", lines), held_out=held_out)[0].rejected) == 3


def test_each_bad_file_has_its_own_reason(tmp_path):
    causes = {"a": "not exist", "b": "empty", "c": "no samples", "d": "cut off", "e": "not audio"}
    data = kaldi_dir(tmp_path, [*causes, "good"])
    whole = (data / "audio/good.wav").read_bytes()
    (data / "audio/a.wav").unlink()
    write_files(
        data / "audio",
        {"b.wav": b"", "c.wav": whole[:44], "d.wav": whole[:800], "e.wav": "<p>" * 99},
    )
    report = validate_dir(data)
    assert (report.utterances, len(report.rejected)) == (1, 5)
    for key, cause in causes.items():
        assert cause in reasons(report)[key].partition("(")[0]


def test_no_usable_utterance_stops_with_the_commonest_reason(data):
    shutil.rmtree(data / "audio")
    write_files(data, {"audio/u1.wav": b""})
    result = speechlm("validate", data, "--json")
    assert (result.returncode, json.loads(result.stdout)["utterances"]) == (2, 0)
    assert "(2 of 3): the audio file does not exist. For example, u2" in result.stderr


def test_digests_follow_content_not_place(tmp_path):
    first, moved = kaldi_dir(tmp_path / "a"), kaldi_dir(tmp_path / "b")
    samples, rate = soundfile.read(moved / "audio/u1.wav", dtype="int16")
    soundfile.write(moved / "audio/u1.wav", samples, rate, format="FLAC")
    digests = validate_dir(first).digests
    assert validate_dir(moved).digests == digests

    def changed():
        return {
            name for name, value in validate_dir(moved).digests.items() if value != digests[name]
        }

    stamps = [fingerprint(moved), fingerprint(moved)]
    write_files(moved, {"text": "u1 a\nu2 b\nu3 c\n"})
    assert changed() == {"text"}
    stamps.append(fingerprint(moved))
    save_wav(moved / "audio/u2.wav", tone(0.2))
    assert changed() == {"text", "wav.scp"}
    assert stamps[0] == stamps[1] != stamps[2] != fingerprint(moved)


def test_a_text_only_directory_ignores_backups(tmp_path):
    write_files(tmp_path, {"text": "a x\n", "text.fr": "a y\n", "text.bak": "b z\n"})
    report = validate_dir(tmp_path)
    assert (report.utterances, report.seconds, set(report.digests)) == (1, 0, {"text", "text.fr"})


def test_dialogues_are_flattened_by_turn(tmp_path, check):
    save_wav(tmp_path / "d/q.wav", tone(0.5))
    questions = {"d1": "q.wav", "d2": "gone.wav", "d3": f"touch {tmp_path}/ran |"}
    records = (
        {
            "example_id": key,
            "messages": [["user", "audio", path], ["assistant", "text", "Yes.\nNo."]],
        }
        for key, path in questions.items()
    )
    report, output = check(write_files(tmp_path / "d", {"dialogue.jsonl": json_lines(records)}))
    assert (report.utterances, report.seconds, list(reasons(report))) == (1, 0.5, ["d2", "d3"])
    assert table(output / "dialogue") == {"d1": "user:audio assistant:text"}
    assert table(output / "dialogue.scp") == {"d1#0": str(tmp_path / "d/q.wav")}
    assert table(output / "dialogue_text")["d1#1"] == "Yes. No."
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["feats.scp", "utt2dur", "utt2num_frames", "spk2utt", "a/text"])
def test_other_file_names_are_not_tables(name):
    with pytest.raises(UserError, match="The name gives the kind"):
        modality_of(name)


def test_the_data_commands_do_not_import_torch():
    code = "import sys, speechlm.bin.data_dir, speechlm.bin.validate; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
