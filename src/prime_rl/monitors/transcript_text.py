"""Transcripts as text. All that a model or a task wrote is quoted, so that none of it can pass for our own lines."""

import shlex
from collections.abc import Iterator
from typing import Any

from prime_rl.errors import shortened
from prime_rl.monitors.console import printable, printable_lines
from prime_rl.rollouts.transcripts import Message, ShownMessage, Transcript, as_json
from prime_rl.run.folder import RunFolder

LABEL_WIDTH = 10
MAX_FIELD_CHARS = 300
MAX_GLIMPSE_CHARS = 160
PROMPT_FIELDS = ("prompt", "system_prompt")


def rollouts_command(folder: RunFolder, *arguments: object) -> str:
    return shlex.join(["uv", "run", "rollouts", str(folder.path), *map(str, arguments)])


def task_lines(transcript: Transcript) -> Iterator[str]:
    """Show what a group shares: the row's fields, as JSON so that 12 differs from "12", and the prompt."""
    for name, value in own_fields(transcript).items():
        yield _labelled("field", printable(f"{name} = {shortened(as_json(value), MAX_FIELD_CHARS)}"))
    yield from message_lines(transcript.split()[0])


def rollout_lines(transcript: Transcript) -> Iterator[str]:
    yield f"  {outcome(transcript)}"
    yield from message_lines(transcript.split()[1])
    for name, text in transcript.extra.items():
        yield _labelled("extra", printable(f"{name} = {as_json(text)}"))


def message_lines(messages: list[Message]) -> Iterator[str]:
    for message in messages:
        for label, text in _parts(message):
            first, *more = _quoted(text).split("\n")
            yield _labelled(printable(label), first)
            yield from (_labelled("", f"| {line}") for line in more)


def plain(messages: list[Message]) -> str:
    """Join messages for a table's cell. One message that is only text stands without a label."""
    parts = [part for message in messages for part in _parts(message)]
    return parts[0][1] if len(parts) == 1 else "\n\n".join(f"{label}: {text}" for label, text in parts)


def glimpse(transcript: Transcript) -> list[str]:
    """Give three short lines: how it did on which row, the end of its prompt, and its last reply."""
    prompt, rest = transcript.split()
    fields = own_fields(transcript)
    row = f"  {shortened(as_json(fields), MAX_GLIMPSE_CHARS)}" if fields else ""
    lines = [printable(f"  {shortened(outcome(transcript), 2 * MAX_GLIMPSE_CHARS)}{row}")]
    for message in (*prompt[-1:], *[each for each in rest if each.get("role") == "assistant"][-1:]):
        label, text = _parts(message)[-1]
        lines.append(_labelled(printable(label), printable(_quoted(shortened(text, MAX_GLIMPSE_CHARS)))))
    return lines


def outcome(transcript: Transcript) -> str:
    """Put on one line each reward, the advantage, how it ended, and why it was not trained on."""
    each = transcript
    parts = ", ".join(f"{name} {_number(value)}" for name, value in each.rewards.items())
    facts = [
        each.agent != "agent" and f"agent {each.agent}",
        f"reward {_number(each.reward)}" + (f" ({parts})" if parts else ""),
        each.advantage is not None and f"advantage {each.advantage + 0.0:+.4g}",
        each.turn_advantages and f"by turn {', '.join(f'{value:+.4g}' for value in each.turn_advantages)}",
        each.output_tokens and f"{each.output_tokens} tokens",
        each.finish_reason == "length" and "CUT OFF",
        each.malformed_tool_calls and f"malformed tool calls {each.malformed_tool_calls}",
        each.policy_version is not None and f"policy {each.policy_version}",
        f"DROPPED as {each.dropped}: {each.detail}" if each.dropped else each.detail and f"left out, {each.detail}",
    ]
    return printable("  ".join(fact for fact in facts if isinstance(fact, str) and fact))


def own_fields(transcript: Transcript) -> dict[str, Any]:
    """Give the row's fields, but for the prompt, which its messages show."""
    contents = [message.get("content") for message in transcript.messages]

    def is_shown(prompt: Any) -> bool:
        return bool(contents) and (not isinstance(prompt, str) or prompt in contents)

    return {name: value for name, value in transcript.task.items() if not (name in PROMPT_FIELDS and is_shown(value))}


def _parts(message: Message) -> list[tuple[str, str]]:
    """Label its reasoning, its content and its tool calls."""
    shown = ShownMessage.of(message)
    parts = [("reasoning", shown.reasoning)] if shown.reasoning else []
    if shown.content or not shown.calls:
        parts.append((shown.role, shown.content))
    return parts + [("calls", str(call)) for call in shown.calls]


def _quoted(text: str) -> str:
    """Quote text with the white space at its edges, which fails many a comparison, as escapes unless a space."""
    blank = "".join(character for character in set(text) if character == " " or not character.isprintable())
    start = len(text) - len(text.lstrip(blank))
    end = max(start, len(text.rstrip(blank)))
    before, after = (edge.encode("unicode_escape").decode() for edge in (text[:start], text[end:]))
    return f'"{before}{printable_lines(text[start:end])}{after}"'


def _labelled(label: str, text: str) -> str:
    return f"    {label:<{LABEL_WIDTH}} {text}"


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"
