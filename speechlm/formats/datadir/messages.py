"""A conversation as people write it, in the manner of OpenAI, ms-swift, ShareGPT, NeMo or ESPnet.

Nothing here opens a file, so requests from anywhere can be read with it.
"""

import base64
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio.locations import AudioSource, location_of, parts_of, shard_of
from speechlm.formats.datadir.choices import is_choice, with_choices
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.text_files import parse_json

ROLES = ("system", "user", "assistant")
MODALITIES = ("text", "audio")
AUDIO_MARK = "<audio>"

_OTHER_ROLES = {"developer": "system", "human": "user", "gpt": "assistant"}
_QUESTIONS = "question", "query", "instruction", "prompt", "context"
_ANSWERS = "answer", "response", "output", "completion"
_LISTS = "messages", "conversations"
# Qwen-Audio and FunASR put a clip's path into the text.
_INLINE = re.compile(r"<audio>([^<\n]+)</audio>|<\|startofspeech\|>!([^<\n]+)<\|endofspeech\|>")
_UNSUPPORTED = "images", "videos", "tools", "tool_calls"

Turn = tuple[str, str, Any]
"""A role, a modality, and the text or the clip: its bytes, or else whatever named it."""


def parse_messages(messages: Any, audios: Sequence[Any] | None = None) -> list[Turn]:
    """One turn for each text and clip. Given `audios`, each `<audio>` stands for the next one."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError('the dialogue has no list of "messages"')
    clips = deque(audios or ())
    turns, marks = [], 0
    for message in messages:
        for role, modality, content in _turns(message, audios):
            if modality == "audio" and content is None:
                marks += 1
                content = clips.popleft() if clips else None
            turns.append((role, modality, content))
    if marks != len(audios or ()):
        raise UserError(
            f"the marks and the clips do not match ({marks} {AUDIO_MARK} for "
            f"{len(audios or ())} in `audios`; give one mark for each clip)"
        )
    if all(modality == "text" for _, modality, _ in turns):
        _refuse_clips_beside_content(messages)
    return turns


def _refuse_clips_beside_content(messages: Iterable[Any]) -> None:
    fields = (field for one in messages if isinstance(one, Mapping) for field in one.items())
    for name, value in fields:
        if name not in ("content", "value") and names_clip(value):
            raise UserError(
                f"a message has a clip beside its content ({name!r:.40}; make it a part of the "
                "content, or remove it)"
            )


def _turns(message: Any, audios: Sequence[Any] | None) -> Iterator[Turn]:
    if not isinstance(message, Mapping):
        yield _triple(message)
        return
    role = _role(message.get("role", message.get("from")))
    content = _content(message)
    _refuse_unsupported(message)
    if message.get("weight") == 0 or message.get("loss") is False:
        raise UserError("an answer cannot be left out of the loss (remove `weight` or `loss`)")
    parts = [content] if isinstance(content, str) else content
    if isinstance(content, str) and audios is not None:
        parts = _with_inline_clips(content)
    if not isinstance(parts, list | tuple) or not parts:
        raise UserError(f"a message has no content ({str(message)[:100]})")
    # In a list of parts, a mark is plain text unless there are clips for it.
    has_marks = audios is not None and (isinstance(content, str) or len(audios) > 0)
    for modality, run in groupby((_part(one, audios is not None) for one in parts), itemgetter(0)):
        values = [value for _, value in run]
        if modality == "audio":
            yield from ((role, modality, value) for value in values)
            continue
        text = "".join(values)
        for piece in re.split(f"({AUDIO_MARK})", text) if has_marks else [text]:
            if has_marks and piece == AUDIO_MARK:
                yield role, "audio", None
            elif piece or (not text and len(values) == len(parts)):
                yield role, "text", piece


def _with_inline_clips(text: str) -> list[Any]:
    pieces = _INLINE.split(text)  # A text, and the two groups of each match with the next text.
    return [{"audio": one} if n % 3 else one for n, one in enumerate(pieces) if one] or [text]


def _content(message: Mapping[str, Any]) -> Any:
    """NeMo and Kimi-Audio state the kind beside it. A clip's path must not be taken for words."""
    content = message.get("content", message.get("value"))
    kind = message.get("type") or message.get("message_type")
    if kind in ("audio", "audio-text", "image", "video") and not _has_parts(content):
        times = {name: message.get(name) for name in ("offset", "duration")}
        return [{"type": kind, "audio": content} | times]
    return content


def _has_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(isinstance(x, Mapping) for x in content)


def names_clip(value: Any) -> bool:
    """A path or a mixture, also as the first of a list or as Hugging Face exports it."""
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("path") if isinstance(value, Mapping) else value
    names = parts_of(value if isinstance(value, str) else "")
    return all(name.lower().endswith(AUDIO_SUFFIXES) or shard_of(name) for name in names)


def _triple(message: Any) -> Turn:
    if not (
        isinstance(message, list | tuple)
        and len(message) == 3
        and all(isinstance(part, str) and "\0" not in part for part in message)
    ):
        raise UserError(
            f"a message is not {{role, content}} or [role, modality, content] ({message!s:.100})"
        )
    role, modality, content = _role(message[0]), message[1].strip().lower(), message[2]
    if modality not in MODALITIES:
        raise UserError(f"a modality is not supported ({modality!r:.40}; use text or audio)")
    return role, modality, " ".join(content.split()) if modality == "text" else content.strip()


def _role(written: Any) -> str:
    role = str(written).strip().lower()
    if (role := _OTHER_ROLES.get(role, role)) not in ROLES:
        raise UserError(f"a role is unknown ({role!r:.40}; use {', '.join(ROLES)})")
    return role


def _part(part: Any, may_cut: bool) -> tuple[str, Any]:
    """Its modality and content, which is None for a clip that `audios` holds."""
    part = {"text": part} if isinstance(part, str) else part
    if not isinstance(part, Mapping):
        raise UserError(f"a part of a message is not an object ({part!s:.100})")
    given = {key: value for key, value in part.items() if value is not None}
    kind = str(given.get("type") or next(iter(given), None))
    if kind in ("text", "input_text", "output_text"):
        if not isinstance(text := given.get("text"), str) or re.search("[\0\ud800-\udfff]", text):
            raise UserError(f"a text part holds no valid `text` ({part!a:.100})")
        return "text", text
    if kind not in ("audio", "input_audio", "audio_url"):
        raise UserError(f"a kind of content is not supported ({kind!r:.40}; use text or audio)")
    keys = "input_audio", "audio", "audio_url", "url", "path", "base64"
    key = next((key for key in keys if key in given), "")
    clip = _clip({key: given[key]} if key == "base64" else given[key]) if key else None
    start, end = _times(given)
    if not start and end is None:
        return "audio", clip
    if not (may_cut and isinstance(clip, str)):
        raise UserError("a clip's times are read only beside its path, in a corpus (cut the clip)")
    return "audio", location_of(AudioSource(clip, start, end))


def _times(part: Mapping[str, Any]) -> tuple[float, float | None]:
    """As NeMo or Qwen-Omni states them. As in a manifest, a duration alone is not trusted."""
    names = "audio_start", "audio_end", *(("offset", "duration") if "offset" in part else ())
    for name in filter(part.__contains__, names):
        if not (isinstance(part[name], int | float) and 0 <= part[name] < 1e6):
            raise UserError(f"a clip's time is not in seconds ({name} is {part[name]!r:.40})")
    start = part.get("offset", part.get("audio_start", 0))
    has_duration = "offset" in part and "duration" in part
    return start, start + part["duration"] if has_duration else part.get("audio_end")


def _clip(value: Any) -> Any:
    encoded = None
    if isinstance(value, UserError):  # A reader says why there is none.
        raise value
    if isinstance(value, Mapping):
        encoded = value.get("data", value.get("base64"))
        value = encoded or value.get("url") or value.get("path")
    if isinstance(value, str) and value.startswith("data:"):
        encoded = value.partition(",")[2]
    if encoded is not None:
        try:
            value = base64.b64decode("".join(encoded.split()), validate=True)
        except (ValueError, AttributeError):
            raise UserError("the `data` of a clip is not base64") from None
    if value is None or (isinstance(value, str | bytes) and not value):
        raise UserError("an audio part holds no clip")
    return value


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if fields.get(name) and fields[name] != "[]":
            raise UserError(f"only text and audio are supported (remove `{name}`)")


def content_fields(row: Mapping[str, Any]) -> dict[str, str]:
    """By what they hold, the names of a row's fields that make a conversation. Empty if none do."""
    names = {name.strip().lower(): name for name in row}

    def find(*choices: str) -> str | None:
        given = [names[choice] for choice in choices if choice in names]
        free = [name for name in given if name not in found.values() and row[name] is not None]
        # AudioBench calls its clip the context.
        return next((n for n in free if n != names.get("context") or not names_clip(row[n])), None)

    found: dict[str, str | None] = {}
    found["messages"] = find(*_LISTS)
    if found["messages"] is None:
        found = {"question": find(*_QUESTIONS), "answer": find(*_ANSWERS)}
        if None in found.values():
            return {}
        found |= {kind: find(kind) for kind in ("instruction", "input", "context", "history")}
        found |= {name: find(name) for name in names if is_choice(name)}
    found |= {"system": find("system", "system_prompt"), "audios": find("audios", "audio")}
    return {kind: name for kind, name in found.items() if name}


def content_columns(names: Iterable[str]) -> dict[str, str]:
    """`content_fields` by the names alone, whatever the values are."""
    return content_fields(dict.fromkeys(names, ""))


def parse_row(row: Mapping[str, Any]) -> list[Turn]:
    """A list of messages, or a question with its answer; either with `audios` and `system`."""
    fields = {kind: row[name] for kind, name in content_fields(row).items()}
    _refuse_unsupported(row)
    if reason := why_skipped(row):
        raise UserError(reason)
    audios = fields.get("audios") or []
    audios = [_clip(one) for one in (audios if isinstance(audios, list) else [audios])]
    messages = _exchange(fields, len(audios)) if "question" in fields else fields.get("messages")
    messages = _as_list(messages)
    if isinstance(messages, list) and all(isinstance(one, list) for one in messages):
        return parse_messages(messages)  # ESPnet's other fields are only labels.
    for name in "kto_tag", *["label"] * ("messages" in fields):  # Data for preference training.
        if str(row.get(name)).lower() == "false":
            raise UserError(f"`{name}` marks its answer as bad (if it does not, rename that field)")
    turns = parse_messages(messages, audios)
    if fields.get("system") and turns[0][0] != "system":
        turns = parse_messages([{"role": "system", "content": fields["system"]}]) + turns
    answers = (content for role, _, content in turns if role == "assistant")
    if not any(not isinstance(content, str) or content.strip() for content in answers):
        raise UserError("the conversation has no answer (add a turn of the assistant)")
    return turns


def why_skipped(row: Mapping[str, Any]) -> str:
    """By NeMo's mark, if it has one."""
    custom = row["custom"] if isinstance(row.get("custom"), Mapping) else {}
    mark = str(row.get("_skipme") or custom.get("_skipme") or "")
    is_marked = mark.lower() not in ("", "false", "0", "0.0")
    return f"the corpus marks it to be skipped (_skipme is {mark[:60]!r})" if is_marked else ""


def _as_list(messages: Any) -> Any:
    """Tables also hold them as JSON text, or as a list for each of their keys."""
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        return parse_json(messages, "the messages")
    if isinstance(messages, dict) and all(isinstance(one, list) for one in messages.values()):
        with suppress(ValueError):
            rows = zip(*messages.values(), strict=True)
            return [dict(zip(messages, row, strict=True)) for row in rows]
    return messages


def _exchange(fields: Mapping[str, Any], clips: int) -> list[dict[str, Any]]:
    history = fields.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in history
    ):
        raise UserError("`history` is not a list of [question, answer]")
    # Beside a clip, a context is its transcript, which would give the answer away.
    kinds = "instruction", "question", "input", *["context"] * (not clips)
    question = "\n".join(dict.fromkeys(filter(None, (_text(fields.get(key)) for key in kinds))))
    if choices := {name: fields[name] for name in fields if is_choice(name)}:
        question = with_choices(question, choices, _text(fields["answer"]))
    texts = [_text(text) for pair in history for text in pair]
    if not any(AUDIO_MARK in text for text in (*texts, question)):
        question = AUDIO_MARK * clips + question
    texts += [question, _text(fields["answer"])]
    return [{"role": ROLES[1 + n % 2], "content": text} for n, text in enumerate(texts)]


def _text(value: Any) -> str:
    """An answer may well be stored as a number, or as a list of one."""
    value = next(iter(value), None) if isinstance(value, list) and len(value) < 2 else value
    if isinstance(value, list | dict):
        raise UserError(
            f"a question or an answer is not text ({value!s:.100}; write it as one text, "
            "or give each its own row)"
        )
    if names_clip(value) and len(value.split()) == 1:
        raise UserError(
            f"a clip's path would be taken for a question or an answer ({value:.100}; call that "
            "field `audio`, or write `messages` with an audio part)"
        )
    return "" if value is None else str(value)
