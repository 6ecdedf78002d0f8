"""How well the confidences that `speechlm label` wrote foretell the word accuracy, by jiwer."""

import argparse
from pathlib import Path

import jiwer
import numpy as np

from speechlm.formats.datadir.tables import read_table
from speechlm.normalizers import load_normalizer

BINS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path, help="the folder that `speechlm label` wrote")
    parser.add_argument("references", type=Path, help="the true `text`")
    parser.add_argument("--normalizer", default="basic")
    args = parser.parse_args()
    tidy, references = load_normalizer(args.normalizer), read_table(args.references)
    texts, table = (read_table(args.labelled / name) for name in ("text", "utt2confidence"))
    rates = [jiwer.wer(tidy(references[key]), tidy(texts[key])) for key in table]
    accuracy, confidence = np.maximum(1 - np.array(rates), 0), np.array([*table.values()], float)

    print("utterances  confidence  word accuracy")
    error = 0.0
    for group in np.array_split(confidence.argsort(kind="stable"), BINS):
        expected, found = confidence[group].mean(), accuracy[group].mean()
        print(f"{len(group):10}  {expected:10.3f}  {found:13.3f}")
        error += abs(expected - found) * len(group) / len(table)
    print(f"expected calibration error: {error:.3f}")


if __name__ == "__main__":
    main()
