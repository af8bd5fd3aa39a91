"""One safetensors file, of which each rank writes its own stretch."""

import json
import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from prime_rl.trainer.assembly import Assembly, checksums_of, joined_checksums
from prime_rl.trainer.shared_files import writing_together
from prime_rl.transport.weights import TensorChecksum

PAGE_BYTES = 1 << 16  # the largest in common use


@dataclass
class _Stretch:
    """NFS clients write back whole pages, so two hosts must never write to one. Rank 0 gets those at the edges."""

    path: Path
    start: int
    end: int
    edges: list[tuple[int, bytes]] = field(default_factory=list)

    def write(self, offset: int, tensor: Tensor) -> None:
        content = tensor.contiguous().cpu().view(-1).view(torch.uint8).numpy().data
        first = max(0, self.start + -self.start % PAGE_BYTES - offset)
        last = max(first, self.end - self.end % PAGE_BYTES - offset)
        _write_at(self.path, offset + first, content[first:last])
        edges = [(offset, content[:first]), (offset + last, content[last:])]
        self.edges += [(at, bytes(edge)) for at, edge in edges if edge]


def write_weights_file(assembly: Assembly, path: Path, destination: Path) -> dict[str, TensorChecksum]:
    """Returns the tensors' checksums. `destination` is the folder that an error names."""
    ranks, metadata = assembly.ranks, assembly.metadata(assembly.own_parts)
    own = [(name, _dtype_name(each.dtype), list(each.shape), each.nbytes) for name, each in metadata.items()]
    entries, bounds, size = {}, [0], 0
    for rows in ranks.gather(own):
        for name, dtype, shape, nbytes in rows:
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size := size + nbytes]}
        bounds.append(size)
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    with writing_together(destination, ranks):
        if ranks.first:
            with path.open("wb") as file:
                file.write(header)
                file.truncate(len(header) + size)

    stretch, checksums = _Stretch(path, len(header) + bounds[ranks.rank], len(header) + bounds[ranks.rank + 1]), []
    for part in assembly.own():
        checksums += checksums_of(part)
        with writing_together(destination, ranks):
            for name in list(part):  # emptied, so that it is gone before the next one comes
                stretch.write(len(header) + entries[name]["data_offsets"][0], part.pop(name))
    edges = [edge for own_edges in ranks.gather(stretch.edges) for edge in own_edges]
    with writing_together(destination, ranks):
        for offset, content in edges if ranks.first else ():
            _write_at(path, offset, content)
    return joined_checksums(checksums, ranks)


def _write_at(path: Path, offset: int, content: bytes | memoryview) -> None:
    # Not "r+b": for a file that it may also read, an NFS client fetches the bytes around a write and sends them back.
    with open(os.open(path, os.O_WRONLY), "wb") as file:
        file.seek(offset)
        file.write(content)


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"]
