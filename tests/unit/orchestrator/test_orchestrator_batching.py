import asyncio
import itertools

import numpy as np
import pytest
from pydantic import ValidationError

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sampling import UNREPLAYABLE_KEYS
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.orchestrator.batching import Batcher
from prime_rl.orchestrator.collecting import Collector
from prime_rl.orchestrator.environments.harness_settings import read_settings
from prime_rl.orchestrator.groups import Dropped, Episode, Group, Source, Turn
from prime_rl.orchestrator.servers.generation import Completion, server_sent_events

CONFIG = OrchestratorConfig(batch_size=4, group_size=2)
SOURCE = Source("source", 1, None, group_size=2)


def turn(prompt, tokens, version=0):
    masks = SamplingMasks.from_lists([[0, token] for token in tokens], 100)
    completion = Completion(np.int32(tokens), -np.float32(tokens), masks, False, version)
    return Turn(np.int32(prompt), completion, 0.0)


def episode(reward, *turns, agent="agent"):
    return Episode("source", agent, "", reward, list(turns) or [turn([1], [2])])


def group(*episodes, number=0):
    return Group(SOURCE, None, 0, {"source": number}, list(episodes))


def batch_of(*episodes):
    return Batcher(CONFIG, 1).rollouts([group(*episodes)])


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
    assert {r.advantage for r in Batcher(CONFIG, 1).rollouts([Group(source, None, 0, {}, episodes)])} == {115}


def collect(config, play, oldest_version=0, spare=0, batcher=None):
    async def main():
        collector = Collector(config, play, (group(number=number) for number in itertools.count()), spare)
        try:
            return await collector.play_rounds((batcher or Batcher(config, 1)).wanted, oldest_version)
        finally:
            await collector.close()

    return asyncio.run(main())


@pytest.mark.parametrize("spare", [0, 2])
def test_a_group_that_turns_out_too_old_is_replaced_and_never_trained_on(spare):
    async def play(group, member):
        return [episode(member, turn([1], [2], version=3 if (group.number, member) in [(0, 1), (2, 0)] else 4))]

    groups = collect(CONFIG, play, oldest_version=4, spare=spare)
    assert [group.number for group in groups if group.is_stale] == [0, 2]
    assert [(d.reason, d.finish_reason, d.policy_version) for d in groups[0].drops] == [
        ("stale", "stop", n) for n in (4, 3)
    ]
    assert [(r.group, r.policy_version) for r in Batcher(CONFIG, 1).rollouts(groups)] == [(1, 4)] * 2 + [(3, 4)] * 2


@pytest.mark.parametrize(("max_top_ups", "played", "trained"), [(9, 6, 4), (1, 4, 2)])
def test_a_refill_plays_no_more_than_it_needs_or_may(max_top_ups, played, trained):
    async def play(group, member):
        return [episode(member * (group.number % 3 == 2))]

    config = CONFIG.model_copy(update={"refill": True, "max_top_ups": max_top_ups})
    groups = collect(config, play)
    assert (len(groups), len(Batcher(config, 1).rollouts(groups))) == (played, trained)


def test_groups_whose_prompts_are_too_long_are_replaced_so_that_the_batch_is_whole():
    async def play(group, member):
        return [Dropped("too_long", "") if group.number % 3 else episode(member)]

    assert [rollout.group for rollout in Batcher(CONFIG, 1).rollouts(collect(CONFIG, play))] == [0, 0, 3, 3]


@pytest.mark.parametrize(("reward", "finishes"), [(1, True), (0.4, False), (0, False)])
def test_a_step_without_signal_is_the_last_if_rewards_have_risen_and_an_error_otherwise(reward, finishes):
    async def play(group, member):
        return [episode(reward)]

    batcher = Batcher(CONFIG, 24, first_reward=0.4)
    if not finishes:
        with pytest.raises(UserError, match="Step 24 has nothing to learn from"):
            collect(CONFIG, play, batcher=batcher)
        return
    groups = collect(CONFIG, play, batcher=batcher)
    assert len(groups) == 20 and [rollout.advantage for rollout in batcher.rollouts(groups)] == [0, 0]
    assert "risen from 0.4 to 1" in batcher.early_finish


@pytest.mark.parametrize(
    "body",
    [
        {"presence_penalty": 0.1},
        {"repetition_penalty": 1.2},
        {"logit_bias": {"5": 1}},
        {"response_format": {"type": "json_object"}},
        {"n": 2},
        {"tool_choice": "required"},
        {"max_tokens": 0},
        {"stop": [""]},
    ],
    ids=str,
)
def test_a_harness_setting_that_cannot_be_followed_is_refused_by_name(body):
    with pytest.raises(UserError, match=next(iter(body))):
        read_settings(body, 10)


def test_of_two_token_limits_the_wrong_one_is_quoted():
    with pytest.raises(UserError, match="and is -1"):
        read_settings({"max_tokens": 5, "max_completion_tokens": -1}, 10)


def test_a_harness_cannot_raise_the_token_limit():
    assert read_settings({"max_completion_tokens": 99, "stop": "\n", "n": 1}, 10) == (10, ("\n",))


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
