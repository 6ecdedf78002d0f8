"""Print the words of audio files or of a corpus: as text, as subtitles, or with times."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby
from os.path import basename, isdir
from pathlib import Path
from tempfile import TemporaryDirectory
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


def _is_corpus(name: str) -> bool:
    return isdir(name) or bool(MANIFEST_NAME.fullmatch(basename(name)))


def add_model_options(parser: Parser) -> None:
    parser.add_model_options()
    parser.add_argument("--language", help="for Whisper: en, en-US or English; default: identified")
    parser.add_consent_option()


def open_named(arguments: Namespace) -> "SpeechLM":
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
    model: "SpeechLM", named: list[tuple[str, str]], options: dict[str, Any]
) -> Iterator[tuple[str, str | Transcript | UserError]]:
    """`named` holds each name as it was typed, and its path."""
    for are_corpora, group in groupby(named, lambda one: _is_corpus(one[1])):
        names, paths = zip(*group, strict=True)
        if are_corpora:
            for corpus in paths:
                yield from model.transcribe_corpus(corpus, **options)
        else:
            yield from zip(names, model.transcribe_each(list(paths), **options), strict=True)


def main() -> int:
    parser = Parser("transcribe", __doc__)
    add_model_options(parser)
    parser.add_argument(
        "audio", nargs="+", help="the path or URL of a file, or of a corpus that `prepare` reads"
    )
    parser.add_argument(
        "--format", choices=FORMATS, default="text", help="default: the path, a tab and the text"
    )
    parser.add_argument("--beam-size", type=int)
    parser.add_argument("--prompt", help="for Whisper: text that shows how to spell names")
    arguments = parser.parse()
    check_named(arguments.model)
    with TemporaryDirectory() as downloads:
        return _transcribe(arguments, [_path_of(name, downloads) for name in arguments.audio])


def _path_of(name: str, downloads: str) -> str:
    if not is_url(name):
        return name
    from speechlm.formats.remote import located

    return str(located(name, Path(downloads)))


def _transcribe(arguments: Namespace, paths: list[str]) -> int:
    check_count(arguments.format, len(paths) > 1 or _is_corpus(paths[0]))
    given = {key: vars(arguments)[key] for key in ("beam_size", "language", "prompt")}
    options = {key: value for key, value in given.items() if value is not None}
    options["timed"] = arguments.format != "text"
    model, status = open_named(arguments), 0

    from speechlm.api import CutOff

    named = list(zip(arguments.audio, paths, strict=True))
    for name, result in _transcripts(model, named, options):
        if isinstance(result, UserError):
            logger.error(f"{name}: {result}")
            found, status = result.transcript if isinstance(result, CutOff) else None, 2
        else:
            found = Transcript(result, [], 0) if isinstance(result, str) else result
        show(name, found, arguments.format)
    return status


if __name__ == "__main__":
    run(main)
