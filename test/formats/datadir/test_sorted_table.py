import numpy as np
import pytest

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.datadir import sorted_table, write_data_dir
from speechlm.formats.datadir.sorted_table import SortedAudioTable, SortedTable
from speechlm.formats.datadir.tables import read_table, write_table
from speechlm.tokenizers.token_store.array_file import array_file


@pytest.mark.parametrize("size", [0, 1, 31, 32, 33, 64, 150])
def test_any_part_of_a_table_is_what_reading_it_whole_gives(size, tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_table, "_BLOCK_BYTES", 100)
    values = ["", "two  words", "grün\u2028字", "a\tb" * 60]
    write_table(tmp_path / "text", {f"{'uéÜ'[n % 3]}{n}": values[n % 4] for n in range(size)})
    whole, table = list(read_table(tmp_path / "text").items()), SortedTable(tmp_path / "text")
    assert len(table) == size and list(table.rows()) == whole
    for first in range(size + 1):
        assert list(table.rows(range(first, size))) == whole[first:]
    shuffled = np.random.default_rng(0).permutation(size)
    assert list(table.rows(shuffled)) == [whole[number] for number in shuffled]


@pytest.mark.parametrize("segmented", [False, True])
def test_each_utterance_gets_its_recording_and_times(segmented, tmp_path):
    tables = {"wav.scp": {f"r{n}": f"/my audio/{n}.flac" for n in range(70)}}
    whole = sorted((key, AudioSource(path)) for key, path in tables["wav.scp"].items())
    if segmented:
        spans = {f"u{n}": (n // 2 * 11 % 70, n, n + 1.5) for n in range(200)}
        tables["segments"] = {key: "r{} {} {}".format(*span) for key, span in spans.items()}
        whole = sorted(
            (key, AudioSource(f"/my audio/{n}.flac", *times)) for key, (n, *times) in spans.items()
        )
    write_data_dir(tmp_path, tables)
    table = SortedAudioTable(tmp_path, "wav.scp")
    assert len(table) == len(whole) and list(table.rows(range(35, len(whole)))) == whole[35:]


@pytest.mark.parametrize("line", [b"u1 r2 0 1\n", b"u1 r1 0,5 1\n", b"u\xe9 r1 0 1\n"])
def test_a_damaged_table_is_named(line, tmp_path):
    write_table(tmp_path / "wav.scp", {"r1": "/a.wav"})
    (tmp_path / "segments").write_bytes(line)
    with pytest.raises(UserError, match=r"segments is damaged .* run stage 2"):
        list(SortedAudioTable(tmp_path, "wav.scp").rows())


@pytest.mark.parametrize("dtype", ["<i4", "S9", [("part", "u1"), ("row", "<i4")]])
@pytest.mark.parametrize("size", [0, 1, 100_000])
def test_an_array_written_in_pieces_is_the_file_that_numpy_writes(dtype, size, tmp_path):
    values = np.arange(size).astype(dtype)
    np.save(tmp_path / "whole.npy", values)
    with array_file(tmp_path / "pieces.npy", dtype) as append:
        for piece in np.array_split(values, 3):
            append(piece)
    assert (tmp_path / "pieces.npy").read_bytes() == (tmp_path / "whole.npy").read_bytes()
