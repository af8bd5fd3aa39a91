"""A batch of rollouts, and its file."""

import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.fields import FIELDS, Fields, check_fields

MAGIC = b"PRLB"
FORMAT_VERSION = 2  # version 1 lacks a rollout's `episode` and `fields`
HEADER = struct.Struct("<4sII")  # magic, format version, CRC-32 of the body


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

    def __post_init__(self) -> None:
        if len(self.sampled) != len(self.token_ids) or self.sampled[:1].any():
            raise ValueError("`sampled` needs one flag for each token, and the first can't be set")
        count = int(self.sampled.sum())
        if len(self.logprobs) != count:
            raise ValueError(f"{len(self.logprobs)} logprobs for {count} sampled tokens")
        if self.masks is not None and len(self.masks) != count:
            raise ValueError(f"{len(self.masks)} masks for {count} sampled tokens")
        check_fields(self.fields, len(self.token_ids), count, self.masks)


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


def _store(rollout: Rollout) -> _StoredRollout:
    arrays = {name: np.asarray(getattr(rollout, name), dtype).tobytes() for name, dtype in _ARRAYS.items()}
    masks = None if rollout.masks is None else rollout.masks.to_bytes()
    typed = {name: np.asarray(values, FIELDS[name].dtype) for name, values in rollout.fields.items()}
    fields = {name: _StoredField(rows.dtype.str, list(rows.shape), rows.tobytes()) for name, rows in typed.items()}
    return _StoredRollout(**{**vars(rollout), **arrays, "masks": masks, "fields": fields})


def _restore(stored: _StoredRollout) -> Rollout:
    arrays = {name: np.frombuffer(getattr(stored, name), dtype).copy() for name, dtype in _ARRAYS.items()}
    masks = None if stored.masks is None else SamplingMasks.from_bytes(stored.masks)
    fields = {name: np.frombuffer(f.data, f.dtype).reshape(f.shape).copy() for name, f in stored.fields.items()}
    return Rollout(**{**msgspec.structs.asdict(stored), **arrays, "masks": masks, "fields": fields})


def write_batch(path: Path | str, batch: Batch) -> None:
    stored = _StoredBatch(batch.step, [_store(rollout) for rollout in batch.rollouts], batch.data_position)
    body = msgspec.msgpack.encode(stored, enc_hook=lambda numpy_scalar: numpy_scalar.item())
    write_atomically(Path(path), HEADER.pack(MAGIC, FORMAT_VERSION, zlib.crc32(body)) + body)


def read_batch(path: Path | str) -> Batch:
    try:
        content = memoryview(Path(path).read_bytes())
        magic, version, checksum = HEADER.unpack_from(content)
        body = content[HEADER.size :]
        if magic != MAGIC:
            raise ValueError("it is not a batch file")
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this prime_rl reads 1 to {FORMAT_VERSION}")
        if zlib.crc32(body) != checksum:
            raise ValueError("it is damaged (wrong checksum)")
        stored = msgspec.msgpack.decode(body, type=_StoredBatch)
        return Batch(stored.step, [_restore(rollout) for rollout in stored.rollouts], stored.data_position)
    except struct.error as error:
        raise UserError(f"Can't read the batch {path}: it is damaged (cut short)") from error
    except (OSError, ValueError, TypeError, msgspec.DecodeError) as error:
        raise UserError(f"Can't read the batch {path}: {error}") from error
