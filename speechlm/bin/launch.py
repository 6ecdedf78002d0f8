"""Start one node's ranks with torchrun: `launch RANKS NODES ARGUMENTS_OF_TRAIN...`.

Not a public command. Left alone, torchrun answers a stop signal by killing its ranks after 30
seconds, and replaces their exit status by a traceback.
"""

import logging
import os
import signal
import sys
from contextlib import suppress

import psutil

from speechlm.bin.cli import run
from speechlm.signals import EXIT_STOPPED, StopRequest, die_with_parent
from speechlm.threads import share_cores

logger = logging.getLogger("speechlm.launch")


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
    ranks, nodes, *arguments = sys.argv[1:]
    share_cores(int(ranks))
    options = ["--nproc-per-node", ranks, "--nnodes", nodes, "--signals-to-handle", "SIGQUIT"]
    if nodes == "1":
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
            torchrun.run(torchrun.parse_args([*options, "-m", "speechlm.bin.train", *arguments]))
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode > 0:
                return failure.exitcode
            if stop.requested:
                return EXIT_STOPPED
            hint = " If memory ran out, lower train.micro_batch_tokens."
            is_killed = failure.exitcode == -signal.SIGKILL
            logger.error(f"rank {rank} was ended by {failure.signal_name()}.{hint * is_killed}")
            return 1
    return 0


if __name__ == "__main__":
    run(main)
