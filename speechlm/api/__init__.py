"""The public face of a trained model."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
from typeguard import typechecked

from speechlm.api.alignment import Alignment
from speechlm.api.answer import Answer, CutOff, Generation, Speech
from speechlm.api.call import Call, OnProgress, trained_task
from speechlm.api.chat import Message, begin_reply
from speechlm.api.inputs import clips_of_corpus
from speechlm.api.limits import longest_seconds
from speechlm.api.recording import Hear
from speechlm.api.sentence import Sentence
from speechlm.api.speaking import joined, sentences_for
from speechlm.api.transcription import Transcription
from speechlm.api.waiting import each_result, growing_text
from speechlm.config.decode import Precision
from speechlm.errors import UserError
from speechlm.formats.transcript import Transcript
from speechlm.generate.live import LiveRecognizer
from speechlm.generate.spelling import known_letters, known_words
from speechlm.models.decoder import Decoder
from speechlm.models.opening import open_model
from speechlm.models.word_times import audio_tokenizer
from speechlm.sequence.task import Task
from speechlm.tokenizers.base import Tokenizer

__all__ = ["Audio", "CutOff", "Generation", "Speech", "SpeechLM", "Transcript"]

# A file, or (samples, sample rate).
Audio = str | os.PathLike[str] | tuple[np.ndarray, int]


class SpeechLM:
    """Keyword options such as `beam_size` and `temperature` override the config's `decode`.

    Any number of threads may call it, and their requests share one batch.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    @classmethod
    @typechecked
    def from_pretrained(
        cls,
        directory: str | os.PathLike[str],
        *,
        device: str | None = None,
        precision: Precision | None = None,
    ) -> "SpeechLM":
        """Open an exported model/ folder, stage 9's archive, or a Whisper by hub name or folder.

        It runs on an accelerator if there is one. `precision` replaces `decode.precision`.
        """
        return cls(open_model(os.fspath(directory), device, precision))

    @property
    def tasks(self) -> list[str]:
        return list(self._decoder.vocabulary.tasks)

    @property
    def languages(self) -> list[str]:
        """The codes that the option `language` takes; empty unless the model is a Whisper."""
        return self._decoder.languages

    @property
    def speakers(self) -> list[str]:
        """The names that `speak` takes."""
        return [name for one in self._tts_tokenizers("label") for name in one.labels]

    @property
    def max_seconds(self) -> dict[str, float]:
        """Roughly the longest speech that `tts` makes in one piece, if there is a limit."""
        if "tts" not in self.tasks:
            return {}
        task = self._task("tts")
        seconds = longest_seconds(self._decoder, task, task.targets[-1])
        return {"tts": seconds} if seconds < math.inf else {}

    @property
    def example_text(self) -> str | None:
        """A few words that `speak` can read, if its tokenizer holds whole ones."""
        words = [word for one in self._tts_tokenizers("text") for word in known_words(one)]
        return " ".join(sorted(words, key=len, reverse=True)[:2]) or None

    @property
    def alphabet(self) -> str:
        """The letters that `speak` can read."""
        return "".join(map(known_letters, self._tts_tokenizers("text")))

    @property
    def times_words(self) -> bool:
        """Whether it can tell when a word is spoken, which is otherwise only estimated."""
        return self._decoder.times_tokens

    @property
    def takes_prompt(self) -> bool:
        """Whether recognition has the option `prompt`."""
        return self._decoder.takes_context

    @property
    def chat_tasks(self) -> list[str]:
        """Those that are dialogues. `chat` runs the first."""
        return [name for name in self.tasks if self._task(name).is_dialogue]

    @property
    def can_listen(self) -> bool:
        """Whether it was trained to recognise live audio, with `listen`."""
        return self._decoder.can_listen and "asr" in self.tasks

    @property
    def batched(self) -> int:
        """The number of outputs that are being written now."""
        return self._decoder.scheduler.running

    def load_tokenizers(self) -> None:
        """Now, and not each on its first use."""
        for name in self._decoder.vocabulary.spaces:
            self._decoder.tokenizer(name)

    @overload
    def transcribe(self, audio: Audio, **options: Any) -> str: ...

    @overload
    def transcribe(self, audio: list[Audio], **options: Any) -> list[str]: ...

    @typechecked
    def transcribe(self, audio: Audio | list[Audio], **options: Any) -> str | list[str]:
        """The words in one recording, or in each of a list."""
        clips, texts = audio if isinstance(audio, list) else [audio], []
        for number, text in enumerate(self._transcribe_each(clips, False, options), 1):
            if isinstance(text, UserError):
                if len(clips) > 1:
                    text.args = (f"input {number}: {text}",)
                raise text
            texts.append(str(text))
        return texts if isinstance(audio, list) else texts[0]

    @typechecked
    def transcribe_timed(self, audio: Audio, **options: Any) -> Transcript:
        """With the times of its words, and the cues of its subtitles."""
        return self.begin_text("asr", audio, timed=True, **options).transcript()

    def transcribe_each(
        self, clips: Iterable[Audio], *, timed: bool = False, **options: Any
    ) -> Iterator[str | Transcript | UserError]:
        """For each recording its words, or why it has none: a bad one costs the others nothing."""
        return self._transcribe_each(clips, timed, options)

    def transcribe_corpus(
        self, corpus: str | os.PathLike[str], *, timed: bool = False, **options: Any
    ) -> Iterator[tuple[str, str | Transcript | UserError]]:
        """`transcribe_each` with ids, for a data directory or anything that `prepare` reads."""
        rate = audio_tokenizer(self._decoder, self._task("asr")).sample_rate
        ids, clips = clips_of_corpus(Path(corpus), rate)
        return zip(ids, self._transcribe_each(clips, timed, options), strict=True)

    def _transcribe_each(
        self, clips: Iterable[Audio | UserError], timed: bool, options: dict[str, Any]
    ) -> Iterator[str | Transcript | UserError]:
        call = Call(self._decoder, "asr", options)
        read = Transcription.transcript if timed else Transcription.whole
        return each_result(
            clips, partial(call.transcription, timed=timed), read, call.decode.batch_size
        )

    @typechecked
    def align(self, audio: Audio, text: str, **options: Any) -> Transcript:
        """The times of a known text's words. One that is not said takes no time."""
        return self.alignment(audio, text, **options).transcript

    def alignment(self, audio: Audio, text: str, **options: Any) -> Alignment:
        """Like `align`, for a caller who also wants it cut into utterances."""
        return Call(self._decoder, "asr", options).alignment(audio, text)

    @typechecked
    def transcribe_stream(self, audio: Audio, **options: Any) -> Iterator[str]:
        """The text so far, whenever it has grown. The last is what `transcribe` gives."""
        begin = partial(self.begin_text, "asr", audio, **options)
        return growing_text(begin, self._decoder.scheduler)

    @typechecked
    def chat(self, messages: Sequence[Message], **options: Any) -> str:
        """The assistant's next turn. The messages are OpenAI's, and may hold audio."""
        return str(self.begin_chat(messages, **options).whole())

    def chat_each(
        self, conversations: Iterable[Sequence[Message]], **options: Any
    ) -> Iterator[str | UserError]:
        """For each conversation its answer, or why it has none. They are decoded in batches."""
        seed = options.pop("seed", None)
        call = self._chat_call(options)
        begin = partial(begin_reply, call, seed=seed)
        return each_result(
            conversations, begin, lambda one: str(one.whole()), call.decode.batch_size
        )

    @typechecked
    def chat_stream(self, messages: Sequence[Message], **options: Any) -> Iterator[str]:
        """The answer so far, whenever it has grown. The last is what `chat` gives."""
        return growing_text(partial(self.begin_chat, messages, **options), self._decoder.scheduler)

    def listen(self) -> LiveRecognizer:
        """A stream that takes live audio in pieces, and gives each word soon after its end."""
        return self._decoder.listen(self._task("asr"))

    @typechecked
    def speak(
        self,
        text: str,
        *,
        speaker: str | None = None,
        prompt: Audio | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Speech:
        """Say `text` as a speaker of the training data, or in the voice of a recording."""
        sentences = self.sentences(text, speaker, prompt, seed, **options)
        return joined(self._spoken(one._replace(cuts=()) for one in sentences))

    @typechecked
    def speak_stream(
        self,
        text: str,
        *,
        speaker: str | None = None,
        prompt: Audio | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Speech]:
        """What `speak` gives, in pieces as it is made."""
        return self._spoken(self.sentences(text, speaker, prompt, seed, **options))

    @typechecked
    def generate(
        self,
        task: str,
        *conditions: Any,
        start: Any = None,
        reply: str = "text",
        seed: int | None = None,
        **options: Any,
    ) -> Generation:
        """Run any task that the model was trained on. An answer may come back `cut_off`.

        Args:
            conditions: Text, a label or audio for each of the task's conditions, in order. For a
                dialogue, one list of (role, "text" or "audio", content).
            start: Text or audio with which the output begins, to be continued. For a masked
                LM, the whole text, with [MASK] for each token to fill in.
            reply: For a dialogue, "text" or "audio".
        """
        call = Call(self._decoder, task, options, reply)
        return call.answer(conditions, start=start, seed=seed).generation()

    def begin_text(
        self,
        task: str,
        audio: Audio | Hear,
        on_progress: OnProgress = None,
        timed: bool = False,
        **options: Any,
    ) -> Transcription:
        """For the server, like the next three: it does not wait."""
        return Call(self._decoder, task, options).transcription(audio, on_progress, timed)

    def begin_chat(
        self,
        messages: Sequence[Message],
        on_progress: OnProgress = None,
        seed: int | None = None,
        **options: Any,
    ) -> Answer:
        return begin_reply(self._chat_call(options), messages, on_progress, seed)

    def sentences(
        self, text: str, speaker: str | None, prompt: Audio | None, seed: int | None, **options: Any
    ) -> list[Sentence]:
        """Each is to be begun in its turn."""
        return sentences_for(self._decoder, text, speaker, prompt, seed, **options)

    def work(self) -> None:
        """Until all that has begun is done."""
        self._decoder.scheduler.run()

    def _spoken(self, sentences: Iterable[Sentence]) -> Iterator[Speech]:
        for sentence in sentences:
            yield from sentence.begin().stream(self._decoder.scheduler)

    def _task(self, name: str) -> Task:
        return trained_task(self._decoder, name)

    def _chat_call(self, options: dict[str, Any]) -> Call:
        return Call(self._decoder, next(iter(self.chat_tasks), "dialogue"), options)

    def _tts_tokenizers(self, modality: str) -> list[Tokenizer]:
        """Of the first such condition of `tts`, if there is one."""
        conditions = self._task("tts").conditions if "tts" in self.tasks else ()
        names = [part.tokenizer for part in conditions if part.modality == modality]
        return [self._decoder.tokenizer(name) for name in names[:1]]
