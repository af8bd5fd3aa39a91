import subprocess
import sys

import pytest

from prime_rl.algorithm import Outcome
from prime_rl.algorithm.curriculum import has_signal, passes_gates, pool_of, task_weight
from prime_rl.configs.algorithm import AlgoConfig, CurriculumConfig, GateConfig
from prime_rl.errors import UserError
from prime_rl.tasks.advantages import load_advantage


def advantages(rewards, **keys):
    return load_advantage(AlgoConfig(**keys))([Outcome(reward, 10, 20, 1) for reward in rewards])


@pytest.mark.parametrize(
    ("keys", "rewards", "expected"),
    [
        ({}, [6, 2, 6, -2], [3, -1, 3, -5]),
        ({"scale_by_std": True}, [1, 3, 5], [-2 / 2.0001, 0, 2 / 2.0001]),
        ({"type": "max_rl"}, [1, 0, 0, 0], [3, -1, -1, -1]),
        ({"type": "max_rl"}, [1, -1], [0, 0]),
        ({"type": "max_rl"}, [0.1, 0.2, -0.3], [0, 0, 0]),
        ({"type": "max_rl"}, [-0.1, -0.2, 0.3], [0, 0, 0]),
    ],
)
def test_each_advantage_is_its_formula(keys, rewards, expected):
    assert advantages(rewards, **keys) == pytest.approx(expected)


@pytest.mark.parametrize("keys", [{}, {"scale_by_std": True}, {"type": "max_rl"}, {"length_penalty": {}}])
def test_equal_rewards_have_no_signal_however_their_mean_rounds(keys):
    for rewards in ([0.1] * 3, [0.7] * 7, [0, 0], [0.3], []):
        assert not has_signal(advantages(rewards, **keys))
    assert has_signal(advantages([0.1, 0.1 + 1e-12], **keys))


def test_the_length_penalty_scales_with_the_mean_reward_and_the_largest_count():
    advantage = load_advantage(AlgoConfig(length_penalty={}))
    shorter = 0.25 * 3 / 4 + 0.1 * 1 / 2 + 0.1 * 2 / 3
    group = [Outcome(0.5, 10, 50, 1), Outcome(0.5, 40, 100, 3)]
    assert advantage(group) == pytest.approx([0.5 * shorter / 2, -0.5 * shorter / 2])
    assert advantage([Outcome(0, 10, 0, 1), Outcome(0, 40, 0, 3)]) == [0, 0]


@pytest.mark.parametrize("rewards", [[-1, 0.5], [-1, -1]])
@pytest.mark.parametrize(("keys", "name"), [({"type": "max_rl"}, "max_rl"), ({"length_penalty": {}}, "length_penalty")])
def test_a_negative_mean_reward_is_an_error_where_it_would_flip_the_sign(rewards, keys, name):
    with pytest.raises(UserError, match=f"mean reward is -.*{name}"):
        advantages(rewards, **keys)


def test_a_gate_rejects_a_group_only_if_all_its_advantages_are_in_range():
    gates = [GateConfig(), GateConfig(reject_min=-0.1, reject_max=0.2)]
    assert [passes_gates(group, gates) for group in ([0, 0], [-0.1, 0.2], [-0.2, 0.2])] == [False, False, True]
    assert passes_gates([0, 0], []) and passes_gates([-0.1, 0.1], gates[:1])


def test_a_task_falls_into_the_pool_of_its_last_mean_reward():
    pools = CurriculumConfig(sampler={"type": "difficulty_pool"}).sampler.pools
    rewards = [-1, 0.25, 0.26, 0.75, 0.76, 1, 3]
    for order in (pools, dict(reversed(pools.items()))):
        assert [pool_of(reward, order) for reward in rewards] == ["hard"] * 2 + ["normal"] * 2 + ["easy"] * 3
    assert [task_weight(reward, pools) for reward in (None, 0, 0.5, 1)] == [1, 0.2, 1, 0.2]


def test_the_advantage_side_imports_without_torch():
    code = (
        "import sys, prime_rl.tasks.advantages, prime_rl.algorithm.curriculum, prime_rl.rollouts.episodes\n"
        "from prime_rl.algorithm import LossInputs, LossOutputs\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
