"""Which tensors the served model takes, and which of the engine's parameters hold them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from prime_rl.checksums import MODULUS
from prime_rl.errors import UserError
from prime_rl.transport.weights import TensorChecksum, name_matcher

HEAD = "lm_head.weight"
_WIDEST = "torch.float32"  # holds the values of any other dtype exactly
_UNQUANTISED = (_WIDEST, "torch.bfloat16", "torch.float16")

Shapes = dict[str, tuple[int, ...]]


class WorkerLayout(msgspec.Struct, frozen=True):
    """What one worker did with the starting checkpoint. A "tensor" is the checkpoint's, a "parameter" the engine's."""

    shapes: Shapes  # of the tensors that it took
    unused: set[str]
    starting: dict[str, TensorChecksum]  # of those that it took, in the dtype that it holds them in
    sources: dict[str, dict[str, int]]  # parameter -> tensor -> the number of values copied
    tied_embedding: str | None  # the tensor that is also the head
    no_deltas: str | None = None  # why it can't change single values in place


class Held(msgspec.Struct, frozen=True):
    """What one worker holds now."""

    checksums: dict[str, int]  # by parameter
    stale_copies: list[str]  # layers that multiply by a copy which differs from their parameter
    rounding: dict[str, int] = {}  # by tensor: what `weight_bits` added to its checksum, as it was last read


class Layout:
    """The layout of a whole server, from that of each worker and what each held before the first update."""

    def __init__(self, workers: Sequence[WorkerLayout], held: Sequence[Held]) -> None:
        self.shapes = {name: shape for worker in workers for name, shape in worker.shapes.items()}
        self.tied_embedding = next((worker.tied_embedding for worker in workers if worker.tied_embedding), None)
        self.no_deltas = next((worker.no_deltas for worker in workers if worker.no_deltas), None)
        self._unused = {name for worker in workers for name in worker.unused} - self.shapes.keys()
        self.match = name_matcher([*self.shapes, *self._unused])
        self._starting = {name: start for worker in workers for name, start in worker.starting.items()}
        copied: dict[str, Counter[str]] = defaultdict(Counter)
        for worker in workers:
            for parameter, counts in worker.sources.items():
                copied[parameter].update(counts)
        # How often the workers together hold each tensor: once if it is sharded, and more if it is replicated.
        self._copies = {
            parameter: {name: count // math.prod(self.shapes[name]) for name, count in counts.items()}
            for parameter, counts in copied.items()
        }
        # What the engine quantises or transforms differs from the start, and can prove nothing.
        for parameter in self._differing(self._starting, held):
            del self._copies[parameter]

    def require_same_model(self, shapes: Shapes) -> None:
        """Raises UserError unless these are the tensors that the model takes. vLLM only warns of a missing one."""
        given: Shapes = {}
        for name, shape in shapes.items():
            if self.match(name) in given:
                raise UserError(f"These weights hold {name} twice, with and without the model's prefix.")
            given[self.match(name)] = shape
        for name in sorted(given.keys() | self.shapes.keys()):
            if given.get(name) != self.shapes.get(name) and not self.is_optional(name):
                raise UserError(
                    f"These weights are of another model: {name} is {given.get(name, 'absent')} in them "
                    f"and {self.shapes.get(name, 'absent')} in the served model."
                )

    def require_mergeable(self, shapes: Shapes) -> None:
        """Raises UserError unless the model holds each of these tensors, which an adapter changes, on its own."""
        if not shapes:
            raise UserError("The adapter holds no tensors.")
        if len(set(map(self.match, shapes))) < len(shapes):
            raise UserError("The adapter changes a tensor twice, with and without the model's prefix.")
        for name, shape in shapes.items():
            if self.is_tied_head(name) or self.match(name) == self.tied_embedding:
                raise UserError(f"The adapter changes {name}, but the served model ties its head to its embedding.")
            if (served := self.shapes.get(self.match(name), "absent")) != shape:
                raise UserError(
                    f"The adapter is of another model: {name} is {shape} in it and {served} in the served model."
                )
            if (start := self._starting.get(self.match(name))) and start.dtype not in _UNQUANTISED:
                raise UserError(
                    f"The adapter can't be merged into {name}, which is stored quantised, as {start.dtype}."
                )

    def dtypes(self, trained: Mapping[str, TensorChecksum] | None) -> dict[str, str]:
        """For each tensor that the model takes, the trainer's dtype, or else the engine's."""
        known = {self.match(name): each.dtype for name, each in (trained or self._starting).items()}
        return {name: known.get(name, _WIDEST) for name in self.shapes}

    def is_optional(self, name: str) -> bool:
        return name in self._unused or name.endswith("inv_freq") or self.is_tied_head(name)

    def is_tied_head(self, name: str) -> bool:
        return self.tied_embedding is not None and name.endswith(HEAD)

    def compare(self, trained: Mapping[str, TensorChecksum], held: Sequence[Held]) -> tuple[list[str], list[str]]:
        """The parameters that differ from the trained tensors, and the tensors on which no parameter bears."""
        # Only if a worker read the trained tensor does this sum come to the checksum of the rounded one that it holds.
        rounding = {name: added for worker in held for name, added in worker.rounding.items()}
        exact = {
            name: TensorChecksum(sent.dtype, sent.value + rounding.get(name, 0))
            for given, sent in trained.items()
            if (name := self.match(given)) in self._starting and self._starting[name].dtype in (sent.dtype, _WIDEST)
        }
        checked = {name for copies in self._comparable(exact).values() for name, count in copies.items() if count}
        stale = {f"the packed copy of {layer}" for worker in held for layer in worker.stale_copies}
        unchecked = [name for name in trained if self.match(name) not in checked and not self.is_tied_head(name)]
        return [*self._differing(exact, held), *sorted(stale)], unchecked

    def compare_with_start(self, held: Sequence[Held]) -> tuple[list[str], list[str]]:
        """As `compare`, against the starting weights. Their checksums were taken after any rounding."""
        differing, unchecked = self.compare(self._starting, [Held(each.checksums, each.stale_copies) for each in held])
        return differing, [*unchecked, *sorted(self.shapes.keys() - self._starting.keys())]

    def _comparable(self, checksums: Mapping[str, TensorChecksum]) -> dict[str, dict[str, int]]:
        return {parameter: copies for parameter, copies in self._copies.items() if copies.keys() <= checksums.keys()}

    def _differing(self, checksums: Mapping[str, TensorChecksum], held: Sequence[Held]) -> list[str]:
        differing = []
        for parameter, copies in self._comparable(checksums).items():
            expected = sum(count * checksums[name].value for name, count in copies.items())
            if (expected - sum(worker.checksums.get(parameter, 0) for worker in held)) % MODULUS:
                differing.append(parameter)
        return differing
