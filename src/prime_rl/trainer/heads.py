"""What the sampler and each model say about some sampled tokens. Every result is at the sampling temperature."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from prime_rl.algorithm.distributions import (
    draw_weights,
    entropy,
    entropy_with_tail,
    kept_from_draws,
    kl,
    kl_with_tail,
    normalize,
    sampled_kl,
)
from prime_rl.configs.algorithm import Direction, KLTerm
from prime_rl.configs.loss_inputs import Axis
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.fields import at_sampled
from prime_rl.trainer.model.policy import Logits
from prime_rl.trainer.replay import full_kl, full_scores, mask_logprobs, mask_mass, replay_scores, top_ids
from prime_rl.trainer.replay.scores import logit_gaps


class SampledTokens:
    """What the batch says about these rollouts' sampled tokens, end to end. It serves as the sampler's head."""

    def __init__(self, rollouts: Sequence[Rollout], device: torch.device) -> None:
        self.rollouts, self.device = rollouts, device
        self.counts = [len(rollout.logprobs) for rollout in rollouts]
        self.ids = self._joined(lambda rollout: rollout.token_ids[rollout.sampled]).long()
        self.logprobs = self._joined(lambda rollout: rollout.logprobs).float()
        self.advantages = self._joined(lambda rollout: rollout.advantages).float()
        self.temperatures = self.per_token([rollout.temperature for rollout in rollouts]).float()
        self.loss_mask = torch.ones_like(self.ids, dtype=torch.bool)

    @cached_property
    def masks(self) -> SamplingMasks | None:
        masks = [rollout.masks for rollout in self.rollouts if rollout.masks is not None]
        return SamplingMasks.concat(masks) if masks else None

    @property
    def replay_masks(self) -> SamplingMasks:
        """The masks, where replay is known to be on."""
        assert self.masks is not None
        return self.masks

    @cached_property
    def sizes(self) -> Tensor:
        return self.sizes_of(self.replay_masks)

    @property
    def mask_sizes(self) -> Tensor | None:
        return None if self.masks is None else self.sizes

    @property
    def mask_ids(self) -> Tensor:
        return self.tensor(self.replay_masks.to_ids()[0]).long()

    @cached_property
    def places(self) -> Tensor:
        return self.places_in(self.replay_masks)

    def places_in(self, masks: SamplingMasks) -> Tensor:
        """Where each sampled id is among the ids of all the masks."""
        ids, counts = masks.to_ids()
        return self.tensor(np.flatnonzero(ids == self.ids.cpu().numpy().repeat(counts)))

    @property
    def has_tails(self) -> bool:
        return "tail_ids" in self.rollouts[0].fields

    @cached_property
    def draw_weights(self) -> Tensor:
        return draw_weights(self.fields["tail_logprobs"])

    @cached_property
    def fields(self) -> dict[str, Tensor]:
        parts = [at_sampled(rollout.fields, rollout.sampled) for rollout in self.rollouts]
        return {name: self.tensor(np.concatenate([part[name] for part in parts])) for name in parts[0]}

    @cached_property
    def mask_logprobs(self) -> Tensor:
        """The sampler's logprobs, renormalised: rounding to 16 bits changed their sum, and may have made some -inf."""
        return normalize(self.fields["mask_logprobs"].clamp(min=torch.finfo(torch.float16).min), self.sizes)

    def sizes_of(self, masks: SamplingMasks) -> Tensor:
        return self.tensor(masks.counts).long()

    def per_token(self, values: ArrayLike) -> Tensor:
        """One value for each rollout, repeated for each of its tokens."""
        return self.tensor(np.repeat(values, self.counts))

    def by_rollout(self, values: Tensor, axis: Axis = Axis.TOKEN) -> tuple[Tensor, ...]:
        """Split `values` into each rollout's rows."""
        if axis is Axis.TOKEN:
            return values.split(self.counts)
        return values.split(
            [int(sizes.sum()) for sizes in np.split(self.replay_masks.counts, np.cumsum(self.counts)[:-1])]
        )

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _joined(self, rows: Callable[[Rollout], np.ndarray]) -> Tensor:
        return self.tensor(np.concatenate([rows(rollout) for rollout in self.rollouts]))


class Head:
    """The LM head of a model that the trainer runs, at the sampled tokens. It is differentiable if its logits are."""

    served = False

    def __init__(
        self,
        logits: Logits,
        tokens: SampledTokens,
        *,
        whole_masks: bool = True,
        entropy_gradient: bool = False,
        every_mass: bool = True,
    ) -> None:
        """`whole_masks` says that `mask_logprobs` is needed anyway, so that the logprobs may as well come from it.

        Without `every_mass`, `log_kept_mass` is read only where the advantage is above zero.
        """
        self.hidden, self.weight, self.tokens = logits.hidden, logits.weight, tokens
        self.temperatures, self.cap = tokens.temperatures / logits.shape.scale, logits.shape.cap
        self._whole_masks, self._entropy_gradient, self._every_mass = whole_masks, entropy_gradient, every_mass

    @cached_property
    def mask_logprobs(self) -> Tensor:
        return self.over(self.tokens.replay_masks)

    @property
    def logprobs(self) -> Tensor:
        return self._scores[0]

    @property
    def entropy(self) -> Tensor:
        return self._scores[1]

    @cached_property
    def _scores(self) -> tuple[Tensor, Tensor]:
        tokens, head = self.tokens, (self.hidden, self.weight, self.tokens.ids)
        if tokens.masks is None:
            return full_scores(*head, self.temperatures, entropy_grad=self._entropy_gradient, soft_cap=self.cap)
        if not self._whole_masks:
            return replay_scores(
                *head, tokens.masks, self.temperatures, entropy_grad=self._entropy_gradient, soft_cap=self.cap
            )
        log_p = self.mask_logprobs
        return log_p[tokens.places], entropy(log_p if self._entropy_gradient else log_p.detach(), tokens.sizes)

    @cached_property
    def tail_gaps(self) -> Tensor:
        """[tokens, draws] Each tail draw's logprob, less the sampled token's."""
        return logit_gaps(
            self.hidden,
            self.weight,
            self.tokens.ids,
            self.tokens.fields["tail_ids"],
            self.temperatures,
            soft_cap=self.cap,
        )

    @cached_property
    def log_kept_mass(self) -> Tensor:
        """From the tail draws, or without any from the dense head."""
        tokens, zeros = self.tokens, torch.zeros_like(self.logprobs)
        if tokens.has_tails:
            return kept_from_draws(self.logprobs[:, None] + self.tail_gaps, tokens.draw_weights)
        if not len(rows := ((tokens.advantages > 0) | self._every_mass).nonzero()[:, 0]):
            return zeros
        whole, _ = full_scores(
            self.hidden[rows], self.weight, tokens.ids[rows], self.temperatures[rows], soft_cap=self.cap
        )
        return zeros.index_put((rows,), whole - self.logprobs[rows])

    def mass_from_draws(self) -> tuple[Tensor, Tensor]:
        """Estimates of what `mass` gives, at every token."""
        draws, weights = self.logprobs[:, None] + self.tail_gaps, self.tokens.draw_weights
        return self.log_kept_mass.exp(), entropy_with_tail(self.entropy, draws, weights)

    def mass(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """At these tokens, the whole softmax's probability inside the mask, and its entropy. It has no gradient."""
        return mask_mass(
            self.hidden[rows],
            self.weight,
            self.tokens.replay_masks.take(rows),
            self.temperatures[rows],
            soft_cap=self.cap,
        )

    def over(self, masks: SamplingMasks) -> Tensor:
        return mask_logprobs(self.hidden, self.weight, masks, self.temperatures, soft_cap=self.cap)

    def widened(self, top_k: int, ends: Sequence[int] = ()) -> tuple[SamplingMasks, Tensor]:
        """Each mask's union with this model's likeliest ids, and its logprobs over that. One of `ends` brings all."""
        masks, _ = self.tokens.replay_masks.widened(_with_ends(top_ids(self.hidden, self.weight, top_k), ends))
        return masks, self.over(masks)

    def end_logprobs(self, ends: Sequence[int], rows: np.ndarray | slice = slice(None)) -> Tensor:
        """[tokens, ends] The logprobs over these ids alone, which ascend."""
        hidden = self.hidden[rows]
        masks = SamplingMasks.from_ids(np.tile(ends, len(hidden)), np.full(len(hidden), len(ends)), len(self.weight))
        return mask_logprobs(hidden, self.weight, masks, self.temperatures[rows], soft_cap=self.cap).view(-1, len(ends))

    def full_kl(self, other: "Head", direction: Direction, rows: np.ndarray | slice = slice(None)) -> Tensor:
        heads = self.hidden[rows], self.weight, other.hidden[rows], other.weight
        temperatures = self.temperatures[rows], other.temperatures[rows]
        return full_kl(
            *heads, *temperatures, forward=direction == "forward", soft_cap=self.cap, other_soft_cap=other.cap
        )


class ServedHead:
    """A teacher on a server, whose scores came with the batch. They are over its vocabulary, at temperature 1."""

    served = True

    def __init__(self, tokens: SampledTokens) -> None:
        self.tokens, ends = tokens, tokens.fields.get("teacher_end_ids")
        self.end_tokens: list[int] = [] if ends is None else ends[:1].flatten().tolist()  # those that count as one

    @cached_property
    def mask_logprobs(self) -> Tensor:
        return normalize(self.tokens.fields["teacher_logprobs"], self.tokens.sizes, self.tokens.temperatures)

    @property
    def logprobs(self) -> Tensor:
        tokens = self.tokens
        return tokens.fields["teacher_token_logprobs"] if tokens.masks is None else self.mask_logprobs[tokens.places]

    @property
    def tail_gaps(self) -> Tensor:
        fields, temperatures = self.tokens.fields, self.tokens.temperatures
        return (fields["teacher_tail_logprobs"] - fields["teacher_token_logprobs"][:, None]) / temperatures[:, None]

    def widened(self, top_k: int, ends: Sequence[int] = ()) -> tuple[SamplingMasks, Tensor]:
        tokens, fields = self.tokens, self.tokens.fields
        ids, logprobs = fields["teacher_top_ids"][:, :top_k], fields["teacher_top_logprobs"][:, :top_k]
        ids = torch.where(
            ids < tokens.replay_masks.vocab_size, ids, tokens.ids[:, None]
        )  # not the padding of a larger head
        masks, origins = tokens.replay_masks.widened(_with_ends(ids, ends))
        if ends:
            logprobs = torch.cat([logprobs, fields["teacher_end_logprobs"]], dim=1)
        logprobs = torch.cat([fields["teacher_logprobs"], logprobs.flatten()])[origins]
        return masks, normalize(logprobs, tokens.sizes_of(masks), tokens.temperatures)

    def end_logprobs(self, ends: Sequence[int]) -> Tensor:
        return (self.tokens.fields["teacher_end_logprobs"] / self.tokens.temperatures[:, None]).log_softmax(dim=1)


class MergedEndsHead:
    """A teacher for which any of several end tokens will do, since it ends replies with another than the policy.

    Its probability of ending is divided among them as the policy's is. Every KL to it then has the value and the
    gradient that it would have if they were one token.
    """

    def __init__(self, teacher: Head | ServedHead, policy: Head, ends: Sequence[int], with_tail: bool = False) -> None:
        self.teacher, self.policy, self.ends, self.tokens = teacher, policy, ends, policy.tokens
        self.served, self._with_tail = teacher.served, with_tail

    @cached_property
    def mask_logprobs(self) -> Tensor:
        return self._over(self.tokens.replay_masks, self.teacher.mask_logprobs)

    @property
    def logprobs(self) -> Tensor:
        if self.tokens.masks is not None:
            return self.mask_logprobs[self.tokens.places]
        return self.teacher.logprobs + self._shifts(self.tokens.ids[:, None])[:, 0]

    @property
    def tail_gaps(self) -> Tensor:
        shifts = self._shifts(self.tokens.fields["tail_ids"]) - self._shifts(self.tokens.ids[:, None])
        return self.teacher.tail_gaps + shifts

    def widened(self, top_k: int) -> tuple[SamplingMasks, Tensor]:
        masks, logprobs = self.teacher.widened(top_k, self.ends)
        return masks, self._over(masks, logprobs)

    def kl_among_ends(self, direction: Direction, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """The part of the dense KL that is about which end token to write, and not about whether to end."""
        assert isinstance(self.teacher, Head)
        heads = (self.policy, self.teacher) if direction == "reverse" else (self.teacher, self.policy)
        first, (log_a, log_b) = heads[0], (head.end_logprobs(self.ends, rows) for head in heads)
        likeliest = log_a.argmax(dim=1, keepdim=True)
        ids = self.tokens.ids.new_tensor(self.ends)[likeliest[:, 0]]
        logprobs, _ = full_scores(first.hidden[rows], first.weight, ids, first.temperatures[rows], soft_cap=first.cap)
        ending = (logprobs - log_a.gather(1, likeliest)[:, 0]).exp()
        return ending * (log_a.exp() * (log_a - log_b)).sum(dim=1)

    @cached_property
    @torch.no_grad()
    def _end_logprobs(self) -> tuple[Tensor, Tensor]:
        return self.policy.end_logprobs(self.ends), self.teacher.end_logprobs(self.ends)

    def _shifts(self, ids: Tensor) -> Tensor:
        """[tokens, ids] What the division adds to the teacher's logprob of each of these."""
        own, theirs = self._end_logprobs
        return torch.where(ids[..., None] == ids.new_tensor(self.ends), (own - theirs)[:, None], 0).sum(dim=2)

    def _over(self, masks: SamplingMasks, logprobs: Tensor) -> Tensor:
        """A mask's end tokens get the teacher's probability of them all, unless draws stand for the rest."""
        (ids, counts), sizes, device = masks.to_ids(), self.tokens.sizes_of(masks), logprobs.device
        places = np.flatnonzero(np.isin(ids, self.ends))
        rows, columns = counts.cumsum().searchsorted(places, side="right"), np.searchsorted(self.ends, ids[places])
        at, row, column = (torch.from_numpy(each).to(device) for each in (places, rows, columns))
        own, theirs = (each[row, column] for each in self._end_logprobs)
        if not self._with_tail:
            own = normalize(own, torch.from_numpy(np.unique(rows, return_counts=True)[1]).to(device))
        return normalize(logprobs.index_add(0, at, own - theirs), sizes)


AnyHead = Head | ServedHead | MergedEndsHead


def kl_term(term: KLTerm, policy: Head, other: AnyHead) -> Tensor:
    """Each token's KL between the policy and another model, before the term's weight."""
    tokens = policy.tokens
    if term.over == "token":
        return sampled_kl(policy.logprobs, other.logprobs, tokens.logprobs)
    if term.over == "vocabulary":
        return vocabulary_kl(term, policy, other)
    masks, log_t = other.widened(term.top_k) if term.top_k else (tokens.replay_masks, other.mask_logprobs)
    log_p = policy.over(masks) if term.top_k else policy.mask_logprobs
    inside = kl(log_p, log_t, tokens.sizes_of(masks), term.direction)
    if not (term.uses_tail and tokens.has_tails):
        return inside
    at, weights = tokens.places_in(masks) if term.top_k else tokens.places, tokens.draw_weights
    if term.top_k:  # a draw that is among the added ids would count twice
        is_added = masks.contains_each(tokens.fields["tail_ids"].cpu().numpy())
        weights = weights.masked_fill(tokens.tensor(is_added), -torch.inf)
    return kl_with_tail(inside, log_p[at, None] + policy.tail_gaps, log_t[at, None] + other.tail_gaps, weights)


def vocabulary_kl(term: KLTerm, policy: Head, other: AnyHead, rows: np.ndarray | slice = slice(None)) -> Tensor:
    if isinstance(other, MergedEndsHead):
        return vocabulary_kl(term, policy, other.teacher, rows) - other.kl_among_ends(term.direction, rows)
    assert isinstance(other, Head)
    return policy.full_kl(other, term.direction, rows)


def _with_ends(top: Tensor, ends: Sequence[int]) -> np.ndarray:
    """Further columns hold `ends` in each row that has any of them, and elsewhere repeat the row's first id."""
    ids = top.cpu().numpy()
    return np.hstack([ids, np.where(np.isin(ids, ends).any(axis=1, keepdims=True), np.array(ends, int), ids[:, :1])])
