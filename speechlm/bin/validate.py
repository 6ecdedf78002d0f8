"""Check a Kaldi directory, decoding all of its audio, and list what cannot be used."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.datadir.validation import NothingUsableError, Report, validate_dir
from speechlm.stages.common.unsayable import unsayable_in


def main() -> int:
    parser = Parser("validate", __doc__)
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--held-out", action="store_true", help="apply the rules for a test set")
    parser.add_argument(
        "--verbatim", action="store_true", help="the audio says the text: check that it could"
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 if anything is rejected")
    parser.add_argument("--nj", type=int, default=1, help="files to decode at once (default: 1)")
    parser.add_consent_option()
    args = parser.parse()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) if args.verbatim else None
            report = validate_dir(args.directory, output, held_out=args.held_out, jobs=args.nj)
            if output and report.digests.keys() >= {"text", "wav.scp"}:
                report = _without_unsayable(report, output)
    except NothingUsableError as error:
        _print(error.report, args.json)
        raise
    _print(report, args.json)
    return 1 if args.strict and report.rejected else 0


def _without_unsayable(report: Report, folder: Path) -> Report:
    found = dict(unsayable_in(folder, "text", "wav.scp"))
    for row in report.rejected:
        found.pop(row.id, None)
    lost = sum(float(time) for key, time in SortedTable(folder / "utt2dur").rows() if key in found)
    return replace(
        report,
        utterances=report.utterances - len(found),
        seconds=round(report.seconds - lost, 6),
        rejected=sorted(report.rejected + [Rejection(key, "text", found[key]) for key in found]),
    )


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        rejected = [{"id": row.id, "reason": row.reason} for row in report.rejected]
        result = {"utterances": report.utterances, "seconds": report.seconds, "rejected": rejected}
        print(json.dumps(result, ensure_ascii=False))
        return
    for row in report.rejected:
        print(f"{row.id}\t{row.reason}")
    print(f"{report.utterances} usable ({report.seconds:.1f} s), {len(report.rejected)} rejected")


if __name__ == "__main__":
    run(main)
