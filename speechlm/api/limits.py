"""How much fits a model, in seconds, and what to tell a user who gave it more."""

import math

from speechlm.config import DecodeConfig
from speechlm.generate.hypothesis import is_loop
from speechlm.generate.request import TOO_LONG, Request
from speechlm.models.decoder import Decoder
from speechlm.sequence.task import ASSISTANT, Part, Task


def longest_seconds(decoder: Decoder, task: Task, part: Part) -> float:
    """The seconds of `part` that fit the context beside a usual rest of the example."""
    space, learnt = decoder.vocabulary.spaces[part.tokenizer], decoder.vocabulary.predicted
    # A dialogue's targets are all that the assistant could say, whether or not it ever did.
    last = next(one.tokenizer for one in task.targets[::-1] if one.tokenizer in learnt)
    if not space.frame_rate or (frames := decoder.room(task, [], last)) == math.inf:
        return math.inf
    ratio = decoder.folder.length_ratios.get(task.name, {}).get(last) or 1
    frames /= 1 + min(1, 1 / ratio if part.role == ASSISTANT else ratio)
    return min(frames, space.max_frames or math.inf) / space.frame_rate


def too_long(decoder: Decoder, task: Task, part: Part, seconds: float) -> str:
    longest = longest_seconds(decoder, task, part)
    fit = f"about {longest:.1f} s fit with" if longest < seconds else "leaves no room for"
    return (
        f"the recording is too long for the model: it lasts {seconds:.1f} s, and {fit} the "
        f"answer (model.max_length is {decoder.context}). Cut it into shorter pieces."
    )


def _less_input(decoder: Decoder, task: Task, request: Request) -> str | None:
    """In seconds, what leaves the answer no room; None if no audio is to blame."""
    if task.is_dialogue or request.given is not None:
        return None
    last = task.targets[-1]
    part, segment = max(
        zip(task.conditions, request.segments, strict=True),
        key=lambda pair: len(pair[1].tokens),
        default=(last, None),
    )
    if segment and (rate := decoder.vocabulary.spaces[part.tokenizer].frame_rate):
        return too_long(decoder, task, part, len(segment.tokens) / rate)
    if segment and last.modality == "audio":
        longest = longest_seconds(decoder, task, last)
        return (
            f"the text is too long: this model makes about {longest:.1f} s "
            "of speech at most. Give it less text at a time."
        )
    return None


def why_unanswered(decoder: Decoder, task: Task, request: Request) -> str:
    if not str(request.problem).startswith(TOO_LONG):
        return f"{request.problem}."
    return _less_input(decoder, task, request) or f"{request.problem}. Shorten the input."


def why_cut_off(decoder: Decoder, task: Task, request: Request, decode: DecodeConfig) -> str:
    last = next(one for one in task.targets[::-1] if one.tokenizer == request.targets[-1])
    tokens = request.outputs[-1][0].tokens
    if len(tokens) >= decoder.room(task, request.history()[:-1], last.tokenizer):
        return _less_input(decoder, task, request) or "the model's context is full."
    if limit := decode.search(task.name, last.modality, is_last=True).max_frames:
        return f"the model's `decode` settings have max_frames at {limit}. Raise it."
    if last.modality == "audio":
        return "the model did not stop speaking. Try another seed, or less text at a time."
    fault = "kept repeating itself" if is_loop(tokens) else "did not stop"
    return f"the model {fault}. Try another beam size, or shorter pieces."
