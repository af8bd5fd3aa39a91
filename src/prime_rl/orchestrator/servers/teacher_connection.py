"""Requests to a teacher's server, which may be any vLLM: the key, the retries, and errors that name the teacher."""

import asyncio
from typing import Any, TypeVar

import aiohttp
import msgspec
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from prime_rl.errors import UserError
from prime_rl.orchestrator.servers.generation import GENERATE_ROUTE, error_message
from prime_rl.orchestrator.servers.server import KEEPALIVE_S
from prime_rl.transport.wire import secret_in

MAX_CONNECTIONS = 64
RETRY_S = 0.5
TRANSIENT = (aiohttp.ClientError, TimeoutError)

Reply = TypeVar("Reply")


class TeacherRefusal(UserError):
    """The server answered 400."""


class TeacherConnection:
    def __init__(self, base_url: str, api_key_var: str | None, timeout_s: float) -> None:
        self.url, self._timeout_s = base_url.rstrip("/").removesuffix("/v1"), timeout_s
        headers = {"Content-Type": "application/json"}
        if api_key_var:
            if not (key := secret_in(api_key_var)):
                raise UserError(f"teacher.api_key_var names {api_key_var}, which is not set.")
            headers["Authorization"] = f"Bearer {key}"
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)  # waiting for one doesn't count against the time limit
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            headers=headers,
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, route: str, body: dict[str, Any] | None, kind: type[Reply]) -> Reply:
        status, content = await self._send(route, body)
        if status in (401, 403):
            raise self.error("wants another API key. Name the variable that holds it in teacher.api_key_var")
        if status == 404 and route == GENERATE_ROUTE:
            raise self.error(f"has no {route}. Start it with `inference`, or with `vllm serve --enable-scale-out`")
        if status != 200:
            message = f"The teacher at {self.url} answers {route} with {status}: {error_message(content)[:1000]}"
            raise TeacherRefusal(message) if status == 400 else UserError(message)
        try:
            return msgspec.json.decode(content, type=kind)
        except msgspec.DecodeError as error:
            raise self.error(f"answers {route} with what vLLM would not ({error})") from error

    async def _send(self, route: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        """Send a request, and again while the server starts, restarts or is too busy: scoring changes nothing."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(TRANSIENT),
            stop=stop_after_delay(self._timeout_s),
            wait=wait_fixed(RETRY_S),
            reraise=True,
        )
        try:
            async with self._connections:
                return await retrying(self._send_once, method, route, data)
        except TRANSIENT as error:
            fault = str(error) or type(error).__name__
            raise self.error(f"has not answered {route} in {self._timeout_s:g} s ({fault})") from error

    async def _send_once(self, method: str, route: str, data: bytes | None) -> tuple[int, bytes]:
        async with self._session.request(method, self.url + route, data=data) as response:
            content = await response.read()
        if response.status >= 500 or response.status == 429:
            raise aiohttp.ClientError(f"{response.status}: {error_message(content)[:1000]}")
        return response.status, content

    def error(self, fault: str) -> UserError:
        return UserError(f"The teacher at {self.url} {fault}.")
