"""The heads, the norm, and the kernels that capture the sampler's masks, each held to its plain form in float32."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from unittest.mock import patch

import benchlib
import numpy as np
import torch
from torch import Tensor

from gpu_checks.common import Bench, Result, largest_gap, relative_gap
from prime_rl.masks import MAX_NARROW_IDS, SamplingMasks
from prime_rl.masks.layout import bitset_bytes
from prime_rl.trainer import replay

TEMPERATURE = 0.8
LOGPROB_ERROR = 1e-3  # logits that were rounded to bfloat16 would be over ten times as far off
GRADIENT_ERROR = 0.02
MOST_BYTES = 400e6


class HeadCase:
    def __init__(self, bench: Bench, sizes: np.ndarray) -> None:
        width, vocab_size, device = bench.sizes.width, bench.sizes.vocab_size, bench.device
        self.hidden = torch.randn(len(sizes), width, device=device).bfloat16().requires_grad_()
        self.weight = torch.randn(vocab_size, width, device=device).mul_(3 / width**0.5).bfloat16().requires_grad_()
        self.masks, tokens = benchlib.spread_masks(sizes, vocab_size)
        self.tokens = torch.from_numpy(tokens).to(device)
        self.work = f"{len(sizes):,} tokens x {width:,} x {vocab_size:,}"
        self.masked_work = f"{self.work}, {sizes.mean():,.0f} ids a mask"


def inside(masks: SamplingMasks, device: str | torch.device) -> Tensor:
    bits = np.unpackbits(masks.to_bitsets(), axis=1, count=masks.vocab_size, bitorder="little")
    return torch.from_numpy(bits.view(np.bool_)).to(device)


def plain_logprobs(hidden: Tensor, weight: Tensor, kept: Tensor | None = None) -> Tensor:
    logits = (hidden @ weight.T).float() / TEMPERATURE
    return (logits if kept is None else logits.masked_fill(~kept, -1e4)).log_softmax(1)


def plain_scores(tokens: Tensor, kept: Tensor | None, hidden: Tensor, weight: Tensor) -> Tensor:
    log_p = plain_logprobs(hidden, weight, kept)
    return torch.cat([log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)])


def compare(
    bench: Bench,
    inputs: tuple[Tensor, ...],
    ours: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    work: str,
    value_error: float = LOGPROB_ERROR,
) -> Result:
    """Values and gradients. The plain form is timed in bfloat16, and both add into a `.grad` that is there."""
    exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
    found, expected = ours(*inputs), plain(*exact)
    upstream = torch.randn_like(found)
    found.backward(upstream)
    expected.backward(upstream.float())
    errors = {"values": (largest_gap(found, expected), value_error)}
    for name, tensor, truth in zip(("input's gradient", "weight's gradient"), inputs, exact, strict=True):
        errors[name] = relative_gap(tensor.grad, truth.grad), GRADIENT_ERROR
    del exact, found, expected
    costs = bench.measure(lambda: ours(*inputs).backward(upstream), lambda: plain(*inputs).backward(upstream))
    return Result(errors, *costs, work)


@contextmanager
def triton_head() -> Iterator[None]:
    """On a CPU too, where the head would take numba's kernels."""
    from prime_rl.trainer.replay import gpu_kernels, sparse

    with patch.object(sparse, "_kernels", lambda _: gpu_kernels):
        yield


def scores(bench: Bench, sizes: np.ndarray) -> Result:
    case = HeadCase(bench, sizes)

    def ours(*head: Tensor) -> Tensor:
        return torch.cat(replay.replay_scores(*head, case.tokens, case.masks, TEMPERATURE, entropy_grad=True))

    plain = partial(plain_scores, case.tokens, inside(case.masks, bench.device))
    return compare(bench, (case.hidden, case.weight), ours, plain, case.masked_work)


@triton_head()
def sparse_head(bench: Bench) -> Result:
    most = min(128, bench.sizes.tokens)
    return scores(bench, np.linspace(1, most, bench.sizes.tokens).astype(int))


def wide_masks(bench: Bench) -> Result:
    return scores(bench, np.full(bench.sizes.tokens, bench.sizes.vocab_size // 4))


def mask_logprobs(bench: Bench) -> Result:
    case = HeadCase(bench, np.resize([1, 7, 60, 300, 20, bench.sizes.vocab_size // 4], bench.sizes.tokens))
    kept, ours = inside(case.masks, bench.device), partial(replay.mask_logprobs, masks=case.masks)
    forms = partial(ours, temperature=TEMPERATURE), lambda *head: plain_logprobs(*head, kept)[kept]
    return compare(bench, (case.hidden, case.weight), *forms, case.masked_work)


@triton_head()
def kept_mass(bench: Bench) -> Result:
    case = HeadCase(bench, np.linspace(1, min(128, bench.sizes.tokens), bench.sizes.tokens).astype(int))
    kept = inside(case.masks, bench.device)
    tails = plain_logprobs(case.hidden.detach().float(), case.weight.detach().float(), ~kept)
    ids = tails.exp().multinomial(4, replacement=True)
    logprobs = tails.gather(1, ids)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        log_p = plain_logprobs(hidden, weight)
        mass = log_p.masked_fill(~kept, -1e4).logsumexp(1)
        return mass - mass.logaddexp((log_p.gather(1, ids) - logprobs).logsumexp(1) - np.log(4))

    def ours(*head: Tensor) -> Tensor:
        return replay.log_kept_mass(*head, case.masks, ids, logprobs, TEMPERATURE)

    return compare(bench, (case.hidden, case.weight), ours, plain, case.masked_work)


@triton_head()
def soft_cap(bench: Bench) -> Result:
    case = HeadCase(bench, np.resize([1, 7, 60, bench.sizes.vocab_size // 4], bench.sizes.tokens))
    kept, ours = inside(case.masks, bench.device), partial(replay.mask_logprobs, masks=case.masks, soft_cap=3.0)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        return (3 * (hidden @ weight.T / 3).tanh()).masked_fill(~kept, -1e4).log_softmax(1)[kept]

    return compare(bench, (case.hidden, case.weight), ours, plain, case.masked_work)


def dense_head(bench: Bench) -> Result:
    case = HeadCase(bench, np.ones(bench.sizes.tokens, int))

    def ours(*head: Tensor) -> Tensor:
        return torch.cat(replay.full_scores(*head, case.tokens, TEMPERATURE, entropy_grad=True))

    return compare(bench, (case.hidden, case.weight), ours, partial(plain_scores, case.tokens, None), case.work)


def dense_kl(bench: Bench) -> Result:
    case, other = (HeadCase(bench, np.ones(bench.sizes.tokens, int)) for _ in range(2))

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        log_t = plain_logprobs(other.hidden.detach().to(hidden.dtype), other.weight.detach().to(hidden.dtype))
        return ((log_p := plain_logprobs(hidden, weight)).exp() * (log_p - log_t)).sum(1)

    def ours(*head: Tensor) -> Tensor:
        return replay.full_kl(*head, other.hidden, other.weight, TEMPERATURE, TEMPERATURE)

    return compare(bench, (case.hidden, case.weight), ours, plain, case.work)


@torch.no_grad()
def mass_and_top_ids(bench: Bench) -> Result:
    case = HeadCase(bench, np.full(bench.sizes.sampled_rows, 300))
    head = case.hidden, case.weight

    def ours() -> tuple[Tensor, Tensor]:
        return replay.mask_mass(*head, case.masks, TEMPERATURE)[0], replay.top_ids(*head, 4)

    log_p, (mass, ids) = plain_logprobs(*(each.float() for each in head)), ours()
    errors = {
        "mass": (largest_gap(mass.log(), (log_p.exp() * inside(case.masks, bench.device)).sum(1).log()), LOGPROB_ERROR),
        "top ids' logprobs": (largest_gap(log_p.gather(1, ids), log_p.topk(4).values), LOGPROB_ERROR),
    }
    return Result(errors, *bench.measure(ours), case.masked_work)


def many_masks(bench: Bench) -> Result:
    """Too large for the plain form, which therefore checks some rows from all over."""
    case = HeadCase(bench, np.full(bench.sizes.many_tokens, bench.sizes.many_ids))
    rows = np.linspace(0, len(case.masks) - 1, 64).astype(int)

    def ours() -> Tensor:
        logprobs = replay.replay_logprobs(case.hidden, case.weight, case.tokens, case.masks, TEMPERATURE)
        logprobs.sum().backward()
        return logprobs

    hidden, kept = case.hidden[rows].detach().float().requires_grad_(), inside(case.masks.take(rows), bench.device)
    expected = plain_logprobs(hidden, case.weight.detach().float(), kept).gather(1, case.tokens[rows, None])[:, 0]
    expected.sum().backward()
    errors = {"values": (largest_gap(ours()[rows], expected), LOGPROB_ERROR)}
    errors["input's gradient"] = relative_gap(case.hidden.grad[rows], hidden.grad), GRADIENT_ERROR
    costs = bench.measure(ours)
    return Result(errors | {"bytes": (costs[2], MOST_BYTES)}, *costs, case.masked_work)


def norm(bench: Bench) -> Result:
    from prime_rl.trainer.model.norms import rms_norm

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        wide = x.float()
        return weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    shape, saved = (bench.sizes.micro_batch_tokens, bench.sizes.width), {}
    inputs = tuple(torch.rand(each, device=bench.device).bfloat16().requires_grad_() for each in (shape, shape[1:]))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.setdefault(each.data_ptr(), each), lambda t: t):
        rms_norm(*inputs, 1e-6)
    work = "{:,} tokens x {:,}".format(*shape)
    result = compare(bench, inputs, partial(rms_norm, epsilon=1e-6), plain, work, value_error=2**-5)
    result.errors["bytes kept for each number"] = sum(each.nbytes for each in saved.values()) / np.prod(shape), 2.5
    return result


def _capture_module(name: str) -> ModuleType:
    """The kernels need no vLLM, but their package's `__init__` does, so it is left unrun."""
    package = "prime_rl.inference.patches"
    if package not in sys.modules:
        sys.modules[package] = module_from_spec(find_spec(package))
    return importlib.import_module(f"{package}.{name}")


class CaptureCase:
    """A decode step's processed logits. The last row's mask is too wide to list, and becomes a bitset."""

    def __init__(self, bench: Bench) -> None:
        rows, vocab_size, device = bench.sizes.sampled_rows, bench.sizes.vocab_size, bench.device
        sizes = np.append(np.linspace(MAX_NARROW_IDS, 1, rows - 1).astype(int), vocab_size // 2)
        self.masks, _ = benchlib.spread_masks(sizes, vocab_size)
        self.kept, self.work = inside(self.masks, device), f"{rows} rows x {vocab_size:,}"
        self.logits = torch.randn(rows, vocab_size, device=device).masked_fill_(~self.kept, -torch.inf)
        integers = partial(torch.ones, dtype=torch.int32, device=device)
        self.first_rows, self.sampled = torch.arange(rows + 1, dtype=torch.int32, device=device), integers(rows)
        self.ids, self.counts = integers(rows, MAX_NARROW_IDS), integers(rows)
        self.bitsets = integers(rows, bitset_bytes(vocab_size), dtype=torch.uint8)

    def capture(self) -> None:
        fill = _capture_module("capture_kernel").fill_with_triton
        fill(self.logits, self.first_rows, self.sampled, 1, self.ids, self.counts, self.bitsets)


def capture(bench: Bench) -> Result:
    (case := CaptureCase(bench)).capture()
    rows = [ids[:count] for ids, count in zip(case.ids[:-1].tolist(), case.counts.tolist(), strict=False)]
    rows.append(np.unpackbits(case.bitsets[-1].cpu().numpy(), bitorder="little").nonzero()[0].tolist())
    wrong = sum(found != expected for found, expected in zip(rows, case.masks.to_lists(), strict=True))
    errors = {"wrong masks": (wrong, 0), "sizes": (largest_gap(case.counts, case.kept.sum(1)), 0)}
    return Result(errors, *bench.measure(case.capture, lambda: case.logits.isfinite().nonzero()), case.work)


def captured_logprobs(bench: Bench) -> Result:
    (case := CaptureCase(bench)).capture()
    out, fill = case.logits.half(), _capture_module("capture_kernel").fill_logprobs_with_triton
    (ours := partial(fill, case.logits, case.first_rows, 1, case.ids, case.counts, out))()
    found = out[torch.arange(out.shape[1], device=out.device) < case.counts[:, None]]
    errors = {"values, in float16": (largest_gap(found, case.logits.log_softmax(1)[case.kept]), 2**-6)}
    return Result(errors, *bench.measure(ours, lambda: case.logits.log_softmax(1)[case.kept]), case.work)


def tail_draws(bench: Bench) -> Result:
    (case := CaptureCase(bench)).capture()
    logits, places = case.logits.where(case.kept, torch.randn_like(case.logits)), case.first_rows[1:].long()
    ids, logprobs = case.ids[:, :4].contiguous(), torch.zeros_like(logits[:, :4])
    draw = _capture_module("capture_kernel").draw_tails_with_triton
    (ours := partial(draw, case.logits, logits, places, places, case.first_rows, 1, case.counts, ids, logprobs))()

    def plain() -> Tensor:
        return logits.masked_fill(case.kept, -torch.inf).log_softmax(1)

    errors = {"logprobs": (largest_gap(logprobs, plain().gather(1, ids.long())), LOGPROB_ERROR)}
    return Result(errors, *bench.measure(ours, lambda: plain().exp().multinomial(4, replacement=True)), case.work)


_HEADS = sparse_head, wide_masks, mask_logprobs, kept_mass, soft_cap, dense_head, dense_kl, mass_and_top_ids, many_masks
CHECKS = {check.__name__: check for check in (*_HEADS, norm, capture, captured_logprobs, tail_draws)}
