"""Set experiments side by side: the settings that differ, the scores, and which gaps are real."""

import os
from pathlib import Path

from speechlm.bin.cli import Parser, at_least, run
from speechlm.errors import UserError, suggest
from speechlm.scoring.comparison import compare
from speechlm.scoring.entries import find_entries
from speechlm.scoring.report.comparison import CSV_START, PAGE_START, Table
from speechlm.storage import write_text


def _check_output(path: Path | None, start: str) -> None:
    """In `--csv exp/*`, the shell would make one of the user's files the output."""
    if path is None or not os.path.lexists(path):
        return
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            if file.read(len(start)) in (b"", start.encode()):
                return
    raise UserError(
        f"{path} was not written by `speechlm compare`, and is not overwritten. Name another file."
    )


def main() -> None:
    parser = Parser("compare", __doc__)
    parser.add_argument(
        "folders",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="exp/<tag> with all its decodings, exp/<tag>/decode_NAME, or an output of evaluate",
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="test every score against this one's; default: the first of two, or else the best",
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table as CSV")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page, with curves")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--seed", type=at_least(0), default=0, help="for resampling (default: 0)")
    parser.add_plugin_option()
    args = parser.parse()
    _check_output(args.csv, CSV_START)
    _check_output(args.html, PAGE_START)

    folders = args.folders
    entries = find_entries(folders)
    named = [entry for entry in entries if entry.folder in folders]
    pair = named if len(named) == len(folders) == 2 and not args.baseline else []
    baseline = entries[0] if len(entries) == 2 else pair[0] if pair and args.json else None
    if args.baseline:
        baseline = next((e for e in entries if e.folder.resolve() == args.baseline.resolve()), None)
        if baseline is None:
            choices = suggest(str(args.baseline), (str(entry.folder) for entry in entries))
            raise UserError(f"--baseline {args.baseline} is not among those compared. {choices}")
    table = Table(entries, compare(entries, baseline, args.seed))
    if args.csv:
        write_text(args.csv, table.csv())
    if args.html:
        write_text(args.html, table.page())
    print(table.json(pair) if args.json else "\n".join(table.lines()))


if __name__ == "__main__":
    run(main)
