"""Audio that is no single file: Lhotse's mixed cuts, and byte ranges of omniio archives."""

import gzip
import io
import json
import random

import numpy as np
import pytest
import soundfile
from sample_data import json_lines

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.loading import load_audio
from speechlm.formats.audio.locations import Track, format_mixture
from speechlm.formats.datadir.dialogues import scan_dialogues
from speechlm.formats.datadir.fingerprint import fingerprint
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_table
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare

RATE = 8000


def sine(hertz, level, seconds=1.0):
    return level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE)


A, B = sine(440, 0.4), sine(1000, 0.1)


def cut(name, text="", start=0.0, duration=1.0, files=None, **recording):
    files = files or [f"{name}.wav"]
    sources = [{"type": "file", "channels": [n], "source": file} for n, file in enumerate(files)]
    recording = {"id": name, "sources": sources, "duration": 1.0, **recording}
    supervision = {"id": name, "start": 0, "duration": duration, "text": text}
    span = {"id": name, "type": "MonoCut", "start": start, "duration": duration}
    return span | {"supervisions": [supervision] * bool(text), "recording": recording}


def dataset_json(folder, samples, *triplets):
    entries = [dict(zip(("name", "path", "reader"), t.split(), strict=True)) for t in triplets]
    (folder / "set.json").write_text(json.dumps({"data_entry": entries, "samples": samples}))
    prepare(folder / "set.json", folder / "out")
    return folder / "out"


@pytest.fixture
def folder(tmp_path):
    for name, samples in (("a", A), ("b", B)):
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE, subtype="FLOAT")
    return tmp_path


def heard(directory, key, table="wav.scp"):
    return load_audio(dict(SortedAudioTable(directory, table).rows())[key], RATE)


def test_mixed_padded_faster_and_split_cuts_are_read(folder):
    tracks = [
        {"cut": cut("a", "later", 0.5, 0.5), "type": "MonoCut", "offset": 0.25},
        {"cut": cut("b", "first"), "type": "MonoCut", "offset": 0.0, "snr": 20},
        {"cut": {"id": "pad", "duration": 0.5}, "type": "PaddingCut", "offset": 1.0},
    ]
    speed = [{"name": "Speed", "kwargs": {"factor": 2}}]
    fast = cut("fast", "quick", duration=0.5, files=["a.wav"], transforms=speed)
    cuts = [{"id": "mixed", "type": "MixedCut", "tracks": tracks}, fast]
    cuts.append(cut("split", "both", files=["a.wav", "b.wav"]))
    (folder / "cuts.jsonl").write_text(json_lines(cuts))
    prepare(folder / "cuts.jsonl", out := folder / "out")

    expected = np.zeros(12000)
    expected[:8000] = B * 0.4  # A tenth of A's level.
    expected[2000:6000] += A[4000:]
    np.testing.assert_allclose(heard(out, "mixed"), expected, atol=1e-4)
    np.testing.assert_allclose(
        heard(out, "fast")[200:-200], sine(880, 0.4, 0.5)[200:-200], atol=1e-2
    )
    np.testing.assert_allclose(heard(out, "split"), (A + B) / 2, atol=1e-4)
    assert read_table(out / "text")["mixed"] == "first later"
    assert validate_dir(out).seconds == 3.0

    before = fingerprint(out)
    (folder / "b.wav").unlink()
    assert fingerprint(out) != before
    assert {row.id for row in validate_dir(out).rejected} == {"mixed", "split"}


@pytest.mark.parametrize("padding", [[], [{"cut": {"duration": 1}, "type": "PaddingCut"}]])
def test_a_cut_with_nothing_to_hear_is_listed_and_the_rest_is_read(folder, padding):
    tracks = [{"cut": cut("a", "unheard"), "type": "MonoCut", "mute": True}, *padding]
    cuts = [{"id": "silent", "type": "MixedCut", "tracks": tracks}, cut("b", "heard")]
    (folder / "cuts.jsonl").write_text(json_lines(cuts))
    prepare(folder / "cuts.jsonl", folder / "out")
    report = validate_dir(folder / "out")
    assert report.utterances == 1
    assert [(row.id, "muted" in row.reason) for row in report.rejected] == [("silent", True)]


def test_a_second_audio_entry_may_hold_parts_of_recordings(folder):
    (folder / "parts").mkdir()
    (folder / "parts" / "cuts.jsonl.gz").write_bytes(
        gzip.compress(json.dumps(cut("b", "", 0.5, 0.25)).encode())
    )
    (folder / "index").write_text("b a.wav\n")
    out = dataset_json(folder, ["b"], "audio1 index kaldi_audio", "audio2 parts lhotse_audio")
    np.testing.assert_allclose(heard(out, "b", "audio2.scp"), B[4000:6000], atol=1e-6)


def test_a_track_is_never_run_as_a_command(folder):
    with pytest.raises(AudioError, match="does not exist"):
        load_audio(AudioSource(format_mixture([Track(f"touch {folder}/ran |")])), RATE)
    assert not (folder / "ran").exists()


def test_a_mutated_mixture_gives_samples_or_our_own_error(folder):
    generator, loaded = random.Random(0), 0
    values = [None, -1, 0, 0.5, 2, 1e9, "x", [], {}, True, float("nan")]
    for _ in range(300):
        mixture = {"tracks": [{"file": str(folder / "a.wav")}, {"file": str(folder / "b.wav")}]}
        target = generator.choice([mixture, *mixture["tracks"] * 3])
        target[generator.choice([*Track._fields, "seconds", "tracks"])] = generator.choice(values)
        try:
            loaded += np.isfinite(load_audio(AudioSource(f"mix:{json.dumps(mixture)}"), RATE)).all()
        except AudioError:
            continue
    assert 30 < loaded < 300


def write_archive(path, blobs, /, **columns):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    path.with_suffix(".bin").write_bytes(b"".join(blobs.values()))
    sizes = [len(blob) for blob in blobs.values()]
    index = {"utt_id": list(blobs), "path": [path.with_suffix(".bin").name] * len(blobs)}
    index |= {"start_byte_offset": np.cumsum([0, *sizes[:-1]]), "file_size_bytes": sizes}
    parquet.write_table(arrow.table(index | columns), path)


def test_omniio_audio_and_text_are_read_and_damage_is_listed(folder):
    compress = pytest.importorskip("zstandard").compress
    soundfile.write(flac := io.BytesIO(), B, RATE, format="FLAC")
    audio = {"u1": (folder / "a.wav").read_bytes(), "u2": flac.getvalue(), "u3": flac.getvalue()}
    times = {"start_time": [None, 0.25, None], "end_time": [None, 0.5, None]}
    write_archive(folder / "audio.parquet", audio, **times)
    texts = {
        "u1": compress("grüß dich".encode()),
        "u2": compress(b"two"),
        "u3": compress(b"six")[:-1],
    }
    write_archive(folder / "text.parquet", texts)
    entries = "audio1 audio.parquet omniio_audio", "text1 text.parquet omniio_text"
    out = dataset_json(folder, list(audio), *entries)
    np.testing.assert_allclose(heard(out, "u1"), A, atol=1e-6)
    np.testing.assert_allclose(heard(out, "u2"), B[2000:4000], atol=1e-4)
    assert read_table(out / "text") == {"u1": "grüß dich", "u2": "two"}
    assert [row.id for row in validate_dir(out).rejected] == ["u3"]
    out = dataset_json(folder, list(audio), *entries, "audio2 audio.parquet omniio_audio")
    np.testing.assert_allclose(heard(out, "u2", "audio2.scp"), B[2000:4000], atol=1e-4)

    (folder / "text.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(UserError, match="not a readable Parquet file"):
        dataset_json(folder, list(audio), *entries)


def test_omniio_dialogues_are_read(folder):
    messages = [["user", "audio", "a.wav"], ["assistant", "text", "Yes."]]
    blob = pytest.importorskip("zstandard").compress(json.dumps(messages).encode())
    write_archive(folder / "chat.parquet", {"d": blob})
    out = dataset_json(folder, ["d"], "dialogue chat.parquet omniio_dialogue")
    turns = scan_dialogues(out / "dialogue.jsonl")[0]["d"]
    assert turns == [("user", "audio", str(folder / "a.wav")), ("assistant", "text", "Yes.")]


def test_omniio_takes_no_namesake_for_a_missing_archive_or_clip(folder):
    compress = pytest.importorskip("zstandard").compress
    (part := folder / "part").mkdir()
    (part / "a.wav").write_bytes(clip := (folder / "a.wav").read_bytes())
    (folder / "lost.wav").write_bytes(clip)
    paths = {"kept": "a.wav", "lost": "lost.wav"}
    ranges = {"path": list(paths.values()), "start_byte_offset": [0, 0]}
    write_archive(part / "audio.parquet", dict.fromkeys(paths, clip), **ranges)
    chats = {k: [["user", "audio", v], ["assistant", "text", "Yes."]] for k, v in paths.items()}
    blobs = {key: compress(json.dumps(chat).encode()) for key, chat in chats.items()}
    write_archive(part / "chat.parquet", blobs)
    for entry in "audio1 audio.parquet omniio_audio", "dialogue chat.parquet omniio_dialogue":
        out = dataset_json(part, list(paths), entry)
        assert [row.id for row in validate_dir(out).rejected] == ["lost"]
