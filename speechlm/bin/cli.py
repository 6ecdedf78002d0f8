"""What every command shares: option spelling, messages on stderr, and exit codes."""

import argparse
import atexit
import gc
import io
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from speechlm.errors import UserError, suggest
from speechlm.formats.audio.commands import allow_commands
from speechlm.registry import load_plugin
from speechlm.signals import flush_output
from speechlm.threads import watch_load

_ANY_MODEL = "exp/<tag>/model, its archive, or a Whisper such as openai/whisper-base"


def at_least(least: int) -> Callable[[str], int]:
    """The type of an option that takes a whole number."""

    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more.")
        return int(text)

    return number


def seconds(text: str) -> float:
    """The type of an option that takes a length of time."""
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0.")
    return float(text)


def share(text: str) -> float:
    """The type of an option that takes a number from 0 to 1."""
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"it is {text}; set it between 0 and 1.")
    return float(text)


def resolved(text: str) -> Path:
    """The type of an option that takes a folder which other processes are told of."""
    return Path(text).expanduser().resolve()


class _Consent(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        allow_commands()


class Parser(argparse.ArgumentParser):
    """Takes `-` and `_` alike in option names, and names the nearest to an unknown one."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(prog=f"speechlm {command}", description=description, allow_abbrev=False)

    def add_consent_option(self, help: str = "run the commands in a wav.scp") -> None:
        """Consent is given as the option is parsed."""
        self.add_argument("--allow-commands", action=_Consent, nargs=0, help=help)

    def add_model_options(self, help: str = _ANY_MODEL) -> None:
        self.add_argument("model", metavar="MODEL", help=help)
        self.add_plugin_option()
        self.add_argument(
            "--precision",
            choices=("auto", "fp32", "bf16", "int8"),
            help="int8 is for a CPU; default: the model's decode.precision",
        )

    def add_plugin_option(self) -> None:
        """Each plug-in is loaded as the option is parsed."""
        self.add_argument(
            "--plugin",
            type=load_plugin,
            action="append",
            metavar="FILE",
            help="load a Python file or module that the model needs; may be repeated",
        )

    def parse(self, argv: Sequence[str] | None = None) -> Any:
        words = list(sys.argv[1:] if argv is None else argv)
        known = {name.replace("_", "-"): name for name in self._option_string_actions}
        for position, word in enumerate(words):
            if word == "--":
                return self.parse_args(words)
            name, equals, value = word.partition("=")
            if name.startswith("--") and " " not in name:
                if name.replace("_", "-") not in known:
                    self.error(f"unknown option {name}. {suggest(name, known)}")
                words[position] = known[name.replace("_", "-")] + equals + value
        return self.parse_intermixed_args(words)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return prefix + super().format(record)


def add_log_handler(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    logging.getLogger("speechlm").addHandler(handler)


def run(main: Callable[[], int | None]) -> NoReturn:
    """Run a command. A user's mistake exits with 2 and no traceback."""
    # Full collections, while torch is imported and at the exit, are a quarter of a start's cost.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(gc.freeze)
    atexit.register(flush_output)
    watch_load()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("speechlm")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    add_log_handler(logging.StreamHandler())
    try:
        sys.exit(main())
    except BrokenPipeError:
        sys.exit(141)
    except (UserError, OSError) as error:
        logger.error(error)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
