"""Every rank writes its own share of a checkpoint, while training goes on."""

import copy
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.train.checkpoints import MOMENTS, WEIGHTS, Checkpoints, TrainState
from speechlm.train.deepspeed.engine import Engine
from speechlm.train.ranks import Ranks
from speechlm.train.tensor_file import FilePlan, Share

Shares = dict[str, Share]


class Saver:
    """A context, at whose end the last checkpoint is on the disk. All ranks make the same calls."""

    def __init__(self, checkpoints: Checkpoints, keep_last: int) -> None:
        self._checkpoints, self._keep_last = checkpoints, keep_last
        self._pending: Future[None] | None = None

    def __enter__(self) -> "Saver":
        # The thread's messages must not get between those of the steps.
        self._ranks = Ranks(own_group=True)
        self._thread = ThreadPoolExecutor(max_workers=1)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if failure is None:
            self.wait()
            self._ranks.close()

    def save(self, state: TrainState, engine: Engine) -> None:
        """Returns once this rank's share is copied to the host."""
        self.wait()  # So there is never a second copy.
        files = {WEIGHTS: engine.weight_shares()}
        files[MOMENTS] = engine.moment_shares() if state.updates else {}
        self._pending = self._thread.submit(self._write, copy.deepcopy(state), files)

    def wait(self) -> None:
        """Until the last save is complete. Raises what it failed with."""
        if self._pending is not None:
            self._pending.result()

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def _write(self, state: TrainState, files: dict[str, Shares]) -> None:
        """The folder gets its name only after every rank has flushed its share."""
        plans = {file: self._plan(shares) for file, shares in files.items()}
        staging, is_rank_0 = ExitStack(), self._ranks.is_rank_0

        def begin() -> str | None:
            if not is_rank_0:
                return None
            partial = staging.enter_context(self._checkpoints.staging(state))
            for file, plan in plans.items():
                plan.create(partial / file)
            return partial.name

        def write_shares(partial: Path) -> None:
            for file, plan in plans.items():
                # Each is freed once it is written, since the next step needs memory too.
                shares = files[file]
                plan.write(partial / file, ((name, shares.pop(name)) for name in list(shares)))

        def finish() -> None:
            if is_rank_0:
                staging.close()
                self._checkpoints.prune(state, self._keep_last)

        with staging:
            partial = self._checkpoints.directory / self._together(state, begin)
            self._together(state, lambda: write_shares(partial))
            self._together(state, finish)

    def _plan(self, mine: Shares) -> FilePlan:
        specs, counts = {}, Counter[str]()
        for told in self._ranks.gather([(n, s.whole, len(s.values)) for n, s in mine.items()]):
            for name, spec, count in told:
                specs[name] = spec
                counts[name] += count
        assert all(counts[name] == spec.size for name, spec in specs.items()), "shares must add up"
        return FilePlan(specs)

    def _together(self, state: TrainState, action: Callable[[], Any]) -> Any:
        """Rank 0's result. If the disk fails one rank, all stop."""
        try:
            outcome = action()
        except OSError as error:
            outcome = error
        outcomes = self._ranks.gather(outcome)
        for rank, failure in enumerate(outcomes):
            if isinstance(failure, OSError):
                is_unshared = rank and isinstance(failure, FileNotFoundError)
                remedy = "let every node see that folder" if is_unshared else "make room"
                raise UserError(
                    f"cannot save {self._checkpoints.path(state.step)}: {failure}. The earlier "
                    f"checkpoints are intact; {remedy}, then run the same command to resume."
                )
        return outcomes[0]
