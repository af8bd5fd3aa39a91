"""A request's masks in the API process, from the engine's chunks to the reply."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from vllm.outputs import SamplingMask
from vllm.v1.outputs import SamplingMaskLists

from prime_rl.inference.patches.settings import MaskForm
from prime_rl.masks import SamplingMasks
from prime_rl.masks.layout import bitset_bytes, max_listed_ids

_BLOCK_BYTES = 64 << 10
"""Ids are packed a block at a time, as packing costs much the same for one narrow row as for hundreds."""


class PackedSamplingMask(SamplingMask):
    """vLLM's `SamplingMask`, left packed until someone reads `token_ids`."""

    def __init__(self, blocks: list[SamplingMasks], form: MaskForm) -> None:
        self.blocks = blocks
        self.form = form

    @cached_property
    def token_ids(self) -> list[list[int]]:  # type: ignore[override]
        return [row for block in self.blocks for row in block.to_lists()]

    def extend(self, other: "PackedSamplingMask") -> None:
        self.blocks += other.blocks
        self.__dict__.pop("token_ids", None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingMask) and self.token_ids == other.token_ids

    def __repr__(self) -> str:
        return f"PackedSamplingMask(rows={sum(map(len, self.blocks))})"


@dataclass(slots=True)
class Allowance:
    """The bytes of masks that one request may have, over all its choices."""

    limit: int
    used: int = 0


class MaskBuffer:
    """The masks of one choice that have arrived and have not been handed on."""

    def __init__(self, form: MaskForm, vocab_size: int, allowance: Allowance) -> None:
        self.form = form
        self.rows = 0
        self._vocab_size = vocab_size
        self._allowance = allowance
        # A reply in lists spells out every id, so it is charged for them all.
        self._max_listed_ids = max_listed_ids(vocab_size) if form == "packed" else vocab_size
        self._blocks: list[SamplingMasks] = []
        self._ids = bytearray()
        self._counts: list[int] = []

    @property
    def over_limit(self) -> bool:
        return self._allowance.used > self._allowance.limit

    def add(self, chunk: SamplingMaskLists) -> None:
        """Runs for every token. The chunk is copied, because it pins the engine's whole message."""
        ids, offsets, _ = chunk
        for count in [len(ids)] if offsets is None else np.diff(offsets).tolist():
            self._counts.append(count)
            self.rows += count > 0
            self._allowance.used += 4 + (4 * count if count <= self._max_listed_ids else bitset_bytes(self._vocab_size))
        self._ids += ids.astype(np.int32, copy=False).tobytes()
        if len(self._ids) > _BLOCK_BYTES:
            self._pack()

    def peek(self) -> PackedSamplingMask:
        self._pack()
        return PackedSamplingMask(list(self._blocks), self.form)

    def clear(self) -> None:
        self._blocks, self._ids, self._counts, self.rows = [], bytearray(), [], 0

    def _pack(self) -> None:
        if self._counts:
            ids = np.frombuffer(self._ids, np.int32)
            self._blocks.append(SamplingMasks.from_ids(ids, self._counts, self._vocab_size))
            self._ids, self._counts = bytearray(), []
