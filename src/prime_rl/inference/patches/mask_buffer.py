"""A request's masks in the API process, from the engine's chunks to the reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from vllm.outputs import SamplingMask
from vllm.v1.outputs import SamplingMaskLists

from prime_rl.inference.patches.mask_logprobs import SCORED_ID, is_scored
from prime_rl.inference.patches.settings import MaskForm
from prime_rl.masks import SamplingMasks
from prime_rl.masks.layout import bitset_bytes, max_listed_ids

_BLOCK_BYTES = 64 << 10
"""Ids are packed a block at a time, as packing costs much the same for one narrow row as for hundreds."""


class PackedSamplingMask(SamplingMask):
    """vLLM's `SamplingMask`, left packed until someone reads `token_ids`."""

    def __init__(self, blocks: list[SamplingMasks], form: MaskForm, logprobs: Sequence[np.ndarray] = ()) -> None:
        self.blocks = blocks
        self.form = form
        self.logprobs = list(logprobs)
        """If the request asked for them: for each block, the float16 logprobs of its ids."""

    @cached_property
    def token_ids(self) -> list[list[int]]:  # type: ignore[override]
        return [row for block in self.blocks for row in block.to_lists()]

    def extend(self, other: "PackedSamplingMask") -> None:
        self.blocks += other.blocks
        self.logprobs += other.logprobs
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

    def __init__(self, form: MaskForm, vocab_size: int, allowance: Allowance, with_logprobs: bool = False) -> None:
        self.form = form
        self.with_logprobs = with_logprobs
        self.rows = 0
        self._vocab_size = vocab_size
        self._allowance = allowance
        # A reply in lists spells out every id, so it is charged for them all.
        self._max_listed_ids = max_listed_ids(vocab_size) if form == "packed" else vocab_size
        self._blocks: list[SamplingMasks] = []
        self._logprobs: list[np.ndarray] = []
        self._ids = bytearray()  # int32, or with logprobs `SCORED_ID`
        self._counts: list[int] = []

    @property
    def over_limit(self) -> bool:
        return self._allowance.used > self._allowance.limit

    def add(self, chunk: SamplingMaskLists) -> None:
        """Runs for every token, or run of tokens. The chunk is copied, because it pins the engine's whole message."""
        ids, offsets, _ = chunk
        counts = [len(ids)] if offsets is None else (offsets[1:] - offsets[:-1]).tolist()
        self._counts += counts
        self.rows += len(counts) - counts.count(0)
        self._allowance.used += 4 * (len(counts) + len(ids))
        if len(ids) > self._max_listed_ids:
            width = bitset_bytes(self._vocab_size)
            self._allowance.used -= sum(4 * count - width for count in counts if count > self._max_listed_ids)
        if self.with_logprobs:
            self._allowance.used += SCORED_ID["logprob"].itemsize * len(ids)
        elif is_scored(ids):  # for the sake of another request in that step
            ids = ids.view(SCORED_ID)["id"]
        else:
            ids = ids.astype(np.int32, copy=False)
        self._ids += ids.tobytes()
        if len(self._ids) > _BLOCK_BYTES:
            self._pack()

    def peek(self) -> PackedSamplingMask:
        self._pack()
        return PackedSamplingMask(list(self._blocks), self.form, self._logprobs)

    def clear(self) -> None:
        self._blocks, self._logprobs, self._ids, self._counts, self.rows = [], [], bytearray(), [], 0

    def _pack(self) -> None:
        if self._counts:
            ids: np.ndarray = np.frombuffer(self._ids, SCORED_ID if self.with_logprobs else np.int32)
            if self.with_logprobs:  # each row's ids come in ascending order, which is the one that they are packed in
                self._logprobs.append(ids["logprob"].copy())
                ids = ids["id"].copy()
            self._blocks.append(SamplingMasks.from_ids(ids, self._counts, self._vocab_size))
            self._ids, self._counts = bytearray(), []
