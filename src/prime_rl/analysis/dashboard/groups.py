"""A step's groups, a page at a time, with what its rollouts came to."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import fmean
from typing import Literal

import msgspec
import numpy as np

from prime_rl.analysis.dashboard.conversations import Brief, Excerpt, brief, excerpt, prompt_line, source_name
from prime_rl.analysis.runs import StoredRun
from prime_rl.analysis.scores import HeldOutReward
from prime_rl.analysis.steps import Place, places, read_step
from prime_rl.rollouts.transcripts import GroupKey, Selection, Transcript
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD
from prime_rl.run.reports import Report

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
    """Of one sampling."""

    sampling: str
    rollouts: int
    groups: int
    reward: float | None  # the mean, as its curve has it
    failed_score: float | None  # the least that a dropped rollout has scored, in an eval that has any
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
    excerpt: Excerpt
    rollouts: list[Brief]


class StepPage(msgspec.Struct, frozen=True):
    place: Place
    previous: Place | None
    next: Place | None
    other: Place | None  # the step's eval, or the eval's step
    notice: str
    sources: list[str]
    totals: list[Totals]
    matched_rollouts: int
    matched_groups: int
    page: int
    pages: int
    groups: list[GroupRow]


@dataclass
class _Score:
    reward: float
    rewards: dict[str, float]  # its parts


@dataclass(frozen=True)
class _Group:
    rollouts: dict[int, Transcript]  # by index
    matching: list[int]  # in the listing's order
    has_teacher: bool
    failure: _Score | None  # of each dropped rollout, in an eval that counts them

    @property
    def first(self) -> Transcript:
        return next(iter(self.rollouts.values()))

    @property
    def counted(self) -> list[Transcript | _Score]:
        """What its means are taken over."""
        scores = (self.failure if each.dropped else each for each in self.rollouts.values())
        return [each for each in scores if each is not None]

    @property
    def reward(self) -> float | None:
        return _mean(each.reward for each in self.counted)

    @property
    def no_signal(self) -> bool | None:
        if self.has_teacher and not all(each.dropped for each in self.rollouts.values()):
            return False
        advantages = [each.advantage for each in self.rollouts.values() if each.advantage is not None]
        return not any(advantages) if advantages else None


def step_page(folder: RunFolder, number: int | None, is_eval: bool, listing: Listing) -> StepPage:
    """Make the page of a step or an eval. With no `number`, it is the newest."""
    kept = places(folder)
    alike = [each for each in kept if each.is_eval == is_eval]
    place = Place(number, is_eval) if number is not None else (alike or kept or [Place(1)])[-1]
    other, step = Place(place.step, not place.is_eval), read_step(folder, place)
    run = StoredRun(folder)
    report = run.report(place.step, place.report_kind) or Report(metrics={})
    with_teachers = () if place.is_eval else run.summary.sources_with_teachers
    failures = _failures(step.transcripts, report) if place.is_eval else {}
    groups = _groups(step.transcripts, listing, with_teachers, failures)
    matched = [group for group in groups if group.matching and (listing.only != "no_signal" or group.no_signal)]
    matched.sort(key=lambda group: _rank(group, listing))
    by_sampling = defaultdict(list)
    for group in groups:
        by_sampling[group.first.sampling].append(group)
    pages = max(ceil(len(matched) / GROUPS_A_PAGE), 1)
    page = min(max(listing.page, 1), pages)
    return StepPage(
        place=place,
        previous=max((each for each in alike if each < place), default=None),
        next=min((each for each in alike if each > place), default=None),
        other=other if other in kept else None,
        notice=step.notice,
        sources=sorted(set(map(source_name, step.transcripts))),
        totals=[_totals(its_groups, place, report, listing) for _, its_groups in sorted(by_sampling.items())],
        matched_rollouts=sum(len(group.matching) for group in matched),
        matched_groups=len(matched),
        page=page,
        pages=pages,
        groups=[_row(group, listing) for group in matched[(page - 1) * GROUPS_A_PAGE :][:GROUPS_A_PAGE]],
    )


def _failures(transcripts: Sequence[Transcript], report: Report) -> dict[str, _Score]:
    """Score an eval's dropped rollouts, by source and sampling: 0, or the lowest reward if that is lower."""
    if any(scores.failed is None for scores in report.scores):  # the release that made it left them out
        return {}
    failures = {source_name(each): _Score(0.0, {}) for each in transcripts}
    for each in transcripts:
        if not each.dropped:
            lowest = failures[source_name(each)]
            lowest.reward = min(lowest.reward, each.reward or 0.0)
            lowest.rewards |= {
                name: min(lowest.rewards.get(name, 0.0), part or 0.0) for name, part in each.rewards.items()
            }
    return failures


def _groups(
    transcripts: Sequence[Transcript], listing: Listing, with_teachers: Container[str], failures: Mapping[str, _Score]
) -> list[_Group]:
    selection = Selection(
        text=listing.q,
        only_dropped=listing.only == "dropped",
        only_truncated=listing.only == "truncated",
        only_malformed=listing.only == "malformed",
        order=listing.sort if listing.sort in ("worst", "best") else "sampled",
    )
    members: dict[GroupKey, dict[int, Transcript]] = defaultdict(dict)
    for index, transcript in enumerate(transcripts):
        if listing.source in (None, source_name(transcript)):
            members[transcript.group_key][index] = transcript
    groups = []
    for rollouts in members.values():
        source = source_name(next(iter(rollouts.values())))
        matching = [index for index, each in rollouts.items() if selection.holds(each)]
        matching.sort(key=lambda index: selection.rank(transcripts[index]))
        groups.append(_Group(rollouts, matching, source in with_teachers, failures.get(source)))
    return groups


def _rank(group: _Group, listing: Listing) -> tuple[bool, float]:
    """Rank a group as the rollout that it leads to. With no rewards, it comes last."""
    if listing.sort != "spread":
        return Selection(order=listing.sort or "sampled").rank(group.rollouts[group.matching[0]])
    rewards = _rewards(group.rollouts.values())
    return (False, min(rewards) - max(rewards)) if rewards else (True, 0)


def _row(group: _Group, listing: Listing) -> GroupRow:
    shown = group.matching[0]
    transcript, matching = group.rollouts[shown], set(group.matching)
    return GroupRow(
        source=source_name(transcript),
        number=transcript.group,
        reward=group.reward,
        no_signal=bool(group.no_signal),
        prompt=prompt_line(transcript),
        shown=shown,
        excerpt=excerpt(transcript, listing.q),
        rollouts=[brief(index, each, matches=index in matching) for index, each in group.rollouts.items()],
    )


def _totals(groups: Sequence[_Group], place: Place, report: Report, listing: Listing) -> Totals:
    rollouts = [each for group in groups for each in group.rollouts.values()]
    scored, rewards = [each for each in rollouts if not each.dropped], _rewards(rollouts)
    parts = dict.fromkeys(name for each in scored for name in each.rewards)
    sampling, source = rollouts[0].sampling, rollouts[0].source if listing.source else ""
    if place.is_eval:  # each prompt weighs the same
        metric, mean = HeldOutReward(sampling, source).metric, _mean(group.reward for group in groups)
    else:
        metric, mean = f"train/{source}/reward/mean" if source else REWARD, _mean(rewards)
    counted = [each for group in groups for each in group.counted]
    return Totals(
        sampling=sampling,
        rollouts=len(rollouts),
        groups=len(groups),
        reward=report.metrics.get(metric, mean),  # the transcripts may be pruned
        failed_score=min((each.reward for each in counted if isinstance(each, _Score)), default=None),
        rewards={name: _mean(each.rewards.get(name) for each in counted) for name in parts},
        no_signal=_mean(group.no_signal for group in groups),
        truncated=_mean(each.finish_reason == "length" for each in scored if each.finish_reason),
        dropped=Counter(each.dropped for each in rollouts if each.dropped),
        low=min(rewards, default=0),
        high=max(rewards, default=0),
        histogram=_histogram(np.array(rewards)),
    )


def _histogram(rewards: np.ndarray) -> list[int]:
    """Count rewards in bins. NumPy's own histogram refuses rewards that differ only by rounding."""
    if not (rewards.size and np.ptp(rewards)):
        return []
    bins = ((rewards - rewards.min()) / np.ptp(rewards) * HISTOGRAM_BINS).astype(int)
    return np.bincount(bins.clip(0, HISTOGRAM_BINS - 1), minlength=HISTOGRAM_BINS).tolist()


def _rewards(rollouts: Iterable[Transcript]) -> list[float]:
    return [each.reward for each in rollouts if each.reward is not None and not each.dropped]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
