"""DeepSpeedTrainer as programs call it, on two ranks and then one. It takes OUTPUT ZERO_JSON."""

import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import chdir, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from forked_ranks import launch
from support import REPO
from torch import nn
from torch.multiprocessing.spawn import ProcessException
from torch.utils.data import DataLoader

from speechlm.config import TrainConfig
from speechlm.errors import UserError
from speechlm.signals import die_with_parent
from speechlm.train import DeepSpeedTrainer, join_ranks
from speechlm.train.checkpoints import Checkpoints
from speechlm.train.deepspeed.engine import Engine
from speechlm.train.ranks import Ranks
from speechlm.train.stepper import Stepper
from speechlm.train.tensor_file import FilePlan

[EXAMPLE] = re.findall(r"```python\n(.*?)```", (REPO / "docs/training.md").read_text(), re.DOTALL)
SETTINGS = {"max_epochs": 3, "lr": 0.05, "warmup_steps": 0, "log_every": 1, "tensorboard": False}
# By epoch and rank, the sizes of the batches. In the second epoch, rank 0 has none.
UNEVEN = {1: ([2, 9, 4], [3]), 2: ([], [5, 6]), 3: ([7, 8], [10, 11, 1, 12])}
# The rank that dies, the ZeRO stage, and the part of a save: a class, a method and which call.
KILLS = [
    (0, 3, FilePlan, "create", 2),  # One of the two files exists.
    (1, 1, FilePlan, "write", 3),  # Rank 0's share is written, and none of rank 1's.
    (0, 0, FilePlan, "write", 4),
    (0, 2, Checkpoints, "prune", 1),
    (1, 3, FilePlan, "write", 4),
]


def batch_of(size):
    inputs = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
    return {"inputs": inputs, "targets": 3 * inputs.sin().sum(dim=1)}


class Model(nn.Module):
    def __init__(self, *middle, returns=lambda loss, weight: (loss, weight)):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), *middle, nn.Linear(5, 1))
        self.returns = returns

    def forward(self, batch):
        errors = self.layers(batch["inputs"])[:, 0] - batch["targets"]
        return self.returns(errors.square().sum(), torch.ones_like(errors).sum())


class Factory:
    def __init__(self, items_of_epoch):
        self._items_of_epoch = items_of_epoch

    def build_iter(self, epoch):
        return self._items_of_epoch(epoch)


def sized(sizes_of_epoch):
    return Factory(lambda epoch: [([f"b{n}"], batch_of(n)) for n in sizes_of_epoch(epoch)])


def shuffled(ranks):
    """In the order that torch's global generator gives."""

    def items(epoch):
        sizes = list(DataLoader(range(2, 9), batch_size=None, shuffle=True))
        return [([f"b{n}"], batch_of(n)) for n in sizes[ranks.rank :: ranks.count]]

    return Factory(items)


class Seekable:
    """Each of its steps is one batch, which one of the ranks takes."""

    steps_per_epoch = 3

    def __init__(self, ranks):
        self._ranks, self.calls = ranks, []

    def build_iter(self, epoch, start_step=0):
        self.calls.append([epoch, start_step])
        for size in (4, 5, 6)[start_step:] if self._ranks.is_rank_0 else ():
            yield [f"b{size}"], batch_of(size)


@contextmanager
def signal_in_step(number):
    real, taken = Stepper.train, []

    def train(*arguments):
        taken.append(None)
        if len(taken) == number:
            os.kill(os.getpid(), signal.SIGUSR1)
        return real(*arguments)

    with mock.patch.object(Stepper, "train", train):
        yield


def train(name, model, data, valid=None, *, stop_at=None, evaluate=None, **settings):
    """Notes how it ended in `name`/outcomes.jsonl."""
    config = TrainConfig(**SETTINGS | settings)
    try:
        with signal_in_step(stop_at):
            trainer = DeepSpeedTrainer(
                model, data, valid, config=config, directory=name, evaluate=evaluate
            )
            state = trainer.run()
        outcome = {"step": state.step, "finished": state.finished, "best": state.best_steps}
    except UserError as error:
        outcome = {"error": str(error)}
    if torch.distributed.get_rank() == 0:
        Path(name).mkdir(exist_ok=True)
        with Path(name, "outcomes.jsonl").open("a") as file:
            file.write(json.dumps(outcome | {"calls": getattr(data, "calls", None)}) + "\n")


def norm_of_sum(ranks, stage):
    """Of one gradient of 256 and seventeen of 1/4, each of which bf16 would round away."""
    model = nn.Linear(1, 1, bias=False)
    engine = Engine(model, TrainConfig(precision="bf16", zero_stage=stage), ranks, False)
    terms = torch.tensor([256 if ranks.is_rank_0 else 0.25] + [0.25] * 8).to(model.weight)
    engine.train([(term.reshape(1, 1), torch.sum) for term in terms], lr=0.1)
    return engine.gradient_norm().item()


def on_two_ranks():
    die_with_parent()
    for folder, stop_at in ("example", None), ("resumed_example", 8), ("resumed_example", None):
        Path(folder).mkdir(exist_ok=True)
        with chdir(folder), signal_in_step(stop_at):
            exec(EXAMPLE, {})

    with join_ranks() as ranks:
        uneven = sized(lambda epoch: UNEVEN[epoch][ranks.rank])
        valid = sized(lambda _: ([13], [14, 15, 16])[ranks.rank])
        for stage in range(4):
            zero = {"zero_stage": stage, "deepspeed_config": sys.argv[2], "schedule": "constant"}
            train(f"zero{stage}", Model(), uneven, valid, **zero)
            for stop_at in (2, 3, None):  # In an epoch's tail, and at an epoch's end.
                train(f"resumed{stage}", Model(), uneven, valid, stop_at=stop_at, **zero)
        still = {"precision": "bf16", "lr": 0.0, "max_steps": 1}
        for stage in range(4):
            model = Model()
            model.layers[0].weight.data += ranks.rank
            train(f"unrounded{stage}", model, uneven, zero_stage=stage, **still)
        norms = [norm_of_sum(ranks, stage) for stage in range(4)]
        Path(f"norms{ranks.rank}.json").write_text(json.dumps(norms))
        train("bf16", Model(), uneven, valid, precision="bf16", schedule="constant")
        for name, stop_at in ("noisy", None), ("resumed_noisy", 6), ("resumed_noisy", None):
            model = Model(nn.Dropout(0.3), nn.BatchNorm1d(5))
            train(name, model, shuffled(ranks), valid, stop_at=stop_at)
        train("other_ranks", Model(), shuffled(ranks), stop_at=2)
        train("seeking", Model(), Seekable(ranks), stop_at=4)
        train("bad_on_one_rank", Model(), Factory(lambda _: [batch_of(2)] * ranks.rank))

        def largest(weights):
            return {"largest": weights["layers.0.weight"].max()}

        options = {"zero_stage": 3, "valid_every": 3, "keep_best": 9, "best_metric": "largest"}
        train("evaluated", Model(), uneven, valid, evaluate=largest, **options)

        # Steps 0, 5 and 7 end a run, and would be its best.
        options = {"max_epochs": None, "schedule": "constant", "zero_stage": 2, "log_every": 3}
        options |= {"valid_every": 2, "keep_best": 1, "keep_last": 1, "best_metric": "rank"}
        endless = sized(lambda epoch: UNEVEN[1][ranks.rank])
        for name, limits in ("long", [9]), ("lengthened", [0, 5, 7, 9]):
            ranking = iter([5, 1, 4, 3, 6] if name == "long" else [0, 5, 1, 0, 4, 0, 3, 6])
            for limit in limits:
                options |= {"max_steps": limit, "evaluate": lambda _, r=ranking: {"rank": next(r)}}
                train(name, Model(), endless, valid, **options)

        ranks = Ranks(own_group=True)
        ranks.gather(None)
        ranks._group.set_timeout(timedelta(seconds=3))
        Path(f"waited{ranks.rank}").write_text(ranks.on_leader(lambda: time.sleep(4) or "done"))


def on_one_rank():
    die_with_parent()
    with join_ranks() as ranks:
        data, empty = sized(lambda _: [2, 3, 4]), sized(lambda _: [])
        train("other_ranks", Model(), shuffled(ranks))
        train("seeking", Model(), Seekable(ranks))
        train("unbroken_seeking", Model(), Seekable(ranks))
        for limit in (4, 4, 7):
            train("extended", Model(), data, max_epochs=None, max_steps=limit)
        for name, model, changed in [
            ("other_data", Model(), sized(lambda _: [2, 4, 3])),
            ("other_model", Model(nn.LayerNorm(5)), data),
        ]:
            train(name, Model(), data, stop_at=2)
            train(name, model, changed)
        train("loss_alone", Model(returns=lambda loss, _: loss), data)
        train("espnet_triple", Model(returns=lambda loss, weight: (loss, {}, weight)), data)
        train("swapped", Model(returns=lambda loss, weight: (weight, loss)), data)
        train("empty", Model(), empty, max_epochs=None, max_steps=5)
        train("empty_valid", Model(), data, empty)
        train("no_factory", Model(), [batch_of(2)])
        train("misspelt", Model(), data, schedule="cosin")
        train("no_effect", Model(), data, label_smoothing=0.1)
        train("no_such_metric", Model(), data, data, best_metric="accuracy")
        wrong_length = Seekable(ranks)
        wrong_length.steps_per_epoch = 4
        train("wrong_length", Model(), wrong_length)


def killed_in_a_save(victim=None, stage=3, owner=FilePlan, method="write", call=None):
    """The save stands still until a later step has begun, and then its process dies."""
    die_with_parent()
    real, real_step, calls = getattr(owner, method), Stepper.train, []
    stepping = threading.Semaphore(0)

    def step(*arguments):
        stepping.release()
        return real_step(*arguments)

    def part(*arguments):
        calls.append(None)
        if ranks.rank == victim and len(calls) == call:
            # Each save follows one step, and the next does not wait for it.
            steps = (call if method == "prune" else (call + 1) // 2) + 1
            assert all(stepping.acquire(timeout=60) for _ in range(steps))
            with Path("kills").open("a") as file:
                print(*Checkpoints(Path("killed/checkpoints")).steps()[-1:] or [0], file=file)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    with (
        join_ranks() as ranks,
        mock.patch.object(owner, method, part),
        mock.patch.object(Stepper, "train", step),
    ):
        uneven = sized(lambda epoch: UNEVEN[epoch][ranks.rank])
        train("killed", Model(), uneven, zero_stage=stage, save_every=1, schedule="constant")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    launch(2, on_two_ranks)
    launch(1, on_one_rank)
    for kill in KILLS:
        with suppress(ProcessException):
            launch(2, killed_in_a_save, *kill)
    launch(2, killed_in_a_save)
