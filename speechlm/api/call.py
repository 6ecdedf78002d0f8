"""One task of a model with a caller's options, checked before any input is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from speechlm.api.alignment import Alignment, find_text
from speechlm.api.answer import Answer, refusing_what_does_not_fit
from speechlm.api.inputs import make_request
from speechlm.api.recording import Recording
from speechlm.api.transcription import Transcription
from speechlm.errors import UserError
from speechlm.generate.request import Request
from speechlm.generate.settings import with_options
from speechlm.languages import known_code
from speechlm.models.decoder import Decoder
from speechlm.sequence.task import ASSISTANT, Task, resolve_task

OnProgress = Callable[[], object] | None


def trained_task(decoder: Decoder, name: str) -> Task:
    if name not in (tasks := decoder.vocabulary.tasks):
        raise UserError(
            f"this model was not trained on {name}, only on {', '.join(tasks)}. "
            "Add the task to data.mix and train again."
        )
    return resolve_task(name, decoder.folder.config)


class Call:
    def __init__(
        self, decoder: Decoder, task_name: str, options: Mapping[str, Any], reply: str = "text"
    ) -> None:
        self.task = task = trained_task(decoder, task_name)
        last = task.turn(ASSISTANT, reply) if task.is_dialogue else task.targets[-1]
        if reply not in ("text", last.modality):
            raise UserError(f"only a dialogue has a choice of reply, and {task_name} is none.")
        search = dict(options)
        if (language := search.pop("language", None)) is not None:
            if not decoder.languages:
                raise UserError("only a Whisper model takes a language; leave it out.")
            language = known_code(language, decoder.languages)
        prompt = search.pop("prompt", None) or ""
        if not isinstance(prompt, str) or (prompt and not decoder.takes_context):
            raise UserError("only a Whisper model takes a prompt, which is text; leave it out.")
        self.decode = with_options(decoder.folder.config, task, last.modality, search)
        self._decoder, self._reply = decoder, reply
        self._may_cut = search.get("max_frames") is not None
        self._fields: dict[str, Any] = {"language": language, "context": prompt}

    def answer(
        self, conditions: Sequence[Any], on_progress: OnProgress = None, **more: Any
    ) -> Answer:
        return self.submit(self.request(conditions, **more), on_progress)

    def request(self, conditions: Sequence[Any], **more: Any) -> Request:
        with refusing_what_does_not_fit():
            request = make_request(self._decoder, self.task, conditions, reply=self._reply, **more)
        vars(request).update(self._fields)
        return request

    def submit(self, request: Request, on_progress: OnProgress = None) -> Answer:
        return Answer(self._decoder, self.task, request, self.decode, self._may_cut, on_progress)

    def transcription(
        self, audio: Any, on_progress: OnProgress = None, timed: bool = False
    ) -> Transcription:
        recording = Recording(self._decoder, self.task, audio, **self._fields)
        return Transcription(recording, self.decode, timed, self._may_cut, on_progress)

    def alignment(self, audio: Any, text: str) -> Alignment:
        if not text.strip():
            raise UserError("the text is empty. Give the recording's transcript.")
        return find_text(self._decoder, self.task, audio, text, self.decode, **self._fields)
