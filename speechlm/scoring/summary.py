"""The content of results.json for people to read: lines for a terminal, and RESULTS.md."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from speechlm.scoring.metrics import METRICS, YARDSTICKS, Metric

Result = Mapping[str, Any]
"""One set's entry in results.json."""

_NAMES = {metric.key: name for name, metric in METRICS.items()}


@dataclass(frozen=True)
class Figure:
    """One metric of one set, with what is needed to interpret it."""

    metric: Metric
    value: float | None
    interval: list[float] | None
    yardsticks: dict[str, float | None]
    details: str

    @property
    def beside(self) -> str:
        show = self.metric.show
        return ", ".join(f"{label} {show(value)}" for label, value in self.yardsticks.items())

    def __str__(self) -> str:
        remarks = [f"95% CI {self.metric.show_interval(self.interval)}"] if self.interval else []
        remarks += [self.beside] if self.yardsticks else []
        text = f"{self.metric.label} {self.metric.show(self.value)}"
        return f"{text} ({'; '.join(remarks)})" if remarks else text


def _details(result: Result, key: str, prefix: str) -> str:
    if key == "judge_wer":
        return (
            f"{result['judge']}, on {result['judge_utterances']} utterances; "
            f"normalizer: {result['judge_normalizer']}"
        )
    if key in ("perplexity", "masked_accuracy"):
        return f"over {result[prefix + 'tokens']} tokens"
    if key == "accuracy":
        return f"exact match; normalizer: {result[prefix + 'normalizer']}"
    for units in ("words", "characters", "units"):
        if prefix + units in result:
            edits = ", ".join(
                f"{result[prefix + kind]} {kind[:3]}"
                for kind in ("substitutions", "deletions", "insertions")
            )
            each = f" (each a {result[prefix + 'unit']})" if units == "units" else ""
            total = f"{result[prefix + units]} {units}{each}"
            return f"{edits} in {total}; normalizer: {result[prefix + 'normalizer']}"
    return result.get(f"{key}_signature", "")


def figures(result: Result) -> list[Figure]:
    """The set's metrics, the main one first."""
    found: list[Figure] = []
    for key in filter(_NAMES.__contains__, result):
        prefix = f"{key}_" if f"{key}_ci95" in result else ""
        labels = YARDSTICKS.get(_NAMES[key], {})
        yardsticks = {label: result[other] for other, label in labels.items() if other in result}
        interval, details = result[prefix + "ci95"], _details(result, key, prefix)
        found.append(Figure(METRICS[_NAMES[key]], result[key], interval, yardsticks, details))
    return found


def summary_lines(results: Mapping[str, Result]) -> list[str]:
    """One line for each set."""
    width = max(map(len, results), default=0)
    lines = []
    for name, result in results.items():
        scores = ", ".join(map(str, figures(result))) or "no score"
        listed = f", {result['listed']} listed" if result["listed"] else ""
        lines.append(f"{name:<{width}}  {scores} on {result['utterances']} utterances{listed}")
    return lines


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def detailed_lines(result: Result) -> list[str]:
    """Each speaker's score, then each metric and what it is made of."""
    metric = figures(result)[0].metric
    lines = []
    if "speakers" in result:
        rows = [
            [name, str(entry["utterances"]), metric.show(entry[metric.key])]
            for name, entry in result["speakers"].items()
        ]
        lines = [*columns([["speaker", "utterances", metric.label], *rows]), ""]
    for figure in figures(result):
        lines += [f"{figure} on {result['utterances']} utterances", figure.details]
    return lines


def _plain(text: object) -> str:
    """Text that Markdown shows as it is, also inside a table."""
    # An underscore inside a word, as in test_clean, has no meaning there and needs no backslash.
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(str(text).split()))


def results_markdown(tag: str, results: Mapping[str, Result], provenance: Mapping[str, str]) -> str:
    lines = [
        f"# Results of {_plain(tag)}",
        "",
        "| task/set | utterances | metric | score | 95% interval | beside | details |",
        "|---|--:|---|--:|---|---|---|",
    ]
    notes = []
    for name, result in results.items():
        for figure in figures(result):
            metric = figure.metric
            cells = [name, result["utterances"], metric.label, metric.show(figure.value)]
            cells += [metric.show_interval(figure.interval), figure.beside, figure.details]
            lines.append(f"| {' | '.join(map(_plain, cells))} |")
        remarks = list(result.get("notes", ()))
        if result["listed"]:
            remarks.append(f"{result['listed']} utterance(s) are listed in report.html.")
        notes += [f"- {_plain(name)}: {_plain(remark)}" for remark in remarks]
    if notes:
        lines += ["", *notes]
    if provenance:
        lines += ["", "## To reproduce", ""]
        # Indented as code, which no content can break out of.
        for label, text in provenance.items():
            lines += [f"    {line}" for line in f"{label}: {text}".splitlines()]
    return "\n".join(lines) + "\n"
