"""Run a model on a corpus, write its outputs by id, and score them if there are references."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm.bin.cli import Parser, at_least, run
from speechlm.bin.column_option import add_column_option
from speechlm.formats.audio.locations import is_url
from speechlm.models.folder import check_named

if TYPE_CHECKING:
    from speechlm.stages.standalone.model import NamedModel


def add_model_options(parser: Parser) -> None:
    """MODEL and DATA, and what `open_named` reads."""
    parser.add_model_options()
    parser.add_argument(
        "data",
        metavar="DATA",
        type=lambda name: name if is_url(name) else Path(name),
        help="anything that `prepare` reads",
    )
    parser.add_argument(
        "--split",
        nargs="?",
        const="test",
        choices=("train", "valid", "test"),
        help="read only this one of the corpus's own sets (alone: test)",
    )
    parser.add_argument("--beam-size", type=at_least(1), help="for text; default: the model's")
    parser.add_argument(
        "--language", help="for Whisper: en, en-US or English; default: utt2lang, or identified"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting of decode or score, or a task's metrics; may be repeated",
    )
    add_column_option(parser)
    parser.add_consent_option()


def open_named(arguments: Any) -> "NamedModel":
    check_named(arguments.model)

    from speechlm.stages.standalone.model import NamedModel

    precision = [f"decode.precision={arguments.precision}"] if arguments.precision else []
    overrides = [*arguments.set, *precision]
    return NamedModel.open(arguments.model, overrides, arguments.language, arguments.beam_size)


def main() -> None:
    parser = Parser("evaluate", __doc__)
    add_model_options(parser)
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="gets the outputs, results.json and report.html; the same command resumes there",
    )
    parser.add_argument(
        "--task",
        action="append",
        default=[],
        help="may be repeated; default: each task of the model whose inputs the data has",
    )
    arguments = parser.parse()
    model = open_named(arguments)

    from speechlm.stages.standalone.evaluate import evaluate

    lines = evaluate(model, arguments.data, arguments.output, arguments.task, arguments.split)
    print("\n".join(lines))


if __name__ == "__main__":
    run(main)
