"""Ports to listen on."""

import os
import socket

from prime_rl.errors import UserError

LOOPBACK = "127.0.0.1"


def usable_port(host: str, port: int | None) -> int:
    """`port` if it is free, or any free port for None."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port or 0), family=family) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UserError(
            f"Can't listen on {host} port {port or '(any)'}: {reason}. Change `inference.host` or `inference.port`."
        ) from error
