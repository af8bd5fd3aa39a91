"""The `in-process` harness: one model call a turn, with no tools and no child process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["InProcessHarness"]

NO_TIMEOUT = aiohttp.ClientTimeout()  # the orchestrator decides how long a model call may take
_connections: ContextVar[aiohttp.BaseConnector | None] = ContextVar("connections", default=None)


@asynccontextmanager
async def shared_connections() -> AsyncIterator[None]:
    """Within this, rollouts reuse connections. verifiers makes a harness for each, so it can't keep them itself."""
    async with aiohttp.TCPConnector(limit=0) as connector:
        token = _connections.set(connector)
        try:
            yield
        finally:
            _connections.reset(token)


class InProcessHarness(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages.extend(map(message_to_wire, prompt or []))
        # verifiers records the reply on the trace as it passes through `endpoint`.
        async with aiohttp.request(
            "POST",
            f"{endpoint}/chat/completions",
            json={"model": ctx.model, "messages": messages},
            headers={"Authorization": f"Bearer {secret}"},
            timeout=NO_TIMEOUT,
            connector=_connections.get(),
        ) as response:
            body = await response.read()
        return vf.ProgramResult(exit_code=int(not response.ok), stdout="", stderr="" if response.ok else body.decode())
