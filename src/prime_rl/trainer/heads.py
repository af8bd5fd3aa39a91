"""What each model says about some sampled tokens. Every result is at the sampling temperature."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from prime_rl.algorithm.distributions import entropy, normalize
from prime_rl.configs.distillation import Direction
from prime_rl.masks import SamplingMasks
from prime_rl.trainer.policy import Logits
from prime_rl.trainer.replay import full_kl, full_scores, mask_logprobs, replay_scores, top_ids


@dataclass(frozen=True, eq=False)
class Draws:
    """Some sampled tokens, and what the batch says about them."""

    ids: Tensor
    logprobs: Tensor
    temperatures: Tensor
    masks: SamplingMasks | None
    fields: Mapping[str, Tensor]

    @property
    def kept(self) -> SamplingMasks:
        assert self.masks is not None
        return self.masks

    @cached_property
    def sizes(self) -> Tensor:
        return self.sizes_of(self.kept)

    @cached_property
    def places(self) -> Tensor:
        """Where each sampled id is among the ids of all the masks."""
        ids, counts = self.kept.to_ids()
        return torch.from_numpy(np.flatnonzero(ids == self.ids.cpu().numpy().repeat(counts))).to(self.ids.device)

    @cached_property
    def mask_logprobs(self) -> Tensor:
        """The sampler's. They were rounded to 16 bits, so they no longer sum to 1, and the lowest may be infinite."""
        rounded = self.fields["mask_logprobs"]
        return normalize(rounded.clamp(min=torch.finfo(torch.float16).min), self.sizes)

    def sizes_of(self, masks: SamplingMasks) -> Tensor:
        return torch.from_numpy(masks.counts).to(self.ids.device, torch.int64)


class Head:
    """A model in the trainer. Its results are differentiable if its logits are."""

    def __init__(self, logits: Logits, draws: Draws) -> None:
        self.hidden, self.weight, self.draws = logits.hidden, logits.weight, draws
        self.temperatures = draws.temperatures / logits.scale

    @cached_property
    def mask_logprobs(self) -> Tensor:
        return self.over(self.draws.kept)

    @cached_property
    def logprobs(self) -> Tensor:
        return self.scores(from_masks=self.draws.masks is not None)[0]

    def scores(self, *, from_masks: bool, entropy_grad: bool = False) -> tuple[Tensor, Tensor]:
        """Each token's logprob and entropy. Take them `from_masks` if `mask_logprobs` is needed anyway."""
        draws, head = self.draws, (self.hidden, self.weight, self.draws.ids)
        if from_masks:
            log_p = self.mask_logprobs
            return log_p[draws.places], entropy(log_p if entropy_grad else log_p.detach(), draws.sizes)
        if draws.masks is None:
            return full_scores(*head, self.temperatures, entropy_grad=entropy_grad)
        return replay_scores(*head, draws.masks, self.temperatures, entropy_grad=entropy_grad)

    def over(self, masks: SamplingMasks) -> Tensor:
        return mask_logprobs(self.hidden, self.weight, masks, self.temperatures)

    def widened(self, top_k: int) -> tuple[SamplingMasks, Tensor]:
        """Each mask's union with this model's likeliest ids, and its logprobs over that."""
        masks, _ = self.draws.kept.widened(top_ids(self.hidden, self.weight, top_k).cpu().numpy())
        return masks, self.over(masks)

    def full_kl(self, other: "Head", direction: Direction, rows: np.ndarray | slice = slice(None)) -> Tensor:
        heads = self.hidden[rows], self.weight, other.hidden[rows], other.weight
        return full_kl(*heads, self.temperatures[rows], other.temperatures[rows], forward=direction == "forward")


class ServedHead:
    """A teacher on a server, whose scores came with the batch. They are over its vocabulary, at temperature 1."""

    def __init__(self, draws: Draws) -> None:
        self.draws = draws

    @cached_property
    def mask_logprobs(self) -> Tensor:
        return normalize(self.draws.fields["teacher_logprobs"], self.draws.sizes, self.draws.temperatures)

    @property
    def logprobs(self) -> Tensor:
        draws = self.draws
        return draws.fields["teacher_token_logprobs"] if draws.masks is None else self.mask_logprobs[draws.places]

    def widened(self, top_k: int) -> tuple[SamplingMasks, Tensor]:
        draws, fields = self.draws, self.draws.fields
        ids, logprobs = fields["teacher_top_ids"][:, :top_k], fields["teacher_top_logprobs"][:, :top_k]
        ids = torch.where(ids < draws.kept.vocab_size, ids, draws.ids[:, None])  # not the padding of a larger head
        masks, origins = draws.kept.widened(ids.cpu().numpy())
        logprobs = torch.cat([fields["teacher_logprobs"], logprobs.flatten()])[origins]
        return masks, normalize(logprobs, draws.sizes_of(masks), draws.temperatures)
