"""What run.sh was asked to do."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from speechlm.config import Config, load_config, to_plain
from speechlm.config.schema import from_plain
from speechlm.errors import UserError
from speechlm.formats.audio.commands import allow_commands
from speechlm.registry import load_plugin
from speechlm.stages.common.extension import with_extension
from speechlm.stages.common.model_digests import init_source
from speechlm.stages.common.record import begun_config, read_begun
from speechlm.stages.common.workspace import Workspace
from speechlm.storage import digest, found_in, locked, read_json, write_text


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Launch(NamedTuple):
    """A stage's command in speechlm.sh: RUNNER [OPTION...] [JOB=1:N] LOG PROGRAM..."""

    runner: list[str]
    jobs: int
    log: Path
    program: list[str]

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Launch":
        words = [*shlex.split(words[0]), *words[1:]]  # cmd.sh gives a runner with its options.
        at = next((at for at, word in enumerate(words) if word.endswith(".log")), 0)
        if at == 0 or words[0].startswith("JOB="):
            raise UserError(
                f"`{shlex.join(words)}` must begin with a runner and a NAME.log. Check cmd.sh."
            )
        runner, jobs = words[:at], 1
        if runner[-1].startswith("JOB=1:"):
            jobs = int(runner.pop().removeprefix("JOB=1:"))
        return cls(runner, jobs, Path(words[at]), words[at + 1 :])


@dataclass(frozen=True, kw_only=True)
class Run:
    config: Config
    workdir: Path
    experiment: Path
    decode_tag: str | None = None
    recipe: Path | None = None
    corpus: Path | None = None
    local_data_opts: str = ""
    nj: int = 1
    ngpu: int | None = None
    """None: one accelerator if there is one, unless `nproc` asks for CPU ranks."""
    nproc: int | None = None
    num_nodes: int = 1
    first_stage: int = 1
    last_stage: int = 9
    launch: Launch | None = None
    """How to start the present stage's jobs. None: work in this process."""
    config_path: Path | None = None
    overrides: tuple[str, ...] = ()
    """With `config_path`, as the user gave them: for the command that stands beside a score."""

    @classmethod
    def from_config(
        cls, path: Path, overrides: Sequence[str], workdir: Path, experiment: Path, **options: Any
    ) -> "Run":
        local = f"data.workdir={json.dumps(str(workdir), ensure_ascii=False)}"
        config = load_config(path, [*overrides, local], begun=lambda: begun_config(experiment))
        config = with_extension(config, experiment)
        given = {"config_path": path, "overrides": tuple(overrides), **options}
        run = cls(config=config, workdir=workdir, experiment=experiment, **given)
        if name := config.train.deepspeed_config:
            train = replace(config.train, deepspeed_config=str(run.find(name)))
            return replace(run, config=replace(config, train=train))
        return run

    @property
    def results(self) -> Path:
        """The folder of results.json and the report."""
        return self.decoded if self.decode_tag else self.experiment

    @property
    def decoded(self) -> Path:
        """It holds a folder <task>/<set> for each decoding."""
        return self.experiment / "_".join(filter(None, ["decode", self.decode_tag]))

    @property
    def stays_on_cpu(self) -> bool:
        return self.ngpu == 0 or bool(self.nproc)

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.num_nodes

    @property
    def ranks_per_node(self) -> int:
        return self.ngpu or self.nproc or 1

    def save(self) -> Path:
        """Every stage and job gets the settings of now, whatever happens to the user's file."""
        text = json.dumps(vars(self) | {"config": to_plain(self.config)}, indent=2, default=str)
        path = self.workdir / "dump" / "log" / f"run.{digest(text)}.json"
        with locked(path.with_name(".lock")):
            write_text(path, text)
        return path

    @classmethod
    def load(cls, path: Path) -> "Run":
        """This process takes over the run's plug-ins, and its consent to commands."""
        fields = read_json(path)
        for plugin in fields["config"]["plugins"]:
            load_plugin(plugin)
        fields["config"] = from_plain(Config, fields["config"])
        fields["overrides"] = tuple(fields["overrides"])
        for name in "workdir", "experiment", "recipe", "corpus", "config_path":
            fields[name] = fields[name] and Path(fields[name])
        (run := cls(**fields)).give_consent()
        return run

    def give_consent(self) -> None:
        """To commands, for this process and its children, if the config gives it."""
        if self.config.data.allow_commands:
            allow_commands()

    def config_copy(self, log_dir: Path) -> Path:
        """Where the settings are kept beside the logs of the jobs that used them."""
        return log_dir / f"config.{digest(to_plain(self.config))}.yaml"

    def find(self, name: str) -> Path:
        """A file or folder that a setting names. It is looked for where its models are."""
        folders = self.config_path and self.config_path.parent, self.recipe, self.workdir
        return (found_in(name, *folders) or Path(os.path.expanduser(name))).resolve()

    def located_config(self) -> Config:
        """With `train.init_from` looked for in the work folder too."""
        source = init_source(self.config, self.workdir)
        train = replace(self.config.train, init_from=str(source) if source else None)
        return replace(self.config, train=train)

    def workspace(self) -> Workspace:
        return Workspace(self.workdir, self.config, read_begun(self.experiment))
