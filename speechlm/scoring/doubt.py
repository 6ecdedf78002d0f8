"""How much a transcript is to be doubted, from a model's loss on it and what the model hears."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechlm.scoring.text_pairs import TextPairs

# In nats. A token that the model rules out, such as a word that it lacks, costs no more.
MOST_LOSS = 20
# Beside the mean loss, which in a long text hides one wrong word.
WORST_WEIGHT = 0.1
# Where there are no losses, this gives another clip's transcript about its usual score.
LONE_DISTANCE_WEIGHT = 8
UNLIKELY_LOSS = 3
QUOTED_CHARACTERS = 200


class Doubt(NamedTuple):
    score: float
    reason: str


def doubt(
    transcript: str,
    hypothesis: str,
    losses: np.ndarray | None,
    word_of: Callable[[int], str],
    faded: np.ndarray | None = None,
) -> Doubt:
    """`losses` are those of the transcript's tokens and its end; `word_of(n)`, token n's word.

    `faded` are the same from `Decoder.faded_losses`.
    """
    # Without spaces, "R U B" is "RUB", and "rub out" is "rubout".
    [pair] = TextPairs.normalized([""], [transcript], [hypothesis], "basic")
    written, heard = ("".join(text.split()) for text in pair)
    distance = Levenshtein.normalized_distance(written, heard)
    hears = f"the model hears {_quoted(hypothesis) if distance else 'the same words'}"
    if losses is None:
        return Doubt(LONE_DISTANCE_WEIGHT * distance, f"judged without a loss; {hears}")

    losses = np.clip(losses, 0, MOST_LOSS)
    tokens, end = losses[:-1], losses[-1]
    worst = tokens.max(initial=0)
    score = _misfit(losses) + distance
    if faded is not None:
        faded = np.clip(faded, 0, MOST_LOSS)
        # The logarithm limits the harm from a model that hears nothing well when it is faded.
        score += float(np.log1p(_misfit(faded)))
        if not distance and faded.max() > UNLIKELY_LOSS:
            place = int(faded.argmax())
            part = "its end" if place == len(tokens) else _quoted(word_of(place))
            return Doubt(score, f"{part} may be learnt by heart; {hears}")
    if not distance or not len(tokens):
        return Doubt(score, hears)
    if distance > 0.5 and np.median(tokens) > UNLIKELY_LOSS and len(transcript.split()) > 1:
        return Doubt(score, f"little of it fits the audio; {hears}")
    if end > max(worst, UNLIKELY_LOSS) and len(heard) > len(written):
        return Doubt(score, f"it ends before the speech does; {hears}")
    word = word_of(int(tokens.argmax()))
    return Doubt(score, f"its least likely word is {_quoted(word)}; {hears}")


def _misfit(losses: np.ndarray) -> float:
    # A model that has learnt a cut text minds its end a little. Whisper minds any without a stop.
    return float(losses.mean() + WORST_WEIGHT * losses[:-1].max(initial=0) + np.log1p(losses[-1]))


def _quoted(text: str) -> str:
    text = " ".join(text.split())
    return f'"{text[:QUOTED_CHARACTERS]}{"..." * (len(text) > QUOTED_CHARACTERS)}"'
