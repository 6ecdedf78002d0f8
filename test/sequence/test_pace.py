"""Each frame of speech is told the same about its text in training and in generation."""

from itertools import groupby

import numpy as np
import pytest

from speechlm.config import AugmentConfig, load_config
from speechlm.data.augment import mask_spans
from speechlm.errors import UserError
from speechlm.sequence.builder import Segment, build_example, build_prompt, hide_conditions
from speechlm.sequence.pace import expected_frames, fit_aligner, fit_pace, pace_rows
from speechlm.sequence.task import resolve_task
from speechlm.sequence.vocabulary import PAD, Pace, Vocabulary
from speechlm.tokenizers.base import TokenSpace

SPACES = {
    "text": TokenSpace(modality="text", streams=1, codebook_size=3),
    "label": TokenSpace(modality="label", streams=1, codebook_size=2),
    "audio": TokenSpace(modality="audio", streams=2, codebook_size=5),
}


def vocabulary(pace=None, spaces=SPACES):
    return Vocabulary(["tts"], spaces, ["audio"], "delay", paces=pace and {"tts": pace})


def example(voice, text, frames):
    return [
        Segment("label", "user", np.array([[voice]])),
        Segment("text", "user", np.array(text)[:, None]),
        Segment("audio", "assistant", np.zeros((frames, 2), np.int64)),
    ]


PACED = vocabulary(Pace([2.0, 4.0, 1.0, 2.0], 0.0, {}))


def test_each_token_is_due_for_its_share_of_the_frames():
    rows = pace_rows(PACED, "tts", np.array([1, 0, 0]), frames=16, rows=17)
    due, following = (
        rows[:, n] - PACED.blocks[f"pace:{b}"].start for n, b in enumerate(("due", "next"))
    )
    assert due.tolist() == [1] * 8 + [0] * 8 + [3]
    assert following.tolist() == [0] * 12 + [3] * 5
    phases = rows[:16, 2] - PACED.blocks["pace:phase"].start
    assert phases.tolist() == [*range(8), 1, 3, 5, 7, 1, 3, 5, 7] and rows[16, 2] == PAD


def test_generation_is_given_the_rows_that_training_was():
    segments = example(0, [1, 0, 2], 9)
    *_, marker, written = build_example(PACED, "tts", segments).blocks
    prompt = build_prompt(PACED, "tts", segments[:-1], "audio", frames=9)
    assert np.array_equal(prompt.blocks[-1], marker)
    assert np.array_equal(prompt.added_ids[: len(written)], written[:, -3:])


def test_hidden_conditions_tell_nothing_of_the_text():
    first, second = (hide_conditions(example(0, text, 9)) for text in ([1, 0, 2], [2, 2, 1]))
    blocks = (build_example(PACED, "tts", one).blocks for one in (first, second))
    assert all(np.array_equal(*pair) for pair in zip(*blocks, strict=True))


def test_the_durations_of_tokens_and_voices_are_found_and_stored():
    generator, usual, slowness = np.random.default_rng(0), np.array([10, 30, 20]), [1, 1.5]
    texts = [generator.integers(3, size=generator.integers(1, 6)) for _ in range(2000)]
    examples = [
        example(n % 2, text, round(slowness[n % 2] * (4 + usual[text].sum())))
        for n, text in enumerate(texts)
    ]
    stored = Vocabulary.from_plain(vocabulary(fit_pace(vocabulary(), examples)).to_plain())
    for voice, text, frames in [(0, [0, 0], 24), (1, [1, 1, 2, 0], 141)]:
        found = expected_frames(stored, "tts", example(voice, text, 1)[:-1])
        assert found == pytest.approx(frames, rel=0.05)


def spoken(text, durations):
    """Each token sounds as its own code, with pauses of two frames around it, or of five first."""
    segments = example(0, text, 5 + sum(durations))
    sounds = (
        [token] * (frames - 2) + [4, 4] for token, frames in zip(text, durations, strict=True)
    )
    segments[-1].tokens[:, 0] = np.concatenate([[4] * 5, *sounds])
    return segments


@pytest.fixture(scope="module", params=[None, np.eye(5)[None]], ids=["codes", "vectors"])
def aligning(request):
    generator = np.random.default_rng(0)
    texts = [generator.integers(3, size=generator.integers(1, 5)) for _ in range(300)]
    examples = [spoken(text, generator.integers(6, 15, len(text))) for text in texts]
    return aligned_vocabulary(examples, request.param)


def aligned_vocabulary(examples, vectors=None, spaces=SPACES):
    unpaced = vocabulary(spaces=spaces)
    aligner, pace = fit_aligner(unpaced, fit_pace(unpaced, examples), examples, vectors)
    fitted = vocabulary(pace, spaces)
    fitted.aligners["tts"] = aligner
    return fitted


def due_in_training(vocabulary, segments):
    *_, marker, written = build_example(vocabulary, "tts", segments).blocks
    return np.append(marker[:, -4], written[:, -4]) - vocabulary.blocks["pace:due"].start


def test_forced_alignment_finds_where_each_token_is_said(aligning):
    due = due_in_training(aligning, spoken([1, 0, 0, 2], [14, 14, 6, 7]))
    pause = [3, 3]
    words = [1] * 12 + pause + [0] * 12 + pause + [0] * 4 + pause + [2] * 5 + pause
    said = np.array([3] * 5 + words + [3])
    # A token's first and last states may take the frame beside it.
    assert due[:47][said != 3].tolist() == said[said != 3].tolist()
    assert due[:4].tolist() == [3] * 4 and due[45] == 3


def test_an_aligned_model_is_given_the_usual_pauses_to_speak(aligning):
    stored, conditions = Vocabulary.from_plain(aligning.to_plain()), example(0, [1, 0], 1)[:-1]
    frames = expected_frames(stored, "tts", conditions)
    rows = pace_rows(stored, "tts", np.array([1, 0]), frames, frames)
    due, following = (
        (rows[:, n] - stored.blocks[f"pace:{b}"].start).tolist()
        for n, b in enumerate(("due", "next"))
    )
    runs = [(key, len([*run])) for key, run in groupby(zip(due, following, strict=True))]
    assert [key for key, _ in runs] == [(3, 1), (1, 0), (3, 0), (0, 3), (3, 3)]
    assert [length for _, length in runs] == pytest.approx([3.5, 8, 2, 8, 3.5], abs=1)
    assert "pause" not in PACED.to_plain()["paces"]["tts"]


def test_each_sound_of_a_token_has_its_own_states_and_gets_its_usual_time():
    """In dMel, where the first channel tells nothing. A burst of 2 frames, then a vowel of 12."""
    spaces = SPACES | {
        "audio": TokenSpace(modality="audio", streams=3, codebook_size=9, channels=3)
    }
    silence, burst, vowel, generator = [1, 0, 0], [1, 3, 8], [1, 8, 4], np.random.default_rng(0)
    examples = []
    for frames in generator.integers(6, 19, 200):
        sounds = np.repeat([silence, burst, vowel, silence], [3, 2, frames, 3], axis=0)
        examples.append([*example(0, [1], 1)[:-1], Segment("audio", "assistant", sounds)])
    fitted = aligned_vocabulary(examples, spaces=spaces)
    heard = {}
    for *_, (_, _, sounds, _) in examples:
        states = pace_rows(fitted, "tts", np.array([1]), len(sounds), len(sounds), sounds)[:, 3]
        for state, sound in zip(states, sounds.tolist(), strict=True):
            assert heard.setdefault(state, sound) == sound
    stored = Vocabulary.from_plain(fitted.to_plain())
    frames = expected_frames(stored, "tts", examples[0][:-1])
    said = [heard[state] for state in pace_rows(stored, "tts", np.array([1]), frames, frames)[:, 3]]
    runs = [(sound, len([*run])) for sound, run in groupby(said)]
    assert runs == [(silence, 3), (burst, 2), (vowel, 12), (silence, 3)]


def test_speech_too_short_to_align_keeps_the_estimate(aligning):
    segments = example(0, [1, 0, 2], 3)
    assert due_in_training(aligning, segments)[:4].tolist() == [1, 0, 2, 3]


def test_forced_alignment_tells_nothing_of_a_hidden_text(aligning):
    segments = hide_conditions(spoken([1, 0], [14, 6]))
    stored = Vocabulary.from_plain(aligning.to_plain())
    blocks = (build_example(one, "tts", segments).blocks for one in (aligning, stored))
    assert all(np.array_equal(*pair) for pair in zip(*blocks, strict=True))


def test_without_autoregression_the_speech_is_only_a_label_and_the_pace_is_never_masked():
    direct = Vocabulary(
        ["tts"],
        SPACES,
        ["audio"],
        "parallel",
        paces=PACED.paces,
        non_autoregressive={"tts": "audio"},
    )
    first, second = example(0, [1, 0], 9), example(0, [1, 0], 9)
    second[-1].tokens[:] = 3
    one, other = (build_example(direct, "tts", segments) for segments in (first, second))
    other = mask_spans(other, AugmentConfig(span_mask=0.5), np.random.default_rng(0))
    assert all(np.array_equal(*pair) for pair in zip(one.blocks, other.blocks, strict=True))
    assert other.targets[0].cells[:9].tolist() == [[3, 3]] * 9


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("paced: false, forced_alignment: true", "forced_alignment is for a task that is paced"),
        ("paced: false, autoregressive: false", "`autoregressive: false` is for a task that is"),
        ("autoregressive: false", "Set model.stream_pattern to parallel"),
    ],
)
def test_a_setting_is_refused_where_it_cannot_work(tmp_path, task, message):
    (path := tmp_path / "config.yaml").write_text(
        f"data: {{mix: [tts]}}\ntasks: {{tts: {{{task}}}}}"
    )
    with pytest.raises(UserError, match=f"tasks.tts: .*{message}"):
        resolve_task("tts", load_config(path))
