"""A manifest's clips lie elsewhere in its corpus, or in tars. Each text must get its own."""

import json
import shutil
import tarfile
import zlib

import numpy as np
import pytest
from sample_data import json_lines, lhotse_recording, save_wav, snapshot, table, write_files

from speechlm.errors import UserError
from speechlm.formats import spool
from speechlm.formats.audio.loading import load_many
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.detect import read_corpus, read_sets
from speechlm.formats.splitting import prepare_sets

RATE = 8000


def samples(path):
    return np.random.default_rng(zlib.crc32(path.encode())).integers(-9000, 9000, 800) / 32768


def corpus(folder, files, *clips):
    """A clip such as a.tar/b.wav is the member b.wav of a.tar."""
    for path in clips:
        save_wav(folder / path, samples(path))
    for packed in [path for path in folder.rglob("*.tar*") if path.is_dir()]:
        loose = packed.rename(packed.with_name("loose"))
        with tarfile.open(packed, "w:gz" if packed.suffix == ".gz" else "w") as tar:
            tar.add(loose, ".")
        shutil.rmtree(loose)
    return write_files(folder, files)


def sheet(rows):
    """Each row's text is the clip that it must get."""
    return "path,text\n" + "".join(f"{path},{clip}\n" for path, clip in rows.items())


def assert_paired(folder, count):
    texts = table(folder / "text")
    heard = dict(load_many(SortedAudioTable(folder, "wav.scp").rows(), RATE))
    np.testing.assert_equal(heard, {key: samples(text) for key, text in texts.items()})
    assert len(texts) == count


@pytest.mark.parametrize(
    ("written", "real"),
    [
        ("{}.wav", "sounds/{}.wav"),
        ("{}.wav", "audio/fold{0}/{0}.wav"),
        ("{}", "audio/part.tar.gz/2019/{}.wav"),
        ("{}.mp3", "sounds/{}.wav"),
        ("clips/{}.wav", "clips.tar/{}.wav"),
        ("../clips/{}.wav", "packed/all.tar/clips/{}.wav"),
        ("/gone/corpus/wavs/{}.wav", "wavs/{}.wav"),
        (r"C:\Users\ann\wavs\{}.WAV", "wavs/{}.wav"),
        ("./wavs//{}.wav", "all/wavs/{}.wav"),
        ("/gone/corpus/{}.wav", "{}.wav"),
        ("/gone/corpus/s{}/audio.wav", "s{}/audio.wav"),
        ("/gone/corpus/s{}/audio.wav", "corpus/s{}.tar/audio.wav"),
    ],
)
@pytest.mark.parametrize("manifest", ["list.csv", "meta/list.csv"])
def test_clips_are_found_by_name(tmp_path, written, real, manifest):
    rows = {written.format(number): real.format(number) for number in range(3)}
    source = corpus(tmp_path / "in", {manifest: sheet(rows)}, *rows.values())
    before = snapshot(source)
    prepare(source, tmp_path / "out")
    assert_paired(tmp_path / "out", 3)
    assert snapshot(source) == before and not (tmp_path / "out/rejected.tsv").exists()


def three_sets(folder, place):
    sets = {
        name: {f"{number}.wav": place.format(name, number) for number in range(2)}
        for name in ("train", "dev", "test")
    }
    files = {f"transcript/{name}.csv": sheet(rows) for name, rows in sets.items()}
    clips = [clip for rows in sets.values() for clip in rows.values()]
    return corpus(folder, files, *clips, place.format("validated", 0))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("place", ["{}_wavs/{}.wav", "{}_0.tar/{}.wav", "all.tar.gz/{}/{}.wav"])
def test_each_set_gets_its_own_of_clips_with_one_name(tmp_path, monkeypatch, place, on_disk):
    if on_disk:
        for name in "PAGE_ROWS", "HELD_PAGES", "SORTED_IN_MEMORY_BYTES":
            monkeypatch.setattr(spool, name, 1)
    prepare_sets(three_sets(tmp_path / "in", place), tmp_path / "out")
    for name in "train", "valid", "test":
        assert_paired(tmp_path / "out" / name, 2)


def test_a_set_whose_tar_is_missing_does_not_get_the_clips_of_another(tmp_path):
    source = three_sets(tmp_path, "{}.tar/{}.wav")
    for name in "train", "validated":
        (source / f"{name}.tar").unlink()
    train = read_sets(source)["train"]
    assert ".tar" not in "".join(train.audio_files())
    assert ["only another set has" in row.reason for row in train.rejected] == [True, True]


def test_a_validation_set_may_name_clips_in_the_training_folder(tmp_path):
    files = {
        "train.csv": sheet({"/gone/train/wavs/1.wav": "train/wavs/1.wav"}),
        "valid.csv": sheet({"/gone/train/wavs/2.wav": "train/wavs/2.wav"}),
        "test.csv": sheet({"/gone/test/wavs/2.wav": "test/wavs/2.wav"}),
    }
    clips = (f"{name}/wavs/{number}.wav" for name in ("train", "valid", "test") for number in "12")
    prepare_sets(corpus(tmp_path / "in", files, *clips), tmp_path / "out")
    for name in "train", "valid", "test":
        assert_paired(tmp_path / "out" / name, 1)


@pytest.mark.parametrize(
    ("written", "clips"),
    [
        (["noisy/1.wav"], ["clean/1.wav"]),
        (["/gone/noisy/1.wav"], ["clean.tar/1.wav"]),
        (["ann/1.wav", "bob/2.wav"], ["all/bob/1.wav", "all/ann/2.wav"]),
        (["1.wav", "2.wav"], ["1.wav", "bad/2.wav", "backup.tar/2.wav"]),
    ],
)
def test_a_namesake_is_not_taken_for_a_missing_clip(tmp_path, written, clips):
    source = corpus(tmp_path, {"list.csv": sheet(dict.fromkeys(written, "yes"))}, *clips)
    assert sorted(read_corpus(source).audio_files()) == [str(source / path) for path in written]


@pytest.mark.parametrize("written", ["clean/wavs/1.wav", "/gone/clean/wavs/1.wav"])
@pytest.mark.parametrize("clip", ["noisy/wavs/1.wav", "noisy.tar/wavs/1.wav", "a/noisy/wavs/1.wav"])
def test_a_namesake_in_a_parallel_folder_is_listed(tmp_path, written, clip):
    found = read_corpus(corpus(tmp_path, {"list.csv": sheet({written: "yes"})}, clip))
    assert list(found.audio_files()) == [str(tmp_path / written)]
    assert ["in 'noisy', not in 'clean'" in row.reason for row in found.rejected] == [True]


@pytest.mark.parametrize(
    ("manifest", "clip"),
    [("list.csv", "new/old/wavs/1.wav"), ("new/list.csv", "new/wavs/1.wav")],
)
def test_a_corpus_may_be_wrapped_in_a_folder_or_renamed(tmp_path, manifest, clip):
    source = corpus(tmp_path / "in", {manifest: sheet({"/gone/old/wavs/1.wav": clip})}, clip)
    prepare(source, tmp_path / "out")
    assert_paired(tmp_path / "out", 1)


@pytest.mark.parametrize(("unpacked", "place"), [("1", "all.tar:"), ("12", "all/")])
def test_a_tar_is_read_unless_most_of_it_has_been_unpacked(tmp_path, unpacked, place):
    files = {"list.csv": sheet({f"{name}.wav": "yes" for name in "123"})}
    clips = [f"all.tar/{name}.wav" for name in "123"] + [f"all/{name}.wav" for name in unpacked]
    found = read_corpus(corpus(tmp_path, files, *clips))
    assert [place in found.location(key) for key in "123"] == [True, True, place == "all.tar:"]


def test_of_a_tar_and_its_gzipped_copy_the_tar_is_read(tmp_path):
    files = {"list.csv": sheet({"1.wav": "yes"})}
    found = read_corpus(corpus(tmp_path, files, "all.tar/1.wav", "all.tar.gz/1.wav"))
    assert "all.tar:" in found.location("1") and not found.rejected


def test_a_name_that_two_clips_have_is_listed_with_both(tmp_path):
    files = {"list.csv": sheet({"1.wav": "", "2.wav": "b/2.wav"})}
    found = read_corpus(corpus(tmp_path, files, "a/1.wav", "b/1.wav", "b/2.wav"))
    assert (found.location("1"), found.location("2")) == (
        f"{tmp_path}/1.wav",
        f"{tmp_path}/b/2.wav",
    )
    ((key, _, reason),) = found.rejected
    assert key == "1" and "a/1.wav, b/1.wav" in reason


@pytest.mark.parametrize("folder", ["caf\udce9", "caf\udce9.tar", "two\nlines"])
def test_a_place_that_no_table_can_hold_is_listed(tmp_path, folder):
    source = write_files(tmp_path / "in", {"list.csv": sheet({"1.wav": "yes"})})
    corpus(source, {}, "odd.tar/1.wav" if ".tar" in folder else "odd/1.wav")
    next(source.glob("odd*")).rename(source / folder)
    prepare(source, tmp_path / "out")
    assert table(tmp_path / "out/wav.scp") == {"1": f"{source}/1.wav"}
    assert "rename the file" in (tmp_path / "out/rejected.tsv").read_text()


def test_a_tar_that_is_cut_off_is_listed_and_the_rest_is_used(tmp_path):
    source = three_sets(tmp_path / "in", "{}.tar/{}.wav")
    with tarfile.open(source / "test.tar") as tar:
        end = tar.getmember("./1.wav").offset
    (source / "test.tar").write_bytes((source / "test.tar").read_bytes()[:end])
    prepare_sets(source, tmp_path / "out")
    assert not (tmp_path / "out/train/rejected.tsv").exists()
    reasons = {row.id: row.reason for row in read_rejections(tmp_path / "out/test/rejected.tsv")}
    assert sorted(reasons) == ["1", "test.tar"] and "cut off" in reasons["test.tar"]
    assert validate_dir(tmp_path / "out/test").utterances == 1


def test_tars_are_not_read_without_a_manifest_elsewhere_that_cannot_be_read(tmp_path):
    files = {"transcript/list.csv": sheet({"1.wav": "café"}).encode("cp1252")}
    with pytest.raises(UserError, match=r"list\.csv:2: this line is not UTF-8"):
        read_corpus(corpus(tmp_path, files, "audio/all.tar/1.wav"))


def test_a_table_of_labels_is_the_manifest_of_the_tars_beside_it(tmp_path):
    files = {"labels.csv": "file,animal\n1.wav,dog\n2.wav,cat\n"}
    found = read_corpus(corpus(tmp_path, files, "sounds.tar/1.wav", "sounds.tar/2.wav"))
    assert dict(found.tables["utt2animal"]) == {"1": "dog", "2": "cat"}
    assert all("sounds.tar:" in location for location in found.audio_files())


RECORDING = lhotse_recording("r", "/gone/wavs/a.wav", 0.1)
CUT = {"id": "u", "type": "MonoCut", "start": 0, "duration": 0.1, "recording": RECORDING}
TURNS = [{"role": "user", "content": "<audio>Who?"}, {"role": "assistant", "content": "Ann."}]


@pytest.mark.parametrize(
    "files",
    [
        {"wav.scp": "r /gone/wavs/a.wav\n", "segments": "u r 0 0.05\n", "text": "u yes\n"},
        {"cuts.jsonl": json.dumps(CUT | {"channel": 0, "supervisions": []})},
        {"chat.jsonl": json_lines([{"messages": TURNS, "audios": ["wavs/a.wav"]}])},
        {"asked.csv": "audio,start,end,question,answer\na.wav,0,0.05,Who?,Ann.\n"},
    ],
    ids=["kaldi", "lhotse", "conversation", "part"],
)
def test_every_kind_of_manifest_finds_its_clips_in_a_tar(tmp_path, files):
    prepare(corpus(tmp_path / "in", files, "wavs.tar.gz/a.wav"), tmp_path / "out")
    report = validate_dir(tmp_path / "out")
    assert (report.utterances, report.rejected) == (1, [])


def test_a_manifest_that_is_named_alone_gets_the_advice_to_name_its_folder(tmp_path, caplog):
    source = corpus(tmp_path / "in", {"list.csv": sheet({"1.wav": "yes"})}, "all.tar/1.wav")
    prepare(source / "list.csv", tmp_path / "out")
    assert "name a folder that holds them too" in caplog.text
