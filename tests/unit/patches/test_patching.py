import inspect
import re
from pathlib import Path

import pytest
from vllm import SamplingParams
from vllm.outputs import RequestOutput
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.sample.sampler import Sampler

from prime_rl.inference import patches
from prime_rl.inference.patches import PatchError, active_patches, apply_shared_vllm_patches, wants_mask

SHARED = {"packed_masks", "per_request_masks", "streaming", "min_tokens_to_keep", "held_outputs"}


def test_importing_patches_nothing():
    assert not hasattr(Sampler.__call__, "__wrapped__")
    assert not hasattr(RequestOutput.add, "__wrapped__")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("sparse", {"sparse_capture", "mask_logprobs", "tail_draws", *SHARED}),
        ("bitset", {"bitset_capture", *SHARED}),
        ("stock", set()),
    ],
)
def test_the_mask_path_selects_the_patches(monkeypatch, path, expected):
    monkeypatch.setenv("PRIME_RL_MASK_PATH", path)
    apply_shared_vllm_patches()
    assert set(active_patches()) == expected
    assert hasattr(RequestOutput.add, "__wrapped__") == bool(expected)


def test_applying_twice_wraps_once():
    def patched():
        return Sampler.__call__, RequestOutput.add, inspect.getattr_static(SamplingMaskTensors, "from_logits")

    apply_shared_vllm_patches()
    once = patched()
    apply_shared_vllm_patches()
    assert patched() == once
    assert Sampler.__call__._prime_rl_uses_sparse_sampling_masks


@pytest.mark.parametrize("replacement", [lambda self: None, None])
def test_changed_vllm_code_is_named_and_left_unpatched(monkeypatch, replacement):
    monkeypatch.setattr(SamplingMaskTensors, "tolists", replacement)
    with pytest.raises(PatchError, match=r"sparse_capture.*vllm 0\..*SamplingMaskTensors\.tolists"):
        apply_shared_vllm_patches()
    assert active_patches() == []
    assert not hasattr(Sampler.__call__, "__wrapped__")


@pytest.mark.parametrize(
    ("name", "value"),
    [("PRIME_RL_MASK_PATH", "dense"), ("PRIME_RL_MAX_MASK_BYTES", "1GB"), ("PRIME_RL_MAX_MASK_BYTES", "0")],
)
def test_a_bad_switch_is_named_at_start(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(PatchError, match=name):
        apply_shared_vllm_patches()


def test_vllms_limit_on_top_k_is_not_lifted_without_packing():
    patches.monkey_patch_bounded_sampling_mask()
    with pytest.raises(PatchError, match="packed_masks"):
        patches.monkey_patch_per_request_masks()


def test_a_process_captures_in_one_way_only():
    patches.monkey_patch_bounded_sampling_mask()
    with pytest.raises(PatchError, match="sparse_capture"):
        patches.monkey_patch_bitset_sampling_mask()


@pytest.mark.parametrize(
    ("params", "wanted"),
    [
        ({"top_k": 5}, True),
        ({"top_k": -1, "top_p": 0.9}, True),
        ({"min_p": 0.1, "extra_args": {"sampling_mask": "packed"}}, True),
        ({"top_k": -1, "temperature": 0.7}, False),
        ({"top_k": 5, "temperature": 0}, False),
        ({"top_k": 5, "extra_args": {"sampling_mask": "none"}}, False),
    ],
)
def test_only_truncated_sampling_has_masks(params, wanted):
    assert wants_mask(SamplingParams(**params)) == wanted


def test_the_docs_apply_two_patches_singly():
    docs = (Path(__file__).parents[3] / "docs/internals/server.md").read_text()
    exec(re.search(r"```python\n(from prime_rl.inference.patches.*?)```", docs, re.DOTALL)[1], {})
    assert active_patches() == ["packed_masks", "sparse_capture", "streaming"]
