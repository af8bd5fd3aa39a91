"""From what a script gives the Trainer to the rollouts of a batch."""

import math
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from prime_rl.data.messages import Message
from prime_rl.errors import UserError
from prime_rl.rollouts.batch import Rollout
from prime_rl.trainer.examples import Demonstration


@dataclass(frozen=True)
class Items:
    """A script's list, as rollouts. A conversation is an episode with one for each turn; any other item is one."""

    rollouts: list[list[Rollout]]
    is_sampled: bool
    has_advantages: bool

    @classmethod
    def read(cls, given: Sequence[Any], turns_of: Callable[[list[Message]], list[Demonstration]]) -> "Items":
        if isinstance(given, str) or not isinstance(given, Iterable) or not (given := list(given)):
            raise UserError(f"The trainer needs a list of rollouts or of conversations, and got {reprlib.repr(given)}.")
        rollouts, kinds = [], set()
        for index, item in enumerate(given):
            if is_conversation := isinstance(item, list) and all(isinstance(message, dict) for message in item):
                rollouts.append([replace(turn.as_rollout(), episode=index) for turn in turns_of(item)])
            elif isinstance(item, Rollout) or hasattr(item, "as_rollout"):
                rollouts.append([item if isinstance(item, Rollout) else item.as_rollout()])
            else:
                hint = " If it is a group, flatten the groups into one list." if isinstance(item, list) else ""
                raise UserError(
                    f"Item {index} is a {type(item).__name__}, and not a rollout or a list of messages.{hint}"
                )
            kinds.add(not (is_conversation or isinstance(item, Demonstration)))
        if len(kinds) > 1:
            raise UserError("Rollouts and conversations can't share a list. Give each kind to a call of its own.")
        return cls(rollouts, kinds.pop(), all(isinstance(item, Rollout) for item in given))

    def flat(self) -> list[Rollout]:
        return [rollout for own in self.rollouts for rollout in own]

    def as_demonstrations(self) -> "Items":
        """The same tokens, to be scored over the whole vocabulary at temperature 1."""
        plain = [[replace(each, masks=None, temperature=1.0, fields={}) for each in own] for own in self.rollouts]
        return replace(self, rollouts=plain, is_sampled=False)

    def with_advantages(self, advantages: Any) -> "Items":
        """For each item, `advantages` has a number, or one for each of its sampled tokens."""
        try:
            advantages = list(advantages)
        except TypeError:
            raise UserError(
                f"`advantages` must be a list with an entry for each rollout, not {advantages!r}."
            ) from None
        if len(advantages) != len(self.rollouts):
            raise UserError(f"There are {len(advantages)} advantages for {len(self.rollouts)} rollouts.")
        rollouts = []
        for index, (own, advantage) in enumerate(zip(self.rollouts, advantages, strict=True)):
            ends = np.cumsum([0, *(len(rollout.logprobs) for rollout in own)])
            values = _token_advantages(advantage, index, ends[-1])
            rollouts.append(
                [replace(each, token_advantages=values[ends[at] : ends[at + 1]]) for at, each in enumerate(own)]
            )
        return replace(self, rollouts=rollouts, has_advantages=True)

    def without_advantages(self) -> "Items":
        """NaN stands in for them, so that a function that does read them can't pass for one that learns."""
        rollouts = [[replace(each, advantage=math.nan) for each in own] for own in self.rollouts]
        return replace(self, rollouts=rollouts)

    def require_finite_advantages(self) -> None:
        for index, own in enumerate(self.rollouts):
            if not all(np.isfinite(rollout.advantages).all() for rollout in own):
                raise UserError(f"The advantage of rollout {index} is NaN or infinite.")


def _token_advantages(advantage: Any, index: int, tokens: int) -> np.ndarray:
    try:
        values = torch.as_tensor(advantage, dtype=torch.float32).detach().cpu().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The advantage of rollout {index} must be a number or a list of numbers: {error}.") from error
    if values.shape not in ((), (tokens,)):
        raise UserError(
            f"Rollout {index} has {tokens} sampled tokens, and its advantages have the shape {list(values.shape)}. "
            "Give it one number, or one for each sampled token."
        )
    return np.full(tokens, values, np.float32)
