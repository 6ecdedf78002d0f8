"""A cut's custom fields, held against what Lhotse itself loads."""

import json
import logging

import numpy as np
import pytest
from sample_data import save_wav, table

from speechlm.errors import UserError
from speechlm.formats.audio.loading import load_audio, load_many
from speechlm.formats.audio.locations import source_of
from speechlm.formats.datadir import DIALOGUE_FILE
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare

RATE = 8000


def recording(path, seconds, channels=1):
    from lhotse import Recording

    random = np.random.default_rng(list(path.name.encode()))
    samples = random.integers(-9000, 9000, (round(seconds * RATE), channels)) / 32768
    return Recording.from_file(save_wav(path, samples))


@pytest.fixture
def cuts(tmp_path):
    from lhotse import CutSet, SupervisionSegment

    def cut(number):
        one = recording(tmp_path / f"audio/{number}.wav", 2).to_cut()
        one.clean = recording(tmp_path / f"audio/clean{number}.wav", 2)
        one.far = recording(tmp_path / f"audio/far{number}.wav", 2, channels=2)
        one.voice = recording(tmp_path / f"audio/voice{number}.wav", 2)
        one.far_channel_selector, one.voice_unaligned = [1], True
        one = one.truncate(offset=0.25 * number, duration=1.0)
        one.id = f"c{number}"
        one.supervisions = [SupervisionSegment(f"s{number}", str(number), 0, 1.0, text="words")]
        return one

    return CutSet([cut(number) for number in range(4)])


def as_shar(cuts, folder):
    folder.mkdir()
    cuts.to_shar(
        folder, dict.fromkeys(["recording", "clean", "far", "voice"], "flac"), shard_size=3
    )
    return folder


def as_manifest(cuts, folder):
    folder.mkdir()
    cuts.to_file(folder / "cuts.jsonl.gz")
    return folder


def heard(folder, name):
    return dict(load_many(SortedAudioTable(folder, f"{name}.scp").rows(), RATE))


@pytest.mark.parametrize("write", [as_manifest, as_shar])
def test_a_custom_recording_has_the_samples_that_lhotse_loads(tmp_path, cuts, write):
    prepare(write(cuts, tmp_path / "corpus"), tmp_path / "out")
    assert validate_dir(tmp_path / "out").utterances == 4
    for name in "clean", "far", "voice":
        expected = {cut.id: cut.load_custom(name)[0] for cut in cuts}
        np.testing.assert_equal(heard(tmp_path / "out", name), expected)


def test_a_recording_of_another_length_is_whole_and_one_of_the_same_follows_the_words(
    tmp_path, cuts
):
    for cut in cuts:
        cut.reply = recording(tmp_path / f"audio/reply{cut.id}.wav", 3)
        cut.supervisions[0].start, cut.supervisions[0].duration = 0.25, 0.5
    prepare(as_manifest(cuts, tmp_path / "corpus"), tmp_path / "out")
    whole = {cut.id: cut.reply.load_audio()[0] for cut in cuts}
    np.testing.assert_equal(heard(tmp_path / "out", "reply"), whole)
    spoken = {cut.id: cut.load_custom("clean")[0, 2000:6000] for cut in cuts}
    np.testing.assert_equal(heard(tmp_path / "out", "clean"), spoken)


def test_a_question_is_about_a_second_recording_that_is_cut_to_a_part(tmp_path, cuts):
    for cut in cuts:
        cut.custom = {"audio2": cut.clean, "question": "Same?", "answer": "No"}
    prepare(as_manifest(cuts, tmp_path / "corpus"), tmp_path / "out")
    rows = (tmp_path / "out" / DIALOGUE_FILE).read_text().splitlines()
    for cut, row in zip(cuts, map(json.loads, rows), strict=True):
        clips = [content for _, modality, content in row["messages"] if modality == "audio"]
        samples = [load_audio(source_of(clip), RATE) for clip in clips]
        np.testing.assert_equal(samples, [cut.load_audio()[0], cut.load_custom("audio2")[0]])


def test_cuts_that_share_an_id_in_a_shar_keep_their_own_audio(tmp_path, cuts):
    from lhotse import SupervisionSegment

    expected = {}
    for cut in cuts:
        halves = {f"{cut.id}-{half}": half / 2 for half in (0, 1)}
        cut.supervisions = [
            SupervisionSegment(key, cut.recording_id, start, 0.5, text="words")
            for key, start in halves.items()
        ]
        expected |= zip(halves, np.split(cut.load_audio()[0], 2), strict=True)
        cut.id = "same"
    prepare(as_shar(cuts, tmp_path / "corpus"), tmp_path / "out")
    np.testing.assert_equal(heard(tmp_path / "out", "wav"), expected)


def test_a_lost_shard_of_a_field_is_listed_and_costs_only_that_field(tmp_path, cuts):
    (as_shar(cuts, tmp_path / "corpus") / "clean.000001.tar").unlink()
    prepare(tmp_path / "corpus", tmp_path / "out")
    (listed,) = read_rejections(tmp_path / "out/rejected.tsv")
    assert listed.id == "c3" and "clean.000001.tar" in listed.reason
    validate_dir(tmp_path / "out", tmp_path / "dump")
    assert list(heard(tmp_path / "dump", "clean")) == ["c0", "c1", "c2"]
    assert len(heard(tmp_path / "dump", "wav")) == len(table(tmp_path / "dump/text")) == 4


@pytest.mark.parametrize("name", ["answer", "source"])
def test_a_field_that_was_added_to_a_shar_is_a_column(tmp_path, cuts, name, caplog):
    from lhotse import CutSet
    from lhotse.shar import SharWriter

    corpus = as_shar(cuts, tmp_path / "corpus")
    options = {"shard_size": 3, "include_cuts": False, "warn_unused_fields": False}
    with SharWriter(corpus, {name: "jsonl"}, **options) as writer:
        for cut in cuts:
            cut.custom |= {} if cut.id == "c0" else {name: f"it is {cut.id}"}
            writer.write(cut)
    with caplog.at_level(logging.INFO):
        prepare(corpus, tmp_path / "out")
    expected = {cut.id: cut.custom.get(name, "") for cut in CutSet.from_shar(in_dir=corpus)}
    assert table(tmp_path / f"out/text.{name}") == expected and expected["c3"] == "it is c3"
    assert "Not read" not in caplog.text
    with pytest.raises(UserError, match="one field of a Lhotse Shar"):
        prepare(corpus / f"{name}.000000.jsonl.gz", tmp_path / "other")
