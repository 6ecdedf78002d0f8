"""A recording with its subtitles, as people have them, becomes segments."""

import sys

import numpy as np
import pytest
import soundfile
from sample_data import save_wav, tone, write_files

from speechlm.bin import prepare
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_rejections, read_table
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.readers.subtitles import SEGMENT_SECONDS
from speechlm.formats.splitting import prepare_sets

CUES = [
    (1, 4, "one & two"),
    (4, 9, "it is 3 < 4"),
    (9, 16, "no"),
    (16, 20, "no"),
    (20, 26, "1984"),
    (30, 32, "the end"),
]
SEGMENTS = [(1, 20, "one & two it is 3 < 4 no no"), (20, 26, "1984"), (30, 32, "the end")]


def srt(cues, gap="\n"):
    def clock(seconds):
        return f"00:00:{seconds:06.3f}".replace(".", ",")

    return "".join(
        f"{number}\n{clock(start)} --> {clock(end)}\n{text}\n{gap}"
        for number, (start, end, text) in enumerate(cues, 1)
    )


def vtt(cues, name=""):
    cues = (
        f"{name}00:{start:06.3f} --> 00:{end:06.3f} align:start position:0%\n{text}\n\n"
        for start, end, text in cues
    )
    return "WEBVTT\nKind: captions\n\nSTYLE\n::cue { color: red }\n\n" + "NOTE so\non\n\n".join(
        cues
    )


def changed(change):
    return [(start, end, change(text)) for start, end, text in CUES]


def rolling():
    """As YouTube writes them: each line twice more, once for 10 ms."""
    before = " "
    for start, end, text in CUES:
        is_held = end not in (20, 26, 32)
        timed = text.replace("<", "&lt;").replace(" ", "<00:00:01.500><c> </c>")
        yield start, end - 0.01 * is_held, f"{before}\n{timed}"
        if is_held:
            yield end - 0.01, end, f"{text}\n "
        before = " " if end == 26 else text


FILES = {
    "clean.srt": srt(CUES),
    "clean.en-US.vtt": vtt(CUES),
    "named.VTT": vtt(CUES, "cue name\n"),
    "windows.srt": "\ufeff" + srt(CUES).replace("\n", "\r\n"),
    "double_spaced.srt": srt(CUES).replace("\n", "\r\r\n"),
    "crowded.srt": srt(CUES, gap=""),
    "tags.srt": srt(changed(r'{{\an8}}<font color="red"><i>{}</i></font> [door slams]'.format)),
    "voices.vtt": vtt(changed(lambda text: f"<v Ann Lee>{text.replace('&', '&amp;')}")),
    "two_lines.srt": srt(changed(lambda text: "- " + text.replace(" ", "\n", 1))),
    "unordered.srt": srt(CUES[::-1] + CUES[:2]),
    "overlapping.srt": srt([(start, end + 0.7 * (end < 26), text) for start, end, text in CUES]),
    "music.srt": srt([*CUES, (27, 29, "♪ [Music] ♪")]),
    "long_sounds.srt": srt(changed("[a door\nslams] {}\n(a dog barks\nfar away)".format)),
    "laughter.srt": srt(changed("- (Laughter) {}".format)),
    "dashes.srt": srt([(a, b, "-" * text[0].isalpha() + text) for a, b, text in CUES]),
    "for_the_deaf.srt": srt(
        [(1, 4, "MAN 2:\none & two"), (4, 9, "it is\n-ZOË (on TV): 3 < 4"), *CUES[2:]]
    ),
    "zoom.transcript.vtt": vtt(changed("Mary-Ann Lee (she/her): {}".format)),
    "diarized.srt": srt(changed("[SPEAKER_00]: {}".format)),
    "subrip.txt": srt(CUES),
    "webvtt.txt": vtt(CUES),
    "audacity.txt": "".join(f"{start:f}\t{end:f}\t{text}\n" for start, end, text in CUES),
    "spectral.txt": "".join(f"{a:f}\t{b:f}\t{text}\r\n\\\t80.0\t900.0\r\n" for a, b, text in CUES),
    "edited.txt": "1,0\t4,0\tone & two\n" + "".join("{}\t{}\t{}\n".format(*c) for c in CUES[1:]),
    "whisper.txt": "".join(f"[00:{a:06.3f} --> 00:{b:06.3f}]  {text}\n" for a, b, text in CUES),
    "rolling.en.vtt": vtt(rolling()),
    "growing.srt": srt(
        [
            (1, 2, "one"),
            (2, 4, "one & two"),
            (4, 9, "& two it is 3 < 4"),
            (9, 16, "3 < 4 no"),
            (16, 20, "4 no no"),
            *CUES[4:],
        ]
    ),
}


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    def run(name, text, *options):
        (folder := tmp_path / "talks").mkdir()
        soundfile.write(folder / f"{name.split('.')[0]}.wav", np.zeros(33_000), 1000)
        (folder / name).write_bytes(text.encode())
        monkeypatch.setattr(sys, "argv", ["prepare", str(folder), str(tmp_path / "out"), *options])
        prepare.main()
        texts, segments = (read_table(tmp_path / "out" / one) for one in ("text", "segments"))
        found = [(*map(float, line.split()[1:]), texts[key]) for key, line in segments.items()]
        listed = tmp_path.glob("out/rejected.tsv")
        return found, [row.reason for path in listed for row in read_rejections(path)]

    default = SEGMENT_SECONDS.get()
    yield run
    SEGMENT_SECONDS.set(default)


@pytest.mark.parametrize("name", FILES)
def test_untidy_subtitles_give_the_segments_of_clean_ones(prepared, name):
    assert prepared(name, FILES[name]) == (SEGMENTS, [])


def test_a_colon_in_some_cues_is_punctuation(prepared):
    cues = srt([(1, 2, "First: this."), (2, 3, "Second: that."), (3, 4, "The end.")])
    assert prepared("a.srt", cues) == ([(1, 4, "First: this. Second: that. The end.")], [])


@pytest.mark.parametrize(
    "lines",
    [
        ["NASA: what is it?", "An agency.", "Yes."],
        ["ONE THING: GO.", "TWO THINGS: STAY.", "THE END."],
        ["we met\n(as you know) twice", "-5 degrees", "(and this is what I meant) at once"],
    ],
)
def test_what_may_have_been_said_is_kept(prepared, lines):
    cues = srt((number, number + 1, line) for number, line in enumerate(lines))
    assert prepared("a.srt", cues) == ([(0, 3, " ".join(" ".join(lines).split()))], [])


def test_a_sound_between_two_sentences_is_no_word(prepared):
    assert prepared("a.srt", srt([(1, 2, "Yes. (Applause) No.")])) == ([(1, 2, "Yes. No.")], [])


@pytest.mark.parametrize("times", ["5.0\t5.0\t", "n/a\t5.0\t", "\t5.0\t", "-1.0\t5.0\t", ""])
def test_a_label_without_a_usable_range_is_listed(prepared, times):
    found, listed = prepared("a.txt", f"1.000000\t2.000000\tyes\n{times}no\n")
    assert found == [(1, 2, "yes")] and len(listed) == 1 and "a.txt:2" in listed[0]


def texts_of(tmp_path, name, text):
    for clip in "ab":
        soundfile.write(tmp_path / f"{clip}.wav", np.zeros(32_000), 16_000)
    corpus = read_corpus(write_files(tmp_path, {name: text, "b.txt": "plain"}))
    return dict(corpus.tables["text"]), corpus.rejected


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.lab", "0 1250000 sil\n1250000 2000000 sh\n", 1),
        ("a.lab", "separator ;\n#\n0.21 125 pau\n0.30 125 ao\n", 3),
        ("a.txt", "0:00\nhello there\n0:01\nand welcome\n", 1),
        ("a.txt", "Ann Lee  0:00  \nhello\n\nBo (00:04):\nbye\n\nMade by a program\n", 1),
        ("a.txt", '"0.5";"1.25";"hello"\n"1.25";"2";"again"\n', 1),
        ("a.txt", "Interview\n\n[00:00:01] hello\n[00:00:02] again\n", 3),
    ],
)
def test_times_of_another_kind_are_listed_and_never_become_words(tmp_path, name, text, line):
    texts, (listed,) = texts_of(tmp_path, name, text)
    assert texts == {"b": "plain"} and listed.id == "a" and f"{name}:{line};" in listed.reason


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0 31949 She had it.\n", "She had it."),  # TIMIT's.
        ("0 8000 help line", None),
        ("1 2 3\n4 5 6", None),
        ("1.5 2.5 litres", None),
        ("we meet at 10:30\nor at 11:00", None),
        ("10:30 is fine\nfor me", None),
    ],
)
def test_numbers_stay_unless_they_count_the_clips_samples(tmp_path, text, words):
    expected = {"a": words or " ".join(text.split()), "b": "plain"}
    assert texts_of(tmp_path, "a.TXT", text) == (expected, [])


@pytest.mark.parametrize(
    ("stem", "text", "words"),
    [
        ("00001", "Text:  SO IT IS\nConf:  4\n\nWORD START END\nSO 0.10 0.20\n", "SO IT IS"),
        ("00001", "Text: a word", "Text: a word"),
        ("a", "a.wav\tso it is", "so it is"),
        ("p225_001", "p225_001 so it is", "so it is"),
        ("123456", "123456", "123456"),
        ("B52", "B52 bombers", "B52 bombers"),
        ("forward", "forward march", "forward march"),
        ("a", "[SPEAKER_00]: So it is.\n", "So it is."),
        ("a", "Speaker 1:\nSo.\nAnd so.\n\nSpeaker 2: No.", "So. And so. No."),
        ("a", "Dr. Lee: So.\n\nÉmile: No: never.\n\nDr. Lee: Oh.", "So. No: never. Oh."),
        ("a", "Warning: ice.\nNote: more.", "Warning: ice. Note: more."),
        ("a", "He said: a\nShe said: b\nHe said: c", "He said: a She said: b He said: c"),
        ("a", "Note: a\nb\nc\nNote: d", "Note: a b c Note: d"),
    ],
)
def test_a_text_files_labels_and_its_clips_name_are_no_words(tmp_path, stem, text, words):
    save_wav(tmp_path / f"{stem}.wav", tone())
    corpus = read_corpus(write_files(tmp_path, {f"{stem}.txt": text}))
    assert dict(corpus.tables["text"]) == {stem: words}


def test_rtf_under_the_name_of_plain_text_is_listed(tmp_path):
    texts, (listed,) = texts_of(tmp_path, "a.txt", r"{\rtf1\ansi so it is}")
    assert texts == {"b": "plain"} and listed.id == "a" and "is RTF" in listed.reason


@pytest.mark.parametrize("line", ["{}\tso it is\tHappy", "{}\tann\tso", "{} 0.0 0.1 so it is"])
def test_a_list_with_further_columns_stops(tmp_path, line):
    for name in "ab":
        save_wav(tmp_path / f"{name}.wav", tone())
    write_files(tmp_path, {"transcripts.txt": "\n".join(map(line.format, "ab"))})
    with pytest.raises(UserError, match=r"transcripts\.txt has further columns"):
        read_corpus(tmp_path)
    write_files(tmp_path, {"transcripts.txt": "a\tso\tit\tis\nb\t1.5 2.5 litres"})
    assert dict(read_corpus(tmp_path).tables["text"]) == {"a": "so it is", "b": "1.5 2.5 litres"}


def test_a_cue_within_another_stays_in_its_segment(prepared):
    cues = srt([(1, 25, "a long speech"), (3, 4, "yes"), (25, 30, "the end")])
    assert prepared("a.srt", cues) == ([(1, 25, "a long speech yes"), (25, 30, "the end")], [])


def test_cues_are_merged_up_to_the_length_that_is_asked_for(prepared):
    segments, _ = prepared("a.srt", srt(CUES), "--max-seconds", "8")
    assert [segment[:2] for segment in segments] == [(1, 9), (9, 16), (16, 20), (20, 26), (30, 32)]


def test_a_cue_that_cannot_be_used_is_listed_and_no_segment_spans_it(prepared):
    cues = [
        (1, 2, "a"),
        (2, 2.5, "b"),
        (3, 4, "c"),
        (32, 33.2, "d"),
        (33.2, 36, "e"),
        (40, 41, "f"),
    ]
    segments, reasons = prepared("a.srt", srt(cues).replace("02,500", "2x,500"))
    assert segments == [(1, 2, "a"), (3, 4, "c"), (32, 33, "d")]
    assert sorted((reason[-3:-1], "past the end" in reason) for reason in reasons) == [
        ("18", True),
        ("22", True),
        (":6", False),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no cue"), (srt([(1, 2, "[music]")]), "no cue"), (srt([(40, 41, "a")]), "past the end")],
)
def test_a_corpus_without_one_usable_cue_stops_with_the_cause(prepared, text, cause):
    with pytest.raises(UserError, match=rf"no usable utterance.*{cause}.*a\.srt:\d"):
        prepared("a.srt", text)


@pytest.mark.parametrize(("folder", "cause"), [("test", "no cue"), ("extra", "in no set")])
def test_a_folder_without_one_usable_cue_is_listed_and_stays_its_set(tmp_path, folder, cause):
    files = {"train/a.srt": srt(CUES), "train/b.srt": srt(CUES), f"{folder}/c.srt": ""}
    corpus, out = write_files(tmp_path / "talks", files), tmp_path / "out"
    for seed, name in enumerate(files):
        noise = np.random.default_rng(seed).normal(0, 0.1, 33_000)
        soundfile.write((corpus / name).with_suffix(".wav"), noise, 1000)
    prepare_sets(corpus, out)
    (row,) = (row for path in out.glob("*/rejected.tsv") for row in read_rejections(path))
    assert row.id == "c.srt-line1" and cause in row.reason
    assert bool(read_table(out / "test" / "text")) == (folder != "test")
