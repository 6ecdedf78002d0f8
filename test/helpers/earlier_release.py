"""The code of the earlier release whose users' files must keep working."""

import subprocess

import pytest
from support import REPO

RELEASE = "e4bfd9f"


def unpack_release(folder, recipes):
    """The package, utils/ and the folder `recipes`."""
    command = ["git", "-C", REPO, "archive", RELEASE, "speechlm", "utils", recipes]
    archive = subprocess.run(command, capture_output=True, timeout=60, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout's history does not hold the release {RELEASE}")
    folder.mkdir()
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True, timeout=60)
    return folder
