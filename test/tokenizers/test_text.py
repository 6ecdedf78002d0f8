import re

import numpy as np
import pytest

from speechlm.errors import UserError
from speechlm.storage import staged_dir
from speechlm.tokenizers.common import texts
from speechlm.tokenizers.folder import load_tokenizer, train_tokenizer
from speechlm.tokenizers.types.label import LabelConfig
from speechlm.tokenizers.types.sentencepiece import SentencePieceConfig

UNITS = ["bpe", "unigram", "char", "word"]
SENTENCES = [
    f"{who} {action}"
    for who in ("the old miller", "a small dog", "my sister", "nobody")
    for action in ("walks home", "sings at night", "reads letters", "waits", "crosses the river")
]
LETTERS = set("".join(SENTENCES)) - {" "}


def round_trip(tokenizer, sentence):
    return tokenizer.decode(tokenizer.encode(sentence))


def named_size(build, unit, size, which):
    pattern = rf"tokenizers\.mine\.vocab_size is {size}, .* {which} size that works is (\d+)"
    with pytest.raises(UserError, match=pattern) as refusal:
        build(
            SentencePieceConfig(type="sentencepiece", model_type=unit, vocab_size=size), SENTENCES
        )
    return int(re.search(pattern, str(refusal.value))[1])


@pytest.mark.parametrize("unit", UNITS)
def test_text_comes_back_exactly(build, unit):
    odd = [
        "say <unk> now",
        "<s> </s>",
        "你好，世界",
        "Привет, мир!",
        "مرحبا",
        "ｆｕｌｌ ﬁ e\u0301 é 👍",
    ]
    tokenizer = build(
        SentencePieceConfig(type="sentencepiece", model_type=unit), iter(SENTENCES + odd)
    )
    for sentence in [*SENTENCES, *odd, "my dog crosses <unk>"]:
        tokens = tokenizer.encode(sentence)
        assert tokens.shape[1:] == (1,)
        assert tokens.max() < tokenizer.space.codebook_size
        assert tokenizer.space.unknown not in tokens
        assert tokenizer.decode(tokens) == sentence
    assert round_trip(tokenizer, " my\tdog  waits\n") == "my dog waits"
    assert tokenizer.encode("").shape == (0, 1)
    assert round_trip(tokenizer, "") == ""


def test_each_kind_of_unit_cuts_as_its_name_says(build):
    counts = {
        unit: len(
            build(SentencePieceConfig(type="sentencepiece", model_type=unit), SENTENCES).encode(
                "my old river"
            )
        )
        for unit in UNITS
    }
    assert counts["char"] == len(" my old river")
    assert counts["word"] == 3
    assert max(counts["bpe"], counts["unigram"]) < counts["char"]


@pytest.mark.parametrize("unit", UNITS)
def test_too_large_a_vocabulary_names_the_largest_that_works(build, unit):
    largest = named_size(build, unit, 5000, "largest")
    tokenizer = build(
        SentencePieceConfig(type="sentencepiece", model_type=unit, vocab_size=largest), SENTENCES
    )
    assert tokenizer.space.codebook_size == largest
    assert [round_trip(tokenizer, sentence) for sentence in SENTENCES] == SENTENCES
    assert named_size(build, unit, largest + 1, "largest") == largest


@pytest.mark.parametrize("unit", ["bpe", "unigram", "char"])
def test_too_small_a_vocabulary_names_the_smallest_that_works(build, unit):
    smallest = named_size(build, unit, 5, "smallest")
    assert smallest == len(LETTERS) + 2
    tokenizer = build(
        SentencePieceConfig(type="sentencepiece", model_type=unit, vocab_size=smallest), SENTENCES
    )
    assert tokenizer.space.codebook_size == smallest
    assert [round_trip(tokenizer, sentence) for sentence in SENTENCES] == SENTENCES
    assert named_size(build, unit, smallest - 1, "smallest") == smallest


def test_a_refusal_leaves_the_earlier_tokenizer_intact(build, tmp_path):
    kept = tmp_path / "kept"
    before = build(SentencePieceConfig(type="sentencepiece"), SENTENCES, into=kept).encode(
        SENTENCES[0]
    )
    with pytest.raises(UserError, match="smallest"), staged_dir(kept) as partial:
        train_tokenizer(
            "text", SentencePieceConfig(type="sentencepiece", vocab_size=5), SENTENCES, partial
        )
    assert load_tokenizer(kept).encode(SENTENCES[0]).tolist() == before.tolist()


def test_a_word_vocabulary_of_a_given_size_keeps_the_commonest_words(build):
    assert named_size(build, "word", 1, "smallest") == 2
    tokenizer = build(
        SentencePieceConfig(type="sentencepiece", model_type="word", vocab_size=3),
        ["a b a c b a d"],
    )
    assert round_trip(tokenizer, "d a c b") == "a b"


@pytest.mark.parametrize("unit", UNITS)
def test_the_default_size_grows_to_hold_a_large_alphabet(build, unit):
    sentences = [f"{chr(0x4E00 + number)} {chr(0x5E00 + number)}" for number in range(400)]
    tokenizer = build(SentencePieceConfig(type="sentencepiece", model_type=unit), sentences)
    assert [round_trip(tokenizer, sentence) for sentence in sentences] == sentences


@pytest.mark.parametrize("unit", UNITS)
def test_a_letter_that_occurs_once_survives(build, unit):
    tokenizer = build(
        SentencePieceConfig(type="sentencepiece", model_type=unit), [*SENTENCES * 100, "the žebra"]
    )
    assert round_trip(tokenizer, "the žebra") == "the žebra"


def test_a_rare_letter_survives_sampling_long_lines_and_reserved_marks(build, monkeypatch):
    monkeypatch.setattr(texts, "MAX_SAMPLE_SENTENCES", 5)
    rare = ["the ž", "waits " * 2000 + "ø", "a ▅ ñ\0"]
    tokenizer = build(
        SentencePieceConfig(type="sentencepiece"), SENTENCES * 50 + rare + SENTENCES * 50
    )
    assert round_trip(tokenizer, "ž ø ñ") == "ž ø ñ"


def test_a_letter_survives_among_more_than_a_32_bit_float_can_count(build):
    common = ["the old miller walks home " * 100] * 14_000
    assert (
        round_trip(build(SentencePieceConfig(type="sentencepiece"), [*common, "the ž"]), "the ž")
        == "the ž"
    )


def test_a_letter_that_training_never_saw_is_unknown_and_is_not_printed(build):
    tokenizer = build(SentencePieceConfig(type="sentencepiece"), SENTENCES)
    assert tokenizer.space.unknown in tokenizer.encode("my ж dog")
    assert round_trip(tokenizer, "my ж dog") == "my dog"


@pytest.mark.parametrize("sentences", [[], ["", " "]])
def test_training_on_no_text_is_refused(build, sentences):
    with pytest.raises(UserError, match=r"tokenizers\.mine has no text"):
        build(SentencePieceConfig(type="sentencepiece"), sentences)


@pytest.mark.parametrize("unit", UNITS)
def test_training_twice_gives_the_same_ids(build, unit):
    first, second = (
        build(SentencePieceConfig(type="sentencepiece", model_type=unit), SENTENCES)
        for _ in range(2)
    )
    everything = " ".join(SENTENCES)
    assert first.encode(everything).tolist() == second.encode(everything).tolist()


def test_a_label_is_one_token_whatever_the_order_of_the_data(build):
    names = ["theo", "Zoë Ng", "ann", "theo"]
    tokenizer = build(LabelConfig(type="label"), iter(names))
    assert tokenizer.space.codebook_size == 4
    assert [tokenizer.encode(name).tolist() for name in names] == [[[3]], [[1]], [[2]], [[3]]]
    assert [round_trip(tokenizer, name) for name in names] == names
    assert build(LabelConfig(type="label"), reversed(names)).labels == tokenizer.labels


def test_an_unseen_label_is_unknown(build):
    tokenizer = build(LabelConfig(type="label"), ["ann"])
    assert tokenizer.encode("bob").tolist() == [[tokenizer.space.unknown]]
    assert round_trip(tokenizer, "bob") == ""
    assert tokenizer.decode(np.zeros((0, 1), np.int32)) == ""
