"""Stage 5 of speechlm.sh: start one node's ranks of `speechlm train`."""

import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from speechlm.bin.cli import run
from speechlm.signals import EXIT_STOPPED, StopRequest, die_with_parent
from speechlm.stages.common.run import Run
from speechlm.threads import share_cores

logger = logging.getLogger("speechlm.train_model")


def _signal_ranks(number: int) -> None:
    ranks = psutil.Process().children()
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            # Each of them means "save and stop"; this one ends a starting rank in silence.
            rank.send_signal(signal.SIGTERM)
    if not ranks:
        raise SystemExit(EXIT_STOPPED)


def main() -> int:
    die_with_parent()
    request = Run.load(Path(sys.argv[1]))
    config = request.config_copy(request.experiment / "log")
    program = ["-m", "speechlm.bin.train", "--train-config", str(config)]
    program += ["--output-dir", str(request.experiment)]
    if request.ngpu:
        program += ["--require-accelerator"]
    if request.world_size == 1:
        os.execv(sys.executable, [sys.executable, *program])
    return _torchrun(request.ranks_per_node, request.num_nodes, program)


def _torchrun(ranks: int, nodes: int, program: list[str]) -> int:
    """Left alone, it kills its ranks 30 seconds after a stop signal, and hides their status."""
    share_cores(ranks)
    options = [f"--nproc-per-node={ranks}", f"--nnodes={nodes}", "--signals-to-handle=SIGQUIT"]
    if nodes == 1:
        options += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        options += ["--local-addr", "127.0.0.1"]
    else:
        for name in ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
            options += [f"--{name.lower()}", os.environ[name]]

    with StopRequest(_signal_ranks) as stop:
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

        logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
        try:
            torchrun.run(torchrun.parse_args([*options, *program]))
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode > 0:
                return failure.exitcode
            if stop.requested:
                return EXIT_STOPPED
            logger.error(f"rank {rank} was ended by {failure.signal_name()}.")
            return 128 - failure.exitcode  # As a shell tells of a signal.
    return 0


if __name__ == "__main__":
    run(main)
