"""The connection to one inference server, and the metrics that it reports."""

import asyncio
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from prime_rl.configs.orchestrator import ClientConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.client.generation import (
    GENERATE_ROUTE,
    Chunk,
    Request,
    RequestFailed,
    RequestInterrupted,
    error_message,
    join_chunks,
    oldest_version,
    parse_reply,
    server_sent_events,
)
from prime_rl.orchestrator.client.timeouts import idle_timeout
from prime_rl.rollouts.episodes import Completion
from prime_rl.transport.wire import (
    CLAIM_HEADER,
    CLAIM_ROUTE,
    CLAIMED,
    MIN_VERSION_HEADER,
    REPLICA_HEADER,
    RESTARTED,
    SLEEP_ROUTE,
    STATUS_ROUTE,
    TOKEN_VARIABLE,
    WEIGHTS_ROUTE,
    Claim,
    ServerStatus,
    WeightUpdate,
)

logger = logging.getLogger(__name__)

RENEW_TIMEOUT_S = 10
RELEASE_TIMEOUT_S = 3
HOLD_S = 4  # the server's count of tokens, which is a sign of life, lags by up to this
KEEPALIVE_S = 2  # under uvicorn's 5 s, so that no request goes out on a connection that is being closed

Reading = dict[str, float]

COUNTERS = ("prompt_tokens", "generation_tokens", "prefix_cache_queries", "prefix_cache_hits", "num_preemptions")
HISTOGRAMS = (
    "e2e_request_latency_seconds",
    "request_queue_time_seconds",
    "request_inference_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_generation_tokens",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
)
RATIOS = {
    **{f"inference/agg/{name}": (f"{name}_sum", f"{name}_count") for name in HISTOGRAMS},
    "inference/request_time": ("request_inference_time_seconds_sum", "request_inference_time_seconds_count"),
    "inference/decode_time_per_token": ("request_decode_time_seconds_sum", "request_generation_tokens_sum"),
    "inference/prefix_cache_hit_rate": ("prefix_cache_hits_total", "prefix_cache_queries_total"),
}
_SERIES = {f"{name}_total" for name in COUNTERS} | {name for pair in RATIOS.values() for name in pair}
_PREFIXES = tuple(f"vllm:{name}{{" for name in _SERIES)


class ServerLost(Exception):
    """The server can't be reached, or is not the process that it was."""


class ServerStuck(Exception):
    """The server did not do `task` within the limit that `setting` gives."""

    def __init__(self, task: str, limit_s: float, setting: str = "orchestrator.client.timeout_s") -> None:
        self.task, self.limit_s, self.setting = task, limit_s, setting


class _NoToken(UserError):
    pass


class Server:
    def __init__(self, url: str, config: ClientConfig, token: str | None) -> None:
        self.url, self._config = url.rstrip("/").removesuffix("/v1"), config
        self.status: ServerStatus  # as last read, from the first call of `read_status` on
        self.policy_version = 0
        self.unproven: str | None = None  # why its weights are not known to be the trained ones
        self.updating = False
        self.in_flight: Counter[int] = Counter()  # requests, by replica
        self.heard = 0  # replies and chunks so far: a sign of life
        self._loads: list[int] = []  # every version that it was asked to load
        self._holder = secrets.token_hex(16)
        self._claimed = self._may_be_claimed = False  # they differ while a claim awaits its answer
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            headers={"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})},
        )

    async def close(self) -> None:
        """Free the server for other runs. Requests in flight end with ServerLost."""
        try:
            if self._may_be_claimed:
                with suppress(ServerLost, UserError, TimeoutError):  # then the lease runs out instead
                    async with asyncio.timeout(RELEASE_TIMEOUT_S):
                        await self._call("DELETE", CLAIM_ROUTE, headers={CLAIM_HEADER: self._holder})
        finally:
            await self._session.close()

    async def claim(self, run_id: str) -> None:
        """Keep other runs off the server, and learn its version as of then. Raises UserError if one has it."""
        self._may_be_claimed = True
        try:
            answer = await self._call("POST", CLAIM_ROUTE, msgspec.json.encode(Claim(run_id, self._holder)))
        except _NoToken:
            # Such a client can't load weights either. It may sample the starting ones, as any program may.
            self._claimed = self._may_be_claimed = False
            if (other := (await self.read_status()).claimed_by) is not None:
                raise UserError(f"The server at {self.url} is in use by run {other}.") from None
        else:
            self._parse_status(CLAIM_ROUTE, *answer)
            self._claimed = True

    async def renew_claim(self) -> None:
        """Renew the lease, and raise UserError if the claim is lost. A slow answer is for the roster to judge."""
        if self._claimed:
            with suppress(TimeoutError):
                async with asyncio.timeout(RENEW_TIMEOUT_S):
                    await self._call("GET", STATUS_ROUTE, headers=self._as_holder())

    async def read_status(self) -> ServerStatus:
        return self._parse_status(STATUS_ROUTE, *await self._call("GET", STATUS_ROUTE))

    def _parse_status(self, route: str, code: int, content: bytes) -> ServerStatus:
        try:
            status = msgspec.json.decode(content, type=ServerStatus)
        except msgspec.DecodeError as error:
            if code >= 500:
                raise ServerLost(f"it answers {code}") from error
            raise UserError(f"{self.url} has no {route} ({code}). Start it with this version's `inference`.") from error
        self.status, self.policy_version = status, status.policy_version
        return status

    async def check_health(self) -> None:
        code, _ = await self._call("GET", "/health")
        if code != 200:
            raise ServerLost(f"its health check answers {code}")

    async def read_metrics(self) -> Reading:
        code, content = await self._call("GET", "/metrics")
        return _parse_metrics(content.decode()) if code == 200 else {}

    async def load_weights(self, version: int, path: Path | None, keep_cache: bool = False) -> None:
        """Have the server load and verify a broadcast folder, or with no path its starting weights."""
        self.updating = True
        keep_cache &= bool(self._loads)  # what was cached before we came may have any salt
        self._loads.append(version)
        try:
            update = msgspec.json.encode(WeightUpdate(version, str(path.absolute()) if path else None, keep_cache))
            code, content = await self._call("POST", WEIGHTS_ROUTE, update, self._as_holder())
        finally:
            self.updating = False
        if code != 200:
            await self.check_health()
            what = path or "its starting weights"
            raise UserError(f"The server at {self.url} can't load {what}: {error_message(content)}")
        unproven = self._parse_status(WEIGHTS_ROUTE, code, content).unproven
        if unproven and unproven != self.unproven:
            logger.warning("The server at %s has no proof that it holds the trained weights: %s.", self.url, unproven)
        self.policy_version, self.unproven = version, unproven

    async def sleep(self) -> None:
        """Have the server give up its memory until the next update."""
        self.updating = True
        try:
            code, content = await self._call("POST", SLEEP_ROUTE, b"", self._as_holder())
        finally:
            self.updating = False
        if code != 200:
            await self.check_health()
            raise UserError(f"The server at {self.url} can't sleep: {error_message(content)}")

    async def generate(self, request: Request, run_id: str, replica: int) -> Completion:
        version, stream = self.policy_version, self._config.stream
        loads_done = len(self._loads) - self.updating
        request = replace(request, packed_logprobs=True, hold_s=min(HOLD_S, self._config.timeout_s / 8))
        # The salt keeps what was cached under other weights from being used, and lets a group share its prompt.
        body = request.body(cache_salt=f"{run_id}:{version}", stream=stream)
        headers = {MIN_VERSION_HEADER: str(version), **self._as_holder()}
        if self.status.replicas > 1:
            headers[REPLICA_HEADER] = str(replica)
        self.in_flight[replica] += 1
        try:
            async with self._open("POST", GENERATE_ROUTE, body, headers) as response:
                chunks = await self._stream(response) if stream and response.ok else parse_reply(await response.read())
                if not response.ok:
                    raise RequestFailed(f"the server answers {response.status}")
            self.heard += 1
            asked = {version, *self._loads[loads_done:]}
            return join_chunks(request, chunks, self.status.vocab_size, oldest_version(request, chunks, asked))
        except RequestFailed:
            await self.check_health()  # a dying engine fails every request, and those are worth doing again
            raise
        finally:
            self.in_flight[replica] -= 1

    async def _stream(self, response: aiohttp.ClientResponse) -> list[Chunk]:
        chunks: list[Chunk] = []
        limit_s = self._config.stall_timeout_s
        try:
            # Before its first token a request may only be queued.
            async with idle_timeout(limit_s, excused=lambda: not chunks or self.updating) as restart_clock:
                async for event in server_sent_events(response.content.iter_any()):
                    chunks += parse_reply(event)
                    self.heard += 1
                    restart_clock()
        except TimeoutError:
            raise RequestInterrupted(f"its stream stalled for {limit_s:g} s") from None
        return chunks

    def _as_holder(self) -> dict[str, str]:
        return {CLAIM_HEADER: self._holder} if self._claimed else {}

    async def _call(
        self, method: str, route: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        async with self._open(method, route, body, headers) as response:
            return response.status, await response.read()

    @asynccontextmanager
    async def _open(
        self, method: str, route: str, body: bytes | None, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise ServerLost("it was given up")
        try:
            async with self._session.request(method, self.url + route, data=body, headers=headers) as response:
                if response.status in (401, 403):
                    raise _NoToken(f"The server at {self.url} wants its token. Set {TOKEN_VARIABLE} to it.")
                if response.status == CLAIMED:
                    raise UserError(f"{self.url}: {error_message(await response.read())}")
                if response.status == RESTARTED:
                    raise ServerLost("it has started again, or has lost its weights")
                yield response
        except aiohttp.ClientError as error:
            raise ServerLost(str(error) or type(error).__name__) from error


def _parse_metrics(text: str) -> Reading:
    """The series that we report, each summed over its labels. The parser is slow, so it sees only their lines."""
    lines = "\n".join(line for line in text.splitlines() if line.startswith(_PREFIXES))
    reading: Reading = defaultdict(float)
    for family in text_string_to_metric_families(lines):
        for sample in family.samples:
            reading[sample.name.removeprefix("vllm:")] += sample.value
    return dict(reading)


def tokens_done(reading: Reading) -> float:
    return reading.get("prompt_tokens_total", 0) + reading.get("generation_tokens_total", 0)


def summarise(spans: Sequence[tuple[Reading, Reading]]) -> dict[str, float]:
    """From each server's readings before and after: what the counters rose by, and the histograms' means."""
    rise: Counter[str] = Counter()
    for before, after in spans:
        rise.update({name: value - before.get(name, 0) for name, value in after.items()})
    counts = {f"inference/agg/{name}": rise[f"{name}_total"] for name in COUNTERS if f"{name}_total" in rise}
    counts["inference/requests"] = rise["request_inference_time_seconds_count"]
    # vLLM counts a run of tokens that its engine held back as one gap, so the gaps are counted here.
    gaps = rise["generation_tokens_total"] - rise["time_to_first_token_seconds_count"]
    rise["inter_token_latency_seconds_count"] = max(gaps, rise["inter_token_latency_seconds_count"])
    return counts | {name: rise[top] / rise[bottom] for name, (top, bottom) in RATIOS.items() if rise[bottom] > 0}
