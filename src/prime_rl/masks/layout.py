"""Which rows are kept as ids and which as bitsets. Memory and the byte format follow the same rule."""

import numpy as np
from numpy.typing import NDArray

MAX_NARROW_IDS = 512
"""A row with more ids than this is wide, and is kept as the smaller of int32 ids and a bitset."""

MAX_CAPTURED_IDS = 2048
"""The most that a row lists on its way from a GPU. It is vLLM's own limit, so both need the same rows' bitsets."""

MAX_VOCAB_SIZE = 1 << 24

Ids = NDArray[np.int32]
Bitsets = NDArray[np.uint8]
"""[rows, bitset_bytes]: id `i` is bit `i % 8`, counted from the least significant, of byte `i // 8`."""


def bitset_bytes(vocab_size: int) -> int:
    return (vocab_size + 7) // 8


def max_listed_ids(vocab_size: int) -> int:
    """The size of the widest row that is kept as ids."""
    return max(MAX_NARROW_IDS, bitset_bytes(vocab_size) // 4)


def check_vocab_size(vocab_size: int) -> None:
    if not 0 < vocab_size <= MAX_VOCAB_SIZE:
        raise ValueError(f"a mask's vocab_size must be between 1 and {MAX_VOCAB_SIZE}, got {vocab_size}")


def row_starts(counts: Ids) -> NDArray[np.int64]:
    """Where each row that has ids begins, in rows laid end to end."""
    counts = counts[counts > 0]
    return np.add.accumulate(counts, dtype=np.int64) - counts
