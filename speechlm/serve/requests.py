"""The fields of OpenAI's audio requests. Those not named here, such as `model`, are ignored."""

from typing import Annotated, Any, Literal

from fastapi import UploadFile
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

MAX_INPUT_CHARACTERS = 4096


def _only(supported: object, reason: str) -> AfterValidator:
    """For an option whose other values would change the answer, and so cannot be ignored."""

    def check(value: object) -> object:
        if value != supported:
            raise ValueError(f"{reason}; leave this field out")
        return value

    return AfterValidator(check)


def _voice_name(voice: Any) -> Any:
    return voice.get("id", voice) if isinstance(voice, dict) else voice


class TranscriptionRequest(BaseModel):
    file: UploadFile
    language: str | None = None
    response_format: Literal["json", "text", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, allow_inf_nan=False)
    stream: Annotated[bool, _only(False, "answers are not streamed")] = False
    granularities: list[Annotated[str, _only("segment", "words have no times")]] = Field(
        [], alias="timestamp_granularities[]"
    )


class SpeechRequest(BaseModel):
    input: str = Field(min_length=1, max_length=MAX_INPUT_CHARACTERS)
    voice: Annotated[str | None, BeforeValidator(_voice_name)] = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: Annotated[float, _only(1, "the model speaks at one speed")] = 1
    stream_format: Annotated[str, _only("audio", "there are no server-sent events")] = "audio"
    seed: int | None = Field(None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        """Some clients write null for each option that is not set."""
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}
