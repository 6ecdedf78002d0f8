"""The end of stage 5: the trained model against the one that it began as.

The validation loss cannot decide this. It also falls when a model merely takes on the
transcripts' spelling and punctuation, while it gets more words wrong. Nor can a decoded
`train.best_metric`: no validation has seen the mean of the best checkpoints.
"""

import logging
import math

import numpy as np

from speechlm.config import Config
from speechlm.config.best_metric import Decoded, decoded_sets
from speechlm.config.model import family_of
from speechlm.data.dataset import TrainingData
from speechlm.data.examples import ExampleSet
from speechlm.registry import METRICS
from speechlm.scoring.metrics.base import Metric
from speechlm.scoring.metrics.error_rates import ErrorRate
from speechlm.scoring.resampling import LEVEL, paired_p_value
from speechlm.scoring.score import Score
from speechlm.stages.common.run import Run
from speechlm.stages.s5_train.decoding import score_set, scratch_export

logger = logging.getLogger(__name__)

MOST_UTTERANCES = 500

Trial = dict[Decoded, list[str] | None]
"""What is scored, with the ids of a sample where it is not the whole set."""


def chosen_steps(run: Run, data: TrainingData, best_steps: list[int]) -> list[int]:
    """`best_steps`, or step 0 if the starting model is the one to keep."""
    if best_steps == [0] or not (trial := _trial(run.config, data)):
        return best_steps
    logger.info("decoding the validation data with the starting model, and with the trained one")
    metric, rule = METRICS[next(iter(trial)).metric], run.config.train.keep_start
    before, after = (_scores(run, data, sorted(steps), trial) for steps in ([0], best_steps))
    if not (before and after) or [one.ids for one in before] != [one.ids for one in after]:
        logger.warning(f"the two have no {metric.title()} on the same utterances to compare.")
        return best_steps
    old, new = (np.vstack([one.rows for one in side]) for side in (before, after))
    if issubclass(metric, ErrorRate):
        (was, units), (now, _) = old.sum(axis=0), new.sum(axis=0)
        unit = "characters" if metric.units == "characters" else "words"
        logger.info(f"errors in {units} {unit}: {was} at step 0, {now} after training")
    else:
        was, now = (metric.show(metric.value(rows)) for rows in (old, new))
        logger.info(f"{metric.title()}: {was} at step 0, {now} after training")
    if not start_wins(rule, metric, old, new):
        return best_steps
    if not start_wins("if_better", metric, old, new):
        logger.info(
            "that shows no gain beyond chance; more validation data might. With train.keep_start: "
            "if_better, the trained model is taken unless it scores worse."
        )
    return [0]


def start_wins(rule: str, metric: type[Metric], before: np.ndarray, after: np.ndarray) -> bool:
    """From the statistics of each utterance."""
    if issubclass(metric, ErrorRate):
        gains, (errors, units) = before[:, 0] - after[:, 0], before.sum(axis=0)
        if rule == "if_better":
            return gains.sum() < 0 and errors < units
        if errors >= units:  # It is useless.
            return gains.sum() < 0
        # McNemar's test: were each change a toss of a coin, this would be two standard deviations.
        return gains.sum() < max(1, 2 * math.sqrt(np.abs(gains).sum()))
    was, now = metric.value(before), metric.value(after)
    if was is None or now is None:
        return was is not None
    gain = now - was if metric.higher_is_better else was - now
    if rule == "if_better":
        return gain < 0
    return gain <= 0 or paired_p_value(before, after, metric.formula) >= LEVEL


def _trial(config: Config, data: TrainingData) -> Trial:
    """Empty if there is no telling which model is the better."""
    if not (family_of(config.model).published_tasks or config.train.init_from):
        return {}
    if data.valid and (sets := decoded_sets(config)):
        return dict.fromkeys(sets)
    if config.train.best_metric == "step" or not _only_recognises(data):
        return {}
    trial: Trial = {}
    for dataset in data.valid:
        task = dataset.examples.task
        metric = "mer" if METRICS[task.metrics[0]].units == "words" else task.metrics[0]
        trial[Decoded(task.name, dataset.name.partition("/")[2], metric)] = _sample(
            dataset.examples
        )
    return trial


def _only_recognises(data: TrainingData) -> bool:
    """Error rates then tell all that is asked of it: a model that also learns to speak is more."""
    tasks = [dataset.examples.task for dataset in data.valid]
    return (
        all(task.metrics and issubclass(METRICS[task.metrics[0]], ErrorRate) for task in tasks)
        and all(task.conditions and task.targets[-1].modality != "audio" for task in tasks)
        and not any(task.is_dialogue for task in tasks)
    )


def _sample(examples: ExampleSet) -> list[str]:
    numbers = np.random.default_rng(0).permutation(len(examples))[:MOST_UTTERANCES]
    return sorted(map(examples.id, numbers.tolist()))


def _scores(run: Run, data: TrainingData, steps: list[int], trial: Trial) -> list[Score]:
    with scratch_export(run, data, steps) as decoder:
        scores = [score_set(run, decoder, decoded, ids) for decoded, ids in trial.items()]
    return [score for score in scores if score is not None]
