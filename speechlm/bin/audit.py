"""Print each utterance's id, doubt and the reason for it, with tabs, the most doubtful first."""

import os
from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.bin.evaluate import add_model_options, open_named


def main() -> None:
    parser = Parser("audit", __doc__)
    add_model_options(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="gets audit.html; the same command resumes there; default: audit-<name of DATA>",
    )
    arguments = parser.parse()
    model = open_named(arguments)

    from speechlm.stages.standalone.audit import audit

    output = arguments.output or Path(f"audit-{Path(os.path.abspath(arguments.data)).name}")
    for key, score, reason in audit(model, arguments.data, output, arguments.split):
        print(f"{key}\t{score:.4f}\t{reason}")


if __name__ == "__main__":
    run(main)
