"""Answers to questions: their metrics, their kinds, and their part of the report."""

import html
import random
import re

import pytest
import sacrebleu
import soundfile
from scipy.stats import binom

from speechlm.formats.audio import AudioSource
from speechlm.scoring.decoded_set import Turn
from speechlm.scoring.files import score_files
from speechlm.scoring.report.summary import summary_lines

METRICS = "exact_match", "choice_accuracy", "token_f1", "chrf"


def table(values):
    return {f"u{number:03}": value for number, value in enumerate(values)}


def scored(work, references, answers, kinds=None, metrics=METRICS, name="utt2kind", **fields):
    tables = {"text": table(references)} | ({name: table(kinds)} if kinds else {})
    work.add("qa", metrics, tables, {"text": table(answers)}, **fields)
    return work.score()["qa/test"]


def test_exact_match_and_token_f1_follow_squads_definition(work):
    def plain(text):
        return re.sub(r"\b(a|an|the)\b", " ", re.sub("[.,]", "", text.lower())).split()

    def compute_exact(reference, answer):
        return plain(reference) == plain(answer)

    def compute_f1(reference, answer):
        right, said = plain(reference), plain(answer)
        shared = sum(min(right.count(word), said.count(word)) for word in set(said))
        return shared and 2 / (len(said) / shared + len(right) / shared)

    draw, words = random.Random(0), ["The", "a", "an", "cat", "Cat,", "sat.", "mat"]
    texts = [" ".join(["on", *draw.choices(words, k=draw.randrange(4))]) for _ in range(400)]
    references, answers = texts[:200], ["", "dog", *texts[202:]]
    result = scored(work, references, answers)
    for name, peer in ("exact_match", compute_exact), ("token_f1", compute_f1):
        assert 0 < result[name] == pytest.approx(sum(map(peer, references, answers)) / 2)


@pytest.mark.parametrize(
    ("reference", "answer", "exact", "chosen"),
    [
        ("even", "Even.", 100, 100),
        ("even", "The number is even, yes, even.", 0, 100),
        ("even", "even or odd", 0, 0),
        ("even", "seven", 0, 0),
        ("even", "", 0, 0),
        ("even", "The one that I heard is even.", 0, 100),  # "one" is a choice of another kind.
        ("twenty one", "It is twenty-one.", 0, 100),
        ("twenty", "twenty one", 0, 0),
        ("A", "the", 0, 0),
        ("A", "(a)", 100, 100),
        ("偶数", "这是偶数。", 0, 100),
    ],
)
def test_a_choice_is_right_if_it_alone_is_named(work, reference, answer, exact, chosen):
    others = {"odd": "parity", "one": "number", "twenty one": "number", "twenty": "number"}
    kinds = [others.get(reference, "parity"), *others.values()]
    result = scored(work, [reference, *others], [answer, *others], kinds, METRICS[:2])
    assert [5 * result[name] - 400 for name in METRICS[:2]] == pytest.approx([exact, chosen])


@pytest.mark.parametrize(
    ("form", "accuracy"),
    [
        ("{}. Ann", 100),
        ("The answer is {}", 100),
        ("It is **({})**, a dog.", 100),
        ("{}: at 9 a.m. in the U.S.A.", 100),
        ("{} or A.", 50),
        ("A dog", 0),
    ],
)
def test_the_letter_a_is_a_choice_like_any_other(work, form, accuracy):
    result = scored(work, [*"AB"], [*map(form.format, "AB")], metrics=["choice_accuracy"])
    assert result["choice_accuracy"] == accuracy


@pytest.mark.parametrize(
    ("choices", "right", "wrong"),
    [
        (
            "5|-5",
            [
                "It is 5.",
                "It is -5.",
            ],
            ["-5", "5"],
        ),
        ("1|2|3/4", ["1", "2, I think", "in 3/4 time"], ["1.5", "2,000", "4/3"]),
        ("C|C#", ["It is C.", "C\N{MUSIC SHARP SIGN}"], ["C#", "C"]),
        ("Speaker A|Speaker B", ["Speaker A is", "Speaker B is the speaker"], ["A speaker", "B"]),
        ("A minor|E minor", ["It is in A minor", "E minor, a sad key"], ["B minor", "minor"]),
        ("(A) dog|(B) cat", ["A. dog", "So: (B) cat"], ["dog", "cat"]),
        ("A dog|a cat", ["It is the dog", "Cat"], ["A cat", "a"]),
    ],
)
def test_signs_decimals_and_letters_tell_choices_apart(work, choices, right, wrong):
    kinds = ["right"] * len(right) + ["wrong"] * len(wrong)
    result = scored(work, choices.split("|") * 2, right + wrong, kinds, ["choice_accuracy"])
    assert [one["choice_accuracy"] for one in result["kinds"].values()] == [100, 0]


def test_without_a_normalizer_articles_count(work):
    scored(work, ["the cat"], ["cat"])
    result = work.score(normalizer="none")["qa/test"]
    assert (result["exact_match"], result["token_f1"]) == (0, pytest.approx(200 / 3))


def test_each_kind_has_each_score_and_its_interval(work):
    references = ["even", "odd"] * 50 + ["ann lee"] * 4 + ["x"]
    answers = ["even"] * 100 + ["ann lee", "ann", "ann", "bob", "x"]
    result = scored(work, references, answers, ["parity"] * 100 + ["who|<b>"] * 4)
    parity, who, unknown = (result["kinds"][kind] for kind in ("parity", "who|<b>", "(unknown)"))
    assert (parity["utterances"], parity["exact_match"], who["exact_match"]) == (100, 50, 25)
    assert parity["exact_match_ci95"] == pytest.approx(binom.interval(0.95, 100, 0.5), abs=1.5)
    assert who["token_f1"] == pytest.approx(100 * (1 + 2 / 3 + 2 / 3) / 4)
    peer = sacrebleu.corpus_chrf(answers[100:104], [references[100:104]])
    assert who["chrf"] == pytest.approx(peer.score)
    assert (unknown["choice_accuracy"], unknown["choice_accuracy_ci95"]) == (100, None)
    assert re.search(r"parity +100 +50.00% \(", "\n".join(summary_lines({"qa/test": result})))
    assert r"| who\|\<b\> | 4 | 25.00% (" in (work.experiment / "RESULTS.md").read_text()

    files = work.dump / "test" / "text", work.sets[0].directory / "text"
    kinds = work.dump / "test" / "utt2kind"
    alone, _ = score_files(*files, "choice_accuracy", normalizer="basic", utt2kind=kinds)
    assert alone["kinds"]["parity"].items() <= parity.items()


def test_the_report_shows_question_clip_answer_and_reference(work, voice, tmp_path):
    soundfile.write(tmp_path / "a.wav", voice(0.3, 1), 8000)
    clip = Turn("user", AudioSource(str(tmp_path / "a.wav")))
    asked = [Turn("system", "Be brief."), clip, Turn("user", "<i>Who?"), Turn("user", None)]
    answers, kinds = ["Ann."] * 40, ["first"] * 20 + ["second"] * 20
    answers[33] = "<b>Bob"
    scored(work, ["Ann"] * 40, answers, kinds, name="text.kind", turns=table([asked] * 40))
    page = (work.experiment / "report.html").read_text()
    articles = re.findall("<article>.*?</article>", page, re.DOTALL)
    assert len(articles) == 16 and articles[8].count('src="data:audio/flac') == 1
    assert html.unescape(" ".join(re.sub("<.*?>", " ", articles[8]).split())) == (
        "u033 · second, exact match 0.00% System: Be brief. Question: [Clip 1] <i>Who? [Clip 2] "
        "Answer: <b>Bob Reference: Ann Clip 1 Clip 2 (unreadable)"
    )
