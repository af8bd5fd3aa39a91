"""Writes masks and their logprobs into the JSON of a reply. vLLM's response models take masks only as nested lists."""

import binascii
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
import numpy as np
from starlette.responses import JSONResponse
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateResponseBase, RenderedGenerateResponse
from vllm.outputs import RequestOutput, SamplingMask

from prime_rl.inference.patches.mask_buffer import PackedSamplingMask
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.fields import npy_header

# No real mask has a negative id, and inside a JSON string these quotes would be escaped.
_PLACEHOLDER = re.compile(rb'(?<="sampling_mask":)\[\[-1,(\d+)\]\]')
_PART_BYTES = 32 << 10


class MaskSplicer:
    """Gives vLLM a placeholder for each choice's masks, and swaps the masks in once vLLM has rendered the rest."""

    def __init__(self) -> None:
        self._masks: dict[int, PackedSamplingMask] = {}

    async def set_aside(self, results: AsyncGenerator[RequestOutput, None]) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(results):
            async for result in results:
                for choice in result.outputs:
                    if isinstance(choice.sampling_mask, PackedSamplingMask):
                        self._masks[choice.index] = choice.sampling_mask
                        choice.sampling_mask = SamplingMask([[-1, choice.index]])
                yield result

    @property
    def pending(self) -> bool:
        return bool(self._masks)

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
            mask = self._masks.pop(int(index))
            parts += _as_base64(_packed(mask.blocks)) if mask.form == "packed" else _as_lists(mask.blocks)
            if mask.logprobs:
                parts += [b',"mask_logprobs":', *_as_base64(_as_npy(mask.logprobs))]
            parts.append(after)
        return parts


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
