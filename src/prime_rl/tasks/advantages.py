"""The advantage that a config names, built in or the user's own."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from prime_rl.algorithm.advantages import Advantage, Outcome, Reply, built_in, group_advantages
from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.sources import SourceConfig
from prime_rl.masks import SamplingMasks
from prime_rl.tasks.functions import UserFunction
from prime_rl.tasks.tables import load_table


def load_advantage(config: AlgoConfig) -> Advantage:
    """The function from one group's outcomes to its advantages, with the length penalty."""
    if config.import_path is None:
        advantage = built_in(config)
    else:
        advantage = partial(_call_custom, UserFunction("advantage", config.import_path, config.kwargs or {}))
    return partial(group_advantages, advantage, config=config)


def try_advantage(config: AlgoConfig, group_size: int = 8, source: SourceConfig | None = None) -> None:
    """Load a custom advantage and run it on a made-up group, so that a mistake shows before any server starts."""
    if config.type != "custom":
        return
    advantage = load_advantage(config)
    known: dict[str, Any] = dict.fromkeys(("task", "rewards", "extra"), _Unknown())
    opening: list[Any] = [{"role": "user", "content": "What is the answer?"}]
    if source and source.data and (examples := load_table(source.data).train):
        known["task"], opening = examples[0].row.cells, examples[0].conversation
        if not source.agent:
            known["rewards"] = {reward.label: 0.5 for reward in source.rewards}
    outcomes = []
    for number in range(group_size):
        count, messages = 10 + number, [*opening, {"role": "assistant", "content": f"The answer is {number}."}]
        of_masks = [np.log(np.full(2, 0.5, np.float32))] * count if config.needs else None
        masks = SamplingMasks.from_lists([[1, 2]] * count, 3)
        reply = Reply(np.ones(count, np.int32), np.log(np.full(count, 0.5, np.float32)), masks, of_masks)
        outcomes.append(Outcome((number + 1) / group_size, count, 20, 1, **known, messages=messages, replies=[reply]))
    with suppress(_CannotTell):
        advantage(outcomes)


class _CannotTell(BaseException):
    """Ends a trial that has come to something which only a real episode has."""


class _Unknown(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise _CannotTell

    def get(self, *_: Any) -> NoReturn:
        raise _CannotTell

    items = values = __iter__ = get  # type: ignore[assignment]


def _call_custom(function: UserFunction, outcomes: Sequence[Outcome]) -> list[float | np.ndarray]:
    result = function(list(outcomes))
    expected = f"a list of {len(outcomes)} finite numbers, one for each outcome"
    if getattr(result, "ndim", 1) != 2:
        function.require_list(result, expected)
    if len(result) != len(outcomes):
        raise function.wrong_result(list(result), expected)
    advantages: list[float | np.ndarray] = []
    for given, outcome in zip(result, outcomes, strict=True):
        try:
            values = np.asarray(given).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError, RuntimeError) as error:
            raise function.wrong_result(result, expected) from error
        if not np.isfinite(values).all():
            raise function.wrong_result(list(result), expected)
        if values.shape == (outcome.turns,):
            values = values.repeat([len(reply.token_ids) for reply in outcome.replies])
        if values.shape not in ((), (outcome.output_tokens,)):
            sizes = f"{outcome.turns} turns and {outcome.output_tokens} sampled tokens"
            raise function.wrong_result(values, f"a number, or one for each turn or token, for an outcome with {sizes}")
        advantages.append(values if values.ndim and np.ptp(values) else float(values.flat[0]))
    return advantages
