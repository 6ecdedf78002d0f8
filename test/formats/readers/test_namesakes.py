"""A file that a manifest names is missing, and another corpus's of that name lies further up."""

import numpy as np
import pytest
from sample_data import json_lines, save_wav, table, write_files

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
