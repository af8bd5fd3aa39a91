"""The run's servers, as the rest of the orchestrator uses them."""

from collections.abc import Callable

from prime_rl.configs.orchestrator import ClientConfig
from prime_rl.orchestrator.servers.generation import Request
from prime_rl.orchestrator.servers.metrics import Reading, parse_metrics, summarise
from prime_rl.orchestrator.servers.roster import Roster
from prime_rl.orchestrator.servers.routing import Affinity, Router
from prime_rl.orchestrator.servers.server import Server
from prime_rl.orchestrator.servers.updates import WeightUpdates
from prime_rl.rollouts.turns import Completion
from prime_rl.run.run import Run
from prime_rl.transport.wire import ServerStatus

__all__ = ["Affinity", "ServerPool"]


class ServerPool:
    def __init__(self, config: ClientConfig, run: Run, check: Callable[[str, ServerStatus], None]) -> None:
        self._run_id, self._check = run.id, check
        self._roster = Roster(config, run)
        self._router = Router(self._roster, run.id)
        self._updates = WeightUpdates(config, run)
        self._readings: dict[Server, Reading] = {}  # the metrics last read from each

    @property
    def version(self) -> int | None:
        return self._updates.version

    async def keep_watch(self) -> None:
        """Runs for as long as the pool is used. Raises if no server can go on."""
        await self._roster.keep_watch(self._prepare)

    async def serve(self, version: int) -> None:
        """Wait for the trainer to publish this policy version, and give it to every server."""
        if version != self.version:
            await self._updates.move_to(version)
            await self._roster.on_each(self._updates.load)
            await self._roster.wait_for_a_server()

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        """The same request, with the same seed, is sent again if its server is lost or breaks it off."""
        return await self._router.generate(request, affinity)

    async def take_metrics(self) -> dict[str, float]:
        """vLLM's own metrics, and ours of the pool, since the last call."""
        spans: list[tuple[Reading, Reading]] = []

        async def read(server: Server) -> None:
            reading = parse_metrics(await server.metrics())
            if server in self._roster.up:
                spans.append((self._readings[server], reading))
                self._readings[server] = reading

        await self._roster.on_each(read)
        up = self._roster.up
        counts = {"inference/servers": len(up), "inference/unproven_servers": sum(bool(each.unproven) for each in up)}
        return {**summarise(spans), **self._router.take_metrics(), **counts}

    async def _prepare(self, server: Server) -> bool:
        self._check(server.url, await server.status())
        await server.check_health()
        await server.claim(self._run_id)
        if self.version is None:
            return False
        self._readings[server] = parse_metrics(await server.metrics())
        await self._updates.load_anew(server)
        return True
