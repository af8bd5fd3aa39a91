"""The cores, the memory and the network that this process may use."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By a line's controllers, for cgroups v2 and v1: the file with the limit, and the figure for what can't be reclaimed.
_MEMORY_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def available_memory() -> int:
    """Bytes, within the limits of a container or a SLURM job."""
    available = psutil.virtual_memory().available
    for _, controllers, path in (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()):
        own = CGROUPS / controllers / path.lstrip("/")
        for group in (own, *own.parents) if controllers in _MEMORY_NAMES else ():
            with suppress(OSError, ValueError, KeyError):  # it has no limit
                limit, used = _MEMORY_NAMES[controllers]
                figures = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                available = min(available, int((group / limit).read_text()) - int(figures[used]))
    return available


def interface_to(host: str) -> str | None:
    """The network interface by which this machine reaches another. None if that is this one, or is unknown."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # which sends nothing
        own = probe.getsockname()[0]
        names = (name for name, addresses in psutil.net_if_addrs().items() for each in addresses if each.address == own)
        return None if own.startswith("127.") else next(names, None)
    return None
