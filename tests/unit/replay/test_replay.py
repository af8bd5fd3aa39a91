import itertools
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from prime_rl.inference.sampler import sample
from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay import (
    full_kl,
    full_scores,
    functions,
    log_kept_mass,
    mask_logprobs,
    mask_mass,
    replay_logprobs,
    replay_scores,
    tiles,
    top_ids,
)

pytestmark = pytest.mark.usefixtures("two_threads")

F32, BF16 = torch.float32, torch.bfloat16
DTYPES = [(F32, F32), (BF16, BF16), (BF16, F32), (F32, BF16)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def case(widths, vocab_size=4500, width=40, dtypes=(F32, F32), device="cpu"):
    """hidden, weight, tokens, masks, temperature"""
    rng = np.random.default_rng(0)
    rows = [rng.choice(vocab_size, size, replace=False) for size in widths]
    hidden = torch.tensor(rng.normal(size=(len(rows), width)), dtype=dtypes[0], device=device, requires_grad=True)
    weight = torch.tensor(rng.normal(0, 0.3, (vocab_size, width)), dtype=dtypes[1], device=device, requires_grad=True)
    tokens = torch.tensor([row[0] for row in rows], dtype=torch.long, device=device)
    temperature = torch.tensor(rng.uniform(0.5, 1.5, len(rows)), dtype=F32, device=device)
    return hidden, weight, tokens, SamplingMasks.from_lists(rows, vocab_size), temperature


def reference(hidden, weight, tokens, masks, temperature):
    logits = hidden.double() @ weight.double().T / temperature[:, None]
    if masks is not None:
        bias = torch.full_like(logits, -torch.inf)
        for i, row in enumerate(masks.to_lists()):
            bias[i, row] = 0
        logits = logits + bias
    logprobs = logits.log_softmax(1)
    return logprobs.gather(1, tokens[:, None])[:, 0].float(), torch.special.entr(logprobs.exp()).sum(1).float()


def assert_same_scores(scores, expected, inputs, tolerance=2e-5):
    torch.testing.assert_close(scores, expected, atol=tolerance, rtol=0)
    assert not scores[1].requires_grad
    upstream = torch.linspace(-1, 2, len(scores[0]), device=scores[0].device)
    grads, expected_grads = (torch.autograd.grad(out[0], inputs, upstream) for out in (scores, expected))
    for grad, wanted in zip(grads, expected_grads, strict=True):
        rounding = 2**-6 if grad.dtype == BF16 else 0
        torch.testing.assert_close(grad, wanted, atol=max(tolerance, rounding * wanted.abs().max() / 2), rtol=rounding)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtypes", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("widths", "vocab_size"),
    [([1, 511, 4500, 512, 2, 513, 1, 13], 4500), ([513, 1250, 1251], 40_000), ([2, 300, 1, 40] * 200, 600)],
    ids=["mixed", "wide", "many"],
)
def test_replay_matches_a_masked_softmax(widths, vocab_size, dtypes, device):
    inputs = case(widths, vocab_size, dtypes=dtypes, device=device)
    assert_same_scores(replay_scores(*inputs), reference(*inputs), inputs[:2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_full_head_matches_a_softmax(autocast, device):
    hidden, weight, tokens, _, temperature = case([1] * 520, device=device)
    for tensor in (hidden, weight):
        tensor.data = tensor.data.bfloat16().float()  # so that autocast has nothing to round but the logits
    with torch.autocast(device, BF16, enabled=autocast):
        scores = full_scores(hidden, weight, tokens, temperature)
    expected = reference(hidden, weight, tokens, None, temperature)
    torch.testing.assert_close(scores, expected, atol=2e-5, rtol=0)
    assert_same_scores(scores, expected, (hidden, weight), 0.07 if autocast else 2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, F32, torch.float64], ids=str)
@pytest.mark.parametrize("widening", [False, True])
def test_a_products_sums_are_not_rounded_to_its_factors(widening, dtype, device, monkeypatch):
    if widening:
        monkeypatch.setattr(tiles, "_amx_gemm", lambda: None)
    left, right = (each.detach() for each in case([1] * 37, 101, dtypes=(dtype, dtype), device=device)[:2])
    for factors in [
        (left, right),
        (left[::2, 1:], right[3:, 1:]),
        (left[:0], right),
        (left[:1], right.T.contiguous().T),
    ]:
        expected = (factors[0].double() @ factors[1].double().T).float()
        with torch.autocast(device, BF16):
            torch.testing.assert_close(tiles.float32_product(*factors), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kept_ids", [0, 10**6])
def test_the_results_do_not_depend_on_how_the_masks_are_cut_into_parts(kept_ids, device, monkeypatch):
    for name, value in {"PART_IDS": 700, "SPARSE_ROWS": 7, "DENSE_ROWS": 3, "KEPT_IDS": kept_ids}.items():
        monkeypatch.setattr(functions, name, value)
    inputs = case(np.random.default_rng(0).choice([1, 2, 3, 30, 500, 513, 4500], 60), device=device)
    assert_same_scores(replay_scores(*inputs), reference(*inputs), inputs[:2])
    assert_same_distributions(*inputs)
    hidden, weight, tokens, masks, temperature = inputs
    full = reference(hidden, weight, tokens, None, temperature)[0]
    torch.testing.assert_close(mask_mass(hidden, weight, masks, temperature)[0], (full - reference(*inputs)[0]).exp())
    tokens[-1] = 4500
    with pytest.raises(ValueError, match="token 4500 at position 59"):
        replay_scores(*inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("logprob_weight", [None, 0.7])
def test_the_entropy_has_a_gradient_when_asked(logprob_weight, replay, device):
    hidden, weight, tokens, masks, temperature = case([1, 511, 4500, 2, 513, 13] * 90, device=device)
    head = (replay_scores, masks) if replay else (full_scores,)
    scores = head[0](hidden, weight, tokens, *head[1:], temperature, entropy_grad=True)
    logits = hidden.double() @ weight.double().T / temperature[:, None]
    if replay:
        inside = np.unpackbits(masks.to_bitsets(), axis=1, count=4500, bitorder="little")
        logits = logits.masked_fill(torch.from_numpy(inside == 0).to(device), -1e4)
    expected = logits.log_softmax(1)[range(len(tokens)), tokens], -(logits.softmax(1) * logits.log_softmax(1)).sum(1)

    def gradients(logprobs, entropy):
        total = entropy if logprob_weight is None else entropy + logprob_weight * logprobs
        return torch.autograd.grad((total * torch.linspace(-1, 2, len(total), device=device)).sum(), (hidden, weight))

    torch.testing.assert_close(gradients(*scores), gradients(*expected), atol=2e-5, rtol=1e-5)


def assert_same_distributions(hidden, weight, _, masks, temperature, tolerance=2e-5):
    logits = hidden.double() @ weight.double().T / temperature[:, None]
    rows = [row[ids].log_softmax(0) for row, ids in zip(logits.unbind(), masks.to_lists(), strict=True)]
    found, expected = mask_logprobs(hidden, weight, masks, temperature), torch.cat(rows).float()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    nothing = torch.zeros(())
    assert_same_scores((found.exp(), nothing), (expected.exp(), nothing), (hidden, weight), tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtypes", DTYPES[:3], ids=str)
@pytest.mark.parametrize("widths", [[1, 511, 4500, 512, 2, 513, 1, 13, 1], [513] * 515], ids=["mixed", "many wide"])
def test_mask_logprobs_are_a_softmax_over_each_mask(widths, dtypes, device):
    assert_same_distributions(*case(widths, dtypes=dtypes, device=device))


def test_a_mask_of_a_whole_large_vocabulary_keeps_its_precision():
    hidden, weight, *rest = case([150_000], vocab_size=150_000, width=8)
    assert_same_distributions(hidden, (5 * weight).detach().requires_grad_(), *rest)


@pytest.mark.parametrize("rows", [[], [[]], [[], [3], [], [7]]], ids=str)
def test_mask_logprobs_of_no_ids_and_of_single_ids_read_nothing(rows):
    hidden, weight = torch.full((len(rows), 4), torch.nan, requires_grad=True), torch.ones(10, 4, requires_grad=True)
    logprobs = mask_logprobs(hidden, weight, SamplingMasks.from_lists(rows, 10))
    logprobs.sum().backward()
    assert logprobs.tolist() == [0.0] * sum(map(len, rows)) and not weight.grad.any() and not hidden.grad.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("forward", [False, True])
def test_the_full_kl_and_the_top_ids_match_all_the_logits(forward, device):
    hidden, weight, _, _, temperature = case([1] * 520, device=device)
    other = case([1] * 520, width=24, device=device)[:2]
    log_p, log_t = (
        (h.double() @ w.double().T / temperature[:, None]).log_softmax(1) for h, w in ((hidden, weight), other)
    )
    assert top_ids(hidden, weight, 3).equal(log_p.topk(3).indices)
    first, second = (log_t, log_p) if forward else (log_p, log_t)
    expected, nothing = (first.exp() * (first - second)).sum(1).float(), torch.zeros(())
    found = full_kl(hidden, weight, *other, temperature, temperature, forward=forward)
    assert torch.autograd.grad(found.sum(), other, retain_graph=True, allow_unused=True) == (None, None)
    assert_same_scores((found, nothing), (expected, nothing), (hidden, weight), 1e-4)


def test_a_wide_mask_may_miss_whole_tiles_and_the_largest_logit():
    hidden, weight, _, _, temperature = case([1, 1])
    weight.data[2100] = 100 * hidden.data.sum(0)
    inputs = hidden, weight, torch.tensor([3000, 5]), SamplingMasks.from_lists([range(3000, 4500), range(600)], 4500)
    assert_same_scores(replay_scores(*inputs, temperature), reference(*inputs, temperature), (hidden, weight))


def test_mask_mass_is_the_probability_inside_the_mask():
    hidden, weight, tokens, masks, temperature = case([1, 13, 513, 4500])
    mass, entropy = mask_mass(hidden, weight, masks, temperature)
    full, full_entropy = reference(hidden, weight, tokens, None, temperature)
    torch.testing.assert_close(mass, (full - reference(hidden, weight, tokens, masks, temperature)[0]).exp())
    torch.testing.assert_close(entropy, full_entropy)
    assert not mass.requires_grad


def test_the_ratio_is_one_with_replay_and_the_kept_mass_without():
    hidden, weight = torch.ones(16, 1), torch.tensor([[0.5], [0.3], [0.15], [0.05]]).log()
    out = sample(hidden @ weight.T, top_k=2, seeds=range(16))
    with_replay = replay_logprobs(hidden, weight, out.tokens, out.masks)
    without, _ = full_scores(hidden, weight, out.tokens)
    torch.testing.assert_close((with_replay - out.logprobs).exp(), torch.ones(16))
    torch.testing.assert_close((without - out.logprobs).exp(), torch.full((16,), 0.8))


@pytest.mark.parametrize("widths", [[], [1, 1]])
def test_a_batch_with_nothing_to_learn_has_zero_gradients(widths):
    hidden, weight, tokens, masks, _ = case(widths)
    hidden.data.fill_(torch.nan)  # never read
    logprobs = replay_logprobs(hidden, weight, tokens, masks, temperature=0.7)
    logprobs.sum().backward()
    assert logprobs.tolist() == [0.0] * len(widths)
    assert not hidden.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("widths", [[1], [5, 1, 40], [5, 600]], ids=str)
def test_gradients_accumulate_into_a_dense_grad(widths, tied, device):
    hidden, weight, tokens, masks, temperature = case(widths, device=device)

    def loss(head):
        states = hidden + torch.nn.functional.embedding(tokens, weight) if tied else hidden
        return head(states, weight, tokens, masks, temperature)[0].sum()

    (expected,) = torch.autograd.grad(loss(reference), weight)
    for passes in [1, 2, 3]:
        loss(replay_scores).backward()
        torch.testing.assert_close(weight.grad, passes * expected)
    torch.testing.assert_close(torch.autograd.grad(loss(replay_scores), weight)[0], expected)


def test_a_frozen_strided_half_precision_weight_works():
    hidden, weight, *rest = case([3, 600])
    weight = weight.detach().half().T.contiguous().T
    assert_same_scores(replay_scores(hidden, weight, *rest), reference(hidden, weight, *rest), [hidden])


class LargestNewTensor(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if not func._schema.is_mutable and not func.is_view:
            dense = [leaf for leaf in tree_leaves(out) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse]
            self.elements = max([self.elements, *(tensor.numel() for tensor in dense)])
        return out


def test_no_tensor_is_near_tokens_by_vocabulary():
    inputs = case([2, 1300] * 150, vocab_size=40_000, width=8)
    with LargestNewTensor() as largest:
        replay_logprobs(*inputs).sum().backward()
        mask_logprobs(*inputs[:2], *inputs[3:]).sum().backward()
        full_kl(*inputs[:2], *inputs[:2]).sum().backward()
    assert 0 < largest.elements < 300 * 40_000 / 10


@pytest.mark.parametrize("size", [500, 600], ids=["narrow", "wide"])
@pytest.mark.parametrize("head", [replay_logprobs, mask_logprobs])
def test_memory_does_not_grow_with_the_number_of_masks(head, size, monkeypatch):
    for name, value in {"PART_IDS": 20_000, "DENSE_ROWS": 40, "KEPT_IDS": 0}.items():
        monkeypatch.setattr(functions, name, value)

    def extra_bytes(rows):
        hidden, weight, tokens, masks, _ = case([size] * rows, width=2)
        arguments = (tokens, masks) if head is replay_logprobs else (masks,)
        head(hidden, weight, *arguments).sum().backward()  # compiles the kernels
        tracemalloc.start()  # sees NumPy's arrays, and the profiler torch's
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            (result := head(hidden, weight, *arguments)).sum().backward()
            arrays = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        tensors = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()
        return arrays + tensors - result.nbytes

    assert extra_bytes(400) - extra_bytes(80) < 320 * size * 0.5  # half a byte for each further id


def test_narrow_masks_add_into_an_existing_grad_without_a_copy_of_it():
    inputs = case([5, 40])
    inputs[1].grad = torch.zeros_like(inputs[1])
    with LargestNewTensor() as largest:
        replay_logprobs(*inputs).sum().backward()
    assert largest.elements < inputs[1].numel() / 10
    assert inputs[1].grad.any()


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_touched_rows_reach_a_float32_grad_a_block_at_a_time_unrounded_and_its_hooks_run(dtype, monkeypatch):
    monkeypatch.setattr("prime_rl.trainer.replay.sparse._CPU_BLOCK", 100 * 400)
    hidden, weight, *rest = case([100] * 30, width=400, dtypes=(dtype, dtype))
    exact = weight.detach().float().requires_grad_()
    reference(hidden.detach(), exact, *rest)[0].sum().backward()
    weight.grad_dtype, seen = F32, []
    weight.grad = torch.ones_like(exact)
    weight.register_post_accumulate_grad_hook(lambda done: seen.append(done.grad))
    with LargestNewTensor() as largest:
        replay_logprobs(hidden, weight, *rest).sum().backward()
    assert largest.elements == 100 * 400
    torch.testing.assert_close(seen, [1 + exact.grad], atol=1e-4, rtol=0)


def test_a_tied_weight_trains_under_fsdp2(tmp_path):
    from torch.distributed.fsdp import fully_shard

    _, weight, tokens, masks, temperature = case([5, 1, 40, 600])

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(weight.detach().clone())

        def forward(self):
            return replay_logprobs(self.weight[tokens], self.weight, tokens, masks, temperature).sum()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        model = fully_shard(Model(), mesh=mesh, reshard_after_forward=True)
        for last in [False, True]:
            model.set_requires_gradient_sync(last)
            model().backward()
        grad = model.weight.grad.full_tensor()
        with pytest.raises(ValueError, match="sharded"):
            replay_logprobs(weight[tokens], model.weight, tokens, masks)
    finally:
        torch.distributed.destroy_process_group()
    reference(weight[tokens], weight, tokens, masks, temperature)[0].sum().backward()
    torch.testing.assert_close(grad, 2 * weight.grad)


@pytest.mark.parametrize("row", [[], [3], [3, 4], range(1, 600)], ids=len)
def test_a_token_outside_its_mask_is_named(row):
    masks = SamplingMasks.from_lists([[0, 1], row], 1000)
    with pytest.raises(ValueError, match="token 0 at position 1"):
        replay_logprobs(torch.ones(2, 4), torch.ones(1000, 4), torch.tensor([0, 0]), masks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.ones(2, 5)}, "expected hidden"),
        ({"weight": torch.ones(9, 4)}, "vocabulary of 10"),
        ({"tokens": torch.tensor([0])}, "2 integer tokens"),
        ({"masks": SamplingMasks.from_lists([[0]], 10)}, "one mask for each"),
        ({"temperature": 0.0}, "positive"),
        ({"temperature": torch.ones(3)}, "one temperature or 2"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(change, message):
    masks = SamplingMasks.from_lists([[0, 1], [0, 9]], 10)
    inputs = {"hidden": torch.ones(2, 4), "weight": torch.ones(10, 4), "tokens": torch.tensor([0, 0]), "masks": masks}
    with pytest.raises(ValueError, match=message):
        replay_logprobs(**inputs | change)


def test_the_full_head_names_a_token_outside_the_vocabulary():
    with pytest.raises(ValueError, match="token -100 at position 1"):
        full_scores(torch.ones(2, 4), torch.ones(10, 4), torch.tensor([0, -100]))


def dense_kept_mass(hidden, weight, masks, temperature):
    """The log of each mask's mass, and the logprobs among the ids outside it."""
    logprobs = (hidden.double() @ weight.double().T / temperature[:, None]).log_softmax(1)
    inside = torch.from_numpy(np.unpackbits(masks.to_bitsets(), axis=1, count=len(weight), bitorder="little") > 0)
    inside = inside.to(hidden.device)
    tails = logprobs.detach().masked_fill(inside, -torch.inf).log_softmax(1).nan_to_num(-np.inf, neginf=-np.inf)
    return logprobs.masked_fill(~inside, -torch.inf).logsumexp(1), tails


def assert_unbiased_kept_mass(draws, device="cpu", vocab_size=6):
    """Each token is repeated for every possible run of draws, and weighted by that run's probability."""
    hidden, weight, _, masks, temperature = case([1, 2, vocab_size - 1], vocab_size, device=device)
    exact, tails = dense_kept_mass(hidden, weight, masks, temperature)
    runs = torch.tensor(list(itertools.product(range(vocab_size), repeat=draws)), device=device)
    rows, which = tails[:, runs].isfinite().all(2).nonzero().T
    logprobs = tails[rows[:, None], runs[which]]
    found = log_kept_mass(hidden[rows], weight, masks.take(rows.cpu()), runs[which], logprobs, temperature[rows])
    torch.testing.assert_close(found.double(), exact[rows], atol=1e-5, rtol=0)
    mean = torch.autograd.grad((logprobs.sum(1).exp() * found).sum(), (hidden, weight))
    torch.testing.assert_close(mean, torch.autograd.grad(exact.sum(), (hidden, weight)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("draws", [1, 2, 4])
def test_on_policy_the_kept_mass_is_exact_and_its_mean_gradient_is_the_dense_one(draws, device):
    assert_unbiased_kept_mass(draws, device)


@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("draws", [0, 4])
def test_the_kept_mass_of_narrow_wide_and_whole_masks_comes_from_the_samplers_draws_or_the_dense_head(draws, dtypes):
    hidden, weight, _, _, temperature = case([1] * 5, dtypes=dtypes)
    temperature[1] = 0.01  # the tail underflows
    logits = (hidden.float() @ weight.float().T).detach()
    drawn = sample(logits, temperature=temperature, top_k=[1, 3, 600, 4499, 4500], tail_samples=4)
    tails = (torch.from_numpy(each[:, :draws]) for each in drawn.tails)
    found = log_kept_mass(hidden, weight, drawn.masks, *tails, temperature)
    exact, _ = dense_kept_mass(hidden, weight, drawn.masks, temperature)
    assert ((found - exact) * temperature).abs().max() < 2e-5  # the temperature divides the logits' rounding too
    gradients = [torch.autograd.grad(each.sum(), (hidden, weight)) for each in (found, exact)]
    assert all(each.isfinite().all() for each in gradients[0])
    if not draws and dtypes == (F32, F32):
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_masks_with_no_tail_at_all_keep_everything_and_have_no_gradient():
    hidden, weight, _, masks, _ = case([6, 6], vocab_size=6)
    found = log_kept_mass(hidden, weight, masks, torch.zeros(2, 3, dtype=torch.int32), torch.full((2, 3), -torch.inf))
    assert not any(each.any() for each in (found, *torch.autograd.grad(found.sum(), (hidden, weight))))


@pytest.mark.parametrize(
    ("ids", "logprobs", "message"),
    [([[3], [10]], [[0.0], [0.0]], "id 10 at position 1"), ([[3], [4]], [0.0, 0.0], "one shape")],
)
def test_draws_that_do_not_fit_are_refused(ids, logprobs, message):
    with pytest.raises(ValueError, match=message):
        log_kept_mass(torch.ones(2, 4), torch.ones(10, 4), SamplingMasks.from_lists([[0], [1]], 10), ids, logprobs)


# Triton picks its interpreter or its compiler at import, so each of these two runs in a process of its own.


def interpret_the_triton_kernels():
    from prime_rl.trainer.replay import gpu_kernels, sparse

    sparse._kernels = lambda _: gpu_kernels
    for dtypes in DTYPES[:3]:
        inputs = case([1, 2, 16, 17, 33, 40], vocab_size=40, width=300, dtypes=dtypes)
        assert_same_scores(replay_scores(*inputs), reference(*inputs), inputs[:2])
    assert_same_distributions(*inputs)
    assert_unbiased_kept_mass(2, vocab_size=4)
    assert "prime_rl.trainer.replay.cpu_kernels" not in sys.modules


def compile_the_triton_kernels():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from prime_rl.trainer.replay.gpu_kernels import BLOCKS, dots_kernel, weighted_sums_kernel

    constants = {"WIDTH": 1024, **BLOCKS}
    for kernel, types in [
        (dots_kernel, ["*bf16", "*fp32", "*i32", "*i32", "*fp32", "i32"]),
        (weighted_sums_kernel, ["*fp32", "*i64", "*i32", "*fp32", "*bf16"]),
    ]:
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        for arch in [80, 90]:
            compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", arch, 32))
            assert f"sm_{arch}" in compiled.asm["ptx"]
            assert compiled.asm["cubin"]


@pytest.mark.parametrize(
    ("check", "interpret"), [("interpret_the_triton_kernels", "1"), ("compile_the_triton_kernels", "0")]
)
def test_the_triton_kernels_hold_without_a_gpu(check, interpret, tmp_path):
    env = {"TRITON_INTERPRET": interpret, "CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path)}
    code = f"import runpy; runpy.run_path({__file__!r})[{check!r}]()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | env, check=True)


@pytest.mark.parametrize("device", DEVICES)
def test_every_head_follows_a_soft_cap(device):
    hidden, weight, tokens, masks, temperature = case([1, 2, 40, 513, 4400], device=device)
    inside = torch.zeros(len(masks), len(weight), dtype=torch.bool, device=device)
    for row, ids in zip(inside, masks.to_lists(), strict=True):
        row[ids] = True
    products = hidden.double() @ weight.double().T
    full, other = ((cap * (products / cap).tanh() / temperature[:, None]).log_softmax(1) for cap in (1.5, 4.0))
    kept, other = full.masked_fill(~inside, -torch.inf).log_softmax(1), other.detach()
    draws = (~inside).float().topk(3).indices
    log_r = full.masked_fill(inside, -torch.inf).log_softmax(1).gather(1, draws).detach()
    log_inside = full.masked_fill(~inside, -torch.inf).logsumexp(1)
    estimate = log_inside - log_inside.logaddexp((full.gather(1, draws) - log_r).logsumexp(1) - np.log(3))
    head, cap = (hidden, weight), {"soft_cap": 1.5}
    pairs = [
        (replay_logprobs(*head, tokens, masks, temperature, **cap), kept.gather(1, tokens[:, None])[:, 0]),
        (mask_logprobs(*head, masks, temperature, **cap), kept[inside]),
        (full_scores(*head, tokens, temperature, entropy_grad=True, **cap)[1], -(full.exp() * full).sum(1)),
        (log_kept_mass(*head, masks, draws, log_r, temperature, **cap), estimate),
        (log_kept_mass(*head, masks, draws[:, :0], log_r[:, :0], temperature, **cap), log_inside),
        (
            full_kl(*head, *head, temperature, temperature, other_soft_cap=4.0, **cap),
            (full.exp() * (full - other)).sum(1),
        ),
    ]
    for found, expected in pairs:
        upstream = torch.linspace(-1, 1, len(found), device=device)
        gradients = (torch.autograd.grad(each, head, upstream, retain_graph=True) for each in (found, expected.float()))
        torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=0)
        torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(mask_mass(*head, masks, temperature, **cap)[0], log_inside.exp().float())
