"""What the trainer refuses in a batch, before any work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.loss import LossConfig
from prime_rl.errors import UserError
from prime_rl.rollouts.batch import Batch, Rollout
from prime_rl.rollouts.share import Share


def check_batch(batch: Batch, vocab_size: int, seq_len: int) -> None:
    """Refuse a batch that was not made for this model or can't be replayed."""
    share = Share.of(batch)
    if not share.total_sampled_tokens:
        raise UserError(f"Can't train on batch {batch.step}: it has no sampled tokens.")
    replay = share.replay
    fields = defaultdict[str, set[str]](set)  # by source, since only some may have a teacher
    for outline in share.whole:
        fields[outline.source].update(outline.fields)
    for index, rollout in share.numbered():
        if fault := _fault(rollout, vocab_size, seq_len, replay, fields[rollout.source]):
            raise UserError(f"Can't train on batch {batch.step}: rollout {index} {fault}.")


def _fault(rollout: Rollout, vocab_size: int, seq_len: int, replay: bool, fields: set[str]) -> str | None:
    if len(rollout.token_ids) > seq_len:
        return f"has {len(rollout.token_ids)} tokens, and `seq_len` is {seq_len}"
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


def check_signals(batch: Share, loss: LossConfig, algos: Mapping[str, AlgoConfig]) -> None:
    """Refuse a batch that lacks what the loss or a source's teacher needs. Saved ones may be of any config."""
    if fault := next(_missing_signals(batch, loss, algos), None):
        raise UserError(f"Can't train on batch {batch.step}: {fault}.")


def _missing_signals(batch: Share, loss: LossConfig, algos: Mapping[str, AlgoConfig]) -> Iterator[str]:
    replay = batch.replay
    distils = any(algo.teacher for algo in algos.values())
    yield from (message for message, found in loss.contradictions(replay, distils).items() if found)
    for rollout in batch.rollouts:
        source = f"the source {rollout.source!r}"
        if loss.needs_sampler_probabilities and "mask_logprobs" not in rollout.fields:
            yield f"{source} lacks the sampler's probabilities, which the loss needs; set sampling.mask_logprobs = true"
        if distils and rollout.source not in algos:
            yield f"{source} is not in the config, so there is no telling whether it has a teacher"
        if (algo := algos.get(rollout.source)) and algo.teacher:
            yield from (message for message, found in algo.contradictions(replay, rollout.temperature).items() if found)
            for name in algo.teacher_fields(replay):
                if name not in rollout.fields:
                    yield f"{source} has a served teacher, and a rollout lacks its `{name}`"
                elif "_top_" in name and rollout.fields[name].shape[1:] < (algo.teacher.top_k,):
                    yield f"teacher.top_k is {algo.teacher.top_k}, and `{name}` has fewer for each token"
