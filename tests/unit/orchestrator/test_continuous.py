"""The continuous mode's schedule, on a clock that jumps to the next timer."""

import asyncio
import itertools
import random
import selectors
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest
from pydantic import ValidationError

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.batching import Batcher, has_signal
from prime_rl.orchestrator.groups import Group, total_size
from prime_rl.orchestrator.schedulers import make_scheduler
from tests.unit.orchestrator.scripted import SOURCE, dropped, episode, fill_step, run_group_by, turn

EPISODE = {
    (reward, version): episode(reward, turn([1], [2], version)) for reward in (0, 1) for version in range(-9, 61)
}


class Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout
        return []

    def loop(self):
        loop = asyncio.SelectorEventLoop(self)
        loop.time = lambda: self.now
        return loop


def settings(max_inflight=16, mode="continuous", **keys):
    concurrency = {"mode": mode, "max_inflight": max_inflight}
    return OrchestratorConfig(**{"batch_size": 8, "group_size": 2, **keys}, concurrency=concurrency)


def long_tail(group, member):
    return random.Random(f"{group.number} {member}").lognormvariate(0, 1)


@dataclass
class Simulation:
    """The orchestrator's loop, with a trainer that takes `train_s` a step."""

    config: OrchestratorConfig
    duration: object = long_tail
    result: object = lambda group, member, version: EPISODE[member % 2, version]
    steps: int = 12
    train_s: float = 0.1
    sizes: tuple = (2,)
    batches: list = field(default_factory=list)
    started: int = 0
    version: int = 0
    in_flight: int = 0
    busy_s: float = 0

    def run(self):
        with asyncio.Runner(loop_factory=(clock := Clock()).loop) as runner:
            runner.run(self.main())
        self.time_s = clock.now
        return self

    def groups(self):
        for number, size in enumerate(itertools.cycle(self.sizes)):
            self.started += 1
            yield Group(replace(SOURCE, group_size=size), None, 0, {"source": number})

    async def run_member(self, group, member):
        version, self.in_flight = self.version, self.in_flight + 1
        assert self.in_flight <= self.config.concurrency.max_inflight
        await asyncio.sleep(duration := self.duration(group, member))
        self.in_flight, self.busy_s = self.in_flight - 1, self.busy_s + duration
        return [self.result(group, member, version)]

    async def main(self):
        config, now, published_at = self.config, asyncio.get_running_loop().time, [0]
        scheduler = make_scheduler(config, run_group_by(self.run_member, config), self.groups(), self.steps)
        try:
            for step in range(1, self.steps + 1):
                version = max(0, step - 1 - config.lag)
                await asyncio.sleep(published_at[version] - now())
                self.version, oldest = version, step - 1 - config.max_off_policy_steps
                self.batches.append(await fill_step(scheduler, Batcher(config, step), step, version, oldest))
                published_at.append(max(now(), published_at[-1]) + self.train_s)
        finally:
            await scheduler.close()
            assert len(asyncio.all_tasks()) == 1

    @property
    def taken(self):
        return [group.number for batch in self.batches for group in batch]

    @property
    def staleness(self):
        episodes = ((step, each) for step, batch in enumerate(self.batches) for g in batch for each in g.kept)
        return [step - each.policy_version for step, each in episodes]


@pytest.mark.parametrize("seed", range(40))
def test_each_group_is_taken_once_within_the_bound_and_batches_keep_their_size(seed):
    rng = random.Random(seed)
    lag, sizes, refill = rng.randint(0, 2), rng.choice([(2,), (4,), (2, 6, 3), (12, 2)]), rng.random() < 0.3
    limits = {"async_level": lag, "max_off_policy_steps": lag + rng.randint(1, 4), "refill": refill}
    config = settings(rng.choice([1, 5, 16, 200]), **limits)
    simulated = Simulation(
        config,
        duration=lambda group, member: rng.paretovariate(0.8),
        result=lambda group, member, version: EPISODE[member % 2 * (not refill or group.number % 3 > 0), version],
        steps=rng.randint(1, 14),
        train_s=rng.choice([0, 3, 100]),
        sizes=sizes,
    ).run()
    assert sorted(simulated.taken) == list(range(simulated.started))
    assert not any(group.drops for batch in simulated.batches for group in batch)
    assert lag >= simulated.staleness[0] >= 0 and max(simulated.staleness) <= config.max_off_policy_steps
    for batch in simulated.batches:
        assert 8 <= total_size(filter(has_signal, batch)) < 8 + max(sizes)


def test_a_slow_group_is_passed_over_until_its_last_step_which_waits_for_it():
    simulated = Simulation(settings(max_off_policy_steps=4), lambda group, _: 1 if group.number else 1000).run()
    assert [group.number for group in simulated.batches[4]] == [0, 17, 18, 19]
    assert max(simulated.staleness) == 4


def test_more_slow_groups_than_their_last_step_can_hold_are_waited_for_sooner():
    simulated = Simulation(settings(max_off_policy_steps=4), lambda group, _: 1000 if group.number < 6 else 1).run()
    assert [sum(group.number < 6 for group in batch) for batch in simulated.batches[:5]] == [0, 0, 0, 4, 2]


def test_the_servers_stay_full_where_a_step_would_wait_for_its_slowest():
    continuous, repeatable = (
        Simulation(settings(16, mode, batch_size=16), steps=60).run() for mode in ("continuous", "repeatable")
    )
    assert sorted(continuous.taken) == repeatable.taken
    assert continuous.busy_s / continuous.time_s / 16 > 0.8
    assert repeatable.busy_s / repeatable.time_s / 16 < 0.3


def test_rollouts_do_not_pile_up_to_the_bound_behind_a_slow_trainer():
    simulated = Simulation(settings(8, max_off_policy_steps=20), train_s=1000, steps=30).run()
    assert max(simulated.staleness) <= 4


def test_a_token_that_is_older_than_the_servers_should_hold_is_never_trained_on():
    def result(group, member, version):
        return EPISODE[member, -9 if group.number == 1 else version]

    simulated = Simulation(settings(), lambda *_: 1, result, steps=1).run()
    assert [group.is_stale for group in simulated.batches[0]] == [False, True, False, False]


@pytest.mark.parametrize("max_inflight", [1, 200])
@pytest.mark.parametrize("failing", [2, 3])
def test_failures_count_as_in_the_repeatable_mode_though_they_end_first(max_inflight, failing):
    def fails(group):
        return group.number % 4 < failing

    def result(group, member, version):
        return dropped("error", "it broke") if fails(group) else EPISODE[member, version]

    simulation = Simulation(settings(max_inflight), lambda group, _: 0.01 if fails(group) else 1, result)
    if failing > 2:
        with pytest.raises(UserError, match=r"max_failed_fraction.*it broke"):
            simulation.run()
    else:
        failed = Counter(bool(group.drops) for batch in simulation.run().batches for group in batch)
        assert failed[True] >= 24 and sorted(simulation.taken) == list(range(simulation.started))


@pytest.mark.parametrize("refill", [False, True])
@pytest.mark.parametrize("max_inflight", [64, 200])
def test_groups_without_signal_that_end_first_do_not_use_up_the_top_ups(max_inflight, refill):
    def is_hard(group):
        return group.number % 4 == 0  # so each step of the repeatable mode has signal

    def result(group, member, version):
        return EPISODE[member * is_hard(group), version]

    config = settings(max_inflight, refill=refill)
    simulated = Simulation(config, lambda group, _: 100 if is_hard(group) else 1, result).run()
    assert all(any(map(is_hard, batch)) for batch in simulated.batches)
    assert sorted(simulated.taken) == list(range(simulated.started))


def test_a_source_that_runs_dry_between_steps_stops_the_run_with_its_cause():
    class Dry(Simulation):
        def groups(self):
            yield from itertools.islice(super().groups(), 10)
            raise UserError("no tasks left")

    with pytest.raises(UserError, match="no tasks left"):
        Dry(settings(), train_s=100).run()


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"concurrency": {"mode": "continuous", "spare_groups": 1}}, "unset concurrency.spare_groups"),
        ({"concurrency": {"mode": "continuous"}, "max_off_policy_steps": 1}, r"\(1\) must be above async_level \(1\)"),
    ],
)
def test_settings_that_defeat_the_mode_are_refused(keys, complaint):
    with pytest.raises(ValidationError, match=complaint):
        OrchestratorConfig(**keys)
