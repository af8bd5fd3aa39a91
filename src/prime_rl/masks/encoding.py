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
    header = _HEADER.pack(MAGIC, VERSION, vocab_size, len(counts), len(ids))
    pieces: list[bytes | memoryview] = [b"".join([header, *_write_planes(numbers)]), *views]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return [*pieces, checksum.to_bytes(_CHECKSUM_BYTES, "little")]


def decode(data: bytes, max_bytes: int) -> tuple[int, Ids, Ids, Bitsets]:
    """The inverse of `encode`. Sizes are checked against the bytes at hand before anything is allocated."""
    vocab_size, rows, total, payload = _open(data)
    _check_size(4 * (rows + total), max_bytes)
    numbers, rest = _read_planes(payload, rows + total)
    _check_size(numbers.nbytes + len(rest), max_bytes)
    counts, gaps = numbers[:rows], numbers[rows:]

    packed = counts > max_listed_ids(vocab_size)
    width = bitset_bytes(vocab_size)
    listed_counts = counts[~packed] if len(rest) else counts
    if len(rest) != np.count_nonzero(packed) * width or np.add.reduce(listed_counts) != total:
        raise ValueError("damaged masks: the row sizes do not match the data")
    bitsets = rest.reshape(-1, width).copy()
    if len(bitsets):
        beyond_vocab = bitsets[:, -1] >> ((vocab_size - 1) % 8) > 1
        if beyond_vocab.any() or (np.bitwise_count(bitsets).sum(axis=1) != counts[packed]).any():
            raise ValueError("damaged masks: a bitset does not match its row's size or the vocabulary")
    if total:
        _gaps_to_ids(gaps, listed_counts)
        # A gap is below 2**28, so a row that overflows int32 passes through an id that this refuses.
        if np.maximum.reduce(gaps.view(np.uint32)) >= vocab_size:
            raise ValueError(f"damaged masks: an id is outside the vocabulary of {vocab_size}")
    return vocab_size, counts, gaps, bitsets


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


def _read_planes(data: np.ndarray, size: int, planes_left: int = _MAX_PLANES) -> tuple[Ids, np.ndarray]:
    """Read `size` numbers, and return them with the bytes that follow."""
    if size > len(data) or not planes_left:
        raise ValueError("damaged masks: a number runs past its end")
    plane, rest = data[:size], data[size:]
    numbers = (plane & 0x7F).astype(np.int32)
    longer = (plane > 0x7F).nonzero()[0]
    if len(longer):
        high, rest = _read_planes(rest, len(longer), planes_left - 1)
        numbers[longer] = numbers.take(longer) | high << 7
    return numbers, rest
