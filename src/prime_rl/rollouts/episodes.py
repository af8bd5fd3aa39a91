"""An episode, from its turns and its rewards to the token sequences that the trainer learns from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.fields import Fields, join_fields

DropReason = Literal["error", "timeout", "too_long", "stale", "by_env", "no_reward"]


@dataclass(frozen=True, eq=False)
class Completion:
    """What the server sampled in one turn."""

    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    masks: SamplingMasks | None  # None exactly when replay is off
    cut_short: bool
    policy_version: int  # the oldest that sampled any of the tokens, by the server's own account
    fields: Fields = field(default_factory=dict)  # those of `FIELDS` that the reply holds


@dataclass(frozen=True, eq=False)
class Turn:
    """One call to the model."""

    prompt_ids: NDArray[np.int32]
    completion: Completion
    duration_s: float


@dataclass(frozen=True)
class Drop:
    """Why an episode can't be used."""

    reason: DropReason
    detail: str


@dataclass(frozen=True, eq=False)
class Episode:
    """What one agent did in one run of a task. Each stage on the way to a batch fills in its own fields."""

    # From sampling. A dropped episode has these as far as it got, and may have no turn.
    agent: str = "agent"
    messages: list[dict[str, Any]] = field(default_factory=list)  # as in OpenAI's chat API
    calls: list[int] = field(default_factory=list)  # from a worker: the `Call.number` of each of its turns
    turns: list[Turn] = field(default_factory=list)
    out_of_tokens: bool = False  # a limit on its length ended it between two turns
    malformed_tool_calls: int = 0
    # From scoring.
    rewards: dict[str, float | None] = field(default_factory=dict)  # before their weights; None where one doesn't apply
    reward: float | None = None  # their weighted sum, if any with a weight applies
    extra: dict[str, str] = field(default_factory=dict)  # what its agent, rewards or environment logged about it
    teacher_fields: list[Fields] = field(default_factory=list)  # for each rollout: a served teacher's scores, or a hint
    # From its comparison with the rest of its group.
    advantage: float | None = None
    token_advantages: NDArray[np.float32] | None = None  # for each sampled token, where `advantage` isn't that of all
    left_out: str = ""  # why it is not trained on, though it has an advantage
    # From any stage.
    dropped: Drop | None = None

    @property
    def in_batch(self) -> bool:
        return self.advantage is not None and not self.left_out

    @property
    def has_hint(self) -> bool:
        return any(len(fields.get("hint_ids", ())) for fields in self.teacher_fields)

    @property
    def distinct_advantages(self) -> list[float]:
        """Each value that some token of it has."""
        return [self.advantage or 0.0] if self.token_advantages is None else np.unique(self.token_advantages).tolist()

    @property
    def turn_advantages(self) -> list[float]:
        """The mean of each turn's tokens, if they are not all alike."""
        if self.token_advantages is None:
            return []
        ends = np.cumsum([len(turn.completion.token_ids) for turn in self.turns])
        return [float(own.mean()) for own in np.split(self.token_advantages, ends[:-1])]

    @property
    def policy_version(self) -> int:
        """The oldest that sampled any of its tokens."""
        return min(turn.completion.policy_version for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.out_of_tokens or self.turns[-1].completion.cut_short

    @property
    def output_tokens(self) -> int:
        return sum(len(turn.completion.token_ids) for turn in self.turns)

    @property
    def input_tokens(self) -> int:
        """The tokens of each turn's prompt after those that it has in common with the turn before."""
        count, seen = 0, np.empty(0, np.int32)
        for turn in self.turns:
            same = seen[: len(turn.prompt_ids)] == turn.prompt_ids[: len(seen)]
            count += len(turn.prompt_ids) - int(np.logical_and.accumulate(same).sum())
            seen = _tokens(turn)
        return count

    def drop(self, why: Drop) -> "Episode":
        return replace(self, dropped=why, reward=None)

    def rollouts(self, number: int, group: int, source: str, temperature: float) -> list[Rollout]:
        """Join its turns into a single rollout, or several if a turn's prompt rewrites the history."""
        rollouts: list[Rollout] = []
        start = 0  # among its sampled tokens
        for chain in _chains(self.turns):
            completions = [turn.completion for turn in chain]
            token_ids = _tokens(chain[-1])
            sampled = np.zeros(len(token_ids), np.bool_)
            for turn in chain:
                sampled[len(turn.prompt_ids) :][: len(turn.completion.token_ids)] = True
            logprobs = np.concatenate([completion.logprobs for completion in completions])
            masks = [completion.masks for completion in completions if completion.masks is not None]
            fields = join_fields([completion.fields for completion in completions])
            own, start = slice(start, start + len(logprobs)), start + len(logprobs)
            rollouts.append(
                Rollout(
                    token_ids=token_ids,
                    sampled=sampled,
                    logprobs=logprobs,
                    masks=SamplingMasks.concat(masks) if masks else None,
                    temperature=temperature,
                    advantage=self.advantage or 0.0,
                    token_advantages=None if self.token_advantages is None else self.token_advantages[own],
                    reward=math.nan if self.reward is None else self.reward,
                    policy_version=self.policy_version,
                    group=group,
                    source=source,
                    episode=number,
                    fields={**fields, **self.teacher_fields[len(rollouts)]} if self.teacher_fields else fields,
                )
            )
        return rollouts


def _tokens(turn: Turn) -> NDArray[np.int32]:
    return np.concatenate([turn.prompt_ids, turn.completion.token_ids])


def _chains(turns: Sequence[Turn]) -> Iterator[list[Turn]]:
    """Runs of turns that make one sequence, because each prompt begins with all the tokens of the turn before.

    A template that rewrites the history starts a new one: a token is only ever trained after the context that it saw.
    """
    chain = [turns[0]]
    for turn in turns[1:]:
        so_far = _tokens(chain[-1])
        if not np.array_equal(turn.prompt_ids[: len(so_far)], so_far):
            yield chain
            chain = []
        chain.append(turn)
    yield chain
