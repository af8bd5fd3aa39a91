"""Load a checkpoint as leniently as transformers does, round it if asked, and note where each tensor goes.

Each vLLM model has its own code to rename, fuse, transpose and shard tensors. Watching that code's copies tells what
it did, for any model, with no table of architectures.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from prime_rl.checksums import checksum, checksum_change
from prime_rl.configs.inference import MAX_WEIGHT_BITS, MIN_WEIGHT_BITS
from prime_rl.errors import UserError
from prime_rl.inference.weights.deltas import Placement, StagedDelta, packed_layers
from prime_rl.inference.weights.layout import HEAD, Held, Shapes, WorkerLayout
from prime_rl.transport.weights import TensorChecksum, name_matcher

logger = logging.getLogger(f"vllm.{__name__}")

_VALUES_PER_PASS = 2**20  # bounds the float32 temporaries


def weight_bits() -> int | None:
    if not (text := os.environ.get("PRIME_RL_WEIGHT_BITS")):
        return None
    if not text.isdecimal() or not MIN_WEIGHT_BITS <= int(text) <= MAX_WEIGHT_BITS:
        raise UserError(f"PRIME_RL_WEIGHT_BITS must be from {MIN_WEIGHT_BITS} to {MAX_WEIGHT_BITS}, got {text!r}.")
    return int(text)


def is_matrix(tensor: Tensor) -> bool:
    """A stack of matrices, as experts have, counts too."""
    return tensor.ndim >= 2 and tensor.is_floating_point() and tensor.numel() > 0


def round_rows(matrix: Tensor, bits: int) -> Tensor:
    """A copy in which each row has `2**bits - 1` evenly spaced values, from minus to plus its largest magnitude."""
    rows = matrix.reshape(-1, matrix.shape[-1])
    rounded, rows_per_pass = torch.empty_like(rows), max(1, _VALUES_PER_PASS // rows.shape[1])
    for part, into in zip(rows.split(rows_per_pass), rounded.split(rows_per_pass), strict=True):
        values = part.float()
        step = values.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        into[:] = (values / step.where(step > 0, 1)).round_().mul_(step)
    return rounded.reshape(matrix.shape)


Weights = Iterable[tuple[str, Tensor]]


class _Copies(TorchDispatchMode):
    """Collects the destination and the source of each `copy_`."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[0].numel():
            self.made.append(args[:2])
        return func(*args, **(kwargs or {}))


class Loading:
    """The first load of one worker's model, and what later updates need to know of it."""

    def __init__(self, model: nn.Module, weight_bits: int | None = None) -> None:
        self._model, self._weight_bits = model, weight_bits
        self._rounding: dict[str, int] = {}  # see `Held`
        self._engine_names: dict[str, str | None] = {}  # None: the model has no place for that tensor
        self._shapes: Shapes = {}
        self._starting: dict[str, TensorChecksum] = {}
        self._sources: dict[str, Counter[str]] = {}
        self._by_address: dict[int, Counter[str]] = defaultdict(Counter)
        self._placed_at: dict[int, list[tuple[str, Placement | None]]] = defaultdict(list)  # by address too
        self._placements: dict[str, list[tuple[str, Placement | None]]] = defaultdict(list)  # tensor -> parameter
        self._checksums: dict[str, int] = {}  # by parameter, as last taken or updated by a delta
        self._current: tuple[str, Tensor]

    def run(self, load: Callable[[Weights], Any], weights: Weights) -> set[str] | None:
        """Call the model's own `load`. A tensor that it rejects is tried with the model's prefix, and then left out."""
        prefix = next(self._model.named_children())[0]
        rest, interrupted = ((name, self._rounded(name, tensor)) for name, tensor in weights), False
        again: Weights = []
        with _Copies() as copies:
            while True:
                try:
                    loaded = load(self._watch(chain(again, rest), copies))
                    break
                except ValueError as error:
                    if "There is no module or parameter named" not in str(error):
                        raise
                name, interrupted = self._current[0], True
                again = [self._current] if self._engine_names[name] == name else []
                self._engine_names[name] = f"{prefix}.{name}" if again else None
        for parameter, tensor in _tensors(self._model).items():
            if not tensor.is_meta and (counts := self._by_address.pop(tensor.untyped_storage().data_ptr(), None)):
                self._sources[parameter] = counts
                for name, placement in self._placed_at.pop(tensor.untyped_storage().data_ptr()):
                    self._placements[name].append((parameter, placement and placement.within(tensor)))
        self._report_left_out()
        return {*loaded, *self._sources} if interrupted and loaded is not None else loaded

    def _watch(self, weights: Weights, copies: _Copies) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self._current = name, tensor
            copies.made.clear()
            yield self._engine_names.setdefault(name, name) or name, tensor
            if copies.made:
                self._shapes[name] = tuple(tensor.shape)
            if real := [copy for copy in copies.made if not copy[0].is_meta]:
                for destination, source in real:
                    address = destination.untyped_storage().data_ptr()
                    self._by_address[address][name] += destination.numel()
                    self._placed_at[address].append((name, Placement.of(tensor, source, destination)))
                self._starting[name] = TensorChecksum(str(real[0][0].dtype), checksum(tensor.to(real[0][0])))

    def _report_left_out(self) -> None:
        empty = [name for name, _ in self._model.named_parameters() if name not in self._sources]
        if any(name.endswith(HEAD) for name in empty) and not any(name.endswith(HEAD) for name in self._engine_names):
            raise UserError("The checkpoint has no LM head, and vLLM doesn't tie this model's to its embedding.")
        if not (left_out := [name for name, taken_as in self._engine_names.items() if taken_as is None]):
            return
        if empty and not getattr(self._model, "quant_config", None):  # a quantised model makes some of its own
            raise UserError(f"The checkpoint has nothing for {empty[0]}, and the model no place for {left_out[0]}.")
        logger.warning("The model doesn't use %d of the checkpoint's tensors, such as %s.", len(left_out), left_out[0])

    def renamed(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """An update's tensors, under the names by which the model took the first ones, and rounded as those were."""
        match = name_matcher(self._engine_names)
        for name, tensor in weights:
            if taken_as := self._engine_names.get(match(name), name):
                yield taken_as, self._rounded(match(name), tensor)

    def _rounded(self, name: str, tensor: Tensor) -> Tensor:
        """Each worker rounds the whole tensor before it takes its shard, so a row has one scale however it is split."""
        if self._weight_bits is None or not is_matrix(tensor):
            return tensor
        rounded = round_rows(tensor, self._weight_bits)
        self._rounding[name] = checksum_change(tensor, rounded)
        return rounded

    def layout(self) -> WorkerLayout:
        """Asked for after the load, since vLLM then ties a head that equals the embedding."""
        embedding = self._tied_embedding()
        shapes = {name: shape for name, shape in self._shapes.items() if not (embedding and name.endswith(HEAD))}
        sources = {
            parameter: dict(names) for parameter, names in self._sources.items() if names.keys() <= shapes.keys()
        }
        unused = self._engine_names.keys() - shapes.keys()
        return WorkerLayout(shapes, unused, self._starting, sources, embedding, self._obstacle_to_deltas(shapes))

    def _obstacle_to_deltas(self, taken: Shapes) -> str | None:
        """It must be asked while the model has its starting weights."""
        tensors = _tensors(self._model)
        for name in taken:
            for parameter, placement in self._placements.get(name) or [("", None)]:
                held = tensors.get(parameter)
                # vLLM zeroes a padded parameter as an update begins.
                if (
                    held is None
                    or getattr(held, "fill_on_reload", False)
                    or not (placement and placement.holds_in(held))
                ):
                    return f"it reorders, pads or transforms {name}"
        return None

    def _tied_embedding(self) -> str | None:
        tensors = _tensors(self._model)
        heads = {id(tensor) for name, tensor in tensors.items() if name.endswith(HEAD)}
        sharing = [name for name, tensor in tensors.items() if id(tensor) in heads]
        sources = [name for each in sharing for name in self._sources.get(each, ()) if not name.endswith(HEAD)]
        return sources[0] if sources and len(sharing) > len(heads) else None

    def held(self) -> Held:
        tensors = _tensors(self._model)
        self._checksums = {name: checksum(tensors[name]) for name in self._sources if name in tensors}
        stale = [
            name
            for name, layer in packed_layers(self._model)
            if checksum(layer.cpu_linear.packed.to_dense())
            != (self._checksums.get(f"{name}.weight") or checksum(layer.weight))
        ]
        return Held(dict(self._checksums), stale, self._rounding)

    def stage(self, deltas: Sequence[Path]) -> StagedDelta:
        """Work out what these consecutive deltas will write. It only reads the model, which may be sampling."""
        match, is_tied = name_matcher(self._engine_names), self._tied_embedding() is not None
        staged = StagedDelta(self._model, _tensors(self._model), self._checksums)
        for name, dtype, changes in StagedDelta.read(deltas):
            for parameter, placement in [] if is_tied and name.endswith(HEAD) else self._placements[match(name)]:
                assert placement is not None
                staged.add(parameter, placement.locate(changes), dtype)
        return staged


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """A tied one is here under each of its names."""
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))
