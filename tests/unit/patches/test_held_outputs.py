"""Scripted engine steps through the holder, and then through vLLM's own output processor and statistics."""

import copy
from collections import deque
from queue import Empty

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind as Kind
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason, UtilityOutput
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.metrics.stats import IterationStats, SchedulerStats
from vllm.v1.outputs import LogprobsLists, SamplingMaskLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from prime_rl.inference.patches import apply_shared_vllm_patches, held_outputs
from prime_rl.inference.patches.held_outputs import MAX_STEPS, OutputHolder
from prime_rl.inference.patches.mask_logprobs import scored_ids
from prime_rl.inference.patches.packed_masks import VOCAB_SIZE_KEY
from prime_rl.inference.patches.settings import hold_s

HOLD_S = {"a": 1e6, "b": 1e6, "c": 1e6, "eager": 0}


def output(name, token, *, scored=False, ids=3, **fields):
    mask = np.arange(token, token + ids, dtype=np.int32)
    masks = SamplingMaskLists(scored_ids(mask, -mask) if scored else mask)
    return EngineCoreOutput(name, [token], new_sampling_mask=masks, **fields)


def step(*outputs, version="0", timestamp=1.0, top=0, **stats):
    message = EngineCoreOutputs(0, list(outputs), SchedulerStats(**stats), timestamp, weight_version=version)
    if scored := [(at, at, 1) for at, each in enumerate(outputs) if each.new_token_ids]:
        columns = np.array([sum(each.new_token_ids) for each in outputs])[:, None] + np.arange(1 + top)
        logprobs = LogprobsLists(columns, -columns.astype(np.float32), np.ones(len(outputs), int))
        message.packed_logprobs = logprobs.gather_requests(scored, len(outputs))
    return 0, message


def sent(messages, limits=HOLD_S):
    """What the output thread gets. When the engine has no more to say, each wait with a limit runs out."""
    waiting, got = deque(map(copy.deepcopy, messages)), []

    def take(timeout):
        if waiting:
            return waiting.popleft()
        raise EOFError if timeout is None else Empty

    holder = OutputHolder(take, limits.__getitem__)
    with pytest.raises(EOFError):
        while True:
            got.append(holder.get())
    return got


def runs(messages):
    return [[len(each.new_token_ids) for each in message.outputs] for _, message in messages]


def random_steps(seed):
    """With weight updates, preemptions, neighbours that change the arrays, and an abort that has no token."""
    rng, ends, steps, version = np.random.default_rng(seed), {"a": 290, "b": 7, "c": 150, "eager": 40}, [], 0
    for at in range(300):
        version += rng.random() < 0.01
        top, scored = 2 * (rng.random() < 0.03), rng.random() < 0.03
        outputs = [
            output(name, int(rng.integers(900)), ids=int(rng.integers(1, 9)), scored=scored)
            for name, end in ends.items()
            if at == end or (at < end and rng.random() < 0.95)
        ]
        for each in outputs:
            each.routed_experts = rng.integers(8, size=(1, 2, 2)) if each.request_id == "a" else None
            if at == ends[each.request_id]:
                each.finish_reason = FinishReason.STOP
                if each.request_id == "c":
                    outputs[outputs.index(each)] = EngineCoreOutput("c", [], finish_reason=FinishReason.ABORT)
        running, preempted = sum(at < end for end in ends.values()), int(rng.random() < 0.02)
        stats = {"num_running_reqs": running, "num_preempted_reqs": preempted, "kv_cache_usage": running and at / 300}
        steps.append(step(*outputs, version=str(version), timestamp=1.0 + at, top=top, **stats))
    return steps


def as_the_api_process_sees(messages):
    processor, stats, results = OutputProcessor(None, collect_stats=True), IterationStats(), {}
    for name in HOLD_S:
        params = SamplingParams(top_k=9, logprobs=0, output_kind=Kind.FINAL_ONLY, extra_args={VOCAB_SIZE_KEY: 1000})
        request = EngineCoreRequest(name, [10], None, params, None, 0.0, None, None, None)
        request.external_req_id = name
        processor.add_request(request, None)
    for _, message in messages:
        message = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(message))
        done = processor.process_outputs(
            message.outputs, message.timestamp, stats, message.weight_version, message.packed_logprobs
        )
        for result in done.request_outputs:
            (own,) = result.outputs
            routes = None if own.routed_experts is None else own.routed_experts.tolist()
            said = own.token_ids, own.logprobs, own.sampling_mask.token_ids, own.weight_versions, own.finish_reason
            results[result.request_id] = *said, routes
    assert results.keys() == HOLD_S.keys()
    preemptions = sum(message.scheduler_stats.num_preempted_reqs for _, message in messages)
    return results, stats.num_generation_tokens, preemptions, messages[-1][1].scheduler_stats


@pytest.mark.parametrize("seed", range(5))
def test_holding_changes_no_reply_and_no_counter(seed):
    apply_shared_vllm_patches()
    steps = random_steps(seed)
    held = sent(steps)
    assert as_the_api_process_sees(held) == as_the_api_process_sees(steps)
    assert len(held) < len(steps) / 2


def test_with_no_request_that_allows_it_every_message_passes_as_it_is():
    steps = [*random_steps(0), (-1, EngineCoreOutputs()), b"the engine's death"]
    encode = lambda messages: [list(map(bytes, MsgpackEncoder().encode(each))) for each in messages]  # noqa: E731
    assert encode(sent(steps, dict.fromkeys(HOLD_S, 0))) == encode(steps)


def test_a_run_ends_at_the_limit_on_steps_bytes_or_time(monkeypatch):
    steps = [step(output("a", 1, ids=100))] * (MAX_STEPS + 5)
    assert runs(sent(steps)) == [[], [MAX_STEPS], [5]]  # the first message has the gauges
    monkeypatch.setattr(held_outputs, "MAX_MASK_BYTES", 1000)
    assert runs(sent(steps[:7])) == [[], [3], [3], [1]]
    assert runs(sent(steps[:3], {"a": 1e-9})) == [[], [1], [1], [1]]


def test_an_end_is_sent_at_once_and_its_neighbours_stay_held():
    both = step(output("a", 1), output("b", 1))
    last = step(output("a", 1, finish_reason=FinishReason.STOP), output("b", 1))
    assert runs(sent([both, both, last, step(output("b", 1))])) == [[], [2, 1], [4]]


def test_all_that_was_sampled_comes_before_the_answer_to_a_call():
    answer = 0, EngineCoreOutputs(utility_output=UtilityOutput(7))
    got = sent([step(output("a", 1))] * 2 + [answer])
    assert (runs(got), got[-1][1].utility_output.call_id) == ([[], [2], []], 7)


def test_the_gauges_end_at_zero_after_a_client_has_hung_up():
    got = sent([step(output("a", 1), num_running_reqs=1), step(num_running_reqs=0)])
    assert [message.scheduler_stats.num_running_reqs for _, message in got] == [1, 0, 0]


@pytest.mark.parametrize(
    ("asked", "params", "expected"),
    [(2, {}, 2), (2, {"stop": "."}, 0), (2, {"output_kind": Kind.DELTA}, 0), ("2", {}, 0), (float("nan"), {}, 0)],
)
def test_only_a_request_that_nobody_reads_along_with_is_held(asked, params, expected):
    assert (
        hold_s(SamplingParams(**{"output_kind": Kind.FINAL_ONLY, **params}, extra_args={"hold_s": asked})) == expected
    )
