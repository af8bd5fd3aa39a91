"""A matrix product whose float32 sums are not rounded to its factors' dtype.

bfloat16 would round a logit of 20 by up to 0.06, and so its probability by 6%.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED = 101, 111, 112  # CBLAS's constants


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, for factors of one dtype. It has no gradient."""
    with torch.autocast(left.device.type, enabled=False):
        return _product(left, right)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.element_size() > 2:
        return (left @ right.T).float()
    if left.is_cuda:
        return torch.mm(left, right.T, out_dtype=torch.float32)
    if not (left.is_cpu and left.dtype == right.dtype == torch.bfloat16 and left.numel() and (gemm := _amx_gemm())):
        return left.float() @ right.float().T
    left, right, out = left.contiguous(), right.contiguous(), left.new_empty(len(left), len(right), dtype=torch.float32)
    (rows, columns), width = out.shape, left.shape[1]
    factors = left.data_ptr(), width, right.data_ptr(), width
    gemm(_ROW_MAJOR, _AS_IT_IS, _TRANSPOSED, rows, columns, width, 1, *factors, 0, out.data_ptr(), columns)
    return out


@cache
def _amx_gemm() -> Callable[..., None] | None:
    """torch has no `out_dtype` on a CPU, but the MKL inside it does. With AMX, widening takes five times as long."""
    gemm = getattr(ctypes.CDLL(torch._C.__file__), "cblas_gemm_bf16bf16f32", None)
    if gemm is None or not torch.cpu._is_amx_tile_supported():
        return None
    matrix = [ctypes.c_void_p, ctypes.c_int]
    gemm.argtypes, gemm.restype = [*[ctypes.c_int] * 6, ctypes.c_float, *matrix, *matrix, ctypes.c_float, *matrix], None
    return gemm
