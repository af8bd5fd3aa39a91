"""The Reverse Text task: its prompts, its demonstrations and its score."""

import random
import string
import unicodedata
from pathlib import Path

from prime_rl.configs.reverse_text import (
    REVERSE_TEXT_DATASET,
    FlawsConfig,
    GeneratorConfig,
    PromptsConfig,
    ReverseTextDemonstrationsConfig,
)
from prime_rl.data.likeness import likeness
from prime_rl.data.messages import Message
from prime_rl.data.prompts import Split, load_rows, prompts_of_split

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
