"""From a user's texts, labels and recordings to a request."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speechlm.api.limits import longest_seconds, too_long
from speechlm.errors import UserError, suggest
from speechlm.formats.audio import AudioError, AudioSource, from_array, load_audio_file
from speechlm.formats.audio.loading import load_many
from speechlm.formats.prepare import require_utterances
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.spool import batched
from speechlm.generate.request import Request
from speechlm.generate.spelling import encode_text
from speechlm.languages import known_code
from speechlm.models.decoder import Decoder
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import ASSISTANT, Part, Task
from speechlm.tokenizers.base import AudioTokenizer

# One this many times too long is refused before an encoder sees it. A tokenizer that merges
# repeats has only a rough frame rate.
FAR_TOO_LONG = 4
# Among this many segments, a recording is decoded only once.
LOADED_TOGETHER = 256


class Encoded(NamedTuple):
    """An input that its tokenizer has had already."""

    tokens: np.ndarray


def make_request(
    decoder: Decoder,
    task: Task,
    conditions: Sequence[Any],
    start: Any = None,
    reply: str = "text",
    seed: int | None = None,
) -> Request:
    wanted = ["the turns"] if task.is_dialogue else [part.table for part in task.conditions]
    if len(conditions) != len(wanted):
        raise UserError(
            f"{task.name} takes {len(wanted)} input(s) ({', '.join(wanted) or 'none'}), "
            f"not {len(conditions)}."
        )
    if seed is not None and seed < 0:
        raise UserError(f"the seed is {seed}; set it to 0 or more.")
    if task.is_dialogue:
        if any(isinstance(turn, str) or len(turn) != 3 for turn in conditions[0]):
            raise UserError("each turn must be (role, modality, content), or use `chat`.")
        inputs = [(task.turn(role, kind), value) for role, kind, value in conditions[0]]
        targets: Sequence[Part] = [task.turn(ASSISTANT, reply)]
    else:
        inputs, targets = list(zip(task.conditions, conditions, strict=True)), task.targets
    if start is not None and targets[-1].modality == "text":
        start = decoder.encode_start(start, targets[-1].tokenizer)
    elif start is not None:
        start = _encode(decoder, task, targets[-1], start)
    return Request(
        [Segment(part.tokenizer, part.role, _encode(decoder, task, part, x)) for part, x in inputs],
        [part.tokenizer for part in targets],
        seed=[decoder.folder.config.decode.seed if seed is None else seed],
        given=start,
    )


def _encode(decoder: Decoder, task: Task, part: Part, value: Any) -> np.ndarray:
    if isinstance(value, Encoded):
        return value.tokens
    tokenizer = decoder.tokenizer(part.tokenizer)
    if isinstance(tokenizer, AudioTokenizer):
        if isinstance(value, tuple):
            samples = from_array(value[0], value[1], tokenizer.sample_rate)
        else:
            samples = load_audio_file(value, tokenizer.sample_rate)
        seconds = len(samples) / tokenizer.sample_rate
        if seconds > FAR_TOO_LONG * longest_seconds(decoder, task, part):
            raise UserError(too_long(decoder, task, part, seconds))
        return tokenizer.encode(samples)
    if tokenizer.labels:
        value = tokenizer.labels[0] if value is None else value
        if value not in tokenizer.labels:
            raise UserError(
                f"the model knows no {value!r} in {part.table}. "
                f"{suggest(str(value), tokenizer.labels)}"
            )
        return tokenizer.encode(value)
    if part.modality == "label":  # A language; with none, it is identified.
        return tokenizer.encode("" if value is None else known_code(value, decoder.languages))
    if task.is_dialogue and not value.strip():
        return tokenizer.encode(value)  # The space between two clips, or an answer of no words.
    return encode_text(tokenizer, value)


def clips_of_corpus(
    path: Path, rate: int
) -> tuple[Iterable[str], Iterator[tuple[np.ndarray, int] | AudioError]]:
    """Every id, in order; and as they are asked for, the samples of each or why it has none."""
    corpus = read_corpus(path, side_tables=False)
    require_utterances(corpus, path)
    if "wav.scp" not in corpus.tables:
        raise UserError(f"{path} has no audio. Add a wav.scp, or a column that names the files.")
    faults = {r.id: AudioError(r.reason) for r in corpus.rejected if not corpus.location(r.id)}
    ids = corpus.ids().union(faults)

    def clips() -> Iterator[tuple[np.ndarray, int] | AudioError]:
        for keys in batched(ids, LOADED_TOGETHER):
            sources = [faults.get(key) or corpus.source(key) for key in keys]
            loaded = load_many((("", one) for one in sources if isinstance(one, AudioSource)), rate)
            for one in sources:
                clip = next(loaded)[1] if isinstance(one, AudioSource) else one
                yield clip if isinstance(clip, AudioError) else (clip, rate)

    return ids, clips()
