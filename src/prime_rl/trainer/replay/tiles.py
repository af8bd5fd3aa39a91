"""Walking over all the logits, in float32, one tile at a time: a block of ids, by a span of tokens.

bfloat16 would round a logit of 20 by up to 0.06, and so its probability by 6%.
"""

import ctypes
import math
from collections.abc import Callable, Iterator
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


# Tokens and ids in a tile: it should fit a CPU's cache, and keep a GPU busy.
_CPU_TILE = (512, 2048)
_GPU_TILE = (4096, 8192)
# Stands in for -inf outside a mask, so that 0 * logit and logit - logit are numbers.
EXCLUDED = -1e30


class RunningSoftmax:
    """Each row's largest logit so far and, with x = logit - peak, its sums of exp(x) and of x * exp(x)."""

    def __init__(self, like: Tensor) -> None:
        self.peak = torch.full_like(like, EXCLUDED)
        self.total = torch.zeros_like(like)
        self.moment = torch.zeros_like(like)

    def add(self, rows: slice, logits: Tensor) -> None:
        """Take in a tile, and overwrite it."""
        peak = torch.maximum(self.peak[rows], logits.amax(dim=1))
        shift = self.peak[rows] - peak
        weights = fast_exp(logits.sub_(peak[:, None]))
        carried = shift.exp() * (self.moment[rows] + shift * self.total[rows])
        self.moment[rows] = carried + logits.mul_(weights).sum(dim=1)
        self.total[rows] = shift.exp() * self.total[rows] + weights.sum(dim=1)
        self.peak[rows] = peak

    def entropy(self) -> Tensor:
        return self.total.log() - self.moment / self.total


def fast_exp(logits: Tensor) -> Tensor:
    """On some CPUs torch's exp is several times slower than its exp2, and far slower where it underflows."""
    return (logits * math.log2(math.e)).exp2_()


def product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """That of the factors. Logits are float32 whatever it is."""
    if torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return torch.promote_types(hidden.dtype, weight.dtype)


def spans(tensor: Tensor, axis: int) -> list[slice]:
    step = (_CPU_TILE if tensor.is_cpu else _GPU_TILE)[axis]
    return [slice(start, min(start + step, len(tensor))) for start in range(0, len(tensor), step)]


def weight_blocks(weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    return ((ids, weight[ids].to(dtype)) for ids in spans(weight, axis=1))


def capped(products: Tensor, cap: float | None) -> Tensor:
    """In place, `cap * tanh(products / cap)`."""
    return products.div_(cap).tanh_().mul_(cap) if cap else products


def cap_slopes(logits: Tensor, cap: float) -> Tensor:
    """In place, the derivative of each capped logit by its product."""
    return logits.div_(cap).square_().neg_().add_(1)


def logit_tiles(
    hidden: Tensor, block: Tensor, temperature: Tensor | None = None, cap: float | None = None
) -> Iterator[tuple[slice, Tensor]]:
    for rows in spans(hidden, axis=0):
        logits = capped(float32_product(hidden[rows], block), cap)
        yield rows, logits if temperature is None else logits.div_(temperature[rows, None])


class HeadGradients:
    """The gradients of `hidden` and `weight`, from those of the tiles of their logits. It adds to `by_weight`."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, wants_hidden: bool, by_weight: Tensor | None, cap: float | None
    ) -> None:
        self._hidden, self._weight, self.by_weight, self._cap = hidden, weight, by_weight, cap
        self.by_hidden = torch.zeros_like(hidden, dtype=torch.float32) if wants_hidden else None

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """`weight_blocks`. Add all the tiles of one block before taking the next."""
        for ids, block in weight_blocks(self._weight, self._hidden.dtype):
            self._block = block
            if self.by_weight is not None:
                self._by_block = torch.zeros_like(block, dtype=torch.float32)
            yield ids, block
            if self.by_weight is not None:
                self.by_weight[ids].add_(self._by_block)

    def add(self, rows: slice, tile: Tensor) -> None:
        if self._cap:
            tile *= cap_slopes(capped(float32_product(self._hidden[rows], self._block), self._cap), self._cap)
        tile = tile.to(self._hidden.dtype)
        if self.by_hidden is not None:
            self.by_hidden[rows] += tile @ self._block
        if self.by_weight is not None:
            self._by_block += tile.T @ self._hidden[rows]
