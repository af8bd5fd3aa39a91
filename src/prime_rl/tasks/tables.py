"""A table of prompts, with the rows that are held out for evals."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from hashlib import sha256

from prime_rl.configs.data import EVAL_FRACTION, TableConfig
from prime_rl.errors import UserError
from prime_rl.files.rows import Row
from prime_rl.files.text import require_whole_characters
from prime_rl.tasks.conversations import Conversation, as_messages, asked_in, conversation_of, prompt_columns, prompt_of
from prime_rl.tasks.datasets import rank, rows_of
from prime_rl.tasks.messages import Message


@dataclass(frozen=True)
class Example:
    """One row of a table."""

    row: Row
    prompt: str | list[Message]  # as the rewards get it
    conversation: Conversation  # all that the model is prompted with
    key: str  # of the row's content, so it is the same wherever the row stands and however it is read

    @property
    def asked(self) -> str:
        return self.prompt.strip() if isinstance(self.prompt, str) else asked_in(self.prompt)

    def is_among(self, marks: set[str]) -> bool:
        return self.asked in marks or self.key in marks


@dataclass(frozen=True)
class Table:
    columns: list[str]  # those of any row
    train: list[Example]
    held_out: list[Example]  # in an order that is random and fixed, so that the first few are a fair sample


def marks_of(examples: Iterable[Example]) -> set[str]:
    """What another table knows them by: the same prompt, or the same row with its prompt in another column."""
    return {mark for example in examples for mark in (example.asked, example.key)}


def load_table(config: TableConfig) -> Table:
    as_stored = rows_of(config, *prompt_columns(config))
    rows = [_with_json_read(row, config.json_columns) for row in as_stored]
    if not rows:
        raise UserError(f"{config.origin} has no rows.")
    for row in rows:
        require_whole_characters(row.cells, row.place)
    if missing := [name for name in config.json_columns if not any(name in row for row in rows)]:
        raise rows[0].lacks(missing[0])
    copies: Counter[str] = Counter()
    examples = [_example(row, config, _key(own, copies)) for row, own in zip(rows, as_stored, strict=True)]
    ranks = [rank(example.asked) for example in examples]
    bound = _held_out_below(ranks, EVAL_FRACTION if config.eval_fraction is None else config.eval_fraction)
    held_out = sorted((ranks[n], examples[n].key, n) for n in range(len(rows)) if ranks[n] < bound)
    return Table(
        columns=list(dict.fromkeys(name for row in rows for name in row.cells)),
        train=[example for example, own in zip(examples, ranks, strict=True) if own >= bound],
        held_out=[examples[n] for *_, n in held_out],
    )


def _held_out_below(ranks: list[float], fraction: float) -> float:
    """By chance a small table may have no prompt on one side of the fraction. That side then gets the nearest one."""
    if fraction in (0, 1):
        return fraction and math.inf
    return min(max(fraction, math.nextafter(min(ranks), 1)), max(ranks))


def _example(row: Row, config: TableConfig, key: str) -> Example:
    prompt = prompt_of(row, config)
    conversation = conversation_of(row, as_messages(prompt), config)
    if not prompt or conversation[-1]["role"] not in ("user", "tool"):
        raise UserError(
            f"{row.place}: the messages in {config.prompt_column!r} must end with the user's, for the model to answer."
        )
    if isinstance(prompt, str) and not config.conversational:
        return Example(row, prompt, conversation, key)
    own = len(Conversation(as_messages(prompt)))  # the system message of a column or of the config is not among them
    return Example(row, conversation[-own:], conversation, key)


def _with_json_read(row: Row, columns: list[str]) -> Row:
    for column in columns:
        if (name := row.name_of(column)) and isinstance(text := row.cells[name], str):
            row = replace(row, cells=row.cells | {name: row.parsed(name) if text.strip() else None})
    return row


def _key(row: Row, copies: Counter[str]) -> str:
    digest = sha256(ascii(sorted(row.cells.items())).encode()).hexdigest()[:16]
    copies[digest] += 1
    return digest if copies[digest] == 1 else f"{digest}-{copies[digest]}"
