import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import soundfile
from sample_data import json_lines, kaldi_dir, save_wav, snapshot, table, tone, write_files
from support import REPO, speechlm

from speechlm.errors import UserError
from speechlm.formats.audio.locations import place_in_shard
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.splitting import prepare_sets

SETS = ("train", "valid", "test")


def ids(output):
    return [set(table(output / name / "wav.scp")) for name in SETS]


def data_script(recipe, corpus, output, *options):
    command = ["bash", REPO / "egs" / recipe / "local/data.sh", corpus, output, "store", *options]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("sizes", [[3] * 20, [50, 2, 1], [5, 5, 5]])
def test_a_made_split_is_speaker_disjoint_and_loses_nothing(tmp_path, sizes):
    keys = [f"s{speaker}-{n}" for speaker, size in enumerate(sizes) for n in range(size)]
    prepare_sets(kaldi_dir(tmp_path / "in", keys, lambda key: key.split("-")[0]), tmp_path / "out")
    parts = ids(tmp_path / "out")
    assert sorted(key for part in parts for key in part) == sorted(keys)
    assert sum(len({key.split("-")[0] for key in part}) for part in parts) == len(sizes)
    assert len(parts[0]) >= max(len(parts[1]), len(parts[2])) >= min(map(len, parts)) > 0


def test_no_faulty_utterance_of_a_held_out_speaker_stays_in_training(tmp_path):
    kinds = "good", "fine", "gone", "unwritten", "unheard", "blank"
    keys = [f"{speaker}-{kind}" for speaker in "abc" for kind in kinds]
    source = kaldi_dir(tmp_path / "in", keys, lambda key: key[0])
    for path in source.glob("audio/*-gone.wav"):
        path.unlink()
    for name, absent in ("text", "unwritten"), ("wav.scp", "unheard"):
        rows = {k: v for k, v in table(source / name).items() if not k.endswith(absent)}
        rows |= {f"{speaker}-blank": "" for speaker in "abc" if name == "text"}
        write_files(source, {name: "".join(f"{key} {value}\n" for key, value in rows.items())})
    prepare_sets(source, tmp_path / "out")
    train = tmp_path / "out/train"
    assert len({key[0] for name in ("text", "wav.scp") for key in table(train / name)}) == 1
    report = validate_dir(train)
    assert report.utterances == 2 and len(report.rejected) == 12
    causes = {"gone": "does not exist", "unwritten": "from text", "unheard": "from wav.scp"}
    assert all(causes.get(key[2:], "") in reason for key, _, reason in report.rejected)
    assert sum("its speaker is in the test set" in row.reason for row in report.rejected) == 4


@pytest.mark.parametrize("spellings", [("Ann {}", "ann_{}"), ("{}", "{}.0"), ("{}", "0{}")])
def test_a_speaker_who_is_spelt_in_two_ways_stays_in_one_set(tmp_path, spellings):
    keys = [f"{speaker}-{take}" for speaker in range(5) for take in range(2)]
    source = kaldi_dir(tmp_path / "in", keys, lambda key: spellings[int(key[2])].format(key[0]))
    prepare_sets(source, tmp_path / "out")
    assert [len({key[0] for key in part}) for part in ids(tmp_path / "out")] == [3, 1, 1]


def test_the_seed_alone_decides_the_split(tmp_path):
    source = kaldi_dir(tmp_path / "in", [f"u{n}" for n in range(40)])
    for name, seed in {"first": 0, "again": 0, "other": 1}.items():
        prepare_sets(source, tmp_path / name, seed)
        lines = (source / "wav.scp").read_text().splitlines(keepends=True)
        write_files(source, {"wav.scp": "".join(reversed(lines))})
    assert snapshot(tmp_path / "first") == snapshot(tmp_path / "again")
    assert ids(tmp_path / "first") != ids(tmp_path / "other")


def test_faulty_utterances_stay_out_of_a_made_test_set(tmp_path):
    source = kaldi_dir(tmp_path / "in", [f"u{n}" for n in range(30)])
    write_files(source, {"text": "u0 a\nu1 b\nu2 c\nu3\nu4 gone\n"})
    (source / "audio/u4.wav").unlink()
    prepare_sets(source, tmp_path / "out")
    reports = [validate_dir(tmp_path / "out" / name, held_out=name == "test") for name in SETS]
    assert [(r.utterances, len(r.rejected)) for r in reports] == [(1, 27), (1, 0), (1, 0)]


def test_two_utterances_are_too_few(tmp_path):
    with pytest.raises(UserError, match="too few"):
        prepare_sets(kaldi_dir(tmp_path / "in", ["a", "b"]), tmp_path / "out")


def test_folders_named_as_sets_are_used(tmp_path):
    for name in ("train_nodev", "train_dev", "Eval"):
        kaldi_dir(tmp_path / "in/data" / name, [name])
    prepare_sets(tmp_path / "in", tmp_path / "out")
    assert ids(tmp_path / "out") == [{"train_nodev"}, {"train_dev"}, {"Eval"}]


def test_a_split_column_is_used(tmp_path):
    write_files(tmp_path, {"m.csv": "path,text,split\na,x,Train\nb,x,test\nc,x,validation\n"})
    prepare_sets(tmp_path / "m.csv", tmp_path / "out")
    assert ids(tmp_path / "out") == [{"a"}, {"c"}, {"b"}]


@pytest.mark.parametrize("source", ["", "x_train.json"])
def test_a_lone_validation_manifest_becomes_the_test_set(tmp_path, source):
    for name, keys in {"x_train.json": "abc", "x_val.json": "de"}.items():
        paths = [str(save_wav(tmp_path / f"in/{key}.wav", tone())) for key in keys]
        write_files(tmp_path / "in", {name: json_lines({"audio": p, "text": "x"} for p in paths)})
    prepare_sets(tmp_path / "in" / source, tmp_path / "out")
    train, valid, test = ids(tmp_path / "out")
    assert (train | valid, len(valid), test) == (set("abc"), 1, set("de"))


def test_a_damaged_test_manifest_is_not_passed_over(tmp_path):
    files = {"train.tsv": "path\ttext\na\tx\n", "test.tsv": b"path\ttext\tcaf\xe9\n"}
    with pytest.raises(UserError, match=r"test.tsv:1: .*UTF-8"):
        prepare_sets(write_files(tmp_path / "in", files), tmp_path / "out")


def test_template_splits_ten_clips_of_one_speaker_and_says_how(tmp_path):
    for number in range(10):
        save_wav(tmp_path / f"my clips/{number}.wav", tone())
        write_files(tmp_path / "my clips", {f"{number}.txt": "hello"})
    result = data_script("TEMPLATE", tmp_path / "my clips", tmp_path / "out", "--seed", "3")
    assert "seed 3" in result.stderr
    assert [len(part) for part in ids(tmp_path / "out")] == [8, 1, 1]


@pytest.mark.parametrize("recipe", ["TEMPLATE", "commonvoice"])
def test_no_corpus_stops(tmp_path, recipe):
    result = data_script(recipe, "", tmp_path)
    assert (result.returncode, "--corpus" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "lists",
    [
        {"validated": "abcdef"},
        {"validated": "abcdef", "train": "", "dev": "", "test": "f"},
        {"validated": "abcdef", "train": "abcde", "dev": "", "test": "f"},
    ],
)
def test_common_voice_releases_with_missing_sets(tmp_path, lists):
    folder = tmp_path / "cv-corpus/xx"
    for key in "abcdef":
        save_wav(folder / f"clips/{key}.mp3", tone())
    for name, keys in lists.items():
        rows = "".join(f"speaker-{key}\t{key}.mp3\thello\n" for key in keys)
        write_files(folder, {f"{name}.tsv": "client_id\tpath\tsentence\n" + rows})
    write_files(tmp_path / "cv-corpus/yy", {"validated.tsv": ""})
    result = data_script("commonvoice", tmp_path, tmp_path / "out", "--lang", "xx")
    assert result.returncode == 0, result.stderr
    train, valid, test = ids(tmp_path / "out")
    assert (train | valid | test, len(train), len(valid)) == (set("abcdef"), 4, 1)
    assert test >= set(lists.get("test", ""))


def test_real_common_voice(corpora, tmp_path):
    data_script("commonvoice", corpora / "commonvoice/tw", tmp_path)
    train, valid, test = (validate_dir(tmp_path / name).utterances for name in SETS)
    assert (train + valid, test) == (26, 10)


@pytest.mark.parametrize("recipe", ["TEMPLATE", "commonvoice"])
def test_common_voice_as_the_hub_has_it_gives_the_sets_of_its_release(corpora, tmp_path, recipe):
    release, hub = corpora / "commonvoice/tw", tmp_path / "hub"
    for name in "train", "test":
        listed = (release / f"{name}.tsv").read_bytes()
        write_files(hub, {f"transcript/tw/{name}.tsv": listed, f"audio/tw/{name}/.keep": ""})
        with tarfile.open(hub / f"audio/tw/{name}/tw_{name}_0.tar", "w") as tar:
            for clip in (line.split("\t")[1] for line in listed.decode().splitlines()[1:]):
                tar.add(release / "clips" / clip, f"tw_{name}_0/{clip}")
    data_script("commonvoice", release, tmp_path / "loose")
    data_script(recipe, hub, tmp_path / "packed")
    for name in SETS:
        loose, packed = (tmp_path / kind / name for kind in ("loose", "packed"))
        assert table(packed / "text") == table(loose / "text")
        for key, location in table(packed / "wav.scp").items():
            shard, offset, size = place_in_shard(location)
            clip = release / "clips" / f"{key}.mp3"
            assert Path(shard).read_bytes()[offset : offset + size] == clip.read_bytes()


@pytest.mark.parametrize("layout", ["{word}/{take}", "{n}/{take}", "all/{word}/s{take}/clip"])
@pytest.mark.parametrize("takes", [2, 5])
def test_folders_of_one_word_are_not_speakers(tmp_path, layout, takes):
    words = ["zero", "one", "two", "train", "test", "five"]
    for n, word in enumerate(words):
        for take in range(takes + ("s{" in layout)):
            name = layout.format(word=word, n=n, take=take)
            save_wav(tmp_path / f"in/{name}.wav", tone(0.01, 200 + 10 * n + take))
            write_files(tmp_path / "in", {f"{name}.txt": word})
    for seed in range(6):
        prepare_sets(tmp_path / "in", tmp_path / "out", seed)
        assert set(table(tmp_path / "out/train/text").values()) == set(words)
    assert len(set(table(tmp_path / "out/train/utt2class").values())) == len(words)


def test_speakers_who_are_words_are_not_held_out(tmp_path):
    keys = [f"{word}-{take}" for word in "abcde" for take in range(3)]
    source = kaldi_dir(tmp_path / "in", keys, lambda key: key[0])
    write_files(source, {"text": "".join(f"{key} word{key[0]}\n" for key in keys)})
    prepare_sets(source, tmp_path / "out")
    assert len(set(table(tmp_path / "out/train/text").values())) == 5


def test_shared_speakers_all_stay_in_training(tmp_path):
    keys = [f"s{who}-{take}" for who in range(30) for take in range(2)]
    source = kaldi_dir(tmp_path / "in", keys, lambda key: key.partition("-")[0])
    result = speechlm("prepare", "--split", "--share-speakers", source, tmp_path / "out")
    assert result.returncode == 0, result.stderr
    train, valid, test = (table(tmp_path / "out" / name / "utt2spk") for name in SETS)
    assert len(set(train.values())) == 30 and (len(valid), len(test)) == (5, 6)


COPIES = {
    "file": lambda n: {"path": f"copy{n}.wav"},
    "container": lambda n: {"path": f"copy{n}.flac"},
    "link": lambda n: {"path": f"link{n}.wav"},
    "segment of a link": lambda n: {"path": f"link{n}.wav", "start": 0.002},
    "segment": lambda n: {"path": f"{n}.wav", "start": 0.002},
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("speakers", [None, (1, 1), (8, 8), (8, 7)])
def test_equal_audio_stays_together(tmp_path, copy, speakers):
    rows = []
    for n in range(32):
        for name in (f"{n}.wav", f"copy{n}.wav", f"copy{n}.flac"):
            soundfile.write(tmp_path / name, (tone(0.01, 200 + n) * 999).astype("int16"), 8000)
        (tmp_path / f"link{n}.wav").symlink_to(f"{n}.wav")
        for side, own in enumerate([{"path": f"{n}.wav"}, COPIES[copy](n)]):
            speaker = speakers and f"s{side}-{n % speakers[side]}"
            rows.append({"id": f"{side}-{n}", "text": f"a {side} {n}", "speaker": speaker, **own})
    prepare_sets(write_files(tmp_path, {"m": json_lines(rows)}) / "m", tmp_path / "out")
    parts = [table(tmp_path / "out" / name / "utt2spk") for name in SETS]
    assert sum(map(len, parts)) == 64 and len(parts[0]) >= 40 and all(parts)
    assert sum(len({key[2:] for key in part}) for part in parts) == 32
    if speakers == (8, 8):
        assert sum(len(set(part.values())) for part in parts) == 16


def test_equal_text_pairs_and_commands_stay_together_and_none_is_run(tmp_path):
    pairs = [(f"{side}-{n}", n) for n in range(20) for side in (0, 1)]
    files = {f"audio/{key}.wav": str(n) for key, n in pairs}
    files["audio/wav.scp"] = "".join(f"{k} touch {tmp_path}/ran; cat {k}.wav |\n" for k, _ in pairs)
    for name in ("audio/text", "mt/text", "mt/src_text"):
        files[name] = "".join(f"{key} say {n}\n" for key, n in pairs)
    write_files(tmp_path, files)
    for name in ("audio", "mt"):
        prepare_sets(tmp_path / name, tmp_path / "out")
        assert sum(len(set(table(tmp_path / "out" / s / "text").values())) for s in SETS) == 20
    assert not (tmp_path / "ran").exists()


def conversations(folder, clips):
    turns = [{"role": "user", "content": "<audio>Who?"}, {"role": "assistant", "content": "Ann"}]
    rows = ({"id": key, "messages": turns} | clip for key, clip in clips.items())
    return write_files(folder, {"chat.jsonl": json_lines(rows)}) / "chat.jsonl"


def conversation_ids(output):
    texts = ((output / name / "dialogue.jsonl").read_text() for name in SETS)
    return [{json.loads(line)["example_id"] for line in text.splitlines()} for text in texts]


def test_conversations_follow_the_folders_of_their_clips(tmp_path):
    clips = {f"{name}{n}": {"audio": f"wav/{name}/{n}.wav"} for name in SETS for n in range(3)}
    for number, clip in enumerate(clips.values()):
        save_wav(tmp_path / "in" / clip["audio"], tone(hertz=200 + number))
    prepare_sets(conversations(tmp_path / "in", clips), tmp_path / "out")
    assert conversation_ids(tmp_path / "out") == [{f"{name}{n}" for n in "012"} for name in SETS]


def test_conversations_about_overlapping_parts_stay_in_one_set(tmp_path):
    save_wav(tmp_path / "in/talk.wav", tone(20))
    clips = {
        f"{second:02}{shift}": {"audio": "talk.wav", "offset": second + shift / 9, "duration": 0.8}
        for second in range(20)
        for shift in range(2)
    }
    prepare_sets(conversations(tmp_path / "in", clips), tmp_path / "out")
    seconds = [{key[:2] for key in own} for own in conversation_ids(tmp_path / "out")]
    assert sum(map(len, seconds)) == 20 and all(seconds)


def test_a_clip_and_its_lossy_copy_beside_it_stay_in_one_set(tmp_path):
    for number in range(20):
        samples = tone(hertz=200 + 10 * number)
        save_wav(tmp_path / f"in/{number}.wav", samples)
        soundfile.write(tmp_path / f"in/{number}.MP3", samples, 8000)
        write_files(tmp_path, {f"in/{number}.txt": f"say {number}"})
    rows = (f"in/{n}.{suffix},say {n}\n" for n in range(20) for suffix in ("wav", "MP3"))
    write_files(tmp_path, {"all.csv": "path,text\n" + "".join(rows)})
    for source, count in ("all.csv", 40), ("in", 20):
        prepare_sets(tmp_path / source, tmp_path / "out")
        texts = [list(table(tmp_path / "out" / name / "text").values()) for name in SETS]
        assert sum(map(len, texts)) == count and sum(len(set(own)) for own in texts) == 20
    assert table(tmp_path / "out/train/wav.scp").items() <= {
        (str(n), f"{tmp_path}/in/{n}.wav") for n in range(20)
    }


def numbered(folder, files, column="", cell=lambda number: ""):
    """Ten clips, u0 in s0/0.wav and so on; five speakers."""
    rows = [f"u{n},s{n % 5}/{n}.wav,say {n},s{n % 5},{cell(n)}\n" for n in range(10)]
    for number in range(10):
        save_wav(folder / f"in/s{number % 5}/{number}.wav", tone(hertz=200 + number))
    sheet = f"id,path,text,speaker,{column or 'note'}\n" + "".join(rows)
    prepare_sets(write_files(folder / "in", {"all.csv": sheet} | files), folder / "out")
    return ids(folder / "out")


@pytest.mark.parametrize(
    ("column", "held_out", "other"),
    [
        ("test_or_train", "TEST", "TRAIN"),
        ("Mode", "val", "train"),
        ("is_test", "True", "False"),
        ("isValid", "1", ""),
        ("train", "no", "yes"),
    ],
)
def test_marks_count_in_a_column_of_any_name(tmp_path, column, held_out, other):
    found = numbered(tmp_path, {}, column, lambda number: held_out if number in (1, 2) else other)
    assert found[2] == {"u1", "u2"}


@pytest.mark.parametrize(
    ("column", "few", "most"),
    [("is_valid", "0", "1"), ("train", "1", "0"), ("vehicle", "train", "car"), ("a", "test", "b")],
)
def test_labels_and_other_flags_are_no_marks(tmp_path, column, few, most):
    found = numbered(tmp_path / "a", {}, column, lambda number: few if number in (1, 2) else most)
    assert found == numbered(tmp_path / "b", {})


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("test.txt", "u3\r\nu8\r\n\r\n"),
        ("testing_list.txt", "s3/3.wav\ns3/8.wav\ngone.wav"),
        ("splits/test_files.lst", "C:\\corpus\\s3\\3.WAV\nelsewhere/8\n"),
        ("test_speakers.txt", "s3\n"),
        ("test_speakers.txt", "S3\n"),
    ],
)
def test_a_list_of_clips_or_speakers_gives_a_set(tmp_path, caplog, name, lines):
    found = numbered(tmp_path, {name: lines, "val.txt": "0\n1.wav\n"})
    assert found[1:] == [{"u0", "u1"}, {"u3", "u8"}] and len(found[0]) == 6
    assert ("such as 'gone.wav', fit no clip" in caplog.text) == ("gone" in lines)


@pytest.mark.parametrize("line", ["José", "ça{}", "ça{}.wav"])
def test_a_list_names_files_whose_accents_macos_has_decomposed(tmp_path, line):
    for number, speaker in enumerate(["Jose\u0301", "ann", "bob", "cy"]):
        save_wav(tmp_path / f"in/{speaker}/c\u0327a{number}.wav", tone(hertz=200 + number))
    texts = "".join(f"ça{number} say {number}\n" for number in range(4))
    write_files(tmp_path / "in", {"transcripts.txt": texts, "test.txt": line.format(0)})
    for seed in range(3):
        prepare_sets(tmp_path / "in", tmp_path / str(seed), seed)
        assert list(table(tmp_path / f"{seed}/test/text").values()) == ["say 0"]


def test_a_transcript_or_other_text_is_no_list_of_clips(tmp_path):
    files = {"test.txt": "u3\n", "test.wav": b"", "dev.txt": "u1\nsome\nwords\n"}
    assert numbered(tmp_path / "a", files) == numbered(tmp_path / "b", {})


def assert_copies_stay_together(source, output, original_of):
    for seed in range(4):
        prepare_sets(source, output / str(seed), seed)
        sets = [set(map(original_of, table(output / f"{seed}/{name}/text"))) for name in SETS]
        assert all(sets) and sum(map(len, sets)) == len(set.union(*sets)) == 12


@pytest.mark.parametrize("speaker", [lambda key: key, lambda key: key[:-1]])
def test_the_copies_that_utt2uniq_names_stay_in_one_set(tmp_path, speaker):
    keys = [f"{speed}{name}-{n}" for speed in ("", "sp0.9-") for name in "abcd" for n in range(3)]
    originals = "".join(f"{key} {key[-3:]}\n" for key in keys)
    source = write_files(kaldi_dir(tmp_path / "in", keys, speaker), {"utt2uniq": originals})
    assert_copies_stay_together(source, tmp_path, lambda key: key[-3:])


@pytest.mark.parametrize("copy", ["sp0.9-{}", "{}_sp1.1_vp0.8"])
def test_so_do_those_that_only_their_ids_tell_of(tmp_path, copy):
    originals = [f"{name}-{n}" for name in "abcd" for n in range(3)]
    original_of = {form.format(key): key for form in ("{}", copy) for key in originals}
    source = kaldi_dir(tmp_path / "in", list(original_of), lambda key: key)
    assert_copies_stay_together(source, tmp_path, original_of.get)


def test_cuts_at_another_speed_or_with_noise_stay_with_their_originals(tmp_path):
    from lhotse import CutSet, Recording, SupervisionSegment

    noise, talk = (
        Recording.from_file(save_wav(tmp_path / f"{name}.wav", tone(6, hertz))).to_cut()
        for name, hertz in (("noise", 50), ("talk", 440))
    )
    cuts = []
    for n in range(12):
        cut = talk.truncate(offset=n / 2, duration=0.5).with_id(f"u{n:02}")
        cut.supervisions = [SupervisionSegment(cut.id, "talk", 0, 0.5, text=f"say {n}")]
        noisy = cut.mix(noise.truncate(duration=0.5), snr=10).with_id(f"{cut.id}_noisy")
        cuts += [cut, cut.perturb_speed(0.8), noisy]
    CutSet(cuts).to_file(tmp_path / "cuts.jsonl")
    assert_copies_stay_together(tmp_path / "cuts.jsonl", tmp_path / "out", lambda key: key[:3])


def test_the_clips_of_one_webdataset_sample_stay_in_one_set(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for n in range(12):
            files = [write_files(tmp_path, {f"u{n:02}.txt": f"say {n}"}) / f"u{n:02}.txt"]
            for kind, hertz in ("clean", 200 + n), ("noisy", 300 + n):
                files.append(save_wav(tmp_path / f"u{n:02}.{kind}.wav", tone(hertz=hertz)))
            for path in files:
                tar.add(path, path.name)
    assert_copies_stay_together(tmp_path / "a.tar", tmp_path / "out", lambda key: key[:3])
