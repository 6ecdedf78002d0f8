"""When each word of a clip is spoken: the model places its tokens, and the sound its edges."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np

from speechlm.formats.audio.activity import FRAME_RATE, Activity, voice_activity
from speechlm.formats.audio.pauses import unpaused
from speechlm.formats.transcript import Word, join_words
from speechlm.generate.request import Request
from speechlm.generate.spelling import SENTENCE_MARKS, respelt
from speechlm.models.decoder import Decoder
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import Task, resolve_task
from speechlm.tokenizers.base import AudioTokenizer, Tokenizer

# Whisper's bounds are early or late by about this much. Sound beyond that is another word's.
REACH_FRAMES = 15
# So far from its tokens, the first word may begin and the last one end.
EDGE_FRAMES = 25
GAP_SECONDS = 0.2


def audio_tokenizer(decoder: Decoder, task: Task) -> AudioTokenizer:
    tokenizer = decoder.tokenizer(task.conditions[0].tokenizer)
    assert isinstance(tokenizer, AudioTokenizer)
    return tokenizer


def trims_silence(decoder: Decoder, task: Task) -> bool:
    config = decoder.folder.config.tokenizers[task.conditions[0].tokenizer]
    return getattr(config, "trim_silence", False)


def align_clips(
    decoder: Decoder, clips: Iterable[tuple[np.ndarray, str]], language: str | None = None
) -> Iterator[list[Word]]:
    """For clips that the model takes whole, at its tokenizer's rate, and their exact texts.

    Where any clip costs as much as a full window, several are heard together.
    """
    task = resolve_task("asr", decoder.folder.config)
    front_end = audio_tokenizer(decoder, task)
    window = front_end.space.max_frames if decoder.clip_seconds(task) is None else 0
    rate, speller = front_end.sample_rate, decoder.tokenizer(task.targets[-1].tokenizer)

    def fit(group: Sequence[tuple[np.ndarray, str]]) -> bool:
        """Some scripts fill the room for text in half a window."""
        size = sum(len(samples) + round(GAP_SECONDS * rate) for samples, _ in group)
        if size * FRAME_RATE > (window or 0) * rate:
            return False
        tokens = len(speller.encode(" ".join(text for _, text in group)))
        return tokens <= (speller.space.max_frames or tokens)

    group: list[tuple[np.ndarray, str]] = []
    for clip in clips:
        if group and not fit([*group, clip]):
            yield from _align_together(decoder, group, rate, language)
            group = []
        group.append(clip)
    yield from _align_together(decoder, group, rate, language)


def _align_together(
    decoder: Decoder, clips: Sequence[tuple[np.ndarray, str]], rate: int, language: str | None
) -> Iterator[list[Word]]:
    """If a word strays from its clip, that clip is heard alone."""
    if len(clips) < 2:
        yield from (_align(decoder, *clip, language) for clip in clips)
        return
    padded = [np.pad(samples, (0, round(GAP_SECONDS * rate))) for samples, _ in clips]
    text, offset = " ".join(text for _, text in clips), 0.0
    words = iter(_align(decoder, np.concatenate(padded), text, language))
    for (samples, text), whole in zip(clips, padded, strict=True):
        own, seconds = list(islice(words, len(text.split()))), len(samples) / rate
        times = np.reshape([word[1:] for word in own], (-1, 2)) - offset
        times, offset = times.clip(0, seconds).round(3), offset + len(whole) / rate
        if (times[:, 1] > times[:, 0]).all():
            yield [Word(one.word, *pair) for one, pair in zip(own, times.tolist(), strict=True)]
        else:
            yield _align(decoder, samples, text, language)


def _align(decoder: Decoder, samples: np.ndarray, text: str, language: str | None) -> list[Word]:
    task = resolve_task("asr", decoder.folder.config)
    part, front_end = task.conditions[0], audio_tokenizer(decoder, task)
    audio = Segment(part.tokenizer, part.role, front_end.encode(samples))
    request = Request([audio], [task.targets[-1].tokenizer], [0], language=language)
    activity = voice_activity(samples, front_end.sample_rate)
    return timed_words(decoder, task, request, samples, activity, text.split())


def timed_words(
    decoder: Decoder,
    task: Task,
    request: Request,
    samples: np.ndarray,
    activity: Activity,
    words: Sequence[str],
    offset: float = 0.0,
) -> list[Word]:
    """`request` holds the tokens of `samples`, which begin `offset` seconds into a recording."""
    if not words:
        return []
    speech = activity.speech()
    if not len(speech):
        speech = np.array([[0, len(activity.level)]])
    spans = _placed(decoder, task, request, samples, words) if decoder.times_tokens else None
    bounds = spread(words, speech) if spans is None else _bounds(spans, activity.level)
    seconds = len(samples) / audio_tokenizer(decoder, task).sample_rate
    times = offset + np.minimum(_on_speech(bounds, speech, activity.level) / FRAME_RATE, seconds)
    return [Word(word, *pair) for word, pair in zip(words, times.round(3).tolist(), strict=True)]


def _placed(
    decoder: Decoder, task: Task, request: Request, samples: np.ndarray, words: Sequence[str]
) -> np.ndarray | None:
    """(words, 2), in the frames of voice activity."""
    tokens, firsts, lasts = _spelt(decoder.tokenizer(task.targets[-1].tokenizer), words)
    if not len(tokens) or (frames := decoder.token_frames(task, request, tokens)) is None:
        return None
    starts = np.append(frames[:, 0], frames[-1, 1])[firsts]
    ends = np.maximum(starts, np.append(0, frames[:, 1])[lasts])
    name, rate = task.conditions[0].tokenizer, audio_tokenizer(decoder, task).sample_rate
    heard = np.arange(len(samples))
    if trims_silence(decoder, task):
        heard = heard[unpaused(samples, rate)]
    # A tokenizer that merges repeats has no steady rate, and a published model's is not stored.
    steady = decoder.vocabulary.spaces[name].frame_rate
    hop = rate / steady if steady else len(heard) / len(request.segments[0].tokens)
    places = (np.stack([starts, ends], axis=1) * hop).astype(np.int64)
    return np.rint(heard.take(places, mode="clip") * FRAME_RATE / rate).astype(np.int64)


def _spelt(tokenizer: Tokenizer, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The text's tokens; and how many come before each word, and before its punctuation.

    Whisper writes a full stop while it attends to the pause, or even to the next word.
    """
    if tokenizer.space.unknown is not None:
        words = [respelt(tokenizer, word) for word in words]
    text, end, places = join_words(words), 0, [0]
    for word in words:
        end = text.index(word, end) + len(word)
        places += [len(text[:end].rstrip(SENTENCE_MARKS)), end]
    tokens = tokenizer.encode(text)
    counts = np.minimum(tokens_before(tokenizer, text, places[:-1]), len(tokens))
    return tokens, counts[::2], counts[1::2]


def tokens_before(tokenizer: Tokenizer, text: str, places: Iterable[int]) -> np.ndarray:
    """How many of the text's tokens come before each of these rising places in it."""
    length = cache(lambda part: len(tokenizer.encode(part)))
    small = next((f" {word}" for word in text.split() if not f"A{word}".isupper()), "")

    def size(start: int, stop: int) -> int:
        """Alone, an acronym would be taken for a text in capitals, which a tokenizer may lower."""
        if small and text[start:stop].isupper():
            return length(text[start:stop] + small) - length(2 * small) + length(small)
        return length(text[start:stop])

    @cache
    def count(place: int) -> int:
        """No token spans a space, but a text's first word may be spelt otherwise."""
        if (space := text.rfind(" ", 0, place)) < 0:
            return size(0, place) if place else 0
        lead = text.rfind(" ", 0, space) + 1
        return count(space) + size(lead, place) - size(lead, space)

    return np.maximum.accumulate(list(map(count, places)))


def _bounds(spans: np.ndarray, level: np.ndarray) -> np.ndarray:
    """(words + 1,): CTC marks only a moment of each word, so they part where it is quietest."""
    ends = np.append(max(0, spans[0, 0] - EDGE_FRAMES), spans[:, 1])
    starts = np.append(spans[:, 0], spans[-1, 1] + EDGE_FRAMES)
    between = (level[end : start + 1] for end, start in zip(ends, starts, strict=True))
    bounds = ends + [quiet.argmin() if len(quiet) else 0 for quiet in between]
    return np.maximum.accumulate(bounds)


def spread(words: Sequence[str], speech: np.ndarray) -> np.ndarray:
    """(words + 1,): the bounds that give each letter as much of the speech as any other."""
    letters = np.cumsum([0, *(len(word) + 1 for word in words)])
    spoken = np.cumsum([0, *(speech[:, 1] - speech[:, 0])]).repeat(2)[1:-1]
    return np.rint(np.interp(letters * spoken[-1] / letters[-1], spoken, speech.ravel())).astype(
        int
    )


def _on_speech(bounds: np.ndarray, speech: np.ndarray, level: np.ndarray) -> np.ndarray:
    """(words, 2): a pause belongs to no word, and the word next to it reaches it."""
    firsts, lasts = speech.T
    shared = np.minimum(bounds[1:, None], lasts) - np.maximum(bounds[:-1, None], firsts)
    # A breath counts for less than as much of a voice: for a third, if it is 40 dB fainter.
    weights = np.array([3 ** level[first:last].max(initial=-2) for first, last in speech])
    shares = np.where(shared > 0, shared * weights, shared)
    most = shares.max(axis=1, keepdims=True)
    # Beside the stretch that it has most of, a word keeps those that it almost fills.
    is_own = (shares == most) | ((2 * shares >= most) & (shared >= 0.8 * (lasts - firsts)))
    first, last = is_own.argmax(axis=1), len(speech) - 1 - is_own[:, ::-1].argmax(axis=1)
    starts = np.clip(bounds[:-1], firsts[first], lasts[first])
    ends = np.clip(bounds[1:], firsts[last], lasts[last])
    opens = (first > np.append(-1, last[:-1])) & (starts - firsts[first] <= REACH_FRAMES)
    closes = (last < np.append(first[1:], len(speech))) & (lasts[last] - ends <= REACH_FRAMES)
    times = np.stack([np.where(opens, firsts[first], starts), np.where(closes, lasts[last], ends)])
    return np.maximum.accumulate(times.T.ravel()).reshape(-1, 2)
