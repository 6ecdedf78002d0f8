"""Score hypotheses against references, each in Kaldi text (`id words`) or trn (`words (id)`)."""

import json
from pathlib import Path

from speechlm.bin.cli import Parser, at_least, run
from speechlm.normalizers import NORMALIZERS
from speechlm.scoring.alignment import format_alignment
from speechlm.scoring.files import score_files, text_metrics
from speechlm.scoring.report.summary import detailed_lines
from speechlm.scoring.transcripts import FORMATS


def main() -> None:
    parser = Parser("score", __doc__)
    parser.add_argument("--ref", type=Path, required=True, help="the references")
    parser.add_argument("--hyp", type=Path, required=True, help="the hypotheses")
    metrics = ", ".join(text_metrics())
    parser.add_argument("--metric", default="wer", help=f"{metrics} (default: wer)")
    parser.add_argument(
        "--normalizer", default="none", help=f"{', '.join(NORMALIZERS)} (default: none)"
    )
    parser.add_argument(
        "--format", choices=FORMATS, help="of both files; `lines` have no ids (default: by content)"
    )
    parser.add_argument("--utt2spk", type=Path, help="adds the score of each speaker")
    parser.add_argument("--utt2kind", type=Path, help="adds the score of each kind of question")
    parser.add_argument("--alignments", action="store_true", help="adds every alignment")
    parser.add_argument("--seed", type=at_least(0), default=0, help="for resampling (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_plugin_option()
    args = parser.parse()

    metric = args.metric if args.metric in text_metrics() else args.metric.lower()
    result, pairs = score_files(
        args.ref,
        args.hyp,
        metric,
        normalizer=args.normalizer,
        file_format=args.format,
        utt2spk=args.utt2spk,
        utt2kind=args.utt2kind,
        seed=args.seed,
    )
    units = text_metrics()[metric].units
    alignments = zip(pairs.ids, (one.pairs() for one in pairs.alignments(units)), strict=True)
    if args.json:
        extra = {"alignments": dict(alignments)} if args.alignments else {}
        print(json.dumps(result | extra, ensure_ascii=False))
        return
    if args.alignments:
        for utt_id, alignment in alignments:
            print(f"{utt_id}\n{format_alignment(alignment)}\n")
    print("\n".join(detailed_lines(result)))


if __name__ == "__main__":
    run(main)
