"""The report's loss curves, from metrics.jsonl: one small chart for each task, as inline SVG."""

import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from speechlm.text_files import read_lines

_MAX_POINTS = 400
# Stand-ins for the page's own colours, which follow its light or dark theme.
_COLOURS = {"accent": "#000001", "second": "#000002", "muted": "#000003", "line": "#000004"}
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
"""By split and set, (records, 2) steps and losses."""


def read_curves(path: Path) -> dict[str, Curves]:
    """Each task's plain cross-entropy. The overall `loss` is smoothed in training only."""
    losses: dict[str, dict[tuple[str, str], dict[float, float]]] = defaultdict(dict)
    for _, line in read_lines(path) if path.is_file() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue  # A kill can leave half a line.
        for key, loss in record.items():
            entry = re.fullmatch(r"([^/]+)/([^/]+)/loss", key)
            if entry and loss is not None and math.isfinite(loss):
                losses[entry[1]].setdefault((record["split"], entry[2]), {})[record["step"]] = loss
    return {
        task: {name: np.array(sorted(points.items())) for name, points in sorted(curves.items())}
        for task, curves in losses.items()
    }


def _thin(points: np.ndarray) -> np.ndarray:
    parts = np.array_split(points, min(len(points), _MAX_POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def draw(curves: Curves, best_steps: Sequence[int]) -> str:
    """As wide as a phone, so that its labels can be read on one. It holds no text of the user's."""
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(4.5, 3))
        axes = figure.add_axes((0.17, 0.19, 0.77, 0.78), xlabel="step")
        for number, ((split, _), points) in enumerate(curves.items()):
            colour = _COLOURS["accent" if split == "train" else "second"]
            marker = "." if len(points) <= 40 else ""
            axes.plot(*_thin(points).T, color=colour, marker=marker, gid=f"{split}-{number}")
        for rank, step in enumerate(best_steps):
            line, name = (":", f"averaged-{step}") if rank else ("-", "best")
            axes.axvline(step, color=_COLOURS["muted"], linestyle=line, linewidth=1, gid=name)
        losses = np.concatenate([points[:, 1] for points in curves.values()])
        # On a linear axis, the first steps would flatten everything after them.
        if 0 < losses.min() < losses.max() / 10:
            axes.set_yscale("log")
            is_wide = losses.max() / losses.min() > 300
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        file = io.StringIO()
        nothing = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", transparent=True, metadata=nothing)
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"', "", file.getvalue()[file.getvalue().index("<svg") :])
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    return svg
