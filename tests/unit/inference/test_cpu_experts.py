"""The CPU's experts and router, against transformers' own modules."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from prime_rl.errors import UserError
from prime_rl.inference.cpu import experts

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "num_experts", "top_k", "normalised"),
    [(1, 4, 2, True), (7, 32, 3, False), (67, 2, 1, False), (300, 5, 4, True)],  # idle experts, and part-filled tiles
)
@torch.no_grad()
def test_a_layer_agrees_with_transformers(monkeypatch, dtype, tokens, num_experts, top_k, normalised):
    monkeypatch.setattr(experts, "_PRODUCTS_PER_THREAD", 1)  # even these sizes are shared among the threads
    torch.manual_seed(tokens)
    sizes = {"hidden_size": 80, "moe_intermediate_size": 48, "num_experts": num_experts, "num_experts_per_tok": top_k}
    config = Qwen3MoeConfig(**sizes, norm_topk_prob=normalised, experts_implementation="batched_mm")
    block = Qwen3MoeSparseMoeBlock(config).to(dtype).requires_grad_(False)
    for weight in block.parameters():
        weight.normal_(std=0.1)
    x = torch.randn(tokens, 80).to(dtype)

    logits, _, expected_experts = block.gate(x)
    weights, chosen = experts.choose_experts(logits, top_k, normalised)
    out = experts.run_experts(x, block.experts.gate_up_proj, block.experts.down_proj, weights, chosen)
    assert torch.equal(chosen, expected_experts)
    expected = block(x[None])[0]
    if dtype == torch.float32:
        torch.testing.assert_close(out, expected)
    else:  # a sum in another order now and then rounds the other way
        assert (out == expected).float().mean() > 0.98
        torch.testing.assert_close(out, expected, atol=2**-7, rtol=2**-7)


SUPPORTED = {
    "layer_name": "model.layers.0.mlp.experts",
    "scoring_func": "softmax",
    "use_grouped_topk": False,
    "custom_routing_function": None,
    "e_score_correction_bias": None,
    "routed_scaling_factor": 1.0,
    "apply_router_weight_on_input": False,
    "activation": MoEActivation.SILU,
    "swiglu_limit": None,
    "moe_config": SimpleNamespace(has_bias=False),
    "w2_weight": torch.empty(4, 32, 48),
}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"scoring_func": "sigmoid", "use_grouped_topk": True}, "sigmoid routing and grouped top-k routing"),
        ({"custom_routing_function": max}, "a routing function of its own"),
        ({"e_score_correction_bias": torch.zeros(4)}, "a bias in its routing"),
        ({"routed_scaling_factor": 2.5}, "scaled gate weights"),
        ({"apply_router_weight_on_input": True}, "gate weights on the experts' inputs"),
        ({"activation": MoEActivation.GELU}, "the gelu activation"),
        ({"swiglu_limit": 7.0}, "a clamped activation"),
        ({"moe_config": SimpleNamespace(has_bias=True)}, "experts with biases"),
        ({"w2_weight": torch.empty(4, 32, 40)}, "not multiples of 16"),
    ],
)
def test_other_kinds_are_refused_by_name(change, name):
    experts.require_supported(SimpleNamespace(**SUPPORTED))
    with pytest.raises(UserError, match=f"model.layers.0.mlp.experts has .*{name}, which the CPU"):
        experts.require_supported(SimpleNamespace(**SUPPORTED | change))
