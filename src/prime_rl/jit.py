"""What the CPU kernels share: compile options, caches, bfloat16 loads, a vectorisable exp, and torch's threads."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numba.extending import intrinsic, overload

Result = TypeVar("Result")

kernel: Callable[[Callable[..., Any]], Any] = numba.njit(
    cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"}
)
"""Compiles on first use and caches on disk. Sums may be reordered, so they vectorise; inf and NaN keep their meaning.

numba's cache watches only the kernel's own file: after a change here, delete the `*.nbi` files in `__pycache__`.
"""

_CHUNKS_PER_THREAD = 2
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# numba's own pool would compete for the cores with torch's, whose idle threads spin for a while. So borrow torch's.
_run_on_torch_threads = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_run_on_torch_threads.argtypes = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_run_on_torch_threads.restype = None


def on_threads(work: Callable[[], None], threads: int) -> None:
    """Call it once on each of that many OpenMP threads, of which the caller is one."""
    _run_on_torch_threads(_Task(lambda _: work()), None, threads, 0)


def parallel(work: Callable[..., Result], items: int, *args: Any, grain: int = 1) -> list[Result]:
    """Call `work(start, stop, *args)` over chunks of `range(items)` on torch's threads; return the results in order.

    `grain` is the fewest items that repay waking a thread, which costs some tens of microseconds.
    """
    threads = torch.get_num_threads()
    chunks = min(items // max(grain, 1), threads * _CHUNKS_PER_THREAD)
    if threads == 1 or chunks <= 1:
        return [work(0, items, *args)]
    pending = iter(range(chunks))
    results: list[Any] = [None] * chunks
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for chunk in pending:
                results[chunk] = work(items * chunk // chunks, items * (chunk + 1) // chunks, *args)
        except BaseException as error:  # ctypes would print it and go on
            errors.append(error)

    on_threads(drain, threads)
    if errors:
        raise errors[0]
    return results


def limit_product_caches(entries: int) -> None:
    """Call it before the process's first matrix product.

    oneDNN compiles a product anew for each shape, and two caches each keep 1,024 of them. As batches come in all
    sizes, that would grow to most of a GiB over hundreds of steps.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(entries))


def as_array(tensor: torch.Tensor, *, dense_rows: bool = False) -> np.ndarray:
    """A CPU tensor's memory as an array, bfloat16 as its uint16 bits. Read those with `to_float`.

    `dense_rows` makes a copy if the last axis is not contiguous, as loads of whole vectors need it to be.
    """
    if dense_rows and tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    # Tensor.numpy() would fix the storage's size for good, and FSDP2 frees a weight by resizing its storage.
    return np.from_dlpack(_Exported(tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor))


class _Exported:
    """Skips the checks of `Tensor.__dlpack__`, which take longer than many a kernel of a decode step."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return torch._C._to_dlpack_versioned(self.tensor)


@intrinsic
def float_from_bits(_context: Any, _bits: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(numba.float32))

    return numba.float32(numba.uint32), generate


@intrinsic
def bits_from_float(_context: Any, _value: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(numba.int32))

    return numba.int32(numba.float32), generate


def to_float(element: Any) -> np.float32:
    """In a kernel: an element of a float32 or bfloat16 array, as a float32."""
    raise TypeError("to_float works only inside a kernel")


def like(array: np.ndarray, value: Any) -> Any:
    """In a kernel: a float32 as an element of a float32 or bfloat16 array, rounded to nearest even."""
    raise TypeError("like works only inside a kernel")


@overload(to_float, strict=False)
def _to_float(element: Any) -> Any:
    if element == numba.uint16:
        return lambda element: float_from_bits(np.uint32(element << 16))
    return lambda element: np.float32(element)


@overload(like, strict=False)
def _like(array: Any, value: Any) -> Any:
    def to_bfloat16(array: Any, value: Any) -> Any:
        bits = bits_from_float(value)
        return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0)

    return to_bfloat16 if array.dtype == numba.uint16 else lambda array, value: value


@numba.njit(error_model="numpy", fastmath={"contract"})
def exp(x: np.float32) -> np.float32:
    """In a kernel: exp of a float32 up to 88, within 3e-7, and 0 below -87. Unlike libm's, it vectorises."""
    f32 = np.float32
    power = np.floor(x * f32(1.4426950408889634) + f32(0.5)) if x > f32(-87) else f32(0)
    r = x - power * f32(0.693359375) + power * f32(2.12194440e-4)  # x - power * ln 2, in two exact steps
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    # Adding 2**23 + 127 leaves the biased exponent in the low bits.
    scale = float_from_bits(np.uint32(bits_from_float(power + f32(8388735)) << 23))
    return f32(0) if x <= f32(-87) else series * scale
