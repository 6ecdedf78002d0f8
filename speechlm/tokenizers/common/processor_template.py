"""A conversation as the text that an audio LLM's processor makes of it.

A few trials show how its template wants to be spoken to.
"""

import inspect
import re
from typing import TYPE_CHECKING, Any

from speechlm.errors import UserError
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.common.chat_template import CLIP, Messages

if TYPE_CHECKING:
    from speechlm.tokenizers.common.audio_processor import AudioProcessor

# As a whole instruction: ask for a transcript in the model's own way.
TRANSCRIBE = "<transcribe>"
PLAIN_REQUEST = "Transcribe the speech."
FIRST, SECOND, THIRD = "alpha", "beta", "gamma"


class ProcessorTemplate:
    def __init__(self, processor: "AudioProcessor", tokenizer: Any, language: str | None) -> None:
        """`tokenizer` has a template in Jinja, for a processor that has none."""
        self._processor = processor
        self._owner = processor.inner if processor.inner.chat_template else tokenizer
        self._mark: str | None = None
        """What stands for a clip in a text, if the template takes no list of parts."""
        if not self._takes_parts():
            self._mark = processor.audio_token if processor.takes_text else self._own_mark()
        self._reads_user = FIRST in self._apply([_message("user", CLIP + FIRST)])
        turns = _message("user", FIRST), _message("assistant", SECOND), _message("user", THIRD)
        after = self._apply(list(turns), is_prompt=False).partition(SECOND)[2]
        self._has_turns = THIRD in after
        ends = [one.content for one in tokenizer.added_tokens_decoder.values() if one.special]
        self._end: str = next(filter(after.startswith, ends), tokenizer.eos_token)
        self._transcription = self._own_transcription(language)

    def __call__(self, messages: Messages, is_prompt: bool) -> str:
        if is_prompt:
            return self._prompt(messages)
        # Not every template closes the last answer, or writes it at all.
        return self._prompt(messages[:-1]) + messages[-1]["content"] + self._end

    def _prompt(self, messages: Messages) -> str:
        if messages == [_message("user", CLIP + TRANSCRIBE)]:
            return self._transcription or self._prompt([_message("user", CLIP + PLAIN_REQUEST)])
        if not self._has_turns and any(one["role"] == "assistant" for one in messages):
            raise UserError("the model's chat template holds only one question and its answer")
        if not self._reads_user:  # It would drop the text, but takes a context as the system's.
            texts = (text for one in messages for text in one["content"].split(CLIP) if text)
            clips = CLIP * sum(one["content"].count(CLIP) for one in messages)
            messages = [_message("system", "\n".join(texts)), _message("user", clips)]
        return self._apply(messages)

    def _apply(self, messages: Messages, is_prompt: bool = True) -> str:
        given = [{**one, "content": self._content(one["content"])} for one in messages]
        text = self._owner.apply_chat_template(
            given, tokenize=False, add_generation_prompt=is_prompt
        )
        return text.replace(self._processor.audio_token, CLIP)

    def _content(self, text: str) -> str | list[dict[str, str]]:
        if self._mark is not None:
            return text.replace(CLIP, self._mark)
        return [
            {"type": "audio", "audio": ""} if part == CLIP else {"type": "text", "text": part}
            for part in re.split(f"({CLIP})", text)
            if part
        ]

    def _takes_parts(self) -> bool:
        try:
            return CLIP in self._apply([_message("user", CLIP)])
        except Exception:  # A template may raise anything.
            return False

    def _own_mark(self) -> str:
        text = self._text(self._processor.conversation([FIRST, self._processor.silence(1), SECOND]))
        return text.partition(FIRST)[2].partition(SECOND)[0]

    def _own_transcription(self, language: str | None) -> str | None:
        processor = self._processor
        request = getattr(processor.inner, "apply_transcription_request", None)
        taken = inspect.signature(request).parameters if request else {}
        if language and "language" not in taken:
            raise UserError("the model's processor takes no language")
        if request is None:
            return None
        known = {"model_id": "", "sampling_rate": processor.sample_rate, "format": "wav"}
        options = {key: v for key, v in (known | {"language": language}).items() if key in taken}
        try:
            with pretrained.quiet():
                return self._text(request(audio=[processor.silence(1)], **options))
        except ValueError as error:
            raise UserError(f"the model's processor refuses ({pretrained.cause(error)})") from None

    def _text(self, inputs: Any) -> str:
        text = self._processor.inner.tokenizer.decode(inputs["input_ids"][0].tolist())
        return re.sub(f"(?:{re.escape(self._processor.audio_token)})+", CLIP, text)


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
