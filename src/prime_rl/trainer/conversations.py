"""From conversations to the tokens that fine-tuning learns."""

import logging
from collections.abc import Iterator
from itertools import pairwise, takewhile

import numpy as np
from jinja2 import TemplateError

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import LossMaskConfig
from prime_rl.data.conversations import Conversation, Message
from prime_rl.errors import UserError
from prime_rl.models.chat import KEY, Chat
from prime_rl.models.tokenizer import Tokenizer, encode
from prime_rl.trainer.examples import Example, ExampleStream

logger = logging.getLogger(__name__)


class Examples(ExampleStream):
    """The assistant's turns in these conversations."""

    def __init__(
        self,
        conversations: Iterator[list[Message]],
        tokenizer: Tokenizer,
        seq_len: int,
        renderer: RendererConfig | None = None,
    ) -> None:
        super().__init__(conversations, Turns(tokenizer, renderer or RendererConfig(), LossMaskConfig()).of, seq_len)
        self.tokenizer = tokenizer


class Turns:
    """Each assistant turn is an example, as a template may rewrite earlier turns. Packing shares what it doesn't."""

    def __init__(self, tokenizer: Tokenizer, renderer: RendererConfig, loss_mask: LossMaskConfig) -> None:
        self.tokenizer, self._loss_mask = tokenizer, loss_mask
        self._chat = Chat(tokenizer, renderer, turn_by_turn=True)
        self._kept_roles: set[tuple[str, ...]] = set()
        self._warned = False

    def of(self, conversation: list[Message]) -> list[Example]:
        """Those that have something to learn."""
        messages = conversation if isinstance(conversation, Conversation) else Conversation(conversation)
        answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        if not answers:
            raise UserError(f"{messages.place} has no answer from the assistant.")
        try:
            self._require_every_role(messages)
            turns = [self._masked(messages, range(start, index)) for start, index in pairwise([0, *answers])]
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{messages.place}: the renderer `{self._chat.name}` refuses it: {error}") from error
        return [turn for turn in turns if turn.predicts.any()]

    def _masked(self, messages: Conversation, new: range) -> Example:
        """The turn that answers the `new` messages. It learns no earlier one, so that each is learned once."""
        turn = self._turn(messages, new.stop)
        prompt_ids = turn.token_ids[: turn.prompt_length].tolist()
        loss_mask = (np.arange(len(turn.token_ids)) >= turn.prompt_length) & self._loss_mask.assistant
        for index in new:
            if (role := messages[index]["role"]) != "assistant" and self._loss_mask.learns(role):
                others = [_with_content(messages[: new.stop], index, text) for text in ("a", "z")]
                loss_mask[_differing(prompt_ids, [self._chat.render(each, messages.tools) for each in others])] = True
        return Example(turn.token_ids, turn.prompt_length, loss_mask)

    def _require_every_role(self, messages: Conversation) -> None:
        """Templates skip a role that they don't know, or know only in another place, without a word."""
        for index, message in enumerate(messages):
            roles = tuple(each["role"] for each in messages[max(index - 1, 0) : index + 1])
            if roles in self._kept_roles:
                continue
            one, other = (self._chat.render_finished(_with_content(messages, index, text)) for text in ("a", "a b c"))
            if one == other:
                raise UserError(
                    f"{messages.place}, message {index + 1}: the renderer `{self._chat.name}` would leave out this "
                    f"{message['role']} message. Give it another role, or change {KEY}."
                )
            self._kept_roles.add(roles)

    def _turn(self, messages: Conversation, index: int) -> Example:
        prompt_ids = self._chat.render(messages[:index], messages.tools)
        whole_ids = self._chat.render_finished(messages[: index + 1], messages.tools)
        if whole_ids[: len(prompt_ids)] == prompt_ids:
            answer = whole_ids[len(prompt_ids) :]
        else:  # a token spans the boundary, which it can't when the model is prompted
            prompt, whole = self._decode(prompt_ids), self._decode(whole_ids)
            if not whole.startswith(prompt):
                raise UserError(f"{messages.place}: the chat template does not write the answer after its own prompt.")
            answer = encode(self.tokenizer, whole[len(prompt) :])
        return Example(np.array(prompt_ids + self._up_to_its_end(answer), np.int64), len(prompt_ids))

    def _up_to_its_end(self, answer: list[int]) -> list[int]:
        """What follows the end token, such as a newline or a second end token, is the template's and never sampled."""
        ends = [index for index, token in enumerate(answer) if token in self._chat.stop_token_ids]
        if not ends:
            if not self._warned:
                logger.warning("The chat template puts no end token after an answer: the model won't learn to stop.")
            self._warned = True
            return answer
        while len(ends) > 1 and not self._decode(answer[ends[-2] + 1 : ends[-1]]).strip():
            ends.pop()
        return answer[: ends[-1] + 1]

    def _decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)


def _with_content(messages: list[Message], index: int, text: str) -> list[Message]:
    return [*messages[:index], messages[index] | {"content": text}, *messages[index + 1 :]]


def _differing(token_ids: list[int], others: list[list[int]]) -> slice:
    """Where a message's text lies, given the prompt with other texts in its place. No template says so itself."""
    start = _common_length([token_ids, *others])
    return slice(start, len(token_ids) - _common_length([ids[start:][::-1] for ids in (token_ids, *others)]))


def _common_length(sequences: list[list[int]]) -> int:
    return sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False)))
