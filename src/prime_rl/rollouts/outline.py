"""What every trainer rank knows of all of a batch's rollouts, and how the ranks divide them by it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

CHAIN_PER_PREFIX = 16  # so parting two chains adds at most a sixteenth to the work


class RolloutMetadata(msgspec.Struct, frozen=True, array_like=True):
    tokens: int
    sampled_tokens: int
    shared_tokens: int  # how many it begins with in common with the rollout before it
    episode: int  # as `Batch.episodes` numbers them
    source: str
    has_masks: bool
    fields: list[str]


@dataclass
class _Episode:
    prefix: int  # the tokens that it shares with the episode before it
    added: int = 0  # the rest of those that it takes to compute
    longest: int = 0
    places: list[int] = field(default_factory=list)


def divide(metadata: Sequence[RolloutMetadata], world_size: int) -> list[list[int]]:
    """Each rank's rollouts, by their places in the batch. A rank may get none.

    An episode stays whole, since a loss may tie its tokens together. The ranks work in step, so each gets
    a like mix of long and short rollouts, and the busiest has as few tokens to compute as that order allows.
    """
    chains = sorted(_chains(metadata), key=lambda chain: -max(episode.longest for episode in chain))
    mixed = [episode for turn in range(world_size) for chain in chains[turn::world_size] for episode in chain]
    limits = range(sum(rollout.tokens for rollout in metadata))
    shards = _fill(mixed, bisect_left(limits, True, key=lambda limit: len(_fill(mixed, limit)) <= world_size))
    return [*map(sorted, shards), *([] for _ in range(world_size - len(shards)))]


def _chains(metadata: Sequence[RolloutMetadata]) -> list[list[_Episode]]:
    """Neighbouring episodes that are worth keeping on one rank, which computes what they share only once."""
    episodes: dict[int, _Episode] = {}
    for place, rollout in enumerate(metadata):
        episode = episodes.setdefault(rollout.episode, _Episode(rollout.shared_tokens))
        episode.added += rollout.tokens - rollout.shared_tokens
        episode.longest = max(episode.longest, rollout.tokens)
        episode.places.append(place)
    chains: list[list[_Episode]] = []
    size = 0
    for episode in episodes.values():
        if not chains or size >= CHAIN_PER_PREFIX * episode.prefix:
            chains.append([])
            size, episode.added, episode.prefix = 0, episode.added + episode.prefix, 0
        chains[-1].append(episode)
        size += episode.added
    return chains


def _fill(episodes: Sequence[_Episode], max_tokens: int) -> list[list[int]]:
    shards: list[list[int]] = []
    size = 0
    for episode in episodes:
        if not shards or size + episode.added > max_tokens:
            shards.append([])
            size = episode.prefix
        shards[-1] += episode.places
        size += episode.added
    return shards
