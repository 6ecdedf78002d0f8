"""What the results tell of the run as a whole. None of it names a path, a user or a host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from speechlm.scoring.privacy import Redactor


@dataclass(frozen=True, kw_only=True)
class About:
    title: str
    facts: Mapping[str, str] = field(default_factory=dict)
    """What reproduces the run (command, commit, versions, data hashes), by label."""
    config: str = ""
    """The settings in force, as YAML."""
    best_steps: Sequence[int] = ()
    """The checkpoints that were averaged, the best first."""
    redact: Redactor = field(default_factory=lambda: Redactor({}))
    """For what is read from other files, such as the reasons for rejecting data."""
