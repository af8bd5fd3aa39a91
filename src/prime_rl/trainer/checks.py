"""What the trainer refuses in a batch, before any work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.loss import LossConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.share import Shard


def check_rollouts(batch: Shard, vocab_size: int, seq_len: int) -> None:
    """Refuse a batch that was not made for this model or can't be replayed."""
    replay, fields = batch.replay, defaultdict[str, set[str]](set)  # by source, since only some may have a teacher
    for metadata in batch.whole:
        fields[metadata.source].update(metadata.fields)
    longest = seq_len if batch.is_sampled else seq_len + 1  # a demonstration's last token is only a target
    for index, rollout in batch.numbered():
        if len(rollout.token_ids) > longest:
            fault: str | None = f"has {len(rollout.token_ids)} tokens, and `seq_len` is {seq_len}"
        else:
            fault = _fault(rollout, vocab_size, replay, fields[rollout.source])
        if fault:
            raise UserError(f"Can't train on batch {batch.step}: rollout {index} {fault}.")


def _fault(rollout: Rollout, vocab_size: int, replay: bool, fields: set[str]) -> str | None:
    if ((rollout.token_ids < 0) | (rollout.token_ids >= vocab_size)).any():
        return f"has a token outside the model's vocabulary of {vocab_size}"
    if not 0 < rollout.temperature < np.inf:
        return f"has temperature {rollout.temperature}"
    if missing := fields - rollout.fields.keys():
        return f"has no `{min(missing)}`, and others do"
    if rollout.masks is None:
        return "has no masks, and others do" if replay else None
    if rollout.masks.vocab_size != vocab_size:
        return f"has masks over a vocabulary of {rollout.masks.vocab_size}, and the model's is {vocab_size}"
    outside = np.flatnonzero(~rollout.masks.contains(rollout.token_ids[rollout.sampled]))
    return f"has a sampled token (number {outside[0]}) that is not in its mask" if len(outside) else None


def check_signals(batch: Shard, loss: LossConfig, algos: Mapping[str, AlgoConfig]) -> None:
    """Refuse a batch that lacks what the loss or a source's teacher needs. Saved ones may be of any config."""
    if fault := next(_missing_signals(batch, loss, algos), None):
        raise UserError(f"Can't train on batch {batch.step}: {fault}.")


def _missing_signals(batch: Shard, loss: LossConfig, algos: Mapping[str, AlgoConfig]) -> Iterator[str]:
    if not batch.total_sampled_tokens:
        yield "it has no sampled tokens"
    replay = batch.replay
    distils = any(algo.teacher for algo in algos.values())
    yield from (message for message, found in loss.contradictions(replay, distils).items() if found)
    for rollout in batch.rollouts:
        source = f"the source {rollout.source!r}" if rollout.source else "a rollout"
        if loss.needs_sampler_probabilities and "mask_logprobs" not in rollout.fields:
            yield f"{source} lacks the sampler's probabilities, which the loss needs; sample with `mask_logprobs` on"
        if distils and rollout.source not in algos:
            yield f"{source} is not in the config, so there is no telling whether it has a teacher"
        if (algo := algos.get(rollout.source)) and algo.teacher:
            yield from (message for message, found in algo.contradictions(replay, rollout.temperature).items() if found)
            for name in algo.teacher_fields(replay):
                if name not in rollout.fields:
                    yield f"{source} has a served teacher, and a rollout lacks its `{name}`"
                elif "_top_" in name and rollout.fields[name].shape[1:] < (algo.teacher.top_k,):
                    yield f"teacher.top_k is {algo.teacher.top_k}, and `{name}` has fewer for each token"
