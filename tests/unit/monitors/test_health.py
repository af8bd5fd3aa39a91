import re

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.tree import type_at
from prime_rl.monitors.health import Health
from prime_rl.rollouts.transcripts import write_transcripts
from prime_rl.run.folder import RunFolder
from tests.stored_runs import sampling, settings

STALE = "replay/kept_mass/staleness_"
HEALTHY = {
    "train/dropped/error": 0,
    "train/truncated_fraction": 0.1,
    "replay/top_k_bound_fraction": 0.01,
    "replay/singleton_fraction": 0.9,
    "replay/on_policy/ratio": 1.002,
    "replay/on_policy/mismatch_kl": 0.0014,
    f"{STALE}0": 0.96,
    f"{STALE}1": 0.95,
}


@pytest.mark.parametrize(
    ("overrides", "fault", "setting"),
    [
        ({}, {"replay/top_k_bound_fraction": 0.3}, "sampling.top_k"),
        ({}, {"replay/singleton_fraction": 0.995}, "sampling.top_p"),
        (sampling(top_k=1), {"replay/singleton_fraction": 1}, "sampling.top_k"),
        (sampling(top_p=1, min_p=0.9), {"replay/singleton_fraction": 1}, "sampling.min_p"),
        (sampling(replay=False), {"replay/on_policy/ratio": 0.946}, "sampling.replay = true"),
        ({}, {"replay/on_policy/ratio": 1.05}, "model.dtype"),
        (sampling(replay=False) | {"inference": {"logprobs": "raw"}}, {"replay/on_policy/ratio": 0.9}, "model.dtype"),
        ({}, {"replay/on_policy/mismatch_kl": 0.05}, "model.dtype"),
        ({}, {f"{STALE}3": 0.7}, "max_off_policy_steps"),
        ({}, {"train/dropped/error": 3}, "3 rollouts failed"),
        ({}, {"train/dropped/timeout": 1}, "env_timeout_s"),
        ({}, {"train/dropped/too_long": 8, "eval/initial/dropped/too_long": 1}, "9 rollouts"),
        ({}, {"train/dropped/no_reward": 5}, "5 rollouts were dropped, since all their rewards gave None"),
        ({}, {"train/malformed_tool_calls": 2}, "renderer.name"),
        ({}, {"train/truncated_fraction": 0.87}, "87% of the rollouts were cut off"),
        ({}, {"train/truncated_fraction": 0.87, "eval/truncated_fraction": 0.9}, "train.sampling.max_completion"),
        ({}, {"eval/initial/truncated_fraction": 0.5}, "eval.sampling.max_completion_tokens"),
        ({}, {"data/too_long": 2}, "seq_len"),
        ({}, {"optim/skipped_steps": 1}, "not finite"),
    ],
)
def test_each_fault_is_warned_of_once_with_a_real_setting(overrides, fault, setting):
    health = Health(settings(overrides))
    assert health.warnings(HEALTHY) == []
    (warning,) = health.warnings(HEALTHY | fault)
    assert setting in warning
    assert all(type_at(RLConfig, key.split(".")) for key in re.findall(r"`([a-z_.]+)[ `]", warning))
    assert health.warnings(HEALTHY | fault) == []


def rewards(**moments):
    return {
        f"train/sums/rewards/{name}/{moment}": value
        for name, values in moments.items()
        for moment, value in zip(("mean", "std"), values, strict=True)
    }


def test_only_a_reward_that_has_never_varied_is_warned_of_and_only_once():
    health = Health(settings(max_steps=10))
    health.recall([rewards(mastered=(0.5, 0.5))])
    steps = [
        rewards(broken=(0, 0), flat=(0.1, 1e-17), mastered=(1, 0), even=(0.5, 0.5), by_step=(n, 0)) for n in range(5)
    ]
    warnings = [health.warnings(row) for row in steps]
    assert list(map(len, warnings)) == [0, 0, 1, 0, 0]
    assert re.findall(r"'(\w+)' of 'sums' has been (\S+)", warnings[2][0]) == [("broken", "0"), ("flat", "0.1")]


def test_a_run_of_one_step_warns_of_a_constant_reward_too():
    assert len(Health(settings(max_steps=1)).warnings(rewards(broken=(0, 0)))) == 1


def test_a_warning_gives_the_command_that_shows_its_rollouts(tmp_path):
    folder, row = RunFolder(tmp_path / "my run"), {"step": 4, "train/truncated_fraction": 1}
    assert "uv run" not in Health(settings(), folder).warnings(row)[0]
    write_transcripts(folder.transcript(4), [])
    assert Health(settings(), folder).warnings(row)[0].endswith(f"uv run rollouts '{folder.path}' --step 4 --truncated")


def test_top_k_may_decide_when_it_is_the_only_truncation():
    assert Health(settings(sampling(top_p=1, top_k=20))).warnings({"replay/top_k_bound_fraction": 1}) == []


def test_stale_masks_are_held_to_what_top_p_promises():
    health = Health(settings(sampling(top_p=0.6)))
    assert health.warnings({f"{STALE}0": 0.9}) == health.warnings({f"{STALE}1": 0.65}) == []
    assert len(health.warnings({f"{STALE}1": 0.4})) == 1
