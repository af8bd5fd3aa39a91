"""Each token's routes, kept in the place that its KV has in the cache. It lives in vLLM's scheduler.

Whatever writes KV writes the routes beside it, and whatever reads cached KV can read the routes that made it. So prefix
caching, eviction, preemption and a weight update need no bookkeeping here.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from prime_rl.errors import UserError
from prime_rl.inference.patches.settings import wants_routes


@dataclass(frozen=True)
class StepPlaces:
    """Where a step's tokens go, noted as it is scheduled: by the time that it has run, a request may have no blocks."""

    slots: dict[str, list[int]]
    prompt_blocks: dict[str, list[int]]  # of the requests that ask for routes, and sample their first token


@dataclass(frozen=True)
class StepRoutes:
    """What the worker captured in a step."""

    request_ids: list[str]
    rows: np.ndarray  # [tokens, layers, top-k], request after request


class RouteCache:
    """It has the methods that the scheduler calls on vLLM's `AuxOutputSchedulerConnector`."""

    def __init__(self, kv_cache_manager: Any) -> None:
        groups = kv_cache_manager.coordinator.single_type_managers
        if (group := next((each for each in groups if type(each) is FullAttentionManager), None)) is None:
            raise UserError(
                "Routes are kept with the KV of a full-attention layer, and this model has none. "
                "Set inference.vllm.disable_hybrid_kv_cache_manager, so that its windows keep every token."
            )
        self._blocks_of, self._block_size = group.req_to_blocks, group.block_size
        self._num_blocks = kv_cache_manager.kv_cache_config.num_blocks
        self._blocks: np.ndarray | None = None  # [blocks, block size, layers, top-k], once a step has shown the shape

    def build_connector_meta(self, step: SchedulerOutput, requests: dict[str, Request]) -> StepPlaces:
        places, size = StepPlaces({}, {}), self._block_size
        for request_id, count in step.num_scheduled_tokens.items():
            request, blocks = requests[request_id], self._blocks_of[request_id]
            positions = range(request.num_computed_tokens, request.num_computed_tokens + count)
            places.slots[request_id] = [blocks[at // size].block_id * size + at % size for at in positions]
            if positions.stop == request.num_prompt_tokens and wants_routes(request.sampling_params):
                places.prompt_blocks[request_id] = [block.block_id for block in blocks]
        return places

    def write(self, step: SchedulerOutput, routes: StepRoutes | None) -> None:
        """Call it for every step, in order, before that step's `take_output`s. It does as the step did to the KV."""
        self._places: StepPlaces = step.aux_output_connector_metadata
        if self._blocks is not None and step.kv_cache_block_copies:
            sources, destinations = np.array(step.kv_cache_block_copies).T
            self._blocks[destinations] = self._blocks[sources]
        if not step.num_scheduled_tokens:
            return
        if routes is None:
            raise RuntimeError("The worker captured no routes. Its model runner may not support that.")
        if self._blocks is None:
            self._blocks = np.zeros((self._num_blocks, self._block_size, *routes.rows.shape[1:]), routes.rows.dtype)
            self._slots = self._blocks.reshape(-1, *routes.rows.shape[1:])
        self._slots[[slot for each in routes.request_ids for slot in self._places.slots[each]]] = routes.rows

    def take_output(self, request: Request, _routes: StepRoutes) -> np.ndarray | None:
        """The row that led to the token just sampled. The first token brings the rows of the whole prompt.

        A row leaves here with its token, so a later recompute of the request's KV doesn't change it.
        """
        if not wants_routes(request.sampling_params):
            return None
        if (blocks := self._places.prompt_blocks.get(request.request_id)) is None:
            return self._slots[self._places.slots[request.request_id][-1:]]
        assert self._blocks is not None
        rows = self._blocks[blocks].reshape(-1, *self._slots.shape[1:])
        return rows[request.sampling_params.routed_experts_prompt_start : request.num_prompt_tokens]

    def max_cache_hit(self, request: Request) -> None:
        """No limit: every cached token has its routes."""

    def request_finished(self, request: Request) -> None:
        """Nothing is held for a request."""

    def reset(self) -> None:
        """Blocks that the prefix cache forgets are written again before they are read."""
