"""A file that a manifest names is missing, and another corpus's of that name lies further up."""

import re

import numpy as np
import pytest
from sample_data import json_lines, save_wav, table, write_files

from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare

NAMES = [f"{number:02}" for number in range(20)]


def clips(folder, paths):
    for path in paths:
        save_wav(folder / path, np.full(800, 0.1))


def prepared(tmp_path, rows):
    write_files(tmp_path, {"all/part/list.jsonl": json_lines(rows)})
    prepare(tmp_path / "all/part/list.jsonl", tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("missing", [NAMES[:1], NAMES[-1:], NAMES[:15]])
@pytest.mark.parametrize(
    ("written", "home", "other"),
    [
        ("{}.wav", "all/part/{}.wav", "all/{}.wav"),
        ("{}", "all/part/wavs/{}.wav", "all/{}.wav"),
        ("wavs/{}.wav", "all/part/wavs/{}.wav", "all/wavs/{}.wav"),
        ("wavs\\{}.wav", "all/part/wavs/{}.wav", "all/wavs/{}.wav"),
        ("wavs/{}.wav", "all/wavs/{}.wav", "wavs/{}.wav"),
        ("{}.wav", "all/part/{}.wav", "recipe/{}.wav"),
    ],
)
def test_a_missing_clip_stays_missing(tmp_path, monkeypatch, written, home, other, missing):
    there = [name for name in NAMES if name not in missing]
    clips(tmp_path, [*map(home.format, there), *map(other.format, NAMES)])
    (tmp_path / "recipe").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / "recipe")
    out = prepared(tmp_path, [{"id": n, "audio": written.format(n), "text": n} for n in NAMES])
    found = table(out / "wav.scp")
    assert {n: found[n] for n in there} == {n: str(tmp_path / home.format(n)) for n in there}
    assert not {str(tmp_path / other.format(name)) for name in NAMES} & set(found.values())


@pytest.mark.parametrize("column", ["text", "text_filepath"])
def test_a_missing_transcript_is_listed(tmp_path, column):
    clips(tmp_path, [f"all/part/{name}.wav" for name in NAMES])
    write_files(tmp_path, {f"all/part/txt/{name}.txt": "its own" for name in NAMES[1:]})
    write_files(tmp_path, {f"all/txt/{name}.txt": "another's" for name in NAMES})
    out = prepared(tmp_path, [{"audio": f"{n}.wav", column: f"txt/{n}.txt"} for n in NAMES])
    assert table(out / "text") == dict.fromkeys(NAMES[1:], "its own")
    assert "txt/00.txt" in (out / "rejected.tsv").read_text()


def test_each_column_and_each_folder_may_start_elsewhere(tmp_path):
    paths = [f"{'near' if name < '15' else 'far'}/{name}.wav" for name in NAMES]
    real = [("all/part/" if path.startswith("near") else "all/") + path for path in paths]
    clips(tmp_path, [*real, "voice.wav"])
    rows = zip(NAMES, paths, strict=True)
    out = prepared(
        tmp_path, [{"id": n, "audio": p, "text": n, "ref": "voice.wav"} for n, p in rows]
    )
    assert list(table(out / "wav.scp").values()) == [str(tmp_path / path) for path in real]
    assert set(table(out / "ref.scp").values()) == {str(tmp_path / "voice.wav")}


def test_a_sample_beside_the_manifest_does_not_hide_the_corpus(tmp_path):
    clips(tmp_path, ["all/part/00.wav", *(f"all/{name}.wav" for name in NAMES)])
    out = prepared(tmp_path, [{"audio": f"{name}.wav", "text": name} for name in NAMES])
    assert all((tmp_path / path).exists() for path in table(out / "wav.scp").values())
    assert len(table(out / "wav.scp")) == len(NAMES)


def wav_scp(folder, paths):
    write_files(folder, {"wav.scp": "".join(f"{n} {p}\n" for n, p in paths.items())})
    write_files(folder, {"text": "".join(f"{n} {n}\n" for n in paths)})
    return folder


def piped(folder, paths):
    return wav_scp(folder, {name: f"cat {path} |" for name, path in paths.items()})


def cuts(folder, paths):
    def cut(name, path):
        span = {"id": name, "start": 0, "duration": 0.05, "channel": 0}
        sources = [{"type": "file", "channels": [0], "source": path}]
        recording = {"id": name, "sources": sources, "sampling_rate": 16000, "duration": 0.05}
        return span | {"recording": recording, "supervisions": [span | {"text": name}]}

    write_files(folder, {"cuts.jsonl": json_lines([cut(*pair) for pair in paths.items()])})
    return folder / "cuts.jsonl"


def conversations(folder, paths):
    rows = [
        {"example_id": name, "messages": [["user", "audio", path], ["assistant", "text", name]]}
        for name, path in paths.items()
    ]
    write_files(folder, {"dialogue.jsonl": json_lines(rows)})
    return folder


@pytest.fixture(params=[NAMES[0], NAMES[-1]])
def lost(request, tmp_path, monkeypatch):
    """The clip that `all/part/wavs` lacks, and `all/wavs` has."""
    clips(tmp_path, [f"all/wavs/{name}.wav" for name in NAMES])
    clips(tmp_path, [f"all/part/wavs/{name}.wav" for name in NAMES if name != request.param])
    monkeypatch.chdir(tmp_path)
    return request.param


def written(folder):
    return "".join(path.read_text() for path in folder.iterdir() if path.is_file())


@pytest.mark.parametrize("write", [wav_scp, cuts, conversations])
def test_no_format_takes_a_namesake(tmp_path, lost, write):
    source = write(tmp_path / "all/part/data", {name: f"wavs/{name}.wav" for name in NAMES})
    prepare(source, tmp_path / "out")
    found = re.findall(r"all/(part/)?wavs/(\d+)", written(tmp_path / "out"))
    assert set(found) | {("part/", lost)} == {("part/", name) for name in NAMES}


def test_a_command_does_not_run_where_a_namesake_is(tmp_path, lost):
    source = piped(tmp_path / "all/part/data", {name: f"wavs/{name}.wav" for name in NAMES})
    prepare(source, tmp_path / "out")
    commands = table(tmp_path / "out/wav.scp")
    assert commands == {n: f"cd {tmp_path}/all/part && cat wavs/{n}.wav |" for n in NAMES}


@pytest.mark.parametrize("write", [wav_scp, conversations])
def test_validation_lists_the_missing_clip(tmp_path, lost, write):
    source = write(tmp_path / "all/part/data", {name: f"wavs/{name}.wav" for name in NAMES})
    validate_dir(source, tmp_path / "out")
    assert [rejection.id for rejection in read_rejections(tmp_path / "out/rejected.tsv")] == [lost]
    assert "all/wavs" not in written(tmp_path / "out")


@pytest.mark.parametrize(("folder", "suffix"), [("", ".wav"), ("wavs/", "")])
def test_a_name_that_speakers_share_is_found_in_each_ones_folder(tmp_path, folder, suffix):
    said = [(speaker, name) for speaker in ("ann", "bob") for name in NAMES[:2]]
    clips(tmp_path / "all/part", [f"{folder}{speaker}/{name}.wav" for speaker, name in said])
    rows = [{"speaker": s, "file": name + suffix, "text": f"{s}/{name}"} for s, name in said]
    output = prepared(tmp_path, rows)
    texts = table(output / "text")
    assert len(texts) == 4
    assert table(output / "wav.scp") == {
        key: f"{tmp_path}/all/part/{folder}{text}.wav" for key, text in texts.items()
    }
