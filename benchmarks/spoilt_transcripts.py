"""Whether `speechlm audit` finds transcripts that were spoilt on purpose; see docs/transcripts.md.

`spoil` copies a Kaldi directory with 5% of its transcripts spoilt. `count` reads an audit of the
copy, and tells how many of those are among the worst 10%.
"""

import argparse
import math
import random
import shutil
from collections import Counter
from pathlib import Path

from speechlm.formats.datadir.tables import read_table, write_table

KINDS = "swapped", "cut", "replaced"
SPOILT_SHARE, WORST_SHARE = 0.05, 0.1
RECORD = "spoilt"


def spoil(texts, seed, share=SPOILT_SHARE):
    """By id, the kind of fault and the new text. The kinds take turns."""
    rng = random.Random(seed)
    words = sorted({word for text in texts.values() for word in text.split()})
    spoilt = {}
    for key in rng.sample(sorted(texts), len(texts)):
        if len(spoilt) == round(share * len(texts)):
            break
        kind, said = KINDS[len(spoilt) % len(KINDS)], texts[key].split()
        if kind == "swapped":
            said = rng.choice([text for text in texts.values() if text != texts[key]]).split()
        elif kind == "cut":
            if len(said) == 1:
                continue
            said = said[: len(said) // 2]
        else:
            for place in rng.sample(range(len(said)), math.ceil(len(said) / 4)):
                said[place] = rng.choice([word for word in words if word != said[place]])
        spoilt[key] = kind, " ".join(said)
    return spoilt


def write_spoilt(source, copy, seed):
    texts = read_table(source / "text")
    spoilt = spoil(texts, seed)
    shutil.copytree(source, copy)
    write_table(copy / "text", texts | {key: text for key, (_, text) in spoilt.items()})
    write_table(copy / RECORD, {key: kind for key, (kind, _) in spoilt.items()})


def count(copy, audit):
    kinds = read_table(copy / RECORD)
    ranked = [line.split("\t")[0] for line in audit.read_text("utf-8").splitlines()]
    worst = ranked[: int(WORST_SHARE * len(ranked))]
    found = Counter(kinds[key] for key in worst if key in kinds)
    print(f"{found.total()} of {len(kinds)} are among the worst {len(worst)} of {len(ranked)}")
    for kind, total in sorted(Counter(kinds.values()).items()):
        print(f"  {kind}: {found[kind]} of {total}")
    print(f"the last is at place {1 + max(map(ranked.index, kinds))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    spoiling, counting = commands.add_parser("spoil"), commands.add_parser("count")
    spoiling.add_argument("source", type=Path, help="with absolute paths in its wav.scp")
    spoiling.add_argument("copy", type=Path)
    spoiling.add_argument("--seed", type=int, default=1)
    spoiling.set_defaults(call=write_spoilt)
    counting.add_argument("copy", type=Path)
    counting.add_argument("audit", type=Path, help="what `speechlm audit` printed")
    counting.set_defaults(call=count)
    arguments = vars(parser.parse_args())
    arguments.pop("call")(**arguments)


if __name__ == "__main__":
    main()
