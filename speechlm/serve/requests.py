"""What OpenAI's requests have in common, and naming the fields that the server cannot honour."""

import logging
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from fastapi import Response
from pydantic import BaseModel, model_validator

logger = logging.getLogger(__name__)

IGNORED_HEADER = "X-Ignored-Fields"
MAX_INPUT_CHARACTERS = 4096


class ApiRequest(BaseModel, extra="allow"):
    model: str | None = None
    """Clients must name one, and many know only OpenAI's. It stands for the server's."""
    user: str | None = None
    """For OpenAI's own records."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, body: Any) -> Any:
        """Some clients write null or nothing for each option that is not set."""
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value not in (None, "")}

    def ignored(self, **is_ignored: object) -> list[str]:
        """The unknown fields, and the given ones."""
        return [*(name for name, value in is_ignored.items() if value), *(self.model_extra or ())]


def naming(ignored: Iterable[str], response: Response) -> Response:
    """The names are the client's, so they are quoted, and their length is limited."""
    if names := ", ".join(quote(name, "[]", errors="replace") for name in ignored)[:1000]:
        logger.warning(f"a request's fields had no effect: {names}")
        response.headers[IGNORED_HEADER] = names
    return response
