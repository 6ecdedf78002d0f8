"""What is written around an example: its task's instruction, and the model's chat template."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from speechlm.config.data import INPUT_MARK
from speechlm.errors import UserError
from speechlm.sequence.builder import Features, Segment, Target, TokenSequence
from speechlm.sequence.task import ASSISTANT, SYSTEM, USER, Task
from speechlm.sequence.vocabulary import PAD, Vocabulary
from speechlm.tokenizers.common.chat_template import CLIP, CLIP_ID, Messages, without_own_signs

Seed = Sequence[int] | None
"""An example's own, which draws its instruction. Decoding has none, and takes the first."""


class Prompts:
    def __init__(self, tasks: Iterable[Task], text: Any, templated: Collection[str]) -> None:
        """`text` is the tokenizer of that name. Its `chat` renders the `templated` tasks."""
        self._tasks = {task.name: task for task in tasks}
        self.text, self._templated = text, templated
        self._encode, self._longest = cache(text.encode), cache(self._find_longest)

    def instructed(self, task: str, segments: Sequence[Segment], seed: Seed) -> list[Segment]:
        """For a task without the template."""
        return self._with_instruction(task, segments, self._draw(task, seed))

    def messages(
        self, task: str, segments: Sequence[Segment], seed: Seed
    ) -> tuple[Messages, list[Segment]]:
        """For a task with the template. The segments are those that `CLIP` stands for."""
        return self._messages(task, segments, self._draw(task, seed))

    def length(self, task: str, segments: Sequence[Segment], plain_length: int) -> int:
        """The positions of an example with its longest instruction. Of clips, only frames count."""
        return self._length(task, segments, plain_length, self._longest(task))

    def lay_out(
        self, vocabulary: Vocabulary, task: str, segments: Sequence[Segment], seed: Seed
    ) -> TokenSequence:
        """An example, or the prompt if no answer ends it: the template's ids, and clips' frames."""
        messages, clips = self.messages(task, segments, seed)
        rendered = self.text.chat.encode(messages)
        ids = np.array(rendered.ids, np.int64)[:, None]
        places = np.flatnonzero(ids == CLIP_ID).tolist()
        sizes = np.ones(len(ids), np.int64)
        sizes[places] = [len(clip.tokens) for clip in clips]
        rows = (sizes.cumsum() - sizes).tolist()

        targets = [
            Target("text", rows[one.start] - 1, ids[one.start : one.stop])
            for one in rendered.answers
        ]
        prefix = targets[0].first_row + 1 if targets else int(sizes.sum())
        blocks, features, heard, done = [], [], range(0), 0
        for place, clip in zip(places, clips, strict=True):
            space, frames = vocabulary.spaces[clip.tokenizer], len(clip.tokens)
            blocks.append(vocabulary.rows("text", ids[done:place]))
            if space.continuous:
                features.append(Features(clip.tokenizer, rows[place], clip.tokens))
                blocks.append(np.full((frames, 1), PAD))
            else:
                blocks.append(vocabulary.rows(clip.tokenizer, clip.tokens))
            if space.modality == "audio" and rows[place] < prefix:
                heard = range(rows[place], rows[place] + frames)
            done = place + 1
        # The last end token is only ever predicted.
        blocks.append(vocabulary.rows("text", ids[done : len(ids) - bool(targets)]))
        return TokenSequence(blocks, targets, None, tuple(features), prefix, heard)

    def _length(self, task: str, segments: Sequence[Segment], plain_length: int, text: str) -> int:
        if task not in self._templated:
            whole = self._with_instruction(task, segments, text)
            return plain_length + _rows(whole) - _rows(segments)
        messages, clips = self._messages(task, segments, text)
        ids = self.text.chat.encode(messages).ids
        return len(ids) - 1 + sum(len(clip.tokens) - 1 for clip in clips)

    def _find_longest(self, task: str) -> str:
        clip = [Segment("audio", USER, np.empty((1, 0)))]
        choices = self._tasks[task].instructions
        return max(choices, key=lambda text: self._length(task, clip, 0, text), default="")

    def _draw(self, task: str, seed: Seed) -> str:
        choices = self._tasks[task].instructions or ("",)
        if seed is None or len(choices) == 1:
            return choices[0]
        return choices[np.random.default_rng([*seed, 3]).integers(len(choices))]

    def _with_instruction(self, task: str, segments: Sequence[Segment], text: str) -> list[Segment]:
        def written(role: str, text: str) -> list[Segment]:
            return [Segment("text", role, self._encode(text))] if text.strip() else []

        if self._tasks[task].is_dialogue:
            has_own = any(segment.role == SYSTEM for segment in segments)
            return [*written(SYSTEM, "" if has_own else text.replace(INPUT_MARK, "")), *segments]
        before, _, after = text.rpartition(INPUT_MARK)
        known = sum(segment.role != ASSISTANT for segment in segments)
        return [*written(USER, before), *segments[:known], *written(USER, after), *segments[known:]]

    def _messages(
        self, task: str, segments: Sequence[Segment], instruction: str
    ) -> tuple[Messages, list[Segment]]:
        is_dialogue = self._tasks[task].is_dialogue
        messages: Messages = []
        clips, follows_text = [], False
        for segment in segments:
            if is_text := segment.tokenizer == "text":
                content = self.text.chat.text(segment.tokens[:, 0].tolist())
            elif segment.role == ASSISTANT:
                raise UserError("the assistant speaks, and in training it only wrote")
            else:
                content = CLIP
                clips.append(segment)
            is_apart = is_text and follows_text
            if not messages or messages[-1]["role"] != segment.role or (is_apart and is_dialogue):
                messages.append({"role": segment.role, "content": content})
            else:
                messages[-1]["content"] += "\n" * is_apart + content
            follows_text = is_text
        if instruction:
            _instruct(messages, without_own_signs(instruction), is_dialogue)
        return messages, clips


def _instruct(messages: Messages, instruction: str, is_dialogue: bool) -> None:
    role = SYSTEM if is_dialogue else USER
    if not any(message["role"] == role for message in messages):
        messages.insert(0, {"role": role, "content": instruction.replace(INPUT_MARK, "")})
    elif not is_dialogue:
        given = messages[0]["content"]
        if INPUT_MARK not in instruction:
            instruction = INPUT_MARK + "\n" * (not given.endswith(CLIP)) + instruction
        messages[0]["content"] = instruction.replace(INPUT_MARK, given)


def _rows(segments: Sequence[Segment]) -> int:
    return sum(1 + len(segment.tokens) for segment in segments)
