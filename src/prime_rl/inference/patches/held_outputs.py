"""Send a request's tokens from the engine to the API process in runs, if it is not streamed and allows a delay.

Replaces: what the engine's output thread takes from its queue, which is a message for every step.
Why: the API process decodes a mask for each token and updates its logprobs and metrics at each step, though it has
nothing to send until the request ends. A run of tokens costs it little more than one. vLLM knows runs from
speculative decoding.
Delete when: vLLM's engine sends the outputs of an unstreamed request less often.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import accumulate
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
Scored = tuple[EngineCoreOutput, LogprobsLists | None]  # with its rows of its step's logprobs


def _all_but(struct: Any, *names: str) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*(name for name in struct.__struct_fields__ if name not in names))


_news_of_output = _all_but(EngineCoreOutput, "request_id", "new_token_ids", "new_sampling_mask", "routed_experts")
_news_of_step = _all_but(
    EngineCoreOutputs, "engine_index", "outputs", "packed_logprobs", "scheduler_stats", "timestamp", "weight_version"
)
_PLAIN_OUTPUT, _PLAIN_STEP = _news_of_output(EngineCoreOutput("", [])), _news_of_step(EngineCoreOutputs())


class OutputHolder:
    """Between the engine's queue and its output thread. Each token keeps its place and its weights' version."""

    def __init__(self, take: Callable[..., Any], hold_s_of: Callable[[str], float]) -> None:
        self._take, self._hold_s_of = take, hold_s_of
        self._ready: deque[Any] = deque()
        self._runs: dict[str, list[Scored]] = {}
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
        self._latest, outputs = (client, step), step.outputs
        if self._runs or any(self._hold_s_of(output.request_id) for output in outputs):
            _fill(step, [due for at, output in enumerate(outputs) for due in self._hold((output, _rows(step, at)))])
        has_news = self._stats_have_news(step.scheduler_stats) or step.outputs or _news_of_step(step) != _PLAIN_STEP
        if has_news or not self._runs:
            self._ready.append(self._latest)
        self._steps += 1
        self._bytes += sum(each.new_sampling_mask.token_ids.nbytes for each in outputs if each.new_sampling_mask)
        if not self._runs or self._steps >= MAX_STEPS or self._bytes >= MAX_MASK_BYTES or time.monotonic() >= self._due:
            self._release()

    def _hold(self, new: Scored) -> list[Scored]:
        """Hold it if that is allowed. Returns what has to be sent now."""
        name, is_plain = new[0].request_id, _is_one_token(new[0])
        if (run := self._runs.get(name)) and is_plain and _layout(*new) == _layout(*run[0]):
            run.append(new)
            return []
        ended = [_joined(self._runs.pop(name))] if run else []
        if not (is_plain and (limit_s := self._hold_s_of(name))):
            return [*ended, new]
        self._runs[name], self._due = [new], min(self._due, time.monotonic() + limit_s)
        return ended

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
                scheduler_stats=latest.scheduler_stats and _without_counters(latest.scheduler_stats),
                timestamp=latest.timestamp,
                weight_version=latest.weight_version,
            )
            _fill(step, [_joined(run) for run in self._runs.values()])
            self._ready.append((client, step))
        self._runs, self._due, self._steps, self._bytes = {}, math.inf, 0, 0


def _without_counters(stats: SchedulerStats) -> SchedulerStats:
    return SchedulerStats(**{name: getattr(stats, name) for name in (*_GAUGES, "kv_cache_usage")})


def _is_one_token(output: EngineCoreOutput) -> bool:
    """And nothing else, such as an end, an error or the events of a first token."""
    return len(output.new_token_ids) == 1 and _news_of_output(output) == _PLAIN_OUTPUT


def _rows(step: EngineCoreOutputs, at: int) -> LogprobsLists | None:
    rows = step.packed_logprobs and step.packed_logprobs.slice_request(at)
    return rows if rows and len(rows.logprobs) else None


def _fill(step: EngineCoreOutputs, outputs: list[Scored]) -> None:
    step.outputs, step.packed_logprobs = [output for output, _ in outputs], _stacked([rows for _, rows in outputs])


def _stacked(parts: list[LogprobsLists | None]) -> LogprobsLists | None:
    """A request reads only as many columns as it asked for, so the narrower rows of another step can be padded."""
    if not (given := [rows[:3] for rows in parts if rows]):
        return None
    ids, logprobs, ranks = zip(*given, strict=True)
    if len(widths := {each.shape[1] for each in ids}) > 1:
        padding = [((0, 0), (0, max(widths) - each.shape[1])) for each in ids]
        ids, logprobs = (tuple(map(np.pad, arrays, padding)) for arrays in (ids, logprobs))
    starts = accumulate((len(rows.logprobs) if rows else 0 for rows in parts[:-1]), initial=0)
    return LogprobsLists(*map(np.concatenate, (ids, logprobs, ranks)), list(starts))


def _layout(output: EngineCoreOutput, logprobs: LogprobsLists | None) -> tuple[Any, ...]:
    """Other requests of the same step can put logprobs among its mask's ids."""
    mask = output.new_sampling_mask
    return logprobs is None, mask and mask.token_ids.itemsize, output.routed_experts is None


def _joined(run: list[Scored]) -> Scored:
    outputs = [output for output, _ in run]
    joined = EngineCoreOutput(outputs[0].request_id, [output.new_token_ids[0] for output in outputs])
    if masks := [output.new_sampling_mask.token_ids for output in outputs if output.new_sampling_mask]:
        joined.new_sampling_mask = SamplingMaskLists(np.concatenate(masks), np.cumsum([0, *map(len, masks)]))
    if routes := [output.routed_experts for output in outputs if output.routed_experts is not None]:
        joined.routed_experts = np.concatenate(routes)
    return joined, _stacked([logprobs for _, logprobs in run])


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
    relies_on=[
        "vllm.v1.engine.logprobs:LogprobsProcessor",
        "vllm.v1.outputs:LogprobsLists",
        "vllm.v1.engine.core:EngineCoreProc.__init__",
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
        "vllm.v1.metrics.stats:IterationStats.update_from_output",
        "vllm.v1.metrics.stats:SchedulerStats",
        "vllm.v1.outputs:SamplingMaskLists.slice_request",
    ],
)
