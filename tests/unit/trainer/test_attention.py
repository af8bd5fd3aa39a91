import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from prime_rl.trainer.model import attention
from prime_rl.trainer.model.attention import TreeAttention, Visibility
from prime_rl.trainer.packing import IDLE, pack_sequences
from tests.trainer_cases import group_of, random_sequences

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SCALE = 0.3


def random_pack(seed, count=14):
    torch.manual_seed(seed)
    (micro_batch,) = pack_sequences(random_sequences(np.random.default_rng(seed), count), 10_000)
    return micro_batch


def random_states(micro_batch, widths=(8, 8, 8), **options):
    shapes = [(1, heads, len(micro_batch.token_ids), width) for heads, width in zip((4, 2, 2), widths, strict=True)]
    return [torch.randn(shape, **options).requires_grad_() for shape in shapes]


def plain_attention(states, path, window):
    distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
    sees = (distance >= 0) & (distance < (window or len(path)))
    alone = (each[:, :, path].cpu().double() for each in states)
    return scaled_dot_product_attention(*alone, sees, scale=SCALE, enable_gqa=True)[0].transpose(0, 1)


def assert_equals_each_sequence_alone(output, micro_batch, states, window, tolerance=1e-5):
    actual = output[0, np.concatenate(micro_batch.paths)].cpu().double()
    expected = torch.cat([plain_attention(states, path, window) for path in micro_batch.paths])
    direction = torch.randn_like(actual)
    results = [(each, *torch.autograd.grad(each, states, direction)) for each in (actual, expected)]
    for found, wanted in zip(*results, strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).abs().max() <= tolerance * max(1, wanted.abs().max())


@pytest.mark.parametrize("window", [None, 1, 5, 17])
@pytest.mark.parametrize("seed", range(10))
def test_tiles_equal_each_sequence_alone(seed, window, monkeypatch):
    monkeypatch.setattr(attention, "MIN_QUERIES", 2 * seed)
    monkeypatch.setattr(attention, "MAX_GATHERED_KEYS", 7 * seed % 12)
    monkeypatch.setattr(attention, "MAX_MASKED_STRETCH", 10 - seed)
    micro_batch = random_pack(seed)
    states = random_states(micro_batch, (8, 8, (8, 4, 12)[seed % 3]))
    assert_equals_each_sequence_alone(TreeAttention(micro_batch)(*states, SCALE, window), micro_batch, states, window)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.bfloat16, 0.02),
        pytest.param("cuda", torch.bfloat16, 0.02, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
    ],
)
def test_a_group_with_a_long_prompt_equals_each_sequence_alone(device, dtype, tolerance, window):
    torch.manual_seed(0)
    (micro_batch,) = pack_sequences(group_of(1100, [300, 20, 30]), 10_000)
    states = random_states(micro_batch, device=device, dtype=dtype)
    assert_equals_each_sequence_alone(
        TreeAttention(micro_batch)(*states, SCALE, window), micro_batch, states, window, tolerance
    )


@pytest.mark.parametrize("window", [None, 1, 5, 17])
@pytest.mark.parametrize("seed", range(5))
def test_the_block_mask_lets_through_exactly_the_pairs_of_each_sequence(seed, window, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_NODES", block := 2 + seed)
    micro_batch = random_pack(seed)
    mask = attention.block_mask(Visibility.of(micro_batch, window), CPU)
    nodes = torch.arange(mask.seq_lengths[0])
    expected = torch.eye(len(nodes), dtype=torch.bool)
    for path in micro_batch.paths:
        for position, node in enumerate(path):
            expected[node, path[max(0, position + 1 - (window or len(path))) : position]] = True

    def pairs_in(counts, columns):
        listed = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
        return torch.zeros_like(listed).scatter(1, columns[0, 0].long(), listed)[nodes // block][:, nodes // block]

    checked, whole = (
        pairs_in(mask.kv_num_blocks, mask.kv_indices),
        pairs_in(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert not (checked & whole).any()
    assert torch.equal(whole | (checked & mask.mask_mod(0, 0, nodes[:, None], nodes)), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_equals_each_sequence_alone_when_it_is_not_compiled(monkeypatch):
    """torch has no compiled backward pass for a CPU, and for that reason refuses the plain one too."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(attention, "_kernel", lambda: flex_attention.flex_attention)
    states = random_states(micro_batch := random_pack(0), (8, 8, 4))
    output = attention.flex_attend(*states, attention.block_mask(Visibility.of(micro_batch, 9), CPU), SCALE)
    assert_equals_each_sequence_alone(output, micro_batch, states, 9)


def test_each_pair_that_is_seen_lies_in_one_tile(monkeypatch):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        for name in ("MIN_QUERIES", "MAX_GATHERED_KEYS", "MAX_MASKED_STRETCH"):
            monkeypatch.setattr(attention, name, int(rng.integers(1, 24)))
        visibility = Visibility.of(random_pack(seed), int(rng.integers(1, 60)))
        nodes = np.arange(len(visibility.ends))
        counts = np.zeros((len(nodes), len(nodes)), int)
        for tile in attention.cut_into_tiles(visibility):
            queries, keys = nodes[tile.queries], torch.from_numpy(nodes)[tile.keys].numpy()
            sees = np.ones((len(queries), len(keys)), bool) if tile.bias is None else (tile.bias == 0).numpy()
            assert sees.any(axis=1).all() and (counts[queries].any(axis=1) != tile.first).all()
            counts[np.ix_(queries, keys)] += np.tril(sees) if tile.causal else sees
        assert np.array_equal(counts, visibility.table(slice(0, len(nodes)), nodes))


def test_an_idle_ranks_token_sees_itself():
    states = random_states(IDLE)
    assert torch.equal(TreeAttention(IDLE)(*states, SCALE)[0, 0, ::2], states[2][0, :, 0])


@pytest.mark.parametrize("window", [None, 4096])
def test_a_long_prompt_with_16_answers_takes_little_more_than_the_needed_products(window):
    (micro_batch,) = pack_sequences(group_of(8000, [512] * 16), 10**6)
    needed, visibility = (
        np.minimum(micro_batch.positions + 1, window or 10**6).sum(),
        Visibility.of(micro_batch, window),
    )
    mask = attention.block_mask(visibility, CPU)
    assert needed <= sum(tile.pairs for tile in attention.cut_into_tiles(visibility)) < 1.2 * needed
    assert needed <= (mask.kv_num_blocks + mask.full_kv_num_blocks).sum() * attention.BLOCK_NODES**2 < 1.2 * needed


def test_the_backward_pass_keeps_only_the_states_and_the_output():
    (micro_batch,) = pack_sequences(group_of(400, [70] * 16), 10**6)
    states, kept = random_states(micro_batch), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.untyped_storage()), lambda _: None):
        output = TreeAttention(micro_batch)(*states, SCALE)
    assert sum(each.nbytes() for each in kept) < 1.05 * sum(each.nbytes for each in (*states, output))
    assert all(tile.bias is None for tile in attention.cut_into_tiles(Visibility.of(micro_batch)))


def test_work_grows_linearly_with_the_pack_and_short_answers_share_tiles():
    few, many = (
        attention.cut_into_tiles(Visibility.of(*pack_sequences(group_of(30, [20] * n), 10**6))) for n in (100, 1000)
    )
    assert sum(tile.pairs for tile in many) < 10.5 * sum(tile.pairs for tile in few)
    assert len(many) <= 1 + 1000 // 2


@pytest.mark.slow
@pytest.mark.preloaded
@pytest.mark.parametrize(
    ("capability", "head_size", "limit"), [(80, 256, 166912), (86, 128, 101376), (89, 256, 101376), (90, 256, 232448)]
)
def test_flex_attention_compiles_both_ways_within_a_gpus_shared_memory(capability, head_size, limit):
    command = [
        sys.executable,
        Path(__file__).with_name("flex_compilation.py"),
        *map(str, (capability, 16, 4, head_size)),
    ]
    printed = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, stdout=subprocess.PIPE, check=True)
    forward, backward = json.loads(printed.stdout.splitlines()[-1])
    assert 0 < forward <= limit and 0 < backward <= limit
