"""A delta in a worker: where its parameters hold each value of a checkpoint's tensor, and changing just those.

vLLM's own sparse transfer doesn't fit. Its files take 6 bytes for each changed value, where ours take under 2, and each
worker holds a second copy of its weights, all of which it loads at every update.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from prime_rl.checksums import MODULUS, checksum_change
from prime_rl.deltas import Changes, DeltaFiles, bits_of
from prime_rl.files.records import read_record
from prime_rl.inference.weights.layout import Held
from prime_rl.transport.weights import CHECKSUMS_FILE, WeightChecksums

_PROBES = 256


@dataclass(frozen=True)
class Placement:
    """One copy that the model's loader made, from a view of the tensor to a view of a parameter. It counts values."""

    dimensions: list[tuple[int, int, int]]  # each one's stride in the tensor, size, and stride in the parameter
    source_start: int
    start: int
    probes: tuple[np.ndarray, Tensor]  # a few positions in the tensor, and its values there

    @classmethod
    def of(cls, tensor: Tensor, source: Tensor, destination: Tensor) -> Self | None:
        """None if the loader copied something that it computed from the tensor."""
        start = (source.data_ptr() - tensor.data_ptr()) // tensor.itemsize
        source, destination = source.squeeze(), destination.squeeze()
        is_view = 0 <= start < tensor.numel() and source.dtype == tensor.dtype and tensor.is_contiguous()
        if not is_view or source.shape != destination.shape or 0 in source.stride():
            return None
        dimensions = sorted(zip(source.stride(), source.shape, destination.stride(), strict=True), reverse=True)
        random = np.random.default_rng(0)
        probed = sum(
            (random.integers(size, size=_PROBES) * stride for stride, size, _ in dimensions), np.array([start])
        )
        values = tensor.view(-1)[torch.from_numpy(probed)].to("cpu", destination.dtype)
        return cls(dimensions, start, int(destination.storage_offset()), (probed, values))

    def within(self, parameter: Tensor) -> Self:
        """Counted from the parameter's start, and not from its storage's."""
        return replace(self, start=self.start - int(parameter.storage_offset()))

    def holds_in(self, parameter: Tensor) -> bool:
        """Whether the starting values are still there. The engine may have reordered them for a kernel."""
        probed, values = self.probes
        positions = self.locate(Changes(probed, probed)).positions
        if not parameter.is_contiguous() or parameter.dtype != values.dtype or positions.max() >= parameter.numel():
            return False
        return torch.equal(parameter.view(-1)[torch.from_numpy(positions)].cpu(), values)

    def locate(self, changes: Changes) -> Changes:
        """Those of the tensor's changes that this copy covers, at their positions in the parameter."""
        rest, positions = changes.positions - self.source_start, np.full_like(changes.positions, self.start)
        is_inside = rest >= 0
        for source_stride, size, stride in self.dimensions:
            index = rest // source_stride
            rest -= index * source_stride
            positions += index * stride
            is_inside &= index < size
        is_inside &= rest == 0
        return Changes(positions[is_inside], changes.steps[is_inside])


class StagedDelta:
    """The values to write, which wait on the host, and the checksums that the parameters will then have.

    Those follow from the old checksums and from the values that are replaced, so no other value is read.
    """

    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor], checksums: dict[str, int]) -> None:
        self.held, self.packed_layers = Held(dict(checksums), []), packed_layers(model)
        self._parameters, self._checksums = parameters, checksums
        self._writes: list[tuple[str, Tensor, Tensor, Tensor]] = []  # a name, its memory, positions and values
        self._packed = defaultdict(list)
        for name, layer in self.packed_layers:
            self._packed[layer.weight.data_ptr()].append((name, layer.cpu_linear))

    @staticmethod
    def read(deltas: Sequence[Path]) -> Iterator[tuple[str, torch.dtype, Changes]]:
        files = DeltaFiles(deltas)
        for name, sent in read_record(deltas[-1] / CHECKSUMS_FILE, WeightChecksums).tensors.items():
            if changes := list(files.changes(name)):
                yield name, getattr(torch, sent.dtype.removeprefix("torch.")), Changes.joined(changes)

    def add(self, parameter: str, changes: Changes, dtype: torch.dtype) -> None:
        memory, positions = self._parameters[parameter].data.view(-1), torch.from_numpy(changes.positions)
        before = memory.index_select(0, positions.to(memory.device)).cpu()
        after, checksums = changes.after(before, dtype), self.held.checksums
        checksums[parameter] = (checksums[parameter] + checksum_change(before, after)) % MODULUS
        self._writes.append((parameter, memory, positions, after))
        for layer, linear in self._packed[memory.data_ptr()]:
            packed, places = linear.locate(changes.positions)
            self._writes.append((f"the packed copy of {layer}", packed, places, after))
            if not torch.equal(bits_of(packed.index_select(0, places)), bits_of(before)):
                self.held.stale_copies.append(layer)

    def write(self) -> list[str]:
        """Change the model, and return what does not read back as it was written."""
        differing = []
        for name, memory, positions, values in self._writes:
            positions, values = positions.to(memory.device), bits_of(values).to(memory.device)
            if not torch.equal(bits_of(memory).scatter_(0, positions, values).index_select(0, positions), values):
                differing.append(name)
        self._checksums.update(self.held.checksums)
        return differing


def packed_layers(model: nn.Module) -> list[tuple[str, Any]]:
    """Those that multiply by a copy of their weight, as they do on the CPU."""
    return [(name, layer) for name, layer in model.named_modules() if hasattr(vars(layer).get("cpu_linear"), "packed")]
