"""vLLM's GPU samplers with the capture patches, on a GPU or under Triton's interpreter. `test_capture.py` runs this."""

import os
from dataclasses import replace
from types import SimpleNamespace

if os.environ.get("TRITON_INTERPRET") == "1":
    import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's own stand-ins for streams, events and pinned memory.

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.states import RequestState

from prime_rl.inference.patches import SparseSamplingMaskTensors, apply_shared_vllm_patches, capture_kernel
from prime_rl.inference.patches.bitset_capture import BitsetSamplingMaskTensors
from prime_rl.inference.patches.mask_logprobs import SCORED_ID
from prime_rl.masks import TailDraws
from tests.tail_checks import assert_drawn_from, assert_frequencies, tail_of
from tests.unit.patches.steps import VOCAB_SIZE, assert_float16_of, by_request, random_step

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
REQUESTS = [
    SamplingParams(temperature=0),
    SamplingParams(top_k=8),
    SamplingParams(),
    SamplingParams(top_k=400, extra_args={"sampling_mask": "none"}),
    SamplingParams(top_k=4, temperature=0.7),
]


@pytest.fixture
def launches(monkeypatch):
    """The grid of each launch of our kernel."""
    grids, run = [], capture_kernel.capture_kernel.run
    spy = lambda *args, grid, **kwargs: grids.append(grid) or run(*args, grid=grid, **kwargs)  # noqa: E731
    monkeypatch.setattr(capture_kernel.capture_kernel, "run", spy)
    return grids


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows_per_request", [1, 3])
@pytest.mark.parametrize(
    ("tensors", "top_k"),
    [
        (SparseSamplingMaskTensors, 1),
        (SparseSamplingMaskTensors, 512),
        (BitsetSamplingMaskTensors, 512),
        (SamplingMaskTensors, 512),
    ],
)
def test_kernels_capture_exactly_the_finite_logits(launches, tensors, top_k, dtype, rows_per_request):
    step = random_step(top_k + rows_per_request, dtype, rows_per_request, DEVICE)
    assert step.read(step.capture(tensors, top_k)) == step.expected()
    assert len(launches) == (tensors is not SamplingMaskTensors)


def test_the_kernel_fills_the_tensors_as_vllms_own_does():
    step = random_step(0, rows_per_request=3, device=DEVICE)
    step.assert_reads_as(step.capture(SparseSamplingMaskTensors, 1024), step.capture(SamplingMaskTensors, 1024))


@pytest.mark.parametrize(("top_k", "dtype", "rows_per_request"), [(2048, torch.float32, 1), (16, torch.bfloat16, 3)])
def test_the_kernel_gives_each_id_of_a_narrow_or_wide_mask_its_logprob(top_k, dtype, rows_per_request):
    step = random_step(top_k, dtype, rows_per_request, DEVICE)
    captured = step.capture(SparseSamplingMaskTensors, top_k).with_logprobs(step.logits, step.cu_num_logits)
    step.assert_has_logprobs(captured)


@pytest.fixture(params=["sparse", "bitset"])
def sampler(request, monkeypatch):
    monkeypatch.setenv("PRIME_RL_MASK_PATH", request.param)
    apply_shared_vllm_patches()
    # vLLM's PyTorch top-k keeps ties, and so makes a row overflow.
    monkeypatch.setattr(topk_topp_sampler, "HAS_TRITON", False)
    device = torch.device(DEVICE)
    states = RequestState(len(REQUESTS), 16, 16, 1, VOCAB_SIZE, device)
    config = SimpleNamespace(reasoning_config=None, speculative_config=None)
    sampler = Sampler(
        config, len(REQUESTS), VOCAB_SIZE, device, states, "processed_logprobs", return_sampling_mask=True
    )
    for slot, params in enumerate(REQUESTS):
        sampler.add_request(slot, SamplingParams(top_k=300))  # The slot's earlier request must leave no trace.
        sampler.add_request(slot, params)
    sampler.apply_staged_writes()
    return sampler


def batch_and_logits(logits_per_request):
    """The requests in another order than their slots', and logits whose ten best are tied in the last row."""
    rows = len(REQUESTS) * logits_per_request
    batch = InputBatch.make_dummy(len(REQUESTS), rows, InputBuffers(len(REQUESTS), rows, torch.device(DEVICE)))
    slots, cu_num_logits = np.array([1, 0, 3, 2, 4]), np.arange(0, rows + 1, logits_per_request, dtype=np.int32)
    on_device = lambda array: torch.from_numpy(array).to(DEVICE)  # noqa: E731
    batch = replace(
        batch,
        idx_mapping_np=slots,
        idx_mapping=on_device(slots),
        expanded_idx_mapping=on_device(slots.repeat(logits_per_request)),
        expanded_local_pos=on_device(np.arange(rows, dtype=np.int32) % logits_per_request),
        positions=on_device(np.arange(rows)),
        logits_indices=on_device(np.arange(rows)),
        cu_num_logits_np=cu_num_logits,
        cu_num_logits=on_device(cu_num_logits),
    )
    logits = torch.randn(rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    logits[-1, 100:110] = 9
    return batch, logits.to(DEVICE)


def through_async_output(batch, sampled):
    result = ModelRunnerOutput(req_ids=batch.req_ids)
    streams = torch.accelerator.current_stream(), torch.Stream(DEVICE)
    result = AsyncOutput(result, sampled, sampled.num_sampled, *streams, False, None).get_output()
    return result.sampled_token_ids, by_request(result.sampling_masks, list(map(len, result.sampled_token_ids)))


def best(row, k):
    return (row >= row.topk(k).values[-1]).nonzero().flatten().tolist()


def test_each_request_gets_its_own_mask_or_none(sampler, launches):
    batch, logits = batch_and_logits(1)
    sampled = sampler(logits.clone(), batch)
    tokens, masks = through_async_output(batch, sampled)

    assert launches == [(len(REQUESTS),)]
    assert masks == [[best(logits[0], 8)], [[]], [[]], [[]], [list(range(100, 110))]]
    assert tokens[0][0] in masks[0][0] and tokens[4][0] in masks[4][0]
    if isinstance(sampled.sampling_mask_tensors, SparseSamplingMaskTensors):
        assert sampled.sampling_mask_tensors.token_ids.shape[1] == 8


@pytest.fixture
def verifier(sampler, monkeypatch):
    monkeypatch.setattr(rejection_sampler, "get_max_chunk_logits", lambda vocab_size: 4)
    config = SimpleNamespace(
        num_speculative_tokens=1,
        enable_adaptive_verification=False,
        rejection_sample_method="standard",
        fly_entropy_threshold=0.0,
        fly_entropy_top_k=1,
    )
    return rejection_sampler.RejectionSampler(sampler, config, torch.device(DEVICE))


def test_speculative_decoding_in_chunks_gives_a_mask_for_each_accepted_token(verifier, launches):
    batch, logits = batch_and_logits(2)
    logits[8, 7] = 50
    batch.input_ids[:] = 7  # The last request all but surely accepts this draft, and the first cannot.
    sampled = verifier(logits.clone(), batch)
    tokens, masks = through_async_output(batch, sampled)

    assert launches == [(4,), (4,), (2,)]
    assert masks[0] == [best(logits[0], 8)]
    assert masks[1:4] == [[[]] * len(row) for row in tokens[1:4]]
    assert masks[4] == [best(logits[8], 4), list(range(100, 110))]


@pytest.mark.parametrize("sampler", ["sparse"], indirect=True)
def test_each_accepted_draft_has_its_own_widened_mask_and_logprobs(sampler, verifier):
    batch, logits = batch_and_logits(2)
    logits[2::2, 7], batch.input_ids[:] = 50, 7  # a draft that all but the first request accept
    extra_args = {"min_tokens_to_keep": 12, "mask_logprobs": True}
    for slot in batch.idx_mapping_np:
        sampler.add_request(slot, SamplingParams(top_k=2, logprobs=0, extra_args=extra_args))
    sampler.apply_staged_writes()
    sampled = verifier(logits.clone(), batch)
    tokens, masks = through_async_output(batch, sampled)
    rows = [logits[2 * request + at] for request, own in enumerate(tokens) for at in range(len(own))]
    assert len(rows) == 9 and [mask for own in masks for mask in own] == [best(row, 12) for row in rows]
    exact = torch.cat([row[best(row, 12)].double().cpu().log_softmax(0) for row in rows])
    masks = sampled.sampling_mask_tensors.tolists(sampled.num_sampled.cpu().numpy())
    assert_float16_of(masks.token_ids.view(SCORED_ID)["logprob"], exact)


@pytest.mark.parametrize("sampler", ["sparse"], indirect=True)
def test_min_tokens_to_keep_widens_the_mask_its_logprobs_and_the_tokens_logprob_alike(sampler):
    batch, logits = batch_and_logits(1)
    cases = [({"top_p": 1e-4}, 3, 3), ({"min_p": 1.0}, 2, 2), ({"top_k": 6}, 2, 6), ({"top_p": 1e-4}, 1, 1)]
    cases.append(({"top_k": 4}, 12, 12))  # its ten best are tied
    for slot, (truncation, least, _) in zip(batch.idx_mapping_np, cases, strict=True):
        extra_args = {"min_tokens_to_keep": least, "mask_logprobs": least == 3}
        sampler.add_request(slot, SamplingParams(temperature=0.5, logprobs=0, extra_args=extra_args, **truncation))
    sampler.apply_staged_writes()
    sampled = sampler(logits.clone(), batch)
    tokens, masks = through_async_output(batch, sampled)

    assert masks == [[best(row, size)] for row, (_, _, size) in zip(logits, cases, strict=True)]
    exact = [(row[mask].double().cpu() / 0.5).log_softmax(0) for row, (mask,) in zip(logits, masks, strict=True)]
    assert_float16_of(sampled.sampling_mask_tensors.tolists().token_ids.view(SCORED_ID)["logprob"], torch.cat(exact))
    own = [row[mask.index(token)].item() for row, (mask,), (token,) in zip(exact, masks, tokens, strict=True)]
    assert sampled.logprobs_tensors.logprobs[:, 0].tolist() == pytest.approx(own, abs=1e-5)


@pytest.mark.parametrize("sampler", ["sparse"], indirect=True)
@pytest.mark.parametrize("logits_per_request", [1, 2])
def test_tail_draws_come_from_what_truncation_alone_removed_and_leave_the_tokens(sampler, verifier, logits_per_request):
    batch, logits = batch_and_logits(logits_per_request)
    logits[-2, 7], batch.input_ids[:] = 50, 7  # a draft that the last request accepts
    cases = [
        ({"top_k": 3, "allowed_token_ids": [5, 6, 7, 8, 4200]}, 6, 1),
        ({"top_k": 3, "allowed_token_ids": [5, 6]}, 2, 1),  # which leaves no tail
        ({"top_k": 3}, 0, 1),
        ({"min_p": 0.1}, 3, 1),
        ({"top_p": 0.5}, 4, 12),
    ]

    def run(with_draws):
        for slot, (truncation, draws, least) in zip(batch.idx_mapping_np, cases, strict=True):
            asked = {"tail_samples": draws * with_draws, "min_tokens_to_keep": least, "mask_logprobs": least > 1}
            sampler.add_request(slot, SamplingParams(temperature=0.5, seed=int(slot), extra_args=asked, **truncation))
        sampler.apply_staged_writes()
        return through_async_output(batch, (sampler if logits_per_request == 1 else verifier)(logits.clone(), batch))

    (tokens, masks), (tokens_beside_draws, rows) = run(False), run(True)
    assert tokens == tokens_beside_draws and len(tokens[4]) == logits_per_request
    for request, (truncation, draws, _) in enumerate(cases):
        for slot, (mask, row) in enumerate(zip(masks[request], rows[request], strict=True)):
            assert row[: len(mask)] == mask and len(row) == len(mask) + 2 * draws
            ids, logprobs = TailDraws.from_words(np.int32([row[len(mask) :]]))
            banned = set(range(VOCAB_SIZE)) - set(truncation.get("allowed_token_ids", range(VOCAB_SIZE)))
            if request == 1:
                assert ids.tolist() == [[5, 5]] and np.isneginf(logprobs).all()
            else:
                tail = tail_of(logits[request * logits_per_request + slot] / 0.5, [*mask, *banned])
                assert_drawn_from(tail, ids, logprobs, 1e-4)


def test_the_kernels_draws_follow_the_softmax_even_where_the_tail_underflows():
    rows, logits = 6, torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) - 500
    logits[[3, 900, 4095, 4096, 4202]] += torch.tensor([7.0, 8, 6, 8, 7])  # in both of the kernel's blocks
    logits[:2] = 0
    truncated, places = logits.masked_fill(logits < 0, -torch.inf), torch.arange(rows + 1, device=DEVICE)
    logits, truncated = (each.repeat(rows, 1).to(DEVICE) for each in (logits, truncated))
    captured = SparseSamplingMaskTensors.from_logits(truncated, places, torch.ones_like(places[1:]), 2)
    captured = captured.with_tails(truncated, places, np.full(rows, 64), 64, logits, places[1:] // 2, places[1:] % 2)
    tail, ids = tail_of(logits[0], [0, 1]), captured.tail_ids.cpu().numpy()
    assert_drawn_from(tail, ids, captured.tail_logprobs.cpu().numpy(), 1e-4)
    assert_frequencies(tail, ids)
    assert len({tuple(row) for row in ids}) == rows
