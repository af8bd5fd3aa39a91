"""A batch of rollouts, its file, and how the trainer's ranks divide it.

The file is a header and one MessagePack map. The map's last entry is an `Index` with a footer, by which a trainer rank
finds and checks its own rollouts. Older files lack it, and a reader of the whole batch skips it.
"""

import os
import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from prime_rl.errors import UserError
from prime_rl.files.atomic import publishing
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.fields import FIELDS, Fields, check_fields

MAGIC = b"PRLB"
FORMAT_VERSION = 2  # version 1 lacks a rollout's `episode` and `fields`
HEADER = struct.Struct("<4sII")  # magic, format version, CRC-32 of the body
INDEX_MAGIC = b"PRLI"
FOOTER = struct.Struct("<II4s")  # the index's size, its CRC-32, magic
_MAP_OF_FOUR, _ARRAY = b"\x84", b"\xdd"  # MessagePack's type bytes


@dataclass(frozen=True, eq=False)
class Rollout:
    """One token sequence to train on. `logprobs` and `masks` have an entry for each sampled token, in order."""

    token_ids: NDArray[np.int32]
    sampled: NDArray[np.bool_]  # per token; false for prompt and tool tokens, and always for the first
    logprobs: NDArray[np.float32]
    masks: SamplingMasks | None  # None exactly when replay is off
    temperature: float
    advantage: float
    reward: float  # NaN if it has none
    policy_version: int  # of its oldest token
    group: int  # rollouts of one prompt share it
    source: str
    episode: int | None = None  # shared by the rollouts of one agent's episode; None if it is an episode by itself
    fields: Fields = field(default_factory=dict)  # see `FIELDS`
    token_advantages: NDArray[np.float32] | None = None  # for each sampled token, in the place of `advantage`

    def __post_init__(self) -> None:
        if len(self.sampled) != len(self.token_ids) or self.sampled[:1].any():
            raise ValueError("`sampled` needs one flag for each token, and the first can't be set")
        count = int(self.sampled.sum())
        if len(self.logprobs) != count:
            raise ValueError(f"{len(self.logprobs)} logprobs for {count} sampled tokens")
        if self.masks is not None and len(self.masks) != count:
            raise ValueError(f"{len(self.masks)} masks for {count} sampled tokens")
        if self.token_advantages is not None and np.shape(self.token_advantages) != (count,):
            raise ValueError(f"{np.size(self.token_advantages)} advantages for {count} sampled tokens")
        check_fields(self.fields, len(self.token_ids), count, self.masks)

    @property
    def advantages(self) -> NDArray[np.float32]:
        """One for each sampled token."""
        if self.token_advantages is None:
            return np.full(len(self.logprobs), self.advantage, np.float32)
        return self.token_advantages


class RolloutMetadata(msgspec.Struct, frozen=True, array_like=True):
    tokens: int
    sampled_tokens: int
    shared_tokens: int  # how many it begins with in common with the rollout before it
    episode: int  # as `Batch.episodes` numbers them
    source: str
    has_masks: bool
    fields: list[str]


@dataclass(frozen=True, eq=False)
class Batch:
    step: int
    rollouts: list[Rollout]
    data_position: dict[str, int] = field(default_factory=dict)  # where the orchestrator goes on after this batch

    def staleness(self, rollout: Rollout) -> int:
        """How many updates lie between the weights that sampled a rollout and those that train on it."""
        return self.step - 1 - rollout.policy_version

    def episodes(self) -> NDArray[np.int64]:
        """Each rollout's episode, numbered from 0. An episode's rollouts are in the batch in the order of its turns."""
        numbers: dict[object, int] = {}
        keys = (at if each.episode is None else (each.group, each.episode) for at, each in enumerate(self.rollouts))
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)

    def metadata(self) -> list[RolloutMetadata]:
        metadata, before = [], np.empty(0, np.int32)
        for each, episode in zip(self.rollouts, self.episodes().tolist(), strict=True):
            ids = np.asarray(each.token_ids)
            shared = np.append(ids[: len(before)] == before[: len(ids)], False).argmin()
            sizes, before = (len(ids), len(each.logprobs), int(shared)), ids
            metadata.append(RolloutMetadata(*sizes, episode, each.source, each.masks is not None, sorted(each.fields)))
        return metadata


class Index(msgspec.Struct, frozen=True):
    step: int
    data_position: dict[str, int]
    metadata: list[RolloutMetadata] = msgspec.field(name="outlines")
    marks: list[tuple[int, int]]  # where each rollout starts and the last ends, and the CRC-32 of the body up to there


class _StoredField(msgspec.Struct):
    dtype: str
    shape: list[int]
    data: bytes


class _StoredRollout(msgspec.Struct, omit_defaults=True):
    token_ids: bytes
    sampled: bytes
    logprobs: bytes
    masks: bytes | None
    temperature: float
    advantage: float
    reward: float
    policy_version: int
    group: int
    source: str
    episode: int | None = None
    fields: dict[str, _StoredField] = {}


class _StoredBatch(msgspec.Struct):
    step: int
    rollouts: list[_StoredRollout]
    data_position: dict[str, int]


_ARRAYS = {"token_ids": "<i4", "sampled": "?", "logprobs": "<f4"}
_ADVANTAGES = "token_advantages"  # stored among the fields, where a release that doesn't know it refuses the file


def _store(rollout: Rollout) -> _StoredRollout:
    arrays = {name: np.asarray(getattr(rollout, name), dtype).tobytes() for name, dtype in _ARRAYS.items()}
    masks = None if rollout.masks is None else rollout.masks.to_bytes()
    typed = {name: np.asarray(values, FIELDS[name].dtype) for name, values in rollout.fields.items()}
    values = {**vars(rollout), **arrays, "masks": masks}
    if (advantages := values.pop(_ADVANTAGES)) is not None:
        typed[_ADVANTAGES] = np.asarray(advantages, "<f4")
    fields = {name: _StoredField(rows.dtype.str, list(rows.shape), rows.tobytes()) for name, rows in typed.items()}
    return _StoredRollout(**{**values, "fields": fields})


def _restore(stored: _StoredRollout) -> Rollout:
    arrays = {name: np.frombuffer(getattr(stored, name), dtype).copy() for name, dtype in _ARRAYS.items()}
    masks = None if stored.masks is None else SamplingMasks.from_bytes(stored.masks)
    fields = {name: np.frombuffer(f.data, f.dtype).reshape(f.shape).copy() for name, f in stored.fields.items()}
    values = {**msgspec.structs.asdict(stored), **arrays, "masks": masks, "fields": fields}
    return Rollout(**values, token_advantages=fields.pop(_ADVANTAGES, None))


def write_batch(path: Path | str, batch: Batch) -> None:
    encode = msgspec.msgpack.Encoder(enc_hook=lambda numpy_scalar: numpy_scalar.item()).encode
    # The map and its array of rollouts are opened by hand, to learn where each rollout lies.
    opening = map(encode, ["step", batch.step, "data_position", batch.data_position, "rollouts"])
    pieces = chain(
        [b"".join([_MAP_OF_FOUR, *opening, _ARRAY, len(batch.rollouts).to_bytes(4, "big")])],
        (encode(_store(rollout)) for rollout in batch.rollouts),
    )
    marks, checksum = [], 0
    with publishing(Path(path)) as scratch, scratch.open("wb") as file:
        file.seek(HEADER.size)
        for piece in pieces:
            file.write(piece)
            marks.append((file.tell(), checksum := zlib.crc32(piece, checksum)))
        index = encode(Index(batch.step, batch.data_position, batch.metadata(), marks))
        file.write(ending := encode("index") + encode(index + FOOTER.pack(len(index), zlib.crc32(index), INDEX_MAGIC)))
        file.seek(0)
        file.write(HEADER.pack(MAGIC, FORMAT_VERSION, zlib.crc32(ending, checksum)))


def read_batch(path: Path | str) -> Batch:
    with _reading(path) as (file, checksum):
        stored = msgspec.msgpack.decode(_checked(file.read(), checksum), type=_StoredBatch)
        return Batch(stored.step, [_restore(rollout) for rollout in stored.rollouts], stored.data_position)


def read_index(path: Path) -> Index | None:
    with _reading(path) as (file, _):
        end = file.seek(-FOOTER.size, os.SEEK_END)
        size, checksum, magic = FOOTER.unpack(file.read())
        if magic != INDEX_MAGIC or size > end:
            return None
        file.seek(end - size)
        return msgspec.msgpack.decode(_checked(file.read(size), checksum), type=Index)


def _read_rollouts(path: Path, index: Index, places: Sequence[int]) -> list[Rollout]:
    rollouts = []
    with _reading(path) as (file, _):
        for place in places:
            (start, before), (end, after) = index.marks[place : place + 2]
            file.seek(start)
            content = _checked(file.read(end - start), after, before)
            rollouts.append(_restore(msgspec.msgpack.decode(content, type=_StoredRollout)))
    return rollouts


@contextmanager
def _reading(path: Path | str) -> Iterator[tuple[BinaryIO, int]]:
    """The file, past its header, and the checksum of its body."""
    try:
        with Path(path).open("rb") as file:
            magic, version, checksum = HEADER.unpack(file.read(HEADER.size))
            if magic != MAGIC:
                raise ValueError("it is not a batch file")
            if not 1 <= version <= FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, and this prime_rl reads 1 to {FORMAT_VERSION}")
            yield file, checksum
    except struct.error as error:
        raise UserError(f"Can't read the batch {path}: it is damaged (cut short)") from error
    except (OSError, ValueError, TypeError, msgspec.DecodeError) as error:
        raise UserError(f"Can't read the batch {path}: {error}") from error


def _checked(content: bytes, checksum: int, before: int = 0) -> bytes:
    if zlib.crc32(content, before) != checksum:
        raise ValueError("it is damaged (wrong checksum)")
    return content


@dataclass(frozen=True, eq=False, kw_only=True)
class Shard(Batch):
    """One rank's part of a batch. `rollouts` are only this rank's, and are whole episodes."""

    places: list[int]  # of each of them in the whole batch
    whole: list[RolloutMetadata]  # of every rollout of the whole batch, so that ranks agree on its totals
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


def read_shards(path: Path, rank: int, world_size: int, mini_batches: int = 1) -> list[Shard]:
    """This rank's part of each mini-batch. Those are runs of whole episodes, the same for any number of ranks.

    It reads only the file's index and its own rollouts. A file from before there were indexes is read whole.
    """
    source = (world_size > 1 and read_index(path)) or read_batch(path)
    metadata = source.metadata if isinstance(source, Index) else source.metadata()
    episodes = np.array([rollout.episode for rollout in metadata], np.int64)
    count, shards = len(set(episodes.tolist())), []
    for own in np.array_split(np.arange(count), max(1, min(mini_batches, count))):
        among = np.flatnonzero(np.isin(episodes, own))
        places = divide(whole := [metadata[at] for at in among], world_size)[rank]
        chosen = among[places].tolist()
        if isinstance(source, Index):
            rollouts = _read_rollouts(path, source, chosen)
        else:
            rollouts = [source.rollouts[at] for at in chosen]
        shards.append(Shard(source.step, rollouts, source.data_position, places=places, whole=whole))
    return shards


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


CHAIN_PER_PREFIX = 16  # a chain ends at this many times its prefix, so repeating that adds at most a sixteenth


@dataclass
class _EpisodeCost:
    prefix: int  # the tokens that it shares with the episode before it
    added: int = 0  # the rest of those that it takes to compute
    longest: int = 0
    places: list[int] = field(default_factory=list)


def _chains(metadata: Sequence[RolloutMetadata]) -> list[list[_EpisodeCost]]:
    """Neighbouring episodes that are worth keeping on one rank, which computes what they share only once."""
    episodes: dict[int, _EpisodeCost] = {}
    for place, rollout in enumerate(metadata):
        episode = episodes.setdefault(rollout.episode, _EpisodeCost(rollout.shared_tokens))
        episode.added += rollout.tokens - rollout.shared_tokens
        episode.longest = max(episode.longest, rollout.tokens)
        episode.places.append(place)
    chains: list[list[_EpisodeCost]] = []
    size = 0
    for episode in episodes.values():
        if not chains or size >= CHAIN_PER_PREFIX * episode.prefix:
            chains.append([])
            size, episode.added, episode.prefix = 0, episode.added + episode.prefix, 0
        chains[-1].append(episode)
        size += episode.added
    return chains


def _fill(episodes: Sequence[_EpisodeCost], max_tokens: int) -> list[list[int]]:
    shards: list[list[int]] = []
    size = 0
    for episode in episodes:
        if not shards or size + episode.added > max_tokens:
            shards.append([])
            size = episode.prefix
        shards[-1] += episode.places
        size += episode.added
    return shards
