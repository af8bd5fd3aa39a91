"""From the logits of the policy, and of its teacher and reference, to all that the loss needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from prime_rl.algorithm.divergences import kl, mismatch_kl, sampled_kl
from prime_rl.configs.distillation import KLTerm
from prime_rl.configs.loss import LossConfig
from prime_rl.rollouts.batch import Batch
from prime_rl.trainer.frozen import Frozen, FrozenModels
from prime_rl.trainer.heads import Draws, Head, MergedEndsHead, ServedHead
from prime_rl.trainer.policy import Logits
from prime_rl.trainer.table import Columns
from prime_rl.trainer.tokens import SampledTokens

TEACHER, REFERENCE, MISMATCH = "teacher_kl", "reference_kl", "mismatch_kl/mask/mean"

Other = Head | ServedHead | MergedEndsHead


class Scorer:
    """Scores the rollouts of one batch, in groups that have the same teacher and the same fields."""

    def __init__(self, batch: Batch, sampled: SampledTokens, loss: LossConfig, frozen: FrozenModels) -> None:
        if loss.needs_reference and frozen.reference is None:
            raise ValueError("this loss needs a reference model: pass the result of `FrozenModels.load`")
        self.rollouts, self.sampled, self.loss, self.frozen = batch.rollouts, sampled, loss, frozen
        self.replay = sampled.mask_sizes is not None
        self.terms = {source: self._terms(source) for source in {rollout.source for rollout in batch.rollouts}}

    def groups(self, members: Sequence[int]) -> list[list[int]]:
        groups = defaultdict(list)
        for member in members:
            source, fields = self.rollouts[member].source, frozenset(self.rollouts[member].fields)
            groups[source if TEACHER in self.terms[source] else None, fields].append(member)
        return list(groups.values())

    def columns(self, group: Sequence[int]) -> list[str]:
        """The names of what `score` gives for this group."""
        source = self.rollouts[group[0]].source
        return ["trainer_logprobs", "entropy", *(["kl_terms"] if self.terms[source] else []), *self._asked(source)]

    def draws(self, group: Sequence[int]) -> Draws:
        sampled, rows = self.sampled, self.sampled.rows_of(group)
        numbers = sampled.ids[rows], sampled.logprobs[rows], sampled.temperatures[rows]
        return Draws(*numbers, sampled.masks_of(group), sampled.fields_of(group))

    def score(
        self, group: list[int], draws: Draws, logits: Logits, frozen: Mapping[Frozen, Logits], measured: np.ndarray
    ) -> tuple[Columns, dict[str, Tensor]]:
        """The loss's inputs, and each metric's values. The dense KL is logged at the `measured` ones of the tokens."""
        source = self.rollouts[group[0]].source
        terms, policy = self.terms[source], Head(logits, draws)
        teacher, reference = self.frozen.teachers.get(source), self.frozen.reference
        others: dict[str, Other] = {}
        if TEACHER in terms:
            head = ServedHead(draws) if teacher is None else Head(frozen[teacher], draws)
            ends = head.end_tokens if isinstance(head, ServedHead) else self.frozen.end_tokens.get(source)
            others[TEACHER] = MergedEndsHead(head, policy, ends) if ends else head
        if reference is not None:
            others[REFERENCE] = Head(frozen[reference], draws)

        logprobs, entropy = policy.scores(
            from_masks=self._needs_whole_masks(terms, draws), entropy_grad=self.loss.needs_entropy_gradient
        )
        kls = {name: _kl(term, policy, logprobs, others[name]) for name, term in terms.items()}
        columns = {"trainer_logprobs": logprobs, "entropy": entropy}
        if terms:
            weighted = (term.weight * kls[name] for name, term in terms.items() if term.weight)  # else only logged
            columns["kl_terms"] = sum(weighted, torch.zeros_like(logprobs))
        models = {"trainer": policy, "inference": draws, "teacher": others.get(TEACHER), "ref": others.get(REFERENCE)}
        for name in self._asked(source):
            whose, _, what = name.partition("_")  # as in `teacher_mask_logprobs`
            columns[name] = getattr(models[whose], what)
        return columns, _metrics(terms, kls, policy, others, measured)

    def _terms(self, source: str) -> dict[str, KLTerm]:
        algo = self.frozen.algos.get(source)
        teacher = algo.teacher_term(self.replay) if algo else None
        terms = {TEACHER: teacher, REFERENCE: self.loss.reference_term(self.replay)}
        return {name: term for name, term in terms.items() if term}

    def _asked(self, source: str) -> list[str]:
        taught = TEACHER in self.terms[source]
        return sorted(name for name in self.loss.inputs if taught or not name.startswith("teacher_"))

    def _needs_whole_masks(self, terms: Mapping[str, KLTerm], draws: Draws) -> bool:
        summed = any(term.over == "mask" and not term.top_k for term in terms.values())
        asked = "trainer_mask_logprobs" in self.loss.inputs or "mask_logprobs" in draws.fields
        return self.replay and (summed or asked)


def _kl(term: KLTerm, policy: Head, logprobs: Tensor, other: Other) -> Tensor:
    """For each token. `logprobs` are the policy's at the sampled tokens."""
    draws = policy.draws
    if term.over == "token":
        return sampled_kl(logprobs, other.logprobs, draws.logprobs)
    if term.over == "vocabulary":
        return _dense_kl(term, policy, other)
    if term.top_k:
        union, log_t = other.widened(term.top_k)
        return kl(policy.over(union), log_t, draws.sizes_of(union), term.direction)
    return kl(policy.mask_logprobs, other.mask_logprobs, draws.sizes, term.direction)


def _dense_kl(term: KLTerm, policy: Head, other: Other, rows: np.ndarray | slice = slice(None)) -> Tensor:
    if isinstance(other, MergedEndsHead):
        return _dense_kl(term, policy, other.teacher, rows) - other.kl_among_ends(term.direction, rows)
    assert isinstance(other, Head)
    return policy.full_kl(other, term.direction, rows)


@torch.no_grad()
def _metrics(
    terms: Mapping[str, KLTerm],
    kls: Mapping[str, Tensor],
    policy: Head,
    others: Mapping[str, Other],
    measured: np.ndarray,
) -> dict[str, Tensor]:
    metrics, draws = {}, policy.draws
    for name, term in terms.items():
        metrics[f"{name}/all/mean"] = kls[name].detach()
        if term.over == "vocabulary":
            metrics[f"{name}/full_vocab/mean"] = kls[name].detach()
        elif len(measured) and not others[name].served:
            metrics[f"{name}/full_vocab/mean"] = _dense_kl(term, policy, others[name], measured)
    if draws.masks is not None and "mask_logprobs" in draws.fields:
        metrics[MISMATCH] = mismatch_kl(policy.mask_logprobs, draws.mask_logprobs, draws.sizes)
    return metrics
