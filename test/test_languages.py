"""Spellings of languages, against transformers' tables and those that corpora use."""

import pytest
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from speechlm.errors import UserError
from speechlm.languages import known_code, whisper_code

SPELLINGS = {
    "en": ["EN", "en-US", "en_GB.UTF-8", "English", "eng_Latn", "<en>", "<|en|>", "English (US)"],
    "jw": ["jv", "jav", "jv_id"],
    "no": ["nb", "nb-NO", "nob", "Norwegian Bokmål"],
    "nn": ["nn-NO", "Norwegian (Nynorsk)"],
    "tl": ["fil", "fil_ph", "Filipino"],
    "he": ["iw", "iw-IL"],
    "zh": ["zh_CN", "zh-Hant-TW", "cmn_hans_cn", "chinese.mandarin"],
    "yue": ["zh-yue", "yue-Hant-HK", "chinese.cantonese"],
    "ht": ["haitian_creole"],
    "de": ["ger", "deu", "de-CH"],
    None: ["tw", "tw-GH", "", "unknown", "no speech", "Swiss German"],
}


def test_every_code_and_name_of_transformers_is_taken():
    for spelling, code in (TO_LANGUAGE_CODE | {code: code for code in LANGUAGES}).items():
        assert whisper_code(spelling) == known_code(spelling.upper()) == code


def test_the_spellings_of_corpora_and_browsers():
    for code, spellings in SPELLINGS.items():
        assert [whisper_code(spelling) for spelling in spellings] == [code] * len(spellings)


def test_a_refusal_corrects_a_name_but_offers_no_other_language_for_a_code():
    with pytest.raises(UserError, match="Did you mean 'English'"):
        known_code("Englsh")
    with pytest.raises(UserError, match=r"no language 'tw'\. It knows en, tt\.$"):
        known_code("tw", ["tt", "en"])
    with pytest.raises(UserError, match="only English, not 'fr'"):
        known_code("fr", ["en"])
