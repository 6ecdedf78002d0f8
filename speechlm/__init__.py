"""Recipes for training and using speech language models."""

import os
from typing import TYPE_CHECKING, Any

from speechlm.errors import UserError
from speechlm.registry import register

if TYPE_CHECKING:
    from speechlm.api import SpeechLM

__all__ = ["SpeechLM", "UserError", "register"]

# NumPy's idle threads would otherwise spin on the cores that torch's need. It reads this on import.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


def __getattr__(name: str) -> Any:
    # Imported on demand, so that commands which need no torch start at once.
    if name == "SpeechLM":
        from speechlm.api import SpeechLM

        return SpeechLM
    raise AttributeError(f"module 'speechlm' has no attribute {name!r}")
