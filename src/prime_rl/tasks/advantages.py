"""The advantage that a config names, built in or the user's own."""

import math
from collections.abc import Sequence
from functools import partial

from prime_rl.algorithm.advantages import Advantage, Outcome, built_in, group_advantages
from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.tasks.functions import UserFunction


def load_advantage(config: AlgoConfig) -> Advantage:
    """The function from one group's outcomes to its advantages, with the length penalty."""
    if config.import_path is None:
        advantage = built_in(config)
    else:
        advantage = partial(_call_custom, UserFunction("advantage", config.import_path, config.kwargs or {}))
    return partial(group_advantages, advantage, config=config)


def try_advantage(config: AlgoConfig, group_size: int = 8) -> None:
    """Load a custom advantage and run it on a made-up group, so that a mistake shows before any server starts."""
    if config.type == "custom":
        load_advantage(config)([Outcome((n + 1) / group_size, 10 + n, 20, 1) for n in range(group_size)])


def _call_custom(function: UserFunction, outcomes: Sequence[Outcome]) -> list[float]:
    result = function(list(outcomes))
    expected = f"a list of {len(outcomes)} finite numbers, one for each outcome"
    function.require_list(result, expected)
    try:
        values = [float(value) for value in result if math.isfinite(value)]
    except (TypeError, ValueError) as error:
        raise function.wrong_result(result, expected) from error
    if not len(values) == len(result) == len(outcomes):
        raise function.wrong_result(list(result), expected)
    return values
