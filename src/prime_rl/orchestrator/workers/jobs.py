"""What a worker runs: an episode through verifiers, or a table's reward functions on a group."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import verifiers.v1 as vf
from verifiers.v1.clients import Client
from verifiers.v1.dialects import ChatDialect, Dialect
from verifiers.v1.errors import ProviderError
from verifiers.v1.graph import PendingTurn
from verifiers.v1.utils.retries import run_episode_with_retry

from prime_rl.errors import UserError, shortened
from prime_rl.orchestrator.client.generation import RequestFailed
from prime_rl.orchestrator.client.timeouts import idle_timeout
from prime_rl.orchestrator.workers.interception import POLICY_CLIENT, current_client
from prime_rl.orchestrator.workers.protocol import Call, CallModel, Done, RunEpisode, ScoreGroup, sendable
from prime_rl.orchestrator.workers.rendering import MessageLog, Renderer
from prime_rl.orchestrator.workers.requests import Asked, read_request
from prime_rl.rollouts.episodes import Drop, DropReason, Episode
from prime_rl.rollouts.transcripts import as_text
from prime_rl.tasks.agents import current_task
from prime_rl.tasks.conversations import TooLarge
from prime_rl.tasks.rewards import Replies, Rewards, TrainerState
from prime_rl.tasks.table_taskset import TableTask

TOKEN_LIMITS = ("max_input_tokens", "max_output_tokens", "max_total_tokens", "max_turn_tokens")

current_scoring: ContextVar["ScoringJob | None"] = ContextVar("scoring", default=None)  # whose code is running


def timed_out(limit_s: float) -> Drop:
    limit = f"{limit_s:g} s (`orchestrator.env_timeout_s`)"
    return Drop("timeout", f"its environment, in a harness, a reward, a tool or a hook, took over {limit}")


def _drop(reason: DropReason, detail: str) -> Drop:
    """For a detail that users' code wrote, which may be huge or no valid text."""
    return Drop(reason, shortened(sendable(detail)))


class Job(ABC):
    """Users' code, started as a task. The time that it waits for the model doesn't count against its limit."""

    def __init__(self, number: int, main: Coroutine[Any, Any, Any]) -> None:
        self.number, self.running = number, asyncio.create_task(main)
        self._open_calls = 0
        self._restart_clock: Callable[[], None] = lambda: None

    async def wait(self, env_timeout_s: float) -> Done:
        """Wait for its end. On a timeout this doesn't wait for the code to give in, since it may never do so."""
        try:
            async with idle_timeout(env_timeout_s, lambda: self._open_calls > 0) as self._restart_clock:
                await asyncio.wait([self.running])
        except TimeoutError:
            self.running.cancel()
            return msgspec.structs.replace(self._failed(timed_out(env_timeout_s)), hung=True)
        return self._result()

    def _failed(self, failure: Drop) -> Done:
        return Done(self.number, failure=failure)

    @abstractmethod
    def _result(self) -> Done:
        """The result, once the task has ended."""


class ScoringJob(Job):
    """A table's reward functions on one group. Plain ones run on the main thread, since some set alarms."""

    def __init__(self, request: ScoreGroup, rewards: Rewards, task: TableTask, renderer: Renderer) -> None:
        async def main() -> tuple[list[Episode], dict[str, float]]:
            current_scoring.set(self)
            texts = [renderer.text(ids, task) for ids in request.token_ids]
            state = TrainerState(request.version, request.max_steps)
            return await rewards.score(Replies(task.example, texts, request.token_ids, state, request.trajectories))

        super().__init__(request.job, main())

    def _result(self) -> Done:
        if self.running.cancelled():
            return self._failed(Drop("error", "a reward function was cancelled"))
        episodes, metrics = self.running.result()
        episodes = [replace(each, extra=_extra(each.extra)) for each in episodes]
        episodes = [each.drop(_drop("error", each.dropped.detail)) if each.dropped else each for each in episodes]
        return Done(self.number, episodes, {sendable(name): value for name, value in metrics.items()})


@dataclass
class _TraceCalls:
    """The model calls of one trace. A retry makes a new trace, so it starts with a clean record."""

    answered: list[int] = field(default_factory=list)
    malformed_tool_calls: int = 0
    failure: Drop | None = None  # of the latest
    log: MessageLog = field(default_factory=MessageLog)


class EpisodeJob(Job, Client):
    """One run of a task in its environment. It is also the client through which verifiers calls the policy."""

    def __init__(
        self, request: RunEpisode, env: vf.Env, task: vf.Task, renderer: Renderer, seq_len: int, call_model: CallModel
    ) -> None:
        async def main() -> vf.Episode:
            current_client.set(self)
            current_task.set(task)
            context = vf.ModelContext("policy", POLICY_CLIENT)
            return await run_episode_with_retry(lambda: env.run_episode(task, context), env.config.retries)

        super().__init__(request.job, main())
        self._task, self._renderer, self._call_model = task, renderer, call_model
        self._seq_len, self._max_tokens = seq_len, request.max_tokens
        self._traces: dict[str, _TraceCalls] = defaultdict(_TraceCalls)
        self._latest: vf.Trace | None = None  # to call the model
        self._calls = 0
        self._fatal: UserError | None = None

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
        self._open_calls += 1
        try:
            if not isinstance(dialect, ChatDialect):
                raise UserError(f"The harness speaks {dialect.name}, and training needs chat completions.")
            asked = read_request(body, sampling.max_tokens or self._max_tokens)
            return await self._take_turn(turn, body.get("tools"), asked)
        except UserError as error:
            self._fatal = error
            self.running.cancel()
            raise ProviderError(str(error), status_code=400) from error
        finally:
            self._open_calls -= 1
            self._restart_clock()

    async def _take_turn(self, turn: PendingTurn, tools: list[Any] | None, asked: Asked) -> vf.Response:
        calls, self._latest = self._traces[turn.trace.id], turn.trace
        calls.log.add_prompt(turn.prompt)
        try:
            # verifiers' request has no place for a row's tools, variables or `developer` role.
            is_bare_row = isinstance(self._task, TableTask) and not self._task.agent
            of_row = self._renderer.first_prompt(self._task) if is_bare_row else None
            prompt_ids = of_row or self._renderer.prompt(turn, tools)
        except TooLarge as error:
            raise self._too_long(turn, str(error)) from None
        if (room := self._seq_len - len(prompt_ids)) <= 0:
            raise self._too_long(turn, f"a prompt has {len(prompt_ids)} tokens, and `seq_len` is {self._seq_len}")
        self._calls += 1
        after = calls.answered[-1] if calls.answered else 0
        call = Call(self._calls, prompt_ids, min(asked.max_tokens, room), asked.stop, after, asked.constraints)
        try:
            completion = await self._call_model(call)
        except RequestFailed as error:
            calls.failure = _drop("error", str(error))
            raise ProviderError(str(error), status_code=400) from error
        calls.answered.append(call.number)
        calls.failure = None
        response, malformed = self._renderer.response(turn, prompt_ids, completion, "policy", asked.stop)
        calls.malformed_tool_calls += len(malformed) if turn.tools else 0
        calls.log.add(response.message, malformed)
        return response

    def _too_long(self, turn: PendingTurn, detail: str) -> ProviderError:
        """End the episode here. Its turns so far are scored, and with none it is dropped."""
        turn.trace.stop("max_total_tokens")
        if not (calls := self._traces[turn.trace.id]).answered:
            calls.failure = Drop("too_long", detail)
        return ProviderError(detail, status_code=400)

    def _result(self) -> Done:
        if self._fatal is not None:  # to verifiers it was only a failed call
            raise self._fatal
        if self.running.cancelled():
            return self._failed(Drop("error", "its environment was cancelled"))
        result: vf.Episode = self.running.result()
        if failure := self._failure(result):
            return self._failed(failure)
        if trained := [trace for trace in result.traces if trace.agent.trainable and self._traces[trace.id].answered]:
            return Done(self.number, [self._episode(trace, _unusable(trace)) for trace in trained])
        return self._failed(Drop("error", "no trainable agent called the model"))

    def _failure(self, result: vf.Episode) -> Drop | None:
        """Why none of its agents' episodes can be used, if that is so."""
        failures = [failure for trace in result.traces if (failure := self._traces[trace.id].failure)]
        any_answered = any(self._traces[trace.id].answered for trace in result.traces)
        if failures := [failure for failure in failures if failure.reason == "error" or not any_answered]:
            return failures[0]
        if result.is_timeout or any(t.stop_condition in ("finalize_timeout", "scoring_timeout") for t in result.traces):
            return Drop("timeout", "it passed one of its environment's own timeouts before it was scored")
        if not result.ok:
            errors = [*result.errors, *(error for trace in result.traces for error in trace.errors)]
            return _drop("error", errors[-1].message if errors else "the environment failed")
        return None

    def _failed(self, failure: Drop) -> Done:
        if self._latest is None:
            return super()._failed(failure)
        return Done(self.number, [self._episode(self._latest, failure)])

    def _episode(self, trace: vf.Trace, dropped: Drop | None) -> Episode:
        calls = self._traces[trace.id]
        return Episode(
            agent=trace.agent.name or "agent",
            messages=calls.log.messages,
            calls=calls.answered,
            out_of_tokens=trace.stop_condition in TOKEN_LIMITS,
            malformed_tool_calls=calls.malformed_tool_calls,
            rewards={sendable(str(name)): reward and float(reward.score) for name, reward in trace.rewards.items()},
            reward=None if dropped else _reward(trace),
            extra=_logged(trace),
            dropped=dropped,
        )


def _logged(trace: vf.Trace) -> dict[str, Any]:
    """What its code has left in `trace.info`, where each of verifiers' judges comes down to its last reply."""
    calls = trace.info.get("judge_calls", [])
    verdicts = {f"judge {call['name']}": call["response"]["message"]["content"] for call in calls}
    return _extra({key: value for key, value in trace.info.items() if key != "judge_calls"} | verdicts)


def _extra(logged: Mapping[Any, Any]) -> dict[str, str]:
    return {sendable(str(name)): sendable(as_text(value)) for name, value in logged.items() if value is not None}


def _unusable(trace: vf.Trace) -> Drop | None:
    if trace.is_dropped:
        return _drop("by_env", str(trace.dropped))
    return None if math.isfinite(trace.reward) else Drop("error", "its reward is not finite")


def _reward(trace: vf.Trace) -> float | None:
    """Its total, or None where verifiers would sum missing rewards to 0. One of weight 0 is only logged."""
    rewards = list(trace.rewards.values())
    if (not rewards or None in rewards) and not any(reward and reward.weight for reward in rewards):
        return None
    return float(trace.reward)
