"""Dividing a batch among trainer ranks, and reading one rank's part of its file."""

from pathlib import Path

import numpy as np
import pytest
import torch

from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.rollouts.batch import (
    Batch,
    Rollout,
    RolloutMetadata,
    Shard,
    divide,
    read_batch,
    read_index,
    read_shards,
    write_batch,
)
from prime_rl.trainer.batch import check_rollouts
from prime_rl.trainer.metrics import _p99
from prime_rl.trainer.ranks import ALONE
from tests.trainer_cases import bytes_read

STORED = Path(__file__).parents[2] / "stored"


def metadata(groups):
    """Each group is its prompt's length and its answers'."""
    rows = [(prompt + answer, answer, prompt * (at > 0)) for prompt, own in groups for at, answer in enumerate(own)]
    return [RolloutMetadata(*row, episode, "a", True, []) for episode, row in enumerate(rows)]


def rollout(first, temperature=1.0):
    ids, masks = np.array([first, 2], np.int32), SamplingMasks.from_lists([[2, 3]], 10)
    return Rollout(ids, np.array([False, True]), np.zeros(1, np.float32), masks, temperature, 1, 1, 0, first, "a")


def contents(batch):
    rows = [(r.token_ids.tolist(), r.logprobs.tolist(), r.masks, r.advantage, r.episode) for r in batch.rollouts]
    return batch.step, batch.data_position, rows


def test_each_episode_goes_whole_to_one_rank():
    random = np.random.default_rng(0)
    for _ in range(200):
        sizes = np.sort(random.integers(0, 50, (random.integers(12), 2))).tolist()
        whole = [RolloutMetadata(size, 1, shared, int(random.integers(6)), "a", True, []) for shared, size in sizes]
        shares = divide(whole, world_size := int(random.integers(1, 6)))
        assert len(shares) == world_size and sorted(at for share in shares for at in share) == list(range(len(whole)))
        assert sum(len({whole[at].episode for at in share}) for share in shares) == len({o.episode for o in whole})


def test_a_long_prompt_is_computed_twice_only_to_keep_a_rank_busy():
    group = (8000, [512] * 16)
    assert divide(metadata([group] * 2), 2) == [list(range(16)), list(range(16, 32))]
    assert divide(metadata([group]), 2) == [list(range(8)), list(range(8, 16))]


def test_ranks_that_take_their_passes_together_seldom_wait():
    """A pass for each rollout, longest first, where the lengths have a long tail and go by the group."""
    random = np.random.default_rng(0)
    answers = random.lognormal(8, 0.8, (64, 1)) * random.lognormal(0, 0.3, (64, 16))
    whole = metadata((100, group) for group in answers.clip(max=32_000).astype(int).tolist())
    passes = np.zeros((16, len(whole)))
    for row, share in zip(passes, divide(whole, 16), strict=True):
        row[: len(share)] = sorted((whole[at].tokens for at in share), reverse=True)
    assert passes.max(axis=0).sum() < 1.15 * passes.sum() / 16


@pytest.mark.parametrize("stored", ["v1/rollouts/step_2.batch", "v2/rollouts/step_2.batch", "indexed_v2.batch"])
def test_shares_hold_the_rollouts_of_the_whole_file_with_an_index_or_without(stored):
    batch, shares = read_batch(STORED / stored), [read_shards(STORED / stored, rank, 3)[0] for rank in range(3)]
    assert (read_index(STORED / stored) is None) == ("indexed" not in stored)
    own = dict(pair for share in shares for pair in share.numbered())
    joined = Batch(shares[2].step, [own[at] for at in range(len(own))], shares[2].data_position)
    assert contents(joined) == contents(batch) and all(share.whole == batch.metadata() for share in shares)
    drawn, whole = [share.draw_tokens(20) for share in shares], Shard.of(batch).draw_tokens(20)
    for share, flags in zip(shares, drawn, strict=True):
        assert [own.tolist() for own in flags] == [whole[at].tolist() for at in share.places]
    assert np.concatenate(whole).sum() == 20


def test_a_rank_reads_about_its_share_of_the_bytes(tmp_path):
    write_batch(path := tmp_path / "b", Batch(1, read_batch(STORED / "v1/rollouts/step_2.batch").rollouts * 16))
    for rank in range(4):
        before = bytes_read()
        read_shards(path, rank, 4)[0]
        assert 0.2 < (bytes_read() - before) / path.stat().st_size < 0.35


def test_damage_to_a_file_is_named_by_some_rank_or_changes_nothing(tmp_path):
    write_batch(path := tmp_path / "step_1.batch", Batch(1, [rollout(4), rollout(5)]))
    whole, expected = path.read_bytes(), [contents(read_shards(path, rank, 2)[0]) for rank in (0, 1)]
    (start, _), _, (end, _) = read_index(path).marks
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.unlink()  # overwriting would wait for the disk
            path.write_bytes(damaged)
            try:
                found = [contents(read_shards(path, rank, 2)[0]) for rank in (0, 1)]
            except UserError as error:
                assert "step_1.batch" in str(error)
            else:
                assert found == expected and not start <= at < end


def test_a_bad_rollout_is_named_by_its_place_in_the_whole_batch():
    batch = Batch(1, [rollout(4), rollout(5, temperature=0)])
    check_rollouts(Shard.of(batch, 0, 2), 10, 8)
    with pytest.raises(UserError, match="rollout 1 has temperature 0"):
        check_rollouts(Shard.of(batch, 1, 2), 10, 8)


@pytest.mark.parametrize("count", [1, 2, 100, 101, 5000])
def test_the_percentile_that_needs_no_gathering_is_the_plain_one(count):
    values = torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).mul(9).round().exp()
    values[1:2] = 0
    assert _p99(values, ALONE) == np.quantile(values.numpy(), 0.99, method="inverted_cdf")
