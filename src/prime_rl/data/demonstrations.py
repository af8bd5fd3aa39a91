"""Conversations to fine-tune on."""

import random
from collections.abc import Iterator
from typing import TypeVar

from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.data import reverse_text
from prime_rl.data.conversations import Conversation, Message, asked_in, load_conversations
from prime_rl.data.tables import load_table
from prime_rl.errors import UserError

T = TypeVar("T")


def demonstrations(config: DemonstrationsConfig, seed: int) -> Iterator[list[Message]]:
    """An endless stream, shuffled anew for each pass."""
    rng = random.Random(seed)
    if config.rows is not None:
        return _shuffled(_not_held_out(load_conversations(config.rows, config.completion_column), config), rng)
    texts = _shuffled(reverse_text.load_prompts(config.prompts, "train"), rng)
    return (reverse_text.demonstration(text, config, rng) for text in texts)


def _not_held_out(conversations: list[Conversation], config: DemonstrationsConfig) -> list[list[Message]]:
    held_out = [example for table in config.held_out_by for example in load_table(table).held_out]
    own_column = (example.row.get(config.prompt_column) for example in held_out)  # the table may ask another
    unseen = {example.asked for example in held_out} | {cell.strip() for cell in own_column if isinstance(cell, str)}

    def answers_one(messages: list[Message]) -> bool:
        return any(asked_in(messages[:n]) in unseen for n, each in enumerate(messages) if each["role"] == "assistant")

    kept: list[list[Message]] = [each for each in conversations if not (unseen and answers_one(each))]
    if not kept:
        raise UserError("Every demonstration answers a prompt that is held out for evals. Add others.")
    return kept


def _shuffled(items: list[T], rng: random.Random) -> Iterator[T]:
    while True:
        yield from rng.sample(items, len(items))
