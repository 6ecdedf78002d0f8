"""Like torchrun on one node, but the ranks are forked, so that they need not import anything."""

import os
import socket

import torch.distributed as dist
import torch.multiprocessing

HOST = "127.0.0.1"


def launch(count, main, *arguments):
    """Raises if a rank fails, after ending the others."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]

    def run(rank):
        listener.close()
        os.environ.update(
            dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            WORLD_SIZE=str(count),
            LOCAL_WORLD_SIZE=str(count),
            MASTER_ADDR=HOST,
            MASTER_PORT=str(port),
            TORCHELASTIC_USE_AGENT_STORE="True",
        )
        main(*arguments)

    ranks = torch.multiprocessing.start_processes(run, (), count, join=False, start_method="fork")
    # Only after the forks: its thread takes glibc's resolver lock, which a fork would inherit.
    _store = dist.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while not ranks.join():
        pass
