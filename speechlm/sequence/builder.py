"""An example as rows of ids: `<task> <user> condition ... <assistant> target <end> ...`.

Training and inference both build their sequences here.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from speechlm.sequence.delay import EMPTY, apply_delay, extra_rows, stream_delays
from speechlm.sequence.pace import pace_rows, text_and_voice
from speechlm.sequence.task import ASSISTANT
from speechlm.sequence.vocabulary import PAD, Vocabulary


class Times(NamedTuple):
    """When each token of a streaming task's text is said, in frames of the audio before it."""

    bounds: np.ndarray
    """(tokens, 2): the start and the end of its word."""
    is_last: np.ndarray
    """Whether it ends its word."""
    delay: int
    """How far the text runs behind."""


class Segment(NamedTuple):
    tokenizer: str
    role: str
    tokens: np.ndarray
    """(frames, streams). In a condition, `hidden_value` hides a token."""
    times: Times | None = None


class Target(NamedTuple):
    tokenizer: str
    first_row: int
    """The row whose output predicts `cells[0]`."""
    cells: np.ndarray
    """(rows, streams) labels, EMPTY where there is no loss."""
    auxiliary_weight: float | None = None
    """If set, it is weighted so, and logged apart."""


class Features(NamedTuple):
    tokenizer: str
    first_row: int | None
    """None if they go to an encoder of their own, and take no rows."""
    values: np.ndarray


class Transcript(NamedTuple):
    """What a second head is to read from the rows that are heard: CTC's text, or their marks."""

    classes: np.ndarray
    weight: float


class TokenSequence(NamedTuple):
    blocks: list[np.ndarray]
    """Runs of (rows, width) ids. The model sums the embeddings of each row."""
    targets: list[Target]
    added_ids: np.ndarray | None = None
    """In the prompt of an aligned or paced task, the ids to add to each row still to come."""
    features: tuple[Features, ...] = ()
    prefix: int = 0
    """The rows before the assistant first speaks."""
    heard: range = range(0)
    """The rows of the last audio among them."""
    transcript: Transcript | None = None
    autoregressive: bool = True
    """Otherwise the rows of the last target hold the added ids alone, and not its tokens."""
    voice: np.ndarray | None = None
    """(frames, channels) from -0.5 to 0.5: the levels of a prompt whose voice is to be copied."""

    @property
    def length(self) -> int:
        return sum(map(len, self.blocks))


def build_example(vocabulary: Vocabulary, task: str, segments: Sequence[Segment]) -> TokenSequence:
    """The last segment is a target. Its final row is only ever predicted, so it is no input."""
    *blocks, marker, written = (sequence := _lay_out(vocabulary, task, segments)).blocks
    last = [marker, written[:-1]]
    added_ids = None
    if task in vocabulary.aligned and len(segments) > 1:
        added_ids = _aligned_ids(vocabulary, segments[-2], segments[-1].tokenizer, len(written))
    elif task in vocabulary.paces and len(segments) > 1:
        text, speech = text_and_voice(vocabulary, segments[:-1])[0], segments[-1].tokens
        added_ids = pace_rows(vocabulary, task, text, len(speech), len(written), speech)
    if added_ids is not None:
        if not sequence.autoregressive:
            last[1] = written[:-1, :0]
        last = [np.hstack(pair) for pair in zip(last, np.split(added_ids, [1]), strict=True)]
    return sequence._replace(blocks=[*blocks, *last])


def build_prompt(
    vocabulary: Vocabulary, task: str, segments: Sequence[Segment], tokenizer: str, frames: int = 0
) -> TokenSequence:
    """All that comes before a target in `tokenizer`. A paced one is to last `frames`."""
    sequence = _lay_out(vocabulary, task, segments)._replace(targets=[])
    marker = vocabulary.marker_row(ASSISTANT, tokenizer)
    extra = extra_rows(vocabulary.delays[tokenizer])
    if task in vocabulary.aligned and segments:  # With none, it is only being measured.
        rows = aligned_frames(vocabulary, segments[-1], tokenizer) + extra
        added_ids = _aligned_ids(vocabulary, segments[-1], tokenizer, rows)
    elif frames:
        # Past the end every row is the same, and the last stands for them.
        text = text_and_voice(vocabulary, segments)[0]
        added_ids = pace_rows(vocabulary, task, text, frames, frames + 2)
    else:
        return sequence._replace(blocks=[*sequence.blocks, marker])
    blocks = [*sequence.blocks, np.hstack([marker, added_ids[:1]])]
    return sequence._replace(blocks=blocks, added_ids=added_ids[1:])


def aligned_frames(vocabulary: Vocabulary, source: Segment, tokenizer: str) -> int:
    """The frames of `tokenizer` that last as long as `source`."""
    return max(1, round(len(source.tokens) * vocabulary.rate_ratio(tokenizer, source.tokenizer)))


def _aligned_ids(vocabulary: Vocabulary, source: Segment, tokenizer: str, rows: int) -> np.ndarray:
    """For each row that predicts a target's frame, the ids of the input at the same moment.

    A small model takes very long to find that frame by attention alone.
    """
    moments = (np.arange(rows) + 0.5) * vocabulary.rate_ratio(source.tokenizer, tokenizer)
    frames = moments.astype(np.intp)[:, None]
    cells = source.tokens.take(frames[:, 0], axis=0, mode="clip")
    return vocabulary.rows(source.tokenizer, np.where(frames < len(source.tokens), cells, EMPTY))


def segment_overhead(role: str, streams: int, pattern: str) -> int:
    """Rows beyond its frames. An example's length is its segments' frames plus these."""
    return 1 + (extra_rows(stream_delays(pattern, streams)) if role == ASSISTANT else 0)


def hidden_value(tokens: np.ndarray) -> int:
    return 0 if tokens.dtype.kind == "f" else EMPTY


def hide_conditions(segments: Iterable[Segment], voice: str | None = None) -> list[Segment]:
    """The unconditional example that classifier-free guidance compares with.

    Given the tokenizer of a copied `voice`, only that is hidden, so guidance brings the voice out.
    """
    return [
        segment
        if segment.role == ASSISTANT or voice not in (None, segment.tokenizer)
        else segment._replace(tokens=np.full_like(segment.tokens, hidden_value(segment.tokens)))
        for segment in segments
    ]


def _lay_out(vocabulary: Vocabulary, task: str, segments: Iterable[Segment]) -> TokenSequence:
    blocks, targets, features = [vocabulary.task_row(task)], [], []
    row = prefix = 1
    heard, voice = range(0), None
    for tokenizer, role, cells, _ in segments:
        space = vocabulary.spaces[tokenizer]
        if role == ASSISTANT:
            cells = apply_delay(cells, vocabulary.delays[tokenizer], vocabulary.end(tokenizer))
            targets.append(Target(tokenizer, row, cells))
        elif tokenizer == vocabulary.copied_voices.get(task):
            levels = np.where(cells == EMPTY, 0, cells / (space.codebook_size - 1) - 0.5)
            voice = levels.astype(np.float32).reshape(-1, space.channels or space.streams)
        blocks.append(vocabulary.marker_row(role, tokenizer))
        if space.continuous:
            features.append(Features(tokenizer, row + 1, cells))
            blocks.append(np.full((len(cells), 1), PAD))
        else:
            blocks.append(vocabulary.rows(tokenizer, cells))
        row += 1 + len(cells)
        if not targets:
            prefix = row
            heard = range(row - len(cells), row) if space.modality == "audio" else heard
    sequence = TokenSequence(blocks, targets, None, tuple(features), prefix, heard, voice=voice)
    return sequence._replace(autoregressive=task not in vocabulary.non_autoregressive)
