"""Playing an episode: its environment runs in a worker, and its model calls go from here to the servers."""

import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from prime_rl.orchestrator.environments.conversation import opening_of
from prime_rl.orchestrator.environments.messages import Call, CallModel, Result
from prime_rl.orchestrator.environments.tasks import derive_seed, is_scored_in_groups, place_of, prompt_of
from prime_rl.orchestrator.environments.workers import Workers
from prime_rl.orchestrator.groups import Dropped, Episode, Group
from prime_rl.orchestrator.routes import rows_held, with_whole_routes
from prime_rl.orchestrator.servers.generation import Request, RequestFailed
from prime_rl.orchestrator.servers.pool import ServerPool
from prime_rl.rollouts.turns import Completion, Turn

PlayTask = Callable[[Group, CallModel], Awaitable[Result]]  # as `Workers.play`


async def play_episode(
    play_task: PlayTask, pool: ServerPool, stop_token_ids: list[int], group: Group, member: int
) -> list[Episode | Dropped]:
    """One play of the group's task: an episode for each agent that is trained, or why there is none."""
    source, requests = group.source, itertools.count(1)
    turns: dict[int, Turn] = {}
    follows: dict[int, int] = {}
    group.opening = group.opening or opening_of(group.task)

    async def call_model(call: Call) -> Completion:
        if group.first_version is None:
            group.first_version = pool.version
        request = Request(
            name=f"{group.name}-{member}-{next(requests)}",
            prompt_ids=call.prompt_ids,
            stop_token_ids=stop_token_ids,
            max_tokens=call.max_tokens,
            sampling=source.sampling,
            seed=derive_seed(group.seed, member, call.number),
            stop=call.stop,
            routes_from=rows_held(turns.get(call.after), call.prompt_ids) if source.sampling.wants_routes else 0,
        )
        started = time.perf_counter()
        try:
            completion = await pool.generate(request, group.affinity)
        except RequestFailed as error:
            raise RequestFailed(f"request {request.name} failed: {error}") from error
        turns[call.number] = Turn(np.array(call.prompt_ids, np.int32), completion, time.perf_counter() - started)
        follows.pop(call.number, None)  # from an earlier play, whose worker was lost
        if request.routes_from:
            follows[call.number] = call.after
        return completion

    result = await play_task(group, call_model)
    whole = with_whole_routes(turns, follows)
    episodes = [
        Episode(
            source.name,
            scored.agent,
            prompt_of(group.task),
            math.nan if is_scored_in_groups(group.task) else scored.reward,
            [whole[number] for number in scored.calls],
            scored.out_of_tokens,
            scored.malformed_tool_calls,
            scored.messages,
            scored.rewards,
        )
        for scored in result.scored
    ]
    usable = map(_with_reward, episodes) if source.algo.uses_rewards else episodes
    return [*usable, *(_completed(dropped, list(turns.values())) for dropped in result.dropped)]


def _with_reward(episode: Episode) -> Episode | Dropped:
    if episode.reward is not None:
        return episode
    missing = " and ".join(name for name, reward in episode.rewards.items() if reward is None)
    return episode.dropped("no_reward", f"{missing or 'its environment'} gave no reward")


def _completed(dropped: Dropped, turns: list[Turn]) -> Dropped:
    """With what is known here, which outlasts a worker that was lost."""
    if not turns:
        return dropped
    finish_reason = "length" if turns[-1].completion.cut_short else "stop"
    return replace(dropped, finish_reason=finish_reason, policy_version=min(t.completion.policy_version for t in turns))


async def score_group(workers: Workers, group: Group) -> None:
    """Give its episodes the rewards that need the whole group. A verifiers environment has none."""
    if not is_scored_in_groups(group.task) or not (episodes := group.episodes):
        return
    replies = [episode.turns[-1].completion.token_ids.tolist() for episode in episodes]
    version = min(episode.policy_version for episode in episodes)
    result = await workers.score(group, replies, version)
    group.episodes, place = [], place_of(group.task)
    if result.scores is None:
        (lost,) = result.dropped
        group.drops += [
            episode.dropped(lost.reason, f"in the rewards of {place}, {lost.detail}") for episode in episodes
        ]
        return
    group.metrics = result.scores.metrics
    for episode, score in zip(episodes, result.scores.each, strict=True):
        episode = replace(episode, rewards=score.parts)
        if score.fault:
            group.drops.append(episode.dropped("error", score.fault))
        elif score.total is None and group.source.algo.uses_rewards:
            group.drops.append(episode.dropped("no_reward", f"every reward with a weight was None for {place}"))
        else:
            group.episodes.append(replace(episode, reward=score.total))
