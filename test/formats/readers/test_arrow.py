"""What is particular to Arrow files, and to the folders in which `datasets` keeps them."""

import json
import logging
import random
from contextlib import suppress

import psutil
import pyarrow
import pytest
from sample_data import save_wav, table, tone, write_files

from speechlm.errors import UserError
from speechlm.formats.audio.shards import read_from_shard
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.detect import read_corpus, read_sets

KEYS = [f"u{number}" for number in range(6)]
INFO = '{"features": {}}'
SHARD = "data-00000-of-00001.arrow"


def content_of(key):
    return b"\0" + key.encode() * 10


def write(path, keys=KEYS, **columns):
    """Returns where each batch of two rows ends."""
    audio = [{"bytes": content_of(key), "path": f"{key}.wav"} for key in keys]
    labels = {"mood": {"names": ["calm", "cross"], "_type": "ClassLabel"}}
    rows = pyarrow.table(
        {"audio": audio, "text": [f"say {key}" for key in keys]} | columns,
        metadata={"huggingface": json.dumps({"info": {"features": labels}})},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, pyarrow.ipc.new_stream(file, rows.schema) as writer:
        return [writer.write_batch(batch) or file.tell() for batch in rows.to_batches(2)]


def save(folder, keys=KEYS):
    write(folder / SHARD, keys)
    state = {"_data_files": [{"filename": SHARD}], "_split": None}
    return write_files(folder, {"state.json": json.dumps(state), "dataset_info.json": INFO})


def ids(corpus):
    return list(corpus.tables["text"])


def test_what_map_and_an_earlier_save_left_in_the_folder_is_not_read(tmp_path):
    save(tmp_path)
    for number, name in enumerate(["cache-635b22767f2918f8_00001_of_00004", "data-00001-of-00002"]):
        write(tmp_path / f"{name}.arrow", [f"old{number}"])
    corpus = read_corpus(tmp_path)
    assert ids(corpus) == KEYS and not corpus.rejected


def test_the_cache_of_load_dataset_has_its_sets_in_the_names(tmp_path):
    folder = write_files(tmp_path / "default/0.0.0/a859584b", {"dataset_info.json": INFO})
    parts = {"train": KEYS[:3], "validation": KEYS[3:4], "test": KEYS[4:]}
    for name, keys in parts.items():
        write(folder / f"audiofolder-{name}.arrow", keys)
    write(folder / "cache-dfdd3a757f765984.arrow", ["mapped"])
    sets = read_sets(tmp_path)
    assert [ids(sets[role]) for role in ("train", "valid", "test")] == list(parts.values())
    assert not sets["train"].rejected


@pytest.mark.parametrize(
    ("name", "warning"), [("state.json", "if it was interrupted"), (SHARD, "which is not there")]
)
def test_a_save_that_is_not_complete_is_warned_of(tmp_path, caplog, name, warning):
    save(tmp_path / "train", KEYS[:4])
    (save(tmp_path / "test", KEYS[4:]) / name).unlink()
    assert ids(read_sets(tmp_path)["train"]) == KEYS[:4]
    assert [warning in one.message for one in caplog.records if one.levelname == "WARNING"] == [1]


@pytest.mark.parametrize(
    "files",
    [{"train.csv": "path,text\na.wav,yes\n"}, {"a.txt": "yes"}, {"a.csv": "path,mood\na.wav,ok\n"}],
)
def test_a_dataset_that_is_saved_inside_a_corpus_changes_nothing(tmp_path, caplog, files):
    caplog.set_level(logging.INFO)
    save_wav(write_files(tmp_path, files) / "a.wav", tone())
    save(tmp_path / "saved/train", KEYS[:4])
    save(tmp_path / "saved/test", KEYS[4:])
    sets = read_sets(tmp_path)
    assert list(sets) == ["train"] and list(sets["train"].tables["wav.scp"]) == ["a"]
    assert "name their folder" in caplog.text
    assert ids(read_sets(tmp_path / "saved")["test"]) == KEYS[4:]


def test_a_table_in_a_datasets_own_folder_does_not_replace_it(tmp_path):
    save(tmp_path / "train", KEYS[:4])
    save(tmp_path / "test", KEYS[4:])
    files = {"dataset_dict.json": '{"splits": []}', "predictions.csv": "path,text\na.wav,yes\n"}
    sets = read_sets(write_files(tmp_path, files))
    assert [ids(sets["train"]), ids(sets["test"])] == [KEYS[:4], KEYS[4:]]
    assert [row.id for row in sets["train"].rejected] == ["a"]


@pytest.mark.parametrize("name", ["state.json", "dataset_dict.json", "dataset_info.json"])
def test_a_manifest_may_have_the_name_of_one_of_the_librarys_files(tmp_path, name):
    write_files(tmp_path, {name: json.dumps([{"audio": "a.wav", "text": "yes"}])})
    assert ids(read_corpus(tmp_path)) == ["a"]


def test_sets_are_counted_and_not_their_shards(tmp_path):
    for number, name in enumerate(["train/data-0", "train/data-1", "test/data-0"]):
        write(tmp_path / f"{name}.arrow", [KEYS[number]])
    with pytest.raises(UserError, match="holds 2 data sets"):
        read_corpus(tmp_path)


def test_a_dataset_of_features_is_told_that_it_lacks_audio(tmp_path):
    write(tmp_path / "train" / SHARD, KEYS[:1], audio=[[[0.5]]])
    with pytest.raises(UserError, match="none of the columns"):
        read_sets(tmp_path)


def test_labels_get_their_names_and_a_row_without_bytes_names_a_file(tmp_path):
    audio = [{"bytes": content_of(key), "path": f"{key}.wav"} for key in KEYS[:3]]
    audio[2]["bytes"], loose = None, save_wav(tmp_path / "u2.wav", tone())
    write(tmp_path / "a.arrow", KEYS[:3], audio=audio, mood=[1, 0, 1])
    prepare(tmp_path / "a.arrow", out := tmp_path / "out")
    assert table(out / "utt2mood") == {"u0": "cross", "u1": "calm", "u2": "cross"}
    assert table(out / "wav.scp")["u2"] == str(loose)


@pytest.mark.parametrize("ending", [b"", bytes(999), b"\xff\xff\xff\xff\0\0\0\0 and more"])
def test_a_file_that_ends_between_two_batches_is_not_taken_for_whole(tmp_path, ending):
    end = write(path := tmp_path / "a.arrow")[1]
    path.write_bytes(path.read_bytes()[:end] + ending)
    prepare(path, out := tmp_path / "out")
    assert list(table(out / "text")) == KEYS[:4]
    (row,) = read_rejections(out / "rejected.tsv")
    assert "any after row 4" in row.reason
    with pytest.raises(UserError, match="damaged or cut off"):
        read_from_shard(str(path), 4, 0)


def test_an_offset_beyond_the_file_costs_only_its_batch(tmp_path):
    first = write(path := tmp_path / "a.arrow")[0]
    content, size = bytearray(path.read_bytes()), len(content_of("u2"))
    at = content.index(bytes([size, 0, 0, 0, 2 * size, 0, 0, 0]), first)
    content[at + 3] = 127
    path.write_bytes(content)
    for row in 5, 0, 4:
        assert read_from_shard(str(path), row, 0) == content_of(KEYS[row])
    with pytest.raises(UserError, match="damaged or cut off"):
        read_from_shard(str(path), 2, 0)


def test_any_changed_byte_of_the_schema_or_a_batch_gives_a_result_or_a_message(tmp_path):
    first = write(tmp_path / "a.arrow", mood=[0] * 6)[0]
    content, counts = (tmp_path / "a.arrow").read_bytes(), set()
    for at in random.Random(0).sample(range(first), 300):
        (path := tmp_path / f"{at}.arrow").write_bytes(content[:at] + b"\x80" + content[at + 1 :])
        with suppress(UserError):
            counts.add(len(read_corpus(path).tables.get("wav.scp", ())))
            read_from_shard(str(path), 1, 0)
    assert counts >= {4, 6}


def test_memory_does_not_follow_the_size_of_the_file(tmp_path):
    keys, clip = [f"u{number}" for number in range(100)], b"\0x" * 500_000
    write(path := tmp_path / "a.arrow", keys, audio=[clip] * 100)
    assert read_from_shard(str(path), 0, 0) == clip
    before = psutil.Process().memory_info().rss
    assert all(read_from_shard(str(path), row, 0) == clip for row in range(100))
    assert psutil.Process().memory_info().rss - before < 30 * len(clip)
