"""report.html: one page that needs no other file, no network and no script."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from speechlm.formats.datadir.tables import REJECTED_FILE, Rejection, read_rejections
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.privacy import Redactor
from speechlm.scoring.report import summary
from speechlm.scoring.report.confusion import confusion_matrix
from speechlm.scoring.report.examples import Examples
from speechlm.scoring.report.loss_chart import draw, read_curves

AUDIO_BUDGET_BYTES = 12_000_000
"""Of embedded audio in the whole page, shared equally by the sets."""


def _rejected(
    experiment: Path, data_dirs: Mapping[str, Path]
) -> list[tuple[str, str, list[Rejection]]]:
    """Each list's title, its place in the work folder, and its entries."""
    folders = [(f"Set {name}", f"dump/{name}", folder) for name, folder in data_dirs.items()]
    folders.append(("Left out of training", f"exp/{experiment.name}", experiment))
    return [
        (title, f"{place}/{REJECTED_FILE}", rejections)
        for title, place, folder in folders
        if (path := folder / REJECTED_FILE).is_file() and (rejections := read_rejections(path))
    ]


def environment(redact: Redactor) -> jinja2.Environment:
    """For any page in templates/."""
    made = jinja2.Environment(
        loader=jinja2.PackageLoader("speechlm.scoring.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update(redact=redact, redact_name=redact.name)
    made.globals["summary"] = summary
    return made


def render_report(
    experiment: Path,
    scored_sets: Sequence[ScoredSet],
    results: Mapping[str, Result],
    data_dirs: Mapping[str, Path],
    about: summary.About,
) -> str:
    sets = [
        {
            "name": scored.decoded.name,
            "result": results[scored.decoded.name],
            "figures": summary.figures(results[scored.decoded.name]),
            "examples": Examples(scored, AUDIO_BUDGET_BYTES // len(scored_sets)),
            "matrix": confusion_matrix(scored),
            "listed": list(scored.listed.values()),
        }
        for scored in scored_sets
    ]
    charts = [
        {"task": task, "curves": curves, "svg": draw(curves, about.best_steps)}
        for task, curves in read_curves(experiment / "metrics.jsonl").items()
    ]
    template = environment(about.redact).get_template("report.html.j2")
    return template.render(
        about=about,
        notes=summary.run_notes(results),
        sets=sets,
        charts=charts,
        rejected=_rejected(experiment, data_dirs),
    )
