"""The messages of an episode, for its transcript."""

from collections.abc import Sequence
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.types import content_text

from prime_rl.data.conversations import MAX_CHARACTERS
from prime_rl.orchestrator.environments.messages import sendable
from prime_rl.rollouts.transcripts import Message


class MessageLog:
    """Each message once, in order. If a prompt rewrites the history, what it changed follows the earlier messages."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._history: list[vf.Message] = []

    def add_prompt(self, prompt: Sequence[vf.Message]) -> None:
        known = 0
        while known < min(len(prompt), len(self._history)) and _gist(prompt[known]) == _gist(self._history[known]):
            known += 1
        self._history = list(prompt[:known])
        for message in prompt[known:]:
            self.add(message)

    def add(self, message: vf.Message, malformed_calls: Sequence[str] = ()) -> None:
        """Record a message. The text of a reply's malformed calls, which the harness never sees, ends its content."""
        self._history.append(message)
        recorded = message_to_wire(message)
        if malformed_calls:
            recorded["content"] = "\n".join(filter(None, [recorded["content"], *malformed_calls]))
        self.messages.append(_sendable(recorded))


def messages_of(task: vf.Task) -> list[Message]:
    """The messages that a task begins with, before its harness adds any."""
    system, prompt = task.data.system_prompt, task.data.prompt or []
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
    return [*([{"role": "system", "content": system}] if system else []), *messages]


def opening_of(task: vf.Task) -> list[Message]:
    """The messages that a task begins with, as a transcript holds them."""
    return _sendable(messages_of(task))


def _gist(message: vf.Message) -> tuple[str, str]:
    """What tells two messages apart. A harness may send a reply back without its reasoning or its padding."""
    return message.role, content_text(message.content).strip()


def _sendable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sendable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_sendable(each) for each in value]
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:  # no model has read it
        value = f"{value[:1000]}... ({len(value):,} characters)"
    return sendable(value) if isinstance(value, str) else value
