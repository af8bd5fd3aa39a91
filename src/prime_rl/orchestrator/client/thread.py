"""The client for code that is not asynchronous, or whose event loop is not ours, as in a notebook."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from prime_rl.orchestrator.client.client import InferenceClient

T = TypeVar("T")
Work = Callable[[InferenceClient], Coroutine[Any, Any, T]]


class ClientThread:
    """Runs a client and its watch on the servers in a thread of their own. `connect` is called there."""

    def __init__(self, connect: Callable[[], InferenceClient]) -> None:
        self._loop, self._closing, self._one_at_a_time = asyncio.new_event_loop(), asyncio.Event(), asyncio.Lock()
        self._thread = threading.Thread(target=self._run, args=(connect,), name="prime_rl client", daemon=True)
        self._connected = asyncio.Event()
        self._thread.start()

    def submit(self, work: Work[T]) -> Future[T]:
        """Start `work` once all earlier work has ended. It fails if the watch does."""
        return asyncio.run_coroutine_threadsafe(self._beside_the_watch(work), self._loop)

    def close(self) -> None:
        """Cancel all work, and free the servers for others."""
        self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:  # the garbage collector may call from any
            self._thread.join()

    def _run(self, connect: Callable[[], InferenceClient]) -> None:
        async def stay_connected() -> None:
            self._client = connect()
            self._watch = asyncio.create_task(self._client.keep_watch())
            self._connected.set()
            await self._closing.wait()
            self._watch.cancel()
            await asyncio.gather(self._watch, return_exceptions=True)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(stay_connected())

    async def _beside_the_watch(self, work: Work[T]) -> T:
        await self._connected.wait()
        async with self._one_at_a_time:
            task = asyncio.create_task(work(self._client))
            try:
                await asyncio.wait([task, self._watch], return_when=asyncio.FIRST_COMPLETED)
            finally:
                task.cancel()
            error = (task if task.done() else self._watch).exception()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if error:
                raise error
            return task.result()
