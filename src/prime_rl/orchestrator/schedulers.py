"""Which groups run when, and which step takes each."""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.groups import Group, describe_drops, total_size
from prime_rl.rollouts.episodes import Drop, Episode

OnMemberEnd = Callable[[Sequence[Episode]], None]  # given the episodes of that member of a group
RunGroup = Callable[[Group, OnMemberEnd], Awaitable[None]]

STALE = Drop("stale", "it began more than `orchestrator.max_off_policy_steps` steps ago")


class Scheduler(ABC):
    """Moves groups from `waiting` to `running` to `taken`, and stops the run if too many of their episodes fail."""

    def __init__(self, config: OrchestratorConfig, run_group: RunGroup, waiting: Iterator[Group]) -> None:
        self.waiting = waiting
        self.running: dict[Group, asyncio.Task[None]] = {}  # oldest first, until a step takes them
        self.finished: set[Group] = set()  # those of `running` that are sampled and scored
        self.taken: list[Group] = []  # by the current step
        self._config, self._run_group = config, run_group
        self._oldest_version, self._began = 0, time.perf_counter()
        self._error: Exception | None = None  # the first, which `take` raises
        self._changed = asyncio.Event()

    async def begin_step(self, step: int, version: int, oldest_version: int) -> None:
        """Begin a step while the servers hold `version`. A group with a token from before `oldest_version` is stale."""
        self.taken, self._oldest_version, self._began = [], oldest_version, time.perf_counter()

    @abstractmethod
    async def take(self, episodes: int) -> list[Group]:
        """Wait for finished groups with that many episodes, and add them to `taken`. Stale ones are dropped."""

    def metrics(self) -> dict[str, float]:
        """The metrics of the current step."""
        return {"time/collect": time.perf_counter() - self._began}

    async def close(self) -> None:
        await self._cancel(list(self.running))

    def _start_next(self) -> Group:
        group = next(self.waiting)
        self.running[group] = asyncio.create_task(self._run(group))
        return group

    async def _run(self, group: Group) -> None:
        counted = 0

        def on_member_end(episodes: Sequence[Episode]) -> None:
            nonlocal counted
            if failures := _count_failures(episodes):
                counted += failures
                self._on_failures(group, failures)
            self._on_member_end(group)

        try:
            await self._run_group(group, on_member_end)
        except* Exception as errors:
            self._fail(errors.exceptions[0])
        else:
            if failures := _count_failures(group.episodes) - counted:  # of its rewards
                self._on_failures(group, failures)
            self.finished.add(group)
            self._changed.set()

    def _on_member_end(self, group: Group) -> None:  # noqa: B027
        """Called as each member of a group ends."""

    @abstractmethod
    def _on_failures(self, group: Group, count: int) -> None:
        """Called as soon as more of a group's episodes have failed."""

    def _limit_failures(self, failures: int, episodes: int) -> None:
        if failures > self._config.max_failed_fraction * episodes:
            drops = ". ".join(describe_drops([*self.taken, *self.running]))
            self._fail(UserError(f"Too many rollouts fail (`orchestrator.max_failed_fraction`): {drops}"))

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    async def _wait_until(self, holds: Callable[[], bool]) -> None:
        while self._error is None:
            if holds():
                return
            self._changed.clear()
            await self._changed.wait()
        raise self._error

    def _move_to_taken(self, groups: Sequence[Group]) -> None:
        for group in groups:
            del self.running[group]
            self.finished.remove(group)
            if any(episode.policy_version < self._oldest_version for episode in group.kept):
                _drop_as_stale(group)
        self.taken += groups

    async def _cancel(self, groups: Sequence[Group]) -> None:
        """Cancel running groups. Their connections close, at which vLLM stops generating for them."""
        tasks = [self.running.pop(group) for group in groups]
        self.finished.difference_update(groups)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class RepeatableScheduler(Scheduler):
    """A step starts the groups that it wants and `spare_groups` more, and takes the first to finish.

    With no spare groups, timing decides nothing. A stale group is replaced by another.
    """

    def __init__(
        self, config: OrchestratorConfig, run_group: RunGroup, waiting: Iterator[Group], spare_groups: int = 0
    ) -> None:
        super().__init__(config, run_group, waiting)
        self._spare_groups = spare_groups

    async def begin_step(self, step: int, version: int, oldest_version: int) -> None:
        await super().begin_step(step, version, oldest_version)
        stale = [g for g in self.running if g.first_version is not None and g.first_version < oldest_version]
        await self._cancel(stale)
        for group in stale:
            _drop_as_stale(group)
        self.taken += stale

    async def take(self, episodes: int) -> list[Group]:
        count, sizes = 0, [group.size for group in self.running]
        while episodes > 0:  # how many of the oldest groups hold that many
            episodes -= sizes[count] if count < len(sizes) else self._start_next().size
            count += 1
        taken = []
        while count:
            taken += (groups := await self._take_first(count))
            count = sum(group.is_stale for group in groups)
        return taken

    async def _take_first(self, count: int) -> list[Group]:
        """Take the first `count` groups to finish, in the order of their start."""
        while len(self.running) < count + self._spare_groups:
            self._start_next()
        await self._wait_until(lambda: len(self.finished) >= count)
        self._move_to_taken(groups := [group for group in self.running if group in self.finished][:count])
        return groups

    def _on_failures(self, group: Group, count: int) -> None:
        groups = [*self.taken, *self.running]
        self._limit_failures(sum(_count_failures(each.episodes) for each in groups), total_size(groups))


@dataclass
class _FailureWindow:
    """A batch's worth of groups that started in a row. Failures end early, so those of a step are no fair sample."""

    episodes: int = 0
    failures: int = 0


@dataclass
class _GroupState:
    last_step: int  # after which its oldest token could be stale
    window: _FailureWindow
    unfinished: int  # of its members


class ContinuousScheduler(Scheduler):
    """An episode starts as soon as another ends, and a step takes the oldest groups that have finished.

    One rule always holds: if steps took the running groups in order, each would be taken by its last step. A group
    starts only if it keeps the rule, and a step passes over an unfinished group only if that keeps it too. Otherwise
    the step waits. So no group is dropped for being slow, and none is left over when the run ends.
    """

    def __init__(
        self, config: OrchestratorConfig, run_group: RunGroup, waiting: Iterator[Group], max_steps: int
    ) -> None:
        super().__init__(config, run_group, waiting)
        self._batch_size, self._max_steps = config.batch_size, max_steps
        self._step = self._last_step = 0  # the latter for a group that starts now
        self._states: dict[Group, _GroupState] = {}
        self._window = _FailureWindow()
        self._straggler_wait_s = 0.0
        # These count episodes.
        self._num_wanted = 0  # that the step is waiting for
        self._num_running = 0  # of all running groups
        self._num_unfinished = 0  # of those, that have not ended
        self._num_sampled = 0  # of the running groups in which all have ended

    async def begin_step(self, step: int, version: int, oldest_version: int) -> None:
        await super().begin_step(step, version, oldest_version)
        self._step, self._straggler_wait_s = step, 0.0
        self._last_step = min(step + version - oldest_version, self._max_steps)

    async def take(self, episodes: int) -> list[Group]:
        # The groups that end first may all be failed or too easy. If a step got only those, its top-ups must be fair.
        in_order = bool(self.taken) and episodes >= self._batch_size

        def ready() -> list[Group]:
            return self._oldest_finished(episodes, in_order)

        self._num_wanted = episodes
        self._schedule()
        await self._wait_until(lambda: self._num_sampled >= episodes and total_size(ready()) >= episodes)
        enough_at = time.perf_counter()
        await self._wait_until(lambda: self._rule_holds_without(set(ready())))
        self._straggler_wait_s += time.perf_counter() - enough_at

        self._move_to_taken(groups := ready())
        for group in groups:
            del self._states[group]
            self._num_running -= group.size
            self._num_sampled -= group.size
        self._num_wanted = 0
        self._schedule()
        return groups

    def metrics(self) -> dict[str, float]:
        own = {"train/ahead": self._num_running, "time/wait_for_stragglers": self._straggler_wait_s}
        return super().metrics() | own

    async def close(self) -> None:
        self._last_step = -1  # so that no group starts
        await super().close()

    def _oldest_finished(self, episodes: int, in_order: bool) -> list[Group]:
        """Finished groups with up to that many episodes. With `in_order`, no unfinished group is passed over."""
        groups = []
        for group in self.running:
            if episodes <= 0 or (in_order and group not in self.finished):
                break
            if group in self.finished:
                groups.append(group)
                episodes -= group.size
        return groups

    def _rule_holds_without(self, taken: set[Group]) -> bool:
        rest = [group for group in self.running if group not in taken]
        ahead = itertools.accumulate((group.size for group in rest), initial=0)
        return all(n < self._capacity(self._states[group].last_step) for group, n in zip(rest, ahead, strict=False))

    def _capacity(self, last_step: int) -> int:
        """The fewest episodes that the steps after this one will take, up to that one."""
        return (last_step - self._step) * self._batch_size

    def _schedule(self) -> None:
        """Start groups up to `max_inflight`. Sampled episodes beyond one batch count, as more would only grow stale."""
        while (
            self._num_unfinished + max(0, self._num_sampled - self._batch_size) < self._config.concurrency.max_inflight
            and self._num_running < self._num_wanted + self._capacity(self._last_step)
            and self._error is None
        ):
            try:
                group = self._start_next()
            except Exception as error:  # a source may run dry between two steps
                self._fail(error)
                return
            if self._window.episodes >= self._batch_size:
                self._window = _FailureWindow()
            self._window.episodes += group.size
            self._states[group] = _GroupState(self._last_step, self._window, group.size)
            self._num_running += group.size
            self._num_unfinished += group.size

    def _on_member_end(self, group: Group) -> None:
        state = self._states[group]
        state.unfinished -= 1
        self._num_unfinished -= 1
        if not state.unfinished:
            self._num_sampled += group.size
        self._schedule()

    def _on_failures(self, group: Group, count: int) -> None:
        window = self._states[group].window
        window.failures += count
        self._limit_failures(window.failures, max(window.episodes, self._batch_size))


def make_scheduler(
    config: OrchestratorConfig, run_group: RunGroup, waiting: Iterator[Group], max_steps: int
) -> Scheduler:
    if config.concurrency.is_continuous:
        return ContinuousScheduler(config, run_group, waiting, max_steps)
    return RepeatableScheduler(config, run_group, waiting, config.concurrency.spare_groups)


def _count_failures(episodes: Iterable[Episode]) -> int:
    return sum(episode.dropped.reason in ("error", "timeout") for episode in episodes if episode.dropped)


def _drop_as_stale(group: Group) -> None:
    """Drop all its episodes, and count a dropped one for each member that never ended."""
    unfinished = [Episode(messages=group.opening)] * (group.size - len(group.episodes))
    group.episodes = [episode.drop(STALE) for episode in (*group.episodes, *unfinished)]
