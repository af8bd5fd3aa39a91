"""Searching a whole run, from its newest step back, in slices short enough that the page stays quick."""

import time
from pathlib import Path

import msgspec

from prime_rl.dashboard.conversations import Brief, brief, excerpt
from prime_rl.dashboard.steps import Place, file_of, places, read_step
from prime_rl.rollouts.selection import Selection
from prime_rl.run.folder import RunFolder

SLICE_S = 0.3
STEPS_A_SLICE = 10  # with matches
QUOTED = 3


class Matches(msgspec.Struct, frozen=True):
    place: Place
    matches: int
    first: list[Brief]


class Slice(msgspec.Struct, frozen=True):
    steps: list[Matches]
    left: int  # steps and evals not searched yet
    total: int
    before: int | None  # where the next slice starts; None at the end


def search(folder: RunFolder, query: str, before: int | None) -> Slice:
    kept, selection = places(folder), Selection(text=query)
    left = [place for place in kept if before is None or _position(place) < before]
    found, deadline = list[Matches](), time.monotonic() + SLICE_S
    while left:
        place = left.pop()
        transcripts = read_step(folder, place).transcripts if _may_hold(file_of(folder, place), query) else []
        if hits := [(index, each) for index, each in enumerate(transcripts) if selection.holds(each)]:
            first = [brief(index, each, reply=excerpt(each, query)) for index, each in hits[:QUOTED]]
            found.append(Matches(place, len(hits), first))
        if left and (len(found) == STEPS_A_SLICE or time.monotonic() > deadline):
            return Slice(found, len(left), len(kept), _position(place))
    return Slice(found, 0, len(kept), None)


def _position(place: Place) -> int:
    """Unlike an index into the list of steps, it stays right while the run adds and prunes them."""
    return 2 * place.step + place.is_eval


def _may_hold(path: Path, query: str) -> bool:
    """Looking through a file's text is many times quicker than decoding it."""
    as_written = msgspec.json.encode(query.casefold()).decode()[1:-1]
    try:
        return as_written in path.read_text("utf-8", errors="replace").casefold()
    except OSError:  # it was pruned just now, and `read_step` knows what is left of the step
        return True
