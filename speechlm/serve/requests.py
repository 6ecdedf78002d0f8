"""The fields of OpenAI's audio requests, and which of them the server cannot honour."""

from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, BeforeValidator, Field, model_validator

MAX_INPUT_CHARACTERS = 4096


def _voice_name(voice: Any) -> Any:
    return voice.get("id", voice) if isinstance(voice, dict) else voice


class _Request(BaseModel, extra="allow"):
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


class TranslationRequest(_Request):
    file: UploadFile
    language: str | None = None
    prompt: str = Field("", max_length=MAX_INPUT_CHARACTERS)
    response_format: Literal["json", "text", "verbose_json"] = "json"
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    stream: bool = False


class TranscriptionRequest(TranslationRequest):
    chunking_strategy: str = "auto"
    granularities: list[str] = Field([], alias="timestamp_granularities[]")

    def ignored(self, **is_ignored: object) -> list[str]:
        return super().ignored(
            **is_ignored,
            chunking_strategy=self.chunking_strategy != "auto",
            timestamp_granularities=set(self.granularities) - {"segment"},
        )


class SpeechRequest(_Request):
    input: str = Field(max_length=MAX_INPUT_CHARACTERS)
    voice: Annotated[str | None, BeforeValidator(_voice_name)] = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = 1
    stream: bool = False
    stream_format: Literal["audio"] = "audio"
    """A client that asks for events could not read anything else."""
    seed: int | None = Field(None, ge=0)
