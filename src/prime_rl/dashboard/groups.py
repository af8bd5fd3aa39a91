"""A step's groups, a page at a time, with what its rollouts came to."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean
from typing import Literal

import msgspec
import numpy as np

from prime_rl.dashboard.conversations import Brief, brief, excerpt, group_key, prompt_line, source_name
from prime_rl.dashboard.runs import settings_of
from prime_rl.dashboard.steps import Place, places, read_step
from prime_rl.monitors.settings import sources_with_teachers
from prime_rl.rollouts.selection import Selection
from prime_rl.rollouts.transcripts import Transcript
from prime_rl.run.folder import RunFolder

GROUPS_A_PAGE = 40
HISTOGRAM_BINS = 20


class Listing(msgspec.Struct, frozen=True, kw_only=True):
    """Which groups to show. The names are those in the page's address."""

    q: str = ""
    source: str | None = None
    only: Literal["truncated", "dropped", "no_signal", "malformed"] | None = None
    sort: Literal["worst", "best", "spread"] | None = None
    page: int = 1


class Totals(msgspec.Struct, frozen=True):
    rollouts: int
    groups: int
    reward: float | None  # the mean, over rollouts that were not dropped
    rewards: dict[str, float | None]
    no_signal: float | None  # a share of the groups. This and the next are None where the step doesn't tell
    truncated: float | None
    dropped: dict[str, int]
    low: float
    high: float
    histogram: list[int]  # of the rewards from `low` to `high`


class GroupRow(msgspec.Struct, frozen=True):
    source: str
    number: int
    reward: float | None
    no_signal: bool
    prompt: str
    shown: int  # the rollout that the row quotes and leads to
    excerpt: str
    rollouts: list[Brief]


class StepPage(msgspec.Struct, frozen=True):
    place: Place
    previous: Place | None
    next: Place | None
    other: Place | None  # the step's eval, or the eval's step
    notice: str
    sources: list[str]
    totals: Totals
    matched_rollouts: int
    matched_groups: int
    page: int
    pages: int
    groups: list[GroupRow]


@dataclass(frozen=True)
class _Group:
    rollouts: dict[int, Transcript]  # by index
    matching: list[int]
    has_teacher: bool

    @property
    def rewards(self) -> list[float]:
        return _rewards(self.rollouts.values())

    @property
    def no_signal(self) -> bool | None:
        if self.has_teacher and not all(each.dropped for each in self.rollouts.values()):
            return False
        advantages = [each.advantage for each in self.rollouts.values() if each.advantage is not None]
        return not any(advantages) if advantages else None


def step_page(folder: RunFolder, number: int | None, is_eval: bool, listing: Listing) -> StepPage:
    """With no `number`, the newest."""
    kept = places(folder)
    alike = [each for each in kept if each.is_eval == is_eval]
    place = Place(number, is_eval) if number is not None else (alike or kept or [Place(1)])[-1]
    other, step = Place(place.step, not place.is_eval), read_step(folder, place)
    taught = () if place.is_eval else sources_with_teachers(settings_of(folder))
    groups = _groups(step.transcripts, listing, taught)
    matched = [group for group in groups if group.matching and (listing.only != "no_signal" or group.no_signal)]
    matched.sort(key=lambda group: _rank(group.rewards, listing))
    pages = max(ceil(len(matched) / GROUPS_A_PAGE), 1)
    page = min(max(listing.page, 1), pages)
    return StepPage(
        place=place,
        previous=max((each for each in alike if each < place), default=None),
        next=min((each for each in alike if each > place), default=None),
        other=other if other in kept else None,
        notice=step.notice,
        sources=sorted(set(map(source_name, step.transcripts))),
        totals=_totals(groups),
        matched_rollouts=sum(len(group.matching) for group in matched),
        matched_groups=len(matched),
        page=page,
        pages=pages,
        groups=[_row(group, listing) for group in matched[(page - 1) * GROUPS_A_PAGE :][:GROUPS_A_PAGE]],
    )


def _groups(transcripts: Sequence[Transcript], listing: Listing, taught: Container[str]) -> list[_Group]:
    selection = Selection(
        text=listing.q,
        only_dropped=listing.only == "dropped",
        only_truncated=listing.only == "truncated",
        only_malformed=listing.only == "malformed",
    )
    groups: dict[tuple[str, int], dict[int, Transcript]] = defaultdict(dict)
    for index, transcript in enumerate(transcripts):
        groups[group_key(transcript)][index] = transcript
    return [
        _Group(rollouts, [index for index, each in rollouts.items() if selection.holds(each)], source in taught)
        for (source, _), rollouts in groups.items()
        if listing.source in (None, source)
    ]


def _rank(rewards: Sequence[float], listing: Listing) -> tuple[bool, float]:
    """A group with no rewards comes last in every order but that of play."""
    if not (listing.sort and rewards):
        return bool(listing.sort), 0
    return False, {"worst": fmean(rewards), "best": -fmean(rewards), "spread": min(rewards) - max(rewards)}[
        listing.sort
    ]


def _row(group: _Group, listing: Listing) -> GroupRow:
    rank = Selection(order=listing.sort if listing.sort in ("worst", "best") else "played").rank
    shown = min(group.matching, key=lambda index: rank(group.rollouts[index]))
    transcript, matching = group.rollouts[shown], set(group.matching)
    return GroupRow(
        source=source_name(transcript),
        number=transcript.group,
        reward=_mean(group.rewards),
        no_signal=bool(group.no_signal),
        prompt=prompt_line(transcript),
        shown=shown,
        excerpt=excerpt(transcript, listing.q),
        rollouts=[brief(index, each, matches=index in matching) for index, each in group.rollouts.items()],
    )


def _totals(groups: Sequence[_Group]) -> Totals:
    rollouts = [each for group in groups for each in group.rollouts.values()]
    scored, rewards = [each for each in rollouts if not each.dropped], _rewards(rollouts)
    parts = dict.fromkeys(name for each in scored for name in each.rewards)
    return Totals(
        rollouts=len(rollouts),
        groups=len(groups),
        reward=_mean(rewards),
        rewards={name: _mean(each.rewards.get(name) for each in scored) for name in parts},
        no_signal=_mean(group.no_signal for group in groups),
        truncated=_mean(each.finish_reason == "length" for each in scored if each.finish_reason),
        dropped=Counter(each.dropped for each in rollouts if each.dropped),
        low=min(rewards, default=0),
        high=max(rewards, default=0),
        histogram=_histogram(np.array(rewards)),
    )


def _histogram(rewards: np.ndarray) -> list[int]:
    """NumPy's own refuses rewards that differ only by rounding."""
    if not (rewards.size and np.ptp(rewards)):
        return []
    bins = ((rewards - rewards.min()) / np.ptp(rewards) * HISTOGRAM_BINS).astype(int)
    return np.bincount(bins.clip(0, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS).tolist()


def _rewards(rollouts: Iterable[Transcript]) -> list[float]:
    return [each.reward for each in rollouts if each.reward is not None and not each.dropped]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
