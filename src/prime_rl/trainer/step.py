"""From a batch to its gradient, from top to bottom: pack, run the models, score, take the loss, back-propagate.

The loss is differentiated by its inputs first, apart from the model. A micro-batch then needs only the gradient by its
own tokens' inputs, even where the loss ties them to tokens of other micro-batches.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from prime_rl.algorithm.losses import Sequences, built_in, token_losses
from prime_rl.configs.algorithm import KLTerm
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.loss_inputs import LOSS_INPUTS, Axis, LossInput, Model
from prime_rl.rollouts.batch import Rollout, Shard
from prime_rl.trainer.custom_loss import CustomLoss
from prime_rl.trainer.heads import AnyHead, Head, MergedEndsHead, SampledTokens, ServedHead, kl_term
from prime_rl.trainer.metrics import StepMetrics
from prime_rl.trainer.model.frozen import Frozen, FrozenModels, Hinted
from prime_rl.trainer.model.policy import Logits, Policy
from prime_rl.trainer.packing import IDLE, ExpertRoutes, Indices, MicroBatch, pack_sequences

Members = list[int]  # rollouts, by their places in this rank's shard
Flags = list[np.ndarray]  # for each rollout, one for each of its tokens
Tensors = dict[str, Tensor]  # the loss's inputs, or its gradients by them, under their names in `Sequences`
PartLogits = dict[int, Logits]  # of each part of a micro-batch (see `_split_into_parts`), by its first member
KL_TERMS = "kl_terms"  # the sum of the weighted KLs, which the step adds to what the heads give
DECLARED = LOSS_INPUTS | {KL_TERMS: LossInput(Model.POLICY, KL_TERMS, has_gradient=True)}


@dataclass(frozen=True)
class Heads:
    """What each model says about the sampled tokens of one part of a micro-batch."""

    tokens: SampledTokens
    policy: Head
    others: dict[Model, AnyHead]
    kl_terms: dict[Model, KLTerm]


class ForwardBackward:
    """One rank's work on its shard of a batch. All ranks must call each public method together."""

    def __init__(
        self,
        policy: Policy,
        frozen: FrozenModels,
        batch: Shard,
        routes: list[np.ndarray] | None,
        loss: LossConfig,
        custom: CustomLoss | None = None,
        full_vocab_tokens: int = 0,
    ) -> None:
        self.policy, self.frozen, self.batch, self.routes = policy, frozen, batch, routes
        self.loss, self.custom = loss.resolved(batch.replay), custom
        self.inputs = self.loss.inputs
        self.ranks, self.metrics = policy.ranks, StepMetrics()
        self.reference = frozen.load_reference() if loss.needs_reference else None
        self.replay, self.episodes = batch.replay, batch.episodes()
        self.measured = batch.draw_tokens(full_vocab_tokens)  # the tokens that get full-vocabulary metrics
        self.episode_lengths = np.bincount(self.episodes, [len(rollout.logprobs) for rollout in batch.rollouts])
        self.total_tokens, self.total_episodes = batch.total_sampled_tokens, batch.total_episodes
        # A token is scored at the one before it, and nothing from the last sampled token on is read.
        ends = [np.flatnonzero(rollout.sampled).max(initial=0) for rollout in batch.rollouts]
        self.token_ids = [rollout.token_ids[:end] for rollout, end in zip(batch.rollouts, ends, strict=True)]
        self.predicts = [rollout.sampled[1 : end + 1] for rollout, end in zip(batch.rollouts, ends, strict=True)]
        self.teachers = [frozen.teachers.get(rollout.source) for rollout in batch.rollouts]
        models = [*(frozen.teachers.get(rollout.source) for rollout in batch.whole), self.reference]
        self.frozen_models = [model for model in dict.fromkeys(models) if model is not None]  # the same on every rank
        self.cached_gradients: dict[int, Tensors] = {}  # of the rollouts whose episode no one micro-batch holds

    def backward(self, weight: float, after_micro_batch: Callable[[], None]) -> dict[str, float]:
        """Add `weight` times the gradient of the batch's loss to the master weights, and return the metrics."""
        micro_batches = self._pack(self.token_ids)
        if self.loss.needs_whole_sequences:
            self._cache_gradients_of_split_episodes(micro_batches, after_micro_batch)
        for micro_batch in micro_batches:
            with self.policy.weight_gradients.on_spare_cores():
                self._surrogate(micro_batch, weight).backward()
            after_micro_batch()
        for name, values in self.custom.metrics.items() if self.custom else ():
            self.metrics.add(f"loss/{name}", torch.cat(values))
        return self.metrics.summarize(self.ranks)

    def logprobs(self, after_micro_batch: Callable[[], None]) -> list[Tensor]:
        """The policy's logprobs of each rollout's sampled tokens."""
        found = [torch.empty(0)] * len(self.token_ids)
        for micro_batch in self._pack(self.token_ids):
            logits = self.policy.logits(
                self._with_routes(micro_batch), micro_batch.nodes(micro_batch.members, self.predicts)
            )
            if micro_batch.members:
                tokens = self._tokens(micro_batch.members)
                logprobs = Head(logits, tokens, whole_masks=False).logprobs.cpu()
                for member, own in zip(micro_batch.members, tokens.by_rollout(logprobs), strict=True):
                    found[member] = own
            after_micro_batch()
        return found

    def _pack(self, sequences: Sequence[np.ndarray]) -> list[MicroBatch]:
        """The micro-batches of these sequences, with idle ones until every rank has as many."""
        policy = self.policy
        max_tokens = policy.micro_batch_tokens if all(model.can_pack for model in self.frozen_models) else 0
        micro_batches = pack_sequences(sequences, max_tokens, self.routes, policy.micro_batch_stretch)
        return micro_batches + [IDLE] * (self.ranks.max(len(micro_batches)) - len(micro_batches))

    def _surrogate(self, micro_batch: MicroBatch, weight: float) -> Tensor:
        """A scalar whose gradient by the weights is `weight` times this micro-batch's part of the loss's."""
        surrogate, parts = self._run_models(micro_batch, self.metrics)
        with self._failing_together():
            for members, heads in parts:
                inputs = self._loss_inputs(members, heads, self.metrics)
                if members[0] in self.cached_gradients:
                    gradients = _joined([self.cached_gradients[member] for member in members])
                else:
                    gradients = self._loss_gradients(members, heads.tokens, inputs)
                for name, gradient in gradients.items():
                    if inputs[name].requires_grad and gradient.any():  # an input that the loss ignores costs nothing
                        surrogate = surrogate + (weight * gradient * inputs[name]).sum()
        return surrogate

    def _run_models(
        self, micro_batch: MicroBatch, metrics: StepMetrics | None
    ) -> tuple[Tensor, list[tuple[Members, Heads]]]:
        """Run the frozen models and the policy, and give their heads for each part of the micro-batch.

        The tensor is a zero that depends on the policy, since the backward pass must reach every layer on every rank.
        """
        parts = self._split_into_parts(micro_batch.members)
        frozen_logits = {}
        for model in self.frozen_models:  # each reads only what it scores. A sharded one runs even with nothing
            own = [members for members in parts if model in (self.reference, self.teachers[members[0]])]
            if own or self.ranks.world_size > 1:
                read, predicts = micro_batch.only({*chain(*own)}), self.predicts
                if isinstance(model, Hinted):
                    read, predicts = self._with_hints(read.members)
                frozen_logits[model] = self._logits_by_part(model, read, own, predicts)[1]
        micro_batch = self._with_routes(micro_batch)
        zero, logits = self._logits_by_part(self.policy.logits, micro_batch, parts, self.predicts)
        if metrics and micro_batch.routes:  # a shared token counts for each rollout, so packing can't change the mean
            overruled = micro_batch.routes.overruled.float().mean(dim=1)
            metrics.add("routing/mismatch_fraction", overruled[np.concatenate(micro_batch.paths)])
        return zero, [(members, self._heads(members, logits, frozen_logits)) for members in parts]

    def _heads(self, members: Members, logits: PartLogits, frozen_logits: dict[Frozen, PartLogits]) -> Heads:
        first, tokens = members[0], self._tokens(members)
        source, teacher = self.batch.rollouts[first].source, self.teachers[first]
        terms = self._kl_terms(self.batch.rollouts[first])
        whole_masks = (
            any(term.over == "mask" and not term.top_k for term in terms.values())
            or any(each.model is Model.POLICY and each.axis is Axis.MASK_ID for each in self.inputs.values())
            or "mask_logprobs" in tokens.rollouts[0].fields
        )
        policy = Head(
            logits[first],
            tokens,
            whole_masks=whole_masks,
            entropy_gradient=self.loss.needs_entropy_gradient,
            every_mass=self.custom is not None,
        )
        if not self.batch.is_sampled:  # as if the policy had written them, so that every ratio is 1
            tokens.logprobs = policy.logprobs.detach()
        others: dict[Model, AnyHead] = {}
        if Model.TEACHER in terms:
            head = ServedHead(tokens) if teacher is None else Head(frozen_logits[teacher][first], tokens)
            ends = head.end_tokens if isinstance(head, ServedHead) else self.frozen.end_tokens.get(source)
            with_tail = terms[Model.TEACHER].uses_tail and tokens.has_tails
            others[Model.TEACHER] = MergedEndsHead(head, policy, ends, with_tail) if ends else head
        if self.reference is not None:
            others[Model.REFERENCE] = Head(frozen_logits[self.reference][first], tokens)
        return Heads(tokens, policy, others, terms)

    def _loss_inputs(self, members: Members, heads: Heads, metrics: StepMetrics | None) -> Tensors:
        """Ask each head for the inputs that are declared to be its own, and add up the KL terms."""
        tokens, policy = heads.tokens, heads.policy
        by_model = {Model.SAMPLER: tokens, Model.POLICY: policy, **heads.others}
        inputs = {
            name: values
            for name, declared in self.inputs.items()
            if declared.model in by_model
            and (values := getattr(by_model[declared.model], declared.attribute)) is not None
        }
        measured = np.flatnonzero(np.concatenate([self.measured[member] for member in members]))
        for model, term in heads.kl_terms.items():
            kl = kl_term(term, policy, heads.others[model])
            if term.weight:  # or else it is only logged
                inputs[KL_TERMS] = inputs.get(KL_TERMS, 0) + term.weight * kl
            if metrics:
                metrics.add_kl(model, term, kl, (policy, heads.others[model]), measured)
        if metrics and self.batch.is_sampled:
            metrics.add_mismatch(policy, tokens.per_token(list(map(self.batch.staleness, tokens.rollouts))), measured)
        return inputs

    @torch.enable_grad()
    def _loss_gradients(self, members: Members, tokens: SampledTokens, inputs: Tensors) -> Tensors:
        """Take these rollouts' part of the batch's loss, and return its gradient by each input that has one."""
        inputs = {name: values.detach() for name, values in inputs.items()}
        leaves = {name: values.requires_grad_() for name, values in inputs.items() if DECLARED[name].has_gradient}
        episodes = self.episodes[members]
        lengths = np.bincount(episodes, tokens.counts).astype(np.int64)
        sequences = Sequences(**inputs, fields=tokens.fields, lengths=tokens.tensor(lengths[lengths > 0]))  # type: ignore[arg-type]
        losses, dropped = token_losses(self.custom or built_in(self.loss), sequences, self.loss)
        if self.loss.averages_sequences:
            mean_length = self.total_tokens / self.total_episodes
            losses = losses * tokens.per_token(mean_length / self.episode_lengths[episodes]).float()
        self.metrics.add("loss/mean", losses)
        if self.batch.is_sampled:
            self.metrics.add("is_masked/mean", dropped)
        if not losses.requires_grad:  # a custom loss may give a constant for some episodes
            return {name: torch.zeros_like(values) for name, values in leaves.items()}
        with self.custom.function.blamed() if self.custom else nullcontext():
            gradients = torch.autograd.grad(
                losses.sum() / self.total_tokens, [*leaves.values()], materialize_grads=True
            )
        return dict(zip(leaves, gradients, strict=True))

    @torch.no_grad()
    def _cache_gradients_of_split_episodes(
        self, micro_batches: list[MicroBatch], after_micro_batch: Callable[[], None]
    ) -> None:
        """Find the loss's gradients for the episodes that no one micro-batch holds, by first scoring those alone."""
        micro_batches_of = np.zeros(len(self.episodes), np.int64)
        for micro_batch in micro_batches:
            micro_batches_of[np.unique(self.episodes[micro_batch.members])] += 1
        is_split = micro_batches_of[self.episodes] > 1
        if not self.ranks.max(int(is_split.any())):
            return
        inputs: dict[int, Tensors] = {}
        for micro_batch in self._pack(
            [ids if own else ids[:0] for ids, own in zip(self.token_ids, is_split, strict=True)]
        ):
            for members, heads in self._run_models(micro_batch, None)[1]:
                inputs |= _by_rollout(members, heads.tokens, self._loss_inputs(members, heads, None))
            after_micro_batch()
        with self._failing_together():
            for members in self._split_into_parts(list(inputs)):
                tokens = self._tokens(members)
                gradients = self._loss_gradients(members, tokens, _joined([inputs[member] for member in members]))
                self.cached_gradients |= _by_rollout(members, tokens, gradients)

    def _split_into_parts(self, members: Members) -> list[Members]:
        """Split rollouts into parts for one call of the loss each: alike in teacher and fields, in episode order."""
        parts = defaultdict(list)
        for member in sorted(members, key=lambda member: (self.episodes[member], member)):
            rollout = self.batch.rollouts[member]
            term = self._teacher_term(rollout)
            teacher = (rollout.source, term.weight) if term else None
            shapes = frozenset((name, rows.shape[1:]) for name, rows in rollout.fields.items())
            parts[teacher, shapes, member in self.cached_gradients].append(member)
        return list(parts.values())

    def _logits_by_part(
        self,
        model: Callable[[MicroBatch, Indices], Logits],
        micro_batch: MicroBatch,
        parts: list[Members],
        predicts: Flags,
    ) -> tuple[Tensor, PartLogits]:
        logits = model(micro_batch, micro_batch.nodes([*chain(*parts)], predicts))
        counts = [sum(len(self.batch.rollouts[member].logprobs) for member in members) for members in parts]
        hidden = logits.hidden.split(counts) if len(parts) > 1 else [logits.hidden] * len(parts)
        by_part = {members[0]: replace(logits, hidden=own) for members, own in zip(parts, hidden, strict=True)}
        return logits.hidden[:0].sum().float(), by_part

    def _with_hints(self, members: Members) -> tuple[MicroBatch, Flags]:
        """These rollouts, each after its hint, as one micro-batch, and the tokens there that predict sampled ones."""
        sequences, predicts = [ids[:0] for ids in self.token_ids], list(self.predicts)
        for member in members:
            ids, hint = self.token_ids[member], self.batch.rollouts[member].fields["hint_ids"]
            sequences[member] = np.concatenate([hint, ids[1:]]) if len(hint) else ids
            predicts[member] = np.pad(predicts[member], (len(sequences[member]) - len(ids), 0))
        return next(iter(pack_sequences(sequences, sum(map(len, sequences)))), IDLE), predicts

    def _teacher_term(self, rollout: Rollout) -> KLTerm | None:
        algo = self.frozen.algos.get(rollout.source)
        if not algo or not (term := algo.teacher_term(self.replay)):
            return None
        lacks_hint = algo.type == "opsd" and not len(rollout.fields["hint_ids"])
        return replace(term, weight=0.0) if lacks_hint else term

    def _kl_terms(self, rollout: Rollout) -> dict[Model, KLTerm]:
        terms = {Model.TEACHER: self._teacher_term(rollout), Model.REFERENCE: self.loss.reference_term(self.replay)}
        return {model: term for model, term in terms.items() if term}

    def _tokens(self, members: Members) -> SampledTokens:
        return SampledTokens([self.batch.rollouts[member] for member in members], self.ranks.device)

    def _with_routes(self, micro_batch: MicroBatch) -> MicroBatch:
        """Put the micro-batch's expert routes on the device. An idle rank has none, and any experts will do for it."""
        if self.routes is None or not micro_batch.members:
            return micro_batch
        return replace(micro_batch, routes=ExpertRoutes.of(micro_batch.at_nodes(self.routes), self.ranks.device))

    def _failing_together(self) -> AbstractContextManager[None]:
        """Stop every rank if the user's function fails on one, before the others wait for it in a backward pass."""
        return self.ranks.together() if self.custom else nullcontext()


def _by_rollout(members: Members, tokens: SampledTokens, tensors: Tensors) -> dict[int, Tensors]:
    rows = {name: tokens.by_rollout(values, DECLARED[name].axis) for name, values in tensors.items()}
    return {member: {name: own[at] for name, own in rows.items()} for at, member in enumerate(members)}


def _joined(parts: Sequence[Tensors]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
