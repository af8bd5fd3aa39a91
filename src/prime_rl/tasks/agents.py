"""An agent is a user's function that calls the model through an OpenAI client. This harness runs it on a row."""

import asyncio
import copy
import functools
import inspect
import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import openai
import verifiers.v1 as vf

from prime_rl.configs.data import TableConfig
from prime_rl.errors import UserError
from prime_rl.tasks.functions import LoadedFunction
from prime_rl.tasks.harness import InProcessHarness
from prime_rl.tasks.rewards import Keywords, as_number
from prime_rl.tasks.table_taskset import TableTask

__all__ = ["AgentHarness"]

KEYWORDS = ("client", "model", "prompt", "messages", "log_extra")
REWARD = "agent"  # the name of what it returns, among the rewards

current_task: ContextVar[Any] = ContextVar("task")  # a harness is given only its task's data, which has no row


class Agent(LoadedFunction):
    def __init__(self, import_path: str) -> None:
        super().__init__(f"agent `{import_path}`", import_path)
        called = inspect.unwrap(self.function), self.function, type(self.function).__call__
        self.is_async = any(map(inspect.iscoroutinefunction, called))
        self._keywords: dict[tuple[str, ...], Keywords] = {}  # by a table's columns

    def keywords(self, columns: Sequence[str]) -> Keywords:
        if (key := tuple(columns)) not in self._keywords:
            self._keywords[key] = Keywords.of(self, KEYWORDS, columns, {})
        return self._keywords[key]

    def require_fit(self, data: TableConfig, columns: Sequence[str]) -> None:
        taken = self.keywords(columns).standard
        if "client" not in taken:
            raise self.fault("must take `client`, which is its way to call the model")
        if data.system_prompt and "messages" not in taken:
            raise self.fault("would never see `data.system_prompt`. Have it take `messages`, or unset that key")
        self.require_names()

    async def run(self, task: TableTask, trace: vf.Trace, model: str, endpoint: str, secret: str) -> float | None:
        example, keywords = task.example, self.keywords(task.columns)
        given = {
            "client": (client := _client(endpoint, secret, self.is_async)),
            "model": model,
            "prompt": copy.deepcopy(example.prompt),
            "messages": copy.deepcopy(list(example.conversation)),
            "log_extra": trace.info.__setitem__,
        }
        cells = {name: copy.deepcopy(example.row.get(column)) for name, column in keywords.columns.items()}
        call = functools.partial(self.function, **cells, **{name: given[name] for name in keywords.standard})
        try:
            with self.blamed(f"failed on {example.row.place}"):
                result = call() if self.is_async else await asyncio.to_thread(call)
                result = await result if inspect.isawaitable(result) else result
        finally:
            if inspect.isawaitable(closing := client.close()):
                await closing
        try:
            if result is None or math.isfinite(as_number(result)):
                return None if result is None else float(result)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        raise self.wrong_result(result, "a finite number, or None to leave the reward to `rewards`")


load_agent = functools.cache(Agent)


def _client(endpoint: str, secret: str, is_async: bool) -> openai.OpenAI | openai.AsyncOpenAI:
    """The endpoint is plain HTTP on loopback, so it needs no certificates or proxy. The orchestrator keeps the time."""
    kind: Any = openai.AsyncOpenAI if is_async else openai.OpenAI
    http = (openai.DefaultAsyncHttpxClient if is_async else openai.DefaultHttpxClient)(verify=False, trust_env=False)
    return kind(base_url=endpoint, api_key=secret, http_client=http, timeout=None, max_retries=0)


class AgentHarness(InProcessHarness):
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
        task = current_task.get()
        try:
            reward = await load_agent(task.agent).run(task, trace, ctx.model, endpoint, secret)
        except UserError as error:
            return vf.ProgramResult(exit_code=1, stdout="", stderr=str(error))
        if reward is not None:
            trace.record_reward(REWARD, reward)
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
