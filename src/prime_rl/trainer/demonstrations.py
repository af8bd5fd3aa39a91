"""From conversations to the sequences that fine-tuning learns, and how many of them make a step."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, pairwise, takewhile
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig, LossMaskConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.models.tokenizer import Tokenizer, load_tokenizer
from prime_rl.rollouts.batch import Rollout
from prime_rl.tasks.conversations import Conversation
from prime_rl.tasks.demonstrations import demonstrations, load_parts
from prime_rl.tasks.messages import Message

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


MEASURED = 200  # conversations, since tokenising all would take as long as an epoch's reading
MAX_TOO_LONG_FRACTION = 0.5


def check_demonstrations(
    data: DemonstrationsConfig, renderer: RendererConfig, seq_len: int, model: ModelConfig | None
) -> None:
    """Read every row, and with a `model` prove each on its renderer. Raises UserError with the first bad row's line."""
    if data.type == "fake":
        return
    parts = load_parts(data) if data.rows else [list(islice(demonstrations(data, 0), MAX_TOO_LONG_IN_A_ROW))]
    if model is None:
        return
    turns = Turns(load_tokenizer(model), renderer, data.loss_mask)
    for conversation in chain(*parts):
        turns.check(conversation)
    seq_len = data.seq_len or seq_len
    stream = ExampleStream(iter(()), turns.of, seq_len, truncates=bool(data.batch_size))
    conversations, origin = list(chain(*parts)), data.rows.origin if data.rows else "the built-in task"
    if not any(stream.fitted(turns.of(conversation)) for conversation in conversations):
        cause = f"is longer than `seq_len` = {seq_len}" if turns.of(parts[0][0]) else "lacks what `loss_mask` names"
        raise UserError(f"Every conversation of {origin} {cause}.")
    sample = [turns.of(each) for each in random.Random(0).sample(conversations, min(MEASURED, len(conversations)))]
    if (too_long := sum(not stream.fitted(each) for each in sample if each)) > MAX_TOO_LONG_FRACTION * len(sample):
        longest = max(len(example.token_ids) for each in sample for example in each)
        raise UserError(
            f"{too_long} of {len(sample)} measured conversations of {origin} are longer than `seq_len` = {seq_len}, "
            f"and would be left out. The longest has {longest} tokens. Raise `seq_len`, or remove them."
        )


class Turns:
    """Each assistant turn is an example, as a template may rewrite earlier turns. Packing shares what it doesn't."""

    def __init__(self, tokenizer: Tokenizer, renderer: RendererConfig, loss_mask: LossMaskConfig) -> None:
        self._chat, self._loss_mask = Chat(tokenizer, renderer, turn_by_turn=True), loss_mask
        self.end_token_ids = self._chat.stop_token_ids

    def check(self, conversation: list[Message]) -> None:
        """Raise UserError if the renderer refuses it, or would drop a part. It is much quicker than `of`."""
        messages, chat = self._proven(conversation)
        with chat.blaming(messages.place):
            chat.try_render(messages, messages.tools)

    def of(self, conversation: list[Message]) -> list[Demonstration]:
        """The conversation's turns that have something to learn."""
        messages, chat = self._proven(conversation)
        answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        with chat.blaming(messages.place):
            turns = [self._turn(chat, messages, range(start, index)) for start, index in pairwise([0, *answers])]
        return [turn for turn in turns if turn.predicts.any()]

    def _proven(self, conversation: list[Message]) -> tuple[Conversation, Chat]:
        messages = conversation if isinstance(conversation, Conversation) else Conversation(conversation)
        answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        if not answers:
            raise UserError(f"{messages.place} has no answer from the assistant.")
        with self._chat.blaming(messages.place):
            chat = self._chat.given(messages.variables)
            chat.require_whole(messages[: answers[-1] + 1], messages.tools)
        return messages, chat

    def _turn(self, chat: Chat, messages: Conversation, new: range) -> Demonstration:
        """The turn that answers the `new` messages. It learns no earlier one, so that each is learned once."""
        history, answer = messages[: new.stop], list[int]()
        if "weight" in messages[new.stop]:
            prompt_ids = chat.render(history, messages.tools)
        else:
            prompt_ids, answer = chat.render_turn(messages[: new.stop + 1], messages.tools)
        loss_mask = (np.arange(len(prompt_ids) + len(answer)) >= len(prompt_ids)) & self._loss_mask.assistant
        for index in new:
            role = messages[index]["role"]
            if role != "assistant" and self._loss_mask.learns(role) and "weight" not in messages[index]:
                others = [_with_content(history, index, text) for text in ("a", "z")]
                loss_mask[_differing(prompt_ids, [chat.render(each, messages.tools) for each in others])] = True
        return Demonstration(np.array(prompt_ids + answer, np.int64), len(prompt_ids), loss_mask)


def _with_content(messages: list[Message], index: int, text: str) -> list[Message]:
    return [*messages[:index], messages[index] | {"content": text}, *messages[index + 1 :]]


def _differing(token_ids: list[int], others: list[list[int]]) -> slice:
    """Where a message's text lies, given the prompt with other texts in its place. No template says so itself."""
    start = _common_length([token_ids, *others])
    return slice(start, len(token_ids) - _common_length([ids[start:][::-1] for ids in (token_ids, *others)]))


def _common_length(sequences: list[list[int]]) -> int:
    return sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False)))
