"""The continuous mode: a rollout starts as soon as another ends, and a step takes the groups that have finished.

The groups that no step has taken stand in a line, oldest first. Each has a last step, after which its oldest token
could be too stale. One rule always holds: if steps took the line in order, each group would be taken by its last step.
A group starts only if it keeps the rule, and a step passes over an unfinished group only if that keeps it too.
Otherwise the step waits. So no group is dropped for being slow, and none is left over when the run ends.
"""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.orchestrator.collecting import Collector, PlayEpisode, ScoreGroup, Wanted, failures_of, unless_stale
from prime_rl.orchestrator.groups import Dropped, Episode, Group, plays_of


@dataclass
class _Cohort:
    """A batch's worth of groups that started in a row. Failures end early, so those of a step are no fair sample."""

    plays: int = 0
    failures: dict[int, int] = field(default_factory=dict)  # by the number of the group


@dataclass
class _Place:
    last_step: int
    cohort: _Cohort
    unplayed: int  # of the group's members


class ContinuousCollector(Collector):
    """Each call of `play_rounds` is one of `steps` steps. All servers hold version `served()` when it is made."""

    def __init__(
        self,
        config: OrchestratorConfig,
        play: PlayEpisode,
        groups: Iterator[Group],
        served: Callable[[], int],
        steps: int,
        score: ScoreGroup | None = None,
    ) -> None:
        super().__init__(config, play, groups, score=score)
        self._served, self._steps = served, steps
        self._batch_size, self._max_inflight = config.batch_size, config.concurrency.max_inflight
        self._step = self._last_step = 0  # the latter for a group that starts now
        self._places: dict[Group, _Place] = {}
        self._cohort = _Cohort()
        self._wanted = 0  # the episodes that the step is waiting for
        self._in_turn = False  # it passes over no group
        self._in_line = 0  # those of all groups in the line
        self._unplayed = 0  # those of them that have not ended
        self._waiting = 0  # those of the groups in which all have ended
        self._held_up_s = 0.0
        self._changed = asyncio.Event()
        self._failure.add_done_callback(lambda _: self._changed.set())

    async def play_rounds(self, wanted: Wanted, oldest_version: int = 0) -> list[Group]:
        self._step += 1
        self._last_step = min(self._step + self._served() - oldest_version, self._steps)
        self.taken, self._held_up_s = [], 0.0
        while (episodes := wanted(self.taken)) > 0:
            self.taken += [unless_stale(group, oldest_version) for group in await self._take_round(episodes)]
        return self.taken

    def metrics(self) -> dict[str, float]:
        return {"train/ahead": self._in_line, "time/wait_for_stragglers": self._held_up_s}

    async def close(self) -> None:
        self._last_step = -1  # so that no group starts
        await super().close()

    async def _take_round(self, episodes: int) -> list[Group]:
        self._wanted = episodes
        # The groups that end first may all be failed or too easy. If a round had only those, the top-ups must be fair.
        self._in_turn = bool(self.taken) and episodes >= self._batch_size
        self._fill()
        await self._until(lambda: self._waiting >= episodes and plays_of(self._oldest_finished()) >= episodes)
        enough_at = time.perf_counter()
        await self._until(lambda: self._can_wait_for_later_steps(self.under_way.keys() - self._oldest_finished()))
        self._held_up_s += time.perf_counter() - enough_at
        for group in (taken := self._oldest_finished()):
            self.under_way.pop(group).result()
            del self._places[group]
        self._in_line -= plays_of(taken)
        self._waiting -= plays_of(taken)
        self._wanted = 0
        self._fill()
        return taken

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not self._failure.done():
            if holds():
                return
            self._changed.clear()
            await self._changed.wait()
        raise self._failure.result()

    def _oldest_finished(self) -> list[Group]:
        """As many as the step wants, if there are."""
        found, missing = [], self._wanted
        for group, task in self.under_way.items():
            if missing <= 0 or (self._in_turn and not task.done()):
                break
            if task.done():
                found.append(group)
                missing -= group.source.group_size
        return found

    def _can_wait_for_later_steps(self, groups: set[Group]) -> bool:
        line = [group for group in self.under_way if group in groups]
        ahead = itertools.accumulate((group.source.group_size for group in line), initial=0)
        return all(each < self._room(self._places[group].last_step) for group, each in zip(line, ahead, strict=False))

    def _room(self, last_step: int) -> int:
        """The fewest episodes that the steps after this one will take, up to that one."""
        return (last_step - self._step) * self._batch_size

    def _fill(self) -> None:
        """Start groups while the servers have room, unless a batch is already waiting: more would only grow stale."""
        with self._ending_the_step():
            while (
                self._unplayed + max(0, self._waiting - self._batch_size) < self._max_inflight
                and self._in_line < self._wanted + self._room(self._last_step)
                and not self._failure.done()
            ):
                self._join_the_line(next(self._groups))

    def _join_the_line(self, group: Group) -> None:
        if self._cohort.plays >= self._batch_size:
            self._cohort = _Cohort()
        size = group.source.group_size
        self._places[group] = _Place(self._last_step, self._cohort, size)
        self._cohort.plays += size
        self._in_line += size
        self._unplayed += size
        self.under_way[self.start(group)].add_done_callback(lambda _: self._changed.set())

    async def _play_member(self, group: Group, member: int) -> Sequence[Episode | Dropped]:
        results = await super()._play_member(group, member)
        place = self._places[group]
        place.unplayed -= 1
        self._unplayed -= 1
        if not place.unplayed:
            self._waiting += group.source.group_size
        self._fill()
        return results

    def _failures_and_plays(self, latest: Group) -> tuple[int, int]:
        cohort = self._places[latest].cohort
        cohort.failures[latest.number] = failures_of([latest])
        return sum(cohort.failures.values()), max(cohort.plays, self._batch_size)
