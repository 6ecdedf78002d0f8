import json
import random
import re
import shutil
import subprocess

import jiwer
import pytest
from support import speechlm

from speechlm.errors import UserError
from speechlm.scoring.files import score_files
from speechlm.scoring.report.summary import detailed_lines
from speechlm.scoring.transcripts import read_transcripts

KALDI = "u1 a b c\nu2 d é\nu3\n"
TRN = ";; a comment\na b c (u1)\nd é (u2)\n(u3)\n"
TEXTS = {"u1": "a b c", "u2": "d é", "u3": ""}


@pytest.fixture
def save(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def score(save):
    return lambda ref, hyp, **options: score_files(save(ref, "ref"), save(hyp, "hyp"), **options)[0]


def test_the_command_prints_json_and_warns_on_stderr(save):
    references = save("a b c (ann_1)\nd e (ann_2)\nf (bob-1)\n", "ref")
    hypotheses = save("bob-1 f g\nann_1 a x c\n", "hyp")
    done = speechlm("score", "--ref", references, "--hyp", hypotheses, "--metric", "wer", "--json")
    result = json.loads(done.stdout)
    counts = [result[key] for key in ("words", "substitutions", "deletions", "insertions")]
    assert (done.returncode, counts) == (0, [6, 1, 2, 1])
    assert result["ci95"][0] < result["wer"] == pytest.approx(400 / 6)
    assert result["speakers"] == {
        "ann": {"wer": 60, "utterances": 2},
        "bob": {"wer": 100, "utterances": 1},
    }
    assert "ann_2" in done.stderr


def test_the_command_names_the_unit_and_reads_a_pipe(save):
    options = ["--hyp", "/dev/stdin", "--metric", "mer", "--alignments"]
    done = speechlm("score", "--ref", save("u 我用 python 写"), *options, input="u 我 用 java 写")
    assert "HYP: 我 用 java   写" in done.stdout
    assert "mixed error rate 25.00%" in done.stdout
    assert "4 units (each a CJK character or other word)" in done.stdout


@pytest.mark.parametrize(("last_line", "listed"), [("u2\n", []), ("", ["u2"])])
def test_an_empty_or_absent_hypothesis_is_all_deletions(score, last_line, listed):
    result = score("u1 a b c\nu2 d e\n", "u1 a b c\n" + last_line)
    assert (result["wer"], result["deletions"], result["words"]) == (40, 2, 5)
    assert [entry["id"] for entry in result["listed"]] == listed


def test_extra_ids_are_listed_and_not_scored(score):
    result = score("u1 a b\n", "u1 a b\nu9 c\n")
    assert result["wer"] == 0
    assert result["listed"] == [{"id": "u9", "reason": "no reference; not scored"}]


@pytest.mark.parametrize(("hypotheses", "cause"), [("v1 a b\n", "no id of"), ("", "no utterance")])
def test_no_matching_id_stops(save, hypotheses, cause):
    done = speechlm("score", "--ref", save("u1 a b\n", "ref"), "--hyp", save(hypotheses, "hyp"))
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_empty_references_count_as_utterances(score):
    result = score("u1\nu2\nu3 a b c d\n", "u1 x y\nu2\nu3 a b c d\n")
    assert (result["wer"], result["insertions"], result["utterances"]) == (50, 2, 3)


def test_no_reference_words_gives_counts_and_a_message(save):
    done = speechlm("score", "--ref", save("u1\n", "ref"), "--hyp", save("u1 x y", "hyp"), "--json")
    result = json.loads(done.stdout)
    assert (result["wer"], result["ci95"], result["insertions"]) == (None, None, 2)
    assert "references are all empty" in done.stderr


def test_speakers_come_from_utt2spk(score, save):
    result = score(KALDI, "u1 a b c\nu2 d\nu3\n", utt2spk=save("u1 ann\nu2 bob\nu3 bob\n"))
    assert {name: entry["wer"] for name, entry in result["speakers"].items()} == {
        "ann": 0,
        "bob": 50,
    }
    with pytest.raises(UserError, match="that set's utt2spk"):
        score(KALDI, KALDI, utt2spk=save("v1 ann\n"))


def test_speakers_and_kinds_are_printed_as_tables(score, save):
    speakers, kinds = save("u1 ann\nu2 bob\nu3 bob", "spk"), save("u1 who\nu2 what for", "kind")
    lines = detailed_lines(score(KALDI, "u1 a b c\nu2 d\nu3", utt2spk=speakers, utt2kind=kinds))
    assert lines[:-2] == [
        "speaker  utterances  WER",
        "ann      1           0.00%",
        "bob      2           50.00%",
        "",
        "kind       utterances  WER",
        "(unknown)  1           n/a",
        "what for   1           50.00%",
        "who        1           0.00%",
        "",
    ]


def test_only_a_metric_for_text_scores_files(score):
    with pytest.raises(UserError, match=r"'mcd' is not a metric for text\. Choose from: accuracy"):
        score(KALDI, KALDI, metric="mcd")


def test_the_normalised_rate_stands_beside_the_exact_one_where_it_differs(score):
    result = score("u1 A B\n", "u1 a c.\n")
    assert (result["wer"], result["wer_normalized"]) == (100, 50)
    assert "without case and punctuation 50.00%" in detailed_lines(result)[0]
    assert "wer_normalized" not in score("u1 A b\n", "u1 A c\n")


def test_wer_of_thai_comes_with_cer(score):
    result = score("u1 อากาศดีมาก\n", "u1 อากาศดีมาม\n")
    assert (result["wer"], result["cer"]) == (100, 10)
    assert "CER 10.00%" in detailed_lines(result)[2]


@pytest.mark.parametrize(
    ("references", "hypotheses"),
    [("u1 a b c", "u1 a b"), ("u1 a b\nu2 c", "u1 a b\nu2 c"), ("u1 a\nu2 b", "u1\nu2")],
    ids=["one utterance", "no error", "all wrong"],
)
def test_no_interval_is_given_where_nothing_varies(score, references, hypotheses):
    result = score(references, hypotheses)
    assert result["ci95"] is None
    assert "CI" not in detailed_lines(result)[0]


def test_trn_ids_match_in_any_case_unless_that_is_ambiguous(score):
    result = score("a (s1-u1)\nb (S1-u2)\n", "a (s1-u1)\nb (s1-U2)\n")
    assert (result["wer"], result["listed"], list(result["speakers"])) == (0, [], ["s1"])
    assert score("a (u1)\nb (U1)\n", "b (U1)\na (u1)\n")["wer"] == 0
    assert len(score("a (u1)\nb (ab2)\nc (AB2)\n", "a (u1)\nb (Ab2)\n")["listed"]) == 3
    assert len(score("u1 a\nu2 b\n", "u1 a\nU2 b\n")["listed"]) == 2


@pytest.mark.parametrize(
    ("references", "hypotheses"),
    [
        (["the cat sat", "hello there"], ["the cat sad", "hello there"]),
        (["The cat sat.", "A dog ran.", "I did"], ["the cat sat", "A dog ran.", "I did"]),
        (["the cat sat", "the dog ran", "so it is"], ["the cat", "", "so it is not"]),
        (["This is all of one long talk."], ["This is all of one long walk."]),
        (["वह घर गया", "हम आए"], ["वह घर गई", "हम आए"]),
    ],
)
def test_a_first_word_is_not_taken_for_an_id(score, references, hypotheses):
    files = ["\n".join(side) + "\n" for side in (references, hypotheses)]
    with pytest.raises(UserError, match=r"ref seems to have no ids.*--format lines"):
        score(*files)
    result = score(*files, file_format="lines")
    assert result["wer"] == pytest.approx(100 * jiwer.wer(references, hypotheses))
    assert (result["utterances"], result["listed"]) == (len(references), [])


def test_ids_may_be_words_if_the_other_file_or_the_format_says_so(score):
    references = "intro a b\noutro c d\n"
    assert score(references, "outro c d\nintro a\n", file_format="kaldi")["wer"] == 25
    assert score(references, "outro\tc d\nintro\ta\n")["wer"] == 25
    assert score(references, "c d (outro)\na (intro)\n")["wer"] == 25


def test_bare_lines_must_be_as_many_in_both_files(score):
    result = score("so it is\r\nor not\r\n\r\n\r\n", "so it is\n\n", file_format="lines")
    assert (result["wer"], result["utterances"]) == (40, 2)
    with pytest.raises(UserError, match=r"ref has 2 line\(s\) and .*hyp has 1\."):
        score("so it is\nor not\n", "or not\n", file_format="lines")


@pytest.mark.parametrize("others", [0, 5])
def test_a_clips_path_may_hold_spaces(score, others):
    rest = "".join(f"{n}.wav\ta\n" for n in range(others))
    lines = "New take (1).M4A\ta b\nNew take (2).M4A\t{}\n" + rest
    result = score(lines.format("c d"), lines.format(""))
    assert (result["words"], result["deletions"], result["listed"]) == (4 + others, 2, [])
    assert score("u1 open a.wav\n", "u1 open b.wav\n")["wer"] == 50


SAVED_AS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "padding": lambda text: "\n " + text.replace("\n", " \t\n\n").rstrip(),
    "tabs": lambda text: text.replace(" ", "\t"),
    "repeated": lambda text: text + text,
    "header": lambda text: "ID\tText\n" + text,
}


@pytest.mark.parametrize("content", [KALDI, TRN], ids=["kaldi", "trn"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them_read_as_the_clean_one(save, content, way):
    texts = read_transcripts(save(SAVED_AS[way](content))).texts
    assert {key: " ".join(text.split()) for key, text in texts.items()} == TEXTS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("u1 so (laughs)\nu2 a (noise)\nu3\n", {"u1": "so (laughs)", "u2": "a (noise)", "u3": ""}),
        ("u1 (noise)\nu2 a (noise)\n", {"u1": "(noise)", "u2": "a (noise)"}),
        ("one a (noise)\ntwo b\n", {"one": "a (noise)", "two": "b"}),
        ("u1 { a / b } @ c;d\n", {"u1": "{ a / b } @ c;d"}),
        ("1 2 (u1)\n3 (u2)\n", {"u1": "1 2", "u2": "3"}),
        ("1 2 (first)\nc (second)\n", {"first": "1 2", "second": "c"}),
        ("yes; fi- a@b.c\t(u1)\nno( u2 -4021 )\n", {"u1": "yes; fi- a@b.c", "u2": "no"}),
        ("a, b (u1)\nc, d (u2)\n", {"u1": "a, b", "u2": "c, d"}),
    ],
)
def test_the_format_is_told_by_content(save, content, expected):
    assert read_transcripts(save(content)).texts == expected


@pytest.mark.parametrize(
    ("content", "file_format", "expected"),
    [
        ("u1 so (laughs)\n", "kaldi", {"u1": "so (laughs)"}),
        ("u1 (noise)\nu2 a (laughs)\n", "kaldi", {"u1": "(noise)", "u2": "a (laughs)"}),
        ("one a (noise)\ntwo b (noise)\n", "kaldi", {"one": "a (noise)", "two": "b (noise)"}),
        ("1 2 (first)\n3 (second)\n", "trn", {"first": "1 2", "second": "3"}),
    ],
)
def test_a_file_that_could_be_either_needs_its_format(save, content, file_format, expected):
    with pytest.raises(UserError, match="--format"):
        read_transcripts(save(content))
    assert read_transcripts(save(content), file_format).texts == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a (u1)\na { b / c (u2)\n", "file:2: its braces do not match"),
        ("} a { (u1)\n", "file:1: its braces do not match"),
        ("a (u1)\nb\nc (u3)\n", r"file:2: the line does not end in `\(id\)`"),
        ("u1 a\nu2 b\nu1 c\n", "'u1' at .*file:1 and 3"),
        ("a (u1)\nb (u1)\n", "'u1' at .*file:1 and 2"),
        ("u1 a\nu2 é\n".encode("latin-1"), "file:2: .* UTF-8"),
        ("u1,a b\nu2,c\n", "CSV"),
        ("u1 | a b\nu2 |\n", "a sign after each id"),
        ("u1 - a b\nu2\t- c\n", "a sign after each id"),
        ('"u1"\t"a b"\n', "CSV"),
        ("".join(f'u{n} "a b"\nv{n} c\n' for n in range(5)), "quotes around the words"),
        ("u1 <eng><asr><0.00> a b<1.20>\nu2 <eng><asr><0.00> c<0.40>\n", "a model's targets"),
        ("u1 <|en|><|SAD|><|Speech|><|woitn|>a b\n", "a model's targets"),
        ("u1 a b <sos/eos>\nu2 c<|endoftext|>\nu3\n", "a model's targets"),
        ("1\n00:00:01,000 --> 00:00:02,000\na b\n", "subtitles"),
        ("[00:00.000 --> 00:02.000]  a b\n", "subtitles"),
        ('u1\ta\nu2\t"""no"" she said"\n', "doubled quotation marks"),
        ("u1\tann\ta b\nu2\tbob\nu3\tbob\tc\n", "more than two columns"),
        ("u1\tseven\t0.93\nu2\tsix\t0.71\n", "more than two columns"),
        ('{"id": "u1", "text": "a"}\n', "JSON"),
        ("rec A 0.10 0.32 hello\n", "CTM or STM"),
        ("rec A ann 0.10 2.32 hello there\n", "CTM or STM"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(save, content, message):
    with pytest.raises(UserError, match=message):
        read_transcripts(save(content))


@pytest.mark.parametrize("content", [KALDI, TRN], ids=["kaldi", "trn"])
def test_mutated_files_give_results_or_our_own_errors(score, monkeypatch, content):
    monkeypatch.setattr("speechlm.scoring.resampling.BOOTSTRAP_DRAWS", 5)
    generator = random.Random(0)
    pieces = [bytes([byte]) for byte in b'(){}/@;*,"\\ \t\r\n\0\xff\xc3u1']
    pieces += [b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", "\u2028\x85".encode(), b"id text\n"]
    refused = 0
    for _ in range(400):
        mutated = bytearray(content.encode())
        for _ in range(generator.randint(1, 4)):
            start = generator.randint(0, len(mutated))
            mutated[start : start + generator.choice([0, 0, 1, 30])] = generator.choice(pieces)
        sides = generator.sample([content, mutated, mutated], 2)
        try:
            result = score(*sides, metric=generator.choice(["wer", "cer", "mer", "accuracy"]))
        except UserError:
            refused += 1
        else:
            assert json.loads(json.dumps(result, allow_nan=False))["utterances"] >= 1
    assert 0 < refused < 400


@pytest.mark.parametrize(("pair", "result"), [("turkish", "test15_c"), ("ukranian", "test15_d")])
def test_counts_equal_those_that_nist_published(corpora, pair, result):
    folder = corpora / "scoring"
    files = [folder / f"test.{pair}.{side}" for side in ("ref", "hyp")]
    assert_like_sclite(
        score_files(*files, normalizer="lower")[0],
        (folder / "base" / f"{result}.raw").read_text(),
        0,
    )


def sclite(references, hypotheses, *options):
    if not (shutil.which("sclite") or shutil.which("sctk")):
        pytest.skip("sclite is not installed (Debian's package is sctk)")
    command = ["sclite"] if shutil.which("sclite") else ["sctk", "sclite"]
    command += ["-r", references, "trn", "-h", hypotheses, "trn", "-i", "spu_id", *options]
    return subprocess.check_output([*command, "stdout"], text=True, timeout=60)


def assert_each_count_is_sclites(references, hypotheses):
    pairs = score_files(references, hypotheses, normalizer="lower")[1]
    printed = sclite(references, hypotheses, "-D", "-o", "pra")
    expected = {}
    for key, counts in re.findall(r"id: \((.*)\)\n(?:.*\n)*?Scores: \(.*\)(.*)", printed):
        right, substituted, deleted, inserted = map(int, counts.split())
        expected[key] = right + substituted + deleted, substituted, deleted, inserted
    counted = (alignment.counts() for alignment in pairs.alignments("words"))
    assert dict(zip(pairs.ids, counted, strict=True)) == expected


def test_nists_markup_cases_are_scored_as_by_sclite(corpora):
    assert_each_count_is_sclites(corpora / "scoring/tests.ref", corpora / "scoring/tests.hyp")


def test_random_markup_is_scored_as_by_sclite(save):
    generator = random.Random(0)

    def item(depth):
        word, chance = generator.choice(["a", "b", "C", "c", "d;tag"]), generator.random()
        if chance < 0.25 and depth:
            branches = (text(depth - 1, 2) or "@" for _ in range(generator.randint(2, 3)))
            return f"{{ {' / '.join(branches)} }}"
        return f"({word[0]})" if chance > 0.9 else word

    def text(depth, longest):
        return " ".join(item(depth) for _ in range(generator.randint(0, longest)))

    assert_each_count_is_sclites(
        save("".join(f"{text(2, 7)} (s_{n})\n" for n in range(400)), "ref"),
        save("".join(f"{text(n % 2, 7)} (S_{n})\n" for n in range(400)), "hyp"),
    )


def test_every_metric_takes_the_best_alternative_and_kaldi_text_has_no_markup(score):
    for metric in ("cer", "mer"):
        assert score("{ 你好 / 您好 } ok (u1)", "u1 您好 ok", metric=metric)[metric] == 0
    assert score("{ 你好 / 您好 } 世界 (u1)", "u1 您好世界", metric="mer")["mer"] == 0
    assert score("a { b / c } (u1)", "u1 a c", metric="accuracy")["accuracy"] == 100
    assert score("a { b / c } (u1)", "u1 a c @ } (x) y")["insertions"] == 4


def assert_like_sclite(result, table, points):
    totals = re.search(r"\| +Sum +\|(.*)", table)[1]
    utterances, words, _, _, _, _, errors, _ = map(int, re.findall(r"\d+", totals))
    assert (result["utterances"], result["words"]) == (utterances, words)
    assert result["wer"] == pytest.approx(100 * errors / words, abs=points + 1e-9)


def test_wer_is_within_a_tenth_of_a_point_of_sclites(score, tmp_path):
    generator = random.Random(0)
    vocabulary = [f"w{rank}" for rank in range(1, 301)]

    def words(count):
        return generator.choices(vocabulary, [1 / rank for rank in range(1, 301)], k=count)

    def misheard(word):
        return generator.choices([[word], words(1), [], [word, *words(1)]], [80, 12, 4, 4])[0]

    references = [words(generator.randint(1, 25)) for _ in range(500)]
    hypotheses = [[heard for word in one for heard in misheard(word)] for one in references]
    result = score(
        *(
            "".join(f"{' '.join(one)} (s{n % 5}_{n})\n" for n, one in enumerate(side))
            for side in (references, hypotheses)
        )
    )
    assert_like_sclite(result, sclite(tmp_path / "ref", tmp_path / "hyp", "-o", "rsum"), 0.1)
