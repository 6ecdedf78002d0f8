"""Turn a manifest, a Kaldi directory or a folder of recordings into a clean Kaldi directory."""

from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.formats.audio.commands import allow_commands
from speechlm.formats.prepare import prepare
from speechlm.formats.splitting import prepare_sets


def main() -> None:
    parser = Parser("prepare", __doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a file or a folder")
    parser.add_argument("output", type=Path, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--split",
        action="store_true",
        help="write DIR/train, DIR/valid and DIR/test: the corpus's own sets, or seeded ones",
    )
    parser.add_argument("--seed", type=int, default=0, help="for --split (default: 0)")
    parser.add_argument(
        "--allow-commands",
        action="store_true",
        help="do not point out the commands in a wav.scp; they are copied, never run",
    )
    args = parser.parse()
    if args.allow_commands:
        allow_commands()
    if args.split:
        prepare_sets(args.source, args.output, args.seed)
    else:
        prepare(args.source, args.output)


if __name__ == "__main__":
    run(main)
