"""The checkpoint that a worker started from. It is read again for each adapter, so no second copy of it is held."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from prime_rl.adapters import Adapter
from prime_rl.checksums import checksum, checksum_change
from prime_rl.inference.weights.layout import Held, Layout
from prime_rl.inference.weights.loading import Weights
from prime_rl.transport.weights import AdapterChecksums, TensorChecksum, name_matcher

Dtypes = Mapping[str, str]
"""By tensor, the dtype in which the trainer holds the base. It may be narrower than that of the files."""


class BaseReport(msgspec.Struct, frozen=True):
    changed_file: str | None  # since the worker started
    checksums: dict[str, int]


class Merged(msgspec.Struct, frozen=True):
    """What one worker says of a merge."""

    adapter: AdapterChecksums  # as it read it
    added: dict[str, int]  # by tensor of the base: what merging added to its checksum
    unmerged: list[str]  # tensors that the adapter changes, and that the worker never read


class Base:
    def __init__(self, folder: Path, read: Callable[[], Weights]) -> None:
        self._folder, self.read = folder, read
        self._stamps = self._stamp_files()
        self._checksums: dict[tuple[str, str], int] = {}  # by tensor and dtype

    def _stamp_files(self) -> set[tuple[str, int, int]]:
        files = (file for file in self._folder.glob("*") if file.suffix in (".safetensors", ".bin") and file.exists())
        return {(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files}

    def report(self, dtypes: Dtypes) -> BaseReport:
        """The files are read only the first time."""
        if changed := self._stamps ^ self._stamp_files():
            return BaseReport(min(changed)[0], {})
        if not dtypes.items() <= self._checksums.keys():
            for name, tensor in self._read_as(dtypes):
                if name in dtypes:
                    self._checksums[name, dtypes[name]] = checksum(tensor)
        return BaseReport(None, {key[0]: self._checksums[key] for key in dtypes.items() & self._checksums.keys()})

    def merge(
        self,
        adapter: Adapter,
        dtypes: Dtypes,
        device: torch.device,
        served: torch.dtype,
        load: Callable[[Weights], None],
    ) -> Merged:
        """Call `load` with all the tensors. Each is merged whole, on `device`, before the worker takes its shard.

        The merge itself rounds to `served`, the engine's dtype. The engine would round a small update away.
        """
        match = name_matcher(dtypes)
        targets = {match(name): name for name in adapter.shapes}
        added: dict[str, int] = {}

        def merged() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in self._read_as(dtypes):
                if name in targets:
                    before = tensor.to(device)
                    tensor = adapter.merge(targets[name], before, served)
                    added[name] = checksum_change(before, tensor)
                yield name, tensor

        load(merged())
        return Merged(adapter.checksums(base={}), added, [targets[name] for name in targets.keys() - added.keys()])

    def _read_as(self, dtypes: Dtypes) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.read():
            yield name, tensor.to(getattr(torch, dtypes[name].removeprefix("torch."))) if name in dtypes else tensor


def compare_merged(
    layout: Layout, trained: AdapterChecksums, merges: Sequence[Merged], held: Sequence[Held]
) -> tuple[list[str], list[str]]:
    """As `Layout.compare`. Only if a worker read the trainer's base does it hold that checksum plus what it added."""
    added = {name: amount for merge in merges for name, amount in merge.added.items()}
    expected = {
        name: TensorChecksum(sent.dtype, sent.value + added.get(layout.match(name), 0))
        for name, sent in trained.base.items()
    }
    differing, unchecked = layout.compare(expected, held)
    misread = {name for merge in merges for name in trained.differences(merge.adapter)}
    unmerged = set.intersection(*(set(merge.unmerged) for merge in merges))  # each may read only its own experts
    return [*sorted(misread | unmerged), *differing], unchecked
