"""Rows that share a clip, in one manifest or in several. What each says is kept, or is told of."""

import pytest
from sample_data import json_lines, save_wav, tone, write_files

from speechlm.formats import spool
from speechlm.formats.readers.detect import read_corpus, read_sets


@pytest.fixture
def corpus(tmp_path):
    for number in range(1, 5):
        save_wav(tmp_path / f"{number}.wav", tone(hertz=200 + number))
    return lambda files: write_files(tmp_path, files)


def said(found, *names):
    """Each utterance's clip, and its values in those tables."""
    return sorted(
        (found.location(key)[-5], *(found.tables[name][key] for name in names))
        for key in found.ids()
    )


@pytest.mark.parametrize(
    ("header", "rest", "name"),
    [
        ("question,answer", "Who?", "text.answer"),
        ("response,query", "Ann", "utt2query"),
        ("instruction,output", "Who?", "utt2output"),
        ("text,translation", "hello", "text.translation"),
        ("text,caption", "hello", "text.caption"),
    ],
)
def test_each_text_about_a_clip_is_an_utterance(corpus, header, rest, name):
    rows = "".join(f"{clip}.wav,{rest},{cell}\n" for clip, cell in ("1a", "1b", "2c", "1a"))
    found = read_corpus(corpus({"list.csv": f"audio,{header}\n{rows}"}))
    assert said(found, name) == [("1", "a"), ("1", "b"), ("2", "c")] and not found.rejected


def test_each_second_clip_makes_an_utterance(corpus, tmp_path):
    found = read_corpus(corpus({"list.csv": "audio,text,noisy\n1.wav,x,2.wav\n1.wav,x,3.wav\n"}))
    assert said(found, "noisy.scp") == [("1", f"{tmp_path}/{name}.wav") for name in "23"]


def test_a_question_with_and_without_an_input_is_asked_both_ways(corpus):
    sheet = "audio,instruction,input,output\n1.wav,Who?,,Ann\n1.wav,Who?,Or Bob?,Ann\n"
    dialogues = read_corpus(corpus({"list.csv": sheet})).tables["dialogue.jsonl"]
    assert sorted(turns[1][2] for turns in dialogues.values()) == ["Who?", "Who?\nOr Bob?"]


@pytest.mark.parametrize(
    "sheet",
    [
        "id,audio,question,answer\nu,1.wav,Who?,Ann\nu,1.wav,Who?,Bob\nv,2.wav,Who?,Cy\n",
        "audio,text,raw_text\n1.wav,yes,Yes!\n1.wav,no,No!\n2.wav,hi,Hi!\n",
    ],
)
def test_two_answers_under_one_id_and_two_transcripts_of_a_clip_are_listed(corpus, sheet):
    found = read_corpus(corpus({"list.csv": sheet}))
    assert said(found) == [("2",)]
    assert ["list.csv:2 and 3" in row.reason for row in found.rejected] == [True]


@pytest.mark.parametrize(("column", "name"), [("emotion", "utt2emotion"), ("lang", "utt2lang")])
def test_of_two_labels_neither_wins_and_a_blank_is_filled(corpus, caplog, column, name):
    sheet = f"audio,text,{column}\n1.wav,x,de\n2.wav,y,\n1.wav,x,fr\n2.wav,y,en\n"
    found = read_corpus(corpus({"list.csv": sheet}))
    assert said(found, "text", name) == [("1", "x", ""), ("2", "y", "en")]
    (warning,) = (line for line in caplog.messages if "gets neither" in line)
    assert "list.csv:2 and" in warning and "list.csv:4 give '1'" in warning


def questions(*rows):
    return json_lines({"audio": f"{clip}.wav", "question": q, "answer": a} for clip, q, a in rows)


HELD_OUT = {"valid.jsonl": questions("3qa"), "test.jsonl": questions("4qa")}


@pytest.mark.parametrize("on_disk", [False, True])
def test_other_questions_in_a_further_manifest_join_its_set(corpus, monkeypatch, on_disk):
    for name in ("PAGE_ROWS", "HELD_PAGES", "SORTED_IN_MEMORY_BYTES") * on_disk:
        monkeypatch.setattr(spool, name, 1)
    files = {
        "train.jsonl": questions("1qa", "1qb", "2qc"),
        "train_more.jsonl": questions("1qa", "1qb", "1rd", "2qe", "4rf"),
        "test_more.jsonl": questions("4sg"),
    }
    sets = read_sets(corpus(files | HELD_OUT))
    found = {role: said(sets[role], "text.question", "text.answer") for role in sets}
    assert list(map("".join, found["train"])) == ["1qa", "1qb", "1rd", "2qc"]
    assert list(map("".join, found["test"])) == ["4qa", "4sg"]
    assert [(row.id, row.reason) for row in sets["train"].rejected] == [
        ("2", "another manifest gives its audio another text.answer (train_more.jsonl)"),
        ("4", "its audio is in the test set (train_more.jsonl)"),
    ]


def test_another_question_in_a_manifest_of_no_set_is_listed(corpus):
    files = {"train.jsonl": questions("1qa", "2qb"), "extra.jsonl": questions("1qa", "2rc")}
    ((key, _, reason),) = read_sets(corpus(files | HELD_OUT))["train"].rejected
    assert (key, reason) == ("2", "its manifest is in no set (extra.jsonl)")


def test_a_list_of_everything_keeps_no_question_about_a_test_clip(corpus):
    train = read_sets(corpus({"all.jsonl": questions("1qa", "3qa", "4rb")} | HELD_OUT))["train"]
    assert said(train) == [("1",)]
    assert [row.reason for row in train.rejected] == ["its audio is in the test set (all.jsonl)"]


def test_kaldi_directories_with_the_same_ids_and_other_prompts_are_joined(corpus, tmp_path):
    tables = {"wav.scp": f"u {tmp_path}/1.wav\n", "text": "u yes\n"}
    files = {
        f"{folder}/{name}": content
        for folder, prompt in (("train", "x"), ("train_b", "y"))
        for name, content in (tables | {"text.prompt": f"u {prompt}\n"}).items()
    }
    assert said(read_sets(corpus(files))["train"], "text.prompt") == [("1", "x"), ("1", "y")]


@pytest.mark.parametrize(("label", "is_told"), [("sad", False), ("", False), ("glad", True)])
def test_a_label_that_a_further_manifest_changes_is_told_of(corpus, caplog, label, is_told):
    sheet = "audio,text,emotion\n1.wav,x,{}\n"
    files = {"train.csv": sheet.format("sad"), "train_more.csv": sheet.format(label)}
    assert said(read_sets(corpus(files))["train"], "utt2emotion") == [("1", "sad")]
    assert ("utt2emotion of '1'" in caplog.text) == is_told
