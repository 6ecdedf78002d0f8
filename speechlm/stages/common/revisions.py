"""Each stage's revision. Raise it when a mend changes what the stage makes of the same inputs.

Output of an earlier revision is then not up to date.
"""

from typing import Any

REVISIONS = {
    "prepare": 2,
    "validate": 2,
    "train_tokenizers": 1,
    "tokenize": 1,
    "train": 2,
    "export": 2,
    "decode": 2,
    "score": 2,
    "pack": 2,
}
# The revision of a stamp that names none, where that is not 1.
_UNNAMED = {"decode": 2, "score": 2}


def is_of_earlier_revision(stamp: dict[str, Any], stage: str) -> bool:
    return bool(stamp) and stamp.get("revision", _UNNAMED.get(stage, 1)) != REVISIONS[stage]
