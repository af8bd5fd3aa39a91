"""The hook on vLLM's GPU and CPU samplers that both capture patches share.

`from_logits` sees no request. So the sampler notes each request's wish as it is added, and its call passes the
batch's wishes down in a context variable. A request that wants no mask gets an empty row, and widens no other.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams

from prime_rl.inference.patches.patching import Patch, PatchError, active_patches
from prime_rl.inference.patches.settings import tail_samples, wants_mask, wants_mask_logprobs

_GPU_SAMPLER = "vllm.v1.worker.gpu.sample.sampler:Sampler"
_GPU_TENSORS = "vllm.v1.worker.gpu.sample.output:SamplingMaskTensors"
_GPU_VERIFIER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler"
_CPU_SAMPLER = "vllm.v1.worker.cpu.sampler:CPUSampler"
_CPU_TENSORS = "vllm.v1.worker.cpu.sampler:CPUSamplingMaskTensors"


@dataclass
class _Batch:
    top_k: np.ndarray
    """[requests] Each request's top-k: the vocabulary's size if it has no bound, and 0 if it wants no mask."""
    with_logprobs: bool
    """Whether any request wants its masks' logprobs."""
    draws: np.ndarray
    """[requests] How many tail draws each wants."""
    captured: int = 0
    """Speculative decoding captures a batch in several runs of consecutive requests."""
    # What `tail_draws` notes for the draws, with a row for each row of logits.
    untruncated: torch.Tensor | None = None
    seeds: torch.Tensor | None = None
    positions: torch.Tensor | None = None


current_batch: ContextVar[_Batch | None] = ContextVar("sampling_mask_batch", default=None)


def by_slot(owner: Any, name: str, slots: int) -> np.ndarray:
    """A number for each request's slot, kept on one of vLLM's objects. All are 0 at first."""
    if not hasattr(owner, name):
        setattr(owner, name, np.zeros(slots, np.int64))
    return getattr(owner, name)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the device."""
    on_host = torch.from_numpy(array)
    return on_host if device.type == "cpu" else on_host.pin_memory().to(device, non_blocking=True)


def _wishes_by_slot(sampler: Any) -> list[np.ndarray]:
    slots = len(sampler.needs_logits_processing)
    return [by_slot(sampler, name, slots) for name in ("_mask_top_k", "_mask_logprobs", "_tail_samples")]


def _add_request(original: Callable[..., None], self: Any, req_idx: int, sampling_params: SamplingParams) -> None:
    original(self, req_idx, sampling_params)
    vocab_size = self.sampling_states.vocab_size
    top_k = min(sampling_params.top_k, vocab_size) if sampling_params.top_k > 0 else vocab_size
    top_ks, logprobs, draws = _wishes_by_slot(self)
    top_ks[req_idx] = top_k if wants_mask(sampling_params) else 0
    logprobs[req_idx] = wants_mask_logprobs(sampling_params)
    draws[req_idx] = tail_samples(sampling_params)


def _call(original: Callable[..., Any], self: Any, logits: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
    sampler = getattr(self, "sampler", self)  # The rejection sampler holds the ordinary one.
    top_k, logprobs, draws = (wishes[input_batch.idx_mapping_np] for wishes in _wishes_by_slot(sampler))
    token = current_batch.set(_Batch(top_k, logprobs.any(), draws))
    try:
        return original(self, logits, input_batch, *args, **kwargs)
    finally:
        current_batch.reset(token)


def _from_logits(
    tensors: Any,
    original: Any,
    cls: Any,
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_sampled_tokens: torch.Tensor,
    max_num_kept: int,
    rows_per_request: int = 1,
) -> Any:
    if (batch := current_batch.get()) is None:
        return tensors.from_logits(logits, cu_num_logits, num_sampled_tokens, max_num_kept, rows_per_request)
    requests = slice(batch.captured, batch.captured + len(num_sampled_tokens))
    batch.captured, max_num_kept = requests.stop, int(batch.top_k.max(initial=0))
    if not (wanted := batch.top_k[requests] > 0).all():
        num_sampled_tokens = num_sampled_tokens * to_device(wanted, logits.device)
    captured = tensors.from_logits(logits, cu_num_logits, num_sampled_tokens, max_num_kept, rows_per_request)
    if batch.with_logprobs:
        captured = captured.with_logprobs(logits, cu_num_logits)
    if batch.untruncated is not None:
        source = batch.untruncated, batch.seeds, batch.positions
        captured = captured.with_tails(logits, cu_num_logits, batch.draws[requests], int(batch.draws.max()), *source)
    return captured


def capture_patch(name: str, marker: str, tensors: Any) -> Patch:
    """A patch after which both samplers capture masks as `tensors`, a class with `SamplingMaskTensors`' methods."""
    wrappers: dict[str, Callable[..., Any]] = {f"{_GPU_VERIFIER}.__call__": _call}
    for sampler, stock in ((_GPU_SAMPLER, _GPU_TENSORS), (_CPU_SAMPLER, _CPU_TENSORS)):
        wrappers[f"{sampler}.add_request"] = _add_request
        wrappers[f"{sampler}.__call__"] = _call
        wrappers[f"{stock}.from_logits"] = partial(_from_logits, tensors)
        wrappers[f"{stock}.cat"] = lambda original, cls, chunks: tensors.cat(chunks)
    return Patch(name, wrappers, marker, _RELIES_ON)


def refuse_beside(other: str) -> None:
    if other in active_patches():
        raise PatchError(f"The {other} patch is already active, and a process captures masks in only one way.")


_RELIES_ON = [
    f"{_GPU_TENSORS}.tolists",
    f"{_GPU_VERIFIER}._verify_in_chunks",
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.__init__",
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output",
]
