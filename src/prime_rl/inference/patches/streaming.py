"""Stream masks with their tokens, packed all the way.

Replaces: the merging of masks in `RequestOutput.add`, and the `sampling_mask` field of `/inference/v1/generate`'s
server-sent events. vLLM's own rules stay: a DELTA output has the masks of its tokens, FINAL_ONLY and the last
CUMULATIVE output have them all, and an event with no tokens has none.
Why: both places expand masks to nested lists, so a slow reader of wide masks would undo `packed_masks`.
Delete when: `packed_masks` goes.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from vllm.outputs import RequestOutput

from prime_rl.inference.patches.packed_masks import monkey_patch_packed_masks
from prime_rl.inference.patches.patching import Patch
from prime_rl.inference.patches.reply import MaskSplicer, PackedSamplingMask

_PARTS_PER_WRITE = 10
"""An ordinary event is one write. A long backlog of wide masks goes out in several, and is never joined."""


def _add(original: Callable[..., None], self: RequestOutput, next_output: RequestOutput, aggregate: bool) -> None:
    if aggregate:
        waiting = {choice.index: choice for choice in self.outputs}
        for new in next_output.outputs:
            if (old := waiting.get(new.index)) is not None and isinstance(new.sampling_mask, PackedSamplingMask):
                if isinstance(old.sampling_mask, PackedSamplingMask):
                    old.sampling_mask.extend(new.sampling_mask)
                else:
                    old.sampling_mask = new.sampling_mask
                new.sampling_mask = None
    original(self, next_output, aggregate)


async def _events(
    original: Callable[..., AsyncGenerator[str, None]],
    self: Any,
    request: Any,
    result_generator: AsyncGenerator[RequestOutput, None],
    *args: Any,
    **kwargs: Any,
) -> AsyncGenerator[str, None]:
    splicer = MaskSplicer()
    request = splicer.take_over_logprobs(request)
    async with aclosing(original(self, request, splicer.set_aside(result_generator), *args, **kwargs)) as events:
        async for event in events:
            if not splicer.pending:
                yield event
                continue
            parts = splicer.into_json(event.encode())
            while parts:
                yield b"".join(parts[:_PARTS_PER_WRITE]).decode()
                del parts[:_PARTS_PER_WRITE]


_STREAM = "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens.serve_tokens_stream_generator"

PATCH = Patch(
    name="streaming",
    marker="_prime_rl_streams_sampling_masks",
    wrappers={"vllm.outputs:RequestOutput.add": _add, _STREAM: _events},
    relies_on=[
        "vllm.v1.engine.output_processor:RequestState.make_request_output",
        "vllm.v1.engine.output_processor:OutputProcessor._trim_surplus_tokens",
    ],
)


def monkey_patch_streaming_sampling_mask() -> None:
    """Pack and bound masks in the API process, and let requests choose their form, streamed or not."""
    monkey_patch_packed_masks()
    PATCH.apply()
