"""The network interface over which the nodes' Gloo groups talk, also beside NCCL.

Gloo would listen at the address of the host's name. On many machines that name does not resolve,
or resolves to loopback, and then no other node can connect.
"""

import ipaddress
import socket

import psutil
import torch.distributed as dist


def _own_address(peer: str) -> str:
    """The one from which this machine reaches `peer`."""
    family, kind, _, _, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It only looks up the route; nothing is sent.
        return probe.getsockname()[0]


def interface_to_others(master: str, store: dist.Store, is_last_rank: bool) -> str:
    own = _own_address(master)
    if is_last_rank:
        store.set("last_rank_address", own)
    elif ipaddress.ip_address(own).is_loopback:  # The master's node, which must look outwards.
        own = _own_address(store.get("last_rank_address").decode())
    return next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(one.address.partition("%")[0] == own for one in addresses)
    )
