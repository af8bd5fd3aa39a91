"""Let each request decide whether it has masks, and accept top-p and min-p with no top-k bound.

Replaces: the demand in `InputProcessor._validate_params` that, on a server that returns masks, every request has
`temperature > 0` and `top_k > 0`.
Why: evals are greedy or untruncated, and share the server. vLLM's demand is its only protection against huge masks,
so it is lifted only once masks are packed and bounded, and the sampler skips the requests that want none.
Delete when: vLLM returns masks per request, and bounds them by size instead of by `top_k`.
"""

import copy
from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from prime_rl.inference.patches.patching import Patch, PatchError, active_patches
from prime_rl.inference.patches.settings import wants_mask


def _validate_params(original: Callable[..., Any], self: InputProcessor, params: Any, *args: Any, **kwargs: Any) -> Any:
    if self.model_config.return_sampling_mask:
        # Requests are validated on several threads, so the flag is cleared on copies.
        self = copy.copy(self)
        self.model_config = copy.copy(self.model_config)
        self.model_config.return_sampling_mask = False
    elif isinstance(params, SamplingParams) and "sampling_mask" in (params.extra_args or {}) and wants_mask(params):
        raise VLLMValidationError("The request asks for sampling masks, and the server has no --return-sampling-mask.")
    return original(self, params, *args, **kwargs)


PATCH = Patch(
    name="per_request_masks",
    marker="_prime_rl_masks_per_request",
    wrappers={"vllm.v1.engine.input_processor:InputProcessor._validate_params": _validate_params},
)


def monkey_patch_per_request_masks() -> None:
    active = set(active_patches())
    if not active >= {"packed_masks", "streaming"} or not active & {"sparse_capture", "bitset_capture"}:
        raise PatchError("The per_request_masks patch needs packed_masks, streaming and a capture patch first.")
    PATCH.apply()
