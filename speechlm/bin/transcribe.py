"""Print the words of audio files or of a corpus: as text, as subtitles, or with times."""

import json
import logging
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator
from itertools import groupby
from os.path import basename, isdir
from typing import TYPE_CHECKING, Any

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError
from speechlm.formats.audio.locations import is_url
from speechlm.formats.listing import MANIFEST_NAME
from speechlm.formats.transcript import Transcript
from speechlm.models.folder import check_named

if TYPE_CHECKING:
    from speechlm.api import SpeechLM

logger = logging.getLogger("speechlm.transcribe")

FORMATS = "text", "srt", "vtt", "json"


def local(name: str) -> str:
    """The type of an argument that names audio. These commands have no folder for downloads."""
    if is_url(name):
        raise ArgumentTypeError(f"{name} is a URL. Fetch it, or a corpus with `speechlm prepare`.")
    return name


def _is_corpus(name: str) -> bool:
    return isdir(name) or bool(MANIFEST_NAME.fullmatch(basename(name)))


def add_model_options(parser: Parser) -> None:
    parser.add_model_options()
    parser.add_argument("--language", help="for Whisper: en, en-US or English; default: identified")
    parser.add_consent_option()


def open_named(arguments: Namespace) -> "SpeechLM":
    check_named(arguments.model)

    from speechlm.api import SpeechLM

    model = SpeechLM.from_pretrained(arguments.model, precision=arguments.precision)
    if arguments.format != "text" and not model.times_words:
        logger.warning(
            "this model is no Whisper and has no CTC head, so between two pauses the words' times "
            "are only estimated from their lengths."
        )
    return model


def check_count(form: str | None, are_several: bool) -> None:
    if are_several and form in ("srt", "vtt"):
        raise UserError(f"a file of {form} is for one recording. Name one, or use --format json.")


def show(name: str, transcript: Transcript | None, form: str | None) -> None:
    """A recording that has no transcript still has its line."""
    found = transcript or Transcript("", [], 0)
    if form == "text":
        print(f"{name}\t{found.text}", flush=True)
    elif form == "json":
        print(json.dumps({"path": name, **found.to_dict()}, ensure_ascii=False), flush=True)
    elif form and transcript:
        print(found.srt() if form == "srt" else found.vtt(), end="", flush=True)


def _transcripts(
    model: "SpeechLM", names: list[str], options: dict[str, Any]
) -> Iterator[tuple[str, str | Transcript | UserError]]:
    for are_corpora, group in groupby(names, _is_corpus):
        if are_corpora:
            for corpus in group:
                yield from model.transcribe_corpus(corpus, **options)
        else:
            paths = list(group)
            yield from zip(paths, model.transcribe_each(paths, **options), strict=True)


def main() -> int:
    parser = Parser("transcribe", __doc__)
    add_model_options(parser)
    parser.add_argument(
        "audio", type=local, nargs="+", help="a file, or a corpus that `prepare` reads"
    )
    parser.add_argument(
        "--format", choices=FORMATS, default="text", help="default: the path, a tab and the text"
    )
    parser.add_argument("--beam-size", type=int)
    parser.add_argument("--prompt", help="for Whisper: text that shows how to spell names")
    arguments = parser.parse()
    check_count(arguments.format, len(arguments.audio) > 1 or _is_corpus(arguments.audio[0]))
    given = {key: vars(arguments)[key] for key in ("beam_size", "language", "prompt")}
    options = {key: value for key, value in given.items() if value is not None}
    options["timed"] = arguments.format != "text"
    model, status = open_named(arguments), 0

    from speechlm.api import CutOff

    for name, result in _transcripts(model, arguments.audio, options):
        if isinstance(result, UserError):
            logger.error(f"{name}: {result}")
            found, status = result.transcript if isinstance(result, CutOff) else None, 2
        else:
            found = Transcript(result, [], 0) if isinstance(result, str) else result
        show(name, found, arguments.format)
    return status


if __name__ == "__main__":
    run(main)
