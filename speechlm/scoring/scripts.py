"""Scripts that put no spaces between words, as character classes of the `regex` module."""

from collections.abc import Sequence

# Script extensions (scx) take in the marks that kana share, such as the long vowel "ー".
HAN_OR_KANA = r"[[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]&&[\p{L}\p{N}]]"
# Line-break class SA: Thai, Lao, Khmer, Burmese and the Tai scripts.
OTHER_UNSPACED = r"[\p{Line_Break=SA}\p{Tibetan}\p{Javanese}\p{Balinese}\p{Yi}]"
UNSPACED = rf"[{HAN_OR_KANA}{OTHER_UNSPACED}]"


def share(script: str, texts: Sequence[str]) -> float:
    """Of the letters of about a thousand texts, spread over all."""
    import regex

    text = "".join(texts[:: len(texts) // 1000 + 1])
    letters = "".join(filter(str.isalpha, text))
    return len(regex.findall(script, letters, regex.VERSION1)) / (len(letters) or 1)


def lacks_spaces(texts: Sequence[str]) -> bool:
    """Whether so much is written without spaces that a count of words says little."""
    return share(UNSPACED, texts) > 0.1
