import json
from pathlib import Path

import pytest
import toy


@pytest.fixture(scope="session")
def train_scenarios(toy_workdir):
    """Trains each scenario of worker.py on real ranks, into `output / name`."""

    def train(ranks, output, scenarios, workdir=toy_workdir):
        listing = output / "scenarios.json"
        listing.write_text(json.dumps(scenarios))
        log, worker = output / f"{ranks}.log", Path(__file__).with_name("worker.py")
        toy.run_program(log, worker, ranks, workdir, output, listing, timeout=600)
        return output

    return train


@pytest.fixture(scope="session")
def partition_everything(tmp_path_factory):
    """ZeRO-3 leaves small parameters whole, which would hide its hangs in a tiny model."""
    path = tmp_path_factory.mktemp("deepspeed") / "zero3.json"
    names = "param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size"
    path.write_text(json.dumps({"zero_optimization": {f"stage3_{name}": 0 for name in names}}))
    return f"train.deepspeed_config={path}"
