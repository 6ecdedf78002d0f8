"""From a caller's messages to the turns of a dialogue."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.datadir.messages import Turn, parse_messages
from speechlm.sequence.task import USER

Message = Mapping[str, Any]


@contextmanager
def turns_of(messages: Sequence[Message]) -> Iterator[list[Turn]]:
    """Clips that came as bytes are files meanwhile."""
    turns: list[Turn] = []
    with tempfile.TemporaryDirectory(prefix="speechlm-chat-") as folder:
        for number, message in enumerate(messages):
            for role, modality, content in parsed(message, f"messages[{number}]"):
                if isinstance(content, bytes):
                    path = Path(folder, f"messages[{number}]-{len(turns)}")
                    path.write_bytes(content)
                    content = path
                turns.append((role, modality, content))
        if not turns or turns[-1][0] != USER:
            raise UserError("there is nothing to answer. End the messages with one of the user's.")
        yield turns


def parsed(message: Message, place: str) -> list[Turn]:
    try:
        return parse_messages([message])
    except UserError as error:
        raise UserError(f"{place}: {error}.") from None
