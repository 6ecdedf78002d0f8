"""The choices of a multiple-choice question, as the lines that follow it."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from speechlm.errors import UserError

_LISTS = "choices", "options"
# choice_a, Option B; and choices.A, which a table makes of an object.
_LETTERED = re.compile(r"(?:choice|option)(?:s[._]|[._ ])?([a-z])", re.IGNORECASE)
_HAS_LETTERS = re.compile(r"\(?A[.):]\s", re.IGNORECASE)
_MAX_LITERAL = 10_000


def is_choice(name: str) -> bool:
    return name.lower() in _LISTS or bool(_LETTERED.fullmatch(name))


def with_choices(question: str, fields: Mapping[str, Any], answer: str) -> str:
    """They get letters only if the answer is one, so that an answer repeats what it was shown."""
    choices = _by_letter(fields)
    lines, answer = list(choices.values()), answer.strip()
    mark = "" if answer in lines else answer.strip("().").upper()
    is_letter, is_number = mark in choices, bool(mark) and answer.isdigit()
    # "Male or female?" has the choices, but not what makes one of them B.
    patterns = [rf"(?<!\w){re.escape(one)}(?!\w)" for one in lines]
    if lines and (is_letter or is_number):
        patterns.append(rf"(?i)(?<!\w){re.escape(mark)}\s*[-.,):\]]")
    if all(re.search(pattern, question) for pattern in patterns):
        return question
    if is_number:
        raise UserError(
            f"the answer is a number, and none of the choices ({answer}; give its text)"
        )
    if is_letter and not _HAS_LETTERS.match(lines[0]):
        lines = [f"{letter}. {choice}" for letter, choice in choices.items()]
    return "\n".join([question, *lines])


def _by_letter(fields: Mapping[str, Any]) -> dict[str, str]:
    choices = {}
    for name, value in sorted(fields.items()):
        if name not in _LISTS:
            choices[name[-1].upper()] = value
        elif isinstance(value := _parsed(value), dict):
            pairs: Any = value.items()
            if all(isinstance(value.get(key), list) for key in ("label", "text")):  # As in ARC.
                pairs = zip(value["label"], value["text"], strict=False)
            choices |= {str(letter).upper(): one for letter, one in pairs}
        elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
            choices |= zip(ascii_uppercase, value, strict=False)
        else:  # Already a text, or too many for letters.
            choices[name] = "\n".join(map(str, value)) if isinstance(value, list) else value
    if any(isinstance(one, list | dict) for one in choices.values()):
        raise UserError("a choice is not text (give the choices as a list of texts)")
    texts = {letter: "" if one is None else str(one).strip() for letter, one in choices.items()}
    return {letter: text for letter, text in texts.items() if text}


def _parsed(value: Any) -> Any:
    """In a table's cell, a list is JSON, or is as pandas prints it."""
    is_literal = isinstance(value, str) and value[:1] in ("[", "{") and len(value) < _MAX_LITERAL
    # Of an array pandas writes no commas, and Python would join its strings.
    if is_literal and not re.search(r"""['"]\s+['"]""", value):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value.replace("\xa0", " "))
    return value
