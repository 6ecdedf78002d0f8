"""Speaking again when the model's own `asr` does not find the text in what it said."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from rapidfuzz.distance import Levenshtein

from speechlm.config import DecodeConfig
from speechlm.formats.audio import to_mono_at
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.sequence.builder import Segment
from speechlm.sequence.pace import text_and_voice
from speechlm.sequence.task import Task, resolve_task
from speechlm.tokenizers.base import AudioTokenizer

# Of the usual length, in turn: time that is left over gets filled with another word.
STRETCHES = 1, 0.92, 1.05, 0.85

Generate = Callable[[Task, Sequence[Request], DecodeConfig], None]


def keep_best_try(
    decoder: Decoder,
    generate: Generate,
    task: Task,
    requests: Sequence[Request],
    config: DecodeConfig,
    tries: int,
) -> None:
    """`requests` hold a first try. Each ends with the one that has the fewest errors."""
    asr = resolve_task("asr", decoder.folder.config)
    reader, writer = (decoder.tokenizer(part.tokenizer) for part in (asr.parts[0], task.parts[-1]))
    assert isinstance(reader, AudioTokenizer) and isinstance(writer, AudioTokenizer)

    def errors(spoken: Sequence[Request]) -> list[float]:
        asked = []
        for one in spoken:
            samples = writer.decode(one.outputs[-1][0].tokens)
            tokens = reader.encode(to_mono_at(samples, writer.sample_rate, reader.sample_rate))
            clip = Segment(asr.parts[0].tokenizer, asr.parts[0].role, tokens)
            targets = [part.tokenizer for part in asr.targets]
            asked.append(replace(one, segments=[clip], targets=targets, outputs=[], given=None))
        generate(asr, asked, config)
        return [
            math.inf
            if heard.problem or one.outputs[-1][0].cut_off
            else Levenshtein.distance(
                text_and_voice(decoder.vocabulary, one.history()[:-1])[0].tolist(),
                heard.outputs[-1][0].tokens[:, 0].tolist(),
            )
            for one, heard in zip(spoken, asked, strict=True)
        ]

    spoken = [one for one in requests if not one.problem]
    fewest = errors(spoken)
    for number in range(1, tries):
        stretch = STRETCHES[number % len(STRETCHES)]
        again = {
            place: replace(one, outputs=[], seed=[*one.seed, number], stretch=stretch)
            for place, one in enumerate(spoken)
            if fewest[place]
        }
        generate(task, list(again.values()), config)
        again = {place: one for place, one in again.items() if not one.problem}
        for place, count in zip(again, errors(list(again.values())), strict=True):
            if count < fewest[place]:
                fewest[place], spoken[place].outputs = count, again[place].outputs
