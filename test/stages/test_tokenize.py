"""Stage 4 with faults of the run, damaged stores, a moved folder and long recordings."""

import io
import os
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile
import toy
from sample_data import save_wav, tone

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource, commands, loading
from speechlm.formats.datadir import write_data_dir
from speechlm.formats.datadir.tables import read_table
from speechlm.stages import s4_tokenize as tokenize
from speechlm.stages.common import pipeline
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.tokenizers.shuffled_clips import shuffled_clips
from speechlm.tokenizers.token_store import TokenStore, UnreadableTokens, shard_writer
from speechlm.tokenizers.token_store.checksums import CHECKSUMS
from speechlm.tokenizers.types.dmel import DMelTokenizer


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenized")
    toy.write_set(folder / "data" / "train", toy.random_sentences(8, seed=0))
    toy.write_config(folder / "config.yaml", data={"valid_set": "train", "test_sets": []})
    toy.tokenize(folder)
    return folder


@pytest.fixture
def run(original, tmp_path):
    shutil.copytree(original, tmp_path / "copy")
    run = toy.make_run(tmp_path / "copy")
    toy.tokenize(run.workdir)
    return run


@pytest.fixture
def store(run):
    return next(run.workdir.glob("dump/tokens/train/wav.scp-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def without_checksums(store):
    for path in store.rglob(CHECKSUMS):
        path.unlink()


def overwrite(path, offset, data):
    """Size and time of modification stay."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END)
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def assert_made_again(run, store, whole):
    assert tokenize.problem(run)
    pipeline.execute(run, 4)
    assert contents(store) == whole and tokenize.problem(run) is None


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_short_or_missing_file_is_made_again(run, store, has_checksums):
    whole = contents(store)
    names = "tokens.json ids.npy index.npy shards/0/tokens.bin shards/0/ids.npy shards/0/index.npy"
    for name in names.split():
        for size in None, 0, len(whole[store / name]) - 3:
            if not has_checksums:
                without_checksums(store)
            os.remove(store / name) if size is None else os.truncate(store / name, size)
            assert_made_again(run, store, whole)
    shutil.rmtree(store / "shards")
    assert_made_again(run, store, whole)


def test_one_changed_token_is_noticed(run, store):
    whole, archive = contents(store), store / "shards/0/tokens.bin"
    overwrite(archive, -9, bytes([whole[archive][-9] ^ 1]))
    assert_made_again(run, store, whole)


@pytest.mark.parametrize(("name", "offset"), [("shards/0/tokens.bin", -90), ("index.npy", -40)])
def test_damage_inside_a_store_without_checksums(run, store, name, offset):
    whole = contents(store)
    without_checksums(store)
    overwrite(store / name, offset, b"\x7f" * 8)
    with pytest.raises(UnreadableTokens, match="--stage 4"):
        list(map(TokenStore(store).read, range(8)))
    pipeline.execute(run, 4)
    assert contents(store) == whole


def test_a_store_that_was_finished_without_some_audio_is_made_again(run, store):
    whole, tokens = contents(store), TokenStore(store)
    kept = [(tokens.ids[row].decode(), tokens.read(row)) for row in range(5)]
    with shard_writer(store, 0, tokens.token_format) as add:
        for item in kept:
            add(*item)
    for name in "ids.npy", "index.npy":
        shutil.copy(store / "shards/0" / name, store / name)
    without_checksums(store)
    (store / "rejected.tsv").write_text("id\tfile\treason\nu0005\twav.scp\tit does not exist\n")
    assert_made_again(run, store, whole)


def test_audio_that_stage_2_read_is_tried_again_and_then_stops_the_run(run, store, monkeypatch):
    whole, clips = contents(store), run.workdir / "data" / "audio"
    clip = read_table(run.workdir / "dump/train/wav.scp")["u0005"]
    shutil.rmtree(store)
    os.rename(clip, clips / "away")
    try:
        monkeypatch.setattr(loading, "RETRY_AFTER_SECONDS", (0, 0))
        with pytest.raises(UserError, match=r"u0005 could be read in stage 2.*does not exist"):
            pipeline.execute(run, 4)
        assert tokenize.problem(run)
        monkeypatch.setattr(loading.time, "sleep", lambda _: os.rename(clips / "away", clip))
        pipeline.execute(run, 4)
    finally:
        if (clips / "away").exists():
            os.rename(clips / "away", clip)
    assert contents(store) == whole


def test_flac_files_are_read_to_their_real_ends(tmp_path):
    def flac(seconds):
        samples = np.random.default_rng(0).uniform(-0.5, 0.5, seconds * toy.RATE)
        soundfile.write(data := io.BytesIO(), samples, toy.RATE, format="FLAC")
        return data.getvalue()

    stated, less = (b"\xf0" + (n * toy.RATE).to_bytes(4) for n in (2, 1))
    files = {"joined": flac(1) * 2, "plain": flac(2), "short": flac(2).replace(stated, less, 1)}
    assert files["short"] != files["plain"]
    for name, content in files.items():
        (tmp_path / f"{name}.flac").write_bytes(content)
    table = {name: str(tmp_path / f"{name}.flac") for name in files}
    write_data_dir(tmp_path / "data/train", {"wav.scp": table, "text": dict.fromkeys(table, "red")})
    toy.write_config(tmp_path / "config.yaml", data={"valid_set": "train", "test_sets": []})
    toy.tokenize(tmp_path)
    [store] = map(TokenStore, tmp_path.glob("dump/tokens/train/wav.scp-*"))
    tokenizer = load_tokenizer(toy.make_run(tmp_path).workspace().tokenizer_dir("audio"))
    for row, path in enumerate(table.values()):
        samples = loading.load_audio(AudioSource(path), toy.RATE)
        assert len(samples) == 2 * toy.RATE
        assert np.array_equal(store.read(row), tokenizer.encode(samples))


def test_a_network_gets_batches_that_do_not_depend_on_the_jobs(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    clips = {f"u{n:03}": rng.uniform(-0.5, 0.5, 800 + n) for n in range(260)}
    table = {key: str(save_wav(tmp_path / f"{key}.wav", clip)) for key, clip in clips.items()}
    texts = dict(zip(table, toy.random_sentences(260, seed=0), strict=True))
    write_data_dir(tmp_path / "data" / "train", {"wav.scp": table, "text": texts})
    toy.write_config(tmp_path / "config.yaml", data={"valid_set": "train", "test_sets": []})
    toy.tokenize(tmp_path)
    run, [store] = toy.make_run(tmp_path), tmp_path.glob("dump/tokens/train/wav.scp-*")
    one_by_one, batches = contents(store), []

    def encode_batch(self, values):
        batches.append(list(map(len, values)))
        return list(map(self.encode, values))

    monkeypatch.setattr(DMelTokenizer, "encode_batch", encode_batch)
    monkeypatch.setattr(DMelTokenizer.Config, "runs_network", True)
    monkeypatch.setattr(tokenize, "BATCH_SECONDS", 2)
    for jobs in 1, 2:
        shutil.rmtree(store)
        for number in range(jobs):
            tokenize.job(run, number, jobs)
        pipeline.execute(run, 4)
        assert contents(store) == one_by_one
    alone, shared = batches[: len(batches) // 2], batches[len(batches) // 2 :]
    assert alone == shared and sum(map(len, alone)) == 260
    assert all(sum(batch[:-1]) < 2 * toy.RATE for batch in alone)
    assert sum(sum(batch) < 2 * toy.RATE for batch in alone) <= 2  # The last of each shard.


def test_a_piped_recording_is_decoded_once_though_its_ids_lie_in_every_shard(tmp_path, monkeypatch):
    monkeypatch.setenv(commands.CONSENT_VARIABLE, "1")
    runs, rng = tmp_path / "runs", np.random.default_rng(0)
    files = {
        f"r{n}": save_wav(tmp_path / f"{n}.wav", rng.uniform(-0.5, 0.5, 16000)) for n in range(3)
    }
    pipes = {name: f"echo {name} >> {runs}; cat {path} |" for name, path in files.items()}
    segments = {f"s{n:02}-{r}": f"{r} {n / 50} {n / 50 + 0.2}" for n in range(85) for r in files}
    tables = {
        "wav.scp": pipes,
        "segments": segments,
        "text": dict(zip(segments, toy.random_sentences(255, seed=0), strict=True)),
    }
    write_data_dir(tmp_path / "data" / "train", tables)
    toy.write_config(
        tmp_path / "config.yaml",
        data={"valid_set": "train", "test_sets": []},
        augment={"speeds": [1.0, 1.1]},
    )
    run = toy.make_run(tmp_path)
    for stage in 2, 3, 4:
        runs.write_text("")
        pipeline.execute(run, stage)
        assert Counter(runs.read_text().split()) == dict.fromkeys(files, 1), stage
    workspace = run.workspace()
    [(part, piped)] = (
        i for i in workspace.stores(workspace.train[0]).items() if i[0].modality == "audio"
    )
    assert piped.ids.tolist() == sorted(map(str.encode, segments)) and piped.index["shard"].any()
    tokenizer = tokenize.load_tokenizer(workspace.tokenizer_dir(part.tokenizer))
    for row in range(0, len(segments), 20):
        name, start, end = segments[piped.ids[row].decode()].split()
        source = AudioSource(str(files[name]), float(start), float(end))
        expected = tokenizer.encode(loading.load_audio(source, tokenizer.sample_rate))
        np.testing.assert_array_equal(piped.read(row), expected)

    monkeypatch.delenv(commands.CONSENT_VARIABLE)
    shutil.rmtree(piped.directory)
    with pytest.raises(commands.CommandsNotAllowed, match=r"wav\.scp:1 "):
        pipeline.execute(run, 4)


@pytest.mark.parametrize("left_out", [set(), {"a03", "b10"}])
def test_shuffled_clips_come_in_the_order_that_released_tokenizers_learnt_from(tmp_path, left_out):
    lengths = {f"{name}{n:02}": 100 * ord(name) + n for name in "ab" for n in range(40)}
    for name in "ab":
        table = {
            key: str(save_wav(tmp_path / f"{key}.wav", tone(2)[:length]))
            for key, length in lengths.items()
            if key[0] == name
        }
        write_data_dir(tmp_path / name, {"wav.scp": table})
    expected = [length for key, length in lengths.items() if key not in left_out]
    random.Random(0).shuffle(expected)
    clips = shuffled_clips([(tmp_path / name, "wav.scp", left_out) for name in "ab"], 8000, "")
    assert list(map(len, clips)) == expected
