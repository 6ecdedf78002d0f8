"""Print one line for each audio file: its path, a tab, and its words."""

import logging
from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.config import DecodeConfig
from speechlm.errors import UserError
from speechlm.model.folder import ModelFolder, is_foreign

logger = logging.getLogger("speechlm.transcribe")


def main() -> int:
    parser = Parser("transcribe", __doc__)
    parser.add_argument(
        "model", help="exp/<tag>/model, its archive, or a Whisper such as openai/whisper-base"
    )
    parser.add_argument("audio", nargs="+")
    parser.add_argument("--beam-size", type=int)
    parser.add_argument("--language", help="for Whisper, a code such as en; default: identified")
    arguments = parser.parse()
    decode = DecodeConfig()
    if not is_foreign(arguments.model):
        decode = ModelFolder.open(Path(arguments.model)).config.decode
    batch_size = decode.batch_size
    options = {
        key: value
        for key in ("beam_size", "language")
        if (value := getattr(arguments, key)) is not None
    }

    from speechlm import SpeechLM

    model = SpeechLM.from_pretrained(arguments.model)
    model.transcribe([], **options)  # A model that cannot transcribe fails here, once.

    def transcribe(paths: list) -> int:
        try:
            texts = model.transcribe(paths, **options)
        except UserError as error:
            # One bad file must not cost the others their lines.
            if len(paths) > 1:
                return max([transcribe([path]) for path in paths])
            logger.error(f"{paths[0]}: {error}")
            print(f"{paths[0]}\t", flush=True)
            return 2
        for path, text in zip(paths, texts, strict=True):
            print(f"{path}\t{text}", flush=True)
        return 0

    starts = range(0, len(arguments.audio), batch_size)
    return max([transcribe(arguments.audio[start : start + batch_size]) for start in starts])


if __name__ == "__main__":
    run(main)
