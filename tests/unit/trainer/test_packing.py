import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from prime_rl.trainer import attention
from prime_rl.trainer.attention import cut_into_blocks, tree_attention
from prime_rl.trainer.packing import pack_sequences

CPU = torch.device("cpu")


def random_sequences(rng, count):
    """Each starts with part of an earlier one, so there are prefixes, repeats and empty ones among them."""
    sequences = [rng.integers(0, 300, rng.integers(1, 20))]
    for _ in range(count - 1):
        stem = sequences[rng.integers(len(sequences))][: rng.integers(0, 30)]
        sequences.append(np.concatenate([stem, rng.integers(0, 300, rng.integers(0, 16))]))
    return sequences


@pytest.mark.parametrize("seed", range(40))
def test_each_sequence_is_in_one_pack_and_each_prefix_in_it_once(seed):
    rng = np.random.default_rng(seed)
    sequences, limit, world_size = random_sequences(rng, rng.integers(1, 40)), seed * 4, seed % 3 + 1
    shares = [pack_sequences(sequences, limit, rank, world_size) for rank in range(world_size)]
    packs = [pack for share in shares for pack in share if pack.members]
    assert len({len(share) for share in shares}) == 1
    assert sorted(member for pack in packs for member in pack.members) == [i for i, s in enumerate(sequences) if len(s)]
    for pack in packs:
        held = {tuple(sequences[member]) for member in pack.members}
        assert len(pack.token_ids) == len({tokens[: end + 1] for tokens in held for end in range(len(tokens))})
        assert len(pack.token_ids) <= limit or len(held) == 1
        for member, path in zip(pack.members, pack.paths, strict=True):
            assert pack.token_ids[path].tolist() == sequences[member].tolist()
            assert pack.positions[path].tolist() == list(range(len(path)))


@pytest.mark.parametrize("seed", range(20))
def test_a_prefix_is_shared_exactly_as_far_as_its_routes_agree(seed):
    rng = np.random.default_rng(seed)
    sequences = random_sequences(rng, 30)
    routes = [(rng.random((len(ids) + 2, 3, 2)) < 0.02).astype(np.uint16) * 256 for ids in sequences]
    (pack,) = pack_sequences(sequences, 10_000, routes=routes)
    steps = [
        [(token, row.tobytes()) for token, row in zip(*both, strict=False)]
        for both in zip(sequences, routes, strict=True)
    ]
    assert len(pack.token_ids) == len({tuple(each[: end + 1]) for each in steps for end in range(len(each))})
    assert len(pack_sequences(sequences, 10_000)[0].token_ids) < len(pack.token_ids) < sum(map(len, sequences))
    at_nodes = pack.at_nodes(routes)
    for member, path in zip(pack.members, pack.paths, strict=True):
        assert pack.token_ids[path].tolist() == sequences[member].tolist()
        assert at_nodes[path].tolist() == routes[member][: len(path)].tolist()


@pytest.mark.parametrize("limit", [700, 100_000])
def test_ranks_get_about_as_many_tokens(limit):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 50_000, rng.integers(10, 60)) for _ in range(200)]
    loads = [sum(len(pack.token_ids) for pack in pack_sequences(sequences, limit, rank, 4)) for rank in range(4)]
    assert max(loads) < 1.05 * np.mean(loads)


@pytest.mark.parametrize("seed", range(20))
def test_attention_over_a_pack_equals_each_sequence_alone(seed, monkeypatch):
    monkeypatch.setitem(attention.BLOCK_TOKENS, "cpu", 1 + seed)
    monkeypatch.setattr(attention, "LONG_BRANCH_TOKENS", 10)
    torch.manual_seed(seed)
    (pack,) = pack_sequences(random_sequences(np.random.default_rng(seed), 14), 10_000)
    states = [torch.randn(1, heads, len(pack.token_ids), 8, requires_grad=True) for heads in (4, 2, 2)]
    packed, _ = tree_attention(None, *states, None, blocks=cut_into_blocks(pack, CPU, torch.float32), scaling=0.3)
    actual = packed[0, np.concatenate(pack.paths)]
    alone = [
        scaled_dot_product_attention(*(s[:, :, path] for s in states), is_causal=True, scale=0.3, enable_gqa=True)
        for path in pack.paths
    ]
    expected = torch.cat(alone, dim=2)[0].transpose(0, 1)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, states, direction) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_attention_work_grows_linearly_with_the_pack():
    def pairs(count):
        rng = np.random.default_rng(0)
        (pack,) = pack_sequences([np.array([*range(30), *rng.integers(0, 10**6, 20)]) for _ in range(count)], 10**6)
        blocks = cut_into_blocks(pack, CPU, torch.float32)
        return np.dot(blocks.query_counts, blocks.key_counts)

    assert pairs(1000) < 10.5 * pairs(100)


def test_long_branches_need_no_table_of_pairs():
    (pack,) = pack_sequences([np.array([*range(100), *[branch] * 5000]) for branch in range(3)], 10**6)
    assert cut_into_blocks(pack, CPU, torch.float32).biases == [None] * 3
