"""From OpenAI-style messages to the turns of a dialogue."""

import base64
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.datadir.messages import ROLES

Message = Mapping[str, Any]

_PARTS = (
    'Give {"type": "text", "text": ...}, {"type": "audio", "audio": a path or (samples, rate)} '
    'or {"type": "input_audio", "input_audio": {"data": base64}}.'
)


@contextmanager
def turns_of(messages: Sequence[Message]) -> Iterator[list[tuple[str, str, Any]]]:
    """(role, modality, content) for each part. Clips that came as base64 are files meanwhile."""
    turns: list[tuple[str, str, Any]] = []
    with tempfile.TemporaryDirectory(prefix="speechlm-chat-") as folder:
        for number, message in enumerate(messages):
            try:
                for role, modality, content in _turns(message):
                    if isinstance(content, bytes):
                        (path := Path(folder, f"messages[{number}]-{len(turns)}")).write_bytes(
                            content
                        )
                        content = path
                    turns.append((role, modality, content))
            except UserError as error:
                raise UserError(f"messages[{number}]: {error}") from None
        if not turns or turns[-1][0] != "user":
            raise UserError("there is nothing to answer. End the messages with one of the user's.")
        yield turns


def _turns(message: Message) -> list[tuple[str, str, Any]]:
    role, content = message.get("role"), message.get("content")
    role = "system" if role == "developer" else role
    if role not in ROLES:
        raise UserError(f"the role is {role!r}. Use {', '.join(ROLES)}.")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    found = [(role, *_part(part)) for part in parts]
    turns = [turn for turn in found if turn[1] == "audio" or turn[2].strip()]
    if not turns and role == "user":
        raise UserError("it is empty. Give it a text or a clip.")
    return turns


def _part(part: Any) -> tuple[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return "text", text
        case {"type": "audio", "audio": str() | Path() | tuple((_, _)) as audio}:
            return "audio", audio
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return "audio", from_base64(data)
    raise UserError(f"a part is not understood ({str(part)[:80]}). {_PARTS}")


def from_base64(data: str) -> bytes:
    """Also with line breaks, or as a `data:` URL."""
    if data.startswith("data:"):
        data = data.partition(",")[2]
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise UserError(
            "input_audio.data is not base64. Encode the file's bytes; no path or URL is opened."
        ) from None
