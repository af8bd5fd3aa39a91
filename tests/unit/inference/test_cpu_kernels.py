"""The CPU server's kernels, held against plain torch."""

import numpy as np
import pytest
import torch
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from prime_rl.errors import UserError
from prime_rl.inference.cpu import layers
from prime_rl.inference.cpu.attention import BLOCK_SIZE, AttentionPlan, PagedAttention, paged_attention
from prime_rl.inference.cpu.head import EXACT_LOGITS, float32_logits
from prime_rl.inference.cpu.runner_ops import draw, token_seeds
from prime_rl.inference.cpu.sampler import top_logprobs

pytestmark = pytest.mark.usefixtures("two_threads")

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def vllm_config():
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        yield


def plain_attention(query, key, value, window):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1).double() for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * 0.2
    distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
    scores[:, (distance < 0) | (distance >= (window or len(query)))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).to(query.dtype)


def attend_in_chunks(sequences, chunks, window):
    """Feed `chunks[step][request]` tokens at a time through scattered pages that start out as NaN."""
    _, kv_heads, head_size = sequences[0][1].shape
    table = torch.randperm(8 * len(sequences), dtype=torch.int32).view(-1, 8).numpy()
    cache = torch.full((table.size, kv_heads, BLOCK_SIZE, 2 * head_size), torch.nan, dtype=sequences[0][0].dtype)
    done, outputs = np.zeros(len(sequences), np.int32), []
    for sizes in chunks:
        parts = [[each[at : at + size] for each in qkv] for qkv, at, size in zip(sequences, done, sizes, strict=True)]
        query, key, value = map(torch.cat, zip(*parts, strict=True))
        done += sizes
        output = torch.empty_like(query)
        step = AttentionPlan.plan(np.cumsum([0, *sizes]), done, table)
        paged_attention(query, key, value, cache, step, output, scale=0.2, window=window)
        outputs.append(output.split(list(sizes)))
    return [torch.cat(pieces) for pieces in zip(*outputs, strict=True)]


@both_dtypes
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window"), [(9, 3, 64, None), (2, 2, 16, 20), (4, 1, 128, 1), (14, 2, 32, None)]
)
def test_paged_attention_is_plain_attention_however_it_is_chunked(dtype, heads, kv_heads, head_size, window):
    chunks = [(1, 17, 64), (1, 15, 1), (1, 1, 38), (13, 1, 1)]
    lengths = np.sum(chunks, 0).tolist()
    sequences = [[torch.randn(n, h, head_size).to(dtype) for h in (heads, kv_heads, kv_heads)] for n in lengths]
    chunked, at_once = attend_in_chunks(sequences, chunks, window), attend_in_chunks(sequences, [lengths], window)
    for qkv, first, second in zip(sequences, chunked, at_once, strict=True):
        torch.testing.assert_close(first, plain_attention(*qkv, window))
        assert torch.equal(first, second)


def test_attention_that_the_kernel_cannot_do_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"head size of 24.*sinks"):
        PagedAttention(4, 24, 1.0, 4, None, None, "auto", 30.0, "decoder", None, sinks=torch.zeros(4))


@both_dtypes
@pytest.mark.parametrize("width", [64, 24])
def test_fused_layers_match_those_of_vllm(vllm_config, dtype, width):
    x, residual = (4 * torch.randn(2, 7, 3, width)).to(dtype)
    norm, activation = RMSNorm(width, dtype=dtype), SiluAndMul.__new__(SiluAndMul)
    norm.weight.data.uniform_(0.5, 2)
    torch.testing.assert_close(layers.rms_norm(norm, x[:, :2]), norm.forward_native(x[:, :2]))
    torch.testing.assert_close(layers.rms_norm(norm, x, residual), (norm.forward_native(x + residual), x + residual))
    torch.testing.assert_close(layers.silu_and_mul(activation, 10 * x), activation.forward_native(10 * x))


@both_dtypes
def test_fused_rotation_matches_that_of_vllm(vllm_config, dtype):
    rope, positions = RotaryEmbedding(64, 64, 100, 1e4, True, dtype), torch.randint(100, (7,))
    query, key = torch.randn(7, 4 * 64).to(dtype).split([192, 64], -1)
    expected = rope.forward_static(positions, query.float(), key.float(), 64, 64, rope.cos_sin_cache.float(), True)
    expected = tuple(each.to(dtype, copy=True) for each in expected)
    torch.testing.assert_close(layers.rotate(rope, positions, query, key), expected)


@both_dtypes
def test_a_packed_weight_gives_the_plain_product(dtype):
    layer, x = torch.nn.Linear(48, 80, dtype=dtype).requires_grad_(False), torch.randn(5, 48).to(dtype)
    layers.pack_linear(layer, remove_weight=True)
    torch.testing.assert_close(layer.cpu_linear(x, layer.weight, layer.bias), layer(x))


@both_dtypes
@pytest.mark.parametrize("num_top", [0, 1, 20, 101])
def test_top_logprobs_are_those_of_the_truncated_softmax(dtype, num_top):
    logits = torch.randn(4, 101).mul(3).round().to(dtype)  # many ties
    kept, temperature = np.array([1, 7, 50, 101]), np.float32([1, 0.7, 1.3, 1])
    order = logits.argsort(dim=-1, descending=True, stable=True)
    processed = logits / torch.from_numpy(temperature)[:, None]
    processed[order.argsort(-1) >= torch.from_numpy(kept)[:, None]] = -torch.inf
    tokens = order[range(4), kept // 2][:, None]
    plain = processed.log_softmax(-1)

    got = top_logprobs(logits, tokens[:, 0].numpy(), plain.gather(1, tokens)[:, 0].numpy(), temperature, kept, num_top)
    assert torch.equal(got.logprob_token_ids, torch.cat([tokens, order[:, :num_top]], 1))
    torch.testing.assert_close(got.logprobs, plain.gather(1, got.logprob_token_ids))
    assert torch.equal(got.selected_token_ranks, (plain >= plain.gather(1, tokens)).sum(1))


def test_the_draw_under_vllms_own_sampler_follows_the_softmax():
    probabilities, n = torch.tensor([0, 0.5, 0.3, 0, 0.15, 0.05, 0]), 40_000
    one_request = torch.zeros(n, dtype=torch.long)
    tokens = draw(probabilities.log().expand(n, -1), one_request, torch.ones(1), torch.tensor([3]), torch.arange(n))
    shares = tokens.bincount(minlength=7) / n
    torch.testing.assert_close(shares, probabilities, atol=0.01, rtol=0)
    assert not shares[probabilities == 0].any()


def test_neighbouring_seeds_and_positions_share_no_random_numbers():
    seeds, positions = np.divmod(np.arange(-5000, 5000), 100)
    assert len(set(token_seeds(seeds, positions))) == 10_000


def test_a_layer_that_needs_a_compiled_kernel_is_refused_by_name():
    refusal = pytest.raises(UserError, match=r"SomeModel needs the compiled kernel unheard_of.*GPU")
    with refusal, layers.naming_missing_kernels("SomeModel"):
        torch.ops._C.unheard_of(torch.ones(1))
    with pytest.raises(AttributeError), layers.naming_missing_kernels("SomeModel"):
        torch.unheard_of()


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("vocab_size", "padding"), [(5000, 56), (64, 0), (10, 54)])
def test_the_likeliest_logits_are_not_rounded(vocab_size, padding, biased):
    hidden, weight = torch.randn(70, 40).add(3).bfloat16(), torch.randn(vocab_size + padding, 40).sub(1).bfloat16()
    weight[vocab_size:] = 0  # as in GPT-2, the padding's logits are far above all the others
    bias = torch.randn(len(weight)).bfloat16() if biased else None
    exact = torch.nn.functional.linear(hidden.float(), weight.float(), bias.float() if biased else None)
    rounded = exact.bfloat16()
    logits = float32_logits(rounded, hidden, weight, bias, vocab_size)[:, :vocab_size]

    exact, rounded = exact[:, :vocab_size], rounded[:, :vocab_size]
    is_exact = (logits - exact).abs() < 1e-4
    assert (is_exact | (logits == rounded)).all()
    assert is_exact.gather(1, exact.topk(min(EXACT_LOGITS, vocab_size)).indices).all()
    assert is_exact.sum(1).float().mean() < 8 * EXACT_LOGITS
