import asyncio
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sampling import UNREPLAYABLE_KEYS
from prime_rl.errors import UserError
from prime_rl.orchestrator.batching import Batcher, add_advantages, batch_rollouts
from prime_rl.orchestrator.client.generation import server_sent_events
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.orchestrator.schedulers import RepeatableScheduler
from prime_rl.orchestrator.workers.requests import Asked, read_request
from tests.unit.orchestrator.scripted import (
    CONFIG,
    SOURCE,
    dropped,
    endless_groups,
    episode,
    fill_step,
    run_group_by,
    turn,
)


def batch_of(*episodes, source=SOURCE):
    add_advantages(group := Group(source, None, 0, {}, list(episodes)))
    return batch_rollouts([group])


def rollouts_of(*turns):
    return batch_of(episode(1, *turns), episode(0))[:-1]


def test_equal_rewards_have_no_signal_even_if_their_mean_is_inexact():
    assert batch_of(*[episode(0.1)] * 3) == []


def test_each_agent_is_measured_against_its_own_kind():
    batch = batch_of(episode(1, agent="x"), episode(10, agent="y"), episode(0, agent="x"), episode(14, agent="y"))
    assert {rollout.reward: rollout.advantage for rollout in batch} == {1: 0.5, 0: -0.5, 10: -2, 14: 2}
    assert len({rollout.episode for rollout in batch}) == 4


def test_a_reply_that_the_template_strips_hides_none_of_the_next_prompt():
    source = Source("source", 1, None, advantage=lambda outcomes: [outcome.input_tokens for outcome in outcomes])
    episodes = [episode(0, turn([1] * 10, [2] * thinking), turn([1] * 10 + [3] * 105, [4])) for thinking in (5, 200)]
    assert {r.advantage for r in batch_of(*episodes, source=source)} == {115}


def collect(config, run_member, oldest_version=0, spare=0, batcher=None):
    async def main():
        scheduler = RepeatableScheduler(config, run_group_by(run_member), endless_groups(), spare)
        try:
            return await fill_step(scheduler, batcher or Batcher(config, 1), oldest_version=oldest_version)
        finally:
            await scheduler.close()

    return asyncio.run(main())


@pytest.mark.parametrize("spare", [0, 2])
def test_a_group_that_turns_out_too_old_is_replaced_and_never_trained_on(spare):
    async def run_member(group, member):
        return [episode(member, turn([1], [2], version=3 if (group.number, member) in [(0, 1), (2, 0)] else 4))]

    groups = collect(CONFIG, run_member, oldest_version=4, spare=spare)
    assert [group.number for group in groups if group.is_stale] == [0, 2]
    assert [(e.dropped.reason, e.reward, e.policy_version) for e in groups[0].episodes] == [
        ("stale", None, n) for n in (4, 3)
    ]
    assert [(r.group, r.policy_version) for r in batch_rollouts(groups)] == [(1, 4)] * 2 + [(3, 4)] * 2


@pytest.mark.parametrize(("max_top_ups", "sampled", "trained"), [(9, 6, 4), (1, 4, 2)])
def test_a_refill_samples_no_more_than_it_needs_or_may(max_top_ups, sampled, trained):
    async def run_member(group, member):
        return [episode(member * (group.number % 3 == 2))]

    config = CONFIG.model_copy(update={"refill": True, "max_top_ups": max_top_ups})
    groups = collect(config, run_member)
    assert (len(groups), len(batch_rollouts(groups))) == (sampled, trained)


def test_groups_whose_prompts_are_too_long_are_replaced_so_that_the_batch_is_whole():
    async def run_member(group, member):
        return [dropped("too_long") if group.number % 3 else episode(member)]

    assert [rollout.group for rollout in batch_rollouts(collect(CONFIG, run_member))] == [0, 0, 3, 3]


@pytest.mark.parametrize(("reward", "finishes"), [(1, True), (0.4, False), (0, False)])
def test_a_step_without_signal_is_the_last_if_rewards_have_risen_and_an_error_otherwise(reward, finishes):
    async def run_member(group, member):
        return [episode(reward)]

    batcher = Batcher(CONFIG, 24, first_reward=0.4)
    if not finishes:
        with pytest.raises(UserError, match="Step 24 has nothing to learn from"):
            collect(CONFIG, run_member, batcher=batcher)
        return
    groups = collect(CONFIG, run_member, batcher=batcher)
    assert len(groups) == 20 and [rollout.advantage for rollout in batch_rollouts(groups)] == [0, 0]
    assert batcher.early_finish.endswith("risen from 0.4 to 1")

    groups[1].source, groups[1].episodes = replace(groups[1].source, name="hard"), [episode(0)] * 2
    batcher._finish(groups)
    assert "though every reward of hard was 0" in batcher.early_finish


@pytest.mark.parametrize(
    "body",
    [
        {"presence_penalty": 0.1},
        {"repetition_penalty": 1.2},
        {"logit_bias": {"5": 1}},
        {"response_format": {"type": "yaml"}},
        {"n": 2},
        {"tool_choice": "required"},
        {"max_tokens": 0},
        {"stop": [""]},
    ],
    ids=str,
)
def test_a_harness_setting_that_cannot_be_followed_is_refused_by_name(body):
    with pytest.raises(UserError, match=next(iter(body))):
        read_request(body, 10)


def test_of_two_token_limits_the_wrong_one_is_quoted():
    with pytest.raises(UserError, match="and is -1"):
        read_request({"max_tokens": 5, "max_completion_tokens": -1}, 10)


def test_a_harness_cannot_raise_the_token_limit():
    assert read_request({"max_completion_tokens": 99, "stop": "\n", "n": 1}, 10) == Asked(10, ("\n",), {})


@pytest.mark.parametrize(
    ("own", "complaint"),
    [
        ({"sampling": {"top_p": 1}}, "only one of the sources 'a' and 'b' has replay"),
        ({"sampling": {"top_pp": 0.5}}, "the source 'b': sampling.top_pp"),
        ({"sampling": {"logit_bias": {}}}, "logit_bias can't be replayed"),
        ({"group_size": 1}, "at least 2"),
    ],
)
def test_a_sources_own_settings_are_checked(own, complaint):
    sources = [{"name": name, "env": {"taskset": {"id": "x"}}} for name in "ab"]
    with pytest.raises(ValidationError, match=complaint):
        OrchestratorConfig(train={"sampling": {"top_p": 0.9}, "source": [sources[0], sources[1] | own]})


def test_turns_join_into_one_rollout_as_old_as_its_oldest_token():
    (rollout,) = rollouts_of(turn([1, 2], [3, 4], version=4), turn([1, 2, 3, 4, 5], [6], version=5))
    assert rollout.token_ids.tolist() == [1, 2, 3, 4, 5, 6]
    assert rollout.sampled.tolist() == [False, False, True, True, False, True]
    assert rollout.logprobs.tolist() == [-3, -4, -6]
    assert rollout.masks.to_lists() == [[0, 3], [0, 4], [0, 6]]
    assert rollout.policy_version == 4


def test_a_rewritten_history_starts_a_new_sequence():
    first, second = rollouts_of(turn([1, 2], [3, 4]), turn([1, 2, 34, 5], [6]))
    assert (first.token_ids[first.sampled].tolist(), second.token_ids[second.sampled].tolist()) == ([3, 4], [6])
    assert first.advantage == second.advantage == 0.5


def test_each_sequence_of_an_episode_gets_the_advantages_of_its_own_tokens():
    turns = turn([1, 2], [3, 4]), turn([1, 2, 3, 4, 5], [6]), turn([1, 9], [7, 8])
    by_token = episode(1, *turns, advantage=2.0, token_advantages=np.float32([0, 1, 2, 3, 4]))
    first, second = batch_rollouts([Group(SOURCE, None, 0, {}, [by_token])])
    assert (first.token_advantages.tolist(), second.token_advantages.tolist()) == ([0, 1, 2], [3, 4])
    assert first.advantage == second.advantage == 2


def test_an_error_in_one_member_ends_the_step_without_waiting_for_the_rest():
    async def run_member(group, member):
        if (group.number, member) == (1, 1):
            raise UserError("a bad reply")
        await asyncio.Event().wait()

    with pytest.raises(UserError, match="a bad reply"):
        collect(CONFIG, run_member)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_events_are_the_same_however_the_stream_is_split(size):
    stream = b': alive\n\ndata: {"a":1}\n\ndata: {"b":2}\n\ndata: [DONE]\n\n'

    async def blocks():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    async def read():
        return [event async for event in server_sent_events(blocks())]

    assert asyncio.run(read()) == [b'{"a":1}', b'{"b":2}']


@pytest.mark.parametrize("key", UNREPLAYABLE_KEYS)
def test_sampling_that_cannot_be_replayed_is_refused_by_name(key):
    with pytest.raises(ValidationError, match=f"{key} can't be replayed"):
        OrchestratorConfig(train={"sampling": {"top_p": 0.9, key: 1}})
