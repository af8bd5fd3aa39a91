"""The sequences that fine-tuning learns from, and how many of them make a step."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.batch import Rollout

MAX_TOO_LONG_IN_A_ROW = 1000


@dataclass(frozen=True, eq=False)
class Demonstration:
    """One assistant turn, after the prompt that the server would be given for it."""

    token_ids: NDArray[np.int64]
    prompt_length: int
    loss_mask: NDArray[np.bool_] | None = None  # the tokens to learn. None: those of the answer

    @property
    def answer(self) -> NDArray[np.int64]:
        return self.token_ids[self.prompt_length :]

    @property
    def predicts(self) -> NDArray[np.bool_]:
        """For each token but the last, whether the next one is learned."""
        return np.arange(1, len(self.token_ids)) >= self.prompt_length if self.loss_mask is None else self.loss_mask[1:]

    @property
    def targets(self) -> NDArray[np.int64]:
        return self.token_ids[1:][self.predicts]

    def as_rollout(self) -> Rollout:
        learned = np.append(False, self.predicts)
        nothing = np.zeros(learned.sum(), np.float32)
        return Rollout(self.token_ids.astype(np.int32), learned, nothing, None, 1.0, 0.0, math.nan, 0, 0, "")

    def cut(self, length: int) -> Self:
        loss_mask = None if self.loss_mask is None else self.loss_mask[:length]
        return type(self)(self.token_ids[:length], self.prompt_length, loss_mask)


class ExampleStream:
    """Gives out whole conversations, each as the examples that `examples_of` makes of it.

    One that is too long is left out, or with `truncates` cut to what a pass of `seq_len` tokens can predict.
    """

    def __init__(
        self,
        conversations: Iterator[Any],
        examples_of: Callable[[Any], list[Demonstration]],
        seq_len: int,
        *,
        truncates: bool = False,
    ) -> None:
        self.conversations, self.seq_len = conversations, seq_len
        self._examples_of, self._truncates = examples_of, truncates
        self.taken = self.too_long = self.truncated = 0  # conversations; `taken` includes the other two
        self._ahead: list[Demonstration] | None = None  # of the next conversation, which has been read and not taken

    @property
    def position(self) -> dict[str, int]:
        return {"conversations": self.taken, "too_long": self.too_long, "truncated": self.truncated}

    def seek(self, position: Mapping[str, int]) -> None:
        """From the start to the `position` of an earlier stream, without tokenising what lies between."""
        self.taken, self.too_long, self.truncated = (position.get(name, 0) for name in self.position)
        next(islice(self.conversations, self.taken, self.taken), None)

    def take(self, count: int) -> list[Demonstration]:
        """The examples of the next `count` conversations that have any."""
        return [example for _ in range(count) for example in self._take_one()]

    def fill(self, rows: int, row_tokens: int) -> list[Demonstration]:
        """Those of as many as go into these rows, in order. One that doesn't fit a row begins the next."""
        batch = []
        for _ in range(rows):
            room = row_tokens
            while (size := max(len(each.token_ids) for each in self.fitted(self._peek())) - 1) <= room:
                batch += self._take_one()
                room -= size
        return batch

    def rest(self) -> list[Demonstration]:
        """Of a stream that ends."""
        return [example for each in self.conversations for example in self._counted(self._examples_of(each))]

    def _take_one(self) -> list[Demonstration]:
        examples, self._ahead = self._peek(), None
        return self._counted(examples)

    def _peek(self) -> list[Demonstration]:
        for _ in range(MAX_TOO_LONG_IN_A_ROW):
            if self._ahead is None:
                if (conversation := next(self.conversations, None)) is None:
                    raise UserError("The conversations ran out before `max_steps`.")
                self._ahead = self._examples_of(conversation)
            if self.fitted(self._ahead):
                return self._ahead
            self._counted(unusable := self._ahead)
            self._ahead = None
        cause = f"are longer than `seq_len` = {self.seq_len}" if unusable else "have no message that `loss_mask` names"
        raise UserError(f"{MAX_TOO_LONG_IN_A_ROW} conversations in a row {cause}.")

    def fitted(self, examples: list[Demonstration]) -> list[Demonstration]:
        if self._truncates:
            return [each for each in (whole.cut(self.seq_len + 1) for whole in examples) if each.predicts.any()]
        return examples if all(len(each.token_ids) <= self.seq_len for each in examples) else []

    def _counted(self, examples: list[Demonstration]) -> list[Demonstration]:
        fitted = self.fitted(examples)
        self.taken += 1
        self.too_long += bool(examples and not fitted)
        self.truncated += bool(fitted) and any(len(each.token_ids) > self.seq_len + 1 for each in examples)
        return fitted


def fake_examples(
    config: DemonstrationsConfig, longest: int, vocab_size: int, seed: int, number: int
) -> list[Demonstration]:
    """Made-up tokens in place of the conversation of that number. All but the first are learned."""
    rng = np.random.default_rng([seed, number])
    length = longest if config.length == "fixed" else rng.integers(2, longest, endpoint=True)
    random = config.input_ids == "random"
    return [Demonstration(rng.integers(vocab_size, size=length) if random else np.full(length, number % vocab_size), 1)]
