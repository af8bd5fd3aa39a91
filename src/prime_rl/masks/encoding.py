"""The byte format of sampling masks, version 1. Fixed-width integers are little-endian.

    3 bytes  "PRM"
    u8       version
    u32      vocab_size
    u32      rows
    u32      how many ids the rows that are kept as ids hold in all
    numbers  each row's size; then for each row kept as ids, its first id and the gap to each next one, less 1
    bitsets  one for each other row, in order
    u32      CRC-32 of all the bytes before it

The numbers are LEB128 varints stored plane by plane: the first byte of every number, then the second byte of
those that have one, and so on. That is as small as LEB128, and takes a few array operations instead of a loop.
"""

import struct
import zlib
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from prime_rl.masks.layout import Bitsets, Ids, bitset_bytes, check_vocab_size, max_listed_ids, row_starts

MAGIC = b"PRM"
VERSION = 1
MAX_DECODED_BYTES = 1 << 32
"""The default limit on `nbytes` of decoded masks. They are also never over four times their encoded size."""

_HEADER = struct.Struct("<3sBIII")
_CHECKSUM_BYTES = 4
_MAX_PLANES = 4


def encode(vocab_size: int, counts: Ids, ids: Ids, bitsets: Sequence[Bitsets]) -> list[bytes | memoryview]:
    """The bytes, in pieces. The bitsets, which may come in several arrays, are not copied."""
    views = [array.reshape(-1).data for array in bitsets if len(array)]
    numbers = np.empty(len(counts) + len(ids), np.int32)
    numbers[: len(counts)] = counts
    gaps = numbers[len(counts) :]
    np.subtract(ids[1:], ids[:-1], out=gaps[1:])
    gaps -= 1
    starts = row_starts(counts[counts <= max_listed_ids(vocab_size)] if views else counts)
    gaps[starts] = ids[starts]
    return _framed(vocab_size, len(counts), len(ids), _write_planes(numbers), views)


def decode(data: bytes, max_bytes: int) -> tuple[int, Ids, Ids, Bitsets]:
    """The inverse of `encode`. Sizes are checked against the bytes at hand before anything is allocated."""
    return split(data, max_bytes).decode()


class Sections(NamedTuple):
    """Encoded masks, cut at their borders. Everything has been checked but the ids themselves."""

    vocab_size: int
    counts: Ids
    total: int
    planes: list[np.ndarray]
    bitsets: Bitsets

    def decode(self) -> tuple[int, Ids, Ids, Bitsets]:
        vocab_size, counts, bitsets = self.vocab_size, self.counts, self.bitsets.copy()
        packed, gaps = counts > max_listed_ids(vocab_size), _read_planes(self.planes)[len(counts) :]
        if len(bitsets):
            beyond_vocab = bitsets[:, -1] >> ((vocab_size - 1) % 8) > 1
            if beyond_vocab.any() or (np.bitwise_count(bitsets).sum(axis=1) != counts[packed]).any():
                raise ValueError("damaged masks: a bitset does not match its row's size or the vocabulary")
        if self.total:
            _gaps_to_ids(gaps, counts[~packed] if len(bitsets) else counts)
            # A gap is below 2**28, so a row that overflows int32 passes through an id that this refuses.
            if np.maximum.reduce(gaps.view(np.uint32)) >= vocab_size:
                raise ValueError(f"damaged masks: an id is outside the vocabulary of {vocab_size}")
        return vocab_size, counts, gaps, bitsets


def split(data: bytes, max_bytes: int) -> Sections:
    vocab_size, rows, total, payload = _open(data)
    _check_size(4 * (rows + total), max_bytes)
    planes, rest = _cut_planes(payload, rows + total)
    _check_size(4 * (rows + total) + len(rest), max_bytes)
    counts = _read_planes(_leading(planes, rows))
    packed, width = counts > max_listed_ids(vocab_size), bitset_bytes(vocab_size)
    if (
        len(rest) != np.count_nonzero(packed) * width
        or np.add.reduce(counts[~packed] if len(rest) else counts) != total
    ):
        raise ValueError("damaged masks: the row sizes do not match the data")
    return Sections(vocab_size, counts, total, planes, rest.reshape(-1, width))


def join(parts: Sequence[Sections]) -> bytes:
    """The bytes of these masks' rows in order. No gap reaches across rows, so nothing needs decoding."""
    sizes = [_leading(part.planes, len(part.counts)) for part in parts]
    gaps = [
        [plane[len(first) :] for plane, first in zip(part.planes, own, strict=True)]
        for part, own in zip(parts, sizes, strict=True)
    ]
    planes = [piece.data for plane in zip_longest(*sizes, *gaps) for piece in plane if piece is not None]
    rows, total = sum(len(part.counts) for part in parts), sum(part.total for part in parts)
    return b"".join(_framed(parts[0].vocab_size, rows, total, planes, [part.bitsets.ravel().data for part in parts]))


def _framed(
    vocab_size: int, rows: int, total: int, planes: Sequence[bytes | memoryview], bitsets: Sequence[memoryview]
) -> list[bytes | memoryview]:
    header = _HEADER.pack(MAGIC, VERSION, vocab_size, rows, total)
    pieces: list[bytes | memoryview] = [b"".join([header, *planes]), *bitsets]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return [*pieces, checksum.to_bytes(_CHECKSUM_BYTES, "little")]


def _open(data: bytes) -> tuple[int, int, int, np.ndarray]:
    """Check the envelope, and return the header's three sizes and the payload."""
    if len(data) < _HEADER.size + _CHECKSUM_BYTES:
        raise ValueError(f"truncated masks: only {len(data)} bytes")
    magic, version, vocab_size, rows, total = _HEADER.unpack_from(data)
    if magic != MAGIC:
        raise ValueError(f"not sampling masks: the bytes begin with {magic!r} instead of {MAGIC!r}")
    if version != VERSION:
        raise ValueError(f"the masks have format version {version}, and this prime_rl reads version {VERSION}")
    body = memoryview(data)[:-_CHECKSUM_BYTES]
    if zlib.crc32(body) != int.from_bytes(data[-_CHECKSUM_BYTES:], "little"):
        raise ValueError("damaged or truncated masks: the checksum does not match")
    check_vocab_size(vocab_size)
    return vocab_size, rows, total, np.frombuffer(body[_HEADER.size :], np.uint8)


def _check_size(nbytes: int, max_bytes: int) -> None:
    if nbytes > max_bytes:
        raise ValueError(f"the masks decode to at least {nbytes} bytes, over the limit of {max_bytes}")


def _gaps_to_ids(gaps: Ids, counts: Ids) -> None:
    """One running sum, in place, serves all rows once each row's first gap takes back the row before it."""
    starts = row_starts(counts)
    gaps += 1
    gaps[starts[1:]] -= np.add.reduceat(gaps, starts, dtype=np.int32)[:-1]
    gaps[0] -= 1
    np.add.accumulate(gaps, out=gaps, dtype=np.int32)


def _write_planes(numbers: Ids) -> list[bytes]:
    plane = numbers.astype(np.uint8)
    more = numbers > 0x7F
    longer = more.nonzero()[0]
    if not len(longer):
        return [plane.tobytes()]
    plane |= more.view(np.uint8) * np.uint8(0x80)
    return [plane.tobytes(), *_write_planes(numbers.take(longer) >> 7)]


def _cut_planes(data: np.ndarray, size: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The planes of `size` numbers, and the bytes that follow them."""
    planes: list[np.ndarray] = []
    while size or not planes:
        if size > len(data) or len(planes) == _MAX_PLANES:
            raise ValueError("damaged masks: a number runs past its end")
        planes.append(data[:size])
        data, size = data[size:], int(np.count_nonzero(planes[-1] > 0x7F))
    return planes, data


def _leading(planes: list[np.ndarray], size: int) -> list[np.ndarray]:
    """The planes of just the first `size` numbers."""
    leading = [planes[0][:size]]
    for plane in planes[1:]:
        leading.append(plane[: np.count_nonzero(leading[-1] > 0x7F)])
    return leading


def _read_planes(planes: list[np.ndarray]) -> Ids:
    numbers = (planes[0] & 0x7F).astype(np.int32)
    if len(planes) > 1 and len(planes[1]):
        longer = (planes[0] > 0x7F).nonzero()[0]
        numbers[longer] = numbers.take(longer) | _read_planes(planes[1:]) << 7
    return numbers
