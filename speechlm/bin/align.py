"""Find when each word of a known text is spoken, or cut long recordings into training data."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from speechlm.bin.cli import Parser, run, seconds, share
from speechlm.bin.transcribe import FORMATS, add_model_options, check_count, open_named, show
from speechlm.errors import UserError
from speechlm.formats import aligned as corpus
from speechlm.formats.audio.commands import CommandsNotAllowed
from speechlm.formats.audio.locations import is_url
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.models.folder import check_named

logger = logging.getLogger("speechlm.align")


def _parser() -> Parser:
    parser = Parser("align", __doc__)
    add_model_options(parser)
    parser.add_argument("audio", metavar="AUDIO", help="a file; or a corpus that `prepare` reads")
    parser.add_argument("text", metavar="TEXTFILE", type=Path, nargs="?", help="for a file")
    parser.add_argument("--format", choices=FORMATS, help="default: json, or none with --output")
    parser.add_argument("--output", type=Path, metavar="DIR", help="write a data directory")
    parser.add_argument(
        "--max-seconds", type=seconds, default=20, help="of its utterances (default: 20)"
    )
    parser.add_argument(
        "--pause", type=seconds, default=0.5, help="one so long ends an utterance (default: 0.5)"
    )
    parser.add_argument(
        "--min-confidence",
        type=share,
        default=0.6,
        metavar="P",
        help="leave out the utterances below this, from 0 to 1 (default: 0.6)",
    )
    return parser


def main() -> int:
    arguments = _parser().parse()
    form, output = arguments.format or (None if arguments.output else "json"), arguments.output
    if is_url(arguments.audio):  # Its tables would point to a copy, which needs a lasting place.
        raise UserError(
            f"{arguments.audio} is a URL. Fetch it, or a corpus with `speechlm prepare`."
        )
    if output:
        corpus.check_output(output)
    if arguments.text:
        items = [corpus.item_of(arguments.audio, arguments.text)]
    elif arguments.audio.lower().endswith(AUDIO_SUFFIXES):
        raise UserError(f"{arguments.audio} is one recording. Name its transcript after it.")
    else:
        items = corpus.items_of(Path(arguments.audio))
    check_count(form, len(items) > 1)
    check_named(arguments.model)
    model, failed = open_named(arguments), []
    model.transcribe([], language=arguments.language)  # A wrong option is no recording's fault.

    def aligned() -> Iterator[tuple[corpus.Item, Iterable[corpus.Utterance] | UserError]]:
        for item in items:
            try:
                found = model.alignment(item.audio(), item.text, language=arguments.language)
            except CommandsNotAllowed:
                raise
            except UserError as error:
                logger.error(f"{item.name}: {error}")
                failed.append(item.name)
                show(item.name, None, form)
                yield item, error
            else:
                show(item.name, found.transcript, form)
                yield item, found.utterances(arguments.max_seconds, arguments.pause)

    if output:
        corpus.write_aligned(aligned(), output, arguments.min_confidence)
    else:
        for _ in aligned():
            pass
    return 2 if failed else 0


if __name__ == "__main__":
    run(main)
