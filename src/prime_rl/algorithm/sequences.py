"""The loss inputs of many episodes at once, so that a built-in loss needs no loop over them."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from prime_rl.algorithm.inputs import LossInputs

_TENSORS = [field.name for field in fields(LossInputs) if field.name != "fields"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sequences(LossInputs):
    """Episodes end to end. They are whole if the loss's config says that it `needs_whole_sequences`."""

    lengths: Tensor
    kl_terms: Tensor | None = None  # each token's weighted KL to its teacher and to the reference; differentiable
    hypothetical: bool = False  # these tokens were not sampled: score centering asks what the loss would make of them

    def sums(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its episode."""
        return self.per_token(torch.segment_reduce(values, "sum", lengths=self.lengths, unsafe=True))

    def per_token(self, values: Tensor) -> Tensor:
        """One value for each episode, repeated for each of its tokens."""
        return values.repeat_interleave(self.lengths, output_size=len(self.advantages))

    def split(self) -> Iterator[LossInputs]:
        """Each episode by itself, as a copy that its receiver may overwrite."""
        lengths = self.lengths.tolist()

        def pieces(values: Tensor) -> list[Tensor]:
            sizes = lengths
            if self.mask_sizes is not None and len(values) != len(self.mask_sizes):  # a row for each mask id
                sizes = [int(part.sum()) for part in self.mask_sizes.split(lengths)]
            return [piece.clone() for piece in values.split(sizes)]

        given = {name: getattr(self, name) for name in _TENSORS}
        columns = {name: [None] * len(lengths) if values is None else pieces(values) for name, values in given.items()}
        extras = {name: pieces(values) for name, values in self.fields.items()}
        for index in range(len(lengths)):
            yield LossInputs(
                **{name: column[index] for name, column in columns.items()},  # type: ignore[arg-type]
                fields={name: column[index] for name, column in extras.items()},
            )
