"""Running a group. Its environment and rewards run in a worker, and its model calls go from here to the servers."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from itertools import accumulate

import numpy as np

from prime_rl.configs.sampling import NEEDS_DRAWS, NEEDS_REPLAY, SamplingConfig
from prime_rl.errors import UserError
from prime_rl.models.tokenizer import Tokenizer
from prime_rl.orchestrator.client.client import InferenceClient
from prime_rl.orchestrator.client.generation import Request, RequestFailed
from prime_rl.orchestrator.client.teacher import TeacherServer
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.orchestrator.process import ROLE
from prime_rl.orchestrator.schedulers import OnMemberEnd
from prime_rl.orchestrator.task_stream import derive_seed, is_row, place_of
from prime_rl.orchestrator.workers.pool import Workers
from prime_rl.orchestrator.workers.protocol import Call
from prime_rl.orchestrator.workers.rendering import Renderer, opening_of
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.episodes import Completion, Drop, Episode, Turn
from prime_rl.rollouts.fields import Fields
from prime_rl.run.run import Run, waiting

ROUTES = "routed_experts"


class GroupRunner:
    """Runs the groups of training and of evals, with at most `max_inflight` of their members at once."""

    def __init__(
        self,
        client: InferenceClient,
        workers: Workers,
        renderer: Renderer,
        teachers: Mapping[str, TeacherServer],
        max_inflight: int,
        takes_dense_mass: bool = False,
    ) -> None:
        self._client, self._workers, self._renderer, self._teachers = client, workers, renderer, teachers
        self._slots, self._takes_dense_mass = asyncio.Semaphore(max_inflight), takes_dense_mass

    async def sample(self, group: Group, on_member_end: OnMemberEnd) -> None:
        """Run each member of the group. An environment's episodes come back with rewards, and a table's without."""

        async def run(member: int) -> list[Episode]:
            async with self._slots:
                episodes = await self.run_member(group, member)
            group.episodes += episodes  # at once, for the transcripts of a group that is cut short
            on_member_end(episodes)
            return episodes

        async with asyncio.TaskGroup() as tasks:
            members = [tasks.create_task(run(member)) for member in range(group.size)]
        group.episodes = [episode for member in members for episode in member.result()]  # no timing decides this order

    async def run_member(self, group: Group, member: int) -> list[Episode]:
        """Run the group's task once, and return an episode for each agent that is trained."""
        sampling, requests = group.source.sampling, itertools.count(1)
        turns: dict[int, Turn] = {}  # by the number of the call
        follows: dict[int, int] = {}  # for a turn that lacks its first routes, the turn that has them
        group.opening = group.opening or opening_of(group.task)

        async def call_model(call: Call) -> Completion:
            if call.constraints and not group.in_eval:
                self._require_replayable(min(call.constraints), sampling)
            if group.first_version is None:
                group.first_version = self._client.version
            request = Request(
                name=f"{group.name}-{member}-{next(requests)}",
                prompt_ids=call.prompt_ids,
                stop_token_ids=self._renderer.stop_token_ids,
                max_tokens=call.max_tokens,
                sampling=sampling,
                seed=derive_seed(group.seed, member, call.number),
                stop=call.stop,
                constraints=call.constraints,
                routes_from=_known_routes(turns.get(call.after), call.prompt_ids) if sampling.wants_routes else 0,
            )
            started = time.perf_counter()
            try:
                completion = await self._client.generate(request, group.affinity)
            except RequestFailed as error:
                raise RequestFailed(f"request {request.name} failed: {error}") from error
            turns[call.number] = Turn(np.array(call.prompt_ids, np.int32), completion, time.perf_counter() - started)
            follows.pop(call.number, None)  # from an earlier try, whose worker was lost
            if request.routes_from:
                follows[call.number] = call.after
            return completion

        done = await self._workers.run_episode(group, call_model)
        if done.failure:  # no model call was made, or the conversation was lost with its worker
            texts = (self._renderer.text(turn.completion.token_ids.tolist()) for turn in turns.values())
            replies = [{"role": "assistant", "content": text} for text in texts]
            return [Episode(messages=[*group.opening, *replies], turns=list(turns.values()), dropped=done.failure)]
        whole = _with_whole_routes(turns, follows)
        return [replace(episode, turns=[whole[number] for number in episode.calls]) for episode in done.episodes]

    def _require_replayable(self, key: str, sampling: SamplingConfig) -> None:
        if not sampling.replays:
            advice = "Set `top_p` or `top_k` under `orchestrator.train.sampling`, and leave replay on"
            raise UserError(f"The harness's `{key}` {NEEDS_REPLAY}. {advice}.")
        if self._takes_dense_mass:
            raise UserError(f"The harness's `{key}` {NEEDS_DRAWS}.")

    async def score(self, group: Group) -> None:
        """Call a table's reward functions on the whole group. Then drop each episode that lacks a reward it needs."""
        place = place_of(group.task)
        if is_row(group.task) and (episodes := group.kept):
            done = await self._workers.score(group, episodes)
            group.metrics, scores = done.metrics, done.episodes
            if failure := done.failure:
                failure = replace(failure, detail=f"in the rewards of {place}, {failure.detail}")
                scores = [Episode(dropped=failure)] * len(episodes)
            group.episodes = [episode for episode in group.episodes if episode.dropped] + [
                _with_score(episode, score) for episode, score in zip(episodes, scores, strict=True)
            ]
        if group.source.algo.uses_rewards:
            group.episodes = [_unless_unrewarded(episode, place) for episode in group.episodes]

    async def add_teacher_logprobs(self, group: Group) -> None:
        """Have the source's served teacher, if it has one, score each episode."""
        if group.in_eval or (teacher := self._teachers.get(group.source.name)) is None:
            return
        rollouts = [[] if episode.dropped else group.rollouts(episode) for episode in group.episodes]
        scored = iter(await teacher.score(list(itertools.chain.from_iterable(rollouts))))
        group.episodes = [
            replace(episode, teacher_fields=[_added_fields(rollout, next(scored)) for rollout in own])
            for episode, own in zip(group.episodes, rollouts, strict=True)
        ]


def _with_score(episode: Episode, score: Episode) -> Episode:
    """What the reward functions gave adds to what its agent returned."""
    totals = [each.reward for each in (episode, score) if each.reward is not None]
    reward = sum(totals) if totals and not score.dropped else None
    rewards, extra = episode.rewards | score.rewards, episode.extra | score.extra
    return replace(episode, rewards=rewards, reward=reward, extra=extra, dropped=score.dropped)


def _known_routes(earlier: Turn | None, prompt_ids: list[int]) -> int:
    """How many of the prompt's first tokens have their routes from `earlier`: none, if it rewrites that history.

    The reply leaves those out. Each prompt repeats the history, so routes would grow with the square of its length.
    """
    if earlier is None:
        return 0
    history = [*earlier.prompt_ids.tolist(), *earlier.completion.token_ids.tolist()]
    return len(history) - 1 if prompt_ids[: len(history)] == history else 0


def _with_whole_routes(turns: Mapping[int, Turn], follows: Mapping[int, int]) -> dict[int, Turn]:
    """The turns with all their routes. `follows` names the turn before each that lacks some. They share one array."""
    whole = dict(turns)
    for last in follows.keys() - follows.values():
        chain = [last]
        while chain[0] in follows:
            chain.insert(0, follows[chain[0]])
        parts = [turns[number].completion.fields[ROUTES] for number in chain]
        rows = np.concatenate(parts)
        for number, end in zip(chain, accumulate(map(len, parts)), strict=True):
            completion = turns[number].completion
            completion = replace(completion, fields={**completion.fields, ROUTES: rows[:end]})
            whole[number] = replace(turns[number], completion=completion)
    return whole


def _added_fields(before: Rollout, after: Rollout) -> Fields:
    return {name: values for name, values in after.fields.items() if name not in before.fields}


def _unless_unrewarded(episode: Episode, place: str) -> Episode:
    if episode.dropped or episode.reward is not None:
        return episode
    missing = " and ".join(name for name, reward in episode.rewards.items() if reward is None)
    scorer = missing or ("its agent" if place else "its environment")
    return episode.drop(Drop("no_reward", f"{scorer} gave no reward{place and f' for {place}'}"))


@asynccontextmanager
async def served_teachers(
    sources: Sequence[Source], tokenizer: Tokenizer, run: Run, timeout_s: float
) -> AsyncIterator[dict[str, TeacherServer]]:
    """Connect to each source's served teacher, and check it. Sources with the same teacher share its connection."""
    async with AsyncExitStack() as held:
        by_source, by_settings = {}, {}
        for source in sources:
            if (teacher := source.algo.teacher) is None or teacher.base_url is None:
                continue
            if (key := teacher.model_dump_json()) not in by_settings:
                connecting = TeacherServer.connect(
                    teacher.base_url,
                    tokenizer,
                    run.seq_len,
                    name=teacher.name,
                    api_key_var=teacher.api_key_var,
                    top_k=teacher.top_k,
                    timeout_s=timeout_s,
                )
                with waiting(run.folder, ROLE, f"the teacher of the source {source.name!r}"):
                    by_settings[key] = await held.enter_async_context(connecting)
            by_source[source.name] = by_settings[key]
        yield by_source
