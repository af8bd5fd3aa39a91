"""A time limit on idleness."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

TICKS = 8  # a limit is measured in this many steps


@asynccontextmanager
async def idle_timeout(limit_s: float, excused: Callable[[], bool]) -> AsyncIterator[Callable[[], None]]:
    """`asyncio.timeout` for idle time: the clock restarts when the yielded function is called, or `excused()` holds.

    It counts ticks, not seconds, so that one rollout that blocks the event loop doesn't time out all the others.
    """
    loop, idle = asyncio.get_running_loop(), 0
    timer: asyncio.TimerHandle

    def restart() -> None:
        nonlocal idle
        idle = 0

    def tick() -> None:
        nonlocal idle, timer
        idle = 0 if excused() else idle + 1
        if idle > TICKS:
            timeout.reschedule(loop.time())
        else:
            timer = loop.call_later(limit_s / TICKS, tick)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(limit_s / TICKS, tick)
        try:
            yield restart
        finally:
            timer.cancel()
