"""Speaking again when the model's own `asr` does not find the text in what it said."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from rapidfuzz.distance import Levenshtein

from speechlm.config import DecodeConfig
from speechlm.formats.audio import to_mono_at
from speechlm.generate.output import Job
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.sequence.builder import Segment
from speechlm.sequence.pace import text_and_voice
from speechlm.sequence.task import Task, resolve_task
from speechlm.tokenizers.base import AudioTokenizer

# Of the usual length, in turn: time that is left over gets filled with another word.
STRETCHES = 1, 0.92, 1.05, 0.85

Answer = Callable[[Task, Request, DecodeConfig], Job]


def keep_best_try(
    decoder: Decoder, answer: Answer, task: Task, request: Request, config: DecodeConfig, tries: int
) -> Job:
    """The request holds a first try, and ends with the one that has the fewest errors."""
    asr = resolve_task("asr", decoder.folder.config)
    reader, writer = (decoder.tokenizer(part.tokenizer) for part in (asr.parts[0], task.parts[-1]))
    assert isinstance(reader, AudioTokenizer) and isinstance(writer, AudioTokenizer)

    def errors(spoken: Request) -> Generator[Any, Any, float]:
        if spoken.problem or spoken.outputs[-1][0].cut_off:
            return math.inf
        samples = writer.decode(spoken.outputs[-1][0].tokens)
        tokens = reader.encode(to_mono_at(samples, writer.sample_rate, reader.sample_rate))
        clip = Segment(asr.parts[0].tokenizer, asr.parts[0].role, tokens)
        heard = Request([clip], [part.tokenizer for part in asr.targets], spoken.seed)
        yield from answer(asr, heard, config)
        if heard.problem:
            return math.inf
        text = text_and_voice(decoder.vocabulary, spoken.history()[:-1])[0]
        return Levenshtein.distance(text.tolist(), heard.outputs[-1][0].tokens[:, 0].tolist())

    fewest = 0 if request.problem else (yield from errors(request))
    for number in range(1, tries):
        if not fewest:
            return
        stretch = STRETCHES[number % len(STRETCHES)]
        again = replace(request, outputs=[], seed=[*request.seed, number], stretch=stretch)
        yield from answer(task, again, config)
        if (count := (yield from errors(again))) < fewest:
            fewest, request.outputs = count, again.outputs
