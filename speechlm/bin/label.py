"""Transcribe a corpus into a data directory, with `text` and `utt2confidence`."""

from pathlib import Path

from speechlm.bin.cli import Parser, run, share
from speechlm.bin.evaluate import add_model_options, open_named


def main() -> None:
    parser = Parser("label", __doc__)
    add_model_options(parser)
    parser.add_argument(
        "output", type=Path, metavar="OUT", help="a new folder; the same command resumes there"
    )
    parser.add_argument(
        "--calibrate",
        type=Path,
        metavar="LABELLED",
        help="a corpus with transcripts that the model was not trained on",
    )
    parser.add_argument(
        "--min-confidence",
        type=share,
        default=0.0,
        metavar="P",
        help="leave out the utterances below this, from 0 to 1; default: keep all",
    )
    arguments = parser.parse()
    model, least = open_named(arguments), arguments.min_confidence

    from speechlm.stages.standalone.label import label

    label(model, arguments.data, arguments.output, arguments.split, arguments.calibrate, least)


if __name__ == "__main__":
    run(main)
