import os

import numba
import numpy as np
import pytest
import torch

from prime_rl.jit import as_array, exp, like, parallel, to_float


@numba.njit
def convert(source, out):
    for i in range(len(source)):
        out[i] = like(out, to_float(source[i]))


@numba.njit
def exponentiate(values):
    for i in range(len(values)):
        values[i] = exp(values[i])


def test_bfloat16_is_read_and_rounded_as_torch_does():
    edges = torch.tensor([0.0, 1 + 2**-8, -1 - 3 * 2**-8, 3.4e38, torch.inf, -torch.inf, torch.nan])
    values = torch.cat([edges, torch.randn(1000, generator=torch.Generator().manual_seed(0))])
    rounded, back = torch.empty_like(values, dtype=torch.bfloat16), torch.empty_like(values)
    convert(as_array(values), as_array(rounded))
    convert(as_array(rounded), as_array(back))
    torch.testing.assert_close(back, values.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_array_shares_a_weights_memory_and_leaves_fsdp_free_to_release_it(dtype):
    weight = torch.ones(4, 6, dtype=dtype, requires_grad=True)
    as_array(weight[:, :2], dense_rows=True)[:] = 0
    assert weight.sum(0).tolist() == [0, 0, 4, 4, 4, 4]
    spread, dense = as_array(weight.t()), as_array(weight.t(), dense_rows=True)
    assert (spread == dense).all() and spread.strides[-1] > dense.strides[-1] == dense.itemsize
    weight.untyped_storage().resize_(0)


def test_exp_is_exact_to_float32_rounding():
    values = np.append(np.linspace(-86.9, 88, 100_000), [0, -88, -1e30, -np.inf, np.nan]).astype(np.float32)
    expected = np.exp(values.astype(np.float64))
    exponentiate(values)
    np.testing.assert_allclose(values, expected, rtol=3e-7, atol=1e-38)
    assert values[-5:-1].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("items", [0, 1, 3, 1001])
def test_parallel_covers_each_item_once_in_order(items, two_threads):
    assert [item for chunk in parallel(range, items) for item in chunk] == list(range(items))


def test_parallel_starts_no_threads_of_its_own(two_threads):
    torch.ones(1 << 20).sum()
    threads = set(os.listdir("/proc/self/task"))
    for seen in parallel(lambda start, stop: set(os.listdir("/proc/self/task")), 8):
        assert seen <= threads


def test_parallel_raises_what_a_thread_raised(two_threads):
    with pytest.raises(ZeroDivisionError):
        parallel(lambda start, stop: 1 / (stop - 8), 8)
