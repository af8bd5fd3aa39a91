"""The batch's loss as a function of what the heads say about its tokens, apart from the models behind them."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from prime_rl.algorithm.losses import built_in, token_losses, token_weights
from prime_rl.algorithm.sequences import Sequences
from prime_rl.configs.loss import LossConfig
from prime_rl.custom.loss import CustomLoss
from prime_rl.errors import UserError
from prime_rl.rollouts.share import Share
from prime_rl.trainer.metrics import Means
from prime_rl.trainer.ranks import Ranks
from prime_rl.trainer.table import Columns, Table
from prime_rl.trainer.tokens import SampledTokens, Scores

DIFFERENTIABLE = ("trainer_logprobs", "entropy", "kl_terms", "trainer_mask_logprobs")


class Objective:
    """Finds `slopes`: the derivatives of the batch's loss by those of its `inputs` that depend on the policy.

    A pass then needs only the slopes of its own tokens, even where the loss ties them to tokens of other passes.
    """

    def __init__(
        self,
        config: LossConfig,
        share: Share,
        sampled: SampledTokens,
        scores: Scores,
        ranks: Ranks,
        columns: Sequence[str],
    ) -> None:
        self.config, self.sampled, self.scores, self.ranks = config, sampled, scores, ranks
        self.custom = CustomLoss(config) if config.type == "custom" else None
        self.total_tokens = share.total_sampled_tokens
        episodes = {outline.episode for outline in share.whole if outline.sampled_tokens}
        self.weights = token_weights(sampled.per_token(sampled.episodes), config, self.total_tokens / len(episodes))
        self.inputs = Table(sampled, columns)
        self.slopes = Table(sampled, [name for name in columns if name in DIFFERENTIABLE])
        self._error: UserError | None = None

    def add(self, members: Sequence[int], columns: Sequence[str]) -> None:
        """Take in these rollouts, for which these columns of `inputs` have been written."""
        members = sorted(members, key=lambda member: (self.sampled.episodes[member], member))
        if members and self._error is None:
            try:
                self._differentiate(members, columns)
            except UserError as error:  # the other ranks are in the same pass, and can't finish it without this one
                self._error = error

    def check(self) -> None:
        """Between passes: stop every rank if the user's function failed on one."""
        if self.custom is not None:
            with self.ranks.together():
                if self._error is not None:
                    raise self._error

    def surrogate(self, members: Sequence[int], columns: Columns) -> Tensor:
        """A scalar that has the loss's gradient for these rollouts. A column that the loss ignores costs nothing."""
        slopes = self.slopes.read(members, [name for name, values in columns.items() if values.requires_grad])
        terms = [(slope * columns[name]).sum() for name, slope in slopes.items() if slope.any()]
        return sum(terms, torch.zeros((), device=self.ranks.device))

    def metrics(self) -> dict[str, float]:
        """A custom loss's own: the mean of all the values that it gave under each name, on any rank."""
        if self.custom is None:
            return {}
        means = Means()
        means.add({f"loss/{name}": torch.cat(parts) for name, parts in self.custom.metrics.items()})
        return means.over(self.ranks)

    @torch.enable_grad()
    def _differentiate(self, members: list[int], columns: Sequence[str]) -> None:
        sampled, given = self.sampled, self.inputs.read(members, columns)
        rows = sampled.rows_of(members)
        free = {name: values.requires_grad_() for name, values in given.items() if name in DIFFERENTIABLE}
        inputs = Sequences(
            ref_logprobs=given.pop("ref_logprobs", None),
            **given,  # type: ignore[arg-type]
            inference_logprobs=sampled.logprobs[rows],
            advantages=sampled.advantages[rows],
            loss_mask=torch.ones_like(rows, dtype=torch.bool),
            mask_sizes=None if sampled.mask_sizes is None else sampled.mask_sizes[rows],
            mask_ids=sampled.mask_ids_of(members) if self.config.needs_mask_ids else None,
            token_ids=sampled.ids[rows] if self.config.needs_mask_ids else None,
            fields=sampled.fields_of(members),
            lengths=sampled.episode_lengths(members),
        )
        losses, dropped = token_losses(self.custom or built_in(self.config), inputs, self.config)
        losses = losses * self.weights[rows]
        self.scores.losses[rows], self.scores.dropped[rows] = losses.detach(), dropped.float()
        if losses.requires_grad:  # a custom loss may give a constant for some episodes
            with self.custom.function.blamed() if self.custom else nullcontext():
                share = losses.sum() / self.total_tokens
                slopes = torch.autograd.grad(share, list(free.values()), materialize_grads=True)
            self.slopes.write(members, dict(zip(free, slopes, strict=True)))
