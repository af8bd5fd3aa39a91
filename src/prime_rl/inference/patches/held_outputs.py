"""Send a request's tokens from the engine to the API process in runs, if it is not streamed and allows a delay.

Replaces: what the engine's output thread takes from its queue, which is a message for every step.
Why: the API process decodes four arrays for each token and updates its metrics at each step, though it has nothing to
send until the request ends. A run of tokens costs it little more than one. vLLM knows runs from speculative decoding.
Delete when: vLLM's engine sends the outputs of an unstreamed request less often.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from queue import Empty
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists

from prime_rl.inference.patches.patching import Patch
from prime_rl.inference.patches.settings import hold_s

MAX_STEPS = 128
MAX_MASK_BYTES = 16 << 20
"""Of all the masks since the last release. One that is held keeps the others of its step alive."""

_GAUGES = ("num_running_reqs", "num_waiting_reqs", "num_skipped_waiting_reqs", "num_kv_fetch_reqs_by_stage")

Message = tuple[int, EngineCoreOutputs]  # with the number of the API process that it is for


def _all_but(struct: Any, *names: str) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*(name for name in struct.__struct_fields__ if name not in names))


_news_of_output = _all_but(
    EngineCoreOutput, "request_id", "new_token_ids", "new_logprobs", "new_sampling_mask", "routed_experts"
)
_news_of_step = _all_but(EngineCoreOutputs, "engine_index", "outputs", "scheduler_stats", "timestamp", "weight_version")
_PLAIN_OUTPUT, _PLAIN_STEP = _news_of_output(EngineCoreOutput("", [])), _news_of_step(EngineCoreOutputs())


class OutputHolder:
    """Between the engine's queue and its output thread. Each token keeps its place and its weights' version."""

    def __init__(self, take: Callable[..., Any], hold_s_of: Callable[[str], float]) -> None:
        self._take, self._hold_s_of = take, hold_s_of
        self._ready: deque[Any] = deque()
        self._runs: dict[str, list[EngineCoreOutput]] = {}
        self._latest: Message = 0, EngineCoreOutputs()  # the latest step
        self._gauges: tuple[Any, ...] = ()  # as last sent
        self._due, self._steps, self._bytes = math.inf, 0, 0

    def get(self) -> Any:
        while not self._ready:
            try:
                message = self._take(timeout=max(self._due - time.monotonic(), 0) if self._runs else None)
            except Empty:
                self._release()
                continue
            if isinstance(message, tuple) and message[0] >= 0:  # not the engine's death, or for vLLM's coordinator
                self._add(*message)
            else:
                self._ready.append(message)
        return self._ready.popleft()

    def _add(self, client: int, step: EngineCoreOutputs) -> None:
        if (client, step.weight_version) != (self._latest[0], self._latest[1].weight_version):
            self._release()
        self._latest, outputs, step.outputs = (client, step), step.outputs, []
        for output in outputs:
            run = self._runs.get(output.request_id)
            if run and _is_one_token(output) and _layout(output) == _layout(run[0]):
                run.append(output)
                continue
            if run:
                step.outputs.append(_joined(self._runs.pop(output.request_id)))
            if (limit_s := self._hold_s_of(output.request_id)) and _is_one_token(output):
                self._runs[output.request_id] = [output]
                self._due = min(self._due, time.monotonic() + limit_s)
            else:
                step.outputs.append(output)
        has_news = self._stats_have_news(step.scheduler_stats) or step.outputs or _news_of_step(step) != _PLAIN_STEP
        if has_news or not self._runs:
            self._ready.append(self._latest)
        self._steps += 1
        self._bytes += sum(each.new_sampling_mask.token_ids.nbytes for each in outputs if each.new_sampling_mask)
        if not self._runs or self._steps >= MAX_STEPS or self._bytes >= MAX_MASK_BYTES or time.monotonic() >= self._due:
            self._release()

    def _stats_have_news(self, stats: SchedulerStats | None) -> bool:
        """A step's counters must all arrive. Its gauges need to only when they change, and the cache's use can wait."""
        if stats is None:
            return False
        before, self._gauges = self._gauges, attrgetter(*_GAUGES)(stats)
        return self._gauges != before or stats != _without_counters(stats)

    def _release(self) -> None:
        client, latest = self._latest
        if self._runs:
            step = EngineCoreOutputs(
                outputs=[_joined(run) for run in self._runs.values()],
                scheduler_stats=latest.scheduler_stats and _without_counters(latest.scheduler_stats),
                timestamp=latest.timestamp,
                weight_version=latest.weight_version,
            )
            self._ready.append((client, step))
        self._runs, self._due, self._steps, self._bytes = {}, math.inf, 0, 0


def _without_counters(stats: SchedulerStats) -> SchedulerStats:
    return SchedulerStats(**{name: getattr(stats, name) for name in (*_GAUGES, "kv_cache_usage")})


def _is_one_token(output: EngineCoreOutput) -> bool:
    """And nothing else, such as an end, an error or the events of a first token."""
    return len(output.new_token_ids) == 1 and _news_of_output(output) == _PLAIN_OUTPUT


def _layout(output: EngineCoreOutput) -> tuple[Any, ...]:
    """Other requests of the same step can widen its logprobs, or put logprobs among its mask's ids."""
    logprobs, mask = output.new_logprobs, output.new_sampling_mask
    return logprobs and logprobs.logprobs.shape, mask and mask.token_ids.itemsize, output.routed_experts is None


def _joined(run: list[EngineCoreOutput]) -> EngineCoreOutput:
    joined = EngineCoreOutput(run[0].request_id, [output.new_token_ids[0] for output in run])
    if logprobs := [output.new_logprobs[:3] for output in run if output.new_logprobs]:
        joined.new_logprobs = LogprobsLists(*map(np.concatenate, zip(*logprobs, strict=True)))
    if masks := [output.new_sampling_mask.token_ids for output in run if output.new_sampling_mask]:
        joined.new_sampling_mask = SamplingMaskLists(np.concatenate(masks), np.cumsum([0, *map(len, masks)]))
    if routes := [output.routed_experts for output in run if output.routed_experts is not None]:
        joined.routed_experts = np.concatenate(routes)
    return joined


def _process_output_sockets(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    def hold_s_of(request_id: str) -> float:
        request = self.scheduler.requests.get(request_id)  # None once it has ended
        return hold_s(request.sampling_params) if request and request.sampling_params and not request.resumable else 0

    self.output_queue.get = OutputHolder(self.output_queue.get, hold_s_of).get
    original(self, *args, **kwargs)


_OUTPUT_THREAD = "vllm.v1.engine.core:EngineCoreProc.process_output_sockets"

PATCH = Patch(
    name="held_outputs",
    marker="_prime_rl_holds_outputs",
    wrappers={_OUTPUT_THREAD: _process_output_sockets},
    fingerprints={
        _OUTPUT_THREAD: "507829be",
        "vllm.v1.engine.core:EngineCoreProc.__init__": "7d388a36",
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs": "3eb86f0d",
        "vllm.v1.metrics.stats:IterationStats.update_from_output": "7b2644d4",
        "vllm.v1.metrics.stats:SchedulerStats": "a288e68e",
        "vllm.v1.outputs:SamplingMaskLists.slice_request": "25f0a40d",
    },
)
