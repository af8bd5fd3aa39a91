"""The values of a tensor that an update changed, and the whole weights that a chain of such deltas stands for.

A tensor's changes are two lists: the gaps between their positions, and the differences of their bits as integers. Most
differences are 1 or -1, the next value up or down. Each list is stored as variable-length integers in a zstd
frame, the differences in zigzag form. Before the two frames comes the size of the first, as a little-endian u64.
"""

import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from prime_rl.checksums import checksum
from prime_rl.errors import UserError
from prime_rl.files.atomic import publishing
from prime_rl.files.records import read_record
from prime_rl.jit import as_array, kernel, parallel
from prime_rl.transport.weights import CHECKSUMS_FILE, DELTA_FILE, DELTA_INFO_FILE, WEIGHTS_FILE, Chain, WeightChecksums

if TYPE_CHECKING:
    from zstandard import ZstdCompressor, ZstdDecompressor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLOCK, _BLOCKS_PER_THREAD = 2**13, 2**5  # a block of values stays in the cache while it is compared


@dataclass(frozen=True)
class Changes:
    positions: np.ndarray  # int64, in the flattened tensor
    steps: np.ndarray  # int64: what to add to the bits there

    @classmethod
    def catch_up(cls, old: Tensor, new: Tensor) -> tuple[Self, Tensor, Tensor]:
        """Make `old` equal to `new`, both contiguous and on the host. Also returns the values before and after."""
        arrays = [as_array(bits_of(each.view(-1))) for each in (old, new)]
        found = parallel(_catch_up, -(-old.numel() // _BLOCK), *arrays, grain=_BLOCKS_PER_THREAD)
        positions, before, after = (np.concatenate(each) for each in zip(*found, strict=True))
        values = (torch.from_numpy(each).view(old.dtype) for each in (before, after))
        return cls(positions, (after - before).astype(np.int64)), next(values), next(values)

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        """Their effect, one after the other."""
        if len(several) == 1:
            return several[0]
        positions, places = np.unique(np.concatenate([each.positions for each in several]), return_inverse=True)
        np.add.at(steps := np.zeros_like(positions), places, np.concatenate([each.steps for each in several]))
        return cls(positions, steps)

    def encode(self, zstd: "ZstdCompressor") -> Tensor:
        gaps, steps = (zstd.compress(_pack(each)) for each in (np.diff(self.positions, prepend=0), self._zigzag))
        return torch.frombuffer(bytearray(len(gaps).to_bytes(8, "little") + gaps + steps), dtype=torch.uint8)

    @classmethod
    def decode(cls, content: memoryview, zstd: "ZstdDecompressor") -> Self:
        middle = 8 + int.from_bytes(content[:8], "little")
        gaps, zigzag = (
            _unpack(np.frombuffer(zstd.decompress(frame), np.uint8)) for frame in (content[8:middle], content[middle:])
        )
        return cls(gaps.cumsum(), (zigzag.view(np.uint64) >> 1).view(np.int64) ^ -(zigzag & 1))

    @property
    def _zigzag(self) -> np.ndarray:
        """0, -1, 1, -2... as 0, 1, 2, 3..."""
        return self.steps << 1 ^ self.steps >> 63

    def after(self, before: Tensor, dtype: torch.dtype) -> Tensor:
        """What the values at these positions become. The steps count bits of `dtype`, which may be narrower."""
        bits = bits_of(before.to(dtype))
        return (bits + torch.from_numpy(self.steps).to(bits)).view(dtype).to(before.dtype)


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


@kernel
def _catch_up(first: int, last: int, old: Any, new: Any) -> Any:
    """Over these blocks. It compares 64 bits at a time, and never branches on a value, which can't be predicted."""
    start, stop, lanes = first * _BLOCK, min(last * _BLOCK, len(old)), 8 // old.itemsize
    positions, before, count = np.empty(2 * _BLOCK, np.int64), np.empty(2 * _BLOCK, old.dtype), 0
    differing = np.empty(_BLOCK + 1, np.int64)
    for block in range(start, stop, _BLOCK):
        if count + _BLOCK >= len(positions):
            positions, before = np.concatenate((positions, positions)), np.concatenate((before, before))
        end, words = block + (min(stop, block + _BLOCK) - block) // lanes * lanes, 0
        old_words, new_words = old[block:end].view(np.uint64), new[block:end].view(np.uint64)
        for word in range(len(old_words)):
            differing[words] = word
            words += old_words[word] != new_words[word]
        differing[words] = len(old_words)  # the values past the last whole word, if there are any
        for word in differing[: words + 1]:
            for at in range(block + word * lanes, min(block + word * lanes + lanes, block + _BLOCK, stop)):
                positions[count], before[count] = at, old[at]
                count += old[at] != new[at]
                old[at] = new[at]
    return positions[:count], before[:count], new[positions[:count]]


@kernel
def _pack(numbers: Any) -> Any:
    """Seven bits to a byte, the lowest first. The eighth says that more follow."""
    packed, size = np.empty(10 * len(numbers), np.uint8), 0
    for number in numbers.view(np.uint64):
        while number > np.uint64(127):
            packed[size], number, size = number | np.uint64(128), number >> np.uint64(7), size + 1
        packed[size], size = number, size + 1
    return packed[:size]


@kernel
def _unpack(packed: Any) -> Any:
    numbers, count, number, shift = np.empty(len(packed), np.int64), np.int64(0), np.int64(0), np.int64(0)
    for byte in packed:  # without a branch, which would be mispredicted for every other gap
        numbers[count] = number = number | (np.int64(byte) & 127) << shift
        more = np.int64(byte) >> 7
        count, number, shift = count + 1 - more, number * more, (shift + 7) * more
    return numbers[:count]


class DeltaFiles:
    """The files of consecutive deltas, open."""

    def __init__(self, folders: Sequence[Path]) -> None:
        from zstandard import ZstdDecompressor

        self._zstd = ZstdDecompressor()
        self._holding: dict[str, list[Any]] = defaultdict(list)
        for file in (safe_open(folder / DELTA_FILE, "numpy") for folder in folders):
            for name in file.offset_keys():
                self._holding[name].append(file)

    def changes(self, name: str) -> Iterator[Changes]:
        """One for each of them that changes this tensor."""
        return (Changes.decode(file.get_tensor(name).data, self._zstd) for file in self._holding.get(name, ()))


def read_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a broadcast, one at a time. A delta's are made from its chain, and verified."""
    chain = Chain.of(folder)
    assert chain.whole is not None
    deltas = DeltaFiles(chain.deltas)
    expected = read_record(folder / CHECKSUMS_FILE, WeightChecksums).tensors if chain.deltas else {}
    for path in sorted(chain.whole.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                tensor = file.get_tensor(name).clone() if chain.deltas else file.get_tensor(name)
                for changes in deltas.changes(name):
                    values, positions = tensor.view(-1), torch.from_numpy(changes.positions)
                    values[positions] = changes.after(values[positions], tensor.dtype)
                if chain.deltas and checksum(tensor) != expected[name].value:
                    raise UserError(f"{folder} and the broadcasts before it don't add up to the trained {name}.")
                yield name, tensor


def write_whole(folder: Path, destination: Path) -> None:
    """Copy a delta's folder, with the weights that it stands for in its place."""
    with publishing(destination) as scratch:
        shutil.copytree(folder, scratch, ignore=shutil.ignore_patterns(DELTA_FILE, DELTA_INFO_FILE))
        save_file(dict(read_weights(folder)), scratch / WEIGHTS_FILE, {"format": "pt"})


if __name__ == "__main__":
    write_whole(*map(Path, sys.argv[1:]))
