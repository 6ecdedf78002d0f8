"""Kaldi directories as people write them: by hand, with a CSV library, or for another model."""

import csv
import io
import json

import pytest
from sample_data import json_lines, kaldi_dir, table, write_files

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.detect import read_corpus

SPEAKERS = {f"{name}_{number}": name for name in ("ann", "bob", "cy") for number in range(4)}


@pytest.fixture
def source(tmp_path):
    return kaldi_dir(tmp_path / "in", list(SPEAKERS), SPEAKERS.get)


def lines(line):
    return "".join(line.format(id=key, name=name) + "\n" for key, name in SPEAKERS.items())


def as_index(source):
    for name in "wav.scp", "text", "utt2spk":
        (source / name).rename(source / f"x_{name}")
    return source / "x_wav.scp"


def as_dataset(source):
    files = {"audio1": "wav.scp", "text1": "text", "speaker": "utt2spk"}
    entries = [
        {"name": name, "path": file, "reader": "kaldi_audio" if name == "audio1" else "text"}
        for name, file in files.items()
    ]
    content = json.dumps({"data_entry": entries, "samples": list(table(source / "wav.scp"))})
    return write_files(source, {"set.json": content}) / "set.json"


FORMS = pytest.mark.parametrize("form", [lambda source: source, as_index, as_dataset])


@FORMS
@pytest.mark.parametrize(
    ("line", "found"),
    [("{id}.wav {name}", "ann_0.wav"), ("{name} {id}", "ann"), ("{id},{name}", "ann_0,ann")],
)
def test_speakers_that_fit_no_utterance_are_not_dropped(source, form, line, found):
    write_files(source, {"utt2spk": lines(line)})
    with pytest.raises(UserError, match=f"utt2spk names no utterance: it has '{found}'.* 'ann_0'"):
        read_corpus(form(source))


@pytest.mark.parametrize(
    ("name", "line", "remedy"),
    [
        ("spk2utt", "{id} {name}", "a speaker, a space and its ids"),
        ("utt2split", "{id}.wav test", "an utterance's id"),
    ],
)
def test_nor_are_other_labels(source, name, line, remedy):
    (source / "utt2spk").unlink()
    with pytest.raises(UserError, match=f"{name} names no utterance.*{remedy}"):
        read_corpus(write_files(source, {name: lines(line)}))


def test_utterances_without_a_speaker_are_named(source, caplog):
    read_corpus(source)
    assert "lacks" not in caplog.text
    read_corpus(write_files(source, {"utt2spk": "ann_0 ann\nann_01 ann\n"}))
    assert "utt2spk lacks 11 utterance(s), such as 'ann_1'" in caplog.text
    read_corpus(write_files(source, {"utt2spk": ""}))
    assert "utt2spk lacks 12 utterance(s)" in caplog.text


@pytest.mark.parametrize(("name", "line"), [("utt2spk", "{id} {name}"), ("spk2utt", "{name} {id}")])
def test_speakers_saved_as_txt_count_unless_the_table_is_there_too(source, name, line):
    write_files(
        source, {f"{name}.txt": lines(line).replace("ann ", "eve ").replace(" ann\n", " eve\n")}
    )
    assert read_corpus(source).speakers() == SPEAKERS
    (source / "utt2spk").unlink()
    assert set(read_corpus(source).speakers().values()) == {"eve", "bob", "cy"}


def with_csv_library():
    file = io.StringIO()
    words = ["so it is", "yes"] * len(SPEAKERS)
    csv.writer(file, delimiter=" ").writerows(zip(SPEAKERS, words, strict=False))
    return file.getvalue()


@pytest.mark.parametrize("read", [read_corpus, validate_dir])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lines("{id} | so it is"), "a sign after each id"),
        (lines("{id} - yes"), "a sign after each id"),
        (lines("{id}\t{name}\tso it is"), "further columns"),
        (lines("{id}\t{name}\tyes").replace("cy_3\tcy\tyes", "cy_3\tcy\t"), "further columns"),
        (lines("{id} 0.00 1.25 so it is"), "further columns"),
        (with_csv_library(), "quotes around the words"),
    ],
)
def test_what_stands_beside_the_words_is_not_learnt(source, read, text, cause):
    with pytest.raises(UserError, match=f"in/text has {cause}.* line 1: "):
        read(write_files(source, {"text": text}))


@pytest.mark.parametrize("read", [read_corpus, validate_dir])
@pytest.mark.parametrize("name", ["text", "src_text"])
def test_sentences_without_ids_do_not_lose_their_first_words(tmp_path, read, name):
    sentences = [f"{first} saw {n} ships" for n in (2, 3) for first in ("She", "I", "Nobody")]
    numbered = "".join(f"{n:6}\t{line}\n" for n, line in enumerate(sentences, 1))
    with pytest.raises(UserError, match=rf"/{name} seems to have no ids.*'She' at .*:1 and 4"):
        read(write_files(tmp_path, {"text": numbered, name: "\n".join(sentences)}))
    write_files(tmp_path, {name: numbered})
    assert list(read_corpus(tmp_path).tables[name].values()) == sentences


def test_ids_may_be_words_and_a_few_may_come_twice(tmp_path):
    words = [first + second for first in "bcdfghjk" for second in ("at", "in", "op", "ug", "et")]
    text = "".join(f"{word} say {word}\n" for word in words) + "bat x\ncat y\nfat z\n"
    corpus = read_corpus(write_files(tmp_path, {"text": text}))
    assert (len(corpus.tables["text"]), len(corpus.rejected)) == (37, 3)


@pytest.mark.parametrize("form", [lambda source: source, as_index, as_dataset])
@pytest.mark.parametrize("more", [(" 1.5", " 2.25"), (" sad", " glad"), ("\tSad", "\tGlad")])
def test_a_further_column_does_not_make_one_speaker_several(source, form, more):
    rows = (
        f"{key} {name.title()}{more[n % 2]}\n" for n, (key, name) in enumerate(SPEAKERS.items())
    )
    with pytest.raises(UserError, match=r"utt2spk:1: 'Ann.*' seems to be a speaker and a further"):
        read_corpus(form(write_files(source, {"utt2spk": "".join(rows)})))


@pytest.mark.parametrize(
    "names",
    [
        ("Wang Wei", "Wang Fang", "Li Na", "Li Jun"),
        ("山田 太郎", "山田 花子", "佐藤 健", "佐藤 愛"),
        ("Speaker 1", "Speaker 2", "Speaker 3", "Host"),
        ("ann lee", "bob ray", "cy young", "cy twombly"),
    ],
)
def test_a_speaker_may_have_a_name_of_several_words(source, names):
    speakers = dict(zip(SPEAKERS, names * 3, strict=True))
    write_files(source, {"utt2spk": "".join(f"{key} {name}\n" for key, name in speakers.items())})
    assert read_corpus(source).speakers() == speakers


@pytest.mark.parametrize(
    "texts",
    [
        ["- Yes.", "- So it is.", "No."] * 4,
        ['"So it is."', "she said so"] * 6,
        ['"So," she said, "it is."'] * 12,
        ["so\tit\tis", "not\tso"] * 6,
        ["-3 degrees"] * 12,
        ["- Yes."] * 4,
    ],
)
def test_dashes_quotes_and_tabs_may_belong_to_the_words(tmp_path, texts):
    texts = dict(zip(SPEAKERS, texts, strict=False))
    source = kaldi_dir(tmp_path / "in", list(texts))
    write_files(source, {"text": "".join(f"{key} {text}\n" for key, text in texts.items())})
    prepare(source, tmp_path / "out")
    assert table(tmp_path / "out/text") == texts
    assert validate_dir(tmp_path / "out").utterances == len(texts)


TAGGED = {
    "ann_0": ("<eng><asr><0.00> So it is.<1.20><1.48> Yes.<2.00>", "So it is. Yes.", "eng"),
    "ann_1": ("<de><transcribe><notimestamps> Ja.", "Ja.", "de"),
    "ann_2": ("<nolang><asr> hm", "hm", ""),
    "ann_3": ("language German<asr_text>Nein.", "Nein.", "German"),
    "bob_0": ("<|0.00|> No.<|0.50|>", "No.", ""),
    "bob_1": ("<unk> <noise> 1.50 <2.00>", "<unk> <noise> 1.50 <2.00>", ""),
    "bob_3": ("<s> so <sil> it is </s> (bob_3)", "so <sil> it is", ""),
    "bob_4": ("<s> is struck out", "<s> is struck out", ""),
    "bob_2": ("<eng><st_deu><0.00> So ist es.<1.20>", None, None),
}


def as_manifest(source):
    rows = [{"audio": f"audio/{key}.wav", "text": text} for key, (text, *_) in TAGGED.items()]
    return write_files(source, {"m.jsonl": json_lines(rows)}) / "m.jsonl"


@pytest.mark.parametrize("form", [lambda source: source, as_index, as_dataset, as_manifest])
def test_a_models_tags_give_the_language_and_its_translations_are_listed(tmp_path, form):
    source = kaldi_dir(tmp_path / "in", list(TAGGED))
    write_files(source, {"text": "".join(f"{key} {text}\n" for key, (text, *_) in TAGGED.items())})
    prepare(form(source), output := tmp_path / "out")
    kept = {key: own for key, (_, *own) in TAGGED.items() if own[0]}
    assert table(output / "text") == {key: words for key, (words, _) in kept.items()}
    assert table(output / "utt2lang") == {key: language for key, (_, language) in kept.items()}
    assert table(output / "wav.scp").keys() == kept.keys()
    (row,) = read_rejections(output / "rejected.tsv")
    assert "is a translation (<eng><st_deu>" in row.reason


def test_a_given_language_counts_before_a_tag(source):
    write_files(source, {"text": lines("{id} <eng><asr> so"), "utt2lang": "ann_0 sco\n"})
    languages = read_corpus(source).tables["utt2lang"]
    assert (languages["ann_0"], languages["ann_1"]) == ("sco", "eng")


def test_a_folders_transcripts_lose_their_tags_too(source):
    write_files(source / "audio", {"ann_0.txt": "language Welsh<asr_text>Bore da."})
    tables = read_corpus(source / "audio").tables
    assert (tables["text"]["ann_0"], tables["utt2lang"]["ann_0"]) == ("Bore da.", "Welsh")
