"""RMS norms as one kernel in each direction.

transformers writes one as half a dozen operations in float32, which keep 6 bytes of each bfloat16 number for the
backward pass. These keep the input alone. Their sums are still float32.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call
from torch.nn import functional

from prime_rl.jit import as_array, kernel, like, parallel, to_float

_NUMBERS_PER_THREAD = 1 << 17
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2**-6}


def fuse_norms(model: nn.Module) -> None:
    """Each that proves to be a plain RMS norm. Others, such as Gemma's with its `1 + weight`, stay as they are."""
    for module in model.modules():
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if type(module).__name__.endswith("RMSNorm") and isinstance(epsilon, float) and _is_plain(module, epsilon):
            module.forward = partial(_forward, module, module.forward, epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if x.is_cpu:  # torch has a fused kernel for GPUs only
        return _CpuNorm.apply(x, weight, epsilon)
    return functional.rms_norm(x, weight.shape, weight, epsilon)


def _forward(module: Any, own_forward: Callable[[Tensor], Tensor], epsilon: float, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    fits = hidden_states.dtype == weight.dtype and weight.dtype in _TOLERANCES
    if fits and hidden_states.shape[-1:] == weight.shape:
        return rms_norm(hidden_states, weight, epsilon)
    return own_forward(hidden_states)


@torch.no_grad()
def _is_plain(module: Any, epsilon: float) -> bool:
    """It is run with a made-up weight, on one row that is large and one so small that epsilon matters."""
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1:
        return False
    if len(inspect.signature(module.forward).parameters) != 1:  # a gate
        return False
    ramp = torch.linspace(0.5, 2, len(module.weight), device="cpu")
    rows = torch.stack([ramp, -ramp * epsilon**0.5])[None]
    for dtype, tolerance in _TOLERANCES.items():
        x, weight = rows.to(dtype), ramp.flip(0).to(dtype)
        own, plain = functional_call(module, {"weight": weight}, x), functional.rms_norm(x, ramp.shape, weight, epsilon)
        if own.dtype != dtype or not torch.allclose(own, plain, rtol=tolerance, atol=0):
            return False
    return True


class _CpuNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x, width = x.contiguous(), len(weight)
        out, factors = torch.empty_like(x), torch.empty(x.numel() // width, dtype=torch.float32)
        arrays = _rows(x), as_array(weight), as_array(factors), _rows(out)
        parallel(_normalize, len(factors), *arrays, epsilon, grain=_NUMBERS_PER_THREAD // width)
        ctx.save_for_backward(x, weight, factors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, factors = ctx.saved_tensors
        by_x = torch.empty_like(x)
        arrays = _rows(x), as_array(weight), as_array(factors), _rows(grad.contiguous()), _rows(by_x)
        shares = parallel(_gradients, len(factors), *arrays, grain=_NUMBERS_PER_THREAD // len(weight))
        return by_x, torch.from_numpy(sum(shares)), None


def _rows(tensor: Tensor) -> np.ndarray:
    return as_array(tensor).reshape(-1, tensor.shape[-1])


@kernel
def _normalize(
    start: int, stop: int, x: np.ndarray, weight: np.ndarray, factors: np.ndarray, out: np.ndarray, epsilon: float
) -> None:
    for row in range(start, stop):
        squares = np.float32(0)
        for j in range(len(weight)):
            squares += to_float(x[row, j]) * to_float(x[row, j])
        factors[row] = factor = np.float32(1 / np.sqrt(squares / len(weight) + epsilon))
        for j in range(len(weight)):  # rounded twice, as by transformers and the CPU server
            out[row, j] = like(out, to_float(like(out, to_float(x[row, j]) * factor)) * to_float(weight[j]))


@kernel
def _gradients(
    start: int, stop: int, x: np.ndarray, weight: np.ndarray, factors: np.ndarray, grad: np.ndarray, by_x: np.ndarray
) -> np.ndarray:
    """Fill in these rows of `by_x`, and return their share of the weight's gradient."""
    by_weight = np.zeros(len(weight), np.float32)
    for row in range(start, stop):
        factor, along_x = factors[row], np.float32(0)
        for j in range(len(weight)):
            product = to_float(grad[row, j]) * to_float(x[row, j]) * factor
            by_weight[j] += product
            along_x += product * to_float(weight[j])
        along_x *= factor / np.float32(len(weight))
        for j in range(len(weight)):
            across = to_float(grad[row, j]) * to_float(weight[j]) - to_float(x[row, j]) * along_x
            by_x[row, j] = like(by_x, across * factor)
    return by_weight
