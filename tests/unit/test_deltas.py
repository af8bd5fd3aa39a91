"""Deltas, from the values that changed to the chain of broadcasts in a run's folder."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from zstandard import ZstdCompressor, ZstdDecompressor

from prime_rl import Trainer, deltas
from prime_rl.configs.shared import ModelConfig
from prime_rl.deltas import Changes, bits_of, read_weights
from prime_rl.errors import UserError
from prime_rl.launcher.resume import rewind
from prime_rl.models.local import local_model
from prime_rl.run.folder import RunFolder, prune_broadcasts, steps_in
from prime_rl.trainer.state import broadcaster
from prime_rl.transport.weights import CHECKSUMS_FILE, DELTA_FILE, WEIGHTS_FILE, Chain, is_delta
from tests.delta_cases import nudge, publish_steps

STORED = Path(__file__).parents[1] / "stored/delta_v1"


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(bits_of(found[name]), bits_of(expected[name])) for name in expected)


def assert_is_whole(folder, step):
    whole = folder / f"whole_{step}"
    assert_same_bits(dict(read_weights(folder / f"step_{step}")), load_file(whole / WEIGHTS_FILE))
    assert (folder / f"step_{step}" / CHECKSUMS_FILE).read_bytes() == (whole / CHECKSUMS_FILE).read_bytes()


@pytest.fixture
def trainer(tiny_model):
    return Trainer(tiny_model, dtype="bfloat16")


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_changes_are_those_of_a_plain_comparison_and_restore_any_bits(dtype, share, monkeypatch):
    monkeypatch.setattr(deltas, "_BLOCKS_PER_THREAD", 1)
    rng = np.random.default_rng(0)
    for size in (0, 1, 3, 8192, 8193, 50_001):
        noise = [torch.from_numpy(rng.integers(256, size=(size + 1) * dtype.itemsize, dtype=np.uint8)) for _ in "abc"]
        versions = [noise[0].view(dtype)[1:]]  # with NaNs, and not aligned
        for other in noise[1:]:
            chosen = torch.from_numpy(rng.random(size) < share)
            versions.append(bits_of(other.view(dtype)[1:]).where(chosen, bits_of(versions[-1])).view(dtype))
        held, decoded = versions[0].clone(), []
        for old, new in pairwise(versions):
            changes, before, after = Changes.catch_up(held, new)
            differs = bits_of(old) != bits_of(new)
            assert changes.positions.tolist() == differs.nonzero().flatten().tolist()
            assert_same_bits({0: held, 1: before, 2: after}, {0: new, 1: old[differs], 2: new[differs]})
            decoded.append(Changes.decode(changes.encode(ZstdCompressor()).numpy().data, ZstdDecompressor()))
        both, restored = Changes.joined(decoded), bits_of(versions[0]).clone()
        restored[both.positions] = bits_of(both.after(versions[0][both.positions], dtype))
        assert torch.equal(restored, bits_of(versions[2]))


def test_few_changes_go_as_a_small_delta_and_many_as_the_whole_weights(trainer, tmp_path):
    publish_steps(trainer, tmp_path, [1, 2, 3])
    publish_steps(trainer, tmp_path, [4], share=0.2)
    publish_steps(trainer, tmp_path, [5], share=0)
    publish_steps(trainer, tmp_path, [6])
    assert [is_delta(tmp_path / f"step_{step}") for step in range(1, 7)] == [False, True, True, False, True, True]
    for step in range(1, 7):
        assert_is_whole(tmp_path, step)
    assert (tmp_path / "step_4" / WEIGHTS_FILE).read_bytes() == (tmp_path / "whole_4" / WEIGHTS_FILE).read_bytes()
    size = trainer.broadcaster.publish(last := tmp_path / "step_7")
    assert size == sum(file.stat().st_size for file in last.iterdir())
    assert 40 * (tmp_path / "step_6" / DELTA_FILE).stat().st_size < (tmp_path / "step_4" / WEIGHTS_FILE).stat().st_size


@pytest.mark.parametrize(("limit", "value"), [("MAX_CHAIN_LENGTH", 2), ("MAX_CHAIN_SIZE", 0.03)])
def test_a_chain_ends_at_its_limit_and_is_pruned_once_no_kept_step_needs_it(
    trainer, tmp_path, monkeypatch, limit, value
):
    monkeypatch.setattr(broadcaster, limit, value)
    folder, kept = RunFolder(tmp_path), []
    for step in range(1, 7):
        publish_steps(trainer, folder.broadcasts, [step])
        prune_broadcasts(folder.broadcasts, step - 2)
        kept.append(steps_in(folder.broadcasts)[0])
        for served in range(max(1, step - 1), step + 1):
            assert_is_whole(folder.broadcasts, served)
    assert kept == [1, 1, 1, 1, 4, 4]


@pytest.mark.parametrize("gone", ["step_1", "step_2", "elsewhere"])
def test_a_broadcast_is_whole_if_its_chain_is_not_beside_it(trainer, tmp_path, gone):
    publish_steps(trainer, tmp_path, [1, 2, 3])
    shutil.rmtree(tmp_path / gone, ignore_errors=True)
    assert not is_delta(publish_steps(trainer, tmp_path / gone if gone == "elsewhere" else tmp_path, [4]))


def test_save_weights_is_whole_unless_a_delta_is_asked_for(trainer, tmp_path):
    for name, delta in {"a": True, "b": True, "c": False}.items():
        trainer.save_weights(tmp_path / name, delta=delta)
    assert [is_delta(tmp_path / name) for name in "abc"] == [False, True, False]


def test_a_value_that_is_not_finite_is_refused_and_the_next_broadcast_is_right(trainer, tmp_path):
    publish_steps(trainer, tmp_path, [1, 2])
    (norm := trainer.policy.model.model.norm.weight.data)[3] = torch.inf
    with pytest.raises(UserError, match=r"model\.norm\.weight holds NaN or infinity"):
        trainer.broadcaster.publish(tmp_path / "step_3")
    norm[3] = 1
    publish_steps(trainer, tmp_path, [3])
    assert_is_whole(tmp_path, 3)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def from_another_future(folder):
    shutil.copy(folder / "whole_3" / CHECKSUMS_FILE, folder / "step_2")


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda folder: zero_the_end(folder / "step_2" / DELTA_FILE), "step_2/delta.safetensors is missing or damaged"),
        (lambda folder: shutil.rmtree(folder / "step_1"), "only what changed since .*step_1, which is missing"),
        (from_another_future, "step_3 was made from other weights than those that are now in .*step_2"),
        (lambda folder: zero_the_end(folder / "step_1" / WEIGHTS_FILE), "don't add up to the trained model"),
    ],
)
def test_a_broken_chain_is_named(trainer, tmp_path, damage, complaint):
    last = publish_steps(trainer, tmp_path, [1, 2, 3])
    damage(tmp_path)
    with pytest.raises(UserError, match=complaint):
        dict(read_weights(last))


@pytest.mark.slow
def test_a_resume_sets_later_deltas_aside_with_their_chain_and_they_serve_as_a_model(trainer, tiny_model, tmp_path):
    folder = RunFolder(tmp_path)
    publish_steps(trainer, folder.broadcasts, [1, 2, 3, 4])
    (aside,) = rewind(folder, 2)
    assert steps_in(folder.broadcasts) == [1] and steps_in(aside) == [1, 2, 3, 4]
    shutil.rmtree(folder.broadcast(1))
    shutil.copy(tiny_model / "tokenizer.json", aside / "step_4")
    model = local_model(ModelConfig(name=str(aside / "step_4")), seed=0)
    assert_same_bits(load_file(model / WEIGHTS_FILE), load_file(folder.broadcasts / "whole_4" / WEIGHTS_FILE))
    assert (model / "tokenizer.json").exists() and not is_delta(model)


def test_a_stored_chain_still_gives_its_weights():
    assert Chain.of(STORED / "step_3") == Chain(STORED / "step_1", [STORED / "step_2", STORED / "step_3"])
    assert_is_whole(STORED, 3)


def test_nothing_is_held_for_deltas_while_most_values_change(trainer, tmp_path):
    for step in range(3):
        nudge(trainer.policy, step, share=0.5)
        trainer.broadcaster.publish(tmp_path / f"step_{step}")
    assert trainer.broadcaster._last.tensors is None
