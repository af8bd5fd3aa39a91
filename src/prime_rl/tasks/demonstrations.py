"""The conversations that supervised training learns from."""

import random
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.errors import UserError
from prime_rl.tasks.conversations import Conversation, as_messages, asked_in, load_conversations, prompt_of
from prime_rl.tasks.datasets import interleaved
from prime_rl.tasks.messages import Message
from prime_rl.tasks.reverse_text import data as reverse_text
from prime_rl.tasks.tables import load_table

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


def load_parts(config: DemonstrationsConfig) -> list[list[list[Message]]]:
    """The user's conversations in each subset or split of the mix, without those that are held out."""
    return [_not_held_out(load_conversations(rows, config.completion_column), config) for rows in config.parts]


def _epoch(config: DemonstrationsConfig, seed: int) -> list[list[Message]]:
    parts = load_parts(config)
    if len(parts) == 1:
        return parts[0]
    mixed = interleaved(list(map(len, parts)), config.probabilities, config.stopping_strategy, config.seed_or(seed))
    return [parts[part][row] for part, row in mixed]


def _not_held_out(conversations: list[Conversation], config: DemonstrationsConfig) -> list[list[Message]]:
    held_out = [example for table in config.held_out_by for example in load_table(table).held_out]
    unseen = {example.asked for example in held_out}
    for example in held_out:
        with suppress(UserError):  # the table may ask another column than ours, and need not have ours
            unseen.add(asked_in(Conversation(as_messages(prompt_of(example.row, config)))))

    def answers_one(messages: list[Message]) -> bool:
        return any(asked_in(messages[:n]) in unseen for n, each in enumerate(messages) if each["role"] == "assistant")

    kept: list[list[Message]] = [each for each in conversations if not (unseen and answers_one(each))]
    if not kept:
        raise UserError("Every demonstration answers a prompt that is held out for evals. Add others.")
    return kept


def _epochs(items: list[T], rng: random.Random, shuffle: bool) -> Iterator[T]:
    while True:
        yield from rng.sample(items, len(items)) if shuffle else items
