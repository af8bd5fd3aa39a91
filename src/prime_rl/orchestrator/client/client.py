"""The client of the inference servers: the one way to sample from them, and to update their weights."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from prime_rl.configs.orchestrator import ClientConfig
from prime_rl.configs.sampling import SamplingConfig, TrainSamplingConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.client.generation import Request, RequestFailed, RequestInterrupted
from prime_rl.orchestrator.client.roster import Roster
from prime_rl.orchestrator.client.server import Reading, Server, ServerLost, ServerStuck, summarise
from prime_rl.orchestrator.client.timeouts import idle_timeout
from prime_rl.rollouts.episodes import Completion
from prime_rl.transport.weights import ADAPTER_FILE, MAX_CHAIN_SIZE, is_delta
from prime_rl.transport.wire import TOKEN_VARIABLE, ServerStatus, secret_in

logger = logging.getLogger(__name__)

# How often one request may be broken off by a server that is otherwise well, and lose its server, which it may kill.
MAX_FAILURES = {"interrupted": 3, "server_lost": 20}
SLOW_READ_BYTES_PER_S = 20e6  # a busy network disk

Wait = Callable[[Callable[[], bool], str], Awaitable[None]]
"""Waits until a condition holds, or raises. It is also told what it waits for."""


@dataclass(frozen=True)
class Requirements:
    samplings: Mapping[str, SamplingConfig]  # each way in which the client samples, by the key of its table
    token_count: int  # of its tokenizer
    stream: bool = False
    trains: bool = True  # a server that is started for evals alone captures no routes

    def patches(self, mask_path: str) -> dict[str, str]:
        """The patches that a server with this `mask_path` must have, each with its reason."""
        needed: dict[str, str] = {}
        for key, sampling in self.samplings.items():
            if sampling.wants_mask_logprobs:
                needed.setdefault("mask_logprobs", f"the sampler's probabilities (`{key}.mask_logprobs`)")
            if sampling.tail_draws:
                needed.setdefault("tail_draws", f"tail draws, unless you set `{key}.tail_samples = 0`")
            if sampling.wants_routes and self.trains:
                needed.setdefault("routed_experts", f"routing replay (`{key}.routed_experts`)")
            if (sampling.min_tokens_to_keep or 1) > 1:
                needed.setdefault("min_tokens_to_keep", f"`{key}.min_tokens_to_keep`")
        if not any(sampling.replays for sampling in self.samplings.values()):
            return needed
        if mask_path != "stock":
            needed["packed_masks"] = "replay"
            if mask_path == "sparse":
                needed["sparse_capture"] = "replay"
            if self.stream:
                needed["streaming"] = "replay with `orchestrator.client.stream`"
        for key, sampling in self.samplings.items():
            if sampling.temperature == 0 or sampling.top_k_bound < 0:
                needed.setdefault("per_request_masks", f"`{key}` that is greedy or has no top-k bound")
        return needed

    def check(self, url: str, status: ServerStatus) -> None:
        """Raise UserError, with the setting to change, if the server falls short."""
        for patch, reason in self.patches(status.mask_path).items():
            if patch not in status.patches:
                setting = "routed_experts = true" if patch == "routed_experts" else 'mask_path = "sparse"'
                raise UserError(
                    f"The server at {url} lacks the patch {patch}, which is needed for {reason}. "
                    f"Start it with this version's `inference` and `{setting}`."
                )
        for key, sampling in self.samplings.items():
            is_trained_on = isinstance(sampling, TrainSamplingConfig)
            if is_trained_on and (sampling.replays or sampling.temperature != 1) and status.logprobs != "processed":
                unknown = "mask" if sampling.replays else "temperature"
                raise UserError(
                    f"The server at {url} reports {status.logprobs} logprobs, which know nothing of the "
                    f'{unknown} of `{key}`. Start it with `logprobs = "processed"`.'
                )
        if status.vocab_size < self.token_count:
            raise UserError(
                f"The server at {url} has another model: {status.model} has {status.vocab_size} tokens, "
                f"and this run's tokenizer {self.token_count}."
            )


@dataclass(frozen=True)
class Weights:
    """A policy version, and where a server finds it."""

    version: int
    folder: Path | None  # a broadcast, or None for version 0, the starting weights
    base: Path  # the folder of the starting weights
    timeout_s: float | None = None
    keep_cache: bool = False  # for the requests in flight

    def time_limit_s(self, least_s: float) -> float:
        """How long a server may take to load them: `timeout_s`, or else `least_s` and the time to read them."""
        if self.timeout_s is not None:
            return self.timeout_s
        size = _weight_bytes(self.folder) if self.folder else 0
        # The starting weights give the size of what comes by NCCL, and are read again for an adapter.
        if not size or (self.folder and (self.folder / ADAPTER_FILE).exists()):
            size += _weight_bytes(self.base)
        elif self.folder and is_delta(self.folder):  # a server that has started again reads its whole chain
            size += (1 + MAX_CHAIN_SIZE) * _weight_bytes(self.base)
        return least_s + size // SLOW_READ_BYTES_PER_S


@dataclass
class Affinity:
    """The server, and its data-parallel replica, that a group's requests go to, so that they share a prefix cache."""

    server: Server | None = None
    replica: int = 0


class InferenceClient:
    """Claims the servers at `urls` for `run_id`. Run `keep_watch` beside every other call.

    A server takes requests once it meets the `requirements` and holds the weights of the last `update_weights`.
    `wait` is awaited while none does. Without a `token`, the environment's is sent.
    """

    def __init__(
        self,
        urls: Sequence[str],
        config: ClientConfig,
        run_id: str,
        requirements: Requirements,
        wait: Wait,
        token: str | None = None,
    ) -> None:
        self._urls, self._config, self._run_id = urls, config, run_id
        self._requirements, self._wait = requirements, wait
        servers = [Server(url, config, token or secret_in(TOKEN_VARIABLE)) for url in urls]
        self._roster = Roster(servers, config.timeout_s)
        self._weights: Weights | None = None
        self._turn = 0
        self._retries: Counter[str] = Counter()
        self._readings: dict[Server, Reading] = {}  # the metrics last read from each

    @property
    def version(self) -> int | None:
        return self._weights.version if self._weights else None

    @property
    def no_deltas(self) -> str | None:
        """Why a server that is up is better off with whole weights."""
        return next((server.status.no_deltas for server in self._roster.up if server.status.no_deltas), None)

    async def keep_watch(self) -> None:
        """Admit, watch and readmit the servers until cancelled. Raises if no server can go on."""
        await self._roster.keep_watch(self._admit)

    async def statuses(self) -> dict[str, ServerStatus]:
        """The status of each server that is up, by its URL. There is at least one."""
        return {server.url: server.status for server in await self._servers_up()}

    async def update_weights(self, weights: Weights) -> None:
        """Have every server load and verify the weights. One that comes up later gets them then."""
        self._weights = weights
        await self._roster.on_each(self._load)
        await self._servers_up()

    async def sleep(self) -> None:
        """Have every server sleep until the next update. It waits for any that is starting again."""
        while True:
            await self._wait(lambda: len(self._roster.up) == len(self._urls), "every server, to put it to sleep")
            await self._roster.on_each(Server.sleep)
            if len(self._roster.up) == len(self._urls):
                return

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        """Sample a completion. The request is sent again, with its seed, if its server is lost or breaks it off."""
        failures: Counter[str] = Counter()
        while True:
            server = await self._pick(affinity)
            # vLLM may not have forgotten the last try's id yet.
            attempt = replace(request, name=f"{request.name}.{failures.total()}") if failures else request
            try:
                return await server.generate(attempt, self._run_id, affinity.replica)
            except (ServerLost, RequestInterrupted) as error:
                kind = "interrupted"
                if isinstance(error, ServerLost):
                    kind = "server_lost"
                    self._roster.lose(server, error)
                failures[kind] += 1
                if failures[kind] == MAX_FAILURES[kind]:
                    raise RequestFailed(f"{error}, {failures[kind]} times over") from error
                self._retries[kind] += 1

    async def take_metrics(self) -> dict[str, float]:
        """vLLM's own metrics, and the client's, since the last call."""
        spans: list[tuple[Reading, Reading]] = []
        up = self._roster.up

        async def read(server: Server) -> None:
            reading = await server.read_metrics()
            if server in up:
                spans.append((self._readings[server], reading))
                self._readings[server] = reading

        await self._roster.on_each(read)
        retries = {f"inference/retries/{kind}": self._retries.pop(kind, 0) for kind in MAX_FAILURES}
        counts = {"inference/servers": len(up), "inference/unproven_servers": sum(bool(each.unproven) for each in up)}
        return {**summarise(spans), **retries, **counts}

    async def _servers_up(self) -> list[Server]:
        if not self._roster.up:
            await self._wait(lambda: bool(self._roster.up), f"a server at {' or '.join(self._urls)}")
        return self._roster.up

    async def _pick(self, affinity: Affinity) -> Server:
        """The group's server if it is up, or else the least busy replica, which becomes the group's."""
        up = await self._servers_up()
        if affinity.server is None or affinity.server not in up or affinity.replica >= affinity.server.status.replicas:
            replicas = [(server, replica) for server in up for replica in range(server.status.replicas)]
            self._turn += 1  # among idle ones, take turns
            first = self._turn % len(replicas)
            in_turn = replicas[first:] + replicas[:first]
            affinity.server, affinity.replica = min(in_turn, key=lambda each: each[0].in_flight[each[1]])
        return affinity.server

    async def _admit(self, server: Server) -> bool:
        self._requirements.check(server.url, await server.read_status())
        await server.check_health()
        await server.claim(self._run_id)
        if self._weights is None:
            return False
        if bits := server.status.weight_bits:
            logger.info("The server at %s rounds its weights to %d bits.", server.url, bits)
        self._readings[server] = await server.read_metrics()
        if self._weights.version:  # the server's number may stand for the weights of another run, or of a lost future
            server.policy_version = 0
        await self._load(server)
        return True

    async def _load(self, server: Server) -> None:
        while (weights := self._weights) and server.policy_version != weights.version:
            limit_s = weights.time_limit_s(self._config.timeout_s)
            try:
                async with idle_timeout(limit_s, excused=lambda: False):
                    if weights.folder:
                        await server.load_weights(weights.version, weights.folder, weights.keep_cache)
                    else:
                        await _restore(server)
            except TimeoutError:
                task = f"to load policy version {weights.version}"
                raise ServerStuck(task, limit_s, "weight_broadcast.timeout") from None


async def _restore(server: Server) -> None:
    left = f"holds the weights of step {server.policy_version} of some run, and this run needs the starting weights"
    logger.info("The server at %s %s.", server.url, left)
    try:
        await server.load_weights(0, None)
    except UserError as error:
        raise UserError(f"The server {left}. {error}") from error


def _weight_bytes(folder: Path) -> int:
    with suppress(OSError):  # the server will say what is wrong with it
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return 0
