"""From conversations to the tokens that fine-tuning learns."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jinja2 import TemplateError

from prime_rl.configs.renderer import RendererConfig
from prime_rl.data.conversations import Conversation, Message
from prime_rl.errors import UserError
from prime_rl.models.chat import KEY, Chat
from prime_rl.models.tokenizer import Tokenizer, encode
from prime_rl.trainer.packing import Indices

logger = logging.getLogger(__name__)

MAX_TOO_LONG_IN_A_ROW = 1000


@dataclass(frozen=True, eq=False)
class Example:
    """One assistant turn, after the prompt that the server would be given for it."""

    token_ids: Indices
    prompt_length: int

    @property
    def answer(self) -> Indices:
        return self.token_ids[self.prompt_length :]


class Examples:
    """Each assistant turn is an example, as a template may rewrite earlier turns. Packing shares what it doesn't."""

    def __init__(
        self,
        conversations: Iterator[list[Message]],
        tokenizer: Tokenizer,
        seq_len: int,
        renderer: RendererConfig | None = None,
    ) -> None:
        self.conversations, self.tokenizer, self.seq_len = conversations, tokenizer, seq_len
        self.too_long = 0
        self._chat = Chat(tokenizer, renderer or RendererConfig(), turn_by_turn=True)
        self._kept_roles: set[tuple[str, ...]] = set()
        self._warned = False

    def take(self, count: int) -> list[Example]:
        """The turns of the next `count` conversations that fit in `seq_len`."""
        return [example for _ in range(count) for example in self._next_that_fits()]

    def _next_that_fits(self) -> list[Example]:
        for _ in range(MAX_TOO_LONG_IN_A_ROW):
            if (messages := next(self.conversations, None)) is None:
                raise UserError("The conversations ran out before `max_steps`.")
            turns = self._turns(messages if isinstance(messages, Conversation) else Conversation(messages))
            if all(len(turn.token_ids) <= self.seq_len for turn in turns):
                return turns
            self.too_long += 1
        raise UserError(f"{MAX_TOO_LONG_IN_A_ROW} conversations in a row are longer than `seq_len` = {self.seq_len}.")

    def _turns(self, messages: Conversation) -> list[Example]:
        answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        if not answers:
            raise UserError(f"{messages.place} has no answer from the assistant.")
        try:
            self._require_every_role(messages)
            return [self._turn(messages, index) for index in answers]
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{messages.place}: the renderer `{self._chat.name}` refuses it: {error}") from error

    def _require_every_role(self, messages: Conversation) -> None:
        """Templates skip a role that they don't know, or know only in another place, without a word."""
        for index, message in enumerate(messages):
            roles = tuple(each["role"] for each in messages[max(index - 1, 0) : index + 1])
            if roles in self._kept_roles:
                continue
            one, other = (
                self._chat.render_finished([*messages[:index], message | {"content": text}, *messages[index + 1 :]])
                for text in ("a", "a b c")
            )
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
