"""Large sets pass through temporary files. Here the thresholds are tiny instead."""

import gc
import os
import random
import resource
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sample_data import json_lines, save_wav, snapshot, table, tone, write_files

from speechlm.errors import UserError
from speechlm.formats import spool
from speechlm.formats.datadir.tables import scan_table
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.listing import files_below
from speechlm.formats.splitting import prepare_sets


@pytest.fixture
def spill(monkeypatch):
    """Lower the thresholds."""

    def lower(page_rows=3):
        monkeypatch.setattr(spool, "PAGE_ROWS", page_rows)
        monkeypatch.setattr(spool, "HELD_PAGES", 2)
        monkeypatch.setattr(spool, "SORTED_IN_MEMORY_BYTES", 500)
        monkeypatch.setattr(spool, "CACHE_KILOBYTES", 1)
        monkeypatch.setattr(spool, "SORT_KILOBYTES", 1)

    return lower


def large_rows():
    return ((str(number * 7 % 2000), f"{number:1000}") for number in range(2000))


def deleted_files():
    links = map(os.path.realpath, Path("/proc/self/fd").iterdir())
    return {Path(link) for link in links if link.endswith(" (deleted)")}


def utterances(folder, count, messy=False):
    """Shuffled segments of five recordings. A messy list has repeats, conflicts and faults."""
    rng = random.Random(0)
    for number in range(5):
        save_wav(folder / f"r{number}.wav", tone(1, 200 + number))
    rows = [
        {
            "id": f"utterance-{number}",
            "path": f"r{rng.randrange(6 if messy else 5)}.wav",
            "start": rng.randrange(50) / 100,
            "end": rng.randrange(40 if messy else 50, 100) / 100 + 0.01,
            "text": "some words " * rng.randrange(0 if messy else 1, 9),
            "speaker": f"speaker-{number // 4}",
        }
        for number in range(count)
    ]
    if messy:
        rows += rows[:5] + [{**row, "text": "other"} for row in rows[3:9]]
    rng.shuffle(rows)
    return rows


def as_kaldi(folder, rows):
    lines = {"segments": "{path} {start} {end}", "text": "{text}", "utt2spk": "{speaker}"}
    files = {
        name: "".join(f"{row['id']} {line.format(**row)}\n" for row in rows)
        for name, line in lines.items()
    }
    files["wav.scp"] = "".join(f"r{number}.wav r{number}.wav\n" for number in range(6))
    return write_files(folder, files)


def as_dialogues(folder, rows):
    records = (
        {
            "example_id": row["id"],
            "messages": [["user", "audio", row["path"]], ["assistant", "text", row["text"]]],
        }
        for row in rows
    )
    return write_files(folder, {"dialogue.jsonl": json_lines(records)})


def as_manifest(folder, rows):
    """Without ids, so that they are made from the files' names."""
    records = ({key: value for key, value in row.items() if key != "id"} for row in rows)
    return write_files(folder, {"all.jsonl": json_lines(records)}) / "all.jsonl"


def as_lhotse(folder, rows):
    """A recording for each supervision."""
    recordings = {
        row["id"]: {
            "id": row["id"],
            "sources": [{"type": "file", "channels": [0], "source": row["path"]}],
            "sampling_rate": 8000,
            "duration": 1.0,
        }
        for row in rows
    }
    supervisions = (
        {key: row[key] for key in ("id", "start", "text", "speaker")}
        | {"recording_id": row["id"], "duration": 0.25}
        for row in rows
    )
    files = {"recordings.jsonl": recordings.values(), "supervisions.jsonl": supervisions}
    return write_files(folder, {name: json_lines(records) for name, records in files.items()})


def as_folder(folder, rows):
    """Transcripts in turn beside the recording, in another folder, and in a list."""
    files, listed = {}, {}
    for number, row in enumerate(rows):
        files[f"clips/{number % 7}/{row['id']}.wav"] = ""
        if number % 3:
            place = f"clips/{number % 7}" if number % 3 == 1 else "words"
            files[f"{place}/{row['id']}.txt"] = row["text"]
        else:
            listed[row["id"]] = f"{row['id']} {row['text']}\n"
    return write_files(folder / "all", {**files, "all.trans.txt": "".join(listed.values())})


ROUTES = [
    (validate_dir, as_kaldi),
    (validate_dir, as_dialogues),
    (prepare_sets, as_kaldi),
    (prepare_sets, as_manifest),
    (prepare_sets, as_dialogues),
    (prepare_sets, as_lhotse),
    (prepare_sets, as_folder),
]


@pytest.mark.parametrize("count", [0, 1, 3, 4, 200])
def test_the_external_sort_is_a_stable_sort(spill, tmp_path, count):
    spill()
    rng = random.Random(count)
    rows = [
        (rng.choice("aB_\0é\udce9\uffff我😀") * rng.randrange(4), -number)
        for number in range(count)
    ]
    with spool.spilling_near(tmp_path / "not/yet/made"):
        result = spool.ordered(rows)
    assert list(result) == list(result) == sorted(rows, key=lambda row: row[0])
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("page_rows", [3, 200])
def test_tables_and_sets_on_disk_agree_with_those_of_python(spill, tmp_path, page_rows):
    spill(page_rows)
    rng = random.Random(0)
    pairs = [(str(rng.randrange(10, 90)), number) for number in range(100)]
    asked = [key for _ in range(60) for key in [str(rng.randrange(100))] * rng.randint(1, 2)]
    expected = dict(pairs)
    with spool.spilling_near(tmp_path):
        on_disk, keys = DiskTable(pairs), DiskSet.of(asked)
        assert list(on_disk.items()) == sorted(expected.items())
        values = [expected.get(key) for key in asked]
        assert list(map(on_disk.get, asked)) == values
        assert (
            list(keys.union(on_disk)) == list(keys | on_disk.keys()) == sorted({*asked, *expected})
        )
        assert list(keys.difference(on_disk)) == sorted(set(asked) - set(expected))
        assert list(keys & on_disk.keys()) == sorted(set(asked) & set(expected))


def test_duplicates_are_reported_in_the_order_of_the_file(spill, tmp_path, caplog):
    spill()
    path = write_files(tmp_path, {"text": "z 1\ny 1\nb 1\na 1\ny 1\nz 2\na 1\nb 2\nz 3\n"}) / "text"
    values, conflicts = scan_table(path)
    assert list(values.rows) == [("a", "1", 4), ("y", "1", 2)]
    assert [why.rpartition(":")[2] for why in conflicts.values()] == ["1 and 6)", "3 and 8)"]
    assert "text:5: 'y' is a duplicate entry and is used once (2 in all)" in caplog.text


def test_files_are_listed_in_order_and_a_folder_only_once(spill, tmp_path):
    spill()
    names = [f"{number}.wav" for number in range(30)]
    write_files(tmp_path, dict.fromkeys([*names, "a/b/x", "a/y", "a.b/z", ".git/x", "exp/x"], ""))
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to("a/b")
    with spool.spilling_near(tmp_path):
        found = list(files_below(str(tmp_path), lambda path: path.endswith("/exp")))
    assert found == [f"{tmp_path}/{name}" for name in [*sorted(names), "a/y", "a/b/x", "a.b/z"]]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@pytest.mark.parametrize(("name", "used"), [("it's é", "it's é"), ("caf\udce9", "")])
def test_temporary_files_lie_near_the_output_and_have_no_name(tmp_path, name, used):
    (tmp_path / name).mkdir()
    before = deleted_files()
    with spool.spilling_near(tmp_path / name / "not/yet/made"):
        near = spool.ordered(large_rows())
    assert {path.parent for path in deleted_files() - before} == {tmp_path / used}
    assert list(tmp_path.rglob("*")) == [tmp_path / name]
    before = deleted_files()
    elsewhere = spool.ordered(large_rows())
    (file,) = deleted_files() - before
    assert not file.is_relative_to(tmp_path) and list(near) == list(elsewhere)


def test_a_table_can_be_read_in_another_thread_and_after_a_fork():
    on_disk, expected = DiskTable(large_rows()), sorted(large_rows())
    if (child := os.fork()) == 0:
        try:
            os._exit(list(on_disk.items()) != expected)
        finally:
            os._exit(2)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(list, on_disk.items()).result() == expected
    assert os.waitpid(child, 0)[1] == 0


def test_a_temporary_file_that_cannot_be_written_stops_with_the_remedy():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot be written.*TMPDIR"):
            spool.Spool(large_rows())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("stage", "layout"), ROUTES)
def test_spilling_changes_no_result(spill, tmp_path, caplog, stage, layout):
    source = layout(tmp_path / "in", utterances(tmp_path / "in", 80, messy=True))
    results = []
    for name in ("held", "spilled"):
        caplog.clear()
        results.append((stage(source, tmp_path / name), snapshot(tmp_path / name), caplog.messages))
        spill()
    assert results[0] == results[1]


@pytest.mark.parametrize(("stage", "layout"), ROUTES)
def test_memory_does_not_follow_the_size_of_the_set(spill, tmp_path, stage, layout):
    spill(page_rows=10)

    def peak(count, attempt=0):
        folder = tmp_path / f"in{count}.{attempt}"
        source = layout(folder, utterances(folder, count))
        gc.collect()
        # Python keeps up to 2,000 freed tuples of each size, which would look like growth.
        [(0,) * size for size in range(1, 21) for _ in range(2000)]
        tracemalloc.start()
        try:
            stage(source, tmp_path / f"out{count}.{attempt}")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(20)  # It only fills the caches.
    # Bytes for each further utterance. The ids alone, in a set, would take more. A peak varies by
    # 20 kB with what the interpreter happens to hold, so one that is too high is measured again.
    assert any((peak(1000, n) - peak(400, n)) / 600 < 100 for n in range(3))


def test_a_corpus_in_many_parts_needs_few_open_files(spill, tmp_path):
    spill()
    save_wav(tmp_path / "in/a.wav", tone())
    for part in range(40):
        rows = (f"{part}-{number},a.wav,{'words ' * 30}{number}\n" for number in range(4))
        write_files(tmp_path / "in", {f"train_{part}.csv": "id,path,text\n" + "".join(rows)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        prepare_sets(tmp_path / "in", tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sum(len(table(path)) for path in tmp_path.glob("out/*/text")) == 160
