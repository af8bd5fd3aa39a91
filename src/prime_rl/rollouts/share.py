"""One trainer rank's part of a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prime_rl.rollouts.batch import Batch, Rollout, read_batch, read_index, read_rollouts
from prime_rl.rollouts.outline import RolloutMetadata, divide


@dataclass(frozen=True, eq=False, kw_only=True)
class Shard(Batch):
    """`rollouts` are only this rank's, and are whole episodes."""

    places: list[int]  # of each of them in the whole batch
    whole: list[RolloutMetadata]
    is_sampled: bool = True  # False for demonstrations: no sampler wrote them, and their `logprobs` mean nothing

    @classmethod
    def of(cls, batch: Batch, rank: int = 0, world_size: int = 1) -> "Shard":
        """This rank's part of the batch. One that is a shard already is not divided again."""
        if isinstance(batch, Shard):
            return batch
        whole = batch.metadata()
        places = divide(whole, world_size)[rank]
        return cls(batch.step, [batch.rollouts[at] for at in places], batch.data_position, places=places, whole=whole)

    def numbered(self) -> Iterator[tuple[int, Rollout]]:
        """Each rollout with its place in the whole batch, by which messages name it."""
        return zip(self.places, self.rollouts, strict=True)

    @property
    def replay(self) -> bool:
        return any(rollout.has_masks for rollout in self.whole)

    @property
    def total_sampled_tokens(self) -> int:
        return sum(rollout.sampled_tokens for rollout in self.whole)

    @property
    def total_episodes(self) -> int:
        return len({rollout.episode for rollout in self.whole if rollout.sampled_tokens})

    def draw_tokens(self, count: int) -> list[NDArray[np.bool_]]:
        """Draw that many of the whole batch's sampled tokens, the same on every rank, and flag each rollout's."""
        ends = np.cumsum([rollout.sampled_tokens for rollout in self.whole])
        drawn = np.zeros(ends[-1], bool)
        drawn[np.random.default_rng(self.step).choice(ends[-1], min(ends[-1], count), replace=False)] = True
        return [drawn[ends[at] - self.whole[at].sampled_tokens : ends[at]] for at in self.places]


def read_shard(path: Path, rank: int, world_size: int) -> Shard:
    """Read only the file's index and this rank's rollouts. A file from before there were indexes is read whole."""
    if world_size == 1 or (index := read_index(path)) is None:
        return Shard.of(read_batch(path), rank, world_size)
    places = divide(index.metadata, world_size)[rank]
    rollouts = read_rollouts(path, index, places)
    return Shard(index.step, rollouts, index.data_position, places=places, whole=index.metadata)
