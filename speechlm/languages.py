"""From any usual spelling of a language to Whisper's code for it."""

import difflib
import re
from collections.abc import Collection

from speechlm.errors import UserError

# Whisper's code; then the language's other ISO 639 codes, and those of the members that corpora
# use for it (`cmn`, `arb`); then its English names.
_TABLE = """
af afr: Afrikaans
am amh: Amharic
ar ara arb: Arabic, Standard Arabic, Modern Standard Arabic
as asm: Assamese
az aze azj: Azerbaijani, Azeri
ba bak: Bashkir
be bel: Belarusian
bg bul: Bulgarian
bn ben: Bengali, Bangla
bo bod tib: Tibetan
br bre: Breton
bs bos: Bosnian
ca cat: Catalan, Valencian
cs ces cze: Czech
cy cym wel: Welsh
da dan: Danish
de deu ger: German
el ell gre: Greek, Modern Greek
en eng: English, American English, British English
es spa: Spanish, Castilian
et est ekk: Estonian
eu eus baq: Basque
fa fas per pes: Persian, Farsi
fi fin: Finnish
fo fao: Faroese
fr fra fre: French
gl glg: Galician
gu guj: Gujarati
ha hau: Hausa
haw: Hawaiian
he iw heb: Hebrew
hi hin: Hindi
hr hrv: Croatian
ht hat: Haitian Creole, Haitian
hu hun: Hungarian
hy hye arm: Armenian
id in ind: Indonesian
is isl ice: Icelandic
it ita: Italian
ja jpn: Japanese
jw jv jav: Javanese
ka kat geo: Georgian
kk kaz: Kazakh
km khm: Khmer
kn kan: Kannada
ko kor: Korean
la lat: Latin
lb ltz: Luxembourgish, Letzeburgesch
ln lin: Lingala
lo lao: Lao
lt lit: Lithuanian
lv lav lvs: Latvian
mg mlg plt: Malagasy
mi mri mao: Maori, Māori
mk mkd mac: Macedonian
ml mal: Malayalam
mn mon khk: Mongolian
mr mar: Marathi
ms msa may zsm zlm: Malay
mt mlt: Maltese
my mya bur: Burmese, Myanmar
ne nep npi: Nepali
nl nld dut: Dutch, Flemish
nn nno: Nynorsk, Norwegian Nynorsk
no nb nor nob: Norwegian, Bokmål, Bokmal, Norwegian Bokmål, Norwegian Bokmal
oc oci: Occitan
pa pan: Punjabi, Panjabi
pl pol: Polish
ps pus pbt: Pashto, Pushto
pt por: Portuguese, Brazilian Portuguese
ro mo ron rum: Romanian, Moldavian, Moldovan
ru rus: Russian
sa san: Sanskrit
sd snd: Sindhi
si sin: Sinhala, Sinhalese
sk slk slo: Slovak
sl slv: Slovenian, Slovene
sn sna: Shona
so som: Somali
sq sqi alb als: Albanian
sr srp: Serbian
su sun: Sundanese
sv swe: Swedish
sw swa swh: Swahili, Kiswahili
ta tam: Tamil
te tel: Telugu
tg tgk: Tajik
th tha: Thai
tk tuk: Turkmen
tl tgl fil: Tagalog, Filipino
tr tur: Turkish
tt tat: Tatar
uk ukr: Ukrainian
ur urd: Urdu
uz uzb uzn: Uzbek
vi vie: Vietnamese
yi ji yid ydd: Yiddish
yo yor: Yoruba
yue: Cantonese, Cantonese Chinese, Yue Chinese
zh zho chi cmn: Chinese, Mandarin, Mandarin Chinese
"""
_ROWS = [line.lower().split(": ") for line in _TABLE.strip().splitlines()]
_NAMES = {name: codes.split()[0] for codes, names in _ROWS for name in names.split(", ")}
_CODES = {code: codes.split()[0] for codes, _ in _ROWS for code in codes.split()} | _NAMES


def whisper_code(language: str, added: Collection[str] = ()) -> str | None:
    """`fr` for `FR`, `fra`, `fr-CA`, `fr_FR.UTF-8` and `French`; None if no Whisper has it.

    The codes `added` are also known, as to a model that has been given tokens for them.
    """
    text = language.strip().strip("<|>[]").lower()
    if whole := _CODES.get(" ".join(re.split(r"[\s_-]+", text))):
        return whole
    tags = (tag.strip(" )") for tag in re.split(r"[-_.@(,]", text))
    first, *rest = (_CODES.get(tag, tag if tag in added else None) for tag in tags)
    # What follows a language is a script or a region, except in `zh-yue` and `no-nynorsk`.
    narrower = {"zh": "yue", "no": "nn"}.get(first or "")
    return narrower if narrower and narrower in rest else first


def language_name(code: str) -> str:
    """The English name for one of Whisper's codes. An added language has only its code."""
    return next((name.title() for name, own in _NAMES.items() if own == code), code)


def known_code(language: str, known: Collection[str] = frozenset(_CODES.values())) -> str:
    """`whisper_code`, or a refusal if that is not among the `known` codes of one model."""
    if (code := whisper_code(language, known)) is not None and code in known:
        return code
    if list(known) == ["en"]:
        raise UserError(f"this Whisper knows only English, not {language!r}.")
    # Only a name can be misspelt: a code that looks like another is another language.
    names = [name for name, code in _NAMES.items() if code in known and len(language) > 3]
    nearest = difflib.get_close_matches(language.lower(), names, n=1, cutoff=0.8)
    advice = f"Did you mean {nearest[0].title()!r}?" if nearest else None
    raise UserError(
        f"this Whisper knows no language {language!r}. "
        + (advice or f"It knows {', '.join(sorted(known))}.")
    )
