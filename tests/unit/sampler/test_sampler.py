import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from prime_rl.inference.sampler import sample

pytestmark = pytest.mark.usefixtures("two_threads")

DTYPES = [torch.float32, torch.bfloat16]


def reference(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, min_tokens_to_keep=1):
    """The kept ids of one row, ascending, and their logprobs."""
    values, ids = (logits.double() / temperature).sort(descending=True, stable=True)
    keep = values.isfinite() & ((values - values[0]).exp() >= min_p)
    if top_k > 0:
        keep[top_k:] = False
    if top_p < 1:
        probs = values.masked_fill(~keep, -torch.inf).softmax(0)
        keep &= probs.cumsum(0) - probs < top_p
    keep[:min_tokens_to_keep] = values[:min_tokens_to_keep].isfinite()
    ids, order = ids[keep].sort()
    return ids.tolist(), values[keep].log_softmax(0)[order]


def random_logits(vocab_size, dtype):
    """Peaked, flat, heavily tied, all equal, mostly -inf, rising, and peaked in a single block."""
    logits = torch.randn(7, vocab_size, generator=torch.Generator().manual_seed(vocab_size))
    logits[0] *= 5
    logits[2] = (logits[2] * 2).round()
    logits[3] = -3
    logits[4, logits[4] < logits[4].quantile(0.9)] = -torch.inf
    logits[5] = torch.linspace(-20, 20, vocab_size)
    logits[6, ::2048] += 12
    return logits.to(dtype)


def check(logits, **settings):
    before = logits.clone()
    out = sample(logits, seeds=range(len(logits)), want_mask_logprobs=True, **settings)
    assert torch.equal(logits, before)
    masks = zip(out.masks.to_lists(), out.mask_logprobs.split(out.masks.counts.tolist()), strict=True)
    for row, (mask, mask_logprobs), token, logprob in zip(logits, masks, out.tokens, out.logprobs, strict=True):
        ids, logprobs = reference(row, **settings)
        if mask != ids and "top_p" in settings:
            # float32 weights may put top-p's edge on either side of a sum that is within 1e-6 of it.
            narrow, wide = (reference(row, **settings | {"top_p": settings["top_p"] + e})[0] for e in (-1e-6, 1e-6))
            assert len(narrow) <= len(mask) <= len(wide)
            ids, logprobs = reference(row, settings.get("temperature", 1.0), top_k=len(mask))
        assert mask == ids
        assert logprob.item() == pytest.approx(logprobs[ids.index(token)].item(), abs=1e-5)
        torch.testing.assert_close(mask_logprobs.double(), logprobs, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [1, 100, 2049, 20_011])
def test_masks_and_logprobs_match_a_full_sort(vocab_size, dtype):
    logits = random_logits(vocab_size, dtype)
    for top_k in [1, 511, 512, 513, vocab_size]:
        check(logits, top_k=top_k)
    check(logits, top_k=512, top_p=0.95, temperature=0.7)
    check(logits, top_k=-1, top_p=0.9, temperature=1.3)
    check(logits, top_p=0.001)
    check(logits, min_p=0.05, temperature=0.7)
    check(logits, min_p=1.0)
    check(logits, min_p=0.01, top_p=0.8)
    check(logits, min_p=0.02, top_k=40, top_p=0.9, temperature=2.0)
    check(logits, top_k=5, temperature=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_vocabulary_matches_a_full_sort(dtype):
    logits = random_logits(151_936, dtype)
    check(logits, top_k=512, top_p=0.95)
    check(logits, top_p=0.95)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", [1, 3, 100, 2049])
def test_min_tokens_to_keep_matches_a_full_sort(vocab_size, dtype):
    rng, logits = np.random.default_rng(vocab_size), random_logits(vocab_size, dtype)
    choices = {
        "temperature": [0.05, 1, 2],
        "top_k": [0, 1, 5, 512],
        "top_p": [0.001, 0.5, 0.95, 1],
        "min_p": [0, 0.2, 1],
    }
    for least in [2, 3, 8, 512] * 10:
        settings = {name: rng.choice(values).item() for name, values in choices.items()}
        if settings["top_p"] == 1 and (settings.pop("top_p"), settings["top_k"], settings["min_p"]) == (1, 0, 0):
            continue  # nothing truncates, so there is no mask
        check(logits, min_tokens_to_keep=least, **settings)


def test_asking_for_mask_logprobs_changes_nothing_else_and_skips_rows_without_a_mask():
    logits, settings = random_logits(300, torch.float32)[:4], {"top_k": [3, 0, 3, 5], "temperature": [0, 1, 1, 1]}
    plain, scored = (sample(logits, seeds=1, want_mask_logprobs=wanted, **settings) for wanted in (False, True))
    assert plain.mask_logprobs is None and plain.masks == scored.masks and plain.logprobs.equal(scored.logprobs)
    assert [part.exp().sum().item() for part in scored.mask_logprobs.split([3, 5])] == pytest.approx([1, 1])


def test_ties_go_to_the_lower_id():
    logits = torch.tensor([[-1.0, -0.0, 0.0, -0.0, 0.0]])
    assert sample(logits, top_k=2).masks.to_lists() == [[1, 2]]
    assert sample(logits[:, 1:], top_p=0.5).masks.to_lists() == [[0, 1]]
    assert sample(logits, temperature=0).tokens.tolist() == [1]


def test_greedy_untruncated_and_unwilling_rows_carry_no_mask():
    logits = random_logits(300, torch.float32)[0].expand(4, -1) / 5
    out = sample(logits, temperature=[0, 0.5, 1, 1], top_k=[3, 0, 3, 3], want_masks=[True, True, False, True], seeds=7)
    assert out.masks.counts.tolist() == [0, 0, 0, 3]
    assert out.tokens[0] == logits[0].argmax()
    assert out.logprobs[0].item() == pytest.approx(logits[0].log_softmax(0).max().item(), abs=1e-5)
    assert out.logprobs[1].item() == pytest.approx((logits[1] * 2).log_softmax(0)[out.tokens[1]].item(), abs=1e-5)
    assert (out.tokens[2], out.logprobs[2]) == (out.tokens[3], out.logprobs[3])


def test_a_row_does_not_depend_on_its_neighbours_or_on_threads():
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.normal(0, 3, (48, 49_152))).bfloat16()
    settings = {
        "temperature": torch.tensor(rng.choice([0, 0.7, 1], 48)),
        "top_k": torch.tensor(rng.choice([0, 4, 512, 3000], 48)),
        "top_p": rng.choice([0.5, 0.95, 1], 48),
        "min_p": rng.choice([0, 0.01], 48).tolist(),
        "min_tokens_to_keep": rng.choice([1, 2, 9], 48),
        "seeds": [-1, (1 << 64) - 2, *np.arange(46)],
    }
    together = sample(logits, **settings)
    for i in range(48):
        alone = sample(logits[i : i + 1], **{name: values[i] for name, values in settings.items()})
        assert (alone.tokens, alone.logprobs) == (together.tokens[i], together.logprobs[i])
        assert alone.masks == together.masks[i : i + 1]


@pytest.mark.parametrize("seeds", [None, np.arange(40_000), np.arange(40_000) << 32], ids=["none", "low", "high"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"top_k": 12, "top_p": 0.9, "temperature": 0.7}, {"min_p": 0.1}, {"top_p": 0.01, "min_tokens_to_keep": 3}],
    ids=str,
)
def test_draws_follow_the_reported_distribution(settings, seeds):
    torch.manual_seed(0)
    logits = torch.randn(40)
    out = sample(logits.expand(40_000, -1), seeds=seeds, **settings)
    drawn, first, observed = np.unique(out.tokens.numpy(), return_index=True, return_counts=True)
    reported = out.logprobs[first].double().exp().numpy()
    assert drawn.tolist() == reference(logits, **settings)[0]
    assert reported.sum() == pytest.approx(1, abs=1e-5)
    assert chisquare(observed, reported / reported.sum() * 40_000).pvalue > 1e-3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("columns", "value"), [(0, torch.nan), (-1, -torch.nan), (2500, torch.inf), (slice(None), -torch.inf)]
)
def test_a_row_that_is_no_distribution_is_named(columns, value, temperature, dtype):
    logits = torch.zeros(3, 5000, dtype=dtype)
    logits[1, columns] = value
    with pytest.raises(ValueError, match="row 1"):
        sample(logits, top_k=2, temperature=temperature)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", torch.nan),
        ("top_p", 0),
        ("top_p", [0.5, 1.5]),
        ("min_p", 2),
        ("min_tokens_to_keep", 0),
        ("min_tokens_to_keep", 1.5),
        ("top_k", 1.5),
        ("top_k", [1, 2, 3]),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        sample(torch.zeros(2, 4), **{name: value})


def test_an_empty_batch_gives_empty_results():
    out = sample(torch.zeros(0, 4), top_k=2)
    assert len(out.tokens) == len(out.logprobs) == len(out.masks) == 0


def test_a_new_process_loads_the_cached_kernel_and_no_vllm():
    sample(torch.zeros(1, 4))
    code = """
import sys, torch
from prime_rl.inference.sampler import kernels, sample
sample(torch.zeros(1, 4))
assert kernels.sample_rows.stats.cache_hits and not kernels.sample_rows.stats.cache_misses
assert "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
