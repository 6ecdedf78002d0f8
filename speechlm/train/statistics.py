"""Statistics travel as sums and counts, and are divided once, after the all-reduce."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from speechlm.data.dataset import Dataset
from speechlm.data.iter_factory import MicroBatch
from speechlm.errors import UserError, suggest
from speechlm.nn.loss import Sums

# Checkpoints store rows of these, so new ones go last.
COLUMNS = *Sums._fields[:5], "examples", "positions", *Sums._fields[5:]
POSITIONS = COLUMNS.index("positions")


def no_sums(datasets: Sequence[Dataset]) -> Tensor:
    return torch.zeros(len(datasets), len(COLUMNS), dtype=torch.float64)


def stored_sums(rows: list[list[float]]) -> Tensor:
    """A checkpoint's rows may lack the last columns."""
    return torch.tensor(
        [row + [0.0] * (len(COLUMNS) - len(row)) for row in rows], dtype=torch.float64
    )


def dataset_sums(
    datasets: Sequence[Dataset], batches: Sequence[MicroBatch], sums: Sums | None
) -> Tensor:
    """(datasets, COLUMNS) over one rank's share of a step, from its `sums` on the host."""
    if sums is None:
        return no_sums(datasets)
    rows = torch.stack(sums, dim=1).double()
    weights = torch.cat([batch.weights for batch in batches]).double()
    lengths = torch.tensor([length for batch in batches for length in batch.packed.sizes])
    rows[:, :2] *= weights[:, None]
    rows = torch.column_stack([rows[:, :5], torch.ones(len(rows)), lengths, rows[:, 5:]])
    numbers, real = torch.cat([batch.datasets for batch in batches]), weights > 0
    return no_sums(datasets).index_add(0, numbers[real], rows[real])


def summarise(
    datasets: Sequence[Dataset], sums: Tensor, auxiliary_loss: str | None = None
) -> dict[str, float]:
    """`loss` is the weighted objective; a dataset's own is its plain mean over target tokens."""
    overall = dict(zip(COLUMNS, sums.sum(dim=0).tolist(), strict=True))
    record = _means(overall, auxiliary_loss) | {"loss": _ratio(overall["loss"], overall["weight"])}
    for dataset, row in zip(datasets, sums.tolist(), strict=True):
        column = dict(zip(COLUMNS, row, strict=True))
        if column["examples"]:
            record |= {
                f"{dataset.name}/{key}": value
                for key, value in _means(column, auxiliary_loss).items()
            }
    return record


def check_best_metric(name: str, datasets: Sequence[Dataset], auxiliary_loss: str | None) -> None:
    known = ["step", *summarise(datasets, no_sums(datasets) + 1, auxiliary_loss)]
    if datasets and name not in known:
        raise UserError(f"train.best_metric is {name!r}. {suggest(name, known)}")


def cost(record: dict[str, float], name: str) -> float:
    """The metric, signed so that lower is better."""
    value = record.get(name, math.nan)
    return -value if name.endswith(("accuracy", "step")) else value


def _means(column: dict[str, float], auxiliary_loss: str | None) -> dict[str, float]:
    nll = _ratio(column["nll"], column["tokens"])
    means = {
        "loss": nll,
        "accuracy": _ratio(column["correct"], column["tokens"]),
        "perplexity": math.exp(min(nll, 700)),
        "examples": round(column["examples"]),
        "tokens": round(column["tokens"]),
    }
    if column["auxiliary_tokens"]:
        means[f"{auxiliary_loss}_loss"] = column["auxiliary_nll"] / column["auxiliary_tokens"]
        means["recognition_loss" if auxiliary_loss == "language" else "attention_loss"] = nll
        if auxiliary_loss == "language":
            means["language_accuracy"] = column["auxiliary_correct"] / column["auxiliary_tokens"]
    return means


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan
