"""Transcripts that were written out as one model's targets, with its tags around the words."""

import re
from typing import NamedTuple

from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.disk_table import DiskTable

_QWEN = re.compile(r"(language (None|(?P<language>[^<]{1,40})))?<asr_text>")
_WHISPER = re.compile(r"<\|(startoftranscript|\d+\.\d\d)\|>")
_OWSM = re.compile(
    r"<(nolang|(?P<language>[a-z]{2,3}))><(asr|transcribe|(?P<translated>st_[a-z]{2,3}))>"
)
_OWSM_TIME = re.compile(r"<(\d+\.\d\d|notimestamps)>")


class Untagged(NamedTuple):
    text: str
    language: str = ""
    fault: str = ""
    """Why it is no transcript."""


def without_tags(text: str) -> Untagged:
    if start := _QWEN.match(text):
        return Untagged(text[start.end() :], start["language"] or "")
    if _WHISPER.match(text):
        return Untagged(re.sub(r"<\|[\w.]+\|>", " ", text))
    if not (start := _OWSM.match(text)):
        return Untagged(text)
    if start["translated"]:  # OWSM's data has the same audio once more for each translation.
        return Untagged("", fault=f"its text is a translation ({start[0]}; remove that to use it)")
    return Untagged(_OWSM_TIME.sub(" ", text[start.end() :]), start["language"] or "")


def is_tagged(text: str) -> bool:
    return without_tags(text).text != text


def untagged(corpus: Corpus) -> Corpus:
    """Of a corpus that was read as tables. A manifest's rows lose their tags one by one."""
    texts = corpus.tables.get("text", {})
    if not any(map(is_tagged, texts.values())):
        return corpus
    found = DiskTable((key, without_tags(text)) for key, text in texts.items())
    corpus.tables["text"] = DiskTable(
        (key, " ".join(one.text.split())) for key, one in found.items()
    )
    if any(one.language for one in found.values()):
        given, none = corpus.tables.get("utt2lang", {}), Untagged("")
        rows = ((key, given.get(key) or found.get(key, none).language) for key in corpus.ids())
        corpus.tables["utt2lang"] = DiskTable((key, "_".join(name.split())) for key, name in rows)
    if faults := [Rejection(key, "text", one.fault) for key, one in found.items() if one.fault]:
        corpus = corpus.without(row.id for row in faults)
        corpus.rejected += faults
    return corpus
