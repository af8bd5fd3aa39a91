"""Playing groups until a step, or an eval, has enough."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.groups import Dropped, Episode, Group, describe_drops, plays_of

PlayEpisode = Callable[[Group, int], Awaitable[Sequence[Episode | Dropped]]]  # given the member of the group
ScoreGroup = Callable[[Group], Awaitable[None]]  # for rewards that need the whole group
Wanted = Callable[[list[Group]], int]  # how many more episodes, given the groups so far
STALE = Dropped("stale", "it began more than `orchestrator.max_off_policy_steps` steps ago")


class Collector:
    """Starts groups, holds them to `max_inflight`, and stops the run if too many of their episodes fail."""

    def __init__(
        self,
        config: OrchestratorConfig,
        play: PlayEpisode,
        groups: Iterator[Group],
        spare: int = 0,
        score: ScoreGroup | None = None,
        slots: asyncio.Semaphore | None = None,
    ) -> None:
        """`slots` are those of another collector that plays at the same time."""
        self._play, self._score, self._groups, self._spare = play, score, groups, spare
        self._max_failed_fraction = config.max_failed_fraction
        self.slots = slots or asyncio.Semaphore(config.concurrency.max_inflight)
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.taken: list[Group] = []
        self.under_way: dict[Group, asyncio.Task[None]] = {}  # started and not yet taken, oldest first

    async def play_rounds(self, wanted: Wanted, oldest_version: int = 0) -> list[Group]:
        """Play rounds for as long as `wanted` asks for more episodes.

        A group with a token from before `oldest_version` comes back with drops alone, and another takes its place.
        """
        self.taken = []
        began_early = [g for g in self.under_way if g.first_version is not None and g.first_version < oldest_version]
        await self.cancel(began_early)
        self.taken += map(_as_stale, began_early)
        while (episodes := wanted(self.taken)) > 0:
            count = self._start_enough(episodes)
            while count:
                finished = await self.take(count)
                count = sum(_is_stale(group, oldest_version) for group in finished)
                self.taken += [unless_stale(group, oldest_version) for group in finished]
                self._start_groups(count + self._spare if count else 0)
        return self.taken

    def metrics(self) -> dict[str, float]:
        """Of the latest `play_rounds`."""
        return {}

    def start(self, group: Group) -> Group:
        self.under_way[group] = asyncio.create_task(self._play_group(group))
        return group

    async def take(self, count: int) -> list[Group]:
        """The first `count` groups to finish, in the order of their start."""
        finished: asyncio.Queue[object] = asyncio.Queue()
        watched: list[asyncio.Future[Any]] = [self._failure, *self.under_way.values()]
        for future in watched:
            future.add_done_callback(finished.put_nowait)
        try:
            for _ in range(count):
                await finished.get()
                if self._failure.done():
                    raise self._failure.result()
        finally:
            for future in watched:
                future.remove_done_callback(finished.put_nowait)
        taken = [group for group, task in self.under_way.items() if task.done()][:count]
        for group in taken:
            self.under_way.pop(group).result()
        return taken

    async def cancel(self, groups: Sequence[Group]) -> None:
        """Their connections close, at which vLLM stops generating for them."""
        tasks = [self.under_way.pop(group) for group in groups]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self) -> None:
        await self.cancel(list(self.under_way))

    def _start_enough(self, episodes: int) -> int:
        """Start groups until the oldest few hold that many episodes, and the spare ones. Returns how few that is."""
        count, sizes = 0, [group.source.group_size for group in self.under_way]
        while episodes > 0:
            episodes -= sizes[count] if count < len(sizes) else self.start(next(self._groups)).source.group_size
            count += 1
        self._start_groups(count + self._spare)
        return count

    def _start_groups(self, total: int) -> None:
        while len(self.under_way) < total:
            self.start(next(self._groups))

    async def _play_group(self, group: Group) -> None:
        async with asyncio.TaskGroup() as members:
            plays = [members.create_task(self._play_member(group, member)) for member in range(group.source.group_size)]
        results = [result for play in plays for result in play.result()]  # in an order that no timing decides
        group.episodes = [result for result in results if isinstance(result, Episode)]
        group.drops = [result for result in results if isinstance(result, Dropped)]
        if self._score:
            with self._ending_the_step():
                drops = len(group.drops)
                await self._score(group)
                if len(group.drops) > drops:
                    self._require_few_failures(group)

    async def _play_member(self, group: Group, member: int) -> Sequence[Episode | Dropped]:
        results: Sequence[Episode | Dropped] = []
        with self._ending_the_step():
            async with self.slots:
                results = await self._play(group, member)
            # At once, for the transcripts of a group that is cut short.
            group.episodes += [result for result in results if isinstance(result, Episode)]
            if drops := [result for result in results if isinstance(result, Dropped)]:
                group.drops += drops
                self._require_few_failures(group)
        return results

    @contextmanager
    def _ending_the_step(self) -> Iterator[None]:
        """An error within it ends the step at once, without waiting for the rest of the group."""
        try:
            yield
        except Exception as error:
            if not self._failure.done():
                self._failure.set_result(error)

    def _require_few_failures(self, latest: Group) -> None:
        failures, plays = self._failures_and_plays(latest)
        if failures > self._max_failed_fraction * plays:
            drops = ". ".join(describe_drops([*self.taken, *self.under_way]))
            raise UserError(f"Too many rollouts fail (`orchestrator.max_failed_fraction`): {drops}")

    def _failures_and_plays(self, latest: Group) -> tuple[int, int]:
        """Of the groups among which the `latest` one to have a drop is judged."""
        groups = [*self.taken, *self.under_way]
        return failures_of(groups), plays_of(groups)


def failures_of(groups: Iterable[Group]) -> int:
    return sum(dropped.reason in ("error", "timeout") for group in groups for dropped in group.drops)


def unless_stale(group: Group, oldest_version: int) -> Group:
    """With drops alone, if it has a token from before that version."""
    return _as_stale(group) if _is_stale(group, oldest_version) else group


def _is_stale(group: Group, oldest_version: int) -> bool:
    return any(episode.policy_version < oldest_version for episode in group.episodes)


def _as_stale(group: Group) -> Group:
    drops = [episode.dropped(STALE.reason, STALE.detail) for episode in group.episodes]
    drops += [replace(dropped, reason=STALE.reason, detail=STALE.detail) for dropped in group.drops]
    unfinished = replace(STALE, messages=group.opening, policy_version=group.first_version)
    group.episodes, group.drops = [], drops + [unfinished] * (group.source.group_size - len(drops))
    return group
