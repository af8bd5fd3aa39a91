"""A request's masks in the API process, from the engine's chunks into the JSON of its reply."""

import binascii
import copy
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from starlette.responses import JSONResponse
from vllm.entrypoints.scale_out.token_in_token_out.protocol import (
    GenerateRequest,
    GenerateResponseBase,
    RenderedGenerateResponse,
)
from vllm.logprobs import FlatLogprobs
from vllm.outputs import CompletionOutput, RequestOutput, SamplingMask
from vllm.v1.outputs import SamplingMaskLists

from prime_rl.inference.patches.mask_logprobs import SCORED_ID, is_scored
from prime_rl.inference.patches.settings import MaskForm, wants_packed_logprobs
from prime_rl.masks import SamplingMasks, TailDraws
from prime_rl.masks.layout import bitset_bytes, max_listed_ids
from prime_rl.masks.tails import WORDS_PER_DRAW
from prime_rl.rollouts.fields import npy_header
from prime_rl.transport.wire import mask_seal

_BLOCK_BYTES = 64 << 10
"""Ids are packed a block at a time, as packing costs much the same for one narrow row as for hundreds."""


class PackedSamplingMask(SamplingMask):
    """vLLM's `SamplingMask`, left packed until someone reads `token_ids`."""

    def __init__(
        self,
        blocks: list[SamplingMasks],
        form: MaskForm,
        logprobs: Sequence[np.ndarray] = (),
        tails: Sequence[bytes] = (),
    ) -> None:
        self.blocks = blocks
        self.form = form
        self.logprobs = list(logprobs)
        """If the request asked for them: for each block, the float16 logprobs of its ids."""
        self.tails = list(tails)
        """Likewise, each block's tail draws."""

    @cached_property
    def token_ids(self) -> list[list[int]]:  # type: ignore[override]
        return [row for block in self.blocks for row in block.to_lists()]

    def extend(self, other: "PackedSamplingMask") -> None:
        self.blocks += other.blocks
        self.logprobs += other.logprobs
        self.tails += other.tails
        self.__dict__.pop("token_ids", None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingMask) and self.token_ids == other.token_ids

    def __repr__(self) -> str:
        return f"PackedSamplingMask(rows={sum(map(len, self.blocks))})"


@dataclass(slots=True)
class Allowance:
    """The bytes of masks that one request may have, over all its choices."""

    limit: int
    used: int = 0


class MaskBuffer:
    """The masks of one choice that have arrived and have not been handed on."""

    def __init__(
        self, form: MaskForm, vocab_size: int, allowance: Allowance, with_logprobs: bool = False, draws: int = 0
    ) -> None:
        self.form = form
        self.with_logprobs = with_logprobs
        self.rows = 0
        self._vocab_size = vocab_size
        self._tail_words = WORDS_PER_DRAW * draws  # that end each row
        self._allowance = allowance
        # A reply in lists spells out every id, so it is charged for them all.
        self._max_listed_ids = max_listed_ids(vocab_size) if form == "packed" else vocab_size
        self._blocks: list[SamplingMasks] = []
        self._logprobs: list[np.ndarray] = []
        self._tails: list[bytes] = []
        self._ids = bytearray()  # int32, or with logprobs `SCORED_ID`
        self._counts: list[int] = []

    @property
    def over_limit(self) -> bool:
        return self._allowance.used > self._allowance.limit

    def lacks(self, chunk: SamplingMaskLists) -> str:
        """What the request has asked for beside its masks, and the chunk doesn't have."""
        ids = chunk.token_ids
        if self.with_logprobs and not is_scored(ids):
            return "logprobs"
        if self._tail_words and len(ids):
            ids = ids.view(SCORED_ID)["id"] if is_scored(ids) else ids
            return "" if len(ids) > self._tail_words and ids[-self._tail_words] < 0 else "tail draws"
        return ""

    def add(self, chunk: SamplingMaskLists) -> None:
        """Runs for every token, or run of tokens. The chunk is copied, because it pins the engine's whole message."""
        ids, offsets, _ = chunk
        counts = [len(ids)] if offsets is None else (offsets[1:] - offsets[:-1]).tolist()
        self._counts += counts
        self.rows += len(counts) - counts.count(0)
        self._allowance.used += 4 * (len(counts) + len(ids))
        if len(ids) > self._max_listed_ids:
            width = bitset_bytes(self._vocab_size)
            sizes = (count - self._tail_words for count in counts)
            self._allowance.used -= sum(4 * size - width for size in sizes if size > self._max_listed_ids)
        if self.with_logprobs:
            self._allowance.used += SCORED_ID["logprob"].itemsize * len(ids)
        elif is_scored(ids):  # for the sake of another request in that step
            ids = ids.view(SCORED_ID)["id"]
        else:
            ids = ids.astype(np.int32, copy=False)
        self._ids += ids.tobytes()
        if len(self._ids) > _BLOCK_BYTES:
            self._pack()

    def peek(self) -> PackedSamplingMask:
        self._pack()
        return PackedSamplingMask(list(self._blocks), self.form, self._logprobs, self._tails)

    def clear(self) -> None:
        self._blocks, self._logprobs, self._tails = [], [], []
        self._ids, self._counts, self.rows = bytearray(), [], 0

    def _pack(self) -> None:
        if self._counts:
            ids: np.ndarray = np.frombuffer(self._ids, SCORED_ID if self.with_logprobs else np.int32)
            counts = np.array(self._counts)
            if self._tail_words:
                places = counts.cumsum()[counts > 0, None] + np.arange(-self._tail_words, 0)
                self._tails.append(TailDraws.from_words((ids["id"] if self.with_logprobs else ids)[places]).to_bytes())
                ids, counts = np.delete(ids, places), np.maximum(counts - self._tail_words, 0)
            if self.with_logprobs:  # each row's ids come in ascending order, which is the one that they are packed in
                self._logprobs.append(ids["logprob"].copy())
                ids = ids["id"].copy()
            self._blocks.append(SamplingMasks.from_ids(ids, counts, self._vocab_size))
            self._ids, self._counts = bytearray(), []


# No real mask has a negative id, and inside a JSON string these quotes would be escaped.
_PLACEHOLDER = re.compile(rb'(?<="sampling_mask":)\[\[-1,(\d+)\]\]')
_NO_LOGPROBS = b'"logprobs":null'  # in a choice, it comes after the mask
_PART_BYTES = 32 << 10


class _Aside(NamedTuple):
    mask: SamplingMask | None
    token_ids: Sequence[int]
    logprobs: np.ndarray | None  # if they are to be packed


class MaskSplicer:
    """Gives vLLM a placeholder for each choice's masks, and swaps the masks in once vLLM has rendered the rest."""

    def __init__(self) -> None:
        self._choices: dict[int, _Aside] = {}
        self._packs_logprobs = False

    def take_over_logprobs(self, request: GenerateRequest) -> GenerateRequest:
        """The request that vLLM is to render a reply to. If we pack its logprobs, that asks for none."""
        if not wants_packed_logprobs(request.sampling_params):
            return request
        self._packs_logprobs, params = True, copy.copy(request.sampling_params)
        params.logprobs = None
        return request.model_copy(update={"sampling_params": params})

    async def set_aside(self, results: AsyncGenerator[RequestOutput, None]) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(results):
            async for result in results:
                for choice in result.outputs:
                    logprobs = _own_logprobs(choice) if self._packs_logprobs and choice.token_ids else None
                    if logprobs is not None or isinstance(choice.sampling_mask, PackedSamplingMask):
                        self._choices[choice.index] = _Aside(choice.sampling_mask, choice.token_ids, logprobs)
                        choice.sampling_mask = SamplingMask([[-1, choice.index]])
                yield result

    @property
    def pending(self) -> bool:
        return bool(self._choices)

    def into_reply(self, reply: Any) -> Any:
        if self.pending and isinstance(reply, GenerateResponseBase):
            reply = RenderedGenerateResponse([bytes(JSONResponse(reply.model_dump()).body)])
        if self.pending and isinstance(reply, RenderedGenerateResponse):
            reply.parts = [spliced for part in reply.parts for spliced in self.into_json(part)]
        return reply

    def into_json(self, text: bytes) -> list[bytes]:
        first, *rest = _PLACEHOLDER.split(text)
        parts = [first]
        for index, after in zip(rest[::2], rest[1::2], strict=True):
            mask, token_ids, logprobs = self._choices.pop(int(index))
            if isinstance(mask, PackedSamplingMask):
                parts += _mask_fields(mask, None if logprobs is None else np.array(token_ids, np.int32))
            else:
                parts.append(msgspec.json.encode(mask and mask.token_ids))
            if logprobs is not None:
                after = after.replace(_NO_LOGPROBS, b"".join([b'"logprobs":', *_as_base64([logprobs.data])]), 1)
            parts.append(after)
        return parts


def _own_logprobs(choice: CompletionOutput) -> np.ndarray:
    """The sampled tokens' own, which vLLM puts first."""
    if isinstance(choice.logprobs, FlatLogprobs) and (rows := choice.logprobs.rows()):
        return np.ascontiguousarray(rows[1][:, 0], "<f4")
    return np.array([next(iter(step.values())).logprob for step in choice.logprobs or () if step], "<f4")


def _mask_fields(mask: PackedSamplingMask, seal_with: np.ndarray | None) -> list[bytes]:
    """The value of `sampling_mask`, and the fields that go with it."""
    if mask.form != "packed":
        parts = _as_lists(mask.blocks)
    elif seal_with is not None and _contain(mask.blocks, seal_with):
        seal = mask_seal((pieces := _packed(mask.blocks))[-1], seal_with)
        parts = [*_as_base64(pieces), b',"mask_seal":%d' % seal]
    else:
        parts = _as_base64(_packed(mask.blocks))
    if mask.logprobs:
        parts += [b',"mask_logprobs":', *_as_base64(_as_npy(mask.logprobs))]
    return [*parts, b',"tail":', *_as_base64([*mask.tails])] if mask.tails else parts


def _contain(blocks: list[SamplingMasks], token_ids: np.ndarray) -> bool:
    ends = np.cumsum([len(block) for block in blocks]).tolist()
    return all(block.contains(token_ids[end - len(block) : end]).all() for block, end in zip(blocks, ends, strict=True))


def _as_lists(blocks: list[SamplingMasks]) -> list[bytes]:
    parts = []
    for block in blocks:
        parts += [b",", msgspec.json.encode(block.to_lists())[1:-1]]
    return [b"[", *parts[1:], b"]"]


def _packed(blocks: list[SamplingMasks]) -> list[bytes | memoryview]:
    """`concat(blocks).to_bytes()` in pieces. It empties the list, so that only the pieces keep the blocks alive."""
    pieces = SamplingMasks.pieces(blocks)
    blocks.clear()
    return pieces


def _as_npy(blocks: list[np.ndarray]) -> list[bytes | memoryview]:
    """The `.npy` file of the blocks laid end to end, in pieces. It too empties the list."""
    header = npy_header(blocks[0].dtype.str, (sum(map(len, blocks)),))
    pieces: list[bytes | memoryview] = [header, *(block.data for block in blocks)]
    blocks.clear()
    return pieces


def _as_base64(pieces: list[bytes | memoryview]) -> list[bytes]:
    """Joined, encoded and quoted. It frees the pieces as it goes, so that the two forms never coexist in full."""
    pieces.reverse()
    parts, raw = [b'"'], bytearray()
    while pieces:
        raw += pieces.pop()
        if len(raw) > _PART_BYTES or not pieces:
            end = len(raw) - len(raw) % 3 if pieces else len(raw)
            parts.append(binascii.b2a_base64(raw[:end], newline=False))
            del raw[:end]
    return [*parts, b'"']
