"""Searching a whole run, from its newest step back, in slices short enough that the page stays quick."""

import re
import time
from pathlib import Path

import msgspec

from prime_rl.dashboard.conversations import Brief, brief, excerpt
from prime_rl.dashboard.steps import Place, StepRollouts, file_of, places, read_step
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
    incomplete: int  # of the steps and evals in this slice, those whose transcripts are pruned or can't be read
    before: int | None  # where the next slice starts; None at the end


def search(folder: RunFolder, query: str, before: int | None) -> Slice:
    kept, selection = places(folder), Selection(text=query)
    left = [place for place in kept if before is None or _position(place) < before]
    found, incomplete, deadline = list[Matches](), 0, time.monotonic() + SLICE_S
    while left:
        place = left.pop()
        path = file_of(folder, place)
        step = read_step(folder, place) if _may_hold(path, query) else StepRollouts()
        incomplete += path.parent == folder.reports or bool(step.notice)
        if hits := [(index, each) for index, each in enumerate(step.transcripts) if selection.holds(each)]:
            first = [brief(index, each, excerpt=excerpt(each, query)) for index, each in hits[:QUOTED]]
            found.append(Matches(place, len(hits), first))
        if left and (len(found) == STEPS_A_SLICE or time.monotonic() > deadline):
            return Slice(found, len(left), len(kept), incomplete, _position(place))
    return Slice(found, 0, len(kept), incomplete, None)


def _position(place: Place) -> int:
    """Number the steps and evals in a way that, unlike an index, holds while the run adds and prunes them."""
    return 2 * place.step + place.is_eval


def _may_hold(path: Path, query: str) -> bool:
    """Rule a file out by looking through its text, which is many times quicker than decoding it."""
    try:
        content = path.read_text("utf-8")
    except (OSError, UnicodeDecodeError):  # `read_step` knows what is left of the step, and why
        return True
    if not content.endswith("}\n") and path.suffix == ".jsonl":  # likewise for a file that is cut short
        return True
    # Only words are sure to be stored as they are shown, and in a tool call's escaped arguments only ASCII ones.
    words = re.findall(r"\w+", query.casefold())
    folded, has_escapes = content.casefold(), "\\\\u" in content
    return all(word in folded or (has_escapes and not word.isascii()) for word in words)
