"""From the rows that the ranks hold to the tensors of a model's own files, with no rank holding them all."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, distributed
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from prime_rl.checksums import checksum
from prime_rl.trainer.model.loading import decoder_layers, saved_buffers
from prime_rl.trainer.ranks import ALONE, Ranks, is_sharded
from prime_rl.transport.weights import TensorChecksum

Tensors = dict[str, Tensor]


class Assembly:
    """`weights` in `dtype`, and the buffers that are saved with them.

    The files may fuse or split a layer's tensors, so the unit is a part: one decoder layer, or all that is in none.
    Each rank has its own parts to put together. Apart from `metadata`, all ranks must call each method together.
    """

    def __init__(
        self, model: PreTrainedModel, weights: Mapping[str, Tensor], dtype: torch.dtype, ranks: Ranks = ALONE
    ) -> None:
        self.ranks, self.model, self.dtype, self._weights = ranks, model, dtype, weights.keys()
        layers = set(decoder_layers(model))
        prefixes = [f"{name}." for name, module in model.named_modules() if module in layers]
        parts = defaultdict[str, Tensors](dict)
        for name, tensor in (saved_buffers(model) | dict(weights)).items():
            parts[next(filter(name.startswith, prefixes), "")][name] = tensor.detach()
        self.parts = sorted(parts.values(), key=_size, reverse=True)
        self._dealt: list[list[Tensors]] = [[] for _ in range(ranks.world_size)]
        sizes = [0] * ranks.world_size
        for part in self.parts:
            rank = sizes.index(min(sizes))
            self._dealt[rank].append(part)
            sizes[rank] += _size(part)
        self.own_parts = self._dealt[ranks.rank]
        self.rename: Callable[[str], str] = str  # for what transformers does not name back

    def metadata(self, parts: Sequence[Tensors]) -> Tensors:
        """What these parts will come to, as tensors with no values."""
        metadata: Tensors = {}
        for part in parts:
            empty = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in part.items()}
            metadata |= self._stored(empty)
        return metadata

    def own(self) -> Iterator[Tensors]:
        """This rank's parts, one at a time, and then empty ones until all ranks are done."""
        for turn in zip_longest(*self._dealt):
            yield self._assemble([part or {} for part in turn])

    def on_first_rank(self, number: int) -> Tensors:
        return self._assemble([self.parts[number], *[{}] * (self.ranks.world_size - 1)])

    def checksums(self) -> dict[str, TensorChecksum]:
        """Those that a broadcast of this model would carry."""
        return joined_checksums([each for part in map(checksums_of, self.own()) for each in part], self.ranks)

    def _assemble(self, parts: Sequence[Tensors]) -> Tensors:
        """Each rank gets the part that is at its own place in the list."""
        own = dict(parts[self.ranks.rank])
        for turn in zip_longest(*([name for name, each in part.items() if is_sharded(each)] for part in parts)):
            whole = self._exchange([part.get(name) for part, name in zip(parts, turn, strict=True)])
            if name := turn[self.ranks.rank]:
                own[name] = whole
        return self._stored(own)

    def _exchange(self, wanted: Sequence[Any]) -> Tensor:
        """Each rank gets the whole of its own one of these DTensors, if it has one."""
        ranks, nothing = self.ranks, torch.empty(0, dtype=self.dtype, device=self.ranks.device)
        sent = [nothing if each is None else each.to_local().flatten().to(self.dtype) for each in wanted]
        whole = nothing if wanted[ranks.rank] is None else nothing.new_empty(wanted[ranks.rank].shape)
        sizes = [rows.numel() for rows in whole.chunk(ranks.world_size)]
        sizes += [0] * (ranks.world_size - len(sizes))
        distributed.all_to_all_single(whole.view(-1), torch.cat(sent), sizes, list(map(len, sent)))
        return whole

    def _stored(self, part: Tensors) -> Tensors:
        typed = {name: each.to(self.dtype) if name in self._weights else each for name, each in part.items()}
        return {self.rename(name): each for name, each in revert_weight_conversion(self.model, typed).items()}


def checksums_of(part: Tensors) -> list[tuple[str, str, int]]:
    return [(name, str(tensor.dtype), checksum(tensor)) for name, tensor in part.items()]


def joined_checksums(own: list[tuple[str, str, int]], ranks: Ranks) -> dict[str, TensorChecksum]:
    return {name: TensorChecksum(dtype, value) for rows in ranks.gather(own) for name, dtype, value in rows}


def _size(part: Tensors) -> int:
    return sum(tensor.numel() for tensor in part.values())
