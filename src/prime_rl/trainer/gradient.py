"""From a batch to its gradient: pack, score, back-propagate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.rollouts.batch import Batch
from prime_rl.rollouts.share import Share
from prime_rl.trainer.checks import check_signals
from prime_rl.trainer.frozen import Frozen, FrozenModels
from prime_rl.trainer.metrics import Means, summarize
from prime_rl.trainer.objective import Objective
from prime_rl.trainer.packing import IDLE, Pack, Routes, pack_sequences
from prime_rl.trainer.policy import Logits, Policy
from prime_rl.trainer.replay import mask_mass
from prime_rl.trainer.scoring import Scorer
from prime_rl.trainer.tokens import SampledTokens, Scores

OVERRULED = "routing/mismatch_fraction"

# What to do with a group of rollouts, given the policy's logits at their sampled tokens and each frozen model's.
Visit = Callable[[list[int], Logits, dict[Frozen, Logits]], Tensor]


def forward_backward(
    policy: Policy,
    batch: Batch,
    config: TrainerConfig,
    after_pass: Callable[[], None] = lambda: None,
    frozen: FrozenModels | None = None,
) -> dict[str, float]:
    """Add the gradient of the batch's loss to the masters, and return the metrics of the whole batch.

    Every rank gives the whole batch, or else its own `Share` of it.
    """
    frozen, ranks = frozen or FrozenModels(), policy.ranks
    share = Share.of(batch, ranks.rank, ranks.world_size)
    with ranks.together():
        check_signals(share, config.loss, frozen.algos)
        step = _Step(policy, share, config, frozen)
    packs = step.pack(step.inputs)
    if config.loss.needs_whole_sequences:
        step.settle_split_episodes(packs, after_pass)
    for pack in packs:
        step.train_on(pack)
        step.objective.check()
        after_pass()
    return summarize(step.sampled, step.scores, ranks) | step.objective.metrics() | step.means.over(ranks)


class _Step:
    """What the passes over this rank's rollouts have in common."""

    def __init__(self, policy: Policy, batch: Share, config: TrainerConfig, frozen: FrozenModels) -> None:
        self.policy, everyone = policy, range(len(batch.rollouts))
        self.sampled = SampledTokens.of(batch, policy.ranks.device)
        self.scores = Scores(*torch.zeros(len(fields(Scores)), len(self.sampled.ids), device=policy.ranks.device))
        self.scorer = Scorer(batch, self.sampled, config.loss, frozen)
        columns = {name for group in self.scorer.groups(everyone) for name in self.scorer.columns(group)}
        self.objective = Objective(config.loss, batch, self.sampled, self.scores, policy.ranks, sorted(columns))
        if bool(config.enable_router_replay) != (policy.routers is not None):
            raise ValueError("the policy was built with another `enable_router_replay` than this config has")
        self.routes = None if policy.routers is None else policy.routers.read(batch)
        self.means = Means()
        self.settled = np.zeros(len(batch.rollouts), bool)  # rollouts whose slopes are known before their pass
        self.measured = batch.draw_tokens(config.full_vocab_tokens)
        # A token is scored at the one before it, and nothing from the last sampled token on is read.
        ends = [np.flatnonzero(rollout.sampled).max(initial=0) for rollout in batch.rollouts]
        self.inputs = [rollout.token_ids[:end] for rollout, end in zip(batch.rollouts, ends, strict=True)]
        self.predicts = [rollout.sampled[1 : end + 1] for rollout, end in zip(batch.rollouts, ends, strict=True)]
        # Every rank has the same models here, in the same order.
        self.scored_by: dict[Frozen, set[int]] = {m: set() for each in batch.whole for m in frozen.of(each.source)}
        for member, rollout in enumerate(batch.rollouts):
            for model in frozen.of(rollout.source):
                self.scored_by[model].add(member)

    def pack(self, sequences: Sequence[np.ndarray]) -> list[Pack]:
        tokens = self.policy.pack_tokens if all(model.takes_packs for model in self.scored_by) else 0
        packs = pack_sequences(sequences, tokens, routes=self.routes, stretch=self.policy.pack_stretch)
        return packs + [IDLE] * (self.policy.ranks.max(len(packs)) - len(packs))

    def with_routes(self, pack: Pack) -> Pack:
        """They go to the device one pack at a time. An idle rank has none, and any experts will do for it."""
        if self.routes is None or not pack.members:
            return pack
        return replace(pack, routes=Routes.of(pack.at_nodes(self.routes), self.policy.ranks.device))

    def train_on(self, pack: Pack) -> None:
        pack = self.with_routes(pack)
        self.forward(pack, self.loss_of).backward()
        if pack.routes is not None:  # a shared token counts for each rollout, so that packing has no say in the share
            self.means.add({OVERRULED: pack.routes.overruled.float().mean(dim=1)[np.concatenate(pack.paths)]})

    def forward(self, pack: Pack, visit: Visit) -> Tensor:
        """The frozen models' passes and then the policy's. Returns the sum of `visit` over the pack's groups."""
        return self.policy(pack, pack.nodes(self.predicts), partial(self._visit, visit, pack, [*self._frozen(pack)]))

    def loss_of(self, group: list[int], logits: Logits, frozen: dict[Frozen, Logits]) -> Tensor:
        rows = self.sampled.rows_of(group)
        few = np.flatnonzero(self.measured[rows.cpu().numpy()])
        draws = self.scorer.draws(group)
        columns, metrics = self.scorer.score(group, draws, logits, frozen, few)
        self.means.add(metrics)
        self.scores.logprobs[rows] = columns["trainer_logprobs"].detach()
        self.scores.entropy[rows] = columns["entropy"].detach()
        if draws.masks is not None and len(few):
            self.scores.measured[rows[few]] = 1
            self.scores.kept_mass[rows[few]], self.scores.full_entropy[rows[few]] = mask_mass(
                logits.hidden[few], logits.weight, draws.masks.take(few), draws.temperatures[few] / logits.scale
            )
        self.objective.inputs.write(group, columns)
        self.objective.add([member for member in group if not self.settled[member]], list(columns))
        return self.objective.surrogate(group, columns)

    @torch.no_grad()
    def settle_split_episodes(self, packs: list[Pack], after_pass: Callable[[], None]) -> None:
        """Find the slopes of the episodes that no one pack holds whole, from a forward pass over those alone."""
        ranks, episodes, objective = self.policy.ranks, self.sampled.episodes, self.objective
        packs_of = np.zeros(len(episodes), np.int64)
        for pack in packs:
            packs_of[np.unique(episodes[pack.members])] += 1
        self.settled = packs_of[episodes] > 1
        if not ranks.max(int(self.settled.any())):
            return

        def score(group: list[int], logits: Logits, frozen: dict[Frozen, Logits]) -> Tensor:
            columns, _ = self.scorer.score(group, self.scorer.draws(group), logits, frozen, np.empty(0, np.int64))
            objective.inputs.write(group, columns)
            return columns["trainer_logprobs"].sum()

        for pack in self.pack([ids if own else ids[:0] for ids, own in zip(self.inputs, self.settled, strict=True)]):
            self.forward(self.with_routes(pack), score)
            after_pass()
        for group in self.scorer.groups(np.flatnonzero(self.settled).tolist()):
            objective.add(group, self.scorer.columns(group))
        objective.check()

    def _frozen(self, pack: Pack) -> Iterator[tuple[Frozen, Pack, Logits]]:
        """Each model reads only the rollouts that it scores. A sharded one runs on every rank, even with none."""
        for model, members in self.scored_by.items():
            part = replace(pack.only(members), routes=None)  # the policy's routes say nothing of another model's
            if part.members or self.policy.ranks.world_size > 1:
                yield model, part, model(part, part.nodes(self.predicts))

    def _visit(self, visit: Visit, pack: Pack, frozen: list[tuple[Frozen, Pack, Logits]], own: Logits) -> Tensor:
        results = []
        for group in self.scorer.groups(pack.members):
            theirs = {model: self._of(group, part, each) for model, part, each in frozen if group[0] in part.members}
            results.append(visit(group, self._of(group, pack, own), theirs))
        return torch.stack(results).sum()

    def _of(self, group: list[int], pack: Pack, logits: Logits) -> Logits:
        if len(group) == len(pack.members):
            return logits
        rows = np.isin(pack.members, group).repeat([len(self.sampled.rows[member]) for member in pack.members])
        return replace(logits, hidden=logits.hidden[np.flatnonzero(rows)])
