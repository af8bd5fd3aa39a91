"""Brings our own client to verifiers' model calls.

Replaces: the `_interception` of an environment, with a wrapper that swaps the client of each session of the policy.
Why: verifiers makes its clients from their configs, and has no public way to be given one.
Delete when: `ModelContext` takes a `Client`.
"""

import functools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar

import verifiers.v1 as vf
from verifiers.v1.clients import Client
from verifiers.v1.interception import Interception, Slot
from verifiers.v1.session import RolloutSession

from prime_rl.guards import Guard

GUARD = Guard(
    "The orchestrator",
    [
        "verifiers.v1.env:Env.serving",
        "verifiers.v1.env:Env._episode_agents",
        "verifiers.v1.interception.server:InterceptionServer.register",
        "verifiers.v1.interception.server:InterceptionServer.handle_request",
        # What `variables.py` and `tasks/environments.py` lean on.
        "verifiers.v1.runtimes.backends.subprocess",
        "verifiers.v1.utils.loaders:plugged_fn",
    ],
)
# Stands for the policy in an agent's settings. Nothing is sent to its address: `_PolicyInterception` steps in.
POLICY_CLIENT = vf.TrainClientConfig(base_url="http://127.0.0.1/v1", api_key_var="PRIME_RL_UNUSED")
current_client: ContextVar[Client | None] = ContextVar("client", default=None)  # of the episode whose code is running


@functools.cache
def require_supported_verifiers() -> None:
    GUARD.check()


class _PolicyInterception(Interception):
    def __init__(self, inner: Interception) -> None:
        super().__init__()
        self._inner = inner

    async def start(self) -> None:
        """The environment has started the inner one."""

    @asynccontextmanager
    async def acquire(self, session: RolloutSession) -> AsyncIterator[Slot]:
        async with AsyncExitStack() as stack:
            ours = current_client.set(None)  # a server that starts here goes on to serve other episodes too
            try:
                slot = await stack.enter_async_context(self._inner.acquire(session))
            finally:
                current_client.reset(ours)
            if session.ctx.client is POLICY_CLIENT:
                session.client = current_client.get()
            yield slot


@asynccontextmanager
async def serving(env: vf.Env) -> AsyncIterator[None]:
    """Hold an environment ready for episodes."""
    require_supported_verifiers()
    async with env.serving():
        assert env._interception is not None
        env._interception = _PolicyInterception(env._interception)
        yield
