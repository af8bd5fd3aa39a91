"""Groups whose episodes a test writes, run by the real runner and schedulers."""

import itertools

import numpy as np

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.masks import SamplingMasks
from prime_rl.orchestrator.batching import add_advantages
from prime_rl.orchestrator.groups import Group, Source
from prime_rl.orchestrator.runner import GroupRunner
from prime_rl.rollouts.episodes import Completion, Drop, Episode, Turn

CONFIG = OrchestratorConfig(batch_size=4, group_size=2)
SOURCE = Source("source", 1, None, group_size=2)


def turn(prompt, tokens, version=0):
    masks = SamplingMasks.from_lists([[0, token] for token in tokens], 100)
    completion = Completion(np.int32(tokens), -np.float32(tokens), masks, False, version)
    return Turn(np.int32(prompt), completion, 0.0)


def episode(reward, *turns, **fields):
    return Episode(reward=reward, turns=list(turns) or [turn([1], [2])], **fields)


def dropped(reason, detail="", **fields):
    return Episode(dropped=Drop(reason, detail), **fields)


def endless_groups(source=SOURCE, task=None):
    return (Group(source, task, 0, {"source": number}) for number in itertools.count())


def run_group_by(run_member, config=CONFIG):
    """`run_member(group, member)` returns episodes that already have their rewards."""
    runner = GroupRunner(None, None, None, {}, config.concurrency.max_inflight)
    runner.run_member = run_member
    return runner.sample


async def fill_step(scheduler, batcher, step=1, version=0, oldest_version=0):
    await scheduler.begin_step(step, version, oldest_version)
    while episodes := batcher.wanted(scheduler.taken):
        for group in await scheduler.take(episodes):
            add_advantages(group)
    return scheduler.taken
