"""The error that a user can mend, and help with wording it."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the input. The message names the place, the cause and the remedy."""


@contextmanager
def reworded(before: str = "", after: str = "") -> Iterator[None]:
    """Adds the place, or a remedy, to the errors of code that cannot know them."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{before}{error}{after}") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the valid choice nearest to `word`, or all of them if none is near."""
    choices = sorted(choices)
    if nearest := difflib.get_close_matches(word, choices, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    shown = ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
    return f"Choose from: {shown}." if choices else "There is nothing to choose from."
