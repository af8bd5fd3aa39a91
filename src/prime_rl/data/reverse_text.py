"""The Reverse Text task: its messages and its score."""

import re
from difflib import SequenceMatcher

OPEN_TAG, CLOSE_TAG = "<reversed_text>", "</reversed_text>"

Message = dict[str, str]


def prompt_messages(text: str, instruction: str) -> list[Message]:
    system = [{"role": "system", "content": instruction}] if instruction else []
    return [*system, {"role": "user", "content": text}]


def score(text: str, reply: str) -> float:
    """How like the true reversal the tagged answer is, from 0 to 1. A reply with no tags scores 0."""
    match = re.search(f"{OPEN_TAG}(.*?){CLOSE_TAG}", reply, re.DOTALL)
    # difflib's shortcut for long inputs ignores common letters, and would mark a nearly right answer as wrong.
    return SequenceMatcher(None, match[1].strip(), text[::-1], autojunk=False).ratio() if match else 0.0
