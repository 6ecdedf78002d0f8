"""Shards that pyarrow, webdataset and lhotse write, read where they lie."""

import gc
import gzip
import io
import json
import random
import shutil
import tarfile
import tracemalloc
import zlib
from uuid import NAMESPACE_URL, uuid5

import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest
import soundfile
import toy
from sample_data import json_lines, save_wav, snapshot, table, write_files
from support import speechlm

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource, loading, shards
from speechlm.formats.audio.loading import load_many
from speechlm.formats.audio.locations import in_shard, is_shard, place_in_shard
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare
from speechlm.formats.readers import parquet as parquet_reader
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.splitting import prepare_sets
from speechlm.stages import s4_tokenize
from speechlm.stages.common import pipeline
from speechlm.tokenizers.token_store import TokenStore

RATE = 8000
# In no order, as in real shards.
KEYS = [f"u{number * 7 % 12:02}" for number in range(12)]
SAMPLES = {
    key: np.random.default_rng(number).integers(-9000, 9000, 800 + 80 * number) / 32768
    for number, key in enumerate(KEYS)
}
TEXTS = {key: f"café {key}" for key in KEYS}


def flac(key):
    soundfile.write(file := io.BytesIO(), SAMPLES[key], RATE, format="FLAC")
    return file.getvalue()


def write_parquet(path, keys, **columns):
    audio = [{"bytes": flac(key), "path": f"/elsewhere/{key}.flac"} for key in keys]
    rows = arrow.table({"audio": audio, "sentence": [TEXTS[key] for key in keys]} | columns)
    labels = {"mood": {"names": ["calm", "cross"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": labels}})}
    parquet.write_table(rows.replace_schema_metadata(metadata), path, row_group_size=4)
    return path


def write_tar(path, files):
    with tarfile.open(path, "w") as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def as_parquet(folder, name, keys, number):
    write_parquet(folder / f"{name}-{number:05}-of-00002-{number}fe.parquet", keys)


def as_arrow(folder, name, keys, number, new=arrow.ipc.new_stream, **options):
    """As `datasets` saves it, in batches of two."""
    rows = parquet.read_table(write_parquet(folder.with_name("rows.parquet"), keys))
    path = folder / name / f"data-{number:05}-of-00002.arrow"
    names = sorted({path.name, *(one.name for one in path.parent.glob("data-*-of-00002.arrow"))})
    state = {"_data_files": [{"filename": one} for one in names], "_fingerprint": "e872b8ee"}
    write_files(path.parent, {"state.json": json.dumps(state)})
    write_files(folder, {"dataset_dict.json": json.dumps({"splits": [name]})})
    with new(path, rows.schema, options=arrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(rows, 2)


def as_compressed_arrow_file(folder, name, keys, number):
    as_arrow(folder, name, keys, number, arrow.ipc.new_file, compression="lz4")


def as_webdataset(folder, name, keys, number, suffix=".tar"):
    import webdataset

    with webdataset.TarWriter(str(folder / f"{name}-{number:06}{suffix}")) as tar:
        for key in keys:
            tar.write({"__key__": key, "flac": flac(key), "txt": TEXTS[key], "json": {"start": 9}})


def as_gzipped_webdataset(folder, name, keys, number):
    as_webdataset(folder, name, keys, number, ".tar.gz")


def as_nemo(folder, name, keys, number):
    rows = json_lines(
        {"audio_filepath": f"{key}.flac", "duration": 1, "text": TEXTS[key], "shard_id": number}
        for key in keys
    )
    write_files(folder / name, {f"sharded_manifests/manifest_{number}.json": rows})
    with (folder / name / "tarred_audio_manifest.json").open("a", encoding="utf-8") as file:
        file.write(rows)
    write_tar(folder / name / f"audio_{number}.tar", {f"{key}.flac": flac(key) for key in keys})


def as_gzipped_nemo(folder, name, keys, number, suffix=".tar.gz"):
    as_nemo(folder, name, keys, number)
    tar = folder / name / f"audio_{number}.tar"
    tar.with_suffix(suffix).write_bytes(gzip.compress(tar.read_bytes()))
    tar.unlink()


def as_nemo_tgz(folder, name, keys, number):
    as_gzipped_nemo(folder, name, keys, number, ".TGZ")


def as_shar(folder, name, keys, number):
    from lhotse import Recording, SupervisionSegment
    from lhotse.shar import SharWriter

    (folder / name).mkdir(exist_ok=True)
    options = {"shard_size": None, "shard_suffix": f".{number:06}"}
    with SharWriter(folder / name, {"recording": "flac"}, **options) as writer:
        for key in keys:  # Each is cut from a longer recording.
            path = save_wav(folder.with_name("long") / "a.wav", np.r_[np.zeros(RATE), SAMPLES[key]])
            cut = Recording.from_file(path).to_cut().truncate(offset=1.0)
            spoken = SupervisionSegment(f"s{key}", "a", 0, cut.duration, text=TEXTS[key])
            cut.id, cut.supervisions = key, [spoken]
            writer.write(cut)


WRITERS = (
    *(as_parquet, as_arrow, as_compressed_arrow_file),
    *(as_webdataset, as_gzipped_webdataset, as_nemo, as_gzipped_nemo, as_shar),
)
EVERY_KIND = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)
PARTS = {"train": (KEYS[:4], KEYS[4:8]), "test": (KEYS[8:10], KEYS[10:])}


def corpus_of(write, folder, parts=PARTS):
    folder.mkdir()
    for name, own in parts.items():
        for number, keys in enumerate(own):
            write(folder, name, keys, number)
    return folder


def heard(folder):
    return dict(load_many(SortedAudioTable(folder, "wav.scp").rows(), RATE))


def assert_holds(folder, keys):
    assert table(folder / "text") == {key: TEXTS[key] for key in keys}
    np.testing.assert_equal(heard(folder), {key: SAMPLES[key] for key in keys})


@EVERY_KIND
def test_every_sample_is_read_in_place_and_in_its_set(tmp_path, write):
    corpus, out = corpus_of(write, tmp_path / "corpus"), tmp_path / "out"
    before = snapshot(corpus)
    prepare_sets(corpus, out)
    assert_holds(out / "test", KEYS[8:])
    drawn = list(table(out / "valid" / "text"))
    assert_holds(out / "train", set(KEYS[:8]) - set(drawn))
    assert drawn and not list(out.rglob("rejected.tsv")) and snapshot(corpus) == before
    assert sum(map(len, snapshot(out).values())) < sum(len(flac(key)) for key in KEYS) / 4


@EVERY_KIND
@pytest.mark.parametrize("share", [0, 0.3, 0.6])
def test_a_shard_that_is_cut_off_is_listed_and_the_others_are_used(tmp_path, write, share):
    corpus = corpus_of(write, tmp_path / "corpus", {"train": (KEYS[:6], KEYS[6:])})
    shard = max(path for path in corpus.rglob("*") if is_shard(path.name))
    content = shard.read_bytes().rstrip(b"\0")
    shard.write_bytes(content[: int(share * len(content))])
    prepare(corpus, tmp_path / "out")
    report = validate_dir(tmp_path / "out", tmp_path / "dump", jobs=2)
    sound = heard(tmp_path / "dump")
    assert set(KEYS[:6]) <= set(sound) < set(KEYS)
    np.testing.assert_equal(sound, {key: SAMPLES[key] for key in sound})
    assert any(shard.name in row.reason and "lost:" in row.reason for row in report.rejected)


def test_a_tar_is_read_on_after_damage_and_after_the_end_of_another(tmp_path):
    parts = [
        write_tar(
            tmp_path / "part", {f"{key}.flac": flac(key), f"{key}.txt": TEXTS[key].encode()}
        ).read_bytes()
        for key in KEYS[:3]
    ]
    (tmp_path / "a.tar").write_bytes(parts[0] + b"x" * len(parts[1]) + parts[2])
    prepare(tmp_path / "a.tar", tmp_path / "out")
    assert_holds(tmp_path / "out", [KEYS[0], KEYS[2]])
    (row,) = read_rejections(tmp_path / "out" / "rejected.tsv")
    assert f"{len(parts[1]):,} bytes" in row.reason


@pytest.mark.parametrize("ending", [b"", b"\xff" * 64], ids=["cut off", "no deflate block"])
def test_damage_in_a_gzipped_tar_costs_no_file_before_it(tmp_path, ending):
    first, second = flac(KEYS[0]), flac(KEYS[1])
    packer = zlib.compressobj(wbits=31)
    packed = packer.compress(first + second[:99]) + packer.flush(zlib.Z_FULL_FLUSH)
    (path := tmp_path / "a.tgz").write_bytes(packed + ending)
    for _ in range(2):
        assert shards.read_from_shard(str(path), 0, len(first)) == first
        with pytest.raises(UserError, match="damaged or cut off"):
            shards.read_from_shard(str(path), len(first), len(second))


@pytest.mark.parametrize("write", [as_gzipped_webdataset, as_gzipped_nemo])
@pytest.mark.parametrize("damage", ["in a clip", "in the stream", "after the end"])
def test_nothing_is_used_of_a_gzipped_tar_that_may_be_garbled(tmp_path, write, damage):
    corpus = corpus_of(write, tmp_path / "in", {"train": (KEYS[:6], KEYS[6:])})
    shard, clip = max(corpus.rglob("*.gz")), flac(KEYS[7])
    stored = gzip.compress(gzip.decompress(shard.read_bytes()), 0)
    damaged = {
        "in a clip": stored.replace(clip, clip[:-1] + b"x"),
        "in the stream": stored[:10] + b"\0" + stored[11:-8] + b"\xff" * 8,
        "after the end": stored + b"<html>",
    }
    shard.write_bytes(damaged[damage])
    prepare(corpus, out := tmp_path / "out")
    if damage == "after the end":
        assert_holds(out, KEYS)
    else:
        assert set(heard(out)) == set(KEYS[:6])
        assert "lost: all of it" in read_rejections(out / "rejected.tsv")[0].reason


def test_a_gzipped_tar_can_be_read_in_any_order(tmp_path):
    content = random.Random(0).randbytes(2_000_000)
    (path := tmp_path / "a.tgz").write_bytes(gzip.compress(content, 1))
    for at in 700_000, 5, 5, 900_000, 800_000:
        assert shards.read_from_shard(str(path), at, 1_100_000) == content[at : at + 1_100_000]


@pytest.mark.parametrize("kind", [arrow.binary(), arrow.large_binary()])
def test_parquet_text_that_is_stored_as_bytes_is_text(tmp_path, kind):
    keys = KEYS[:4]
    columns = {
        "mood": [None, b"", b"calm", b"cross"],
        "key": [key.encode() for key in keys],
        "txt": [TEXTS[keys[0]].encode("latin-1"), *(TEXTS[key].encode() for key in keys[1:])],
        "flac": list(map(flac, keys)),
    }
    rows = arrow.table({name: arrow.array(own, kind) for name, own in columns.items()})
    parquet.write_table(rows, tmp_path / "a.parquet", row_group_size=2)
    prepare(tmp_path / "a.parquet", out := tmp_path / "out")
    assert table(out / "utt2mood")[keys[3]] == "cross"
    np.testing.assert_equal(heard(out), {key: SAMPLES[key] for key in keys[1:]})
    assert table(out / "text").items() >= {key: TEXTS[key] for key in keys[1:]}.items()
    (row,) = read_rejections(out / "rejected.tsv")
    assert row.id == keys[0] and "not UTF-8 text (column 'txt'" in row.reason


def test_partition_folders_are_columns_and_appended_files_one_set(tmp_path):
    corpus, out = tmp_path / "rate=2" / "corpus", tmp_path / "out"
    moods = dict(zip(KEYS, ["so/so", "calm", None] * 4, strict=True))
    for keys in KEYS[:6], KEYS[6:]:
        own = {"mood": [moods[key] for key in keys], "lang": ["de"] * 6}
        rows = parquet.read_table(write_parquet(tmp_path / "a.parquet", keys, **own))
        parquet.write_to_dataset(rows, corpus, partition_cols=list(own))
    prepare(corpus, out)
    assert_holds(out, KEYS)
    assert table(out / "utt2mood") == {key: mood or "" for key, mood in moods.items()}
    assert table(out / "utt2lang") == dict.fromkeys(KEYS, "de") and not (out / "utt2rate").exists()


@pytest.mark.parametrize(
    "name", ["part-0000{}-{}-c000.snappy.parquet", "data-0000{}-of-00002-{.hex:.16}.parquet"]
)
def test_a_hash_in_each_name_does_not_part_the_shards(tmp_path, name):
    for number, keys in enumerate([KEYS[:6], KEYS[6:]]):
        write_parquet(tmp_path / name.format(number, uuid5(NAMESPACE_URL, keys[0])), keys)
    prepare(tmp_path, tmp_path / "out")
    assert_holds(tmp_path / "out", KEYS)


def test_a_test_set_with_another_hash_is_found_beside_a_named_training_file(tmp_path):
    write_parquet(tmp_path / "test-00000-of-00001-0c8d2e6f1b77a9e4.parquet", KEYS[8:])
    train = write_parquet(tmp_path / "train-00000-of-00001-3f2a9c1e7b4d4e0a.parquet", KEYS[:8])
    prepare_sets(train, tmp_path / "out")
    assert_holds(tmp_path / "out" / "test", KEYS[8:])


@pytest.mark.parametrize("suffix", [".tar.gz", ".tgz"])
def test_a_shard_that_lies_beside_its_gzipped_copy_is_read_once(tmp_path, suffix):
    corpus = corpus_of(as_webdataset, tmp_path / "in", {"a": [KEYS[:6], KEYS[6:]]})
    for tar in sorted(corpus.iterdir()):
        tar.with_suffix(suffix).write_bytes(gzip.compress(tar.read_bytes()))
    tar.unlink()
    prepare(corpus, tmp_path / "out")
    assert_holds(tmp_path / "out", KEYS)


@pytest.mark.parametrize("write", [as_parquet, as_arrow, as_webdataset, as_nemo, as_shar])
def test_a_shard_that_git_lfs_has_not_fetched_is_listed_with_the_remedy(tmp_path, write):
    corpus = corpus_of(write, tmp_path / "in", {"train": (KEYS[:6], KEYS[6:])})
    shard = max(path for path in corpus.rglob("*") if is_shard(path.name))
    shard.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n")
    prepare(corpus, tmp_path / "out")
    assert set(heard(tmp_path / "out")) == set(KEYS[:6])
    assert "git lfs pull" in read_rejections(tmp_path / "out" / "rejected.tsv")[0].reason


def test_an_error_page_among_parquet_clips_costs_its_own_row(tmp_path):
    rows = {"flac": [b"<html>Not found", flac("u00")], "text": ["x", "y"], "id": ["a", "b"]}
    parquet.write_table(arrow.table(rows), tmp_path / "a.parquet")
    prepare(tmp_path / "a.parquet", tmp_path / "out")
    report = validate_dir(tmp_path / "out")
    assert report.utterances == 1 and [row.id for row in report.rejected] == ["a"]


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "NIST"])
def test_a_second_clip_that_is_called_target_is_no_transcript(tmp_path, format):
    soundfile.write(file := io.BytesIO(), SAMPLES["u00"], RATE, format=format)
    rows = {"source": [flac("u00")], "target": [file.getvalue()], "words": ["yes"], "id": ["a"]}
    parquet.write_table(arrow.table(rows), tmp_path / "a.parquet")
    prepare(tmp_path / "a.parquet", out := tmp_path / "out")
    assert table(out / "text") == {"a": "yes"}
    assert (
        shards.read_from_shard(*place_in_shard(table(out / "target_audio.scp")["a"]))
        == rows["target"][0]
    )


def test_a_damaged_row_group_costs_only_its_rows(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", KEYS)
    start = parquet.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:start] + b"\xff" * 64 + content[start + 64 :])
    prepare(path, tmp_path / "out")
    report = validate_dir(tmp_path / "out")
    assert report.utterances == 8 and {row.id for row in report.rejected} == set(KEYS[4:8])


def test_statistics_on_which_pyarrow_aborts_cost_only_their_row_group(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", KEYS)
    # In Thrift: how many cells lack the struct, lack its bytes, and have them.
    histogram = b"\x19\x36\x00\x00\x08"
    path.write_bytes(path.read_bytes().replace(histogram, b"\x19\x26\x00\x88\x00", 1))
    result = speechlm("prepare", path, tmp_path / "out")
    assert result.returncode == 0 and "terminate" not in result.stderr
    assert_holds(tmp_path / "out", KEYS[4:])
    (row,) = read_rejections(tmp_path / "out" / "rejected.tsv")
    assert "lost: 4 of its 12 rows" in row.reason


@pytest.mark.parametrize("count", [0, 3, 5, -4])
def test_a_damaged_count_of_rows_is_listed(tmp_path, count):
    corpus = corpus_of(as_parquet, tmp_path / "in", {"train": (KEYS[:4], KEYS[4:])})
    content = bytearray((path := max(corpus.iterdir())).read_bytes())
    # In Thrift: a row group's 4 rows, and then its offset of 4.
    content[content.rindex(b"\x16\x08\x26\x08\x16") + 1] = count << 1 ^ count >> 63
    path.write_bytes(content)
    assert parquet.read_metadata(path).row_group(0).num_rows == count
    prepare(corpus, tmp_path / "out")
    assert_holds(tmp_path / "out", KEYS[:4])
    (row,) = read_rejections(tmp_path / "out" / "rejected.tsv")
    assert path.name in row.reason and "lost: all" in row.reason


@pytest.mark.parametrize("damaged", [TEXTS[KEYS[5]].encode(), flac(KEYS[5])], ids=["text", "audio"])
def test_a_parquet_page_that_fails_its_checksum_is_not_used(tmp_path, damaged):
    rows = parquet.read_table(path := write_parquet(tmp_path / "a.parquet", KEYS))
    plain = {"compression": "none", "write_statistics": False}
    parquet.write_table(rows, path, row_group_size=4, write_page_checksum=True, **plain)
    # In FLAC, these are the last bytes of a digest that no decoder checks.
    path.write_bytes(path.read_bytes().replace(damaged[:42], damaged[:42][:-2] + b"xx"))
    prepare(path, tmp_path / "out")
    report = validate_dir(tmp_path / "out", tmp_path / "dump")
    assert_holds(tmp_path / "dump", KEYS[:4] + KEYS[8:])
    assert report.rejected and all("damaged" in row.reason for row in report.rejected)


def test_stage_1_reads_no_audio_of_a_parquet_file_whose_rows_all_have_it(tmp_path):
    audio = [{"bytes": random.Random(key).randbytes(300_000), "path": key} for key in KEYS]
    path = write_parquet(tmp_path / "a.parquet", KEYS, audio=audio)
    tracemalloc.start()
    try:
        assert len(list(parquet_reader.samples(path))) == 12
        assert tracemalloc.get_traced_memory()[1] < 300_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", [as_parquet, as_arrow, as_gzipped_webdataset])
def test_stages_2_and_4_read_each_shard_once_from_front_to_back(tmp_path, write, monkeypatch):
    prepare(corpus_of(write, tmp_path / "corpus", {"a": (KEYS[:6], KEYS[6:])}), tmp_path / "data/a")
    sets = {"train_set": "a", "valid_set": "a", "test_sets": []}
    toy.write_config(tmp_path / "config.yaml", data=sets, augment={"speeds": [0.9, 1.0]})
    reads, readers = [], []

    for kind in shards._Tar, shards._Columnar:

        def read(self, place, size, read=kind.read):
            reads.append((self._path, place))
            readers.append(self)
            return read(self, place, size)

        monkeypatch.setattr(kind, "read", read)
    monkeypatch.setattr(s4_tokenize, "SHARD_UTTERANCES", 3)
    monkeypatch.setattr(loading, "AHEAD_BYTES", 2 * len(flac(KEYS[0])))
    run = toy.make_run(tmp_path)
    for stage in 2, 3, 4:
        reads.clear()
        readers.clear()
        pipeline.execute(run, stage)
        if stage != 3:
            by_shard = sorted(reads, key=lambda read: read[0] != reads[0][0])
            assert len(set(reads)) == 12 and reads == by_shard
            assert reads[:6] == sorted(reads[:6]) and reads[6:] == sorted(reads[6:])
            assert len(reads) == 12 and len(set(readers)) == 2

    loose = tmp_path / "loose"
    write_files(loose / "clips", {f"{key}.flac": flac(key) for key in KEYS})
    write_files(loose / "clips", {f"{key}.txt": TEXTS[key] for key in KEYS})
    prepare(loose / "clips", loose / "data/a")
    toy.write_config(loose / "config.yaml", data=sets, augment={"speeds": [0.9, 1.0]})
    toy.tokenize(loose)
    stores = list(tmp_path.glob("dump/tokens/a/wav*"))
    assert len(stores) == 2
    for path in stores:
        ours, theirs = TokenStore(path), TokenStore(loose / path.relative_to(tmp_path))
        np.testing.assert_equal(*([one.read(row) for row in range(12)] for one in (ours, theirs)))


def test_reading_ahead_is_bounded_and_changes_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "AHEAD_BYTES", 20)
    content, loose = random.Random(0).randbytes(100), tmp_path / "loose"
    (path := tmp_path / "a.tar").write_bytes(content)
    loose.write_bytes(b"loose")
    files = {in_shard(path, at, 10): content[at : at + 10] for at in range(0, 100, 10)}
    names, lost = list(files), in_shard(path, 95, 10)
    order = [*names[:3], lost, str(loose), *names[3:]]
    files[str(loose)] = b"loose"
    for asked in order, order[::-1]:
        ahead = loading.ReadAhead()
        ahead.expect(order[:2])
        ahead.expect(order[2:])
        for name in asked:
            if name == lost:
                with pytest.raises(UserError, match="damaged or cut off"):
                    ahead.open(name)
                continue
            with ahead.open(name) as file:
                assert file.read() == files[name] and len(ahead._ready) <= 2
        ahead.expect(names * 2)
        assert asked is order or not ahead._left


def test_a_file_that_repeats_in_a_row_group_is_not_held_once_for_each_row(tmp_path):
    content, path = random.Random(0).randbytes(100_000), tmp_path / "a.parquet"
    parquet.write_table(arrow.table({"audio": [{"bytes": content, "path": ""}] * 500}), path)
    assert path.stat().st_size < 4 * len(content)
    tracemalloc.start()
    try:
        assert shards.read_from_shard(str(path), 0, 0) == content
        assert tracemalloc.get_traced_memory()[1] < 50 * len(content)
    finally:
        tracemalloc.stop()


def test_a_parquet_file_that_has_been_read_leaves_nothing_in_memory(tmp_path):
    paths = [write_parquet(tmp_path / f"{number}.parquet", KEYS) for number in range(4)]
    held = []
    gc.disable()  # In a job, a full collection may be thousands of shards away.
    try:
        for path in paths:
            assert shards.read_from_shard(str(path), 0, 0) == flac(KEYS[0])
            held.append(arrow.total_allocated_bytes())
    finally:
        gc.enable()
    assert held == held[:1] * 4


def test_parquet_columns_become_tables(tmp_path):
    keys = KEYS[:3]
    save_wav(tmp_path / "beside.wav", SAMPLES[keys[2]])
    noisy = [{"bytes": flac(key), "path": None} for key in reversed(keys)]
    audio = [{"bytes": flac(key), "path": f"{key}.flac"} for key in keys[:2]]
    path = write_parquet(
        tmp_path / "a.parquet",
        keys,
        audio=[*audio, {"bytes": None, "path": "beside.wav"}],
        id=[5, 5, 6],  # As in FLEURS, where it numbers the sentences.
        mood=[1, 0, -1],
        begin_time=[100.0] * 3,
        embedding=[[0.5]] * 3,
        noisy=noisy,
    )
    prepare(path, out := tmp_path / "out")
    ids = [*keys[:2], "beside"]
    np.testing.assert_equal(
        heard(out), {key: SAMPLES[own] for key, own in zip(ids, keys, strict=True)}
    )
    assert table(out / "utt2mood") == dict(zip(ids, ["cross", "calm", ""], strict=True))
    assert table(out / "utt2original_id") == dict(zip(ids, "556", strict=True))
    clips = dict(load_many(SortedAudioTable(out, "noisy.scp").rows(), RATE))
    np.testing.assert_equal(clips["beside"], SAMPLES[keys[0]])
    assert not (out / "segments").exists() and not list(out.glob("*embedding*"))


@pytest.mark.parametrize("write", [as_parquet, as_gzipped_webdataset])
def test_a_dataset_that_holds_its_parts_once_more_has_each_clip_once(tmp_path, write, caplog):
    parts = {"clean": {"train": KEYS[:4], "dev": KEYS[8:10], "test": KEYS[10:]}}
    parts["all"] = {f"{name}_clean": keys for name, keys in parts["clean"].items()}
    parts["all"]["train_other"] = KEYS[4:8]
    for config, sets in parts.items():
        for name, keys in sets.items():
            (folder := tmp_path / "hub" / config / name).mkdir(parents=True)
            write(folder, "part", keys[:1], 0)
            write(folder, "part", keys[1:], 1)
    prepare_sets(tmp_path / "hub", out := tmp_path / "out")
    for name, keys in ("train", KEYS[:8]), ("valid", KEYS[8:10]), ("test", KEYS[10:]):
        assert_holds(out / name, keys)
    assert "is used once (4 in all)" in caplog.text


def test_rows_that_are_alike_but_for_their_audio_or_a_cell_are_all_kept(tmp_path):
    for number, (key, mood) in enumerate([(KEYS[0], 0), (KEYS[1], 0), (KEYS[0], 1)]):
        audio = [{"bytes": flac(key), "path": "0.flac"}]
        write_parquet(tmp_path / f"{number}.parquet", KEYS[:1], audio=audio, id=[0], mood=[mood])
    prepare(tmp_path, tmp_path / "out")
    assert len(table(tmp_path / "out" / "wav.scp")) == 3


@pytest.mark.parametrize("lists", [("other", "validated"), ("other",)])
def test_common_voices_other_lists_are_not_read_from_parquet_either(tmp_path, lists):
    (corpus := tmp_path / "de").mkdir()
    for number, name in enumerate(["train", "validation", "test", *lists]):
        write_parquet(corpus / f"{name}-00000-of-00001.parquet", KEYS[number : number + 1])
    prepare_sets(corpus, tmp_path / "out")
    assert_holds(tmp_path / "out" / "train", KEYS[:1])
    assert (tmp_path / "out/train/rejected.tsv").exists() == ("validated" not in lists)


def test_a_parquet_file_that_has_lost_its_columns_counts_as_damaged(tmp_path):
    prepare(write_parquet(tmp_path / "a.parquet", KEYS[:1]), tmp_path / "out")
    parquet.write_table(arrow.table({}), tmp_path / "a.parquet")
    assert "damaged or cut off" in str(heard(tmp_path / "out")[KEYS[0]])


def test_a_parquet_column_of_json_gives_its_values(tmp_path):
    sentences = [json.dumps(TEXTS[KEYS[0]]), "[cut off", json.dumps(TEXTS[KEYS[2]])]
    columns = {"sentence": sentences, "about": ['{"mood": "calm"}'] * 3}
    as_json = {name: arrow.array(cells, arrow.json_()) for name, cells in columns.items()}
    prepare(write_parquet(tmp_path / "a.parquet", KEYS[:3], **as_json), tmp_path / "out")
    assert list(heard(tmp_path / "out")) == [KEYS[0], KEYS[2]]
    assert table(tmp_path / "out" / "text")[KEYS[2]] == TEXTS[KEYS[2]]
    assert table(tmp_path / "out" / "utt2about_mood")[KEYS[0]] == "calm"
    (listed,) = read_rejections(tmp_path / "out" / "rejected.tsv")
    assert listed.id == KEYS[1] and "a.parquet:2, 'sentence'" in listed.reason


def test_parquet_of_decoded_audio_without_names(tmp_path):
    audio = [{"array": SAMPLES[key], "sampling_rate": RATE} for key in KEYS]
    parquet.write_table(arrow.table({"speech": audio}), tmp_path / "a.parquet")
    prepare(tmp_path / "a.parquet", tmp_path / "out")
    np.testing.assert_equal(
        heard(tmp_path / "out"), {f"a-{n}": SAMPLES[k] for n, k in enumerate(KEYS)}
    )


def test_a_plain_tar_of_a_folder_writes_nothing_by_its_members_names(tmp_path):
    names = dict(
        zip(KEYS, ["../../up", "/tmp/abs", "a/same", "b/same", "v.1", "v.2"], strict=False)
    )
    files = [(f"{name}.flac", flac(key)) for key, name in names.items()]
    files += [(f"{name}.txt", TEXTS[key].encode("utf-16")) for key, name in names.items()]
    random.Random(0).shuffle(files)
    write_tar(tmp_path / "a.tar", dict(files) | {"a/._same.flac": b"Apple's", "a/alone.txt": b"x"})
    prepare(tmp_path / "a.tar", out := tmp_path / "deep" / "out")
    texts = table(out / "text")
    assert texts.pop("a-alone") == "x" and len(texts) == 6
    by_text = {texts[key]: samples for key, samples in heard(out).items()}
    np.testing.assert_equal(by_text, {TEXTS[key]: SAMPLES[key] for key in names})
    assert [row.id for row in read_rejections(out / "rejected.tsv")] == ["a-alone"]
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {tmp_path, out}


@pytest.mark.parametrize("manifest", [{}, {"train.csv": "path,text\nclips/a.wav,yes\n"}])
def test_an_archive_beside_a_corpus_changes_nothing(tmp_path, manifest):
    corpus = write_files(tmp_path / "corpus", {"clips/a.txt": "yes"} | manifest)
    save_wav(corpus / "clips" / "a.wav", SAMPLES["u00"])
    prepare(corpus, tmp_path / "before")
    write_tar(corpus / "train.tar", snapshot(corpus / "clips"))
    (corpus / "test.tar.gz").write_bytes(gzip.compress(b"no tar"))
    prepare(corpus, tmp_path / "after")
    assert snapshot(tmp_path / "before") == snapshot(tmp_path / "after")


def test_shards_of_audio_alone_are_a_corpus_without_text(tmp_path):
    (tmp_path / "corpus").mkdir()
    for number, keys in enumerate(PARTS["train"]):
        write_tar(tmp_path / f"corpus/a{number}.tar", {f"{key}.flac": flac(key) for key in keys})
    prepare(tmp_path / "corpus", tmp_path / "out")
    assert list(heard(tmp_path / "out")) == sorted(KEYS[:8])


def test_nemos_shard_numbers_may_have_passed_through_pandas(tmp_path):
    as_nemo(tmp_path, "in", KEYS[:2], 10)
    manifest = tmp_path / "in" / "tarred_audio_manifest.json"
    manifest.write_text(manifest.read_text().replace('"shard_id": 10', '"shard_id": 10.0'))
    prepare(tmp_path / "in", tmp_path / "out")
    assert_holds(tmp_path / "out", KEYS[:2])


@pytest.mark.parametrize("start", [b"// exported\n", b"\xe9"])
@pytest.mark.parametrize("damaged", [["train"], ["test"], ["train", "test"]])
@pytest.mark.parametrize("write", [as_nemo, as_gzipped_nemo, as_nemo_tgz])
def test_tars_are_not_read_without_their_damaged_manifest(tmp_path, start, damaged, write):
    corpus = corpus_of(write, tmp_path / "in")
    for name in damaged:
        shutil.rmtree(corpus / name / "sharded_manifests")  # They would stand in for it.
        manifest = corpus / name / "tarred_audio_manifest.json"
        manifest.write_bytes(start + manifest.read_bytes())
    for read, source in ((prepare, corpus / damaged[0]), (prepare_sets, corpus)):
        with pytest.raises(UserError, match=r"tarred_audio_manifest\.json:.*(JSON|UTF-8)"):
            read(source, tmp_path / "out")


def test_of_a_nemo_tar_and_its_gzipped_copy_the_tar_is_read(tmp_path):
    corpus = corpus_of(as_nemo_tgz, tmp_path / "in") / "train"
    packed = (corpus / "audio_0.TGZ").rename(corpus / "audio_0.tar.gz")
    (corpus / "audio_0.tar").write_bytes(gzip.decompress(packed.read_bytes()))
    prepare(corpus, tmp_path / "out")
    assert_holds(tmp_path / "out", KEYS[:8])
    assert ".tar.gz" not in (tmp_path / "out" / "wav.scp").read_text()


def test_what_is_no_shard_gets_the_right_advice(tmp_path):
    write_tar(tmp_path / "a.tar", {"wav/a.flac": flac("u00"), "txt/a.txt": b"yes"})
    write_tar(tmp_path / "a.bin", {"a.flac": flac("u00")})
    parquet.write_table(arrow.table({"words": ["yes"]}), tmp_path / "a.parquet")
    for name, advice in {"a.tar": "Unpack it", "a.bin": "with .tar", "a.parquet": "Call"}.items():
        with pytest.raises(UserError, match=advice):
            prepare(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.tar", "a.parquet", "a.arrow"])
def test_an_empty_file_gets_a_message(tmp_path, name):
    with pytest.raises(UserError, match=r"is empty|no usable utterance"):
        prepare(write_files(tmp_path, {name: ""}) / name, tmp_path / "out")


def test_a_table_of_labels_needs_no_transcripts(tmp_path):
    for key in KEYS[:4]:
        save_wav(tmp_path / "corpus" / f"{key}.wav", SAMPLES[key])
    rows = [f"{key}.wav;{mood}\r\n" for key, mood in zip(KEYS, "abab", strict=False)]
    files = {"train.csv": rows[:2], "dev.csv": rows[2:3], "test.csv": rows[3:]}
    write_files(
        tmp_path / "corpus",
        {n: "Moods;\r\nPath;Mood\r\n" + "".join(own) for n, own in files.items()},
    )
    prepare_sets(tmp_path / "corpus", tmp_path / "out")
    assert table(tmp_path / "out/train/utt2mood") == {KEYS[0]: "a", KEYS[1]: "b"}
    assert table(tmp_path / "out/test/utt2mood") == {KEYS[3]: "b"}


def test_nemos_transcripts_may_lie_in_files(tmp_path):
    rows = [{"audio_filepath": f"{key}.wav", "text_filepath": f"words/{key}"} for key in KEYS[:2]]
    write_files(tmp_path, {"a.json": json_lines(rows), "words/u00": "\ufeffcafé\r\nu00\r\n"})
    save_wav(tmp_path / "u00.wav", SAMPLES["u00"])
    prepare(tmp_path / "a.json", tmp_path / "out")
    assert_holds(tmp_path / "out", ["u00"])
    (row,) = read_rejections(tmp_path / "out" / "rejected.tsv")
    assert "the transcript's file does not exist (words/u07)" in row.reason


def test_nemos_tars_may_have_been_unpacked(tmp_path):
    as_nemo(tmp_path, "a", KEYS, 0)
    (tmp_path / "a/audio_0.tar").unlink()
    prepare(write_files(tmp_path / "a", {f"{k}.flac": flac(k) for k in KEYS}), tmp_path / "out")
    assert_holds(tmp_path / "out", KEYS)


def test_a_file_beside_a_clip_that_cannot_be_read_costs_its_own_sample(tmp_path):
    files = {f"{key}.flac": flac(key) for key in ("u00", "u01", "u02")}
    files |= {"u00.txt": TEXTS["u00"].encode("utf-16"), "u00.npy": b"\x93NUMPY\1\0"}
    files |= {"u01.txt": TEXTS["u01"].encode("latin-1"), "u02.json": b'{"text":'}
    prepare(write_tar(tmp_path / "a.tar", files), tmp_path / "out")
    assert_holds(tmp_path / "out", ["u00"])
    first, second = read_rejections(tmp_path / "out/rejected.tsv")
    assert "not UTF-8 text" in first.reason and "u02.json: not valid JSON" in second.reason


def test_some_channels_of_a_shar_recording_are_mixed(tmp_path):
    from lhotse import Recording, SupervisionSegment
    from lhotse.shar import SharWriter

    channels = np.stack([SAMPLES[key][:800] for key in KEYS[:3]], axis=1)
    cut = Recording.from_file(save_wav(tmp_path / "a.wav", channels)).to_cut()
    cut.id, cut.supervisions = "u", [SupervisionSegment("u", "a", 0, 0.1, [0, 2], text="both")]
    (tmp_path / "shar").mkdir()
    with SharWriter(tmp_path / "shar", {"recording": "flac"}) as writer:
        writer.write(cut)
    prepare(tmp_path / "shar", tmp_path / "out")
    np.testing.assert_allclose(heard(tmp_path / "out")["u"], channels[:, ::2].mean(1), atol=1e-4)


@pytest.mark.parametrize("write", [as_nemo, as_gzipped_nemo])
def test_questions_about_parts_of_clips_in_shards_take_one_pass(tmp_path, write, monkeypatch):
    write(tmp_path, "a", KEYS, 0)
    asked = {"offset": 0.01, "duration": 0.05, "question": "red", "answer": "blue", "shard_id": 0}
    rows = json_lines({"audio_filepath": f"{key}.flac", **asked} for key in KEYS)
    prepare(write_files(tmp_path / "a", {"tarred_audio_manifest.json": rows}), tmp_path / "out")
    opened, real = [], shards._Tar._open
    monkeypatch.setattr(shards._Tar, "_open", lambda tar: opened.append(real(tar)))
    assert validate_dir(tmp_path / "out", tmp_path / "dump").utterances == 12
    turns = SortedAudioTable(tmp_path / "dump", "dialogue.scp")
    opened.clear()
    shards.forget_shard()
    clips = dict(one for own in turns.shards(3) for one in load_many(turns.rows(own), RATE))
    np.testing.assert_equal(clips, {f"{key}#0": SAMPLES[key][80:480] for key in KEYS})
    assert len(opened) == 1


def test_channels_in_nemos_tars_may_count_from_one(tmp_path):
    sides = {key: SAMPLES[key][:800] for key in KEYS[:2]}
    call = save_wav(tmp_path / "call.wav", np.stack(list(sides.values()), axis=1)).read_bytes()
    rows = json_lines(
        {"id": key, "audio_filepath": "call.wav", "channel": n, "text": "hi", "shard_id": 0}
        for n, key in enumerate(sides, 1)
    )
    corpus = write_files(tmp_path / "a", {"tarred_audio_manifest.json": rows})
    write_tar(corpus / "audio_0.tar", {"call.wav": call})
    prepare(corpus, tmp_path / "out")
    np.testing.assert_allclose(
        *(list(d.values()) for d in (heard(tmp_path / "out"), sides)), atol=1e-4
    )


def test_files_in_nemos_tars_may_differ_in_their_suffix_alone(tmp_path):
    names = dict(zip(KEYS, ["a.flac", "a.wav"], strict=False))
    rows = json_lines(
        {"id": key, "audio_filepath": name, "text": "hi", "shard_id": 0}
        for key, name in names.items()
    )
    corpus = write_files(tmp_path / "a", {"tarred_audio_manifest.json": rows})
    write_tar(corpus / "audio_0.tar", {name: flac(key) for key, name in names.items()})
    prepare(corpus, tmp_path / "out")
    np.testing.assert_equal(heard(tmp_path / "out"), {key: SAMPLES[key] for key in names})


@pytest.mark.parametrize("in_tar", [True, False])
def test_a_text_files_times_and_labels_are_no_words_outside_a_folder_either(tmp_path, in_tar):
    texts = {
        "a.txt": "Text:  so it is\nConf:  3\n",
        "b.txt": "1\n00:00:00,000 --> 00:00:00,100\nso it is\n",
        "c.lab": "0 1250000 sil\n1250000 2000000 sh\n",
    }
    clips = {f"{name[0]}.flac": flac(KEYS[0]) for name in texts}
    if in_tar:
        source = tmp_path / "a.tar"
        write_tar(source, clips | {name: text.encode() for name, text in texts.items()})
    else:
        rows = [{"id": name[0], "audio": name[0], "text_filepath": name} for name in texts]
        source = write_files(tmp_path / "in", clips | texts | {"a.jsonl": json_lines(rows)})
    corpus = read_corpus(source)
    assert dict(corpus.tables["text"]) == {"a": "so it is", "b": "so it is"}
    assert [(one.id, "c.lab:1" in one.reason) for one in corpus.rejected] == [("c", True)]


def test_shards_that_were_joined_may_each_count_from_zero(tmp_path):
    files = [
        (f"{number % 2}.{suffix}", content)
        for number, key in enumerate(KEYS[:4])
        for suffix, content in (("flac", flac(key)), ("txt", key.encode()))
    ]
    unclear = [("9.flac", flac(KEYS[9])), ("9.txt", b"yes"), ("9.txt", b"no")]
    prepare(write_tar(tmp_path / "a.tar", files + unclear), out := tmp_path / "out")
    heard = dict(load_many(SortedAudioTable(out, "wav.scp").rows(), RATE))
    texts = table(out / "text")
    assert sorted(texts.values()) == sorted(KEYS[:4])
    np.testing.assert_equal(heard, {key: SAMPLES[text] for key, text in texts.items()})
    (listed,) = read_rejections(out / "rejected.tsv")
    assert "twice" in listed.reason and "9.flac" in listed.reason


@pytest.mark.parametrize("order", [1, -1])
def test_of_several_texts_of_a_sample_txt_is_the_transcript(tmp_path, order):
    texts = [("0.txt", b"yes"), ("0.lab", b"y eh s"), ("0.json", b'{"text": "Yes!"}')][::order]
    prepare(write_tar(tmp_path / "a.tar", [("0.flac", flac(KEYS[0])), *texts]), tmp_path / "out")
    names = "text", "text.lab_text", "text.json_text"
    assert [table(tmp_path / "out" / name)["0"] for name in names] == ["yes", "y eh s", "Yes!"]


def test_nan_in_a_parquet_file_is_no_value(tmp_path):
    shard = write_parquet(tmp_path / "a.parquet", KEYS[:2], age=[float("nan"), 30.0])
    prepare(shard, tmp_path / "out")
    assert table(tmp_path / "out/utt2age") == {KEYS[0]: "", KEYS[1]: "30.0"}


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: {"bytes": data, "path": None}])
def test_a_second_clip_that_few_rows_have_is_blank_in_the_others(tmp_path, wrap):
    replies = [wrap(flac(KEYS[1])), *[None] * 11]
    prepare_sets(write_parquet(tmp_path / "a.parquet", KEYS, reply=replies), tmp_path / "out")
    cells = {}
    for name in "train", "valid", "test":
        cells |= table(tmp_path / "out" / name / "reply.scp")
    assert len(cells) == 12 and [key for key in cells if cells[key]] == KEYS[:1]
    np.testing.assert_equal(loading.load_audio(AudioSource(cells[KEYS[0]]), RATE), SAMPLES[KEYS[1]])
