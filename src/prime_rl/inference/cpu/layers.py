"""Faster forms of a transformer's other layers.

At decode sizes, vLLM's plain torch versions spend their time on dispatch and on repacking weights, not on arithmetic.
Shapes that these kernels don't cover keep vLLM's version.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from prime_rl.errors import UserError
from prime_rl.inference.cpu.packed import pack_linear
from prime_rl.inference.cpu.vectors import LANES, exp, load, splat, store, total
from prime_rl.jit import as_array, kernel

# Compiled kernels that a layer fetches as it is built, although on this platform it then runs plain torch.
_LOOKED_UP_BUT_UNUSED = ("gelu_new", "gelu_fast", "gelu_quick")
# How torch says that an operator was never loaded, or was loaded for GPUs alone.
_MISSING_KERNEL = re.compile(r"(?:'_OpNamespace' '\w+' object has no attribute|Could not run) '([\w:.]+)'")


def rows_of(tensor: torch.Tensor) -> np.ndarray:
    return as_array(tensor, dense_rows=True).reshape(-1, tensor.shape[-1])


def _tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).view(dtype)


@kernel
def _add(x: Any, residual: Any, out: Any) -> None:
    for row in range(len(x)):
        for i in range(0, x.shape[1], LANES):
            store(out, (row, i), load(x, (row, i)) + load(residual, (row, i)))


@kernel
def _rms_norm(x: Any, weight: Any, epsilon: float, out: Any) -> None:
    rows, width = x.shape
    for row in range(rows):
        squares = splat(0)
        for i in range(0, width, LANES):
            squares = squares + load(x, (row, i)) * load(x, (row, i))
        factor = splat(1 / np.sqrt(total(squares) / width + epsilon))
        for i in range(0, width, LANES):
            # Stored and read back, to round where transformers, and so the trainer, rounds.
            store(out, (row, i), load(x, (row, i)) * factor)
            store(out, (row, i), load(out, (row, i)) * load(weight, (i,)))


def rms_norm(layer: RMSNorm, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    plain = type(layer).forward_native is RMSNorm.forward_native and not layer.variance_size_override
    if not plain or x.shape[-1] % LANES or layer.weight.shape != x.shape[-1:]:
        return layer.forward_native(x, residual)
    rows = rows_of(x)
    if residual is not None:  # torch's own sum would wake a thread, which takes longer than the sum
        summed = np.empty(rows.shape, rows.dtype)
        _add(rows, rows_of(residual), summed)
        rows = summed
    out = np.empty(rows.shape, rows.dtype)
    _rms_norm(rows, as_array(layer.weight), layer.variance_epsilon, out)
    normed = _tensor(out.reshape(x.shape), x.dtype)
    return normed if residual is None else (normed, _tensor(rows.reshape(x.shape), x.dtype))


@kernel
def gate_rows(x: Any, out: Any) -> None:
    """The SiLU of each row's first half, times its second half."""
    rows, width = out.shape
    for row in range(rows):
        for i in range(0, width, LANES):
            gate = load(x, (row, i))
            store(out, (row, i), gate / (splat(1) + exp(splat(0) - gate)))
            store(out, (row, i), load(out, (row, i)) * load(x, (row, width + i)))


def silu_and_mul(layer: SiluAndMul, x: torch.Tensor) -> torch.Tensor:
    if x.shape[-1] % (2 * LANES):
        return layer.forward_native(x)
    out = torch.empty((*x.shape[:-1], x.shape[-1] // 2), dtype=x.dtype)
    gate_rows(rows_of(x), rows_of(out))
    return out


@kernel
def _rotate(x: Any, positions: Any, cos_sin: Any) -> None:
    half = cos_sin.shape[1] // 2
    for token in range(len(x)):
        for i in range(0, half, LANES):
            cos, sin = load(cos_sin, (positions[token], i)), load(cos_sin, (positions[token], half + i))
            for at in range(i, x.shape[1], 2 * half):
                first, second = load(x, (token, at)), load(x, (token, at + half))
                store(x, (token, at), first * cos - second * sin)
                store(x, (token, at + half), second * cos + first * sin)


def rotate(
    layer: RotaryEmbedding, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
) -> Any:
    """Rotary embedding, in place, as with vLLM's own kernels."""
    whole_heads = layer.is_neox_style and layer.rotary_dim == layer.head_size and layer.head_size % (2 * LANES) == 0
    plain = type(layer).forward_native is RotaryEmbedding.forward_native
    if key is None or positions.ndim != 1 or not (whole_heads and plain):
        return layer.forward_native(positions, query, key)
    at, cos_sin, rotated = positions.numpy(), as_array(layer.cos_sin_cache), []
    for states in (query, key):
        rows = as_array(states, dense_rows=True).reshape(
            len(at), -1
        )  # a copy only if the heads of a token are not side by side
        _rotate(rows, at, cos_sin)
        rotated.append(_tensor(rows.reshape(states.shape), states.dtype))
    return tuple(rotated)


@contextmanager
def naming_missing_kernels(architecture: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, NotImplementedError) as error:
        if not (missing := _MISSING_KERNEL.search(str(error))):
            raise
        raise UserError(
            f"{architecture} needs the compiled kernel {missing[1]}, which vLLM's wheel lacks for a CPU. "
            "Serve this model on a GPU."
        ) from error


def install() -> None:
    for name in _LOOKED_UP_BUT_UNUSED:
        setattr(torch.ops._C, name, None)
    RMSNorm.forward_cpu = rms_norm
    SiluAndMul.forward_cpu = silu_and_mul
    RotaryEmbedding.forward_cpu = rotate
    utils.dispatch_cpu_unquantized_gemm = vocab_parallel_embedding.dispatch_cpu_unquantized_gemm = pack_linear
