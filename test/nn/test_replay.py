"""Which steps become CUDA graphs, on a simulated GPU."""

import threading

import numpy as np
import pytest
import torch
from simulated_gpu import DEVICE, Fault, simulated_gpu

from speechlm.nn.replay import Replayed


def read_here(values):
    values.tolist()


def read_in_another_thread(values):
    (thread := threading.Thread(target=values.tolist)).start()
    thread.join(60)


@pytest.mark.parametrize(("read", "replays"), [(read_here, 0), (read_in_another_thread, 3)])
def test_only_a_step_that_itself_waits_goes_without_a_graph(read, replays):
    def step(values):
        read(values)
        return 2 * values

    with simulated_gpu() as gpu:
        replayed = Replayed(DEVICE)
        assert [replayed(step, np.array([n])).item() for n in (1, 2, 3)] == [2, 4, 6]
    assert gpu["replays"] == replays


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: there.numpy(),
        lambda there: torch.ones(3)[there.long()],
        lambda there: Replayed(DEVICE)(
            lambda x: x + torch.ones(2).pin_memory().cuda(non_blocking=True), there
        ),
    ],
)
def test_the_simulation_refuses_what_a_gpu_would(mistake):
    with simulated_gpu(), pytest.raises(Fault):
        mistake(torch.ones(2, device=DEVICE))
