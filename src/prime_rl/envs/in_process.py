"""The `in-process` harness: one model call a turn, with no tools and no child process."""

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["InProcessHarness"]

NO_TIMEOUT = aiohttp.ClientTimeout()  # the orchestrator decides how long a model call may take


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
        ) as response:
            body = await response.read()
        return vf.ProgramResult(exit_code=int(not response.ok), stdout="", stderr="" if response.ok else body.decode())
