"""One trainer rank's part of a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prime_rl.rollouts.batch import Batch, Rollout, read_batch, read_index, read_rollouts
from prime_rl.rollouts.outline import Outline, divide


@dataclass(frozen=True, eq=False, kw_only=True)
class Share(Batch):
    """`rollouts` are only this rank's, and are whole episodes."""

    places: list[int]  # of each of them in the whole batch
    whole: list[Outline]

    @classmethod
    def of(cls, batch: Batch, rank: int = 0, world_size: int = 1) -> "Share":
        """A batch that is a share already is not divided again."""
        if isinstance(batch, Share):
            return batch
        whole = batch.outlines()
        places = divide(whole, world_size)[rank]
        return cls(batch.step, [batch.rollouts[at] for at in places], batch.data_position, places=places, whole=whole)

    def numbered(self) -> Iterator[tuple[int, Rollout]]:
        return zip(self.places, self.rollouts, strict=True)

    @property
    def replay(self) -> bool:
        return any(outline.has_masks for outline in self.whole)

    @property
    def total_sampled_tokens(self) -> int:
        return sum(outline.sampled_tokens for outline in self.whole)

    def draw_tokens(self, count: int) -> NDArray[np.bool_]:
        """Draw that many of the whole batch's sampled tokens, on every rank the same. Flags those of this share."""
        ends = np.cumsum([outline.sampled_tokens for outline in self.whole])
        drawn = np.random.default_rng(self.step).choice(ends[-1], min(ends[-1], count), replace=False)
        own = [np.arange(ends[at] - self.whole[at].sampled_tokens, ends[at]) for at in self.places]
        return np.isin(np.concatenate([ends[:0], *own]), drawn)


def read_share(path: Path, rank: int, world_size: int) -> Share:
    """Reads only the file's index and this rank's rollouts. A file from before there were indexes is read whole."""
    if world_size == 1 or (index := read_index(path)) is None:
        return Share.of(read_batch(path), rank, world_size)
    places = divide(index.outlines, world_size)[rank]
    rollouts = read_rollouts(path, index, places)
    return Share(index.step, rollouts, index.data_position, places=places, whole=index.outlines)
