"""Advantages, and which groups a step trains on."""

import numpy as np
import pytest

from prime_rl.errors import UserError
from prime_rl.rollouts.transcripts import read_transcripts
from tests.integration.orchestrating import Reference, metrics, play, probe, prompt_of, rollouts, settings

ADVANTAGE = """
def advantage(group, by):
    return [by * o.reward + o.output_tokens + 100 * o.input_tokens for o in group]
"""


@pytest.fixture(scope="module")
def mixed(tiny_server, tmp_path_factory):
    """One step on four sources, each with settings of its own."""
    (file := (folder := tmp_path_factory.mktemp("mixed")) / "mine.py").write_text(ADVANTAGE)
    sources = [
        probe(name="plain"),
        probe(name="own", group_size=2, sampling={"temperature": 0.5, "top_k": 3}, algo={"type": "max_rl"}),
        probe(name="custom", algo={"type": "custom", "import_path": f"{file}:advantage", "kwargs": {"by": 2}}),
        probe(name="gated", curriculum={"gates": {"small": {"reject_min": -1, "reject_max": 1}}}),
    ]
    return play(tiny_server, folder, settings(*sources, batch_size=24))


def of_source(folder, name):
    own = [rollout for rollout in rollouts(folder) if rollout.source == name]
    assert own
    return own


def test_each_source_has_its_own_group_size_sampling_and_advantage(mixed, tiny_model):
    reference, batch = Reference(tiny_model), of_source(mixed, "plain") + of_source(mixed, "own")
    assert 24 <= metrics(mixed)["train/rollouts"] < 28
    for rollout in batch:
        reference.assert_replays(rollout)
        rewards = [other.reward for other in batch if other.group == rollout.group]
        centred, narrow = rollout.reward - np.mean(rewards), rollout.masks.counts.max() <= 3
        expected = (4, 1, centred, False) if rollout.source == "plain" else (2, 0.5, centred / np.mean(rewards), True)
        assert (len(rewards), rollout.temperature, rollout.advantage, narrow) == pytest.approx(expected)


def test_a_custom_advantage_sees_each_episodes_reward_and_length(mixed):
    for rollout in of_source(mixed, "custom"):
        expected = 2 * rollout.reward + len(rollout.logprobs) + 100 * len(prompt_of(rollout))
        assert rollout.advantage == pytest.approx(expected)


def test_a_gate_leaves_out_groups_whose_advantages_lie_in_its_range(mixed):
    assert any(each.source == "gated" and each.advantage for each in read_transcripts(mixed.transcript(1)))
    assert {rollout.source for rollout in rollouts(mixed)} == {"plain", "own", "custom"}


def test_a_negative_mean_reward_stops_max_rl(tiny_server, tmp_path):
    with pytest.raises(UserError, match=r"negative.*max_rl"):
        play(tiny_server, tmp_path, settings(probe("negative"), algo={"type": "max_rl"}))


def test_groups_without_signal_stay_for_a_loss_that_learns_from_them(tiny_server, tmp_path):
    folder = play(tiny_server, tmp_path, settings(probe("flat")), keep_all_groups=True)
    assert [rollout.advantage for rollout in rollouts(folder)] == [0] * 8
    assert metrics(folder)["train/no_signal_fraction"] == 1
