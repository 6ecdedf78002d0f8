"""A tokenizer learns from a bounded sample of a corpus, which is loaded a window at a time."""

import numpy as np
import pytest
import soundfile

from speechlm.formats.datadir import write_data_dir
from speechlm.tokenizers import shuffled_clips
from speechlm.tokenizers.common import kmeans


@pytest.mark.parametrize(("limit", "value"), [("CLIPS", 3), ("CLIPS", 4), ("SECONDS", 0.25)])
def test_windows_change_neither_the_clips_nor_their_order(
    tmp_path, monkeypatch, voice, limit, value
):
    soundfile.write(tmp_path / "long.wav", voice(8000), 8000)
    segments = {f"u{n}": f"long {n / 10} {(n + 1) / 10}" for n in range(9)}
    tables = {"wav.scp": {"long": str(tmp_path / "long.wav")}, "segments": segments}
    write_data_dir(tmp_path / "set", tables)

    def clips():
        return [*shuffled_clips.shuffled_clips([(tmp_path / "set", "wav.scp", ())], 8000, "")]

    whole = clips()
    assert len(whole) == 9
    monkeypatch.setattr(shuffled_clips, f"_WINDOW_{limit}", value)
    np.testing.assert_equal(clips(), whole)


@pytest.mark.parametrize(("clusters", "frames"), [(0, 60), (2, 210)])
def test_frames_are_read_until_the_sample_is_full(monkeypatch, clusters, frames):
    monkeypatch.setattr(kmeans, "SAMPLE_VALUES", 100)
    utterances = iter(whole := np.arange(600.0).reshape(10, 30, 2))
    sample = kmeans.sample_frames(utterances, clusters)
    np.testing.assert_equal(sample, whole.reshape(-1, 2)[:frames])
    np.testing.assert_equal(next(utterances), whole[frames // 30])
