"""One play of a task through verifiers, with the policy behind its model calls."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.clients import Client
from verifiers.v1.dialects import ChatDialect, Dialect
from verifiers.v1.errors import ProviderError
from verifiers.v1.graph import PendingTurn
from verifiers.v1.utils.retries import run_episode_with_retry

from prime_rl.data.conversations import TooLarge
from prime_rl.envs.table import TableTask
from prime_rl.errors import UserError
from prime_rl.orchestrator.environments.conversation import Conversation
from prime_rl.orchestrator.environments.harness_settings import read_settings
from prime_rl.orchestrator.environments.interception import POLICY_CLIENT, current_client
from prime_rl.orchestrator.environments.messages import Call, CallModel, Result, Scored, sendable
from prime_rl.orchestrator.environments.rendering import Renderer
from prime_rl.orchestrator.groups import Dropped
from prime_rl.orchestrator.hangs import patience
from prime_rl.orchestrator.servers.generation import RequestFailed

TOKEN_LIMITS = ("max_input_tokens", "max_output_tokens", "max_total_tokens", "max_turn_tokens")


def timed_out(limit_s: float) -> Dropped:
    limit = f"{limit_s:g} s (`orchestrator.env_timeout_s`)"
    return Dropped("timeout", f"its environment, in a harness, a reward, a tool or a hook, took over {limit}")


@dataclass
class _Calls:
    """Those of one trace. A retry makes a new trace, so it starts with a clean record."""

    answered: list[int] = field(default_factory=list)
    output_tokens: int = 0
    malformed_tool_calls: int = 0
    failure: Dropped | None = None  # of the latest
    conversation: Conversation = field(default_factory=Conversation)


class PolicyClient(Client):
    """verifiers' client for one play."""

    def __init__(self, renderer: Renderer, seq_len: int, max_tokens: int, call_model: CallModel) -> None:
        self._renderer, self._seq_len, self._max_tokens, self._call_model = renderer, seq_len, max_tokens, call_model
        self._traces: dict[str, _Calls] = defaultdict(_Calls)
        self._latest: vf.Trace | None = None  # to call the model
        self._calls = self._calls_open = 0
        self._restart_clock: Callable[[], None] = lambda: None
        self._fatal: UserError | None = None

    def start(self, env: vf.Env, task: vf.Task) -> None:
        async def run() -> vf.Episode:
            current_client.set(self)
            context = vf.ModelContext("policy", POLICY_CLIENT)
            return await run_episode_with_retry(lambda: env.run_episode(task, context), env.config.retries)

        self._task, self.running = task, asyncio.create_task(run())

    async def result(self, env_timeout_s: float) -> Result:
        """On a timeout this doesn't wait for the environment to give in, since it may never do so."""
        try:
            async with patience(env_timeout_s, lambda: self._calls_open > 0) as self._restart_clock:
                await asyncio.wait([self.running])
        except TimeoutError:
            self.running.cancel()
            return Result(dropped=[self._so_far(timed_out(env_timeout_s), self._latest)], hung=True)
        if self._fatal is not None:  # to verifiers it was only a failed call
            raise self._fatal
        if self.running.cancelled():
            return Result(dropped=[self._so_far(Dropped("error", "its environment was cancelled"), self._latest)])
        if failure := self._failure(played := self.running.result()):
            return Result(dropped=[self._so_far(failure, self._latest)])
        verdicts = [self._verdict(trace) for trace in self._trained(played)]
        return Result([r for r in verdicts if isinstance(r, Scored)], [r for r in verdicts if isinstance(r, Dropped)])

    async def get_response(
        self,
        dialect: Dialect,
        body: dict[str, Any],
        sampling: vf.Sampling,
        session_id: str | None = None,
        turn: PendingTurn | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> vf.Response:
        assert turn is not None
        self._calls_open += 1
        try:
            if not isinstance(dialect, ChatDialect):
                raise UserError(f"The harness speaks {dialect.name}, and training needs chat completions.")
            max_tokens, stop = read_settings(body, sampling.max_tokens or self._max_tokens)
            return await self._take_turn(turn, body.get("tools"), max_tokens, stop)
        except UserError as error:
            self._fatal = error
            self.running.cancel()
            raise ProviderError(str(error), status_code=400) from error
        finally:
            self._calls_open -= 1
            self._restart_clock()

    async def _take_turn(
        self, turn: PendingTurn, tools: list[Any] | None, max_tokens: int, stop: tuple[str, ...]
    ) -> vf.Response:
        calls, self._latest = self._traces[turn.trace.id], turn.trace
        calls.conversation.add_prompt(turn.prompt)
        try:
            # verifiers' request has no place for a row's tools, variables or `developer` role.
            of_row = self._renderer.first_prompt(self._task) if isinstance(self._task, TableTask) else None
            prompt_ids = of_row or self._renderer.prompt(turn, tools)
        except TooLarge as error:
            raise self._too_long(turn, str(error)) from None
        if (room := self._seq_len - len(prompt_ids)) <= 0:
            raise self._too_long(turn, f"a prompt has {len(prompt_ids)} tokens, and `seq_len` is {self._seq_len}")
        self._calls += 1
        call = Call(self._calls, prompt_ids, min(max_tokens, room), stop, calls.answered[-1] if calls.answered else 0)
        try:
            completion = await self._call_model(call)
        except RequestFailed as error:
            calls.failure = Dropped("error", str(error))
            raise ProviderError(str(error), status_code=400) from error
        calls.answered.append(call.number)
        calls.output_tokens += len(completion.token_ids)
        calls.failure = None
        response, malformed = self._renderer.response(turn, prompt_ids, completion, "policy", stop)
        calls.malformed_tool_calls += len(malformed) if turn.tools else 0
        calls.conversation.add(response.message, malformed)
        return response

    def _too_long(self, turn: PendingTurn, detail: str) -> ProviderError:
        """End the episode here. What it has said so far is scored, and with nothing said it is dropped."""
        turn.trace.stop("max_total_tokens")
        if not (calls := self._traces[turn.trace.id]).answered:
            calls.failure = Dropped("too_long", detail)
        return ProviderError(detail, status_code=400)

    def _failure(self, played: vf.Episode) -> Dropped | None:
        """Why none of its agents' episodes can be used, if that is so."""
        failures = [failure for trace in played.traces if (failure := self._traces[trace.id].failure)]
        anything_said = any(self._traces[trace.id].answered for trace in played.traces)
        if failures := [failure for failure in failures if failure.reason == "error" or not anything_said]:
            return failures[0]
        if played.is_timeout or any(t.stop_condition in ("finalize_timeout", "scoring_timeout") for t in played.traces):
            return Dropped("timeout", "it passed one of its environment's own timeouts before it was scored")
        if not played.ok:
            errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
            return Dropped("error", sendable(errors[-1].message) if errors else "the environment failed")
        return None if self._trained(played) else Dropped("error", "no trainable agent called the model")

    def _trained(self, played: vf.Episode) -> list[vf.Trace]:
        return [trace for trace in played.traces if trace.agent.trainable and self._traces[trace.id].answered]

    def _verdict(self, trace: vf.Trace) -> Scored | Dropped:
        if dropped := _unusable(trace):
            return self._so_far(dropped, trace)
        calls = self._traces[trace.id]
        return Scored(
            trace.agent.name or "agent",
            _reward(trace),
            calls.answered,
            trace.stop_condition in TOKEN_LIMITS,
            calls.malformed_tool_calls,
            calls.conversation.messages,
            _rewards(trace),
        )

    def _so_far(self, dropped: Dropped, trace: vf.Trace | None) -> Dropped:
        if trace is None:
            return dropped
        calls = self._traces[trace.id]
        return replace(
            dropped,
            messages=calls.conversation.messages,
            rewards=_rewards(trace),
            agent=trace.agent.name or "agent",
            output_tokens=calls.output_tokens,
            malformed_tool_calls=calls.malformed_tool_calls,
        )


def _unusable(trace: vf.Trace) -> Dropped | None:
    if trace.is_dropped:
        return Dropped("by_env", sendable(str(trace.dropped)))
    return None if math.isfinite(trace.reward) else Dropped("error", "its reward is not finite")


def _reward(trace: vf.Trace) -> float | None:
    """verifiers would sum rewards that are missing to 0. One of weight 0 is only there to be logged."""
    rewards = list(trace.rewards.values())
    if (not rewards or None in rewards) and not any(reward and reward.weight for reward in rewards):
        return None
    return float(trace.reward)


def _rewards(trace: vf.Trace) -> dict[str, float | None]:
    return {sendable(str(name)): reward and float(reward.score) for name, reward in trace.rewards.items()}
