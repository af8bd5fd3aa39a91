"""The conversation that a row holds."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from prime_rl.configs.data import RowsConfig
from prime_rl.errors import UserError
from prime_rl.files.rows import Row, plain_name
from prime_rl.files.text import require_whole_characters
from prime_rl.tasks.datasets import rows_of
from prime_rl.tasks.messages import Message, add_message, characters_in, has_padding, read_tools, without_nulls

LIST_COLUMNS = ("messages", "conversations", "conversation")
INSTRUCTION = "instruction"  # Alpaca's and Dolly's prompt column, whose prompt goes on in other columns
MAX_CHARACTERS = 4_000_000  # about a million tokens. A tokenizer takes a hundred bytes or more for each
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class TooLarge(UserError):
    """A conversation has more than `MAX_CHARACTERS`."""


class Conversation(list[Message]):
    """Messages in their standard form, with the tools and the chat template's variables that go with them.

    `place` says where they are from, for errors.
    """

    def __init__(
        self,
        messages: Iterable[object],
        place: str = "",
        tools: Sequence[Any] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        messages, self._place, self.variables = list(messages), place, variables or {}
        if (size := characters_in([messages, tools, variables])) > MAX_CHARACTERS:
            raise TooLarge(
                f"{place or _quoted(messages)}: it has {size:,} characters, and the limit for a prompt or a "
                f"conversation is {MAX_CHARACTERS:,}."
            )
        for number, value in enumerate(messages, 1):
            try:
                add_message(self, value)
            except ValueError as error:
                raise UserError(f"{place or _quoted(messages)}, message {number}: {error}") from None
        try:
            self.tools = read_tools(tools) if tools else None
        except ValueError as error:
            raise UserError(f"{self.place}: {error}") from None

    @property
    def place(self) -> str:
        return self._place or _quoted(self)


def asked_in(messages: Iterable[Message]) -> str:
    """What the user has said. A held-out prompt is known by this, whatever system message it comes with."""
    return "\n\n".join(message["content"].strip() for message in messages if message["role"] == "user")


def load_conversations(config: RowsConfig, completion_column: str = "completion") -> list[Conversation]:
    """Each row has a list of messages, or else a prompt and its completion."""
    # Columns that the config names go before a list of messages that the row also has.
    is_default = (config.prompt_column, completion_column) == ("prompt", "completion")
    lists = LIST_COLUMNS if is_default else ()
    rows = rows_of(config, *lists, completion_column, *[INSTRUCTION] * (completion_column == "completion"))
    if not rows:
        raise UserError(f"{config.origin} has no conversations.")
    return [_demonstration(row, lists, config, completion_column) for row in rows]


def prompt_columns(config: RowsConfig) -> list[str]:
    """Those that may hold a row's prompt. The first that it has counts."""
    return [config.prompt_column, *[INSTRUCTION] * (config.prompt_column == "prompt")]


def prompt_of(row: Row, config: RowsConfig) -> str | list[Any]:
    """The row's prompt, as text or as a list of messages."""
    column = next((name for name in prompt_columns(config) if name in row), config.prompt_column)
    if (messages := _listed_messages(row, column)) is not None:
        return messages
    text = row.text(column)
    if plain_name(column) != INSTRUCTION:
        return text
    if more := _filled(row, config, "input", *["context"] * ("response" in row)):
        text += "\n\n" + (str(row[more]) if type(row[more]) is int else row.text(more))
    pairs = _list(row, "history") if _filled(row, config, "history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"{row.place}: `history` must be a list of [question, answer] pairs, and is {pairs!r:.60}.")
    earlier = [each for pair in pairs for each in (*as_messages(pair[0]), {"role": "assistant", "content": pair[1]})]
    return [*earlier, *as_messages(text)] if earlier else text


def as_messages(prompt: str | list[Any]) -> list[Any]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def conversation_of(row: Row, messages: list[Any], config: RowsConfig) -> Conversation:
    """The messages, with the system message, the tools and the template's variables from the row's other columns."""
    try:
        tools = _list(row, column) if (column := _filled(row, config, "tools", "functions")) else None
    except UserError as error:
        raise UserError(f"{error} If the column has another meaning, add it to `data.ignore_columns`.") from None
    if row.padded or has_padding(tools):
        messages, tools = without_nulls(messages), without_nulls(tools)
    conversation = Conversation(messages, row.place, tools, _variables(row, config))
    has_its_own = bool(conversation) and conversation[0]["role"] == "system"
    if column := _filled(row, config, "system", "system_prompt"):
        system = _listed_messages(row, column) or [{"role": "system", "content": row.text(column)}]
        system = Conversation(system, row.place)
        if not has_its_own:
            conversation[:0] = system
        elif [each["content"].strip() for each in system] != [conversation[0]["content"].strip()]:
            raise UserError(
                f"{row.place}: it has a system message, and another in the column `{column}`. Remove one, or add "
                f'"{column}" to `data.ignore_columns`.'
            )
    elif config.system_prompt and not has_its_own:
        conversation.insert(0, {"role": "system", "content": config.system_prompt})
    require_whole_characters([conversation, conversation.tools, conversation.variables], row.place)
    return conversation


def _demonstration(row: Row, lists: tuple[str, ...], config: RowsConfig, completion_column: str) -> Conversation:
    answers = [completion_column, *["output", "response"] * (completion_column == "completion" and INSTRUCTION in row)]
    if column := next((name for name in lists if row.get(name)), None):
        messages = _list(row, column)
    elif column := next((name for name in answers if name in row), None):
        messages = [*as_messages(prompt_of(row, config)), *_completion(row, column)]
    elif any(name in row for name in lists):
        messages = []
    else:
        raise row.lacks(*lists, *answers)
    conversation = conversation_of(row, messages, config)
    if len(messages) < 2 or conversation[-1]["role"] != "assistant":
        raise UserError(f"{row.place}: `messages` must hold a prompt and end with the assistant's answer.")
    if all("weight" in message for message in conversation if message["role"] == "assistant"):
        raise UserError(f"{row.place}: every answer has a weight of 0, so there is nothing to learn.")
    return conversation


def _completion(row: Row, column: str) -> list[Any]:
    if (messages := _listed_messages(row, column)) is not None:
        return messages
    is_a_number = type(row[column]) is int  # a float has lost the way that it was written
    return [{"role": "assistant", "content": str(row[column]) if is_a_number else row.text(column)}]


def _variables(row: Row, config: RowsConfig) -> dict[str, Any]:
    if not (column := _filled(row, config, "chat_template_kwargs")):
        return {}
    value = row.parsed(column) if isinstance(row[column], str) else row[column]
    if not isinstance(value, dict):
        raise UserError(f"{row.place}: `{column}` must be an object, and is {value!r:.60}.")
    return without_nulls(value)


def _filled(row: Row, config: RowsConfig, *columns: str) -> str | None:
    """The first of these optional columns in which the row has something, unless the config gives it another use."""
    taken = set(map(plain_name, (config.prompt_column, *config.ignore_columns)))
    for column in columns:
        value = None if column in taken else row.get(column)
        if (value.strip() if isinstance(value, str) else value) not in (None, "", [], {}):
            return column
    return None


def _listed_messages(row: Row, column: str) -> list[Any] | None:
    """The cell's list, which a CSV can hold only as text. None if the cell is something else."""
    value = row[column]
    value = row.parsed(column) if isinstance(value, str) and _MESSAGES.match(value) else value
    return value if isinstance(value, list) else None


def _list(row: Row, column: str) -> list[Any]:
    value = row.parsed(column) if isinstance(row[column], str) else row[column]  # a CSV can hold it only as text
    if not isinstance(value, list):
        raise UserError(f"{row.place}: `{column}` must be a list of objects, and is {value!r:.60}.")
    return value


def _quoted(messages: list[Any]) -> str:
    return f"The conversation {messages!s:.200}"
