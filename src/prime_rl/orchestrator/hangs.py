"""Ending waits on code that may never return, whether it awaits, blocks a thread or blocks the event loop."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

logger = logging.getLogger(__name__)

TICKS = 8  # a limit is measured in this many steps


@asynccontextmanager
async def patience(limit_s: float, excused: Callable[[], bool]) -> AsyncIterator[Callable[[], None]]:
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


async def interrupt_blocking_code(limit_s: float, interrupt: Callable[[], None]) -> None:
    """Until cancelled, call `interrupt` inside any task that holds the event loop for `limit_s`. It may raise.

    A signal does it, since environment code has to stay on the main thread: some of it sets alarms of its own.
    """
    loop, done, answered = asyncio.get_running_loop(), threading.Event(), threading.Event()
    beats = 0

    def on_signal(*_: object) -> None:
        answered.set()
        interrupt()

    def watch() -> None:
        last, stuck = None, 0
        while not done.wait(limit_s / TICKS):
            now = (beats, asyncio.current_task(loop))
            last, stuck = now, stuck + 1 if now == last and now[1] else 0
            if stuck >= TICKS:
                stuck = 0
                answered.clear()
                signal.pthread_kill(main_thread, signal.SIGRTMIN)
                if not answered.wait(limit_s) and not done.is_set():
                    logger.critical("The orchestrator waits for native code that ignores signals, in %s.", now[1])
                    os._exit(1)

    main_thread = threading.get_ident()
    previous = signal.signal(signal.SIGRTMIN, on_signal)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        while True:
            await asyncio.sleep(limit_s / TICKS)
            beats += 1
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGRTMIN, previous)


class DaemonThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. In a pool, calls that hang would use up the threads, and keep the process alive."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def call() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return future
