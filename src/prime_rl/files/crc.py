"""A file's CRC-32, at one go or from stretches that different processes read."""

import sys
import zlib
from pathlib import Path

BLOCK_BYTES = 1 << 22
# Polynomials over GF(2), written as CRC-32 writes them: the highest bit is the constant term.
_MODULUS, _X_TO_THE_8 = 0xEDB88320, 1 << 23


def file_checksum(path: Path, start: int = 0, end: int = sys.maxsize) -> int:
    value = 0
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(BLOCK_BYTES, end - file.tell())):
            value = zlib.crc32(block, value)
    return value


def followed_by(checksum: int, nbytes: int) -> int:
    """Compute what a stretch adds, by XOR, to the checksum of a file in which that many bytes come after it."""
    power = _X_TO_THE_8
    while nbytes:
        if nbytes & 1:
            checksum = _product(checksum, power)
        power, nbytes = _product(power, power), nbytes >> 1
    return checksum


def _product(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= second * (first >> bit & 1)
        second = second >> 1 ^ _MODULUS * (second & 1)
    return product
