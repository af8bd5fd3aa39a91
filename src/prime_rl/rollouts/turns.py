"""From the turns of an episode to the token sequences that the trainer learns from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.fields import Fields, join_fields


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
    prompt_ids: NDArray[np.int32]
    completion: Completion
    duration_s: float


def join_turns(
    turns: Sequence[Turn],
    *,
    episode: int,
    group: int,
    source: str,
    temperature: float,
    advantage: float,
    reward: float,
    policy_version: int,
) -> list[Rollout]:
    """One agent's episode as rollouts: a single one, unless a turn's prompt rewrites the history."""
    rollouts = []
    for chain in _chains(turns):
        completions = [turn.completion for turn in chain]
        token_ids = _tokens(chain[-1])
        sampled = np.zeros(len(token_ids), np.bool_)
        for turn in chain:
            sampled[len(turn.prompt_ids) :][: len(turn.completion.token_ids)] = True
        masks = [completion.masks for completion in completions if completion.masks is not None]
        rollouts.append(
            Rollout(
                token_ids=token_ids,
                sampled=sampled,
                logprobs=np.concatenate([completion.logprobs for completion in completions]),
                masks=SamplingMasks.concat(masks) if masks else None,
                temperature=temperature,
                advantage=advantage,
                reward=reward,
                policy_version=policy_version,
                group=group,
                source=source,
                episode=episode,
                fields=join_fields([completion.fields for completion in completions]),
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
