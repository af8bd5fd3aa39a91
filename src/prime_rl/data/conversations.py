"""Conversations, in the forms that chat datasets use."""

import re
from collections.abc import Iterable
from typing import Any

from prime_rl.configs.data import RowsConfig
from prime_rl.data.datasets import rows_of
from prime_rl.errors import UserError
from prime_rl.files.row import Row
from prime_rl.files.text import require_whole_characters

Message = dict[str, Any]

LIST_COLUMNS = ("messages", "conversations", "conversation")
# Each role, and the other names that datasets give it.
ROLES = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("function", "function_response", "observation", "ipython"),
}
_MEANINGS = {name: role for role, others in ROLES.items() for name in (role, *others)}
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class Conversation(list[Message]):
    """Messages that each have one of `ROLES` and a text `content`. `place` says where they are from, for errors."""

    def __init__(self, messages: Iterable[object], place: str = "", tools: list[Any] | None = None) -> None:
        super().__init__()
        self._place, self.tools = place, tools
        messages = list(messages)
        for number, value in enumerate(messages, 1):
            try:
                self.append(_message(value))
            except ValueError as error:
                raise UserError(f"{place or _quoted(messages)}, message {number}: {error}") from None

    @property
    def place(self) -> str:
        return self._place or _quoted(self)


def asked_in(messages: Iterable[Message]) -> str:
    """What the user has said. A held-out prompt is known by this, whatever system message it comes with."""
    return "\n\n".join(message["content"].strip() for message in messages if message["role"] == "user")


def load_conversations(config: RowsConfig, completion_column: str = "completion") -> list[Conversation]:
    """Each row has a list of messages, or else a prompt and its completion."""
    # Columns that the config names go before a list of messages that the row also has.
    lists = LIST_COLUMNS if (config.prompt_column, completion_column) == ("prompt", "completion") else ()
    rows = rows_of(config, *lists, completion_column)
    if not rows:
        raise UserError(f"{config.origin} has no conversations.")
    return [_conversation(row, lists, config, completion_column) for row in rows]


def _conversation(row: Row, lists: tuple[str, ...], config: RowsConfig, completion_column: str) -> Conversation:
    if column := next((name for name in lists if row.get(name)), None):
        messages = _list(row, column)
    elif completion_column in row:
        messages = [
            *_as_messages(row, config.prompt_column, "user"),
            *_as_messages(row, completion_column, "assistant"),
        ]
    elif any(name in row for name in lists):
        messages = []
    else:
        raise row.lacks(*lists, completion_column)
    conversation = Conversation(messages, row.place, _list(row, "tools") if row.get("tools") else None)
    if len(conversation) < 2 or conversation[-1]["role"] != "assistant":
        raise UserError(f"{row.place}: `messages` must hold a prompt and end with the assistant's answer.")
    if row.get("system") and conversation[0]["role"] != "system":
        conversation[:0] = Conversation(_as_messages(row, "system", "system"), row.place)
    if config.system_prompt and conversation[0]["role"] != "system":
        conversation.insert(0, {"role": "system", "content": config.system_prompt})
    require_whole_characters([conversation, conversation.tools], row.place)
    return conversation


def listed_messages(row: Row, column: str) -> list[Any] | None:
    """The cell's list, which a CSV can hold only as text. None if the cell is something else."""
    value = row[column]
    value = row.parsed(column) if isinstance(value, str) and _MESSAGES.match(value) else value
    return value if isinstance(value, list) else None


def _list(row: Row, column: str) -> list[Any]:
    value = row.parsed(column) if isinstance(row[column], str) else row[column]  # a CSV can hold it only as text
    if not isinstance(value, list):
        raise UserError(f"{row.place}: `{column}` must be a list of objects, and is {value!r:.60}.")
    return value


def _as_messages(row: Row, column: str, role: str) -> list[Any]:
    if (messages := listed_messages(row, column)) is not None:
        return messages
    is_a_number = role == "assistant" and type(row[column]) is int  # a float has lost the way that it was written
    return [{"role": role, "content": str(row[column]) if is_a_number else row.text(column)}]


def _quoted(messages: list[Any]) -> str:
    return f"The conversation {messages!s:.200}"


def _message(value: object) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f"a message must be an object with a `role` and a `content`, and is {value!r:.60}.")
    message = {key: field for key, field in value.items() if field is not None}  # parquet gives every row every key
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    if not isinstance(role, str) or role.strip().lower() not in _MEANINGS:
        raise ValueError(f"the `role` must be one of {', '.join(ROLES)}, and is {role!r:.60}.")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the `content` must be text, and is {content!r:.60}.")
    return {"role": _MEANINGS[role.strip().lower()], "content": content, **message}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
