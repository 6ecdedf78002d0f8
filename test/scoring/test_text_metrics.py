import random
import unicodedata
from types import SimpleNamespace

import jiwer
import pytest
import sacrebleu

from speechlm.config import ScoreConfig
from speechlm.normalizers import load_normalizer
from speechlm.registry import METRICS
from speechlm.scoring.alignment import align, format_alignment
from speechlm.scoring.text_pairs import TextPairs


def score(references, hypotheses, metric="wer", normalizer="none"):
    ids = [f"u{number}" for number in range(len(references))]
    pairs = TextPairs.normalized(ids, references, hypotheses, normalizer)
    measured = METRICS[metric](ScoreConfig()).measure(pairs)
    return SimpleNamespace(**vars(measured), value=METRICS[metric].value(measured.rows))


@pytest.fixture(scope="module")
def random_pairs():
    # Few distinct words, so that many alignments tie. Some pairs pass the aligner's 64-unit block.
    generator = random.Random(0)
    words = ["a", "b", "ab", "the", "é", "字", "1"]

    def sentence(shortest):
        length = generator.randint(shortest, generator.choice([3, 12, 12, 12, 80]))
        return " ".join(generator.choices(words, k=length))

    return [sentence(1) for _ in range(1000)], [sentence(0) for _ in range(1000)]


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for above, unit in enumerate(first):
        previous, row = row, [above + 1]
        for left, other in enumerate(second):
            row.append(min(row[-1] + 1, previous[left + 1] + 1, previous[left] + (unit != other)))
    return row[-1]


@pytest.mark.parametrize(
    ("metric", "process"), [("wer", jiwer.process_words), ("cer", jiwer.process_characters)]
)
def test_counts_equal_jiwers_on_1000_random_pairs(random_pairs, metric, process):
    ours, theirs = score(*random_pairs, metric), process(*random_pairs)
    for kind in ("substitutions", "deletions", "insertions"):
        assert ours.counts[kind] == getattr(theirs, kind)
    assert ours.value == pytest.approx(100 * getattr(theirs, metric))


def test_errors_and_alignments_have_the_minimum_edit_distance(random_pairs):
    counted = score(*random_pairs).rows[:, 0]
    for reference, hypothesis, errors in zip(*random_pairs, counted, strict=True):
        pairs = align(reference.split(), hypothesis.split()).pairs()
        assert [pair.reference for pair in pairs if pair.reference] == reference.split()
        assert [pair.hypothesis for pair in pairs if pair.hypothesis] == hypothesis.split()
        assert sum(pair.kind != "correct" for pair in pairs) == errors
        assert errors == edit_distance(reference.split(), hypothesis.split())


def test_alignment_is_laid_out_in_columns():
    pairs = align(["one", "字", "same", "too"], ["字", "x", "too", "more"]).pairs()
    assert format_alignment(pairs).splitlines() == [
        "REF: one 字 same too ****",
        "HYP: *** 字 x    too more",
        "     D      S        I",
    ]


def test_errors_are_summed_before_dividing():
    assert score(["a", "1 2 3 4 5 6 7 8 9"], ["x", "1 2 3 4 5 6 7 8 9"]).value == 10


@pytest.mark.parametrize(
    ("reference", "hypothesis", "errors", "units"),
    [
        ("我用 python 写", "我 用 java 写", 1, 4),
        ("我用python写", "我 用 python 写", 0, 4),
        ("コーヒーをtwo杯", "コヒーを two 杯", 1, 7),
        ("안녕 world", "안 녕 world", 0, 3),
        ("𠮷野家 don't", "吉野家 don't", 1, 4),
    ],
)
def test_mixed_rate_counts_cjk_characters_and_other_words(reference, hypothesis, errors, units):
    assert score([reference], [hypothesis], "mer").rows.tolist() == [[errors, units]]


@pytest.mark.parametrize("normalizer", ["basic", "whisper_basic", "whisper_english"])
def test_both_sides_are_normalised(normalizer):
    texts = ["Hello, world.", "hello world"]
    assert score(texts, texts[::-1], normalizer=normalizer).value == 0
    assert score(texts, texts[::-1]).value == 100


@pytest.mark.parametrize(
    ("normalizer", "text", "expected"),
    [
        ("none", unicodedata.normalize("NFD", "Été, 007"), "Été, 007"),
        ("lower", "Été, ΟΔΟΣ", "été, οδος"),
        ("basic", "‘We’re well-known,’ he said… ¿Sí?", "we're well known he said sí"),
        ("basic", "नमस्ते, दुनिया। ＡＢ，好。", "नमस्ते दुनिया ab 好"),
        ("whisper_basic", "[noise] Well (um) it's", "well it s"),
        (
            "whisper_english",
            "Mr. Smith, um, won't pay twenty-five dollars for colour.",
            "mister smith will not pay $25 for color",
        ),
    ],
)
def test_normalizers(normalizer, text, expected):
    assert load_normalizer(normalizer)(text).split() == expected.split()


@pytest.mark.parametrize(("metric", "scorer"), [("bleu", sacrebleu.BLEU), ("chrf", sacrebleu.CHRF)])
def test_translation_scores_equal_sacrebleus_across_blocks(
    monkeypatch, random_pairs, metric, scorer
):
    monkeypatch.setattr("speechlm.scoring.metrics.translation._SENTENCES_AT_ONCE", 70)
    references, hypotheses = (side[:200] for side in random_pairs)
    expected = scorer().corpus_score(hypotheses, [references]).score
    assert score(references, hypotheses, metric).value == pytest.approx(expected)


def test_bleu_signature_tells_of_the_chinese_tokenizer_and_the_normalizer():
    references, hypotheses = ["今天天气很好我们去公园"], ["今天天气不好我们去公园"]
    ours = score(references, hypotheses, "bleu", "basic")
    expected = sacrebleu.corpus_bleu(hypotheses, [references], tokenize="zh").score
    assert ours.value == pytest.approx(expected)
    assert "|tok:zh|" in ours.extras["bleu_signature"]
    assert ours.extras["bleu_signature"].endswith("|normalizer:basic")


UNSPACED = {
    "Thai": "วันนี้อากาศดีมากเราไปสวนกัน",
    "Lao": "ມື້ນີ້ອາກາດດີຫຼາຍ",
    "Khmer": "ថ្ងៃនេះអាកាសធាតុល្អណាស់",
    "Burmese": "ဒီနေ့ရာသီဥတုကောင်းတယ်",
    "Tibetan": "དེ་རིང་གནམ་གཤིས་ཡག་པོ་འདུག",
    "Japanese": "今日はいい天気ですね",
}


@pytest.mark.parametrize("text", UNSPACED.values(), ids=UNSPACED)
def test_scripts_without_spaces_are_split_into_characters(text):
    assert score([text], [text], "bleu").value == pytest.approx(100)
    wrong = "x" + text[1:]
    expected = sacrebleu.corpus_bleu([wrong], [[text]], tokenize="char").score
    assert score([text], [wrong], "bleu").value == pytest.approx(expected)
    letters = sum(not unicodedata.category(character).startswith("M") for character in text)
    assert score([f"{text} ok"], [text], "mer").rows.tolist() == [[1, letters + 1]]


@pytest.mark.parametrize("normalizer", ["lower", "basic"])
@pytest.mark.parametrize(
    "texts",
    [
        ("İzmir çok güzel", "izmir çok güzel"),
        (unicodedata.normalize("NFD", "İZMİR"), "izmir"),
        ("IŞIK BİLGİSAYARI Irmak", "Işık bilgisayarı ırmak"),
        ("I saw Işık", "i saw ışık"),
        ("FLEISSIG AUF DER STRASSE", "fleißig auf der Straße"),
        ("ΟΔΟΣ", "οδος"),
    ],
)
def test_case_is_no_error_in_any_alphabet(normalizer, texts):
    assert score(texts, texts[::-1], normalizer=normalizer).value == 0


@pytest.mark.parametrize(
    "texts",
    [
        ("hel\u00adlo wor\u200bld\u200e \ufeffa\u2060b\x00", "hello world ab"),
        ("auf\u200clage a\u200db ❤\ufe0f", "auflage ab ❤"),
        ("e\u200b\u0301 a\u00a0b ﬁ", "é a b fi"),
        ("donʼt don´t don`t o‘z", "don't don't don't oʻz"),
        ("\u200cمی\u200c\u200cروم\u200c روز\u200cها", "می\u200cروم روزها"),
        ("\u0643تاب م\u064aز ۱۲", "\u06a9تاب م\u06ccز ١٢"),
        ("\u0e19\u0e4d\u0e49\u0e32 \u0e40\u0e40\u0e21\u0e27", "น้ำ แมว"),
        ("അവന്\u200d", "അവൻ"),
        ("св\u0069т \u0042от \u0441at şi", "світ вот cat și"),
    ],
)
def test_under_basic_what_a_reader_cannot_see_is_no_error(texts):
    for metric in ("wer", "cer"):
        assert score(texts, texts[::-1], metric, "basic").value == 0


@pytest.mark.parametrize(
    "texts",
    [
        ("می\u200cروم", "میروم"),
        ("क्\u200cष", "क्ष"),
        ("क्\u200dष", "क्ष"),
        ("عل\u064a", "عل\u06cc"),
        ("sık", "sik"),
        ("wiфi", "wіфі"),  # No one alphabet has both w and ф.
        ("Maße", "Masse"),
        ("we're", "were"),
        ("ไม้", "ไม่"),
    ],
)
def test_under_basic_what_a_reader_can_see_is_an_error(texts):
    assert score(texts, texts[::-1], normalizer="basic").value == 100


def test_basic_treats_ascii_alike_whatever_stands_beside_it():
    basic = load_normalizer("basic")
    for text in (f"A{chr(code)}b {chr(code)}" for code in range(128)):
        assert [*basic(text).split(), "é"] == basic(f"{text} é").split()
