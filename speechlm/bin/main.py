"""`speechlm NAME` is `python -m speechlm.bin.NAME`."""

import importlib
import sys
from importlib.metadata import version

from speechlm.bin.cli import run
from speechlm.errors import UserError, suggest

COMMANDS = {
    "init": "copy a recipe out of the package, ready to run",
    "prepare": "turn a manifest, a Kaldi directory or a folder into a clean Kaldi directory",
    "validate": "check a Kaldi directory and list what cannot be used",
    "tokens": "write stage 4's tokens as Kaldi archives",
    "train": "train a model on tokenized data",
    "transcribe": "print the words in audio files or a data directory, also as subtitles",
    "ask": "answer a question about audio files",
    "align": "time the words of a known text, or cut long recordings into training data",
    "speak": "turn text into a WAV file",
    "serve": "serve a model to a browser and to OpenAI clients",
    "export": "convert a model for transformers or faster-whisper",
    "score": "score hypotheses against references",
    "evaluate": "run a model on any corpus, and score it",
    "compare": "set experiments side by side, and test their differences",
    "audit": "rank a corpus's transcripts by doubt",
    "label": "transcribe a corpus into a data directory, with confidences",
    "doctor": "check this installation, with a remedy for each fault",
}


def _dispatch() -> int | None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name == "--version":
        print(version("speechlm"))
    elif name in ("-h", "--help"):
        print("usage: speechlm COMMAND [--help] ...\n")
        for command, summary in COMMANDS.items():
            print(f"  {command:<12}{summary}")
    elif name in COMMANDS:
        return importlib.import_module(f"speechlm.bin.{name}").main()
    else:
        raise UserError(f"unknown command {name!r}. {suggest(name, COMMANDS)}")
    return 0


def main() -> None:
    run(_dispatch)


if __name__ == "__main__":
    main()
