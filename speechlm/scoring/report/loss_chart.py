"""Training curves from metrics.jsonl: small charts, as inline SVG."""

import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speechlm.config.best_metric import decoded_figures
from speechlm.registry import METRICS
from speechlm.text_files import read_lines

_MAX_POINTS = 400
# Stand-ins for the page's own colours, which follow its light or dark theme.
_COLOURS = {"muted": "#000001", "line": "#000002"}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "speechlm",
    "font.size": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    **dict.fromkeys(["axes.edgecolor", "grid.color"], _COLOURS["line"]),
    **dict.fromkeys(["axes.labelcolor", "xtick.color", "ytick.color"], _COLOURS["muted"]),
}

Curves = Mapping[tuple[str, str], np.ndarray]
"""By split and set, (records, 2) steps and values."""


class Line(NamedTuple):
    points: np.ndarray
    colour: str
    """A CSS variable of the page, without its dashes."""
    name: str
    """Its id in the SVG."""
    dashed: bool = False


def read_curves(path: Path) -> dict[str, Curves]:
    """By title: "asr" for that task's cross-entropy, and such as "asr, WER (%)" for a metric.

    The overall `loss` is left out, since it is smoothed in training only.
    """
    endings = {"loss": ""}
    for figure, name in decoded_figures().items():
        unit = METRICS[name].unit.strip()
        endings[figure] = f", {METRICS[name].title()}" + (f" ({unit})" if unit else "")
    charts: dict[str, dict[tuple[str, str], dict[float, float]]] = defaultdict(dict)
    for _, line in read_lines(path) if path.is_file() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue  # A kill can leave half a line.
        for key, value in record.items():
            entry = re.fullmatch(r"([^/]+)/([^/]+)/(.+)", key)
            if entry and entry[3] in endings and value is not None and math.isfinite(value):
                curves = charts[entry[1] + endings[entry[3]]]
                curves.setdefault((record["split"], entry[2]), {})[record["step"]] = value
    return {
        title: {name: np.array(sorted(points.items())) for name, points in sorted(curves.items())}
        for title, curves in charts.items()
    }


def _thin(points: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, min(len(points), _MAX_POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def draw(curves: Curves, best_steps: Sequence[int]) -> str:
    """Of one experiment."""
    lines = [
        Line(points, "accent" if split == "train" else "second", f"{split}-{number}")
        for number, ((split, _), points) in enumerate(curves.items())
    ]
    return draw_lines(lines, best_steps)


def draw_lines(lines: Sequence[Line], best_steps: Sequence[int] = ()) -> str:
    """As wide as a phone, so that its labels can be read on one. It holds no text of the user's."""
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    colours = dict(_COLOURS)
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(4.5, 3))
        axes = figure.add_axes((0.17, 0.19, 0.77, 0.78), xlabel="step")
        for points, variable, name, dashed in lines:
            colour = colours.setdefault(variable, f"#{len(colours) + 1:06x}")
            marker, line = "." if len(points) <= 40 else "", "--" if dashed else "-"
            axes.plot(*_thin(points).T, color=colour, marker=marker, linestyle=line, gid=name)
        for rank, step in enumerate(best_steps):
            line, name = (":", f"averaged-{step}") if rank else ("-", "best")
            axes.axvline(step, color=_COLOURS["muted"], linestyle=line, linewidth=1, gid=name)
        values = np.concatenate([one.points[:, 1] for one in lines])
        # On a linear axis, the first steps would flatten everything after them.
        if 0 < values.min() < values.max() / 10:
            axes.set_yscale("log")
            is_wide = values.max() / values.min() > 300
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        file = io.StringIO()
        nothing = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", transparent=True, metadata=nothing)
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"', "", file.getvalue()[file.getvalue().index("<svg") :])
    for name, colour in colours.items():
        svg = svg.replace(colour, f"var(--{name})")
    return svg
