"""Ports to listen on."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from prime_rl.errors import UserError

LOOPBACK = "127.0.0.1"


def usable_port(host: str, port: int | None) -> int:
    """`port` if it is free, or any free port for None."""
    with _explaining(host, port), socket.create_server((host, port or 0), family=_family(host)) as probe:
        return probe.getsockname()[1]


def hold_port(host: str) -> socket.socket:
    """Take a free port without listening on it. While the socket is open, binding that port takes `SO_REUSEPORT`.

    So no other program gets it in the seconds that a server needs to start, or to start again.
    """
    with _explaining(host, None):
        holder = socket.socket(_family(host))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind((host, 0))
    return holder


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextmanager
def _explaining(host: str, port: int | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UserError(
            f"Can't listen on {host} port {port or '(any)'}: {reason}. Change `inference.host` or `inference.port`."
        ) from error
