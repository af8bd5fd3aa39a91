"""`SamplingMasks`: for each token, the ids that the sampler could have drawn."""

import binascii
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prime_rl.masks.encoding import MAX_DECODED_BYTES, decode, encode, join, split
from prime_rl.masks.layout import Bitsets, Ids, bitset_bytes, check_vocab_size, max_listed_ids, row_starts


@dataclass(frozen=True, eq=False, repr=False)
class SamplingMasks:
    """One set of token ids per row. Ids ascend within a row, and a row may be empty.

    Build one with a `from_*` method. The arrays that it hands out may be its own: don't write to them.
    """

    vocab_size: int
    counts: Ids
    """[rows] How many ids each row has."""
    _ids: Ids
    _bitsets: Bitsets

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], vocab_size: int) -> "SamplingMasks":
        return cls.from_ids(list(chain.from_iterable(rows)), [len(row) for row in rows], vocab_size)

    @classmethod
    def from_ids(cls, ids: ArrayLike, counts: ArrayLike, vocab_size: int) -> "SamplingMasks":
        """From a copy of the rows' ids laid end to end, in any order within a row, and the size of each row."""
        check_vocab_size(vocab_size)
        ids = _bounded(ids, vocab_size - 1, "mask id").astype(np.int32)
        counts = _bounded(counts, vocab_size, "mask size").astype(np.int32)
        if np.add.reduce(counts) != len(ids):
            raise ValueError(f"the mask sizes add up to {counts.sum()}, but there are {len(ids)} ids")
        return cls.from_sorted_ids(_sorted_within_rows(ids, counts), counts, vocab_size)

    @classmethod
    def from_sorted_ids(cls, ids: Ids, counts: Ids, vocab_size: int) -> "SamplingMasks":
        """`from_ids` without its checks or its copy, for int32 arrays that a kernel has just written in order."""
        limit = max_listed_ids(vocab_size)
        packed = (counts > limit).nonzero()[0] if len(ids) > limit else ()
        bitsets = np.empty((len(packed), bitset_bytes(vocab_size)), np.uint8)
        if len(packed):
            ends = counts.cumsum()
            for bitset, row in zip(bitsets, packed, strict=True):
                dense = np.zeros(vocab_size, np.bool_)
                dense[ids[ends[row] - counts[row] : ends[row]]] = True
                bitset[:] = np.packbits(dense, bitorder="little")
            ids = ids[np.repeat(counts <= limit, counts)]
        return SamplingMasks(int(vocab_size), counts, ids, bitsets)

    @classmethod
    def from_bytes(cls, data: bytes, *, max_bytes: int = MAX_DECODED_BYTES, lazy: bool = False) -> "SamplingMasks":
        """Raises ValueError if the bytes are damaged, of another version, or decode to over `max_bytes`.

        With `lazy` the ids are decoded, and their range is checked, only when they are first read. `counts`,
        `to_bytes` and `concat` don't read them.
        """
        return _EncodedMasks(data, max_bytes) if lazy else SamplingMasks(*decode(data, max_bytes))

    @classmethod
    def from_base64(cls, text: str, *, max_bytes: int = MAX_DECODED_BYTES) -> "SamplingMasks":
        try:
            data = binascii.a2b_base64(text, strict_mode=True)
        except ValueError as error:
            raise ValueError(f"damaged masks: not base64 ({error})") from None
        return cls.from_bytes(data, max_bytes=max_bytes)

    @classmethod
    def concat(cls, parts: Iterable["SamplingMasks"]) -> "SamplingMasks":
        """The rows of one or more masks over the same vocabulary, in order."""
        parts = list(parts)
        if len(parts) == 1:
            return parts[0]
        encoded = [part.sections for part in parts if isinstance(part, _EncodedMasks)]
        if len(encoded) == len(parts) and len({part.vocab_size for part in parts}) == 1:
            return _EncodedMasks(join(encoded), sum(part.nbytes for part in parts))
        return SamplingMasks(*cls._join_listed(parts), np.concatenate([part._bitsets for part in parts]))

    @classmethod
    def pieces(cls, parts: Sequence["SamplingMasks"]) -> list[bytes | memoryview]:
        """`concat(parts).to_bytes()` in pieces, which refer to the parts' bitsets instead of copying them."""
        return encode(*cls._join_listed(parts), [part._bitsets for part in parts])

    def to_bytes(self) -> bytes:
        return b"".join(encode(self.vocab_size, self.counts, self._ids, [self._bitsets]))

    def to_base64(self) -> str:
        return binascii.b2a_base64(self.to_bytes(), newline=False).decode("ascii")

    def to_ids(self) -> tuple[Ids, Ids]:
        """The rows' ids laid end to end, and the size of each row. This expands the wide rows."""
        if not len(self._bitsets):
            return self._ids, self.counts
        return np.concatenate([self.row(i) for i in range(len(self))]), self.counts

    def to_lists(self) -> list[list[int]]:
        ids, counts = self.to_ids()
        flat = ids.tolist()
        return [flat[end - count : end] for end, count in zip(counts.cumsum().tolist(), counts.tolist(), strict=True)]

    def to_bitsets(self) -> Bitsets:
        """Every row as a bitset, the narrow ones too."""
        bitsets = np.zeros((len(self), bitset_bytes(self.vocab_size)), np.uint8)
        bitsets[self._packed] = self._bitsets
        rows = np.repeat(np.arange(len(self)), np.diff(self._id_offsets))
        np.bitwise_or.at(bitsets, (rows, self._ids // 8), (1 << self._ids % 8).astype(np.uint8))
        return bitsets

    def row(self, index: int) -> Ids:
        index = range(len(self))[index]
        if self._packed[index]:
            bits = np.unpackbits(self._bitsets[self._bitset_offsets[index]], bitorder="little")
            return bits.view(np.bool_).nonzero()[0].astype(np.int32)
        return self._ids[self._id_offsets[index] : self._id_offsets[index + 1]]

    def lowest_ids(self) -> Ids:
        """[rows] No row may be empty."""
        lowest = np.empty(len(self), np.int32)
        lowest[~self._packed] = self._ids[self._id_offsets[:-1][~self._packed]]
        lowest[self._packed] = [self.row(row)[0] for row in np.flatnonzero(self._packed)]
        return lowest

    def take(self, rows: ArrayLike) -> "SamplingMasks":
        """A copy of the rows that an array of indices, or of one boolean a row, picks."""
        rows = np.asarray(rows)
        rows = np.arange(len(self))[rows] if rows.size else np.empty(0, np.intp)
        packed, counts = self._packed[rows], self.counts[rows]
        sizes = np.where(packed, 0, counts)
        shifts = self._id_offsets[rows] - (sizes.cumsum() - sizes)
        ids = self._ids[np.repeat(shifts, sizes) + np.arange(sizes.sum())]
        return SamplingMasks(self.vocab_size, counts, ids, self._bitsets[self._bitset_offsets[rows[packed]]])

    def widened(self, extra: ArrayLike) -> tuple["SamplingMasks", NDArray[np.intp]]:
        """Each row's union with its row of `extra`, [rows, k], and where each id of the result came from.

        That is an index into this one's ids followed by `extra`'s, both laid end to end. The first place counts.
        """
        extra = np.asarray(extra)
        if extra.ndim != 2 or len(extra) != len(self):
            raise ValueError(f"expected a row of further ids for each of {len(self)} masks, got shape {extra.shape}")
        ids = np.concatenate([self.to_ids()[0], _bounded(extra.ravel(), self.vocab_size - 1, "mask id").astype(int)])
        rows = np.concatenate([np.arange(len(self)).repeat(counts) for counts in (self.counts, extra.shape[1])])
        _, origins = np.unique(rows << 32 | ids, return_index=True)
        counts = np.bincount(rows[origins], minlength=len(self)).astype(np.int32)
        return self.from_sorted_ids(ids[origins].astype(np.int32), counts, self.vocab_size), origins

    def contains(self, tokens: ArrayLike) -> NDArray[np.bool_]:
        """[rows] Whether each row holds its own token."""
        tokens = np.asarray(tokens, np.int64)
        if tokens.shape != (len(self),):
            raise ValueError(f"expected one token for each of {len(self)} masks, got shape {tokens.shape}")
        found = np.zeros(len(self), np.bool_)
        hits = (np.repeat(tokens, np.diff(self._id_offsets)) == self._ids).nonzero()[0]
        found[self._id_offsets.searchsorted(hits, side="right") - 1] = True
        rows = (self._packed & (tokens >= 0) & (tokens < self.vocab_size)).nonzero()[0]
        found[rows] = self._bitsets[self._bitset_offsets[rows], tokens[rows] // 8] >> (tokens[rows] % 8) & 1
        return found

    def contains_each(self, tokens: np.ndarray) -> NDArray[np.bool_]:
        """[rows, k] The same for several tokens in each row."""
        return np.stack([self.contains(column) for column in tokens.T], axis=1)

    @property
    def nbytes(self) -> int:
        """The size in memory, once the ids are decoded."""
        return self.counts.nbytes + self._ids.nbytes + self._bitsets.nbytes

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice) -> "SamplingMasks":
        if not isinstance(rows, slice):
            raise TypeError("masks are indexed by a slice: use row() for one row's ids, or take() for several rows")
        start, stop, step = rows.indices(len(self))
        if step != 1:
            return self.take(range(start, stop, step))
        ids = self._ids[self._id_offsets[start] : self._id_offsets[stop]]
        bitsets = self._bitsets[self._bitset_offsets[start] : self._bitset_offsets[stop]]
        # Copies, so that a short slice does not keep a long rollout's masks alive.
        return SamplingMasks(self.vocab_size, self.counts[rows].copy(), ids.copy(), bitsets.copy())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SamplingMasks):
            return NotImplemented
        return (
            self.vocab_size == other.vocab_size
            and np.array_equal(self.counts, other.counts)
            and np.array_equal(self._ids, other._ids)
            and np.array_equal(self._bitsets, other._bitsets)
        )

    def __repr__(self) -> str:
        return f"SamplingMasks(rows={len(self)}, ids={self.counts.sum()}, vocab_size={self.vocab_size})"

    @staticmethod
    def _join_listed(parts: Sequence["SamplingMasks"]) -> tuple[int, Ids, Ids]:
        vocab_sizes = {part.vocab_size for part in parts}
        if len(vocab_sizes) != 1:
            raise ValueError(f"masks to join must have exactly one vocab_size, got {sorted(vocab_sizes)}")
        counts = np.concatenate([part.counts for part in parts])
        return vocab_sizes.pop(), counts, np.concatenate([part._ids for part in parts])

    @cached_property
    def _packed(self) -> NDArray[np.bool_]:
        return self.counts > max_listed_ids(self.vocab_size)

    @cached_property
    def _id_offsets(self) -> NDArray[np.int64]:
        return _offsets(np.where(self._packed, 0, self.counts))

    @cached_property
    def _bitset_offsets(self) -> NDArray[np.int64]:
        return _offsets(self._packed)


class _EncodedMasks(SamplingMasks):
    """Masks that are only passed on stay as their bytes, in a third of the memory."""

    def __init__(self, data: bytes, max_bytes: int) -> None:
        self._data, self.sections = data, split(data, max_bytes)
        vars(self).update(vocab_size=self.sections.vocab_size, counts=self.sections.counts)

    def to_bytes(self) -> bytes:
        return self._data

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes + 4 * self.sections.total + self.sections.bitsets.nbytes

    @cached_property
    def _decoded(self) -> SamplingMasks:
        return SamplingMasks(*self.sections.decode())

    @property
    def _ids(self) -> Ids:  # type: ignore[override]
        return self._decoded._ids

    @property
    def _bitsets(self) -> Bitsets:  # type: ignore[override]
        return self._decoded._bitsets


def _offsets(sizes: np.ndarray) -> NDArray[np.int64]:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:], dtype=np.int64)
    return offsets


def _bounded(values: ArrayLike, most: int, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"each {name} must be an integer in a flat array, got {array.dtype} of shape {array.shape}")
    if array.size and (np.minimum.reduce(array) < 0 or np.maximum.reduce(array) > most):
        raise ValueError(f"a {name} must be between 0 and {most}, got {array[(array < 0) | (array > most)][0]}")
    return array


def _sorted_within_rows(ids: Ids, counts: Ids) -> Ids:
    out_of_order = ids[1:] <= ids[:-1]
    if len(counts) > 1:
        out_of_order[row_starts(counts)[1:] - 1] = False
    if not np.count_nonzero(out_of_order):
        return ids
    keys = np.sort(np.repeat(np.arange(len(counts)) << 32, counts) | ids)
    repeats = keys[1:][keys[1:] == keys[:-1]]
    if len(repeats):
        raise ValueError(f"mask {repeats[0] >> 32} holds id {repeats[0] & 0xFFFFFFFF} twice")
    return keys.astype(np.int32)
