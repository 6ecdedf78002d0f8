"""Transcripts that were written out as one model's targets, with its tags around the words."""

import re
from typing import NamedTuple

_QWEN = re.compile(r"(language (None|(?P<language>[^<]{1,40})))?<asr_text>")
_WHISPER = re.compile(r"<\|(startoftranscript|\d+\.\d\d|(\w+\|><\|)?transcribe|notimestamps)\|>")
_SENSE_VOICE = re.compile(r"(<\|\w+\|>){3}<\|(with|wo)itn\|>")
_OWSM = re.compile(
    r"<(nolang|(?P<language>[a-z]{2,3}))><(asr|transcribe|(?P<translated>st_[a-z]{2,3}))>"
)
_SPHINX = re.compile(r"<s>(.*)</s>(\s*\(\S+\))?\s*", re.DOTALL)  # It may end with the id.
_OWSM_TIME = re.compile(r"<(\d+\.\d\d|notimestamps)>")


class Untagged(NamedTuple):
    text: str
    language: str = ""
    fault: str = ""
    """Why it is no transcript."""


def without_tags(text: str) -> Untagged:
    if start := _QWEN.match(text):
        return Untagged(text[start.end() :], start["language"] or "")
    if _WHISPER.match(text) or _SENSE_VOICE.match(text):
        return Untagged(re.sub(r"<\|[\w.]+\|>", " ", text))
    if whole := _SPHINX.fullmatch(text):
        return Untagged(re.sub("</?s>", " ", whole[1]))
    if not (start := _OWSM.match(text)):
        return Untagged(text)
    if start["translated"]:  # OWSM's data has the same audio once more for each translation.
        return Untagged("", fault=f"its text is a translation ({start[0]}; remove that to use it)")
    return Untagged(_OWSM_TIME.sub(" ", text[start.end() :]), start["language"] or "")


def is_tagged(text: str) -> bool:
    return without_tags(text).text != text
