"""Harnesses that block while they wait for the model, as one does that calls a synchronous client.

verifiers answers a harness's requests on the event loop that runs the harness, so such a one would wait for ever.
Each of its launches therefore gets a thread and a loop of its own. Other harnesses stay on the worker's loop, since
they may share a client or a lock that is bound to it.

A method that never awaits is known to block from the start. Any other is found out when it opens a blocking connection
to the model: that attempt is cut off before it has sent anything, and its episode is restarted.
"""

import asyncio
import dis
import functools
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.runtimes import RuntimeProcess
from verifiers.v1.utils.loaders import harness_class

from prime_rl.tasks.harness import InProcessHarness

KNOWN_NOT_TO_BLOCK = ("verifiers.", InProcessHarness.__module__, __name__)  # by their modules


class _WouldDeadlock(BaseException):
    """Cuts off a blocking call to the model. It is no `Exception`, which a client would catch in order to retry."""


@dataclass
class _Launch:
    """A launch of a harness on the worker's loop."""

    port: int | None  # at which it calls the model
    has_blocked: bool = False


_launch: ContextVar[_Launch | None] = ContextVar("launch", default=None)


def allow_blocking(env: vf.Env, restart: Callable[[], None]) -> None:
    """Let the environment's harnesses block. `restart` is called from within an episode that has been cut off."""
    for agent in agent_config_fields(env.config).values():
        harness = harness_class(agent.harness.id)
        for name in ("launch", "resume"):
            if not (method := getattr(harness, name)).__module__.startswith(KNOWN_NOT_TO_BLOCK):
                setattr(harness, name, _in_thread_if_blocking(method, restart))


def _in_thread_if_blocking(method: Callable[..., Any], restart: Callable[[], None]) -> Callable[..., Awaitable[Any]]:
    if not (blocks := not _awaits(method)):
        _watch_connections()

    async def launch(
        harness: vf.Harness, ctx: Any, trace: vf.Trace, runtime: vf.Runtime, endpoint: str, *rest: Any, **named: Any
    ) -> Any:
        nonlocal blocks
        if blocks:
            lent = _OnLoop(runtime, asyncio.get_running_loop())
            result = await asyncio.to_thread(_to_the_end, method, harness, ctx, trace, lent, endpoint, *rest, **named)
            return await result if inspect.isawaitable(result) else result  # as from a decorator's plain wrapper
        token = _launch.set(watched := _Launch(urlsplit(endpoint).port))
        try:
            return await method(harness, ctx, trace, runtime, endpoint, *rest, **named)
        finally:
            _launch.reset(token)
            if watched.has_blocked:
                blocks = True
                restart()
                raise RuntimeError("The harness blocks, so it starts again on a thread.")

    return launch


def _awaits(method: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(method) and any(
        instruction.opname == "YIELD_VALUE" for instruction in dis.get_instructions(method)
    )


def _to_the_end(method: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Call the method on this thread. One that never awaits gets no loop, so that it may start its own."""
    result = method(*arguments, **named)
    if not inspect.iscoroutinefunction(method):
        return result
    if _awaits(method):
        return asyncio.run(result)
    try:
        result.send(None)
    except StopIteration as end:
        return end.value


@functools.cache
def _watch_connections() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and (launch := _launch.get()):
            connection, address = arguments
            holds_the_loop = connection.gettimeout() != 0 and threading.current_thread() is threading.main_thread()
            if holds_the_loop and address[1:2] == (launch.port,):
                launch.has_blocked = True
                raise _WouldDeadlock

    sys.addaudithook(audit)


class _OnLoop:
    """A runtime, a process of one, or its output, for use from another thread: what is awaited runs on its own loop."""

    def __init__(self, target: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._target, self._loop = target, loop

    def __getattr__(self, name: str) -> Any:
        if not callable(found := getattr(self._target, name)):
            return self._lent(found)
        return lambda *arguments, **named: self._lent(found(*arguments, **named))

    def __aiter__(self) -> "_OnLoop":
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._result_of(anext(self._target))

    def _lent(self, value: Any) -> Any:
        if inspect.isawaitable(value):
            return self._result_of(value)
        is_bound = isinstance(value, vf.Runtime | RuntimeProcess) or hasattr(value, "__anext__")
        return _OnLoop(value, self._loop) if is_bound else value

    async def _result_of(self, awaitable: Awaitable[Any]) -> Any:
        async def there() -> Any:
            return await awaitable

        return self._lent(await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(there(), self._loop)))
