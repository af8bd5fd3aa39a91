"""From conversations to the tokens that fine-tuning learns."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from prime_rl.errors import UserError
from prime_rl.trainer.packing import Indices

Conversation = list[dict[str, str]]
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

    def __init__(self, conversations: Iterator[Conversation], tokenizer: PreTrainedTokenizerBase, seq_len: int) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"The tokenizer of {tokenizer.name_or_path} has no chat template.")
        self.conversations, self.tokenizer, self.seq_len = conversations, tokenizer, seq_len
        self.too_long = 0

    def take(self, count: int) -> list[Example]:
        """The turns of the next `count` conversations that fit in `seq_len`."""
        return [example for _ in range(count) for example in self._next_that_fits()]

    def _next_that_fits(self) -> list[Example]:
        for _ in range(MAX_TOO_LONG_IN_A_ROW):
            if (messages := next(self.conversations, None)) is None:
                raise UserError("The conversations ran out before `max_steps`.")
            answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
            if not answers:
                raise UserError(f"This conversation has no answer from the assistant: {messages!s:.200}")
            turns = [self._turn(messages[: index + 1]) for index in answers]
            if all(len(turn.token_ids) <= self.seq_len for turn in turns):
                return turns
            self.too_long += 1
        raise UserError(f"{MAX_TOO_LONG_IN_A_ROW} conversations in a row are longer than `seq_len` = {self.seq_len}.")

    def _turn(self, messages: Conversation) -> Example:
        try:
            prompt = self.tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
            whole = self.tokenizer.apply_chat_template(messages, tokenize=False)
        except TemplateError as error:
            raise UserError(f"The chat template refuses {messages!s:.200}: {error}") from error
        if not whole.startswith(prompt):
            raise UserError(f"The chat template does not write the answer after its own prompt in {messages!s:.200}")
        prompt_ids, whole_ids = self._encode(prompt), self._encode(whole)
        if whole_ids[: len(prompt_ids)] == prompt_ids:
            answer = whole_ids[len(prompt_ids) :]
        else:  # a token spans the boundary, which it can't when the model is prompted
            answer = self._encode(whole[len(prompt) :])
        if self.tokenizer.eos_token_id in answer:  # what follows it is the template's, and is never sampled
            answer = answer[: len(answer) - answer[::-1].index(self.tokenizer.eos_token_id)]
        return Example(np.array(prompt_ids + answer, np.int64), len(prompt_ids))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
