"""The same conversations in each manner in which people store them."""

import base64
import csv
import json

import pyarrow.parquet
import pytest
from sample_data import json_lines, save_wav, table, tone, write_files

from speechlm.errors import UserError
from speechlm.formats.datadir.messages import parse_messages
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.field_names import CHOSEN_COLUMNS, ChosenColumns

CODE = "Run:\n\n    a  = '\\n'\t\n"
SECONDS = {"a.wav": 0.25, "b.wav": 0.5}
SYSTEM, ASKED = ("system", "Be brief."), [("user", 0.25), ("user", " or "), ("user", 0.5)]
LATER = [("user", "?"), ("assistant", "B"), ("user", "Why?"), ("assistant", CODE)]
LONG, WRITTEN = [SYSTEM, *ASKED, *LATER], [("user", CODE), ("assistant", "4")]


def said(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def text(words):
    return {"type": "text", "text": words}


def styles():
    marked = [("user", "<audio> or <audio>?"), *LATER[1:]]
    shared = {"user": "human", "assistant": "gpt"}

    def sharegpt(pairs):
        return said(*((shared[role], words) for role, words in pairs), keys=("from", "value"))

    clips = (
        {"type": "audio", "audio": "a.wav"},
        {"type": "audio_url", "audio_url": {"url": "b.wav"}},
    )

    def inline(form):
        asked = " or ".join(map(form.format, SECONDS)) + "?"
        return [
            {"messages": said(*one)} for one in ([SYSTEM, ("user", asked), *LATER[1:]], WRITTEN)
        ]

    names = {seconds: name for name, seconds in SECONDS.items()}
    parts = [clips[0], text(" o"), text("r "), clips[1], text("?")]
    return {
        "openai": [
            {"messages": said(("developer", SYSTEM[1]), ("user", parts), *LATER[1:])},
            {"messages": said(*WRITTEN)},
        ],
        "swift": [
            {"messages": said(SYSTEM, *marked), "audios": [*SECONDS]},
            {"messages": said(*WRITTEN), "audios": None},
        ],
        "sharegpt": [
            {"conversations": sharegpt(marked), "system": SYSTEM[1], "audios": [*SECONDS]},
            {"conversations": sharegpt(WRITTEN), "system": ""},
        ],
        "qwen": inline("<audio>{}</audio>"),
        "funasr": inline("<|startofspeech|>!{}<|endofspeech|>"),
        "nemo": [
            {
                "conversations": [
                    {"from": role.title(), "value": names.get(value, value)}
                    | {"type": "audio" if value in names else "text"}
                    for role, value in turns
                ]
            }
            for turns in (LONG, WRITTEN)
        ],
        "history": [
            {"query": "Why?", "response": CODE, "history": [[marked[0][1], "B"]]}
            | {"system": SYSTEM[1], "audios": [*SECONDS]},
            {"query": CODE, "response": 4},
        ],
    }


@pytest.fixture
def read(tmp_path):
    """Through `prepare` and stage 2: each conversation, with seconds for clips; and the faults."""
    for name, seconds in SECONDS.items():
        save_wav(tmp_path / name, tone(seconds))

    def read(content, name="rows.jsonl"):
        if content is not None:
            write_files(tmp_path, {name: content})
        prepare(tmp_path / name, tmp_path / "data")
        (checked := tmp_path / "checked").mkdir(exist_ok=True)
        report = validate_dir(tmp_path / "data", checked)
        contents = dict(SortedTable(checked / "dialogue_text").rows())
        for key, clip in table(checked / "dialogue.scp.clips").items():
            first, last, rate = map(int, clip.split()[1:])
            contents[key] = (last - first) / rate
        found = [
            [(word.split(":")[0], contents[f"{key}#{n}"]) for n, word in enumerate(line.split())]
            for key, line in table(checked / "dialogue").items()
        ]
        return sorted(found, key=len, reverse=True), [one.reason for one in report.rejected]

    return read


@pytest.fixture
def choose():
    default = CHOSEN_COLUMNS.get()
    yield lambda option: CHOSEN_COLUMNS.set(ChosenColumns([option]))
    CHOSEN_COLUMNS.set(default)


@pytest.mark.parametrize("style", styles())
def test_each_style_gives_the_same_turns_with_their_whitespace(read, tmp_path, style):
    rows = [row | {"kind": kind} for row, kind in zip(styles()[style], "ab", strict=True)]
    assert read(json_lines(rows)) == ([LONG, WRITTEN], [])
    assert [*table(tmp_path / "checked/utt2kind").values()] == ["a", "b"]
    assert read(json.dumps(rows, indent=1), "rows.json") == ([LONG, WRITTEN], [])


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ({"offset": 0.125, "duration": 0.25}, 0.25),
        ({"offset": 0, "duration": 0.125}, 0.125),
        ({"offset": 0.125}, 0.375),
        ({"offset": 0.0, "duration": None}, 0.5),
    ],
)
def test_a_turn_with_an_offset_is_a_part_of_its_recording(read, times, seconds):
    clip = {"from": "User", "type": "audio", "value": "b.wav"} | times
    row = {"conversations": [clip, {"from": "Assistant", "type": "text", "value": "Yes"}]}
    assert read(json_lines([row])) == ([[("user", seconds), ("assistant", "Yes")]], [])


@pytest.mark.parametrize(
    ("part", "row"),
    [
        ({"audio": "b.wav", "audio_start": 0.25, "audio_end": 0.375}, {}),
        ({"audio": "b.wav", "audio_end": 0.125}, {}),
        ({}, {"audio": "b.wav", "offset": 0, "duration": 0.125}),
        ({}, {"audios": ["b.wav"], "start_ms": 250, "end_ms": 375}),
    ],
)
def test_times_beside_a_clip_choose_a_part(read, part, row):
    row |= {"messages": said(("user", [{"type": "audio"} | part]), ("assistant", "Yes"))}
    assert read(json_lines([row])) == ([[("user", 0.125), ("assistant", "Yes")]], [])


def test_a_context_that_is_not_asked_stays_a_table(read, tmp_path):
    row = {"audios": ["a.wav"], "question": "Who?", "context": "Ann sang.", "answer": "Ann"}
    read(json_lines([row]))
    assert [*table(tmp_path / "data/text.context").values()] == ["Ann sang."]


def test_a_request_with_times_is_refused_rather_than_heard_whole():
    with pytest.raises(UserError, match="cut the clip"):
        parse_messages(said(("user", [{"type": "audio", "audio": "a.wav", "audio_start": 1}])))


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"instruction": "Who?", "context": "Ann sang."}, [("user", "Who?\nAnn sang.")]),
        ({"instruction": "Be brief.", "question": "Who?"}, [("user", "Be brief.\nWho?")]),
        ({"instruction": "Who?", "input": float("nan")}, [("user", "Who?")]),
        ({"instruction": "Who?", "question": "Who?"}, [("user", "Who?")]),
        ({"system_prompt": "Be brief.", "question": "Who?"}, [SYSTEM, ("user", "Who?")]),
        ({"audio_filepath": "a.wav", "context": "Who?"}, [("user", 0.25), ("user", "Who?")]),
        (
            {"audio": "a.wav", "question": "Who?", "context": "Ann sang."},
            [("user", 0.25), ("user", "Who?")],
        ),
    ],
)
@pytest.mark.parametrize("answer", ["answer", "completion"])
def test_every_part_of_a_prompt_is_asked(read, row, turns, answer):
    assert read(json_lines([row | {answer: "Ann"}])) == ([[*turns, ("assistant", "Ann")]], [])


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"choices": ["Ann's", "Bob"], "answer": "Bob"}, "\nAnn's\nBob"),
        ({"Options": ["Ann", "Bob"], "answer": "B"}, "\nA. Ann\nB. Bob"),
        ({"choices": ["(A) Ann", "(B) Bob"], "answer": "(B)"}, "\n(A) Ann\n(B) Bob"),
        ({"choices": {"A": "Ann", "B": "Bob"}, "answer": "b"}, "\nA. Ann\nB. Bob"),
        ({"choice_b": "Bob", "choice_a": "Ann", "choice_c": None, "answer": "Bob"}, "\nAnn\nBob"),
        (
            {"choices": {"text": ["Ann", "Bob"], "label": [*"AB"]}, "answer": "B"},
            "\nA. Ann\nB. Bob",
        ),
        ({"choices": ["C", "A"], "answer": "A"}, "\nC\nA"),
        ({"choices": [2, 0], "answer": 0}, "\n2\n0"),
        ({"choices": "Ann | Bob", "answer": "Bob"}, "\nAnn | Bob"),
        ({"choices": ["Cy", "Di"], "answer": "Di"}, ""),
        ({"choices": ["Di", "Cy"], "answer": "B"}, "\nA. Di\nB. Cy"),
        ({"choices": [], "answer": "Bob"}, ""),
        ({"choices": [], "answer": 1}, ""),
    ],
)
@pytest.mark.parametrize("manner", ["audio.jsonl", "audios.jsonl", "audio.csv", "audio.parquet"])
def test_choices_follow_their_question(read, tmp_path, fields, shown, manner):
    clip = {"audios": ["a.wav"]} if manner == "audios.jsonl" else {"audio": "a.wav"}
    row = clip | {"question": "Cy, Di or who?"} | fields
    if manner.endswith(".parquet"):
        write_parquet(tmp_path / manner, [row])
    elif manner.endswith(".csv"):
        with (tmp_path / manner).open("w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    turns = [("user", 0.25), ("user", row["question"] + shown), ("assistant", str(row["answer"]))]
    assert read(json_lines([row]) if "jsonl" in manner else None, manner) == ([turns], [])


@pytest.mark.parametrize(("asked", "answer"), [("(A) Ann (B) Bob", "B"), ("1. Ann 2. Bob", "2")])
def test_choices_that_the_question_marks_are_not_repeated(read, asked, answer):
    row = {"question": asked, "choices": ["Ann", "Bob"], "answer": answer}
    assert read(json_lines([row])) == ([[("user", asked), ("assistant", answer)]], [])


@pytest.mark.parametrize("asked", ["Who?", "Ann or Bob?"])
def test_an_answer_that_counts_the_choices_is_listed(read, asked):
    rows = [{"question": asked, "choices": ["Ann", "Bob"], "answer": one} for one in ("Ann", 1)]
    found, (reason,) = read(json_lines(rows))
    assert len(found) == 1 and "is a number, and none of the choices" in reason


@pytest.mark.parametrize("wrap", [lambda row: row, lambda row: {"conversations": [row]}])
def test_a_file_may_hold_only_one_conversation(read, wrap):
    assert read(json.dumps(wrap({"messages": said(*WRITTEN)}))) == ([WRITTEN], [])


def write_parquet(path, rows, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)


def embedded(path):
    return {"bytes": path.read_bytes(), "path": "elsewhere.wav"}


CLIPS = {
    "named": lambda path: path.name,
    "embedded": embedded,
    "bare": lambda path: path.read_bytes(),
    "outside": lambda path: {"bytes": None, "path": path.name},
    "decoded": lambda path: {"array": tone(SECONDS[path.name]).tolist(), "sampling_rate": 8000},
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("style", ["swift", "sharegpt", "parts"])
def test_parquet_gives_the_same_turns_however_it_holds_the_clips(read, tmp_path, style, clip):
    a, b = clips = [CLIPS[clip](tmp_path / name) for name in SECONDS]
    if style == "parts":
        parts = [{"audio": a}, {"text": " or "}, {"audio": b}, {"text": "?"}]
        long, written = ([(role, [{"text": x}]) for role, x in one] for one in (LATER[1:], WRITTEN))
        first = said(("system", [{"text": SYSTEM[1]}]), ("user", parts), *long)
        rows = [{"messages": first}, {"messages": said(*written)}]
    else:
        rows = styles()[style]
        rows[0]["audios"] = clips
    write_parquet(tmp_path / "a.parquet", [{"source": "web"} | row for row in rows])
    assert read(None, "a.parquet") == ([LONG, WRITTEN], [])
    assert [*table(tmp_path / "checked/utt2dialogue_source").values()] == ["web", "web"]
    assert "base64" not in (tmp_path / "data/dialogue.jsonl").read_text()


WHO, HEARD = said(("user", "<audio>Who?"), ("assistant", "B")), [("user", "Who?"), LATER[1]]


@pytest.mark.parametrize("clip", CLIPS)
def test_a_parquet_row_may_have_one_clip_or_none(read, tmp_path, clip):
    rows = [
        {"audio": CLIPS[clip](tmp_path / "b.wav"), "messages": WHO},
        {"audio": None, "messages": said(*WRITTEN)},
        {"audio": None, "messages": WHO},
    ]
    write_parquet(tmp_path / "a.parquet", rows)
    found, (reason,) = read(None, "a.parquet")
    assert found == [[("user", 0.5), *HEARD], WRITTEN]
    assert "do not match" in reason and "a.parquet:3" in reason


@pytest.mark.parametrize("stored", ["content", "message", "whole", "text", "by key"])
def test_messages_may_be_stored_as_json_or_by_key(read, tmp_path, stored):
    messages, string = said(("user", [text(CODE)]), ("assistant", "4")), pyarrow.string()
    turn = [("role", string), ("content", string)], [("role", string), ("content", pyarrow.json_())]
    cell, plain, kind = {
        "content": (
            [one | {"content": json.dumps(one["content"])} for one in messages],
            *(pyarrow.list_(pyarrow.struct(fields)) for fields in turn),
        ),
        "message": ([*map(json.dumps, messages)], None, pyarrow.list_(pyarrow.json_())),
        "whole": (json.dumps(messages), None, pyarrow.json_()),
        "text": (json.dumps(messages), None, None),
        "by key": ({"role": ["user", "assistant"], "content": [CODE, "4"]}, None, None),
    }[stored]
    column = pyarrow.array([cell, None], plain)
    rows = pyarrow.table({"messages": column.cast(kind or column.type)})
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet")
    found, (reason,) = read(None, "a.parquet")
    assert found == [WRITTEN] and 'no list of "messages" [a.parquet:2]' in reason


def test_a_second_audio_column_is_no_clip_of_the_conversation(read, tmp_path):
    a, b = (embedded(tmp_path / name) for name in SECONDS)
    write_parquet(tmp_path / "a.parquet", [{"reply": a, "audio": b, "messages": WHO}])
    assert read(None, "a.parquet") == ([[("user", 0.5), *HEARD]], [])
    assert len(table(tmp_path / "checked/reply.scp")) == 1


def test_parquet_shards_of_questions_without_clips_are_one_set(read, tmp_path):
    (tmp_path / "set").mkdir()
    for number in range(2):
        rows = [{"instruction": CODE, "input": "", "output": 4, "text": "both"}]
        write_parquet(tmp_path / f"set/train-{number}-of-2.parquet", rows)
    assert read(None, "set") == ([WRITTEN, WRITTEN], [])


def test_damage_to_a_parquet_file_of_conversations_is_listed(read, tmp_path):
    rows = [{"messages": WHO, "audios": [embedded(tmp_path / name)]} for name in SECONDS]
    write_parquet(path := tmp_path / "a.parquet", rows, row_group_size=1)
    start = pyarrow.parquet.read_metadata(path).row_group(0).column(0).dictionary_page_offset
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 20)
    found, (reason,) = read(None, "a.parquet")
    assert found == [[("user", 0.5), *HEARD]] and "lost: 1 of its 2 rows" in reason


def test_a_webdataset_sample_may_be_a_conversation_about_its_clip(read, tmp_path):
    import webdataset

    with webdataset.TarWriter(str(tmp_path / "a.tar")) as tar:
        wav = (tmp_path / "b.wav").read_bytes()
        tar.write({"__key__": "cut", "wav": wav, "json": b'{"messages": ['})
        tar.write({"__key__": "one", "wav": wav, "json": {"messages": WHO, "audios": ["a.wav"]}})
        tar.write({"__key__": "none", "json": {"messages": said(*WRITTEN)}})
        tar.write({"__key__": "two", "q.wav": wav, "a.wav": wav, "json": {"messages": WHO}})
    found, (reason, *of_two) = read(None, "a.tar")
    assert found == [[("user", 0.5), *HEARD], WRITTEN] and "cut.json" in reason
    assert ["several clips" in one for one in of_two] == [True, True]
    assert list(table(tmp_path / "checked/dialogue")) == ["none", "one"]


@pytest.mark.parametrize("other", ["audio", "source", "id"])
def test_a_csv_of_messages_is_told_how_to_be_saved(read, other):
    with pytest.raises(UserError, match=r"a\.csv:1: .*JSON lines or Parquet"):
        read(f'{other},messages\na.wav,"[[1]]"\n', "a.csv")


@pytest.mark.parametrize("first", [{"messages": None}, {"audios": ["a.wav"]}])
def test_a_first_row_without_messages_is_listed_like_any_other(read, first):
    found, (reason,) = read(json_lines([first, {"messages": said(*WRITTEN)}]))
    assert found == [WRITTEN] and 'no list of "messages" [rows.jsonl:1]' in reason


def test_messages_beside_a_clips_transcript_are_no_conversation(tmp_path):
    clip = embedded(save_wav(tmp_path / "a.wav", tone(0.25)))
    write_parquet(tmp_path / "a.parquet", [{"audio": clip, "text": "yes", "messages": WHO}])
    prepare(tmp_path / "a.parquet", tmp_path / "data")
    assert table(tmp_path / "data/text") == {"elsewhere": "yes"}
    assert not (tmp_path / "data/dialogue.jsonl").exists()


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_rows_of_a_question_and_its_answer_are_conversations_and_tables(read, tmp_path, name):
    rows = [
        {"audio": "", "question": "What is two\nand two?", "answer": "4"},
        {"audio": "a.wav", "question": "Who is it that speaks?", "answer": "It is Ann."},
        {"audio": "a.wav", "question": "Is <audio> loud?", "answer": "No, it is not."},
    ]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    found, faults = read(json_lines(rows) if name == "rows.jsonl" else None, name)
    assert not faults and found == [
        [("user", "Is "), ("user", 0.25), ("user", " loud?"), ("assistant", "No, it is not.")],
        [("user", 0.25), ("user", "Who is it that speaks?"), ("assistant", "It is Ann.")],
        [("user", "What is two\nand two?"), ("assistant", "4")],
    ]
    assert len(table(tmp_path / "checked/wav.scp")) == 2
    assert {*table(tmp_path / "checked/utt2dur").values()} == {"0.250000"}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"audio_id": "b.wav", "question": "Who?", "answer": "B"},
        {"audio_id": ["b.wav"], "question": "Who?", "answer": "B"},
        {"audio_id": "b.wav", "messages": WHO},
    ],
)
def test_the_clip_may_be_in_a_column_that_the_user_names(read, tmp_path, choose, row, name):
    write_parquet(tmp_path / "rows.parquet", [row])
    write_files(tmp_path, {"rows.jsonl": json_lines([row])})
    choose("audio=audio_id")
    assert read(None, name) == ([[("user", 0.5), *HEARD]], [])


@pytest.mark.parametrize("row", [{"query": CODE, "response": "4"}, {"messages": said(*WRITTEN)}])
@pytest.mark.parametrize("clip", ["b.wav", ["b.wav"], {"path": "b.wav"}])
def test_a_question_does_not_lose_its_clip_to_a_column_of_another_name(read, choose, row, clip):
    content = json_lines([row, row | {"speech": clip}])
    with pytest.raises(UserError, match=r"rows\.jsonl:2: 'speech' .* `--column audio=speech`"):
        read(content)
    choose("other=speech")
    assert read(content) == ([WRITTEN, WRITTEN], [])


def test_a_clip_may_be_in_the_row_itself(read, tmp_path):
    def row(content):
        data = base64.b64encode(content).decode()
        clip = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
        return {"messages": said(("user", [clip]), ("assistant", "Yes"))}

    found, [fault] = read(json_lines(map(row, [(tmp_path / "b.wav").read_bytes(), b"no" * 9999])))
    assert found == [[("user", 0.5), ("assistant", "Yes")]]
    assert "base64" in fault and len(fault) < 300


def test_a_faulty_row_is_listed_with_its_line(read):
    heard = said(("user", "<audio>?"), ("assistant", "Yes"))
    plain, clip = said(*WRITTEN), {"role": "user", "content": "a.wav"}
    faulty = {
        "do not match (1 <audio> for 0": {"messages": heard},
        "do not match (1 <audio> for 2": {"messages": heard, "audios": [*SECONDS]},
        "do not match (0 <audio> for 1": {"messages": said(*WRITTEN), "audios": ["a.wav"]},
        "role is unknown ('robot'": {"messages": said(("robot", "Hi"), *WRITTEN)},
        "has no answer": {"messages": said(SYSTEM, WRITTEN[0])},
        "no answer (add": {"messages": said(WRITTEN[0], ("assistant", " "))},
        "not supported ('image'": {"messages": said(("user", [{"type": "image"}]), WRITTEN[1])},
        "remove `images`": {"messages": said(*WRITTEN), "images": ["a.png"]},
        "beside its content ('wav'": {"messages": [one | {"wav": "a.wav"} for one in plain]},
        "not in seconds (offset": {"messages": [clip | {"type": "audio", "offset": "x"}, plain[1]]},
        "not in seconds, such": {"messages": heard, "audio": "a.wav", "start": "x", "end": 1},
        "to be skipped": {"messages": plain, "custom": {"_skipme": True}},
        "not supported ('video'": {"messages": [clip | {"message_type": "video"}, plain[1]]},
        "commands are run only": {"messages": heard, "audios": ["touch ran |"]},
    }
    rows = [{"messages": said(*WRITTEN)}, *faulty.values()]
    listed = "[\n\n" + ",\n\n".join(map(json.dumps, rows)) + "]"
    for content, name, step in (json_lines(rows), "rows.jsonl", 1), (listed, "rows.json", 2):
        found, faults = read(content, name)
        assert found == [WRITTEN]
        for number, (cause, fault) in enumerate(zip(faulty, faults, strict=True), 2):
            assert cause in fault and fault.endswith(f"[{name}:{step * number + step - 1}]")


def test_a_request_has_no_marks_and_names_its_clips_as_it_likes():
    clip = [0.0], 8000
    messages = said(("user", "<audio>"), ("user", [{"type": "audio", "audio": clip}]))
    assert parse_messages(messages) == [("user", "text", "<audio>"), ("user", "audio", clip)]
    for words in "<audio>a.wav</audio>", "<|startofspeech|>!a.wav<|endofspeech|>":
        assert parse_messages(said(("user", words))) == [("user", "text", words)]
    with pytest.raises(UserError, match="not base64"):
        parse_messages(said(("user", [{"type": "input_audio", "input_audio": {"data": "/a.wav"}}])))


@pytest.mark.parametrize(
    ("name", "bad", "good", "cause"),
    [
        ("kto_tag", False, True, "marks its answer as bad"),
        ("label", False, 0, "marks its answer as bad"),
        ("_skipme", "noise", 0, "to be skipped"),
    ],
)
def test_a_conversation_that_is_marked_as_bad_is_not_learnt(read, name, bad, good, cause):
    answers = {"Bob": bad, "Ann": good}
    rows = [
        {"messages": said(("user", "Who?"), ("assistant", one)), name: mark}
        for one, mark in answers.items()
    ]
    found, (reason,) = read(json_lines(rows))
    assert found == [[("user", "Who?"), ("assistant", "Ann")]] and cause in reason


@pytest.mark.parametrize("name", ["input", "instruction", "output"])
def test_a_clips_path_is_not_learnt_as_text(read, name):
    row = {"instruction": "Name it", "input": "", "output": "It is a.wav"}
    found, (reason,) = read(json_lines([row, row | {name: "a.wav"}]))
    assert len(found) == 1 and "a clip's path would be taken for" in reason


@pytest.mark.parametrize("name", ["audio2", "audio_b", "wav_path_2"])
def test_a_question_is_about_each_numbered_clip_of_its_row(read, choose, tmp_path, name):
    row = {name: "b.wav", "audio": "a.wav", "question": "Same?", "answer": "No"}
    turns = [("user", 0.25), ("user", 0.5), ("user", "Same?"), ("assistant", "No")]
    assert read(json_lines([row])) == ([turns], [])
    assert read(f"{','.join(row)}\n{','.join(row.values())}\n", "rows.csv") == ([turns], [])
    clips = {key: embedded(tmp_path / row[key]) for key in (name, "audio")}
    write_parquet(tmp_path / "rows.parquet", [row | clips])
    assert read(None, "rows.parquet") == ([turns], [])
    choose(f"other={name}")
    assert read(json_lines([row])) == ([[turns[0], *turns[2:]]], [])


@pytest.mark.parametrize("clip", [{"audio": "a.wav"}, {"audios": ["a.wav"]}])
def test_a_list_of_answers_is_not_learnt_as_json(read, clip):
    answers = ["Ann"], '["Ann", "Bob"]', ["Ann", "Anne"]
    rows = [clip | {"question": f"Who {n}?", "answer": one} for n, one in enumerate(answers)]
    found, [fault] = read(json_lines(rows))
    assert sorted(turns[-1][1] for turns in found) == ["Ann", '["Ann", "Bob"]']
    assert "is not text (['Ann', 'Anne']" in fault and "[rows.jsonl:3]" in fault
