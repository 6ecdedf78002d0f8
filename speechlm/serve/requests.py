"""The fields of OpenAI's audio requests. One that cannot be honoured is refused, never ignored."""

from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

MAX_INPUT_CHARACTERS = 4096


def _only(supported: object, reason: str) -> AfterValidator:
    """For an option of which one value describes what the server does anyway."""

    def check(value: object) -> object:
        if value != supported:
            raise ValueError(f"{reason}; leave this field out")
        return value

    return AfterValidator(check)


def _voice_name(voice: Any) -> Any:
    return voice.get("id", voice) if isinstance(voice, dict) else voice


class _Request(BaseModel, extra="forbid"):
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


class TranscriptionRequest(_Request):
    file: UploadFile
    language: str | None = None
    response_format: Literal["json", "text", "verbose_json"] = "json"
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    stream: Annotated[bool, _only(False, "answers are not streamed")] = False
    chunking_strategy: Annotated[str, _only("auto", "the model cuts the audio itself")] = "auto"
    granularities: list[Annotated[str, _only("segment", "words have no times")]] = Field(
        [], alias="timestamp_granularities[]"
    )


class SpeechRequest(_Request):
    input: str = Field(max_length=MAX_INPUT_CHARACTERS)
    voice: Annotated[str | None, BeforeValidator(_voice_name)] = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: Annotated[float, _only(1, "the model speaks at one speed")] = 1
    stream: Annotated[bool, _only(False, "answers are not streamed")] = False
    stream_format: Annotated[str, _only("audio", "there are no server-sent events")] = "audio"
    seed: int | None = Field(None, ge=0)
