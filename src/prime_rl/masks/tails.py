"""Tail draws: for each token, a few ids from outside its mask, each with its logprob among all the ids outside.

Where nothing outside a mask can be drawn, the draws are the mask's lowest id, with a logprob of -inf.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WORDS_PER_DRAW = 2
_PACKED = np.dtype([("id", "u1", 3), ("logprob", "<f4")])  # no id needs more than 24 bits


class TailDraws(NamedTuple):
    ids: NDArray[np.int32]  # [tokens, draws]
    logprobs: NDArray[np.float32]  # [tokens, draws]

    def to_bytes(self) -> bytes:
        """Seven bytes for each draw, token after token: its id in three, and its float32 logprob. Little-endian."""
        packed = np.empty(self.ids.size, _PACKED)
        packed["id"] = self.ids.astype("<i4").reshape(-1, 1).view(np.uint8)[:, :3]
        packed["logprob"] = self.logprobs.ravel()
        return packed.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes, draws: int) -> "TailDraws":
        packed = np.frombuffer(data, _PACKED).reshape(-1, draws)
        return cls(packed["id"] @ np.array([1, 1 << 8, 1 << 16], np.int32), packed["logprob"].copy())

    def to_words(self) -> NDArray[np.int32]:
        """[tokens, 2 * draws] To lie among masks' ids. Each draw's first word is negative, which no id is."""
        return np.stack([~self.ids, self.logprobs.view(np.int32)], axis=2).reshape(
            len(self.ids), WORDS_PER_DRAW * self.ids.shape[1]
        )

    @classmethod
    def from_words(cls, words: NDArray[np.int32]) -> "TailDraws":
        return cls(~words[:, ::2], words[:, 1::2].view(np.float32))
