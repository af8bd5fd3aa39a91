"""Where a chat template's reasoning opens and closes, found by having it write a message that has some."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

OPEN, CLOSE = "<think>", "</think>"
QUESTION = {"role": "user", "content": "zqaskqz"}
THOUGHT, ANSWER = "zqthoughtqz", "zqanswerqz"
REPLY = {"role": "assistant", "content": ANSWER}


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str = OPEN
    closer: str = CLOSE
    lead: str = ""  # begins an answer that has no reasoning, as gpt-oss's final channel does
    writes: bool = False  # the template writes the `reasoning_content` of the last message
    strips: bool = False  # it writes no reasoning, and takes what is between think tags out of a message's text

    @classmethod
    def of(cls, prompt: str, finished: Callable[[dict[str, Any]], str]) -> Self:
        """`prompt` is the template's for `QUESTION`, and `finished` writes that question with an answer."""
        before, found, after = finished({"content": ANSWER, "reasoning_content": THOUGHT}).partition(THOUGHT)
        if not found:
            return cls(strips=THOUGHT not in finished({"content": OPEN + THOUGHT + CLOSE + ANSWER}))
        closer = after.partition(ANSWER)[0].strip()
        own = before[len(prompt) :] if before.startswith(prompt) else ""
        last_tag = re.search(r"[<\[][^<\[]*$", before)  # the prompt itself may end with the opener
        opener = own.strip() or (last_tag[0].strip() if last_tag else "")
        if CLOSE in closer or not (opener and closer):
            return cls(writes=True)
        lead = finished({"content": ANSWER}).partition(ANSWER)[0]
        return cls(opener, closer, lead[len(prompt) :] if lead.startswith(prompt) else "", writes=True)

    @property
    def has_think_tags(self) -> bool:
        return self.closer == CLOSE

    def opening(self, prompt: str) -> str:
        """The opener and the white space after it, if the prompt ends with them and so leaves the reasoning open."""
        _, found, after = prompt.rpartition(self.opener)
        return found + after if found and not after.strip() else ""

    def inline(self, content: str) -> tuple[str, str]:
        """A message's text, cut after its closing think tag: the reasoning with its tags, and the answer."""
        thought, closed, answer = content.partition(CLOSE)
        is_opened = thought.lstrip().startswith(OPEN)
        if not closed or not (is_opened or self.has_think_tags):
            return "", content
        answer = answer.lstrip()
        return ("" if is_opened else f"{OPEN}\n") + content[: len(content) - len(answer)].lstrip(), answer

    def as_a_field(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message with any reasoning in its text moved to `reasoning_content`."""
        thought, answer = self.inline(message["content"])
        if not thought or message.get("reasoning_content"):
            return message
        thought = thought.rstrip().removeprefix(OPEN).removesuffix(CLOSE).strip("\n")
        return message | {"content": answer} | ({"reasoning_content": thought} if thought.strip() else {})

    def detached(self, message: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The message's reasoning with its tags, as a model writes it, and the message without it."""
        if thought := message.get("reasoning_content"):
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n", bare
        thought, answer = self.inline(message["content"])
        return thought, message | {"content": answer}

    def continuation(self, prompt: str, finished: str, thought: str) -> str | None:
        """What a model writes after `prompt` to give the last answer of `finished`, with `thought` as its reasoning.

        The two may differ in the reasoning tags at the prompt's end. If they differ before those, it gives None.
        """
        if finished.startswith(prompt) and not thought:
            return finished[len(prompt) :]
        opener, closer = re.escape(self.opener), re.escape(self.closer)
        empty = rf"(?:{opener}\s*)?{closer}\s*"
        opened, closed = self.opening(prompt), re.search(rf"{empty}\Z", prompt)
        stem = prompt if finished.startswith(prompt) else prompt.removesuffix(closed[0] if closed else opened)
        if not finished.startswith(stem):
            return None
        reply = re.sub(rf"\A{empty}", "", thought) + re.sub(rf"\A\s*{empty}", "", finished[len(stem) :])
        reasons = re.match(rf"\s*{opener}\s*", reply)
        if closed and reasons:
            raise ValueError(
                "the answer has reasoning, and its prompt turns reasoning off. Turn it on for this row, as with "
                '"chat_template_kwargs": {"enable_thinking": true}, or remove the reasoning'
            )
        if opened and reasons:
            return reply[reasons.end() :]
        if opened:
            return (f"\n{self.closer}\n\n" if opened.endswith("\n") else self.closer) + reply
        return reply

    def with_think_tags(self, reply: str) -> str:
        """A reply, with the template's own marks around its reasoning replaced by think tags."""
        if self.has_think_tags:
            return reply
        if not reply.lstrip().startswith(self.opener):
            return reply.removeprefix(self.lead)
        return OPEN + reply.lstrip().removeprefix(self.opener).replace(self.closer, CLOSE, 1)
