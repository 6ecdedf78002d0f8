"""Run one benchmark beside its peer. A ratio above 1 means that speechlm is ahead.

NAME is a module bench_NAME.py in this folder. Its `measure()` returns "ours", "peer", "ratio" and
whatever else it measured.
"""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

import harness


def main() -> None:
    modules = sorted(Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[path.stem.removeprefix("bench_") for path in modules])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--corpus", type=Path, help="the corpus, if it needs one (default: in ../shared/corpora)"
    )
    parser.add_argument("--rounds", type=int, help="runs of each side (default: the benchmark's)")
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    harness.options.corpus, harness.options.rounds = args.corpus, args.rounds

    # Peers and their child processes print freely; standard output is for the result alone.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        result = importlib.import_module(f"bench_{args.name}").measure()
        result = harness.rounded(result) | {"hardware": harness.hardware()}
        lines = (f"{key}: {value}" for key, value in result.items())
        print(json.dumps(result) if args.json else "\n".join(lines), file=output)


if __name__ == "__main__":
    main()
