import os
import pickle
import shutil

import kaldiio
import numpy as np
import pytest
from support import REPO

from speechlm.bin import tokens as command
from speechlm.errors import UserError
from speechlm.tokenizers.token_store import (
    TokenFormat,
    TokenStore,
    UnreadableTokens,
    checksums,
    encode_ids,
    join_shards,
    shard_writer,
)
from speechlm.tokenizers.token_store.checks import store_problem
from speechlm.tokenizers.token_store.checksums import CHECKSUMS


def write_store(directory, shards, token_format):
    for shard, items in enumerate(shards):
        with shard_writer(directory, shard, token_format) as add:
            for item in items:
                add(*item)
    join_shards(directory, len(shards), token_format)


@pytest.fixture
def in_kaldiio(monkeypatch):
    def load(directory):
        monkeypatch.setattr("sys.argv", ["tokens", str(directory)])
        command.main()
        return kaldiio.load_scp(str(directory / "tokens.scp"))

    return load


@pytest.fixture
def stored(tmp_path):
    generator = np.random.default_rng(0)
    sizes = {"a": 30, "a1": 0, "b": 1, "é": 7}
    items = [(key, generator.integers(70000, size=(size, 3))) for key, size in sizes.items()]
    directory = tmp_path / "with space"
    write_store(directory, [items[:3], [], items[3:]], TokenFormat(3, 70000))
    return directory, dict(items)


def test_kaldiio_and_the_index_read_what_was_written(stored, in_kaldiio):
    directory, tokens = stored
    theirs, ours = in_kaldiio(directory), TokenStore(directory)
    assert list(theirs) == list(tokens)
    for key, row in zip(tokens, ours.find(encode_ids(tokens)), strict=True):
        assert theirs[key].tolist() == tokens[key].ravel().tolist()
        assert ours.read(row).tolist() == tokens[key].tolist()
    assert ours.find(encode_ids(["", "a0", "a11", "ü"])).tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("codes", "most_bytes"), [(16, 0.6), (17, 1.1), (256, 1.1), (257, 2.1), (65536, 2.1)]
)
def test_a_store_is_small_and_holds_every_code(tmp_path, codes, most_bytes, in_kaldiio):
    every = np.random.default_rng(0).permutation(np.arange(50 * 21 * 79) % codes).reshape(-1, 79)
    # Under half a second of dMel each, an odd number of tokens, and the ids in no order.
    items = [(f"speaker-{n * 7 % 50}", part) for n, part in enumerate(np.split(every, 50))]
    items.append(("empty", every[:0]))
    write_store(tmp_path, [items[:20], items[20:]], TokenFormat(79, codes))
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size <= most_bytes * every.size
    theirs, ours = in_kaldiio(tmp_path), TokenStore(tmp_path)
    for key, expected in items:
        np.testing.assert_array_equal(theirs[key], expected.ravel().astype("i4"), strict=True)
        (row,) = ours.find(encode_ids([key]))
        np.testing.assert_array_equal(ours.read(row), expected, strict=True)


def test_any_changed_or_missing_byte_is_noticed(tmp_path):
    write_store(tmp_path, [[("a", np.array([[3, 15, 0]]))]], TokenFormat(3, 16))
    whole = (path := tmp_path / "shards" / "0" / "tokens.bin").read_bytes()
    changed = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in [*changed, *(whole[:n] for n in range(len(whole))), bytes(len(whole))]:
        path.write_bytes(damaged)
        with pytest.raises(UnreadableTokens, match="damaged at byte 0"):
            TokenStore(tmp_path).read(0)


@pytest.mark.parametrize("payload", [b"", b"PKL" + pickle.dumps(list(range(999))), b"\0B" * 999])
def test_anything_but_the_tokens_is_refused_in_a_kaldi_archive(tmp_path, payload):
    old = next((REPO / "test/fixtures/formats_1/dump/tokens").glob("*/wav*"))
    store = TokenStore(shutil.copytree(old, tmp_path / "store"))
    start = store.index["offset"][0]
    (store.directory / "shards/0/tokens.ark").write_bytes(b" " * start + payload)
    with pytest.raises(UnreadableTokens, match=f"damaged at byte {start}"):
        store.read(0)


def test_new_shards_may_lie_among_those_of_an_earlier_version(tmp_path, in_kaldiio):
    old = TokenStore(next((REPO / "test/fixtures/formats_1/dump/tokens").glob("*/wav*")))
    shutil.copytree(old.directory / "shards", tmp_path / "shards")
    with shard_writer(tmp_path, 1, old.token_format) as add:
        add("new", old.read(0))
    join_shards(tmp_path, 2, old.token_format)
    expected = dict(kaldiio.load_ark(str(old.directory / "shards/0/tokens.ark")))
    expected["new"] = expected[old.ids[0].decode()]
    np.testing.assert_equal(dict(in_kaldiio(tmp_path)), expected)


@pytest.mark.parametrize(
    "damage", [lambda rows: rows[:-1], lambda rows: np.r_[rows, rows[-1:]], np.flip]
)
@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_index_that_is_not_that_of_the_shards_is_noticed(stored, damage, has_checksums):
    directory, token_format = stored[0], TokenFormat(3, 70000)
    assert store_problem(directory, token_format, thorough=True) is None
    for name in "ids.npy", "index.npy":
        np.save(directory / name, damage(np.load(directory / name)))
    if not has_checksums:  # As in a store of an earlier release.
        (directory / CHECKSUMS).unlink()
    assert "index in" in store_problem(directory, token_format, thorough=True)


def test_a_store_that_was_touched_is_read_again_only_once(stored, monkeypatch):
    monkeypatch.setattr(checksums, "QUICK_TO_READ_BYTES", 0)
    os.utime(stored[0] / CHECKSUMS)
    assert checksums.matches_checksums(stored[0], update=True)
    monkeypatch.delattr(checksums, "file_digest")
    assert checksums.matches_checksums(stored[0])


def test_a_later_format_is_refused(stored):
    (stored[0] / "tokens.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade speechlm"):
        TokenStore(stored[0])


@pytest.fixture
def features(tmp_path):
    generator = np.random.default_rng(0)
    sizes = {"a": 30, "b": 0, "c": 1, "d": 0}
    # Transposed, as an encoder's output often is.
    items = [(key, generator.normal(size=(3000, n)).astype("f4").T) for key, n in sizes.items()]
    write_store(tmp_path, [items[:3], items[3:]], TokenFormat(3000, 0, continuous=True))
    return tmp_path, dict(items)


def test_continuous_features_are_kaldi_matrices(features, stored, in_kaldiio):
    directory, matrices = features
    theirs, ours = in_kaldiio(directory), TokenStore(directory)
    assert ours.continuous and not TokenStore(stored[0]).continuous
    for row, (key, matrix) in enumerate(matrices.items()):
        np.testing.assert_array_equal(theirs[key], matrix, strict=True)
        np.testing.assert_array_equal(ours.read(row), matrix, strict=True)
        assert ours.read(row).flags.writeable


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:20],
        lambda data: data.replace(b"FM ", b"DM ", 1),
        lambda data: data[:15] + np.float32("nan").tobytes() + data[19:],
        lambda data: data[:15] + np.float32("-inf").tobytes() + data[19:],
    ],
)
def test_damaged_features_are_refused_in_a_kaldi_archive(tmp_path, damage):
    store = TokenStore(shutil.copytree(REPO / "test/fixtures/formats_2/features", tmp_path / "old"))
    start, archive = store.index["offset"][0], store.directory / "shards/0/tokens.ark"
    content = archive.read_bytes()
    archive.write_bytes(content[:start] + damage(content[start:]))
    with pytest.raises(UnreadableTokens, match=f"damaged at byte {start}"):
        store.read(0)
