import pickle

import kaldiio
import numpy as np
import pytest

from speechlm.errors import UserError
from speechlm.tokenizers.token_store import (
    TokenFormat,
    TokenStore,
    UnreadableTokens,
    encode_ids,
    join_shards,
    shard_writer,
)


def write_shard(directory, shard, items):
    with shard_writer(directory, shard) as add:
        for item in items:
            add(*item)


@pytest.fixture
def stored(tmp_path):
    generator = np.random.default_rng(0)
    sizes = {"a": 30, "a1": 0, "b": 1, "é": 7}
    items = [(key, generator.integers(70000, size=(size, 3))) for key, size in sizes.items()]
    directory = tmp_path / "with space"
    for shard, part in enumerate([items[:3], [], items[3:]]):
        write_shard(directory, shard, part)
    join_shards(directory, 3, TokenFormat(3, 70000))
    return directory, dict(items)


def test_kaldiio_and_the_index_read_what_was_written(stored):
    directory, tokens = stored
    theirs, ours = kaldiio.load_scp(str(directory / "tokens.scp")), TokenStore(directory)
    assert list(theirs) == list(tokens)
    for key, row in zip(tokens, ours.find(encode_ids(tokens)), strict=True):
        assert theirs[key].tolist() == tokens[key].ravel().tolist()
        assert ours.read(row).tolist() == tokens[key].tolist()
    assert ours.find(encode_ids(["", "a0", "a11", "ü"])).tolist() == [-1] * 4


@pytest.mark.parametrize("payload", [b"", b"PKL" + pickle.dumps(list(range(999))), b"\0B" * 999])
def test_anything_but_the_tokens_is_refused(stored, payload):
    directory, _ = stored
    (directory / "shards" / "0" / "tokens.ark").write_bytes(b"a " + payload)
    with pytest.raises(UnreadableTokens, match="damaged at byte 2"):
        TokenStore(directory).read(0)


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
    for shard, part in enumerate([items[:3], items[3:]]):
        write_shard(tmp_path, shard, part)
    join_shards(tmp_path, 2, TokenFormat(3000, 0, continuous=True))
    return tmp_path, dict(items)


def test_continuous_features_are_kaldi_matrices(features, stored):
    directory, matrices = features
    theirs, ours = kaldiio.load_scp(str(directory / "tokens.scp")), TokenStore(directory)
    assert ours.continuous and not TokenStore(stored[0]).continuous
    for row, (key, matrix) in enumerate(matrices.items()):
        np.testing.assert_array_equal(theirs[key], matrix, strict=True)
        np.testing.assert_array_equal(ours.read(row), matrix, strict=True)
        assert ours.read(row).flags.writeable


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:5000],
        lambda data: data.replace(b"FM ", b"DM ", 1),
        lambda data: data[:17] + np.float32("nan").tobytes() + data[21:],
        lambda data: data[:17] + np.float32("-inf").tobytes() + data[21:],
    ],
)
def test_damaged_features_are_refused(features, damage):
    archive = features[0] / "shards" / "0" / "tokens.ark"
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(UnreadableTokens, match="damaged at byte 2"):
        TokenStore(features[0]).read(0)
