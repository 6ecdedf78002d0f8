from dataclasses import replace

import numpy as np
import pytest

from speechlm.config import load_config
from speechlm.errors import UserError
from speechlm.sequence.builder import Segment, build_example, build_prompt
from speechlm.sequence.delay import apply_delay, stream_delays, undo_delay
from speechlm.sequence.task import resolve_task
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.base import TokenSpace

SPACES = {
    "text": TokenSpace(modality="text", streams=1, codebook_size=5),
    "audio": TokenSpace(modality="audio", streams=3, codebook_size=4),
}


@pytest.mark.parametrize("frames", [0, 1, 7])
@pytest.mark.parametrize(("pattern", "streams"), [("delay", 1), ("delay", 4), ("parallel", 3)])
def test_delay_moves_each_stream_and_loses_no_token(frames, pattern, streams):
    tokens = np.arange(frames * streams).reshape(frames, streams)
    delays = stream_delays(pattern, streams)
    cells = apply_delay(tokens, delays, end=99)
    for stream, column in enumerate(cells.T.tolist()):
        lead = [-1] * (stream if pattern == "delay" else 0)
        expected = lead + tokens[:, stream].tolist() + [99] * (stream == 0)
        assert column == expected + [-1] * (len(column) - len(expected))
    assert undo_delay(cells, delays, frames).tolist() == tokens.tolist()


def test_ids_are_distinct_and_do_not_follow_the_order_of_keys():
    forward = Vocabulary(["a", "b"], SPACES, ["text"], "delay")
    backward = Vocabulary(["b", "a"], dict(reversed(SPACES.items())), ["text"], "delay")
    assert forward.blocks == backward.blocks
    assert [n for block in forward.blocks.values() for n in block] == list(range(forward.size))
    every_token = np.arange(5)[:, None].repeat(3, axis=1)
    ids = forward.rows("audio", every_token)
    assert sorted(ids.ravel()) == list(forward.blocks["tokens:audio"])


def test_only_the_assistants_turns_are_targets_and_each_is_predicted_one_row_ahead():
    vocabulary = Vocabulary(["chat"], SPACES, ["text"], "delay")
    turns = [
        ("system", [1]),
        ("user", [2, 3]),
        ("assistant", [4]),
        ("user", [1]),
        ("assistant", [2]),
    ]
    segments = [Segment("text", role, np.array(words)[:, None]) for role, words in turns]
    example = build_example(vocabulary, "chat", segments)
    rows = np.concatenate(example.blocks)[:, 0].tolist()
    assert [(t.first_row, t.cells[:, 0].tolist()) for t in example.targets] == [
        (6, [4, 5]),
        (11, [2, 5]),
    ]
    assert rows[7] - vocabulary.blocks["tokens:text"].start == 4 and len(rows) == 13
    prompt = build_prompt(vocabulary, "chat", segments[:-1], "text")
    assert np.concatenate(prompt.blocks)[:, 0].tolist() == rows[:12]


def test_each_row_of_an_aligned_target_holds_the_input_of_the_frame_that_it_predicts():
    slow = TokenSpace(modality="audio", streams=1, codebook_size=9, frame_rate=25)
    spaces = {"slow": slow, "fast": replace(slow, frame_rate=50)}
    vocabulary = Vocabulary(["se"], spaces, ["fast"], "delay", aligned=["se"])
    heard = Segment("slow", "user", np.array([[3], [4], [5]]))
    example = build_example(
        vocabulary, "se", [heard, Segment("fast", "assistant", np.ones((6, 1), int))]
    )
    added_ids = np.concatenate(example.blocks[-2:])[:, 1]
    start = vocabulary.blocks["tokens:slow"].start
    assert added_ids.tolist() == [start + token for token in (3, 3, 4, 4, 5, 5)] + [0]


KMEANS = "audio: {type: encoder_kmeans, deduplicate: true}, audio_output: {type: dmel}"


@pytest.mark.parametrize(
    ("task", "settings", "tokenizers", "message"),
    [
        ("asr", "conditions: [dialogue.jsonl]", "", "must be the task's only file"),
        ("asr", "targets: [{file: text, tokenizer: txet}]", "", "Did you mean 'text'"),
        ("asr", "paced: true", "", "paced needs the tokenizer `text`, and then audio"),
        ("tts", "instruction: Say", "", "takes no instruction"),
        ("se", "", KMEANS, "turn `deduplicate` off"),
        ("se", "", "audio: {type: log_mel}, audio_output: {type: dmel}", "not continuous features"),
    ],
)
def test_a_task_whose_parts_do_not_fit_is_refused(tmp_path, task, settings, tokenizers, message):
    lines = f"data: {{mix: [{task}]}}", f"tasks: {{{task}: {{{settings}}}}}"
    (path := tmp_path / "config.yaml").write_text(
        "\n".join([*lines, f"tokenizers: {{{tokenizers}}}"])
    )
    with pytest.raises(UserError, match=f"tasks.{task}: .*{message}"):
        resolve_task(task, load_config(path))
