"""Print one line for each audio file: its path, a tab, and its words."""

import logging
from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError
from speechlm.models.folder import ModelFolder, is_foreign

logger = logging.getLogger("speechlm.transcribe")


def main() -> int:
    parser = Parser("transcribe", __doc__)
    parser.add_argument(
        "model", help="exp/<tag>/model, its archive, or a Whisper such as openai/whisper-base"
    )
    parser.add_argument("audio", nargs="+")
    parser.add_argument("--beam-size", type=int)
    parser.add_argument("--language", help="for Whisper: en, en-US or English; default: identified")
    parser.add_argument("--prompt", help="for Whisper: text that shows how to spell names")
    parser.add_precision_option()
    parser.add_plugin_option()
    arguments = parser.parse()
    if not is_foreign(arguments.model):
        ModelFolder.open(Path(arguments.model))  # A wrong path fails before torch is loaded.
    given = {"beam_size": arguments.beam_size, "language": arguments.language}
    given["prompt"] = arguments.prompt
    options = {key: value for key, value in given.items() if value is not None}

    from speechlm.api import CutOff, SpeechLM

    model, status = SpeechLM.from_pretrained(arguments.model, precision=arguments.precision), 0
    texts = model.transcribe_each(arguments.audio, **options)
    for path, text in zip(arguments.audio, texts, strict=True):
        if isinstance(text, UserError):
            logger.error(f"{path}: {text}")
            # Whisper is cut off in one window, and an hour of other windows is worth keeping.
            text = str(text.output) if isinstance(text, CutOff) and model.languages else ""
            status = 2
        print(f"{path}\t{text}", flush=True)
    return status


if __name__ == "__main__":
    run(main)
