"""However a corpus is laid out, each row reaches its own set or is listed."""

import csv
import gzip
import io
import json
import os
import random

import pytest
from sample_data import (
    json_lines,
    kaldi_dir,
    lhotse_recording,
    save_wav,
    snapshot,
    table,
    tone,
    write_files,
)

from speechlm.errors import UserError
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.splitting import prepare_sets

SETS = ("train", "valid", "test")


def rows(folder, *keys):
    for key in keys:
        save_wav(folder / f"{key}.wav", tone(0.01, 100 + random.Random(key).randrange(10**6) / 300))
    return [{"id": key, "path": str(folder / f"{key}.wav"), "text": f"say {key}"} for key in keys]


def sheet(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def span(row):
    return {"id": row["id"], "recording_id": row["id"], "start": 0, "duration": 1, **row}


def supervision(row):
    return {key: value for key, value in span(row).items() if key != "path"}


def recording(row):
    return lhotse_recording(row["id"], row["path"])


def lines(records, field):
    return "".join(f"{row['id']} {row[field]}\n" for row in records)


def cut(row):
    return {**span(row), "recording": recording(row), "supervisions": [supervision(row)]}


def dialogue(row):
    turns = [["user", "audio", row["path"]], ["assistant", "text", row["text"]]]
    return {"example_id": row["id"], "messages": turns}


# From a name and rows, the files.
WRITERS = {
    "jsonl": lambda name, own: {f"{name}.jsonl": json_lines(own)},
    "gz": lambda name, own: {f"{name}.jsonl.gz": gzip.compress(json_lines(own).encode())},
    "array": lambda name, own: {f"{name}.json": json.dumps(own, indent=1)},
    "csv": lambda name, own: {f"{name}.csv": sheet(own)},
    "tsv": lambda name, own: {f"{name}.tsv": sheet(own, "\t")},
    "cuts": lambda name, own: {f"{name}_cuts.jsonl": json_lines(map(cut, own))},
    "lhotse": lambda name, own: {
        f"{name}_recordings.jsonl": json_lines(map(recording, own)),
        f"{name}_supervisions.jsonl": json_lines(map(supervision, own)),
    },
    "index": lambda name, own: {
        f"{name}_wav.scp": lines(own, "path"),
        f"{name}_text.txt": lines(own, "text"),
    },
    "kaldi": lambda name, own: {
        f"{name}/wav.scp": lines(own, "path"),
        f"{name}/text": lines(own, "text"),
    },
    "espnet": lambda name, own: {
        f"{name}.json": json.dumps(
            {
                "data_entry": [
                    {"name": "audio1", "path": f"{name}.parts/wav.scp", "reader": "kaldi_audio"},
                    {"name": "text1", "path": f"{name}.parts/text", "reader": "text"},
                ],
                "samples": [row["id"] for row in own],
            }
        ),
        f"{name}.parts/wav.scp": lines(own, "path"),
        f"{name}.parts/text": lines(own, "text"),
    },
    "folder": lambda name, own: {
        f"{name}/{row['id']}.{suffix}": row["text"] for row in own for suffix in ("wav", "txt")
    },
    "dialogues": lambda name, own: {f"{name}.jsonl": json_lines(map(dialogue, own))},
}
STYLES = [
    "{set}.{n:02}",
    "{set}-{n:05}-of-{total:05}",
    "{set}_part{n}",
    "{set}{n}",
    "my_{set}_{n}",
    "{set}/{n}",
    "{set}/shard{n}/metadata",
    "batch{n}/{set}",
]


def used(folder):
    if (folder / "dialogue.jsonl").exists():
        records = map(json.loads, (folder / "dialogue.jsonl").read_text().splitlines())
        return [record["example_id"] for record in records]
    return list(table(folder / "wav.scp"))


def listed(folder):
    path = folder / "rejected.tsv"
    return (
        [row.split("\t")[0] for row in path.read_text().splitlines()[1:]] if path.exists() else []
    )


def split(folder, files, source=""):
    prepare_sets(write_files(folder / "in", files) / source, folder / "out")
    return [sorted(used(folder / "out" / name)) for name in SETS]


@pytest.mark.parametrize("kind", [*WRITERS, "mixed"])
def test_rows_in_are_rows_out_and_rows_listed(tmp_path, kind):
    rng = random.Random(kind)
    for number, style in enumerate(STYLES):
        if kind == "folder" and style.startswith("batch"):
            style = "audio/{set}/{n}"
        place, files, expected = tmp_path / str(number), {}, {}
        for name in ("train", "test", "valid")[: rng.randint(2, 3)]:
            total, expected[name] = rng.randint(1, 3), []
            for n in range(total):
                keys = [f"{name[:2]}{n}x{k}" for k in range(rng.randint(3, 5))]
                own, expected[name] = rows(place / "clips", *keys), expected[name] + keys
                own_kind = rng.choice(list(WRITERS)[:9]) if kind == "mixed" else kind
                if own_kind not in ("folder", "espnet") and rng.random() < 0.5:
                    fault = {"path": "true |"} if own_kind not in ("kaldi", "index") else {}
                    own += [] if fault else [{**own[0], "path": "other.wav"}]
                    own[0] |= fault
                files |= WRITERS[own_kind](style.format(set=name, n=n, total=total), own)
        split(place, files)
        found = {s: used(place / "out" / s) + listed(place / "out" / s) for s in SETS}
        if "valid" not in expected:
            found["train"] += found.pop("valid")
        assert {s: sorted(ids) for s, ids in found.items()} == expected, style


@pytest.mark.parametrize("name", ["part-{}.jsonl", "all.jsonl.0{}", "{}x/metadata.jsonl"])
def test_shards_without_ids_or_sets_are_one_corpus(tmp_path, name):
    files = {
        name.format(n): json_lines(
            [{"audio": f"/{n}/a.wav", "text": "x"}, {"audio": "", "text": "y"}]
        )
        for n in range(3)
    }
    prepare(write_files(tmp_path / "in", files), tmp_path / "out")
    assert len(used(tmp_path / "out")) == len(set(listed(tmp_path / "out"))) == 3


def test_lhotse_recordings_need_not_be_sharded_as_their_supervisions(tmp_path):
    own = rows(tmp_path, *"abcd")
    files = {f"recordings.{n}.jsonl": json_lines(map(recording, own[n::2])) for n in (0, 1)}
    files |= {f"supervisions.{n}.jsonl": json_lines([supervision(own[n])]) for n in range(4)}
    prepare(write_files(tmp_path / "in", files), tmp_path / "out")
    assert used(tmp_path / "out") == list("abcd")


def test_other_manifests_add_to_their_set_or_are_listed(tmp_path):
    a, b, c, d, e, f, g, h = rows(tmp_path, *"abcdefgh")
    files = {
        "train.csv": sheet([a, b]),
        "train.jsonl": json_lines([{**a, "id": "again"}, c]),
        "more/train_extra.jsonl": json_lines([{**d, "id": "a"}]),
        "old/train.jsonl": json_lines([a, h]),
        "dev.jsonl": json_lines([e]),
        "test.jsonl": json_lines([f]),
        "test_unlabelled.jsonl": json_lines([{"id": "bare", "path": "/bare.wav"}]),
        "all.jsonl": json_lines([a, b, c, e, f, g]),
        "train/holdout.jsonl": json_lines(rows(tmp_path, "i")),
        "speakers.csv": "name,age\nann,3\n",
    }
    assert split(tmp_path, files) == [["a", "b", "c", "more-train_extra-jsonl-a"], ["e"], ["f"]]
    assert listed(tmp_path / "out/train") == ["bare", "g", "h", "i"]


def test_an_espnet_recipes_folder_gives_its_data_once(tmp_path):
    a, b, c, d = rows(tmp_path, *"abcd")
    sets = {"train": [a, b], "train_nodev": [a], "train_dev": [c], "test": [d]}
    sets |= {"train_sp": [{**a, "id": "sp0.9-a", "path": "sox a.wav |"}], "train/split2/1": [a]}
    files = {"data/lm_train/text": "1 words\n", "data/local/lm/text": "more words\n"}
    for name, own in sets.items():
        files |= WRITERS["kaldi"](f"data/{name}", own)
        files |= WRITERS["kaldi"](f"dump/raw/{name}", [{**r, "path": "/x.flac"} for r in own])
    assert split(tmp_path, files) == [["a", "b"], ["c"], ["d"]]
    assert listed(tmp_path / "out/train") == []


def test_a_list_of_everything_beside_a_test_set_is_trained_on_without_it(tmp_path):
    own = rows(tmp_path, *"abcd")
    train, valid, test = split(tmp_path, {"data.csv": sheet(own), "test.csv": sheet(own[3:])})
    assert (sorted(train + valid), test) == (["a", "b", "c"], ["d"])


def test_a_training_manifest_further_down_does_not_displace_the_list_of_everything(tmp_path):
    own = rows(tmp_path, *"abcde")
    sets = split(tmp_path, {"data.csv": sheet(own[:4]), "more/train.csv": sheet(own[3:])})
    assert sorted(key for keys in sets for key in keys) == list("abcde")


def test_a_named_training_manifest_gets_a_test_set_in_another_format(tmp_path):
    own = rows(tmp_path, *"abcd")
    files = {"train.csv": sheet(own[:2]), "test.jsonl": json_lines(own[2:])}
    assert split(tmp_path, files, "train.csv")[2] == ["c", "d"]


@pytest.mark.parametrize(
    ("names", "message"), [(("dev", "test"), "none to train on"), (("x", "y"), "2 data sets")]
)
def test_a_corpus_without_one_set_to_train_on_stops(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        split(tmp_path, {f"{name}.csv": sheet(rows(tmp_path, name)) for name in names})


def test_a_named_training_shard_gets_the_whole_test_set_and_a_fold_its_own(tmp_path):
    names = "train.00", "test.00", "test.01", "train_1", "test_1", "test_2"
    files = {f"{n}.csv": sheet(rows(tmp_path, f"{n}a", f"{n}b")) for n in names}
    assert len(split(tmp_path, files, "train.00.csv")[2]) == 4
    assert split(tmp_path, files, "train_1.csv")[2] == ["test_1a", "test_1b"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test.csv": "clip name,said\na,x\n"}, "test.csv:1: .*header"),
        ({"test.xlsx": b"PK\3\4"}, "workbook"),
        ({"train.01.csv.xz": b"\xfd7zXZ"}, "not with gzip"),
        ({"test-0-of-2.csv": "path,text\na,x\n"}, "only 1 of the 2 shards"),
        ({"test.csv": "z.wav,x\npath,text\na,x\n"}, "test.csv:1: .*above the header"),
        ({"train.1.csv": "id,path,text\n" + "".join(f"{k},z{k},x\n" for k in "abc")}, "anew"),
    ],
)
def test_a_part_that_cannot_be_read_stops(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        split(tmp_path, {"train.csv": sheet(rows(tmp_path, *"abc")), **files})


def test_no_reader_loses_a_row_in_silence(tmp_path):
    files = {
        "keyed/m.json": '{"a": {"wav": "a"}, "b": {"wav": "b"}, "b": {"wav": "c"}}',
        "hash/m.csv": "id,path,text\n# A note\na,a,x\n#2,b,y\n",
        "list/x.trans.txt": "a x\nb y\n",
        "list/a.wav": "",
    }
    write_files(tmp_path, files)
    for name in ("keyed", "hash", "list"):
        prepare(tmp_path / name, tmp_path / "out")
        assert len(used(tmp_path / "out") + listed(tmp_path / "out")) == 2, name


def test_a_folder_in_no_set_is_listed(tmp_path):
    files = {}
    for name, keys in {"train": "abc", "test": "d", "holdout": "e"}.items():
        files |= WRITERS["folder"](name, rows(tmp_path, *keys))
    files["test_more/m.csv"] = sheet(rows(tmp_path, "f"))
    assert split(tmp_path, files)[2] == ["d", "f"]
    assert listed(tmp_path / "out/train") == ["e"]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "cuts", "dialogues", "kaldi", "named", "folder"])
@pytest.mark.parametrize("others", ["", "train"])
def test_a_marked_row_is_never_trained_on(tmp_path, kind, others):
    marks = dict(zip("abcdef", ["test", others, others, "Test", others, others], strict=True))
    own = [
        {**rows(tmp_path / "clips" / (mark or "rest") if kind == "folder" else tmp_path, key)[0]}
        | ({} if kind == "folder" else {"split": mark})
        for key, mark in marks.items()
    ]
    files = {
        "csv": {"m.csv": sheet(own + [{**own[1], "split": "test"}] * (kind == "csv"))},
        "cuts": {
            "m.jsonl": json_lines({**cut(r), "custom": {"split": r.get("split")}} for r in own)
        },
        "dialogues": {"m.jsonl": json_lines({**dialogue(r), "set": r.get("split")} for r in own)},
        "named": {"train.csv": sheet(own), "dev.csv": sheet(rows(tmp_path, "z"))},
    }.get(kind, {"m.jsonl": json_lines(own)})
    if kind == "kaldi":  # The marks outlive a plain conversion.
        prepare(write_files(tmp_path / "first", files), tmp_path / "in")
        files = {}
    assert split(tmp_path, files)[2] == (["a", "b", "d"] if kind == "csv" else ["a", "d"])


@pytest.mark.parametrize(
    ("column", "marks", "message"),
    [
        ("split", ["train", "train", "train", "holdout"], "'d' is marked 'holdout'"),
        ("subset", ["", "", "", "holdout"], "'d' is marked 'holdout'"),
        ("set", ["test", "dev", "test", "test"], "none is left to train on"),
    ],
)
def test_an_unknown_mark_stops(tmp_path, column, marks, message):
    own = [{**row, column: mark} for row, mark in zip(rows(tmp_path, *"abcd"), marks, strict=True)]
    with pytest.raises(UserError, match=message):
        split(tmp_path, {"m.csv": sheet(own)})
    labelled = [{**row, "subset": "clean"} for row in rows(tmp_path, *"abcd")]
    assert sum(map(len, split(tmp_path, {"m.csv": sheet(labelled)}))) == 4


def test_an_output_never_replaces_its_source(tmp_path):
    data = tmp_path / "proj/data"
    prepare_sets(kaldi_dir(tmp_path / "in", list("abcdefgh")), data)
    (tmp_path / "alias").symlink_to(data / "train")
    before = snapshot(data)
    for source in (data / "train", data / "train/wav.scp", data, data.parent, tmp_path / "alias"):
        with pytest.raises(UserError, match="overlaps the source"):
            prepare_sets(source, data)
    with pytest.raises(UserError, match="overlaps the source"):
        prepare(data / "train/wav.scp", data / "train")
    assert snapshot(data) == before


def test_an_output_inside_the_corpus_is_no_part_of_it(tmp_path):
    source = write_files(tmp_path / "in", WRITERS["folder"]("x", rows(tmp_path, *"abcdef")))
    results = []
    for seed in (0, 1, 0):
        prepare_sets(source, source / "data", seed)
        results.append(snapshot(source))
    assert results[0] == results[2] != results[1]


def test_the_sets_are_replaced_together_and_a_users_copy_stays_theirs(tmp_path):
    source, output = kaldi_dir(tmp_path / "in", list("abcdefgh")), tmp_path / "out"
    prepare_sets(source, output)
    (output / "test/.written_by_speechlm").unlink()
    prepare_sets(source, output)
    before = snapshot(output)
    with pytest.raises(UserError, match="not overwritten"):
        prepare_sets(source, output, seed=1)
    assert snapshot(output) == before


def test_what_is_read_beside_the_source_is_logged(tmp_path, monkeypatch):
    source = kaldi_dir(tmp_path / "in")
    monkeypatch.setenv("SPEECHLM_READ_LOG", str(tmp_path / "log"))
    prepare(source / "wav.scp", tmp_path / "out")
    logged = set(os.fsdecode((tmp_path / "log").read_bytes()).split("\0")[:-1])
    folders = "", "split", "splits", "lists", "meta", "metadata"  # Side tables may be put there.
    assert logged == {str(source / name) for name in (*folders, "wav.scp", "text", "utt2spk")}


def test_files_that_may_be_unread_transcripts_are_named_in_preparing_alone(tmp_path, caplog):
    caplog.set_level("INFO")
    corpus = write_files(tmp_path / "in", {"a.TextGrid": "x", "b.TextGrid": "x", "a/all.stm": "x"})
    for name in "a.wav", "b.WAV":
        save_wav(corpus / name, tone())
    assert len(read_corpus(corpus).ids()) == 2 and not caplog.text
    prepare(corpus, tmp_path / "out")
    assert "the 3 other file(s), such as a.TextGrid, a/all.stm. For a.wav" in caplog.text
