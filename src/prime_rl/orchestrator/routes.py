"""Routes over the turns of an episode. A turn is sent only the rows that the turn before it doesn't have.

A prompt repeats the whole history, so its rows would otherwise add up to the square of an episode's length.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from prime_rl.rollouts.turns import Turn

ROUTES = "routed_experts"


def rows_held(earlier: Turn | None, prompt_ids: list[int]) -> int:
    """How many of the prompt's first tokens have their routes from `earlier`: none, if it rewrites that history."""
    if earlier is None:
        return 0
    history = [*earlier.prompt_ids.tolist(), *earlier.completion.token_ids.tolist()]
    return len(history) - 1 if prompt_ids[: len(history)] == history else 0


def with_whole_routes(turns: Mapping[int, Turn], follows: Mapping[int, int]) -> dict[int, Turn]:
    """The turns with all their rows. `follows` names the turn before each that lacks some, and they share one array."""
    whole = dict(turns)
    for last in follows.keys() - follows.values():
        chain = [last]
        while chain[0] in follows:
            chain.insert(0, follows[chain[0]])
        parts = [turns[number].completion.fields[ROUTES] for number in chain]
        rows = np.concatenate(parts)
        for number, end in zip(chain, accumulate(map(len, parts)), strict=True):
            completion = turns[number].completion
            completion = replace(completion, fields={**completion.fields, ROUTES: rows[:end]})
            whole[number] = replace(turns[number], completion=completion)
    return whole
