"""The commands behind utils/{fix,subset,copy}_data_dir.sh and utils/combine_data.sh."""

import sys
from pathlib import Path

from speechlm.bin.cli import Parser, at_least, run
from speechlm.formats.corpus import Corpus, combine
from speechlm.formats.datadir.output_dir import apart_from_sources
from speechlm.formats.datadir.tools import choose_listed, choose_subset, fix
from speechlm.formats.prepare import preparing, require_utterances, write_corpus
from speechlm.formats.readers.kaldi import read_kaldi_dir
from speechlm.formats.spool import spilling_near


def _parser(script: str, description: str) -> Parser:
    parser = Parser(script, description)
    parser.prog = f"utils/{script}.sh"
    return parser


def _read(directory: Path) -> Corpus:
    corpus = read_kaldi_dir(directory, derived=True)
    require_utterances(corpus, directory)
    return corpus


def _fix() -> None:
    parser = _parser("fix_data_dir", "Sort the tables and keep the utterances that all have.")
    parser.add_argument("directory", type=Path)
    directory = parser.parse().directory
    with spilling_near(directory):
        fix(directory)


def _subset() -> None:
    parser = _parser("subset_data_dir", "Copy COUNT random utterances, or those chosen below.")
    parser.add_argument("source", type=Path)
    parser.add_argument("count", nargs="?", type=at_least(0), help="left out with a list")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_consent_option("let --shortest run the commands in wav.scp")
    choice = parser.add_mutually_exclusive_group()
    for how, meaning in {
        "first": "the first COUNT",
        "last": "the last COUNT",
        "shortest": "the COUNT shortest",
        "speakers": "whole speakers, until there are COUNT utterances",
        "per-spk": "up to COUNT of each speaker",
    }.items():
        choice.add_argument(f"--{how}", dest="how", action="store_const", const=how, help=meaning)
    choice.add_argument("--utt-list", type=Path, help="a file whose lines start with utterance ids")
    choice.add_argument("--spk-list", type=Path, help="a file whose lines start with speakers")
    args = parser.parse()
    listing = args.utt_list or args.spk_list
    if (args.count is None) == (listing is None):
        parser.error("give either a whole number of utterances or a list")
    with preparing(args.source, args.output, [args.output]):
        corpus = _read(args.source)
        if listing:
            ids = choose_listed(corpus, args.source, listing, bool(args.spk_list))
        else:
            how = args.how or "random"
            ids = choose_subset(corpus, args.source, args.count, how, args.seed)
        write_corpus(corpus.select(ids), args.output)


def _copy() -> None:
    parser = _parser("copy_data_dir", "Copy a data directory, with longer ids if asked.")
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    options = ("--utt-prefix", "--utt-suffix", "--spk-prefix", "--spk-suffix")
    for option in options:
        parser.add_argument(option, default="", metavar="TEXT")
    # argparse would take the usual kind of suffix, such as -copy, for an option.
    words = iter(sys.argv[1:])
    args = parser.parse(
        [
            f"{word}={next(words, '')}" if word.replace("_", "-") in options else word
            for word in words
        ]
    )
    utterance, speaker = (args.utt_prefix, args.utt_suffix), (args.spk_prefix, args.spk_suffix)
    with preparing(args.source, args.output, [args.output]):
        write_corpus(_read(args.source).renamed(utterance, speaker), args.output)


def _combine() -> None:
    parser = _parser("combine_data", "Join data directories.")
    parser.add_argument("output", type=Path)
    parser.add_argument("sources", type=Path, nargs="+")
    args = parser.parse()
    with spilling_near(args.output), apart_from_sources([args.output]):
        write_corpus(combine((source, _read(source)) for source in args.sources), args.output)


def main() -> None:
    {"fix": _fix, "subset": _subset, "copy": _copy, "combine": _combine}[sys.argv.pop(1)]()


if __name__ == "__main__":
    run(main)
