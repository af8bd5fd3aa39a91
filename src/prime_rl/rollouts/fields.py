"""Further arrays that a reply can carry beside its tokens, logprobs and masks.

A field is declared once, in `FIELDS`. It is then read from replies, joined over turns, stored with the batch and
handed to the loss as `inputs.fields[name]`. A run whose requests don't ask for it holds nothing for it.
"""

import functools
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import msgspec
import numpy as np
from numpy.lib import format as npy

from prime_rl.masks import SamplingMasks

Fields = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class TokenField:
    """An array whose first axis has a row for each `per`. Its other axes are free.

    An input token is one that the model has read: every token of the prompt and the reply but the last. Mask ids are
    in the order of `SamplingMasks.to_ids`.
    """

    dtype: str | None  # None keeps the reply's own
    per: Literal["sampled token", "input token", "mask id", "token of its own"] = "sampled token"


# Most are under the key that holds them in a reply.
FIELDS: dict[str, TokenField] = {
    "mask_logprobs": TokenField("<f2", per="mask id"),  # the sampler's, to be normalised again within each mask
    "tail_ids": TokenField("<i4"),  # [sampled tokens, draws]. With the next, it is a reply's `tail`: see `TailDraws`
    "tail_logprobs": TokenField("<f4"),
    "routed_experts": TokenField(None, per="input token"),  # [input tokens, layers, top-k], in the narrowest integers
    # Self-distillation's teacher reads these in place of the rollout's first token. None at all means no hint.
    "hint_ids": TokenField("<i4", per="token of its own"),
    # A teacher's, from a server of its own. They are logprobs over its whole vocabulary at temperature 1.
    "teacher_logprobs": TokenField("<f4", per="mask id"),
    "teacher_token_logprobs": TokenField("<f4"),
    "teacher_tail_logprobs": TokenField("<f4"),  # [sampled tokens, draws]
    "teacher_top_ids": TokenField("<i4"),  # [sampled tokens, k], the likeliest first
    "teacher_top_logprobs": TokenField("<f4"),  # [sampled tokens, k]
    "teacher_end_ids": TokenField("<i4"),  # [sampled tokens, ends], only if the two models end replies differently
    "teacher_end_logprobs": TokenField("<f4"),  # [sampled tokens, ends]
}


def read_field(name: str, pieces: Iterable[str | None]) -> np.ndarray:
    """A field from the chunks of one reply, any of which may hold some of its rows as a `.npy` file in base64."""
    try:
        arrays = [_read_npy(msgspec.convert(piece, bytes)) for piece in pieces if piece]
        if not arrays:
            raise ValueError("the server sent none")
        return np.concatenate(arrays, dtype=FIELDS[name].dtype)
    except (ValueError, TypeError, EOFError) as error:
        raise ValueError(f"its `{name}` can't be read: {error}") from error


# A stream has a file for each token, and NumPy takes longer over a header than over all else, so those are cached.
@functools.lru_cache(1024)
def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What comes before an array's bytes in a `.npy` file."""
    npy.write_array_header_1_0(file := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()


@functools.lru_cache(1024)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    if (version := npy.read_magic(file := io.BytesIO(header))) != (1, 0):
        raise ValueError(f"its .npy format is {version}, and not (1, 0)")
    return npy.read_array_header_1_0(file)


def _read_npy(data: bytes) -> np.ndarray:
    start = npy.MAGIC_LEN + 2 + int.from_bytes(data[npy.MAGIC_LEN : npy.MAGIC_LEN + 2], "little")
    shape, fortran_order, dtype = _parse_npy_header(data[:start])
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran_order else "C")


def check_fields(fields: Fields, tokens: int, sampled: int, masks: SamplingMasks | None) -> None:
    """ValueError unless each field is declared, and fits a sequence of `tokens` of which `sampled` were sampled."""
    for name, values in fields.items():
        if name not in FIELDS:
            raise ValueError(f"this prime_rl has no per-token field `{name}`")
        mask_ids = 0 if masks is None else int(masks.counts.sum())
        per = FIELDS[name].per
        count = {"sampled token": sampled, "input token": tokens - 1, "mask id": mask_ids}.get(per, len(values))
        if len(values) != count:
            raise ValueError(f"{len(values)} rows of `{name}` for {count} {per}s")


def join_fields(turns: list[Fields]) -> Fields:
    """The fields of turns that continue one another. A token that several turns read keeps the first one's row."""
    if any(turn.keys() != turns[0].keys() for turn in turns):
        raise ValueError(f"the turns of one episode have different fields: {[sorted(turn) for turn in turns]}")
    joined = {}
    for name in turns[0]:
        parts = [turn[name] for turn in turns]
        if FIELDS[name].per == "input token":
            parts[1:] = [later[len(earlier) :] for earlier, later in pairwise(parts)]
        joined[name] = np.concatenate(parts)
    return joined


def at_sampled(fields: Fields, sampled: np.ndarray) -> Fields:
    """Only the rows that belong to sampled tokens. An input token's row belongs to the token that it predicts."""
    per = {name: FIELDS[name].per for name in fields}
    return {
        name: rows[sampled[1:]] if per[name] == "input token" else rows
        for name, rows in fields.items()
        if per[name] != "token of its own"
    }
