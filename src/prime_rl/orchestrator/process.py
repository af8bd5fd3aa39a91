"""The orchestrator's process: fitted to thousands of short rollouts, with a limit on each wait and a plain end."""

import asyncio
import functools
import gc
import logging
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from prime_rl.errors import UserError
from prime_rl.guards import Guard
from prime_rl.run.run import POLL_S, Run, waited_too_long, waiting

logger = logging.getLogger(__name__)

ROLE = "orchestrator"
INSPECTION = "pydantic._internal._fields:takes_validated_data_argument"
GUARD = Guard("Caching it", [INSPECTION])
GC_THRESHOLD = 200_000  # new objects between collections. At Python's 700, most that it walks are in use.


def run_to_the_end(main: Coroutine[Any, Any, None]) -> None:
    """Run it, and raise the first error of any task. SIGTERM unwinds them all, so that sandboxes are cleared."""
    try:
        uvloop.run(_supervised(main))
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
    except ExceptionGroup as errors:
        error: Exception = errors
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def _supervised(main: Coroutine[Any, Any, None]) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.create_task(main)
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        await task
    finally:
        loop.remove_signal_handler(signal.SIGTERM)


async def wait_until(run: Run, ready: Callable[[], bool], what: str) -> None:
    """Wait, for at most `wait_timeout_s`, for something that another process does."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + run.wait_timeout_s
    with waiting(run.folder, ROLE, what):
        while not ready():
            if loop.time() > deadline:
                raise waited_too_long(ROLE, what, run.wait_timeout_s)
            await asyncio.sleep(POLL_S)


@functools.cache
def tune() -> None:
    """Set the collector, the limit on open files and the libraries' logs for many rollouts at once."""
    gc.set_threshold(GC_THRESHOLD)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # a running rollout holds three sockets
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Each of these logs every rollout, or every one that fills seq_len.
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)
    logging.getLogger("verifiers").setLevel(logging.WARNING)
    logging.getLogger("verifiers.v1.interception").setLevel(logging.ERROR)
    _cache_pydantics_inspection()


def _cache_pydantics_inspection() -> None:
    """For each message of a trace, pydantic inspects the same default factories anew: a tenth of a rollout's CPU time.

    It has no public way to stop that. Only speed is at stake, so a pydantic whose code differs is left as it is.
    Delete when: pydantic remembers the answer for a model's fields, as it does for private attributes.
    """
    try:
        GUARD.check()
    except UserError as error:
        logger.warning("Rollouts are slower, since pydantic's inspection is not cached. %s", error)
        return
    module, name = INSPECTION.split(":")
    setattr(sys.modules[module], name, functools.lru_cache(256)(getattr(sys.modules[module], name)))
