"""A comparison for people and programs: lines for a terminal, CSV, JSON and a page."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from speechlm.scoring.comparison import Group, Standing, other_tables
from speechlm.scoring.entries import Entry, differing_settings
from speechlm.scoring.privacy import Redactor
from speechlm.scoring.report import summary
from speechlm.scoring.report.loss_chart import Line, draw_lines, read_curves
from speechlm.scoring.report.page import environment
from speechlm.scoring.resampling import LEVEL

CSV_START = "task/set,metric,experiment,"
PAGE_START = "<!doctype html>\n<!-- speechlm compare -->"
COLOURS = 8
"""As many as the page defines. Further experiments get them again, dashed."""
_CELL_WIDTH = 40
_SETTINGS_WIDTH = 70
"""Settings that would widen the table by more stand below it."""


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cut(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _CELL_WIDTH else f"...{text[3 - _CELL_WIDTH :]}"


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run such a text as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


class Table:
    def __init__(self, entries: Sequence[Entry], groups: Sequence[Group]) -> None:
        self.entries, self.groups = entries, groups
        self.keys = differing_settings(entries)
        widths = (max(len(key), *(len(self.setting(e, key)) for e in entries)) for key in self.keys)
        self.inline = self.keys if sum(widths) <= _SETTINGS_WIDTH else []

    @staticmethod
    def setting(entry: Entry, key: str) -> str:
        return _text(entry.settings[key]) if key in entry.settings else ""

    @staticmethod
    def verdict(group: Group, one: Standing) -> str:
        if len(group.standings) == 1:
            return "nothing to compare with"
        if one is group.reference:
            return "best" if group.against_best else "baseline"
        if one.is_significant:
            return "significantly better" if group.is_better(one) else "significantly worse"
        return "no significant difference" if group.is_testable else "too few utterances to tell"

    @staticmethod
    def remarks(group: Group, one: Standing) -> list[str]:
        """Why its gap may not be the model's doing."""
        tables = other_tables(group.reference, one) or []
        return summary.marks(one.result) + [f"its {name} differs" for name in tables]

    @staticmethod
    def cells(group: Group, one: Standing) -> list[str]:
        """The score, the difference and the p-value."""
        metric = group.metric
        score = f"{metric.show(one.value)} ({metric.show_interval(one.ci95)})"
        if one.difference is None:
            return [score, "", ""]
        gap = f"{one.difference:+.{metric.decimals}f} ({metric.show_interval(one.difference_ci95)})"
        return [score, gap, f"{one.adjusted_p:.4f}" if group.is_testable else "n/a"]

    @property
    def method(self) -> str:
        if all(group.against_best for group in self.groups):
            gaps = "to the best score. Its p is adjusted by Holm's method, for all pairs"
        else:
            gaps = "to the baseline, or else to the best. Its p is adjusted by Holm's method"
        return f"Each difference is {gaps} within that set and metric."

    def lines(self) -> list[str]:
        shared = [group for group in self.groups if len(group.standings) > 1]
        if len(self.entries) == 2 and shared[0].reference.entry is self.entries[0]:
            return self._pair_lines()
        header = ["task/set", "metric", "experiment", *self.inline]
        rows = [[*header, "score (95% CI)", "difference (95% CI)", "p", "verdict"]]
        for group in self.groups:
            for one in group.standings:
                settings = [_cut(self.setting(one.entry, key)) or "-" for key in self.inline]
                verdict = "; ".join([self.verdict(group, one), *self.remarks(group, one)])
                start = [group.label, group.metric.title(), one.entry.name, *settings]
                rows.append([*start, *self.cells(group, one), verdict])
        lines = summary.columns(rows)
        if len(self.entries) > 1:
            lines += ["", self.method]
        if self.keys and not self.inline:
            names = ["setting", *(entry.name for entry in self.entries)]
            lines += ["", *summary.columns([names, *self._setting_rows()])]
        return lines

    def _setting_rows(self) -> list[list[str]]:
        return [
            [key, *(_cut(self.setting(e, key)) or "-" for e in self.entries)] for key in self.keys
        ]

    def _pair_lines(self) -> list[str]:
        rows = [["task/set", "metric", "first", "second", "difference (95% CI)", "p", "verdict"]]
        for group in (group for group in self.groups if len(group.standings) == 2):
            first, second = group.standings
            better = _better(group, second)
            verdict = [f"{better} is better" if better else self.verdict(group, second)]
            verdict += dict.fromkeys(self.remarks(group, first) + self.remarks(group, second))
            scores = self.cells(group, first)[:1] + self.cells(group, second)
            rows.append([group.label, group.metric.title(), *scores, "; ".join(verdict)])
        lines = [f"first:  {self.entries[0].folder}", f"second: {self.entries[1].folder}", ""]
        if self.keys:
            lines += [*summary.columns([["setting", "first", "second"], *self._setting_rows()]), ""]
        return lines + summary.columns(rows)

    def _record(self, group: Group, one: Standing) -> dict[str, Any]:
        return {
            "experiment": one.entry.name,
            "settings": {key: one.entry.settings.get(key) for key in self.keys},
            "score": one.value,
            "ci95": one.ci95,
            "against": group.reference.entry.name,
            "difference": one.difference,
            "difference_ci95": one.difference_ci95,
            "p_value": one.p_value,
            "adjusted_p": one.adjusted_p,
            "significant": one.is_significant,
            "verdict": self.verdict(group, one),
            "remarks": self.remarks(group, one),
        }

    def csv(self) -> str:
        writer = csv.writer(file := io.StringIO(), lineterminator="\n")
        for number, (group, one) in enumerate((g, o) for g in self.groups for o in g.standings):
            row: dict[str, Any] = {"task/set": group.label, "metric": group.metric.key()}
            for key, value in self._record(group, one).items():
                if key == "settings":
                    row |= {k: _text(v) if isinstance(v, list) else v for k, v in value.items()}
                elif key.endswith("ci95"):
                    row[f"{key}_low"], row[f"{key}_high"] = value or (None, None)
                else:
                    row[key] = "; ".join(value) if key == "remarks" else value
            for cells in [row, row.values()][number > 0 :]:
                writer.writerow(map(_as_cell, cells))
        return file.getvalue()

    def json(self, pair: Sequence[Entry] = ()) -> str:
        """With a `pair`, whose first is the baseline, the keys that tell of these two alone."""
        by_set: dict[str, dict[str, Any]] = defaultdict(dict)
        for group in self.groups:
            found: dict[str, Any] = {
                "experiments": [self._record(group, o) for o in group.standings]
            }
            if len(pair) == 2:
                if len(both := [one for one in group.standings if one.entry in pair]) < 2:
                    continue
                first, second = both
                found |= {"first": first.value, "second": second.value}
                found |= {"difference": second.difference, "ci95": second.difference_ci95}
                found |= {"p_value": second.p_value, "better": _better(group, second)}
            by_set[group.label][group.metric.key()] = found
        return json.dumps(by_set, ensure_ascii=False)

    def page(self) -> str:
        """It needs no other file, no network and no script."""
        named = {entry.experiment: entry for entry in reversed(self.entries)}
        experiments = list(dict.fromkeys(entry.experiment for entry in self.entries))
        colours = {one: f"run-{n % COLOURS}" for n, one in enumerate(experiments)}
        overlays: dict[str, list[tuple[str, Line]]] = defaultdict(list)
        for number, folder in enumerate(experiments):
            name = named[folder].name
            name = name if named[folder].folder.samefile(folder) else name.rpartition("/")[0]
            for title, curves in read_curves(folder / "metrics.jsonl").items():
                for (split, set_name), points in curves.items():
                    where = split if set_name == split else f"{split} ({set_name})"
                    is_dashed = number // COLOURS % 2 == 1
                    line = Line(points, colours[folder], f"curve-{number}", is_dashed)
                    overlays[f"{title}: {where}"].append((name, line))
        charts = [
            {"title": title, "lines": lines, "svg": draw_lines([line for _, line in lines])}
            for title, lines in sorted(overlays.items())
        ]
        template = environment(Redactor({})).get_template("comparison.html.j2")
        return template.render(table=self, colours=colours, charts=charts, span=_span)


def _better(group: Group, second: Standing) -> str | None:
    """Of two that the user chose, so that the p-value needs no adjusting."""
    if second.p_value is None or second.p_value >= LEVEL:
        return None
    return "second" if group.is_better(second) else "first"


def _span(group: Group, one: Standing) -> list[float]:
    """Its interval's start, its score and the end, in percent of the range of its group."""
    ends = [end for other in group.standings for end in (other.value, *(other.ci95 or ()))]
    low, high = one.ci95 or (one.value, one.value)
    width = max(ends) - min(ends)
    return [100 * (x - min(ends)) / width if width else 50 for x in (low, one.value, high)]
