"""A user's text, spelt as the training text was."""

import re
import unicodedata

import numpy as np

from speechlm.errors import UserError
from speechlm.tokenizers.base import Tokenizer

# Unlike % or &, these are not read aloud.
SENTENCE_MARKS = ".,;:!?¿¡…\"'“”„‘«»()[]-–—。、，！？"


def respelt(tokenizer: Tokenizer, text: str) -> str:
    """Most corpora are in one letter case and unpunctuated, which a user need not know."""
    unknown = tokenizer.space.unknown
    typed = unicodedata.normalize("NFC", text).replace("\u2019", "'")
    parted = re.sub(r"(?<=\D)[-\u2013\u2014]+(?=\D)|[、，。]", " ", typed)
    spellings = [
        spelling
        for form in (text, typed, _bare(typed, SENTENCE_MARKS.replace("'", "")), _bare(parted))
        for cased in (form, form.lower(), form.upper())
        for spelling in dict.fromkeys((cased, unicodedata.normalize("NFD", cased)))
        if spelling.strip()
    ]
    return min(spellings, key=lambda one: (tokenizer.encode(one) == unknown).sum(), default="")


def encode_text(tokenizer: Tokenizer, text: str) -> np.ndarray:
    best, unknown = respelt(tokenizer, text), tokenizer.space.unknown
    tokens = tokenizer.encode(best)
    if len(tokens) == 0:
        raise UserError("the text is empty.")
    if (tokens == unknown).any():
        words = [word for word in best.split() if (tokenizer.encode(word) == unknown).any()]
        # An unknown word can hide which spelling would have suited the others.
        alone = [w for w in words if (tokenizer.encode(respelt(tokenizer, w)) == unknown).any()]
        words = alone or words
        raise UserError(
            f"the training text had nothing like {', '.join(map(repr, dict.fromkeys(words)))}, "
            "so the model cannot read it. Write as its transcripts do."
        )
    return tokens


def _bare(text: str, marks: str = SENTENCE_MARKS) -> str:
    """The first sign of -5 and .5 is read aloud."""
    leading = re.compile(rf"^((?![-.]\d)[{re.escape(marks)}])+")
    return " ".join(leading.sub("", word.rstrip(marks)) for word in text.split())


def known_words(tokenizer: Tokenizer) -> list[str]:
    """The units of the training text that can stand on their own."""
    space, words = tokenizer.space, []
    for token in (space.seen or range(space.codebook_size))[:1000]:
        word = tokenizer.decode(np.array([[token]]))
        if len(word) > 1 and word.isalpha() and tokenizer.encode(word).tolist() == [[token]]:
            words.append(word)
    return words


def known_letters(tokenizer: Tokenizer) -> str:
    tokens = tokenizer.space.seen or range(tokenizer.space.codebook_size)
    letters = {letter for token in tokens for letter in tokenizer.decode(np.array([[token]]))}
    return "".join(sorted(letters - {" "}))
