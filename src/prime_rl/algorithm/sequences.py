"""The loss inputs of many episodes at once, so that a built-in loss needs no loop over them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from prime_rl.algorithm.distributions import mask_sums
from prime_rl.algorithm.inputs import LossInputs
from prime_rl.configs.loss_inputs import LOSS_INPUTS, Axis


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
        rows = {Axis.TOKEN: self.lengths.tolist()}
        if self.mask_sizes is not None:
            rows[Axis.MASK_ID] = mask_sums(self.mask_sizes, self.lengths).tolist()
        inputs = {
            name: values.split(rows[declared.axis])
            for name, declared in LOSS_INPUTS.items()
            if (values := getattr(self, name)) is not None
        }
        by_total = {sum(counts): counts for counts in rows.values()}  # where the two totals agree, so do the counts
        fields = {name: values.split(by_total[len(values)]) for name, values in self.fields.items()}
        for index in range(len(self.lengths)):
            yield LossInputs(
                **{name: parts[index].clone() for name, parts in inputs.items()},
                fields={name: parts[index].clone() for name, parts in fields.items()},
            )
