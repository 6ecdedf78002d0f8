"""One spelling for texts that a reader cannot tell apart."""

import unicodedata

import regex

_NON_JOINER, _JOINER = "\N{ZERO WIDTH NON-JOINER}", "\N{ZERO WIDTH JOINER}"
_BEFORE_JOINING = r"(?=\p{Joining_Type=T}*[\p{Joining_Type=D}\p{Joining_Type=R}])"
# As in RFC 5892, a joiner shows after a virama, and a non-joiner between letters that would join.
_INVISIBLE = regex.compile(
    rf"(?<=\p{{ccc=Virama}}){_JOINER}(*SKIP)(*FAIL)"
    rf"|(?<=\p{{ccc=Virama}}){_NON_JOINER}(?=\p{{L}})(*SKIP)(*FAIL)"
    rf"|(?<=\p{{Joining_Type=D}}[\p{{Joining_Type=T}}{_NON_JOINER}]*){_NON_JOINER}"
    rf"{_BEFORE_JOINING}(*SKIP)(*FAIL)"
    r"|[[\p{Default_Ignorable_Code_Point}\p{Cc}]--\s]",
    regex.VERSION1,
)
_SAME_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("’‘ʼʻ′", "'"),
        **dict(zip("۰۱۲۳۴۵۶۷۸۹", "٠١٢٣٤٥٦٧٨٩", strict=True)),
        # Romanian's comma below, and the cedilla that old keyboards have for it.
        **dict(zip("ȘșȚț", "ŞşŢţ", strict=True)),
    }
)
_SAME_SEQUENCES = {
    "\u0e40\u0e40": "\u0e41",  # Thai and Lao: two of the vowel e for one ae.
    "\u0ec0\u0ec0": "\u0ec1",
    "\u09a4\u09cd\u200d": "\u09ce",  # Bengali's khanda ta and Malayalam's chillus, spelt out.
    **{
        f"{consonant}\u0d4d\u200d": chillu
        for consonant, chillu in zip("ണനരലളക", "ൺൻർൽൾൿ", strict=True)
    },
}
_SEQUENCE = regex.compile("|".join(_SAME_SEQUENCES))
# Thai and Lao draw the ring of the vowel am under the tone mark, whichever was typed first.
_RING_AND_TONE = regex.compile("([\u0e4d\u0ecd])([\u0e48-\u0e4b\u0ec8-\u0ecb])")
# Arabic's yeh and kaf differ from Persian's only at the end of a word.
_PERSIAN = {"\u064a": "\u06cc", "\u0643": "\u06a9"}
_JOINED_YEH_OR_KAF = regex.compile(rf"[\u064a\u0643](?![\p{{Mn}}]*{_NON_JOINER}){_BEFORE_JOINING}")

_TWINS = {
    "Cyrillic": ("ABCEHIJKMOPSTXaceijopsxyëï", "АВСЕНІЈКМОРЅТХасеіјорѕхуёї"),
    "Greek": ("ABEHIKMNOPTXYZo", "ΑΒΕΗΙΚΜΝΟΡΤΧΥΖο"),
}
_MIXED_WORD = regex.compile(r"\b(?=\w*\p{Latin})(?=\w*[\p{Cyrillic}\p{Greek}])\w+")


def _in_one_alphabet(found: regex.Match[str]) -> str:
    """A word with a letter from the wrong keyboard, such as a Latin i in Ukrainian."""
    for script, (latin, other) in _TWINS.items():
        for source, target, alphabet in ((latin, other, script), (other, latin, "Latin")):
            word = found[0].translate(str.maketrans(source, target))
            if regex.fullmatch(rf"[\p{{{alphabet}}}\P{{L}}]+", word):
                return word
    return found[0]


def unify(text: str) -> str:
    if text.isascii() and text.isprintable():
        return text
    text = _INVISIBLE.sub("", text.replace("´", "'"))  # NFKC would make it a space and an accent.
    text = unicodedata.normalize("NFKC", text).translate(_SAME_CHARACTERS)
    text = _SEQUENCE.sub(lambda found: _SAME_SEQUENCES[found[0]], text)
    text = _RING_AND_TONE.sub(r"\2\1", text)
    text = _JOINED_YEH_OR_KAF.sub(lambda found: _PERSIAN[found[0]], text)
    return _MIXED_WORD.sub(_in_one_alphabet, text)
