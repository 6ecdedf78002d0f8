"""A text of any length, as requests for speech: one for each sentence."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from speechlm.api.answer import Speech
from speechlm.api.call import Call
from speechlm.api.sentence import Sentence
from speechlm.errors import UserError
from speechlm.formats.audio import from_array, load_audio_file
from speechlm.generate.request import Request
from speechlm.generate.spelling import encode_text
from speechlm.models.decoder import Decoder
from speechlm.sequence.pace import expected_frames
from speechlm.tokenizers.base import AudioTokenizer

FIRST_CUT_SECONDS = 1
SHORTEST_VOICE_SECONDS = 0.1
QUIETEST_VOICE_PEAK = 1e-3  # 60 dB below full scale.

_SENTENCE_END = re.compile(r"[.?!…؟।][\"'”’»)\]]*\s+|[。？！][」』”]*\s*|\n\s*\n")
_ABBREVIATION = re.compile(r"(?:\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|vs)|\.\w)\.\s+$")
_CLAUSE_END, _WORD_END = re.compile(r"[,;:–—]\s+|[、，；]"), re.compile(r"\s+")
_SPOKEN = re.compile(r"\w")


def joined(pieces: Iterable[Speech]) -> Speech:
    samples, rates = zip(*pieces, strict=True)
    return Speech(np.concatenate(samples), rates[0])


def split_sentences(text: str) -> list[str]:
    """Each holds a word, unless the text has none."""
    sentences, start = [], 0
    for end in (match.end() for match in _SENTENCE_END.finditer(text)):
        has_words = _SPOKEN.search(text, start, end) and _SPOKEN.search(text, end)
        if has_words and not _ABBREVIATION.search(text, max(start, end - 40), end):
            sentences.append(text[start:end].strip())
            start = end
    return [*sentences, text[start:].strip()] if sentences else [text]


def cut_to_fit(text: str, fits: Callable[[str], bool]) -> Iterator[str]:
    """In halves: at a clause in its middle half if there is one, and else between two words."""
    if fits(text):
        yield text
        return
    spoken = [match.start() for match in _SPOKEN.finditer(text)] or [0]
    clauses, words = (
        [one.end() for one in pattern.finditer(text) if spoken[0] < one.end() <= spoken[-1]]
        for pattern in (_CLAUSE_END, _WORD_END)
    )
    middle = len(text) / 2
    if not (cuts := [cut for cut in clauses if abs(cut - middle) < middle / 2] or words or clauses):
        yield text
        return
    cut = min(cuts, key=lambda cut: abs(cut - middle))
    for half in text[:cut], text[cut:]:
        yield from cut_to_fit(half.strip(), fits)


def sentences_for(
    decoder: Decoder, text: str, speaker: str | None, prompt: Any, seed: int | None, **options: Any
) -> list[Sentence]:
    """A word or a voice that the model cannot take is refused now, before anything is said."""
    if speaker is not None and prompt is not None:
        raise UserError("give a speaker or a voice prompt, not both.")
    call = Call(decoder, "tts" if prompt is None else "tts_prompt", options)
    task, kinds = call.task, [part.modality for part in call.task.conditions]
    if speaker is not None and "label" not in kinds:
        raise UserError("this model was trained without speaker names; leave the speaker out.")
    if prompt is not None:
        check_voice(prompt)
    values = {"text": text, "label": speaker, "audio": prompt}
    whole = call.request([values[kind] for kind in kinds], seed=seed)
    place, target = kinds.index("text"), task.targets[-1].tokenizer
    tokenizer = decoder.tokenizer(whole.segments[place].tokenizer)

    def request(text: str, number: int = 0) -> Request:
        segments = list(whole.segments)
        segments[place] = segments[place]._replace(tokens=encode_text(tokenizer, text))
        own_seed = [*whole.seed, 0, number] if number else whole.seed
        return replace(whole, segments=segments, outputs=[], seed=own_seed)

    def fits(text: str) -> bool:
        segments = request(text).segments
        ratio = decoder.folder.length_ratios[task.name].get(target, 0)
        frames = ratio * len(segments[place].tokens)
        if task.name in decoder.vocabulary.paces:
            frames = expected_frames(decoder.vocabulary, task.name, segments)
        return frames <= decoder.room(task, segments, target)

    texts = (piece for one in split_sentences(text) for piece in cut_to_fit(one, fits))
    requests = [request(one, number) for number, one in enumerate(texts)]
    return [
        Sentence(partial(call.submit, one), not number, _cuts(decoder, call, one))
        for number, one in enumerate(requests)
    ]


def _cuts(decoder: Decoder, call: Call, request: Request) -> tuple[int, ...]:
    """Only paced speech is sure to end, and only a single try to be the one that is kept.

    Each piece decodes all frames before it again, so the cuts double, which keeps that cost linear.
    """
    task, target, vocabulary = call.task.name, request.targets[-1], decoder.vocabulary
    tokenizer = decoder.tokenizer(target)
    assert isinstance(tokenizer, AudioTokenizer)
    tries = call.decode.search(task, "audio", is_last=True).tries
    if task not in vocabulary.paces or tries > 1 or not tokenizer.decodes_start:
        return ()
    frames = expected_frames(vocabulary, task, request.segments)
    first = math.ceil(FIRST_CUT_SECONDS * (vocabulary.spaces[target].frame_rate or 1))
    # The end of a sentence is not worth a piece of its own.
    return tuple(first << n for n in range((2 * frames // (3 * first)).bit_length()))


def check_voice(audio: Any) -> None:
    """Of a path, or of (samples, rate)."""
    rate, is_file = 16_000, not isinstance(audio, tuple)
    samples = load_audio_file(audio, rate) if is_file else from_array(audio[0], audio[1], rate)
    name = f"the voice sample {audio}" if is_file else "the voice sample"
    remedy = "Give a few seconds of one person speaking."
    if (seconds := len(samples) / rate) < SHORTEST_VOICE_SECONDS:
        raise UserError(f"{name} is too short: it lasts {seconds:.2f} s. {remedy}")
    if np.ptp(samples) < 2 * QUIETEST_VOICE_PEAK:
        raise UserError(f"{name} is silent. {remedy}")
