"""The server's own routes and its port, as both ends see them."""

import os
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import msgspec
import numpy as np

from prime_rl.errors import UserError

TOKEN_VARIABLE = "PRIME_RL_TOKEN"
STATUS_ROUTE = "/prime/status"
SLEEP_ROUTE = "/prime/sleep"
WEIGHTS_ROUTE = "/prime/weights"
CLAIM_ROUTE = "/prime/claim"
CLAIM_HEADER = "X-Claim"  # a claim's `holder`. Each request that carries it renews the lease.
MIN_VERSION_HEADER = "X-Min-Policy-Version"
REPLICA_HEADER = "X-data-parallel-rank"  # vLLM's own. Without it, each request goes to the least busy replica.
MISSING_MASK = "A token has no sampling mask"  # how that error's message begins
MISSING_ROUTES = "A token has no routes"  # likewise

RESTARTED = 409  # the HTTP status when a server lacks the weights or the claim that a request counts on
CLAIMED = 423  # and when it is another run's

_withheld: dict[str, str] = {}


def withhold_token() -> None:
    """Take the servers' token out of this process's environment, where users' code and its children would find it."""
    if token := os.environ.pop(TOKEN_VARIABLE, None):
        _withheld[TOKEN_VARIABLE] = token


def secret_in(variable: str) -> str | None:
    """The value of an environment variable, even if it has been withheld."""
    return os.environ.get(variable) or _withheld.get(variable)


def mask_seal(packed_masks: bytes | memoryview, token_ids: np.ndarray) -> int:
    """The server's word that each token lies in its mask. It ties the tokens to the checksum that ends the masks."""
    return zlib.crc32(token_ids.astype("<i4").tobytes(), int.from_bytes(packed_masks[-4:], "little"))


class ServerStatus(msgspec.Struct, frozen=True):
    model: str
    vocab_size: int
    policy_version: int
    patches: list[str]
    mask_path: str
    logprobs: str  # "processed" or "raw"
    claimed_by: str | None = None  # a run's id
    unproven: str | None = None  # why the last update could not be checked against the trainer's checksums
    no_deltas: str | None = None  # why whole weights are quicker for it than a delta, whose chain it would read
    weight_bits: int | None = None  # to which it rounds its matrices
    replicas: int = 1  # data-parallel engines that a request can choose from. Each has its own prefix cache
    max_model_len: int | None = None  # tokens in a prompt and its completion together


class Claim(msgspec.Struct, frozen=True):
    run: Annotated[str, msgspec.Meta(max_length=256)]  # its id, which a resume keeps
    holder: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]  # a secret, new at each start of the run
    lease_s: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 30  # after this long a silence, others may take over


class WeightUpdate(msgspec.Struct, frozen=True):
    version: int
    path: str | None = None  # a broadcast folder, as the server sees it. Without one, version 0 is the starting weights
    keep_cache: bool = (
        False  # requests in flight keep their KV. Later ones need a new `cache_salt`, to compute their own
    )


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
