"""Test whether two scored experiments differ, by a paired permutation test on each metric."""

import json
from pathlib import Path

from speechlm.bin.cli import Parser, at_least, run
from speechlm.registry import METRICS
from speechlm.scoring.comparison import Comparison, compare
from speechlm.scoring.report.summary import columns


def _row(one: Comparison) -> list[str]:
    metric = METRICS[one.metric]
    verdict = "no significant difference" if one.is_testable else "too few utterances to tell"
    return [
        one.set_name,
        metric.title(),
        metric.show(one.first),
        metric.show(one.second),
        f"{one.difference:+.{metric.decimals}f} ({metric.show_interval(one.ci95)})",
        f"{one.p_value:.4f}" if one.is_testable else "n/a",
        f"{one.better} is better" if one.better else verdict,
    ]


def main() -> None:
    parser = Parser("compare", __doc__)
    parser.add_argument("first", type=Path, help="an experiment folder, exp/<tag>")
    parser.add_argument("second", type=Path, help="another, scored on the same test sets")
    parser.add_argument("--seed", type=at_least(0), default=0, help="for resampling (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_plugin_option()
    args = parser.parse()

    comparisons = compare(args.first, args.second, args.seed)
    if args.json:
        fields = ("first", "second", "difference", "ci95", "p_value", "better")
        by_set: dict[str, dict[str, object]] = {}
        for one in comparisons:
            entry = {field: getattr(one, field) for field in fields}
            by_set.setdefault(one.set_name, {})[METRICS[one.metric].key()] = entry
        print(json.dumps(by_set, ensure_ascii=False))
        return
    header = ["task/set", "metric", "first", "second", "difference (95% CI)", "p", "verdict"]
    print(f"first:  {args.first}\nsecond: {args.second}\n")
    print("\n".join(columns([header, *map(_row, comparisons)])))


if __name__ == "__main__":
    run(main)
