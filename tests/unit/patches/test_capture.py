import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from vllm.v1.worker.cpu.sampler import CPUSamplingMaskTensors
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

from prime_rl.inference.patches import SparseSamplingMaskTensors, mask_tensors, monkey_patch_bounded_sampling_mask
from prime_rl.inference.patches.bitset_capture import BitsetSamplingMaskTensors
from tests.unit.patches.steps import VOCAB_SIZE, Step, random_step

MASK_PATHS = {"sparse": SparseSamplingMaskTensors, "stock": CPUSamplingMaskTensors, "bitset": BitsetSamplingMaskTensors}


@pytest.mark.parametrize("path", MASK_PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows_per_request", [1, 3])
def test_every_mask_path_captures_exactly_the_finite_logits(path, dtype, rows_per_request):
    for seed, top_k in enumerate([1, 16, 511, 512, 513, 2048, VOCAB_SIZE]):
        step = random_step(seed, dtype, rows_per_request)
        assert step.read(step.capture(MASK_PATHS[path], top_k).to_cpu_nonblocking()) == step.expected()


@pytest.mark.parametrize("tensors", [SparseSamplingMaskTensors, BitsetSamplingMaskTensors])
@pytest.mark.parametrize("rows_per_request", [1, 3])
def test_joined_chunks_keep_their_masks_in_order(tensors, rows_per_request):
    steps = [random_step(seed, rows_per_request=rows_per_request) for seed in range(3)]
    whole = Step(None, None, torch.cat([step.num_sampled for step in steps]), rows_per_request)
    joined = tensors.cat([step.capture(tensors, 512) for step in steps])
    assert whole.read(joined) == [masks for step in steps for masks in step.expected()]


@pytest.mark.parametrize("path", MASK_PATHS)
def test_tokens_discarded_after_capture_do_not_shift_the_other_masks(path):
    """Speculative decoding captures first, and then discards the tokens of unfinished prefills."""
    step = random_step(0, rows_per_request=3)
    captured = step.capture(MASK_PATHS[path], 512)
    step.num_sampled[::2] = 0
    assert step.read(captured) == step.expected()


@pytest.mark.parametrize("rows_per_request", [1, 3])
@pytest.mark.parametrize("top_k", [1, 16, 512, 2048])
def test_each_id_of_a_narrow_or_wide_mask_gets_its_logprob(top_k, rows_per_request):
    step = random_step(top_k, torch.bfloat16, rows_per_request)
    captured = step.capture(SparseSamplingMaskTensors, top_k).with_logprobs(step.logits, step.cu_num_logits)
    if rows_per_request > 1:
        step.num_sampled[::3] = 0  # discarded after capture
    step.assert_has_logprobs(SparseSamplingMaskTensors.cat([captured]))


@pytest.mark.parametrize("rows_per_request", [1, 3])
@pytest.mark.parametrize("top_k", [3, 1024, VOCAB_SIZE])
def test_the_tensors_read_as_vllms_own_and_hold_nothing_uninitialised(top_k, rows_per_request):
    step = random_step(top_k, rows_per_request=rows_per_request)
    step.assert_reads_as(step.capture(SparseSamplingMaskTensors, top_k), step.capture(CPUSamplingMaskTensors, top_k))


def test_chunks_of_different_widths_are_not_joined():
    with pytest.raises(ValueError, match="width"):
        SparseSamplingMaskTensors.cat([random_step(0).capture(SparseSamplingMaskTensors, k) for k in (8, 16)])


def test_only_the_bitsets_of_overflowing_rows_are_fetched(monkeypatch):
    fetched, fetch = [], mask_tensors._fetch
    monkeypatch.setattr(mask_tensors, "_fetch", lambda bitsets, rows: fetched.extend(rows) or fetch(bitsets, rows))
    step = random_step(0)
    step.read(step.capture(SparseSamplingMaskTensors, 512))
    assert fetched == [row for row, masks in enumerate(step.expected()) if masks and len(masks[0]) > 512]
    assert len(fetched) == 3


def test_a_full_batch_sends_the_host_at_most_760_thousandths_of_a_mib(monkeypatch):
    row = torch.full((151_936,), -torch.inf)
    row[:512] = 0
    step = Step(row.expand(384, -1), torch.arange(385), torch.ones(384, dtype=torch.int32), 1)
    captured = step.capture(SparseSamplingMaskTensors, 512)
    sent = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *args, **kwargs: sent.append(tensor.nbytes) or tensor)
    monkeypatch.setattr(
        mask_tensors, "_fetch", lambda table, rows: sent.extend(table[row].nbytes for row in rows) or []
    )
    assert len(captured.to_cpu_nonblocking().tolists().token_ids) == 384 * 512
    assert 0.75 <= sum(sent) / 2**20 <= 0.76


@pytest.mark.parametrize("stock", [SamplingMaskTensors, CPUSamplingMaskTensors])
def test_vllms_from_logits_builds_sparse_tensors_once_patched(stock):
    monkey_patch_bounded_sampling_mask()
    step = random_step(0)
    captured = stock.cat([step.capture(stock, 16)])
    assert isinstance(captured, SparseSamplingMaskTensors)
    assert captured.token_ids.shape[1] == 16
    assert step.read(captured) == step.expected()


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("logits", "job"),
    [("*fp32", "ids"), ("*bf16", "ids"), ("*fp32", "bitsets"), ("*fp32", "logprobs"), ("*fp32", "tails")],
)
def test_the_kernels_compile_for_gpus(capability, logits, job):
    import triton
    from triton.backends.compiler import GPUTarget

    from prime_rl.inference.patches.capture_kernel import (
        BLOCK,
        LEAST_LOGPROB,
        MAX_CAPTURED_IDS,
        MAX_TAIL_SAMPLES,
        capture_kernel,
        logprobs_kernel,
        tails_kernel,
    )

    kernel, constants = capture_kernel, {"LIST_IDS": job == "ids", "BLOCK": BLOCK}
    if job == "logprobs":
        kernel, constants = logprobs_kernel, {"LEAST": LEAST_LOGPROB, "MAX_WIDTH": MAX_CAPTURED_IDS, "BLOCK": BLOCK}
    if job == "tails":
        kernel, constants = tails_kernel, {"MAX_DRAWS": MAX_TAIL_SAMPLES, "BLOCK": BLOCK}
    types = dict.fromkeys(["first_logit_rows", "num_sampled", "ids", "counts", "tail_ids"], "*i32")
    types |= {"truncated": logits, "seeds": "*i64", "positions": "*i64", "tail_logprobs": "*fp32"}
    types |= {"logits": logits, "bitsets": "*u8", "logprobs": "*fp16"} | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, {name: types.get(name, "i32") for name in kernel.arg_names}, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert f"sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}, id="interpreter"),
        pytest.param({}, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_vllms_gpu_sampler_gives_exact_masks_through_the_kernel(environment):
    """In a process of its own, since Triton chooses its interpreter at import."""
    checks = Path(__file__).with_name("gpu_path_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-n", "0", "--tb=short", checks]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
