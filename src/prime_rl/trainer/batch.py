"""From what a script gives the Trainer to a batch, and what the Trainer refuses in one before any work."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.loss import LossConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Rollout, Shard
from prime_rl.rollouts.fields import Fields
from prime_rl.tasks.messages import Message
from prime_rl.trainer.demonstrations import Demonstration


@dataclass(frozen=True)
class Items:
    """A script's list, as rollouts. A conversation is an episode with one for each turn; any other item is one."""

    rollouts: list[list[Rollout]]
    is_sampled: bool
    has_advantages: bool

    @classmethod
    def read(cls, given: Sequence[Any], turns_of: Callable[[list[Message]], list[Demonstration]]) -> "Items":
        if isinstance(given, str) or not isinstance(given, Iterable) or not (given := list(given)):
            raise UserError(f"The trainer needs a list of rollouts or of conversations, and got {reprlib.repr(given)}.")
        rollouts, kinds = [], set()
        for index, item in enumerate(given):
            if is_conversation := isinstance(item, list) and all(isinstance(message, dict) for message in item):
                rollouts.append([replace(turn.as_rollout(), episode=index) for turn in turns_of(item)])
            elif isinstance(item, Rollout) or hasattr(item, "as_rollout"):
                rollouts.append([item if isinstance(item, Rollout) else item.as_rollout()])
            else:
                hint = " If it is a group, flatten the groups into one list." if isinstance(item, list) else ""
                raise UserError(
                    f"Item {index} is a {type(item).__name__}, and not a rollout or a list of messages.{hint}"
                )
            kinds.add(not (is_conversation or isinstance(item, Demonstration)))
        if len(kinds) > 1:
            raise UserError("Rollouts and conversations can't share a list. Give each kind to a call of its own.")
        return cls(rollouts, kinds.pop(), all(isinstance(item, Rollout) for item in given))

    def flat(self) -> list[Rollout]:
        return [rollout for own in self.rollouts for rollout in own]

    def as_demonstrations(self) -> "Items":
        """The same tokens, to be scored over the whole vocabulary at temperature 1."""
        plain = [[replace(each, masks=None, temperature=1.0, fields={}) for each in own] for own in self.rollouts]
        return replace(self, rollouts=plain, is_sampled=False)

    def with_advantages(self, advantages: Any) -> "Items":
        """For each item, `advantages` has a number, or one for each of its sampled tokens."""
        try:
            advantages = list(advantages)
        except TypeError:
            raise UserError(
                f"`advantages` must be a list with an entry for each rollout, not {advantages!r}."
            ) from None
        if len(advantages) != len(self.rollouts):
            raise UserError(f"There are {len(advantages)} advantages for {len(self.rollouts)} rollouts.")
        rollouts = []
        for index, (own, advantage) in enumerate(zip(self.rollouts, advantages, strict=True)):
            ends = np.cumsum([0, *(len(rollout.logprobs) for rollout in own)])
            values = _token_advantages(advantage, index, ends[-1])
            rollouts.append(
                [replace(each, token_advantages=values[ends[at] : ends[at + 1]]) for at, each in enumerate(own)]
            )
        return replace(self, rollouts=rollouts, has_advantages=True)

    def without_advantages(self) -> "Items":
        """NaN stands in for them, so that a function that does read them can't pass for one that learns."""
        rollouts = [[replace(each, advantage=math.nan) for each in own] for own in self.rollouts]
        return replace(self, rollouts=rollouts)

    def require_finite_advantages(self) -> None:
        for index, own in enumerate(self.rollouts):
            if not all(np.isfinite(rollout.advantages).all() for rollout in own):
                raise UserError(f"The advantage of rollout {index} is NaN or infinite.")


def _token_advantages(advantage: Any, index: int, tokens: int) -> np.ndarray:
    try:
        values = torch.as_tensor(advantage, dtype=torch.float32).detach().cpu().numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"The advantage of rollout {index} must be a number or a list of numbers: {error}.") from error
    if values.shape not in ((), (tokens,)):
        raise UserError(
            f"Rollout {index} has {tokens} sampled tokens, and its advantages have the shape {list(values.shape)}. "
            "Give it one number, or one for each sampled token."
        )
    return np.full(tokens, values, np.float32)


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
    ids = np.append(rollout.token_ids, rollout.fields.get("hint_ids", 0))
    if ((ids < 0) | (ids >= vocab_size)).any():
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
    if len(outside):
        return f"has a sampled token (number {outside[0]}) that is not in its mask"
    return _fault_of_tails(rollout.fields, rollout.masks)


def _fault_of_tails(fields: Fields, masks: SamplingMasks) -> str | None:
    if not {"tail_ids", "tail_logprobs"} & fields.keys():
        return None
    ids, logprobs = (fields.get(name, np.empty(0)) for name in ("tail_ids", "tail_logprobs"))
    if ids.ndim != 2 or ids.shape != logprobs.shape or not ids.shape[1]:
        return "has `tail_ids` and `tail_logprobs` that are not two tables of one shape"
    unfit = (ids < 0) | (ids >= masks.vocab_size) | ~(logprobs <= 0)
    unfit |= masks.contains_each(ids) & np.isfinite(logprobs)
    if unfit.any():
        return f"has a tail draw (at token {unfit.any(axis=1).argmax()}) that can't have come from outside its mask"
    return None


def check_signals(batch: Shard, loss: LossConfig, algos: Mapping[str, AlgoConfig]) -> None:
    """Refuse a batch that lacks what the loss or a source's teacher needs. Saved ones may be of any config."""
    if fault := next(_missing_signals(batch, loss, algos), None):
        raise UserError(f"Can't train on batch {batch.step}: {fault}.")


def _missing_signals(batch: Shard, loss: LossConfig, algos: Mapping[str, AlgoConfig]) -> Iterator[str]:
    if not batch.total_sampled_tokens:
        yield "it has no sampled tokens"
    replay = batch.replay
    distils = any(algo.distils for algo in algos.values())
    yield from (message for message, found in loss.contradictions(replay, distils).items() if found)
    for rollout in batch.rollouts:
        source = f"the source {rollout.source!r}" if rollout.source else "a rollout"
        if loss.needs_sampler_probabilities and "mask_logprobs" not in rollout.fields:
            yield f"{source} lacks the sampler's probabilities, which the loss needs; sample with `mask_logprobs` on"
        if distils and rollout.source not in algos:
            yield f"{source} is not in the config, so there is no telling whether it has a teacher"
        if (algo := algos.get(rollout.source)) and algo.distils:
            yield from (message for message, found in algo.contradictions(replay, rollout.temperature).items() if found)
            for name in algo.teacher_fields(replay, "tail_ids" in rollout.fields):
                if name not in rollout.fields:
                    yield f"{source} has a {'served ' * bool(algo.teacher)}teacher, and a rollout lacks its `{name}`"
                elif algo.teacher and "_top_" in name and rollout.fields[name].shape[1:] < (algo.teacher.top_k,):
                    yield f"teacher.top_k is {algo.teacher.top_k}, and `{name}` has fewer for each token"
