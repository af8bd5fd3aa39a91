"""What the page can ask for. Each route takes its query as a typed value, and may block on files."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any

import msgspec

from prime_rl.compare.report_colors import COLORS
from prime_rl.compare.runs import StoredRun
from prime_rl.dashboard.conversations import rollout_page
from prime_rl.dashboard.curves import CurveCache, Curves
from prime_rl.dashboard.groups import Listing, step_page
from prime_rl.dashboard.runs import Runs
from prime_rl.dashboard.search import search
from prime_rl.dashboard.steps import Place, read_step
from prime_rl.dashboard.tokens import mask_of, tokens_of
from prime_rl.run.folder import RunFolder

Count = Annotated[int, msgspec.Meta(ge=0)]


class Query(msgspec.Struct, frozen=True):
    pass


class CurvesQuery(Query, frozen=True):
    run: str
    metrics: list[str] = []


class StepQuery(Listing, frozen=True):
    run: str
    step: Count | None = None
    eval: bool = False


class SearchQuery(Query, frozen=True):
    run: str
    q: str
    before: int | None = None


class RolloutQuery(Query, frozen=True):
    run: str
    step: Count
    rollout: Count
    eval: bool = False
    q: str = ""

    @property
    def place(self) -> Place:
        return Place(self.step, self.eval)


class MaskQuery(RolloutQuery, frozen=True, kw_only=True):
    token: Count
    ids: Count


Route = tuple[type[msgspec.Struct], Callable[[Any], object]]


def api_routes(runs: Runs) -> Mapping[str, Route]:
    named, curve_cache = runs.named, cache(CurveCache)

    def curves(folder: RunFolder, chosen: list[str]) -> Curves:
        return curve_cache(folder.metrics).curves(chosen, StoredRun(folder).summary.eval_samplings)

    return {
        "runs": (Query, lambda _: runs.entries()),
        "colors": (Query, lambda _: COLORS),
        "curves": (CurvesQuery, lambda q: curves(named(q.run), q.metrics)),
        "step": (StepQuery, lambda q: step_page(named(q.run), q.step, q.eval, q)),
        "search": (SearchQuery, lambda q: search(named(q.run), q.q, q.before)),
        "rollout": (RolloutQuery, lambda q: rollout_page(read_step(named(q.run), q.place), q.rollout, q.q)),
        "tokens": (RolloutQuery, lambda q: tokens_of(named(q.run), q.place, q.rollout)),
        "mask": (MaskQuery, lambda q: mask_of(named(q.run), q.place, q.rollout, q.token, q.ids)),
    }
