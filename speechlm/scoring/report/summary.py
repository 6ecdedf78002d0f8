"""The content of results.json for people to read: lines for a terminal, and RESULTS.md."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from speechlm.registry import METRICS
from speechlm.scoring.metrics.base import Metric, Result
from speechlm.scoring.privacy import Redactor

NO_GAIN = (
    "Training did not improve on the starting model on the validation set, "
    "so these are the starting model's scores."
)


@dataclass(frozen=True, kw_only=True)
class About:
    """What the results tell of the run as a whole. None of it names a path, a user or a host."""

    title: str
    facts: Mapping[str, str] = field(default_factory=dict)
    """What reproduces the run (command, commit, versions, data hashes), by label."""
    config: str = ""
    """The settings in force, as YAML."""
    best_steps: Sequence[int] = ()
    """The checkpoints that were averaged, the best first."""
    redact: Redactor = field(default_factory=lambda: Redactor({}))
    """For what is read from other files, such as the reasons for rejecting data."""


class Figure:
    """One metric of one set, with what is needed to interpret it."""

    def __init__(self, metric: type[Metric], result: Result) -> None:
        key, labels = metric.key(), metric.baselines()
        self.is_main = f"{key}_ci95" not in result
        prefix = "" if self.is_main else f"{key}_"
        self.metric = metric
        self.label = metric.title(result)
        self.value = result[key]
        self.interval = result[prefix + "ci95"]
        self.baselines = {label: result[name] for name, label in labels.items() if name in result}
        self.details = metric.details(result, prefix)
        self.utterances = result.get(f"{key}_utterances")  # If not all that were decoded.

    @property
    def beside(self) -> str:
        show = self.metric.show
        return ", ".join(f"{label} {show(value)}" for label, value in self.baselines.items())

    def __str__(self) -> str:
        remarks = [f"95% CI {self.metric.show_interval(self.interval)}"] if self.interval else []
        remarks += [self.beside] if self.baselines else []
        remarks += [f"on only {self.utterances}"] if self.utterances else []
        text = f"{self.label} {self.metric.show(self.value)}"
        return f"{text} ({'; '.join(remarks)})" if remarks else text


def figures(result: Result) -> list[Figure]:
    """The set's metrics, in the order of results.json."""
    by_key = {metric.key(): metric for metric in METRICS.values()}
    return [Figure(by_key[key], result) for key in result if key in by_key]


def main_figure(result: Result) -> Figure:
    """The one that `ci95` and `speakers` are about."""
    return next(one for one in figures(result) if one.is_main)


def kind_table(result: Result) -> list[list[str]]:
    """A header, and a row for each kind of question. Empty if the set has no kinds."""
    if not (kinds := result.get("kinds")):
        return []
    keys = {key for entry in kinds.values() for key in entry}
    shown = [one for one in figures(result) if one.metric.key() in keys]

    def cell(entry: Result, metric: type[Metric]) -> str:
        value, bounds = entry.get(metric.key()), entry.get(f"{metric.key()}_ci95")
        return metric.show(value) + (f" ({metric.show_interval(bounds)})" if bounds else "")

    return [["kind", "utterances", *(one.label for one in shown)]] + [
        [kind, str(entry["utterances"]), *(cell(entry, one.metric) for one in shown)]
        for kind, entry in kinds.items()
    ]


def warnings(result: Result) -> list[str]:
    return [warning for metric in METRICS.values() if (warning := metric.warning(result))]


def coverage(result: Result, figure: Figure | None = None) -> str:
    """`200`, or `20 of 200` for a sample."""
    scored = (figure and figure.utterances) or result["utterances"]
    whole = result.get("set_utterances", result["utterances"])
    return str(scored) if scored == whole else f"{scored} of {whole}"


def _overlap(facts: Result) -> str | None:
    if facts.get("is_training_set"):
        return "a training set"
    seen = facts.get("seen_in_training")
    return f"{seen} of its utterances were trained on" if seen else None


def marks(result: Result) -> list[str]:
    """Why the scores are not those of the model on data new to it."""
    found = [
        _overlap(result),
        "hypotheses edited by hand" if result.get("edited_by_hand") else None,
    ]
    return list(filter(None, found))


def set_notes(result: Result) -> list[str]:
    notes = [f"Not a fair test: {mark}." for mark in marks(result)]
    if left_out := result.get("left_out_of_training"):
        notes.append(f"{left_out} training utterance(s) equal its items, and were left out.")
    return notes + list(result.get("notes", ()))


def run_notes(results: Mapping[str, Result]) -> list[str]:
    """What holds for every score."""
    result = next(iter(results.values()), {})
    notes = [] if result.get("training_improved", True) else [NO_GAIN]
    for name, facts in result.get("validation", {}).items():
        if overlap := _overlap(facts):
            notes.append(f"The best checkpoints were chosen on {name}: {overlap}.")
        if left_out := facts["left_out_of_training"]:
            notes.append(
                f"{left_out} training utterance(s) equal items of {name}, and were left out."
            )
    return notes


def set_record(result: Result) -> dict[str, str]:
    """The settings and the data's hashes, by label."""
    parts = {"settings": "=", "data": " ", "training_data": " "}
    return {
        key.replace("_", " "): ", ".join(
            f"{name}{sign}{value}" for name, value in result[key].items()
        )
        for key, sign in parts.items()
        if result.get(key)
    }


def summary_lines(results: Mapping[str, Result]) -> list[str]:
    """What holds for all sets, then one line for each, and its kinds of question."""
    width = max(map(len, results), default=0)
    lines = run_notes(results)
    for name, result in results.items():
        scores = ", ".join(map(str, figures(result))) or "no score"
        scores = ", ".join([*warnings(result), scores])
        remarks = [f"{result['listed']} listed"] if result["listed"] else []
        extent = ", ".join([f"{coverage(result)} utterances", *remarks, *marks(result)])
        lines.append(f"{name:<{width}}  {scores} on {extent}")
        lines += [f"  {line}" for line in columns(kind_table(result))]
    return lines


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def detailed_lines(result: Result) -> list[str]:
    """The score of each speaker and kind, then each metric and what it is made of."""
    metric = main_figure(result).metric
    lines = []
    if "speakers" in result:
        rows = [
            [name, str(entry["utterances"]), metric.show(entry[metric.key()])]
            for name, entry in result["speakers"].items()
        ]
        lines = [*columns([["speaker", "utterances", metric.title()], *rows]), ""]
    if kinds := kind_table(result):
        lines += [*columns(kinds), ""]
    for figure in figures(result):
        lines += [f"{figure} on {result['utterances']} utterances", figure.details]
    return lines


def as_markdown(text: object) -> str:
    """Text that Markdown shows as it is, also inside a table."""
    # An underscore inside a word, as in test_clean, has no meaning there and needs no backslash.
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(str(text).split()))


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(as_markdown, cells))} |"


def results_markdown(results: Mapping[str, Result], about: About) -> str:
    lines = [
        f"# Results of {as_markdown(about.title)}",
        "",
        "| task/set | utterances | metric | score | 95% interval | beside | details |",
        "|---|--:|---|--:|---|---|---|",
    ]
    notes, facts = run_notes(results), dict(about.facts)
    for name, result in results.items():
        label = f"{name} ({'; '.join(marks(result))})" if marks(result) else name
        for figure in figures(result):
            metric = figure.metric
            cells = [label, coverage(result, figure), figure.label, metric.show(figure.value)]
            cells += [metric.show_interval(figure.interval), figure.beside, figure.details]
            lines.append(_markdown_row(cells))
        remarks = set_notes(result)
        if result["listed"]:
            remarks.append(f"{result['listed']} utterance(s) are listed in report.html.")
        notes += [f"{name}: {remark}" for remark in remarks]
        for key, text in set_record(result).items():
            facts[key if key == "training data" else f"{key} of {name}"] = text
    if notes:
        lines += ["", *(f"- {as_markdown(note)}" for note in notes)]
    for name, result in results.items():
        if kinds := list(map(_markdown_row, kind_table(result))):
            rule = "|---" * len(kind_table(result)[0]) + "|"
            lines += ["", f"## {as_markdown(name)} by kind", "", kinds[0], rule, *kinds[1:]]
    if facts:
        lines += ["", "## To reproduce", ""]
        # Indented as code, which no content can break out of.
        for label, text in facts.items():
            lines += [f"    {line}" for line in f"{label}: {text}".splitlines()]
    return "\n".join(lines) + "\n"
