"""The optional parts of setup.py: whether one is there, and the command that adds it."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from speechlm.errors import UserError

PURPOSES = {
    "serve": "`speechlm serve`",
    "ctranslate2": "`speechlm export --format ctranslate2`",
    "wandb": "logging to Weights & Biases",
    "remote": "reading from an object store",
    "omniio": "reading omniio archives",
    "voxtral": "a published Voxtral",
    "espnet": "the espnet_codec tokenizer",
}
_ESPNET_NOTE = " It needs Python 3.12, and a torchaudio built for the same device as torch."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Put around the imports that an extra provides."""
    try:
        yield
    except (ImportError, OSError) as error:  # OSError: a library built for another torch.
        raise UserError(
            f"{PURPOSES[extra]} needs the `{extra}` extra ({error}). {remedy(extra)}"
        ) from error


def remedy(extra: str) -> str:
    return f"Add it with `{install_command(extra)}`.{_ESPNET_NOTE * (extra == 'espnet')}"


def requirements(extra: str = "") -> list[Requirement]:
    """What speechlm always needs, or what one extra adds to that."""
    declared = map(Requirement, metadata.requires("speechlm") or [])
    if extra:
        return [need for need in declared if f'extra == "{extra}"' in str(need.marker)]
    return [need for need in declared if not need.marker or need.marker.evaluate({"extra": ""})]


def pip_install(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *arguments])


def install_command(extra: str) -> str:
    """By the packages' names: speechlm is not on PyPI, where its name may be a stranger's."""
    try:
        return pip_install(*(f"{need.name}{need.specifier}" for need in requirements(extra)))
    except metadata.PackageNotFoundError:  # It runs from a checkout that was never installed.
        return pip_install(f"{Path(__file__).resolve().parents[1]}[{extra}]")
