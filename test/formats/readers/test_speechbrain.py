"""SpeechBrain's manifests, whose ranges count samples, and their look-alikes in seconds."""

import json

import numpy as np
import pytest
from sample_data import save_wav, table, write_files

from speechlm.formats.audio.loading import load_many
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.prepare import prepare

RATE = 8000
SAMPLES = np.random.default_rng(0).integers(-9000, 9000, 5 * RATE) / 32768


def heard(folder):
    return dict(load_many(SortedAudioTable(folder, "wav.scp").rows(), RATE))


def prepared(folder, *rows):
    save_wav(folder / "a.wav", SAMPLES)
    lines = ["ID;duration;start;stop;wav", *(f"{row};a.wav" for row in rows)]
    prepare(write_files(folder, {"a.csv": "\n".join(lines)}) / "a.csv", folder / "out")
    return folder / "out"


@pytest.mark.parametrize(
    "content",
    [
        "ID,duration,wav,start,stop,spk_id\n"
        "part,0.21,$data_root/a.wav,101,1203,ann\nwhole,0.21,$data_folder/a.wav,0,0,ann\n",
        "id;Duration;WAV;Start;Stop\npart;n/a;a.wav;101.0;1203.0\nwhole;0,21;a.wav;0;0\n",
        json.dumps(
            {
                "part": {"wav": {"file": "{data_root}/a.wav", "start": 101, "stop": 1203}},
                "whole": {"wav": {"file": "{data_folder}/a.wav"}},
            }
        ),
    ],
    ids=["csv", "resaved", "json"],
)
def test_speechbrain_counts_samples(tmp_path, content):
    save_wav(tmp_path / "a.wav", samples := SAMPLES[:1680])
    prepare(write_files(tmp_path, {"manifest": content}) / "manifest", tmp_path / "out")
    np.testing.assert_equal(heard(tmp_path / "out"), {"part": samples[101:1203], "whole": samples})


@pytest.mark.parametrize("sign", [".", ",", " ", "\xa0", "\u202f", "'", "\u2019"])
def test_samples_grouped_by_thousands_are_the_same_samples(tmp_path, sign):
    ranges = [(16000, 40000), (2000, 6000), (16123, 38456), (800, 4800), (0, 1500)]
    rows = [
        f"u{start};{(stop - start) / RATE:.1f};{start:_};{stop:_}".replace("_", sign)
        for start, stop in ranges
    ]
    expected = {f"u{start}": SAMPLES[start:stop] for start, stop in ranges}
    np.testing.assert_equal(heard(prepared(tmp_path, *rows)), expected)


@pytest.mark.parametrize("row", ["u;1,5;16.000;40.000", "u;0,5;2.125;36.250"])
def test_a_range_that_fits_its_duration_in_neither_unit_is_listed(tmp_path, row):
    out = prepared(tmp_path, "plain;0,1;101;1203", row)
    assert list(table(out / "segments")) == ["plain"]
    (listed,) = read_rejections(out / "rejected.tsv")
    assert "plain digits" in listed.reason and repr(row.split(";")[-1]) in listed.reason


@pytest.mark.parametrize(
    ("row", "segment"),
    [
        ("u;30;100;130", "a 100.0 130.0"),
        ("u;3,0;12.000;15.000", "a 12.0 15.0"),
        ("u;0,125;2;2,125", "a 2.0 2.125"),
        ("u;;1.250;4.500", "a 1.25 4.5"),
        ("u;-1;1.250;4.500", "a 1.25 4.5"),
        ("u;600;1.250;4.500", "a 1.25 4.5"),
    ],
)
def test_seconds_under_speechbrains_names_stay_seconds(tmp_path, row, segment):
    assert table(prepared(tmp_path, row) / "segments") == {"u": segment}


@pytest.mark.parametrize("blank", ["", "-1", "n/a"])
@pytest.mark.parametrize(
    ("other", "times", "segment"),
    [
        ("0,1;101;1203", "16.000;40.000", "a 2.0 5.0"),
        ("0,1;101;1203", "80;280", "a 0.01 0.035"),
        ("1,5;2;3,5", "0;400", "a 0.0 400.0"),
    ],
)
def test_a_row_without_a_duration_has_the_unit_of_the_others(
    tmp_path, blank, other, times, segment
):
    out = prepared(tmp_path, f"u;{blank};{times}", f"other;{other.replace(',', '.')}")
    assert table(out / "segments")["u"] == segment


@pytest.mark.parametrize(
    ("other", "times", "segment"),
    [("101;1203", "80;280", "a 0.01 0.035"), ("2;4", "0;400", "a 0.0 400.0")],
)
def test_rows_that_all_lack_a_duration_have_one_unit(tmp_path, other, times, segment):
    out = prepared(tmp_path, f"u;;{times}", f"v;;{other}", f"w;;{other}")
    assert table(out / "segments")["u"] == segment


def test_a_grouped_count_that_nothing_confirms_is_listed(tmp_path):
    out = prepared(tmp_path, "plain;;101;1203", "u;;16.000;400.000")
    assert list(table(out / "segments")) == ["plain"]
    (listed,) = read_rejections(out / "rejected.tsv")
    assert listed.id == "u" and "plain digits" in listed.reason and "'400.000'" in listed.reason
