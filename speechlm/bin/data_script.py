"""What a recipe's local/prepare.py shares: its command line, and its list of what it drops."""

import argparse
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from speechlm.bin.cli import Parser, at_least
from speechlm.storage import write_text

logger = logging.getLogger(__name__)

positive = at_least(1)


def data_script_parser(description: str | None) -> Parser:
    """A parser for what stage 1 passes. The script adds the options of --local_data_opts."""
    parser = Parser("", description)
    parser.prog = "local/data.sh"
    parser.add_argument("corpus", type=_corpus, help='the raw corpus, or "" for the default')
    parser.add_argument("out", type=_absolute, help="gets one Kaldi directory per set")
    parser.add_argument("store", type=_absolute, help="keeps downloads and generated audio")
    return parser


def list_dropped(store: Path, rows: Sequence[Sequence[str]]) -> None:
    """List what is in no set in STORE/dropped.tsv. A row ends with its reason."""
    report = store / "dropped.tsv"
    write_text(report, "".join("\t".join(row) + "\n" for row in rows))
    if reasons := Counter(row[-1].partition(" (")[0] for row in rows):
        counts = ", ".join(f"{reason} {count}" for reason, count in reasons.most_common())
        logger.info(f"Left out {len(rows)} entries ({counts}); see {report}")


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def _corpus(text: str) -> Path | None:
    if text and not Path(text).is_dir():
        raise argparse.ArgumentTypeError(
            f"{text} is not a folder. Correct --corpus, or the corpus's variable in db.sh."
        )
    return _absolute(text) if text else None
