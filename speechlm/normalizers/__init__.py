"""Named text normalisers, for training and for scoring."""

import unicodedata
from collections.abc import Callable
from functools import cache

import regex

from speechlm.normalizers.lookalikes import unify

NORMALIZERS = "none", "lower", "basic", "whisper_basic", "whisper_english"

# An apostrophe inside a word is spelling, not punctuation: "we're" is not "were" or "we re".
_PUNCTUATION = regex.compile(r"(?!(?<=\w)'\w)\p{P}")
_WORD = regex.compile(r"\w+")


def _none(text: str) -> str:
    # macOS writes "é" as two code points; nobody means that to count as an error.
    return unicodedata.normalize("NFC", text)


def _lower(text: str) -> str:
    # Python turns Turkish İ into an i with a second dot.
    return _none(text.lower().replace("i\N{COMBINING DOT ABOVE}", "i"))


def _basic(text: str) -> str:
    if text.isascii() and "'" not in text and "`" not in text:  # Many times faster.
        plain = text.encode().translate(_BASIC_ASCII, _ASCII_CONTROLS).decode()
        return text if plain == text else plain
    return _basic_in_any_script(text)


def _basic_in_any_script(text: str) -> str:
    return _PUNCTUATION.sub(" ", _lower(unify(text)).replace("`", "'"))


_ASCII_CONTROLS = bytes(code for code in range(128) if not _basic_in_any_script(chr(code)))
_BASIC_ASCII = "".join(_basic_in_any_script(chr(code)) or " " for code in range(128)).encode() * 2


def restore_small_letters(reference: str, hypothesis: str, normalizer: str) -> tuple[str, str]:
    """Capitals that lower case alone cannot undo: IŞIK is ışık and STRASSE is straße.

    Without the language, only the same word elsewhere in the pair can tell.
    """
    if normalizer not in ("lower", "basic"):
        return reference, hypothesis
    for small, capital in (("ı", "I"), ("ß", "SS")):
        if small in reference or small in hypothesis:
            words = _WORD.findall(f"{reference} {hypothesis}")
            known = {_lower(word.replace(capital, small)) for word in words if small in word}
            restored = {word: word.replace(capital, small) for word in words if capital in word}
            restored = {word: new for word, new in restored.items() if _lower(new) in known}
            reference, hypothesis = (_replace(text, restored) for text in (reference, hypothesis))
    return reference, hypothesis


def _replace(text: str, words: dict[str, str]) -> str:
    return _WORD.sub(lambda found: words.get(found[0], found[0]), text)


@cache
def load_normalizer(name: str) -> Callable[[str], str]:
    if name == "whisper_basic":
        from whisper_normalizer.basic import BasicTextNormalizer

        return BasicTextNormalizer()
    if name == "whisper_english":
        from whisper_normalizer.english import EnglishTextNormalizer

        return EnglishTextNormalizer()
    return {"none": _none, "lower": _lower, "basic": _basic}[name]
