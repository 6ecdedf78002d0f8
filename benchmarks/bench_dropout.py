"""CPU milliseconds for a step of AN4's default config. The peer uses torch's own dropout.

A third model has none. All are in one process and take each step in turn, so a busy machine slows
them alike.
"""

import itertools
import statistics
import time
from dataclasses import replace

import an4
import harness
import yaml

UNTIMED, STEPS = 10, 80


def with_torchs_dropout(model):
    """At the same places, but with masks that follow the cut."""
    from torch.nn.functional import dropout

    from speechlm.nn.dropout import Dropout

    for module in model.modules():
        if isinstance(module, Dropout):
            module.draw = lambda *_, **__: None
            module.drop = lambda rows, _, rate=module.rate: dropout(rows, rate)
    return model


def step_times(folder):
    from speechlm.allocator import keep_freed_memory
    from speechlm.data.iter_factory import ShardedIterFactory
    from speechlm.stages.common.datasets import training_data
    from speechlm.train.deepspeed.engine import Engine
    from speechlm.train.feed import Feed
    from speechlm.train.ranks import join_ranks
    from speechlm.train.start import starting_model
    from speechlm.train.stepper import Stepper
    from speechlm.train.token_loss import TokenLoss
    from speechlm.train.tuning import tuned

    run = harness.open_run(folder)
    config, data = run.config, training_data(run.workspace())
    sizes = dict.fromkeys(("tokens_per_step", "micro_batch_tokens"), config.train.tokens_per_step)
    factory = ShardedIterFactory(data.train, data.vocabulary, model=config.model, **sizes)
    keep_freed_memory()
    with join_ranks() as ranks:
        sides, steps = [], Feed(factory, "training", ranks, config.seed).after(0, None, None)
        without = replace(config, model=replace(config.model, dropout=0.0))
        for one, is_peer in (config, False), (config, True), (without, False):
            model = starting_model(one, data, {})
            one = replace(one, train=tuned(one.train, model, None, ranks))
            model = with_torchs_dropout(model) if is_peer else model
            stepper = Stepper(Engine(model, one.train, ranks, saves_frozen=False), ranks)
            sides.append((stepper, TokenLoss(model, data.train, one.train), []))
        for number, step in enumerate(itertools.islice(steps, UNTIMED + STEPS), 1):
            for stepper, criterion, times in sides[number % 3 :] + sides[: number % 3]:
                began = time.thread_time()
                stepper.train(criterion, step, 1e-4)
                times.append(time.thread_time() - began)
    return [times[UNTIMED:] for *_, times in sides]


def measure():
    config = yaml.safe_load((harness.REPO / "egs" / "an4" / "conf" / "default.yaml").read_text())
    folder = an4.workdir("dropout", config, utterances=200)
    ours, peer, without = harness.in_new_process(step_times, folder)
    return {
        "ours": 1000 * statistics.median(ours),
        "peer": 1000 * statistics.median(peer),
        "ratio": statistics.median(b / a for a, b in zip(ours, peer, strict=True)),
        "without_dropout": 1000 * statistics.median(without),
        "ratio_to_none": statistics.median(b / a for a, b in zip(ours, without, strict=True)),
    }
