"""Keep masks packed and bounded in the API process, and reply in the form that the request asks for.

Replaces: the list of chunks in `RequestState`, their expansion to nested lists in `_new_completion_output`, and the
`sampling_mask` field of an unstreamed `/inference/v1/generate` reply, and its `logprobs` if they are to be packed.
Why: vLLM holds 4 bytes an id and then a Python int for each, without limit. One long request with wide masks can
exhaust the process's memory.
Delete when: vLLM keeps masks compact up to the reply, offers a compact reply, and limits their size per request.
"""

from collections.abc import AsyncGenerator, Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.exceptions import GenerationError, VLLMError, VLLMValidationError
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.outputs import SamplingMaskLists

from prime_rl.inference.patches.patching import Patch
from prime_rl.inference.patches.reply import Allowance, MaskBuffer, MaskSplicer
from prime_rl.inference.patches.settings import (
    check_extra_args,
    mask_form,
    max_mask_bytes,
    tail_samples,
    wants_mask,
    wants_mask_logprobs,
)
from prime_rl.transport.wire import MISSING_MASK

VOCAB_SIZE_KEY = "sampling_mask_vocab_size"
"""In `extra_args`: how the input processor, which knows the model, tells the output processor, which does not."""

_allowances: WeakKeyDictionary[ParentRequest, Allowance] = WeakKeyDictionary()


class _Intake(list[SamplingMaskLists]):
    """Stands in for a request's list of chunks. It stays empty, so vLLM finds nothing to expand."""

    def __init__(self, buffer: MaskBuffer | None, state: RequestState) -> None:
        self.buffer = buffer
        self.error: VLLMError | None = None
        self._queue, self._request_id = state.queue, state.external_req_id

    def append(self, chunk: SamplingMaskLists) -> None:
        if self.buffer is None:
            return
        if lacking := self.buffer.lacks(chunk):
            return self.fail(GenerationError(f"{MISSING_MASK} with {lacking}, in request {self._request_id}."))
        self.buffer.add(chunk)
        if self.buffer.over_limit:
            advice = "Raise it, lower max_tokens, or truncate harder"
            advice += ', or ask for the "packed" form.' if self.buffer.form == "lists" else "."
            self.fail(
                VLLMValidationError(
                    f"The sampling masks of request {self._request_id} exceed inference.max_mask_bytes "
                    f"(PRIME_RL_MAX_MASK_BYTES), which is {max_mask_bytes()}. {advice}"
                )
            )

    def fail(self, error: VLLMError) -> None:
        # Raising here would fail every request. The task that reads this queue raises, and aborts its own.
        self.buffer, self.error = None, error
        if self._queue is not None:
            self._queue.put(error)


def _process_inputs(original: Callable[..., Any], self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
    request: EngineCoreRequest = original(self, *args, **kwargs)
    if (params := request.sampling_params) is not None:
        mask_form(params)
        check_extra_args(params, returns_masks=self.model_config.return_sampling_mask)
        vocab_size = self.model_config.get_vocab_size() if self.model_config.return_sampling_mask else None
        params.extra_args = {**(params.extra_args or {}), VOCAB_SIZE_KEY: vocab_size}
    return request


def _from_new_request(
    original: Callable[..., RequestState],
    cls: type[RequestState],
    tokenizer: Any,
    request: EngineCoreRequest,
    *args: Any,
    **kwargs: Any,
) -> RequestState:
    state = original(cls, tokenizer, request, *args, **kwargs)
    params = request.sampling_params
    if params is None or not (vocab_size := (params.extra_args or {}).get(VOCAB_SIZE_KEY)):
        return state
    allowance = Allowance(max_mask_bytes())
    if state.parent_req is not None:
        allowance = _allowances.setdefault(state.parent_req, allowance)
    buffer = MaskBuffer(mask_form(params), vocab_size, allowance, wants_mask_logprobs(params), tail_samples(params))
    state.sampling_mask_chunks = _Intake(buffer if wants_mask(params) else None, state)
    return state


def _new_completion_output(
    original: Callable[..., CompletionOutput], self: RequestState, *args: Any, **kwargs: Any
) -> CompletionOutput:
    output = original(self, *args, **kwargs)
    intake = self.sampling_mask_chunks
    if not isinstance(intake, _Intake):
        return output
    delta = self.output_kind == RequestOutputKind.DELTA
    if (buffer := intake.buffer) is not None and (delta or output.finished()):
        if buffer.rows != len(output.token_ids):
            counts = f"{buffer.rows} sampling masks for {len(output.token_ids)} tokens"
            intake.fail(GenerationError(f"{MISSING_MASK}: there are {counts} of request {self.external_req_id}."))
        elif buffer.rows:
            output.sampling_mask = buffer.peek()
            if delta:
                buffer.clear()
    if intake.error is not None and output.finished():
        # The offline engine has no queue to carry the error.
        output.finish_reason, output.stop_reason = "error", str(intake.error)
    return output


async def _full_reply(
    original: Callable[..., Any],
    self: Any,
    request: Any,
    result_generator: AsyncGenerator[RequestOutput, None],
    *args: Any,
    **kwargs: Any,
) -> Any:
    splicer = MaskSplicer()
    request = splicer.take_over_logprobs(request)
    return splicer.into_reply(await original(self, request, splicer.set_aside(result_generator), *args, **kwargs))


_SERVING = "vllm.entrypoints.scale_out.token_in_token_out"

PATCH = Patch(
    name="packed_masks",
    marker="_prime_rl_packs_sampling_masks",
    wrappers={
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs": _process_inputs,
        "vllm.v1.engine.output_processor:RequestState.from_new_request": _from_new_request,
        "vllm.v1.engine.output_processor:RequestState._new_completion_output": _new_completion_output,
        f"{_SERVING}.serving:ServingTokens.serve_tokens_full_generator": _full_reply,
    },
    relies_on=[
        "vllm.v1.engine.output_processor:RequestOutputCollector.put",
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
        "vllm.v1.outputs:SamplingMaskLists.slice_request",
        f"{_SERVING}.api_router:generate",
        f"{_SERVING}.protocol",
    ],
)


def monkey_patch_packed_masks() -> None:
    max_mask_bytes()
    PATCH.apply()
