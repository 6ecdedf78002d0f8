"""From a caller's messages to the assistant's next turn."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from speechlm.api.answer import Answer
from speechlm.api.call import Call, OnProgress
from speechlm.errors import UserError, reworded
from speechlm.formats.datadir.messages import Turn, parse_messages
from speechlm.sequence.task import USER

Message = Mapping[str, Any]


def begin_reply(
    call: Call, messages: Sequence[Message], on_progress: OnProgress = None, seed: int | None = None
) -> Answer:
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
        return call.answer([turns], on_progress, seed=seed)


def parsed(message: Message, place: str) -> list[Turn]:
    with reworded(f"{place}: ", "."):
        return parse_messages([message])
