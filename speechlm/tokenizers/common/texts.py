"""What the tokenizers of text and labels share."""

import random
import re

import numpy as np

from speechlm.tokenizers.base import Texts

MAX_SAMPLE_SENTENCES = 500_000
# SentencePiece keeps these for itself, and leaves out of training any sentence that holds "▅".
RESERVED = re.compile("[\0▁▅]")


def tidy(text: str) -> str:
    return " ".join(RESERVED.sub(" ", text).split())


def one_stream(ids: list[int]) -> np.ndarray:
    return np.array(ids, np.int32).reshape(-1, 1)


def sample_texts(texts: Texts) -> tuple[list[str], set[str]]:
    """A seeded sample of bounded size that still holds every letter, and the alphabet."""
    generator = random.Random(0)
    with_new_letters: list[str] = []
    reservoir: list[str] = []
    alphabet = {" "}
    for seen, text in enumerate(map(tidy, texts)):
        if not alphabet.issuperset(text):
            alphabet.update(text)
            with_new_letters.append(text)
        elif len(reservoir) < MAX_SAMPLE_SENTENCES:
            reservoir.append(text)
        elif (slot := generator.randrange(seen)) < MAX_SAMPLE_SENTENCES:
            reservoir[slot] = text
    return with_new_letters + reservoir, alphabet - {" "}
