"""Spelt letters and numbers as a word each, whether a recogniser writes "G C D four" or "GCD4"."""

import regex

from speechlm.normalizers import load_normalizer

_RUN = regex.compile(r"[\p{L}']+|\d")
_ORDINAL = regex.compile(r"(?<=\d)(st|nd|rd|th)\b")
_LETTER_O = "lettero"


def spelt_out(reference: str, hypothesis: str) -> tuple[str, str]:
    """A run of capitals in the hypothesis is taken as spelt, unless the reference has that word."""
    said, heard = (_RUN.findall(_ORDINAL.sub("", text)) for text in (reference, hypothesis))
    words = {word.upper() for word in said}
    heard = [" ".join(run) if run.isupper() and run not in words else run for run in heard]
    return _with_digits(said), _with_digits(heard)


def _with_digits(words: list[str]) -> str:
    # Whisper's normaliser would take the letter for a zero, and keeps a lone "one" as a word.
    text = regex.sub(r"(?<!\S)[oO](?!\S)", _LETTER_O, " ".join(words))
    text = _ORDINAL.sub("", load_normalizer("whisper_english")(text))
    return " ".join({_LETTER_O: "o", "one": "1"}.get(run, run) for run in _RUN.findall(text))
