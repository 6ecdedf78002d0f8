"""What run.sh was asked to do."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from speechlm.config import Config
from speechlm.stages.common.model_digests import init_source
from speechlm.stages.common.record import read_begun
from speechlm.stages.common.workspace import Workspace


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True, kw_only=True)
class Run:
    config: Config
    workdir: Path
    experiment: Path
    recipe: Path | None = None
    corpus: Path | None = None
    local_data_opts: str = ""
    nj: int = 1
    ngpu: int | None = None
    """None: one accelerator if there is one, unless `nproc` asks for CPU ranks."""
    nproc: int | None = None
    num_nodes: int = 1
    train_cmd: str | None = None
    """A job runner from cmd.sh. None: work in this process."""
    cuda_cmd: str | None = None
    decode_cmd: str | None = None
    config_path: Path | None = None
    overrides: tuple[str, ...] = ()
    """With `config_path`, as the user gave them: for the command that stands beside a score."""

    def located_config(self) -> Config:
        """With `train.init_from` looked for in the work folder too."""
        config, source = self.config, init_source(self.config, self.workdir)
        return replace(
            config, train=replace(config.train, init_from=str(source) if source else None)
        )

    def workspace(self) -> Workspace:
        return Workspace(self.workdir, self.config, read_begun(self.experiment))
