"""From conversations to the tokens that fine-tuning learns."""

import random
from itertools import chain, islice, pairwise, takewhile

import numpy as np

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import DemonstrationsConfig, LossMaskConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.data.conversations import Conversation
from prime_rl.data.demonstrations import demonstrations, load_parts
from prime_rl.data.messages import Message
from prime_rl.errors import UserError
from prime_rl.models.chat import Chat
from prime_rl.models.tokenizer import Tokenizer, load_tokenizer
from prime_rl.trainer.examples import MAX_TOO_LONG_IN_A_ROW, Demonstration, ExampleStream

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
