"""The end of stage 5: the trained recogniser against the one that it began as.

The validation loss cannot decide this. It also falls when a model merely takes on the
transcripts' spelling and punctuation, while it gets more words wrong.
"""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from speechlm.config import Config
from speechlm.config.model import family_of
from speechlm.data.dataset import Dataset, TrainingData
from speechlm.formats.datadir.tables import read_table
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.models.opening import decoder_for
from speechlm.nn.network import build_network
from speechlm.registry import METRICS
from speechlm.scoring.metrics.error_rates import ErrorRate, MixedErrorRate
from speechlm.scoring.text_pairs import TextPairs
from speechlm.stages.common.run import Run
from speechlm.stages.common.uses import Use
from speechlm.stages.s6_export import assembled
from speechlm.tokenizers.folder import load_tokenizer

logger = logging.getLogger(__name__)

MOST_UTTERANCES = 500


class Errors(NamedTuple):
    """Of one utterance."""

    errors: int
    units: int


def chosen_steps(run: Run, data: TrainingData, best_steps: list[int]) -> list[int]:
    """`best_steps`, or step 0 if the starting model is the one to keep."""
    rule = run.config.train.keep_start
    if best_steps == [0] or not _starts_as_recogniser(run.config, data):
        return best_steps
    logger.info("decoding the validation data with the starting model, and with the trained one")
    before, after = (_count_errors(run, data, sorted(steps)) for steps in ([0], best_steps))
    wrong = [sum(one.errors for one in side) for side in (before, after)]
    units = sum(one.units for one in before)
    logger.info(f"errors in {units} words: {wrong[0]} at step 0, {wrong[1]} after training")
    if not start_wins(rule, before, after):
        return best_steps
    if wrong[1] <= wrong[0]:
        logger.info(
            "that shows no gain beyond chance; more validation data might. With train.keep_start: "
            "if_better, the trained model is taken unless it has more errors."
        )
    return [0]


def start_wins(rule: str, before: Sequence[Errors], after: Sequence[Errors]) -> bool:
    gains = [old.errors - new.errors for old, new in zip(before, after, strict=True)]
    is_useless = sum(one.errors for one in before) >= sum(one.units for one in before)
    if rule == "if_better":
        return sum(gains) < 0 and not is_useless
    if is_useless:
        return sum(gains) < 0
    # McNemar's test: were each change a toss of a coin, this would be two standard deviations.
    return sum(gains) < max(1, 2 * math.sqrt(sum(map(abs, gains))))


def _starts_as_recogniser(config: Config, data: TrainingData) -> bool:
    """And error rates tell all that is asked of it: a model that also learns to speak is more."""
    tasks = [dataset.examples.task for dataset in data.valid]
    return (
        bool(family_of(config.model).published_tasks or config.train.init_from)
        and config.train.best_metric != "step"
        and all(task.metrics and issubclass(METRICS[task.metrics[0]], ErrorRate) for task in tasks)
        and all(task.conditions and task.targets[-1].modality != "audio" for task in tasks)
        and not any(task.is_dialogue for task in tasks)
    )


def _count_errors(run: Run, data: TrainingData, steps: list[int]) -> list[Errors]:
    with assembled(run, data, steps) as (folder, weights):
        model = build_network(folder.config, folder.vocabulary, architectures=folder.architectures)
        model.load_exported(weights)
    workspace = run.workspace()
    tokenizers = {n: load_tokenizer(workspace.tokenizer_dir(n)) for n in folder.tokenizer_digests}
    decoder = decoder_for(folder, model, tokenizers, "fp32")
    pairs = zip(workspace.valid, data.valid, strict=True)
    return [one for use, dataset in pairs for one in _decode(run, decoder, use, dataset)]


def _decode(run: Run, decoder: Decoder, use: Use, dataset: Dataset) -> list[Errors]:
    """As stages 7 and 8 would."""
    task, examples = use.task, dataset.examples
    folder = run.workspace().set_dir(use.set_name, testing=False)
    references = read_table(folder / task.targets[-1].table)
    languages = decoder.languages_in(folder, task)
    requests = {}
    for number in np.random.default_rng(0).permutation(len(examples))[:MOST_UTTERANCES].tolist():
        key = examples.id(number)
        requests[key] = Request(
            examples.segments(number)[: len(task.conditions)],
            [part.tokenizer for part in task.targets],
            [run.config.decode.seed, number],
            language=languages.get(key),
        )
    decoder.generate(task, list(requests.values()), run.config.decode)

    tokenizer = decoder.tokenizer(task.targets[-1].tokenizer)
    texts = [
        "" if request.problem else tokenizer.decode(request.outputs[-1][0].tokens)
        for request in requests.values()
    ]
    kind = METRICS[task.metrics[0]]
    metric = (MixedErrorRate if kind.units == "words" else kind)(run.config.score)
    expected = [references[key] for key in requests]
    pairs = TextPairs.normalized(list(requests), expected, texts, metric.normalizer)
    return [Errors(*row) for row in metric.measure(pairs).rows.tolist()]
