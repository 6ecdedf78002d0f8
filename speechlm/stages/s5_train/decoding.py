"""Part of stage 5: what stages 6, 7 and 8 would make of some weights, on validation data."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch import Tensor

from speechlm.config.best_metric import Decoded, decoded_sets, validation_config
from speechlm.data.dataset import TrainingData
from speechlm.devices import if_out_of_memory
from speechlm.formats.spool import spilling_near
from speechlm.models.decoder import Decoder
from speechlm.models.folder import ModelFolder
from speechlm.models.opening import open_export
from speechlm.registry import METRICS
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.privacy import Redactor
from speechlm.scoring.score import Score
from speechlm.stages.common.run import Run
from speechlm.stages.s6_export import assembled
from speechlm.stages.s7_decode import Decoding, decode_here
from speechlm.stages.s7_decode.inputs import StoredInputs
from speechlm.stages.s7_decode.shard import ShardDecoder
from speechlm.stages.s8_score import decoded_set
from speechlm.train.deepspeed.accelerator import release_memory

logger = logging.getLogger(__name__)


class BestMetric:
    """The trainer's `evaluate`, for a `train.best_metric` that needs decoding."""

    def __init__(self, run: Run, data: TrainingData, sets: list[Decoded]) -> None:
        self._run, self._data, self._sets = run, data, sets
        self._metric = METRICS[sets[0].metric]
        self.higher_is_better = self._metric.higher_is_better

    @classmethod
    def of(cls, run: Run, data: TrainingData) -> "BestMetric | None":
        sets = decoded_sets(run.config)
        return cls(run, data, sets) if sets and data.valid else None

    def __call__(self, weights: dict[str, Tensor]) -> dict[str, float]:
        """Of several corpora, the figure of each, and under the key that of all together."""
        release_memory()
        no_room = if_out_of_memory(
            "rank 0 has no room to decode the validation data, which takes a copy of the "
            "model beside the one that trains. Lower decode.batch_size, or raise "
            "train.zero_stage and use more ranks; the same command then resumes."
        )
        with no_room, scratch_export(self._run, self._data, [], weights) as decoder:
            scores = {one: score_set(self._run, decoder, one) for one in self._sets}
            del decoder
        release_memory()
        key = self._run.config.train.best_metric
        figures = {
            f"{one.task}/{one.set_name}/{key.rpartition('/')[2]}": self._value([score])
            for one, score in scores.items()
        }
        return figures | {key: self._value(scores.values())}

    def _value(self, scores: Iterable[Score | None]) -> float:
        rows = [score.rows for score in scores if score is not None]
        value = self._metric.value(np.vstack(rows)) if rows else None
        return math.nan if value is None else value


@contextmanager
def scratch_export(
    run: Run, data: TrainingData, steps: list[int], weights: dict[str, Tensor] | None = None
) -> Iterator[Decoder]:
    """Opens what `assembled` gives as stage 7 does. It is a whole folder, for a judge to load."""
    workspace = run.workspace()
    with assembled(run, data, steps, weights) as (folder, mean), spilling_near(mean.path.parent):
        folder = replace(folder, directory=mean.path.parent, config=validation_config(run.config))
        for name in folder.tokenizer_digests:
            folder.tokenizer_dir(name).parent.mkdir(exist_ok=True)
            folder.tokenizer_dir(name).symlink_to(workspace.tokenizer_dir(name).absolute())
        folder.write_header()
        yield open_export(ModelFolder.open(folder.directory))


def score_set(
    run: Run, decoder: Decoder, decoded: Decoded, ids: list[str] | None = None
) -> Score | None:
    """With a decoder from `scratch_export`. With no `ids`, on those that stage 7 would take."""
    config = validation_config(run.config)
    workspace, scratch = run.workspace(), decoder.folder.directory
    use = next(one for one in workspace.valid if (one.task.name, one.set_name) == decoded[:2])
    inputs = StoredInputs(workspace, use, testing=False)
    task = replace(use.task, metrics=(decoded.metric,))
    directory = scratch / "decode" / use.name
    decoding = Decoding(config, use._replace(task=task), inputs.folder, directory, list)
    if ids is not None:
        decoding.ids = ids
    worker = ShardDecoder(decoder, task, config.decode, inputs, decoding.directory)
    decode_here(decoding, worker.decode, quiet=True)

    scored = ScoredSet(decoded_set(decoding, {}, workspace.root), scratch, Redactor({}))
    score = METRICS[decoded.metric](config.score).score(scored)
    for note in scored.notes if score is None else ():
        logger.warning(f"{use.name}: {note}")
    return score
