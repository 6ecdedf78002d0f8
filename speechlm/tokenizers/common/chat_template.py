"""A conversation as the ids of a chat model's own template."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from speechlm.errors import UserError

# Unicode keeps these code points for a program's own use.
CLIP, _BREAK, _ANSWER = "\ufdd0", "\ufdd1", "\ufdd2"
_OWN_SIGNS = re.compile(f"[{CLIP}{_BREAK}{_ANSWER}]")
CLIP_ID = -1

Messages = list[dict[str, str]]
"""Each has a `role` and a `content`, in which `CLIP` stands for each clip."""
Render = Callable[[Messages, bool], str]
"""Is also told whether to add the generation prompt."""


class Rendered(NamedTuple):
    ids: list[int]
    """With `CLIP_ID` once for each clip."""
    answers: list[range]
    """The places of the assistant's turns, each with its end token."""


def without_own_signs(text: str) -> str:
    return _OWN_SIGNS.sub("\ufffd", text)


def _shared(one: Sequence, other: Sequence) -> int:
    """The length of their common start."""
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class ChatTemplate:
    """The rendered text is tokenized whole, since tokens may span the template and a message."""

    def __init__(self, tokenizer: Any, render: Render | None = None) -> None:
        """`tokenizer` is one of transformers. `render` replaces its template."""
        self._tokenizer, self._render_text = tokenizer, render or self._apply
        # `split_special_tokens` is a state of the tokenizer, which threads share.
        self._lock = threading.Lock()
        added = tokenizer.added_tokens_decoder
        specials = {token.content for token in added.values() if token.special}
        spellings = sorted(specials.union(tokenizer.all_special_tokens), key=len, reverse=True)
        pattern = "|".join(map(re.escape, spellings)) or "(?!)"
        self._special = re.compile(f"({pattern})")
        self._first_sign = re.compile(f"(?={pattern}).")

        trial = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]
        after = self._render(trial, False).partition(_ANSWER)[2]
        if not (ends := [token for token in self._ids(after) if token in added]):
            raise UserError("the chat template ends an answer with no special token")
        self.turn_end: int = ends[0]
        self._end_text: str = added[self.turn_end].content

    def encode(self, messages: Messages) -> Rendered:
        """Up to the end of the last answer; or, if another role spoke last, up to the next."""
        # A special token that a user spells out is broken, until it is tokenized as text.
        messages = [
            {**one, "content": self._first_sign.sub(rf"\g<0>{_BREAK}", one["content"])}
            for one in messages
        ]
        is_prompt = messages[-1]["role"] != "assistant"
        text = self._render(messages, is_prompt)
        starts = [] if is_prompt else self._answer_starts(messages, text)
        ids: list[int] = []
        firsts, offset = [], 0
        for piece in text.split(CLIP):
            own = self._ids(piece)
            for start in starts:
                if offset <= start <= offset + len(piece):
                    before = self._ids(piece[: start - offset])
                    firsts.append(len(ids) + _shared(before, own))
            ids += [*own, CLIP_ID]
            offset += len(piece) + len(CLIP)
        ids.pop()
        if ids.count(CLIP_ID) != sum(one["content"].count(CLIP) for one in messages):
            raise UserError("the chat template leaves out or repeats a turn that holds a clip")
        answers = [range(first, ids.index(self.turn_end, first) + 1) for first in firsts]
        return Rendered(ids[: answers[-1].stop] if answers else ids, answers)

    def text_ids(self, text: str) -> list[int]:
        """Of a user's text alone, with all its whitespace."""
        return self._encode(text, split_special_tokens=True)

    def text(self, ids: list[int]) -> str:
        """The reverse of `text_ids`."""
        tokenizer = self._tokenizer
        with self._lock:
            text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if tokenizer.unk_token_id in ids:
            text = text.replace(tokenizer.unk_token, "\ufffd")
        return without_own_signs(text)

    def _apply(self, messages: Messages, is_prompt: bool) -> str:
        # A model that could think aloud is trained on plain answers, and so is asked for those.
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=is_prompt, enable_thinking=False
        )

    def _render(self, messages: Messages, is_prompt: bool) -> str:
        try:
            return self._render_text(messages, is_prompt)
        except UserError:
            raise
        except Exception as error:  # A template may raise anything.
            raise UserError(f"the chat template refuses the conversation ({error})") from None

    def _answer_starts(self, messages: Messages, text: str) -> list[int]:
        """A template may trim an answer, so they are found by what it writes around them."""
        blanked = [
            {**one, "content": _ANSWER} if one["role"] == "assistant" else one for one in messages
        ]
        first, *later = self._render(blanked, False).split(_ANSWER)
        starts = [_shared(first, text)]
        for between in later:
            end, own_end = text.find(self._end_text, starts[-1]), between.find(self._end_text)
            if min(end, own_end) < 0:
                raise UserError(f"the chat template does not end each answer with {self._end_text}")
            starts.append(end + _shared(between[own_end:], text[end:]))
        if not (later and starts[0]):
            raise UserError("the chat template writes nothing before the answer, or no answer")
        return starts[:-1]

    def _ids(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self._encode(text, split_special_tokens=False)
        return [
            token
            for number, piece in enumerate(self._special.split(text))
            for token in self._encode(piece.replace(_BREAK, ""), number % 2 == 0)
        ]

    def _encode(self, text: str, split_special_tokens: bool) -> list[int]:
        with self._lock:
            return self._tokenizer.encode(
                text,
                add_special_tokens=False,
                split_special_tokens=split_special_tokens,
                verbose=False,
            )
