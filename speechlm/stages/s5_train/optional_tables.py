"""Part of stage 5: a family's optional tables, read from a set or predicted by the model."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from speechlm.data.dataset import Dataset, TrainingData
from speechlm.data.joining import JoinedExamples
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import (
    REJECTED_FILE,
    Rejection,
    add_rejections,
    read_table,
    write_table,
)
from speechlm.models.family import Predict
from speechlm.nn.network import Network
from speechlm.sequence.task import TIMES_TABLE
from speechlm.stages.common.record import read_record
from speechlm.stages.common.run import Run
from speechlm.stages.common.uses import Use
from speechlm.stages.common.word_times import SetTimes
from speechlm.tokenizers.folder import load_tokenizer, read_space
from speechlm.tokenizers.pretrained import compute_device
from speechlm.train.checkpoints import Checkpoints
from speechlm.train.ranks import Ranks
from speechlm.train.start import starting_model

logger = logging.getLogger(__name__)


def with_optional_tables(run: Run, data: TrainingData, ranks: Ranks) -> TrainingData:
    """Every rank must call it."""
    workspace = run.workspace()

    @cache
    def model() -> Network:
        network = starting_model(run.located_config(), data, workspace.tokenizer_digests())
        return network.to(compute_device()).eval()

    def completed(use: Use, dataset: Dataset) -> Dataset:
        if run.config.tasks[use.task.name].streaming:
            return replace(dataset, examples=_timed(run, ranks, use, dataset))
        tables = _SetTables(run, ranks, use.set_name, dataset, model)
        examples = workspace.family.completed(dataset.examples, data.vocabulary, tables)
        if any(dataset is one for one in data.train):
            examples = workspace.family.for_training(examples, data.vocabulary)
        return replace(dataset, examples=examples)

    train = list(map(completed, workspace.train, data.train))
    valid = list(map(completed, workspace.valid, data.valid))
    return replace(data, train=train, valid=valid)


def _timed(run: Run, ranks: Ranks, use: Use, dataset: Dataset) -> JoinedExamples:
    workspace, streaming = run.workspace(), run.config.tasks[use.task.name].streaming
    rate = read_space(workspace.tokenizer_dir(use.task.conditions[0].tokenizer)).frame_rate
    assert streaming and rate
    checked, clips = workspace.set_dir(use.set_name, testing=False), dataset.examples
    times = SetTimes(run.config, use.task, checked, workspace.root, workspace.data / use.set_name)
    times.find(ranks.rank, ranks.count)
    ranks.gather(None)  # Each has written its share.
    words, ids = times.read(), set(map(clips.id, range(len(clips))))
    if untimed := ids - words.keys():
        why = f"too long for the timing model; cut it, or give its times in {TIMES_TABLE}"
        if untimed == ids:
            raise UserError(f"{use.name} has no usable example: each is {why}.")
        path = run.experiment / REJECTED_FILE
        rejected = [Rejection(key, f"{use.name} wav.scp", why) for key in untimed]
        ranks.on_leader(lambda: add_rejections(path, rejected))
        logger.warning(f"{len(untimed)} example(s) have no word times and are left out; see {path}")
    text, delay = load_tokenizer(workspace.tokenizer_dir("text")), streaming.delay_frames(rate)
    return JoinedExamples(clips, use.speeds, words, text, rate, delay)


@dataclass(frozen=True)
class _SetTables:
    run: Run
    ranks: Ranks
    set_name: str
    dataset: Dataset
    model: Callable[[], Network]

    def read(self, name: str) -> dict[str, str] | None:
        recorded = self.ranks.on_leader(lambda: read_record(self.run.experiment)["data"])
        if f"{self.set_name}/{name}" not in recorded:
            return None
        return read_table(self.run.workspace().set_dir(self.set_name, testing=False) / name)

    def predict(self, name: str, predict: Predict, positions: int) -> dict[str, str]:
        ranks, examples, folder = self.ranks, self.dataset.examples, self.run.experiment
        path = folder / "identified" / self.dataset.name / name
        if ranks.on_leader(lambda: path.is_file() and Checkpoints(folder / "checkpoints").steps()):
            return read_table(path)

        logger.info(f"{self.dataset.name} has no {name}; identifying it with the model")
        numbers = {examples.id(n): n for n in range(len(examples))}  # One for all of its speeds.
        mine = list(numbers)[ranks.rank :: ranks.count]
        most = self.run.config.train.first_micro_batch_tokens(ranks.count, on_cpu=True)
        size = max(1, most // positions)
        share: dict[str, str] = {}
        for first in range(0, len(mine), size):
            keys = mine[first : first + size]
            batch = [examples.segments(numbers[key]) for key in keys]
            share.update(zip(keys, predict(self.model(), batch), strict=True))
        table = {key: value for part in ranks.gather(share) for key, value in part.items()}

        ranks.on_leader(lambda: write_table(path, table))
        counts = ", ".join(f"{n} {value}" for value, n in Counter(table.values()).most_common(5))
        logger.info(f"the model hears {counts}; see {path}")
        return table
