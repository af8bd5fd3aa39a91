"""Fitting the process to thousands of short rollouts, and ending it plainly."""

import asyncio
import functools
import gc
import logging
import resource
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop
from pydantic._internal import _fields

from prime_rl.orchestrator.hangs import DaemonThreads

GC_THRESHOLD = 200_000  # new objects between collections. At Python's 700, most that it walks are in use.


def run_to_the_end(main: Coroutine[Any, Any, None]) -> None:
    """Raises the first error of any task. SIGTERM unwinds them all, so that harnesses and sandboxes are cleared."""
    _tune()
    try:
        uvloop.run(_supervised(main))
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def _supervised(main: Coroutine[Any, Any, None]) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.create_task(main)
    loop.set_default_executor(DaemonThreads())
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        await task
    finally:
        loop.remove_signal_handler(signal.SIGTERM)


@functools.cache
def _tune() -> None:
    gc.set_threshold(GC_THRESHOLD)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # a rollout under way holds three sockets
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Each of these logs every rollout, or every one that fills seq_len.
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)
    logging.getLogger("verifiers").setLevel(logging.WARNING)
    logging.getLogger("verifiers.v1.interception").setLevel(logging.ERROR)
    # For each message of a trace, pydantic inspects the same default factories anew: a tenth of a rollout's CPU time.
    if inspect_factory := getattr(_fields, "takes_validated_data_argument", None):
        _fields.takes_validated_data_argument = functools.lru_cache(256)(inspect_factory)  # type: ignore[assignment]
