"""Return the routes that made each token's KV, to the requests that ask for them.

Whatever writes KV writes the routes beside it, and whatever reads cached KV can read the routes that made it. So prefix
caching, eviction, preemption and a weight update need no bookkeeping here.

Replaces: the store of vLLM's `AuxOutputSchedulerConnector` and `AuxOutputWorkerConnector`, with a `RouteCache`. vLLM
still captures the routes in the model, copies them to the host, and writes them into the reply.
Why: vLLM stores routes under the hash of a block's tokens, and keeps the first. The same tokens can be computed again,
after an eviction or as a prompt's last block, and rounding may then choose other experts. vLLM would report the old
routes beside the new KV. It also sends routes to every request, and doesn't check their number.
Delete when: vLLM ties stored routes to the KV block that they made, and returns them per request.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import AuxOutputWorkerConnector, PendingAuxOutput
from vllm.distributed.parallel_state import get_tp_group
from vllm.exceptions import GenerationError
from vllm.outputs import CompletionOutput
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.request import Request

from prime_rl.errors import UserError
from prime_rl.inference.patches.patching import Patch
from prime_rl.inference.patches.settings import wants_routes
from prime_rl.transport.wire import MISSING_ROUTES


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

    def flush_metadata(self) -> None:
        """A pause leaves the worker nothing to write."""

    def objects_dropped(self, keys: None) -> None:
        """Routes are never written to an object store."""

    def reset(self, clear_dropped: bool) -> None:
        """Blocks that the prefix cache forgets are written again before they are read."""


_first_rows: WeakKeyDictionary[RequestState, int] = WeakKeyDictionary()  # of the requests that ask for routes


def _verify_config(original: Callable[..., None], self: VllmConfig) -> None:
    if self.model_config is not None:
        if not self.model_config.is_moe:
            raise UserError(f"{self.model_config.architecture} is not a mixture of experts, so it has no routes.")
        if not self.aux_output_config.enabled:
            raise UserError("PRIME_RL_ROUTED_EXPERTS needs vLLM's --enable-return-routed-experts.")
        if not self.cache_config.enable_prefix_caching:
            raise UserError("vLLM captures routes only with prefix caching. Set inference.vllm.enable_prefix_caching.")
        if self.aux_output_config.object_key_prefix is not None or self.aux_output_config.compact_layers:
            raise UserError("Routes are sent in the reply, for every layer. Leave vLLM's aux_output_config unset.")
        if self.kv_transfer_config is not None or self.speculative_config is not None:
            raise UserError(
                "Routes can't be returned with speculative decoding, or with KV that is moved or offloaded."
            )
    original(self)


def _unsupported_on_cpu(original: Callable[..., list[str]], self: VllmConfig) -> list[str]:
    """Our CPU platform's runner does capture: see `cpu/capture.py`."""
    ours = os.environ.get("PRIME_RL_CPU") == "1"
    return [feature for feature in original(self) if not (ours and feature == "routed-expert auxiliary outputs")]


def _keep_no_store(_original: Any, _self: AuxOutputWorkerConnector, _kv_cache_config: Any) -> None:
    """Without a store, the connector's `begin_step` only notes the step."""


def _snapshot(_original: Any, self: AuxOutputWorkerConnector, batch: Any) -> PendingAuxOutput | None:
    if self._step_metadata is None or not get_tp_group().is_first_rank:  # a warm-up, or a rank that sends no output
        return None
    starts = batch.query_start_loc_np[: len(batch.req_ids) + 1]
    rows = self._capturer.snapshot_routing_data(int(starts[-1]))
    return PendingAuxOutput(self, list(batch.req_ids), batch.num_computed_tokens_np, starts, rows)


def _hand_over(_original: Any, _self: AuxOutputWorkerConnector, pending: PendingAuxOutput) -> StepRoutes:
    return StepRoutes(pending.request_ids, pending.routed_experts)


def _new_scheduler(original: Callable[..., None], self: Scheduler, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.aux_output_connector = RouteCache(self.kv_cache_manager)


def _update_from_output(original: Callable[..., Any], self: Scheduler, step: Any, output: Any) -> Any:
    self.aux_output_connector.write(step, output.aux_output_connector_output)
    return original(self, step, output)


def _note_request(
    original: Callable[..., None], self: OutputProcessor, request: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, request, *args, **kwargs)
    state = self.request_states.get(request.request_id)
    if state is not None and request.sampling_params is not None and wants_routes(request.sampling_params):
        _first_rows[state] = request.sampling_params.routed_experts_prompt_start


def _count_rows(original: Callable[..., CompletionOutput], self: RequestState, *args: Any, **kwargs: Any) -> Any:
    output = original(self, *args, **kwargs)
    if output.finished() and self in _first_rows and (sampled := self.detokenizer.num_output_tokens()):
        rows = 0 if output.routed_experts is None else len(output.routed_experts)
        if rows != (read := self.prompt_len + sampled - 1 - _first_rows[self]):
            error = GenerationError(f"{MISSING_ROUTES}: request {self.external_req_id} has {rows} for {read} tokens.")
            output.finish_reason, output.stop_reason, output.routed_experts = "error", str(error), None
            if self.queue is not None:  # raising here would fail every request
                self.queue.put(error)
    return output


_WORKER = "vllm.distributed.aux_output_connector.worker:InlineAuxOutputWorkerConnector"

PATCH = Patch(
    name="routed_experts",
    marker="_prime_rl_keeps_routes_with_kv",
    wrappers={
        "vllm.config.vllm:VllmConfig._verify_aux_output_compatibility": _verify_config,
        "vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features": _unsupported_on_cpu,
        f"{_WORKER}.initialize_output_storage": _keep_no_store,
        f"{_WORKER}.prepare_output": _snapshot,
        f"{_WORKER}.process_output": _hand_over,
        "vllm.v1.core.sched.scheduler:Scheduler.__init__": _new_scheduler,
        "vllm.v1.core.sched.scheduler:Scheduler.update_from_output": _update_from_output,
        "vllm.v1.engine.output_processor:OutputProcessor.add_request": _note_request,
        "vllm.v1.engine.output_processor:RequestState._new_completion_output": _count_rows,
    },
    relies_on=[
        "vllm.distributed.aux_output_connector.worker",
        "vllm.model_executor.layers.fused_moe.routed_experts_capturer",
        "vllm.v1.core.sched.scheduler",
        "vllm.v1.engine.output_processor:RequestOutputCollector.put",
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
    ],
)
