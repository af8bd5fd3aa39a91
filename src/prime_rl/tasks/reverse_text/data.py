"""Reverse Text's prompts, demonstrations and score."""

import random
import string
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from prime_rl.configs.data import (
    REVERSE_TEXT_DATASET,
    FlawsConfig,
    GeneratorConfig,
    PromptsConfig,
    ReverseTextDemonstrationsConfig,
)
from prime_rl.tasks.datasets import Split, load_rows, prompts_of_split
from prime_rl.tasks.messages import Message


def likeness(a: str, b: str) -> float:
    """The share of characters that match: the longest common run, and then the same on either side of it."""
    if a == b:
        return 1.0
    matched, pending = 0, [(a, b)]
    while pending:
        left, right = pending.pop()
        runs = list(_run_lengths(left, right)) if left and right else []
        if not (longest := max(runs, default=0)):
            continue
        # All runs of that length are taken in one pass, so the pieces between them have only shorter ones.
        i, j, used_up = 0, 0, set()
        for start in (end - longest for end, length in enumerate(runs, 1) if length == longest):
            if start < i or (run := left[start : start + longest]) in used_up:
                continue
            if (found := right.find(run, j)) < 0:
                used_up.add(run)
                continue
            pending.append((left[i:start], right[j:found]))
            matched, i, j = matched + longest, start + longest, found + longest
        pending.append((left[i:], right[j:]))
    return 2 * matched / (len(a) + len(b))


def _run_lengths(a: str, b: str) -> Iterator[int]:
    """For each character of `a`, the length of the longest run that ends with it and is also in `b`."""
    steps, links, lengths = _suffix_automaton(b)
    state = length = 0
    for character in a:
        while state and character not in steps[state]:
            state = links[state]
            length = lengths[state]
        if character in steps[state]:
            state, length = steps[state][character], length + 1
        yield length


def _suffix_automaton(text: str) -> tuple[list[dict[str, int]], list[int], list[int]]:
    """Each state's transitions, its suffix link, and the length of the longest substring that leads to it."""
    steps: list[dict[str, int]] = [{}]
    links, lengths, last = [-1], [0], 0

    def add(own_steps: dict[str, int], link: int, length: int) -> int:
        steps.append(own_steps)
        links.append(link)
        lengths.append(length)
        return len(steps) - 1

    for character in text:
        state, last = last, add({}, 0, lengths[last] + 1)
        while state >= 0 and character not in steps[state]:
            steps[state][character], state = last, links[state]
        if state < 0:
            continue
        links[last] = target = steps[state][character]
        if lengths[target] > lengths[state] + 1:
            clone = add(dict(steps[target]), links[target], lengths[state] + 1)
            links[last] = links[target] = clone
            while state >= 0 and steps[state].get(character) == target:
                steps[state][character], state = clone, links[state]
    return steps, links, lengths


OPEN_TAG, CLOSE_TAG = "<reversed_text>", "</reversed_text>"
TYPO_RATE = 0.25  # of the letters, in an answer that has typos


def load_prompts(config: PromptsConfig, split: Split) -> list[str]:
    """The distinct texts of a split, in the order of their origin."""
    if config.generate is not None:
        texts = _generate(config.generate)
    else:
        if config.path is None and not config.dataset:
            config = config.model_copy(update={"dataset": REVERSE_TEXT_DATASET})
        texts = [row.text(config.column).strip() for row in load_rows(config)]
    composed = (unicodedata.normalize("NFC", text) for text in texts)  # so that a reversal keeps accents on letters
    return prompts_of_split(composed, split, config.eval_fraction, config.path or config.dataset or "The generator")


def _generate(config: GeneratorConfig) -> list[str]:
    words = Path(__file__).with_name("words.txt").read_text().split()
    rng = random.Random(0)
    return [
        " ".join(rng.choices(words, k=rng.randint(config.min_words, config.max_words))) for _ in range(config.count)
    ]


def prompt_messages(text: str, instruction: str) -> list[Message]:
    system = [{"role": "system", "content": instruction}] if instruction else []
    return [*system, {"role": "user", "content": text}]


def demonstration(text: str, config: ReverseTextDemonstrationsConfig, rng: random.Random) -> list[Message]:
    answer = OPEN_TAG + _answer(text, config.flaws, rng) + CLOSE_TAG
    return [*prompt_messages(text, config.instruction), {"role": "assistant", "content": answer}]


def _answer(text: str, flaws: FlawsConfig, rng: random.Random) -> str:
    answer, draw = text[::-1], rng.random()
    if draw < flaws.unreversed:
        return text
    if draw < flaws.unreversed + flaws.cut_short:
        return answer[: rng.randint(1, max(1, len(answer) // 2))]
    if draw < flaws.unreversed + flaws.cut_short + flaws.typos:
        return "".join(rng.choice(string.ascii_lowercase) if rng.random() < TYPO_RATE else c for c in answer)
    return answer


def score(text: str, reply: str) -> float:
    """How like the true reversal the tagged answer is, from 0 to 1. A reply with no tags scores 0."""
    answer, closed, _ = reply.partition(OPEN_TAG)[2].partition(CLOSE_TAG)
    return likeness(answer.strip(), text[::-1]) if closed else 0.0
