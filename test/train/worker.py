"""Trains a list of scenarios in one process group. Its ranks are forked, to import only once."""

import dataclasses
import gc
import json
import logging
import os
import signal
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import syncs
import torch
import toy
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import groups
from forked_ranks import launch

from speechlm.data.examples import ExampleSet
from speechlm.errors import UserError
from speechlm.nn.network import Network
from speechlm.signals import die_with_parent
from speechlm.stages.common.datasets import training_data
from speechlm.stages.s5_train.decoding import BestMetric
from speechlm.stages.s5_train.trainer import build_trainer
from speechlm.tokenizers.token_store import UnreadableTokens
from speechlm.train import flops, tuning
from speechlm.train.ranks import Ranks, join_ranks
from speechlm.train.trainer import DeepSpeedTrainer


def spoil(loss, how):
    if how == "gradient":
        loss.register_hook(lambda gradient: gradient * float("nan"))
        return loss
    return loss + float(how)


def inject(scenario, ranks, stack):
    """Faults happen on the last rank only."""
    is_last, now = ranks.rank == ranks.count - 1, {"step": None}
    real_step, real_losses = DeepSpeedTrainer._take_step, Network.loss
    real_read = ExampleSet.segments

    def take_step(self, *arguments):
        step = self._state.step + 1
        if is_last and step == scenario.get("signal_at"):
            os.kill(os.getpid(), signal.Signals[scenario.get("signal", "SIGUSR1")])
        now["step"] = step
        progress = real_step(self, *arguments)
        now["step"] = f"valid {step}"
        return progress

    def sum_losses(*arguments):
        sums = real_losses(*arguments)
        if is_last and now["step"] in scenario.get("spoil_at", []):
            return sums._replace(loss=spoil(sums.loss, scenario.get("spoil", "nan")))
        return sums

    def segments(self, example):
        if self.id(example) in scenario.get("unreadable", []):
            raise UnreadableTokens("the archive is damaged")
        return real_read(self, example)

    stack.enter_context(mock.patch.object(DeepSpeedTrainer, "_take_step", take_step))
    stack.enter_context(mock.patch.object(Network, "loss", sum_losses))
    stack.enter_context(mock.patch.object(ExampleSet, "segments", segments))
    if "most_logits" in scenario:
        stack.enter_context(mock.patch("speechlm.nn.scores.MOST_LOGITS", scenario["most_logits"]))
    if "has_fp16" in scenario:
        patch = mock.patch.object(type(get_accelerator()), "is_fp16_supported")
        stack.enter_context(patch).return_value = scenario["has_fp16"]
    if "memory" in scenario and (is_last or scenario["memory"].get("everywhere")):
        stack.enter_context(scarce_memory(now, **scenario["memory"]))
    if "gpu" in scenario:
        stack.enter_context(mock.patch.object(tuning, "is_cpu", lambda: False))
        stack.enter_context(mock.patch.object(flops, "device_model", lambda: scenario["gpu"]))
        has_bf16 = "V100" not in scenario["gpu"]
        for name in "has_bf16_units", "supports_bf16":
            stack.enter_context(mock.patch.object(tuning, name, lambda *_: has_bf16))


def scarce_memory(now, most, since=1, backward=False, everywhere=False):
    """The allocator refuses a pass of over `most` positions, after it has done some work."""
    real, hooks = Network.forward, []

    def refuse(*_):
        torch.empty(2**45)

    def forward(self, packed):
        while hooks:
            hooks.pop().remove()
        is_late = not isinstance(now["step"], int) or now["step"] >= since
        is_refused = is_late and sum(packed.sizes) > most and (everywhere or packed.sizes[1:])
        if is_refused and backward and torch.is_grad_enabled():
            hooks.append(next(self.layers()[0].parameters()).register_hook(refuse))
            return real(self, packed)  # The later layers will have got their gradients.
        output = real(self, packed)
        return refuse() if is_refused else output

    return mock.patch.object(Network, "forward", forward)


def observe(scenario, path, stack):
    """Writes a line for each step: what this rank was given, and what it cost since the last."""
    real_step, real_sum = DeepSpeedTrainer._take_step, Ranks.sum
    graphs, sums, waits, counting = [], [], [], stack.enter_context(ExitStack())

    def backend(graph, _):
        graphs.append(graph)
        if scenario.get("no_compiler"):
            raise RuntimeError("there is no compiler")
        return graph

    def take_step(self, step, *rest):
        nonlocal waits
        if scenario.get("count_syncs") and self._state.step == 0:
            waits = counting.enter_context(syncs.counting(self._engine._engine.module))
        result = real_step(self, step, *rest)
        if self._state.step == scenario.get("signal_at"):
            counting.close()
        line = {
            "datasets": [batch.datasets[: len(batch.ids)].tolist() for batch in step.batch],
            "positions": [sum(batch.packed.sizes) for batch in step.batch],
            "held": [name for name, one in self._engine._parameters.items() if one.numel()],
            "graphs": len(graphs),
            "syncs": list(waits),
            "host_sums": len(sums),
        }
        waits.clear()
        sums.clear()
        with path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        return result

    def host_sum(self, values):
        sums.append(None)
        return real_sum(self, values)

    stack.enter_context(mock.patch.object(DeepSpeedTrainer, "_take_step", take_step))
    stack.enter_context(mock.patch.object(Ranks, "sum", host_sum))
    stack.enter_context(mock.patch("torch.compile", partial(torch.compile, backend=backend)))
    stack.callback(torch.compiler.reset)


@contextmanager
def closing_groups():
    """A pipeline makes many process groups, whose threads would slow all later scenarios."""
    made, real = [], torch.distributed.new_group

    def new_group(*arguments, **options):
        made.append(real(*arguments, **options))
        return made[-1]

    with mock.patch("torch.distributed.new_group", new_group):
        yield
    torch.distributed.barrier()
    while made:
        with suppress(ValueError):  # The trainer closes the one that it saves over.
            torch.distributed.destroy_process_group(made.pop())
    groups._WORLD_GROUP = groups.mpu = None
    gc.collect()
    gc.freeze()


def main(workdir, output, scenarios):
    die_with_parent()
    with join_ranks() as ranks:
        for scenario in scenarios:
            experiment = output / scenario["name"]
            experiment.mkdir(exist_ok=True)
            run = toy.make_run(workdir, *scenario.get("set", []), experiment=experiment)
            workspace = run.workspace()
            with closing_groups(), ExitStack() as stack:
                log = "log" if ranks.is_rank_0 else f"log{ranks.rank}"
                handler = logging.FileHandler(experiment / log)
                logging.getLogger("speechlm").addHandler(handler)
                stack.callback(logging.getLogger("speechlm").removeHandler, handler)
                inject(scenario, ranks, stack)
                observe(scenario, experiment / f"rank{ranks.rank}.jsonl", stack)
                try:
                    data, digests = training_data(workspace), workspace.tokenizer_digests()
                    given = run.config, data, digests, experiment, ranks, BestMetric.of(run, data)
                    state = build_trainer(*given).run()
                    outcome = dataclasses.asdict(state)
                except UserError as error:
                    outcome = {"error": str(error)}
            if ranks.is_rank_0:
                with (experiment / "outcomes.jsonl").open("a") as file:
                    file.write(json.dumps(outcome) + "\n")


if __name__ == "__main__":
    gc.freeze()
    if sys.platform == "linux":
        # With more ranks than cores, gloo's threads otherwise preempt a lock's holder and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    logging.getLogger("speechlm").setLevel(logging.INFO)
    count, workdir, output, listing = int(sys.argv[1]), *map(Path, sys.argv[2:])
    launch(count, main, workdir, output, json.loads(listing.read_text()))
