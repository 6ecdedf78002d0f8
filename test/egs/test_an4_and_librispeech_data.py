import shutil

import soundfile
from data_scripts import prepare, refusal

from speechlm.formats.audio import load_audio_file


def words(table):
    return sum(len(text.split()) for text in table.values())


def test_an4_has_espnets_split_in_either_edition(corpora, tmp_path):
    sets = prepare("an4", corpora / "an4", tmp_path / "wav")
    assert [len(sets[name]["text"]) for name in ("train", "valid", "test")] == [848, 100, 130]
    assert (words(sets["valid"]["text"]), words(sets["test"]["text"])) == (591, 773)
    assert max(sets["valid"]["text"]) < min(sets["train"]["text"])
    assert sets["valid"]["text"]["fash-an251-b"] == "YES"

    sphere = tmp_path / "sphere edition" / "an4"
    shutil.copytree(corpora / "an4" / "etc", sphere / "etc")
    (clip := sphere / "wav/an4_clstk/fash/an251-fash-b.sph").parent.mkdir(parents=True)
    wav = sets["valid"]["wav.scp"]["fash-an251-b"]
    soundfile.write(clip, *soundfile.read(wav, dtype="int16"), format="NIST")
    again = prepare("an4", sphere.parent, tmp_path / "sph")
    assert again["valid"]["wav.scp"]["fash-an251-b"] == str(clip)
    assert (load_audio_file(clip, 16000) == load_audio_file(wav, 16000)).all()


def test_an4_names_a_bad_line(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/an4_train.transcription").write_text("\ufeffYES (an1-abcd-b)\r\n\r\nNO\r\n")
    assert "an4_train.transcription:3" in refusal("an4", tmp_path, tmp_path)


def write_subset(root, name, speakers):
    for speaker in speakers:
        (chapter := root / "LibriSpeech" / name / str(speaker) / "7").mkdir(parents=True)
        (chapter / f"{speaker}-7.trans.txt").write_text(f"{speaker}-7-0000 IT'S  HERE\n")


def test_librispeech_takes_whichever_subsets_are_there(tmp_path):
    assert "holds no subset" in refusal("librispeech", tmp_path, tmp_path)
    write_subset(tmp_path, "test-clean", [1])
    assert list(prepare("librispeech", tmp_path, tmp_path / "a")) == ["test_clean"]

    write_subset(tmp_path, "train-clean-100", [2, 3])
    write_subset(tmp_path, "train-other-500", [4])
    sets = prepare("librispeech", tmp_path / "LibriSpeech", tmp_path / "b")
    assert (list(sets["valid"]["spk2utt"]), list(sets["train"]["spk2utt"])) == (["2"], ["3", "4"])

    write_subset(tmp_path, "dev-clean", [5])
    sets = prepare("librispeech", tmp_path, tmp_path / "c")
    assert sets["valid"]["text"] == {"5-7-0000": "IT'S HERE"} and len(sets["train"]["text"]) == 3
