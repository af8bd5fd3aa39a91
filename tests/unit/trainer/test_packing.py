import numpy as np
import pytest

from prime_rl.configs.trainer import MICRO_BATCH_STRETCH, MICRO_BATCH_TOKENS
from prime_rl.trainer.packing import pack_sequences
from tests.trainer_cases import group_of, random_sequences


def default_sizes(sequences):
    packs = pack_sequences(sequences, MICRO_BATCH_TOKENS, None, MICRO_BATCH_STRETCH)
    return [len(pack.token_ids) for pack in packs]


@pytest.mark.parametrize("stretch", [0, 2.5])
@pytest.mark.parametrize("seed", range(40))
def test_each_sequence_is_in_one_pack_and_each_prefix_in_it_once(seed, stretch):
    rng = np.random.default_rng(seed)
    sequences, limit = random_sequences(rng, rng.integers(1, 40)), seed * 4
    packs = pack_sequences(sequences, limit, stretch=stretch)
    assert sorted(member for pack in packs for member in pack.members) == [i for i, s in enumerate(sequences) if len(s)]
    for pack in packs:
        held = {tuple(sequences[member]) for member in pack.members}
        assert len(pack.token_ids) == len({tokens[: end + 1] for tokens in held for end in range(len(tokens))})
        assert len(pack.token_ids) <= max(limit, stretch * max(map(len, held))) or len(held) == 1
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


def test_packs_get_about_as_many_tokens():
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 50_000, rng.integers(10, 60)) for _ in range(200)]
    sizes = [len(pack.token_ids) for pack in pack_sequences(sequences, 2048)]
    assert len(sizes) == 4 and max(sizes) < 1.05 * np.mean(sizes)


def test_a_prompt_that_is_longer_than_the_budget_is_computed_once_for_its_group():
    assert default_sizes(group_of(6000, [700] * 12)) == [6000 + 12 * 700]
    assert default_sizes(group_of(6000, [700] * 24)) == [6000 + 12 * 700] * 2


def test_sequences_that_share_little_keep_to_the_budget():
    assert default_sizes(group_of(100, [1500] * 4)) == [1600] * 4


def test_with_no_budget_each_sequence_is_alone_even_if_it_begins_another():
    assert [pack.members for pack in pack_sequences([np.arange(9), np.arange(8)], 0, stretch=2.5)] == [[0], [1]]


@pytest.mark.parametrize("rewritten", [None, 0, 10**6])
def test_80_turns_cost_less_than_twice_their_conversation(rewritten):
    """A template may write the last answer otherwise than the earlier ones, and that may sort before them or after."""
    whole = np.arange(1, 16_321)
    turns = [whole[:end] for end in range(204, len(whole) + 1, 204)]
    if rewritten is not None:
        turns = [np.insert(turn, -150, rewritten) for turn in turns]
    assert sum(default_sizes(turns)) < (1.01 if rewritten is None else 2) * len(whole)
