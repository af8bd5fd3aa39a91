"""Which servers are up: each is watched, lost when it fails, and let in again when it is back."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from prime_rl.errors import UserError
from prime_rl.orchestrator.client.server import Server, ServerLost, ServerStuck, tokens_done
from prime_rl.orchestrator.client.timeouts import idle_timeout

logger = logging.getLogger(__name__)

RECONNECT_S = 0.1
RENEW_S = 2  # also how long another run waits to learn that a server is ours

Prepare = Callable[[Server], Awaitable[bool]]
"""Makes a server fit for requests, or returns False if it is too early for that."""


class Roster:
    def __init__(self, servers: Sequence[Server], timeout_s: float) -> None:
        self._servers, self._timeout_s = servers, timeout_s
        self._lost = {server: asyncio.Event() for server in self._servers}
        self._frozen: set[Server] = set()
        self.up: list[Server] = []

    async def keep_watch(self, prepare: Prepare) -> None:
        """Watch the servers until cancelled, and then free them for other runs. Raises if no server can go on."""
        try:
            async with asyncio.TaskGroup() as watchers:
                for server in self._servers:
                    watchers.create_task(self._watch(server, prepare))
                    watchers.create_task(self._keep_claim(server))
        finally:
            await asyncio.gather(*(server.close() for server in self._servers))

    async def on_each(self, work: Callable[[Server], Awaitable[None]]) -> None:
        """Do `work` on all the servers that are up. One that fails at it is lost."""
        await asyncio.gather(*(self._unless_lost(server, work(server)) for server in self.up))

    def lose(self, server: Server, cause: object) -> None:
        if server in self.up:
            self.up.remove(server)
            logger.warning("Lost the server at %s: %s. Its requests will be sent again.", server.url, cause)
            self._lost[server].set()

    async def _watch(self, server: Server, prepare: Prepare) -> None:
        while server not in self._frozen:
            if await self._is_ready(server, prepare):
                self._lost[server].clear()
                self.up.append(server)
                logger.info("The server at %s is up, with policy version %d.", server.url, server.policy_version)
                await self._until_lost(server)
            await asyncio.sleep(RECONNECT_S)

    async def _is_ready(self, server: Server, prepare: Prepare) -> bool:
        try:
            # A server that is starting may accept a connection long before it answers.
            async with idle_timeout(self._timeout_s, excused=lambda: server.updating):
                return await prepare(server)
        except ServerStuck as error:
            await self._give_up(server, error)
        except (ServerLost, TimeoutError):
            pass
        return False

    async def _keep_claim(self, server: Server) -> None:
        while server not in self._frozen:
            await asyncio.sleep(RENEW_S)
            try:
                await server.renew_claim()
            except ServerLost as error:
                self.lose(server, error)

    async def _until_lost(self, server: Server) -> None:
        """Return when the server is lost. While it has work, it must reply, or its count of tokens must rise."""
        heard, tokens, limit_s = server.heard, None, self._timeout_s
        try:
            async with idle_timeout(limit_s, lambda: server.updating or not server.in_flight.total()) as restart_clock:
                while server in self.up:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._lost[server].wait(), limit_s / 4)
                    if server.heard != heard:
                        heard = server.heard
                        restart_clock()
                    elif server.in_flight.total() and server in self.up:
                        before, tokens = tokens, tokens_done(await server.read_metrics())
                        if before not in (None, tokens):
                            restart_clock()
        except ServerLost as error:
            self.lose(server, error)
        except TimeoutError:
            await self._give_up(server, ServerStuck(f"to get on with {server.in_flight.total()} requests", limit_s))

    async def _unless_lost(self, server: Server, work: Awaitable[None]) -> None:
        try:
            async with idle_timeout(self._timeout_s, excused=lambda: server.updating):
                await work
        except ServerLost as error:
            self.lose(server, error)
        except ServerStuck as error:
            await self._give_up(server, error)
        except TimeoutError:
            await self._give_up(server, ServerStuck("to answer", self._timeout_s))

    async def _give_up(self, server: Server, stuck: ServerStuck) -> None:
        message = (
            f"Waited {stuck.limit_s:g} s for the server at {server.url} {stuck.task}. The limit is `{stuck.setting}`"
        )
        self._frozen.add(server)
        if len(self._frozen) == len(self._servers):
            raise UserError(f"{message}.")
        self.lose(server, message)
        await server.close()
