"""What each model says about some sampled tokens. Every result is at the sampling temperature."""

from collections.abc import Mapping, Sequence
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

    served = False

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

    def widened(self, top_k: int, ends: Sequence[int] = ()) -> tuple[SamplingMasks, Tensor]:
        """Each mask's union with this model's likeliest ids, and its logprobs over that. One of `ends` brings all."""
        masks, _ = self.draws.kept.widened(_with_ends(top_ids(self.hidden, self.weight, top_k), ends))
        return masks, self.over(masks)

    def shares(self, ends: Sequence[int], rows: np.ndarray | slice = slice(None)) -> Tensor:
        """[tokens, ends] The logprobs over these ids alone, which ascend."""
        hidden = self.hidden[rows]
        masks = SamplingMasks.from_ids(np.tile(ends, len(hidden)), np.full(len(hidden), len(ends)), len(self.weight))
        return mask_logprobs(hidden, self.weight, masks, self.temperatures[rows]).view(-1, len(ends))

    def full_kl(self, other: "Head", direction: Direction, rows: np.ndarray | slice = slice(None)) -> Tensor:
        heads = self.hidden[rows], self.weight, other.hidden[rows], other.weight
        return full_kl(*heads, self.temperatures[rows], other.temperatures[rows], forward=direction == "forward")


class ServedHead:
    """A teacher on a server, whose scores came with the batch. They are over its vocabulary, at temperature 1."""

    served = True

    def __init__(self, draws: Draws) -> None:
        self.draws, ends = draws, draws.fields.get("teacher_end_ids")
        self.end_tokens: list[int] = [] if ends is None else ends[:1].flatten().tolist()  # those that count as one

    @cached_property
    def mask_logprobs(self) -> Tensor:
        return normalize(self.draws.fields["teacher_logprobs"], self.draws.sizes, self.draws.temperatures)

    @property
    def logprobs(self) -> Tensor:
        draws = self.draws
        return draws.fields["teacher_token_logprobs"] if draws.masks is None else self.mask_logprobs[draws.places]

    def widened(self, top_k: int, ends: Sequence[int] = ()) -> tuple[SamplingMasks, Tensor]:
        draws, fields = self.draws, self.draws.fields
        ids, logprobs = fields["teacher_top_ids"][:, :top_k], fields["teacher_top_logprobs"][:, :top_k]
        ids = torch.where(ids < draws.kept.vocab_size, ids, draws.ids[:, None])  # not the padding of a larger head
        masks, origins = draws.kept.widened(_with_ends(ids, ends))
        if ends:
            logprobs = torch.cat([logprobs, fields["teacher_end_logprobs"]], dim=1)
        logprobs = torch.cat([fields["teacher_logprobs"], logprobs.flatten()])[origins]
        return masks, normalize(logprobs, draws.sizes_of(masks), draws.temperatures)

    def shares(self, ends: Sequence[int]) -> Tensor:
        return (self.draws.fields["teacher_end_logprobs"] / self.draws.temperatures[:, None]).log_softmax(dim=1)


class MergedEndsHead:
    """A teacher for which any of several end tokens will do, since it ends replies with another than the policy.

    Its probability of ending is divided among them as the policy's is. Every KL to it then has the value and the
    gradient that it would have if they were one token.
    """

    def __init__(self, teacher: Head | ServedHead, policy: Head, ends: Sequence[int]) -> None:
        self.teacher, self.policy, self.ends, self.draws = teacher, policy, ends, policy.draws
        self.served = teacher.served

    @cached_property
    def mask_logprobs(self) -> Tensor:
        return self._over(self.draws.kept, self.teacher.mask_logprobs)

    @property
    def logprobs(self) -> Tensor:
        if self.draws.masks is not None:
            return self.mask_logprobs[self.draws.places]
        own, theirs = self._shares
        is_end = self.draws.ids[:, None] == self.draws.ids.new_tensor(self.ends)
        return self.teacher.logprobs + torch.where(is_end, own - theirs, 0).sum(dim=1)

    def widened(self, top_k: int) -> tuple[SamplingMasks, Tensor]:
        masks, logprobs = self.teacher.widened(top_k, self.ends)
        return masks, self._over(masks, logprobs)

    def kl_among_ends(self, direction: Direction, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """The part of the dense KL that is about which end token to write, and not about whether to end."""
        assert isinstance(self.teacher, Head)
        heads = (self.policy, self.teacher) if direction == "reverse" else (self.teacher, self.policy)
        first, (log_a, log_b) = heads[0], (head.shares(self.ends, rows) for head in heads)
        likeliest = log_a.argmax(dim=1, keepdim=True)
        tokens = self.draws.ids.new_tensor(self.ends)[likeliest[:, 0]]
        logprobs, _ = full_scores(first.hidden[rows], first.weight, tokens, first.temperatures[rows])
        ending = (logprobs - log_a.gather(1, likeliest)[:, 0]).exp()
        return ending * (log_a.exp() * (log_a - log_b)).sum(dim=1)

    @cached_property
    @torch.no_grad()
    def _shares(self) -> tuple[Tensor, Tensor]:
        return self.policy.shares(self.ends), self.teacher.shares(self.ends)

    def _over(self, masks: SamplingMasks, logprobs: Tensor) -> Tensor:
        """The end tokens that a mask holds get the teacher's probability of them all."""
        (ids, counts), sizes, device = masks.to_ids(), self.draws.sizes_of(masks), logprobs.device
        places = np.flatnonzero(np.isin(ids, self.ends))
        rows, columns = counts.cumsum().searchsorted(places, side="right"), np.searchsorted(self.ends, ids[places])
        at, row, column = (torch.from_numpy(each).to(device) for each in (places, rows, columns))
        own, theirs = (shares[row, column] for shares in self._shares)
        held = torch.from_numpy(np.unique(rows, return_counts=True)[1]).to(device)
        return normalize(logprobs.index_add(0, at, normalize(own, held) - theirs), sizes)


def _with_ends(top: Tensor, ends: Sequence[int]) -> np.ndarray:
    """Further columns hold `ends` in each row that has any of them, and elsewhere repeat the row's first id."""
    ids = top.cpu().numpy()
    return np.hstack([ids, np.where(np.isin(ids, ends).any(axis=1, keepdims=True), np.array(ends, int), ids[:, :1])])
