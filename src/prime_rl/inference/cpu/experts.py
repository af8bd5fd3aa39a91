"""The experts of a mixture, and the router's choice among them.

vLLM's CPU experts are a compiled kernel. oneDNN is no stand-in: each expert gets another number of tokens at every
step, and it compiles a product for each. So these products read the plain weights, and no packed copy is kept.
Values are rounded where transformers, and so the trainer, rounds them.
"""

from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from prime_rl.errors import UserError
from prime_rl.inference.cpu.layers import gate_rows
from prime_rl.inference.cpu.vectors import LANES, load, splat, store, total
from prime_rl.jit import as_array, kernel, like, parallel

TILE = 4  # a product keeps the sums of this many rows by this many columns in registers
_PRODUCTS_PER_THREAD = 2**21
_ROWS_PER_PASS = 64  # stay in the cache while all the columns go by


def choose_experts(router_logits: torch.Tensor, top_k: int, renormalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's gate weights and experts. vLLM's version would take a bfloat16 model's softmax in bfloat16."""
    weights, experts = router_logits.softmax(-1, dtype=torch.float32).topk(top_k)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    return weights, experts


def run_experts(
    x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, weights: torch.Tensor, experts: torch.Tensor
) -> torch.Tensor:
    """The weighted sum of each token's experts. `gate_up` and `down` are [experts, outputs, inputs]."""
    chosen = experts.numpy().ravel()
    order = chosen.argsort(kind="stable")  # the (token, expert) pairs, expert after expert
    bounds = np.searchsorted(chosen[order], np.arange(len(down) + 1))
    inputs = _multiply(as_array(x)[order // experts.shape[1]], as_array(gate_up), bounds)
    gated = np.empty((len(order), down.shape[2]), inputs.dtype)
    gate_rows(inputs, gated)
    outputs, summed = _multiply(gated, as_array(down), bounds), torch.empty(x.shape, dtype=x.dtype)
    _weigh_and_sum(
        outputs, order.argsort().reshape(experts.shape), weights.to(x.dtype).float().numpy(), as_array(summed)
    )
    return summed


def _multiply(x: np.ndarray, matrices: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Rows `bounds[e]` to `bounds[e + 1]` of `x`, times the transpose of `matrices[e]`."""
    out = np.empty((len(x), matrices.shape[1]), x.dtype)
    grain = _PRODUCTS_PER_THREAD // max(x.size * TILE, 1)
    parallel(_multiply_columns, out.shape[1] // TILE, x, matrices, bounds, out, grain=grain)
    return out


@kernel
def _multiply_columns(start: int, stop: int, x: Any, matrices: Any, bounds: Any, out: Any) -> None:
    for expert in range(len(matrices)):
        matrix, end = matrices[expert], bounds[expert + 1]
        for first in range(bounds[expert], end, _ROWS_PER_PASS):
            for column in range(start * TILE, stop * TILE, TILE):
                for row in range(first, min(first + _ROWS_PER_PASS, end), TILE):
                    # A tile that reaches past the expert's rows does the last one again.
                    rows = row, min(row + 1, end - 1), min(row + 2, end - 1), min(row + 3, end - 1)
                    a = b = c = d = splat(0), splat(0), splat(0), splat(0)
                    for i in range(0, x.shape[1], LANES):
                        w = (
                            load(matrix, (column, i)),
                            load(matrix, (column + 1, i)),
                            load(matrix, (column + 2, i)),
                            load(matrix, (column + 3, i)),
                        )
                        a, b = _add_products(a, load(x, (rows[0], i)), w), _add_products(b, load(x, (rows[1], i)), w)
                        c, d = _add_products(c, load(x, (rows[2], i)), w), _add_products(d, load(x, (rows[3], i)), w)
                    for at, sums in enumerate((a, b, c, d)):
                        for offset in range(TILE):
                            out[rows[at], column + offset] = like(out, total(sums[offset]))


@kernel
def _add_products(sums: Any, x: Any, w: Any) -> Any:
    return sums[0] + x * w[0], sums[1] + x * w[1], sums[2] + x * w[2], sums[3] + x * w[3]


@kernel
def _weigh_and_sum(outputs: Any, rows: Any, weights: Any, out: Any) -> None:
    for token in range(len(out)):
        for i in range(0, out.shape[1], LANES):
            summed = splat(0)
            for k in range(rows.shape[1]):
                store(out, (token, i), load(outputs, (rows[token, k], i)) * splat(weights[token, k]))
                summed = summed + load(out, (token, i))
            store(out, (token, i), summed)


def require_supported(layer: Any) -> None:
    """Only a softmax router and SiLU experts are held to transformers. vLLM would ignore some of the rest."""
    kinds = {
        f"{layer.scoring_func} routing": layer.scoring_func != "softmax",
        "grouped top-k routing": layer.use_grouped_topk,
        "a routing function of its own": layer.custom_routing_function is not None,
        "a bias in its routing": layer.e_score_correction_bias is not None,
        "scaled gate weights": layer.routed_scaling_factor != 1,
        "gate weights on the experts' inputs": layer.apply_router_weight_on_input,
        f"the {layer.activation.value} activation": layer.activation != MoEActivation.SILU,
        "a clamped activation": layer.swiglu_limit is not None,
        "experts with biases": layer.moe_config.has_bias,
        f"sizes that are not multiples of {LANES}": any(size % LANES for size in layer.w2_weight.shape[1:]),
    }
    if found := " and ".join(kind for kind, present in kinds.items() if present):
        raise UserError(f"{layer.layer_name} has {found}, which the CPU server lacks. Serve this model on a GPU.")


def _forward(
    _method: Any, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **_shared: Any
) -> torch.Tensor:
    return run_experts(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids)


def install() -> None:
    cpu_router._softmax_topk = choose_experts
    UnquantizedFusedMoEMethod.forward_cpu = _forward
    # In place of the compiled kernel's demands on the sizes, and of packing the weights for it.
    CPUUnquantizedExperts._supports_grouped_gemm = lambda config: (True, None)
    CPUUnquantizedExperts.process_weights_after_loading = lambda _experts, layer: require_supported(layer)
