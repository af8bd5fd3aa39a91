"""Conversations to fine-tune on."""

import random
from collections.abc import Iterator
from typing import TypeVar

from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.data import reverse_text
from prime_rl.data.conversations import Conversation, Message, asked_in, load_conversations
from prime_rl.data.datasets import interleaved
from prime_rl.data.tables import load_table
from prime_rl.errors import UserError

T = TypeVar("T")


def demonstrations(config: DemonstrationsConfig, seed: int) -> Iterator[list[Message]]:
    """An endless stream, shuffled anew for each epoch. Fake data has no conversations."""
    rng = random.Random(config.seed_or(seed))
    if config.type == "fake":
        return iter(())
    if config.rows is not None:
        return _epochs(_epoch(config, seed), rng, config.shuffle)
    texts = _epochs(reverse_text.load_prompts(config.prompts, "train"), rng, config.shuffle)
    return (reverse_text.demonstration(text, config, rng) for text in texts)


def validation_set(config: DemonstrationsConfig, seed: int) -> list[list[Message]]:
    """One epoch. Of the built-in task, it is the prompts that training leaves out."""
    if config.rows is not None:
        return _epoch(config, seed)
    rng = random.Random(config.seed_or(seed))
    return [reverse_text.demonstration(text, config, rng) for text in reverse_text.load_prompts(config.prompts, "eval")]


def _epoch(config: DemonstrationsConfig, seed: int) -> list[list[Message]]:
    parts = [_not_held_out(load_conversations(rows, config.completion_column), config) for rows in config.parts]
    if len(parts) == 1:
        return parts[0]
    mixed = interleaved(list(map(len, parts)), config.probabilities, config.stopping_strategy, config.seed_or(seed))
    return [parts[part][row] for part, row in mixed]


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


def _epochs(items: list[T], rng: random.Random, shuffle: bool) -> Iterator[T]:
    while True:
        yield from rng.sample(items, len(items)) if shuffle else items
