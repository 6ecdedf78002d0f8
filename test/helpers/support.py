"""Helpers shared by the tests."""

import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]


def speechlm(*args, timeout=120, **options):
    """Run `speechlm ARGS` as a user would."""
    command = [sys.executable, "-m", "speechlm.bin.main", *map(str, args)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=timeout, check=False, **options
    )
