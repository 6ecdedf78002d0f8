"""What the allocator's settings do to the libraries that read them."""

import os
import subprocess
import sys

import pytest
import torch

PROGRAM = """
import torch
from speechlm.allocator import keep_few_kernels

keep_few_kernels()
for rows in [*range(2, 102), 101, 2]:
    torch.nn.functional.gelu(torch.ones(rows, 7))
"""


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
def test_onednn_keeps_its_last_kernels_and_drops_the_older():
    own = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    own["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.check_output([sys.executable, "-c", PROGRAM], env=own, text=True, timeout=120)
    compiled = [line.split(",")[-2] for line in log.splitlines() if "cache_miss" in line]
    assert (compiled.count("2x7"), compiled.count("101x7")) == (2, 1)
