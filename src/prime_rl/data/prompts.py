"""Prompts from a file or a dataset, split into those for training and those for evals."""

import hashlib
from collections.abc import Iterable
from typing import Literal

from prime_rl.configs.data import PromptSourceConfig
from prime_rl.data.datasets import dataset_rows
from prime_rl.errors import UserError
from prime_rl.files.reader import read_rows
from prime_rl.files.row import Row

Split = Literal["train", "eval"]


def load_rows(config: PromptSourceConfig) -> list[Row]:
    if config.path is not None:
        return read_rows(config.path, config.column)
    if config.dataset is None:
        raise UserError("Set `path` or `dataset`, to say where the prompts are.")
    return dataset_rows(config.dataset, config.dataset_split, config.column)


def prompts_of_split(texts: Iterable[str], split: Split, eval_fraction: float, origin: object) -> list[str]:
    """The distinct prompts of a split, in the order of their origin."""
    distinct = dict.fromkeys(texts)
    prompts = [text for text in distinct if is_held_out(text, eval_fraction) == (split == "eval")]
    if not prompts:
        raise UserError(f"{origin} has {len(distinct)} prompts, none for {split}. Add some, or change `eval_fraction`.")
    return prompts


def is_held_out(text: str, eval_fraction: float) -> bool:
    """Decided by the text alone, so that no seed, order or origin can move an eval prompt into training."""
    return rank(text) < eval_fraction


def rank(text: str) -> float:
    """A number from 0 to 1 that looks random."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64
