"""Return the routes that made each token's KV, to the requests that ask for them.

Replaces: the store of vLLM's `AuxOutputSchedulerConnector` and `AuxOutputWorkerConnector`, with a `RouteCache`. vLLM
still captures the routes in the model, copies them to the host, and writes them into the reply.
Why: vLLM stores routes under the hash of a block's tokens, and keeps the first. The same tokens can be computed again,
after an eviction or as a prompt's last block, and rounding may then choose other experts. vLLM would report the old
routes beside the new KV. It also sends routes to every request, and doesn't check their number.
Delete when: vLLM ties stored routes to the KV block that they made, and returns them per request.
"""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import AuxOutputWorkerConnector, PendingAuxOutput
from vllm.distributed.parallel_state import get_tp_group
from vllm.exceptions import GenerationError
from vllm.outputs import CompletionOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from prime_rl.errors import UserError
from prime_rl.inference.patches.patching import Patch
from prime_rl.inference.patches.route_cache import RouteCache, StepRoutes
from prime_rl.inference.patches.settings import wants_routes
from prime_rl.transport.wire import MISSING_ROUTES

_first_rows: WeakKeyDictionary[RequestState, int] = WeakKeyDictionary()  # of the requests that ask for routes


def _verify_config(original: Callable[..., None], self: VllmConfig) -> None:
    if self.model_config is not None:
        if not self.model_config.is_moe:
            raise UserError(f"{self.model_config.architecture} is not a mixture of experts, so it has no routes.")
        if not self.aux_output_config.enabled:
            raise UserError("PRIME_RL_ROUTED_EXPERTS needs vLLM's --enable-return-routed-experts.")
        if not self.cache_config.enable_prefix_caching:
            raise UserError("vLLM captures routes only with prefix caching. Set inference.vllm.enable_prefix_caching.")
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


_WORKER = "vllm.distributed.aux_output_connector.worker:AuxOutputWorkerConnector"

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
    fingerprints={
        "vllm.config.vllm:VllmConfig._verify_aux_output_compatibility": "ba2026b4",
        "vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features": "0a92dd35",
        "vllm.distributed.aux_output_connector.worker": "79e5f002",
        "vllm.distributed.aux_output_connector.worker:AuxOutputWorkerConnector.initialize_output_storage": "31b369af",
        "vllm.distributed.aux_output_connector.worker:AuxOutputWorkerConnector.prepare_output": "066b0564",
        "vllm.distributed.aux_output_connector.worker:AuxOutputWorkerConnector.process_output": "cf508389",
        "vllm.model_executor.layers.fused_moe.routed_experts_capturer": "ed6e3ac5",
        "vllm.v1.core.sched.scheduler": "8a16b4f3",
        "vllm.v1.core.sched.scheduler:Scheduler.__init__": "a52a1c71",
        "vllm.v1.core.sched.scheduler:Scheduler.update_from_output": "053aa5e2",
        "vllm.v1.engine.output_processor:OutputProcessor.add_request": "9dcc2c6b",
        "vllm.v1.engine.output_processor:RequestState._new_completion_output": "dec8c811",
        "vllm.v1.engine.output_processor:RequestOutputCollector.put": "3390ffb9",
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs": "3eb86f0d",
    },
)
