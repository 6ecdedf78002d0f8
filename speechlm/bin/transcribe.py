"""Print each audio file's path, or each id of a data directory, then a tab and its words."""

import logging
from collections.abc import Iterator
from itertools import groupby
from os.path import isdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError
from speechlm.formats.audio.commands import allow_commands
from speechlm.models.folder import ModelFolder, is_foreign

if TYPE_CHECKING:
    from speechlm.api import SpeechLM

logger = logging.getLogger("speechlm.transcribe")


def _transcripts(
    model: "SpeechLM", names: list[str], options: dict[str, Any]
) -> Iterator[tuple[str, str | UserError]]:
    for are_folders, group in groupby(names, isdir):
        if are_folders:
            for folder in group:
                yield from model.transcribe_corpus(folder, **options)
        else:
            paths = list(group)
            yield from zip(paths, model.transcribe_each(paths, **options), strict=True)


def main() -> int:
    parser = Parser("transcribe", __doc__)
    parser.add_argument(
        "model", help="exp/<tag>/model, its archive, or a Whisper such as openai/whisper-base"
    )
    parser.add_argument("audio", nargs="+", help="a file, or a folder that `prepare` reads")
    parser.add_argument("--beam-size", type=int)
    parser.add_argument("--language", help="for Whisper: en, en-US or English; default: identified")
    parser.add_argument("--prompt", help="for Whisper: text that shows how to spell names")
    parser.add_argument(
        "--allow-commands", action="store_true", help="run the commands in a directory's wav.scp"
    )
    parser.add_precision_option()
    parser.add_plugin_option()
    arguments = parser.parse()
    if not is_foreign(arguments.model):
        ModelFolder.open(Path(arguments.model))  # A wrong path fails before torch is loaded.
    if arguments.allow_commands:
        allow_commands()
    given = {"beam_size": arguments.beam_size, "language": arguments.language}
    given["prompt"] = arguments.prompt
    options = {key: value for key, value in given.items() if value is not None}

    from speechlm.api import CutOff, SpeechLM

    model, status = SpeechLM.from_pretrained(arguments.model, precision=arguments.precision), 0
    for name, text in _transcripts(model, arguments.audio, options):
        if isinstance(text, UserError):
            logger.error(f"{name}: {text}")
            # Whisper is cut off in one window, and an hour of other windows is worth keeping.
            text = str(text.output) if isinstance(text, CutOff) and model.languages else ""
            status = 2
        print(f"{name}\t{text}", flush=True)
    return status


if __name__ == "__main__":
    run(main)
