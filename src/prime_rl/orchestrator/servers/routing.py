"""Which server takes a request, and when a request is sent again."""

from collections import Counter
from dataclasses import dataclass, replace

from prime_rl.orchestrator.servers.generation import Request, RequestFailed, RequestInterrupted
from prime_rl.orchestrator.servers.roster import Roster
from prime_rl.orchestrator.servers.server import Server, ServerLost
from prime_rl.rollouts.turns import Completion

MAX_INTERRUPTIONS = 3  # of one request, by a server that is otherwise well
MAX_LOSSES = 20  # of servers under one request, which may be what kills them


@dataclass
class Affinity:
    """The server, and its data-parallel replica, that a group's requests go to, so that they share a prefix cache."""

    server: Server | None = None
    replica: int = 0


class Router:
    def __init__(self, roster: Roster, run_id: str) -> None:
        self._roster, self._run_id = roster, run_id
        self._dealt = 0
        self._retries: Counter[str] = Counter()

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        failures: Counter[str] = Counter()
        while True:
            server = await self._pick(affinity)
            # vLLM may not have forgotten the last try's id yet.
            attempt = replace(request, name=f"{request.name}.{failures.total()}") if failures else request
            try:
                return await server.generate(attempt, self._run_id, affinity.replica)
            except (ServerLost, RequestInterrupted) as error:
                kind, limit = "interrupted", MAX_INTERRUPTIONS
                if isinstance(error, ServerLost):
                    kind, limit = "server_lost", MAX_LOSSES
                    self._roster.lose(server, error)
                failures[kind] += 1
                if failures[kind] == limit:
                    raise RequestFailed(f"{error}, {limit} times over") from error
                self._retries[kind] += 1

    def take_metrics(self) -> dict[str, float]:
        return {f"inference/retries/{kind}": self._retries.pop(kind, 0) for kind in ("server_lost", "interrupted")}

    async def _pick(self, affinity: Affinity) -> Server:
        await self._roster.wait_for_a_server()
        up = self._roster.up
        if affinity.server is None or affinity.server not in up or affinity.replica >= affinity.server.replicas:
            places = [(server, replica) for server in up for replica in range(server.replicas)]
            self._dealt += 1  # among idle ones, take turns
            turn = self._dealt % len(places)
            in_turn = places[turn:] + places[:turn]
            affinity.server, affinity.replica = min(in_turn, key=lambda place: place[0].requests_at[place[1]])
        return affinity.server
