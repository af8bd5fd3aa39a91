"""Chat messages as users write them, brought to one form."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

Message = dict[str, Any]

# Each role, and the other names that datasets give it.
ROLES = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "bot", "ai"),
    "tool": ("function", "function_response", "tool_response", "observation", "ipython"),
}
CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is the assistant's call, as JSON
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
LEARNED_IF = ("weight", "loss_scale", "loss", "train", "training")
_MEANINGS = {name: role for role, others in ROLES.items() for name in (role, *others)}


def add_message(messages: list[Message], value: object) -> None:
    """Append the message in its standard form, or raise ValueError.

    It has one of `ROLES` and a text `content`. Where they apply, it also has `reasoning_content`, `tool_calls` in
    OpenAI's form with the arguments decoded, and a `weight` of 0. Other keys are kept as they are.
    """
    if not isinstance(value := _decoded(value), dict):
        raise ValueError(f"a message must be an object with a `role` and a `content`, and is {value!r:.60}.")
    rest = {key: field for key, field in value.items() if field is not None}
    name, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    role = name.strip().lower() if isinstance(name, str) else ""
    calls = _calls(rest.pop("tool_calls", None) or rest.pop("function_call", None) or [])
    if is_a_call := role in CALL_ROLES:
        role, content, calls = "assistant", "", calls or _calls(content)
    if role not in _MEANINGS:
        raise ValueError(f"the `role` must be one of {', '.join(ROLES)}, and is {name!r:.60}.")
    message: Message = {"role": _MEANINGS[role], "content": _text("" if content is None and calls else content)}
    if thoughts := [thought for key in REASONING_KEYS if (thought := _text(rest.pop(key, ""), key)).strip()]:
        message["reasoning_content"] = thoughts[0]
    if calls:
        message["tool_calls"] = calls
    if not _is_learned(rest):
        message["weight"] = 0
    if message["role"] == "tool" and (called := _name_of_call(messages, rest.get("tool_call_id"))):
        message["name"] = called  # as verifiers gives it to a harness's messages
    if is_a_call and messages and messages[-1]["role"] == "assistant":  # one turn, whose parts have a message each
        before = messages.pop()
        message |= before | {"tool_calls": before.get("tool_calls", []) + calls}
    messages.append(message | rest)


def read_tools(tools: Sequence[Any]) -> list[dict[str, Any]]:
    """Each tool in OpenAI's form, though it may be given as the function alone. Raises ValueError."""
    read = []
    for tool in map(_decoded, tools):
        function = tool.get("function") or tool if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool must be a function with a `name`, and is {tool!r:.60}.")
        if function is tool:
            tool = {"type": "function", "function": {key: each for key, each in tool.items() if key != "type"}}
        elif isinstance(function.get("parameters"), str):
            tool = tool | {"function": function | {"parameters": _decoded(function["parameters"])}}
        read.append(tool)
    return read


def without_nulls(value: Any) -> Any:
    """Undo Arrow's padding: it gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def has_padding(tools: Any) -> bool:
    """Whether a schema has a parameter that is null, as in JSON that was exported from Arrow."""
    if isinstance(tools, dict):
        parameters = tools.get("properties")
        return (isinstance(parameters, dict) and None in parameters.values()) or has_padding(list(tools.values()))
    return isinstance(tools, list) and any(map(has_padding, tools))


def characters_in(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(characters_in, value.values()))
    return sum(map(characters_in, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0


def _text(content: object, key: str = "content") -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the `{key}` must be text, and is {content!r:.60}.")
    return content


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _calls(value: object) -> list[dict[str, Any]]:
    calls = _decoded(value)
    return list(map(_call, calls if isinstance(calls, list) else [calls]))


def _call(value: object) -> dict[str, Any]:
    call = _decoded(value)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call must be JSON with a `name` and `arguments`, and is {call!r:.60}.")
    if unknown := without_nulls(function).keys() - {"name", "arguments", "parameters", "id", "type", "index"}:
        raise ValueError(f"a tool call has a `name` and `arguments`, and this one has `{min(unknown)}`.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    own_id = {"id": call["id"]} if call.get("id") else {}
    return own_id | {"type": "function", "function": {"name": function["name"], "arguments": _decoded(arguments)}}


def _name_of_call(messages: list[Message], call_id: object) -> str | None:
    """The function whose result comes next. Results without ids come in the order of their calls."""
    results = sum(1 for _ in takewhile(lambda message: message["role"] == "tool", reversed(messages)))
    calls = messages[-results - 1].get("tool_calls", []) if results < len(messages) else []
    answered = [call for call in calls if call.get("id") == call_id] if call_id else calls[results:]
    return answered[0]["function"]["name"] if answered else None


def _is_learned(message: Message) -> bool:
    """Takes the keys that say so out of the message."""
    if message.get("train_detail"):
        raise ValueError("a message is learned whole or not at all, so it can't have `train_detail`.")
    flags = {key: message.pop(key) for key in (*LEARNED_IF, "masked") if key in message}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise ValueError(f"a message is learned whole or not at all, so `{key}` must be 0 or 1, not {flag!r:.60}.")
    return not flags.pop("masked", False) and all(flags.values())


def _decoded(value: Any) -> Any:
    """The object or list that a text spells in JSON. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
