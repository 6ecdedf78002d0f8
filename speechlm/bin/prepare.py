"""Turn a manifest, shards, a Kaldi directory or a folder of clips into a clean Kaldi directory."""

from pathlib import Path

from speechlm.bin.cli import Parser, run, seconds
from speechlm.bin.column_option import add_column_option
from speechlm.formats.prepare import prepare
from speechlm.formats.readers.subtitles import SEGMENT_SECONDS
from speechlm.formats.remote import located
from speechlm.formats.splitting import prepare_sets


def main() -> None:
    parser = Parser("prepare", __doc__)
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder or a URL")
    parser.add_argument("output", type=Path, metavar="DIR", help="the folder to write")
    parser.add_argument(
        "--split",
        action="store_true",
        help="write DIR/train, DIR/valid and DIR/test: the corpus's own sets, or seeded ones",
    )
    parser.add_argument("--seed", type=int, default=0, help="for --split (default: 0)")
    parser.add_argument(
        "--share-speakers",
        action="store_true",
        help="for --split: draw utterances and not whole speakers, as tts with their names needs",
    )
    add_column_option(parser)
    parser.add_consent_option("do not point out commands in wav.scp; they are copied, never run")
    parser.add_argument(
        "--fetch-urls", action="store_true", help="download the audio that a manifest's URLs name"
    )
    parser.add_argument(
        "--downloads", type=Path, metavar="STORE", help="default: downloads/, beside DIR"
    )
    parser.add_argument(
        "--max-seconds",
        type=seconds,
        default=SEGMENT_SECONDS.get(),
        help="the cues of subtitles are merged up to this length (default: %(default)g)",
    )
    args = parser.parse()
    SEGMENT_SECONDS.set(args.max_seconds)
    store = args.downloads or args.output.absolute().parent / "downloads"
    source, fetch_to = located(args.source, store), store if args.fetch_urls else None
    if args.split:
        prepare_sets(source, args.output, args.seed, fetch_to, args.share_speakers)
    else:
        prepare(source, args.output, fetch_to)


if __name__ == "__main__":
    run(main)
