import re
from pathlib import Path

import pytest
import tomli_w
from pydantic import ValidationError

from prime_rl.algorithm.advantages import Outcome, opd
from prime_rl.configs.algorithm import AlgoConfig, CurriculumConfig
from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.reference import help_text
from prime_rl.errors import UserError
from prime_rl.launcher.paired import arm_configs

BUILT_IN = [name for name in LossConfig.KEYS if name != "custom"]
OPD, SERVER = {"type": "opd", "teacher": {"name": "big"}}, "http://127.0.0.1:1"


def load(*arguments):
    return load_config(RLConfig, ["@", "reverse_text/tiny", *map(str, arguments)])


def flags(text):
    return re.sub(r"--", "--trainer.loss.", text).split()


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ("", {"max_prob_gap": 0.3, "max_ratio": 8, "adv_tau": 1, "kl_tau": 0}),
        ("--eps 0.1 --max-importance-ratio 2", {"max_prob_gap": 0.1, "max_ratio": 2, "adv_tau": 1, "kl_tau": 0}),
        ("--type ppo --ratio-high 1.3", {"ratio_low": 0.8, "ratio_high": 1.3}),
        ("--type cispo", {"ratio_low": 0, "ratio_high": 5}),
        ("--type icepop", {"ratio_low": 0.2, "ratio_high": 5}),
        (
            "--type custom --import-path a.py:f --kwargs.top-k 2",
            {"import_path": "a.py:f", "kwargs": {"top_k": 2}, "keep_all_groups": False},
        ),
    ],
)
def test_flags_choose_a_loss_and_survive_the_resolved_config(given, arguments, tmp_path):
    config = load(*flags(given))
    (tmp_path / "resolved.toml").write_text(tomli_w.dumps(config.as_data()))
    again = load_config(RLConfig, ["@", str(tmp_path / "resolved.toml")])
    assert config.trainer.loss.arguments == again.trainer.loss.arguments == arguments


def test_another_type_can_be_chosen_on_top_of_a_resolved_config(tmp_path):
    (tmp_path / "resolved.toml").write_text(tomli_w.dumps(load(*flags("--type ppo")).as_data()))
    assert load("@", tmp_path / "resolved.toml", *flags("--type icepop")).trainer.loss.ratio_high == 5
    assert LossConfig(type="ppo", ratio_low=0.8).model_dump()["ratio_low"] == 0.8


def test_a_layer_that_changes_the_type_leaves_its_keys_behind_and_the_resolved_config_has_them_all(tmp_path):
    (tmp_path / "a.toml").write_text("trainer.loss.eps = 0.2\norchestrator.algo.scale_by_std = true")
    config = load("@", tmp_path / "a.toml", *flags("--ratio-high 3 --type ppo"), "--orchestrator.algo.type", "max_rl")
    shared = {
        "entropy_coef": 0,
        "score_centering": False,
        "reference_kl": 0,
        "reference_top_k": 0,
    }
    assert config.as_data()["trainer"]["loss"] == {"type": "ppo", "ratio_low": 0.8, "ratio_high": 3, **shared}
    assert config.as_data()["orchestrator"]["algo"] == {"type": "max_rl"}
    assert load("@", tmp_path / "a.toml", *flags("--max-prob-gap 0.1")).trainer.loss.max_prob_gap == 0.1
    with pytest.raises(UserError, match="does not use this key"):
        load(*flags("--max-ratio 3 --type ppo"))
    own = "--orchestrator.train.source.0."
    (tmp_path / "b.toml").write_text(
        tomli_w.dumps(load(f"{own}algo.scale-by-std", f"{own}sampling.top-k", None).as_data())
    )
    assert (
        load("@", tmp_path / "b.toml", f"{own}algo.type", "max_rl").orchestrator.train.source[0].algo.type == "max_rl"
    )


def test_the_loss_of_a_version_1_run_is_ipo():
    path = Path(__file__).parents[2] / "stored/v1/configs/resolved.toml"
    loss = load_config(RLConfig, ["@", str(path)]).trainer.loss
    assert (loss.type, loss.arguments) == ("ipo", LossConfig().arguments)
    assert loss.model_dump() == LossConfig().model_dump()  # or a resume would report a change


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('type = "ppo"\nmax_ratio = 8', 'line 3: trainer.loss.max_ratio: type = "ppo" does not use this key'),
        ("ratio_low = 0.5", "which is for ppo, cispo, icepop, gspo"),
        ('type = "gspo"\neps = 0.2', 'type = "gspo" does not use this key, which is for ipo'),
        ('import_path = "a.py:f"', "which is for custom"),
        ('type = "custom"', 'import_path: type = "custom" needs this key'),
        ('type = "ppo"\nratio_high = 0.2', "greater than or equal to 1"),
        ("max_prob_gap = 0.1\neps = 0.2", "two names for one key"),
        ("kl_tau = true", "expected a number"),
        ('type = "dapo"\nratio_low = 0.8', "this should be 'ipo', 'reinforce'"),
        ('type = "gspo"\nscore_centering = true', "needs a token-level loss, and gspo"),
        ("sequence_ratio_high = 2\nscore_centering = true", "needs a token-level loss"),
        ("reference_top_k = 2", "unless reference_kl is above 0"),
        ('reference_kl = 1\nreference_top_k = 2\nreference_kl_over = "token"', "widens the mask"),
        ('needs = ["ref_logprobs"]', "which is for custom"),
        ("entropy_coeff = 0.1", "The nearest valid one is `entropy_coef`"),
    ],
)
def test_a_mistake_in_the_loss_is_named(table, message, tmp_path):
    (tmp_path / "bad.toml").write_text(f"[trainer.loss]\n{table}")
    with pytest.raises(UserError, match=re.escape(message)):
        load("@", tmp_path / "bad.toml")


def test_the_help_gives_the_default_of_each_types_keys():
    assert "--trainer.loss.ratio-high" in help_text("rl", "", RLConfig)
    for kind, keys in LossConfig.KEYS.items():
        for key, default in keys.items():
            if isinstance(default, bool | float):
                text = f"{default:g}" if isinstance(default, float) else str(default).lower()
                assert f"`{kind}` ({text})" in LossConfig.model_fields[key].description


def test_groups_without_signal_stay_only_if_the_loss_learns_from_them():
    assert not any(LossConfig(type=kind).learns_without_signal for kind in BUILT_IN)
    custom = {"type": "custom", "import_path": "a.py:f"}
    tables = [{"kl_tau": 0.1}, {"type": "ppo", "entropy_coef": 0.1}, {**custom, "keep_all_groups": True}, custom]
    assert [LossConfig(**table).learns_without_signal for table in tables] == [True, True, True, False]
    assert LossConfig(reference_kl=0.1).learns_without_signal


def test_distillation_needs_no_reward_unless_it_is_given_a_weight(tmp_path):
    config = load("--orchestrator.algo.type", "opd", "--orchestrator.algo.teacher.name", "big")
    (tmp_path / "resolved.toml").write_text(tomli_w.dumps(config.as_data()))
    alone, mixed = config.orchestrator.algo, AlgoConfig(**OPD, reward_weight=0.5)
    assert load("@", tmp_path / "resolved.toml").orchestrator.algo == alone
    assert load("@", tmp_path / "resolved.toml", "--orchestrator.algo.type", "grpo").orchestrator.algo == AlgoConfig()
    facts = [(algo.uses_rewards, algo.distils) for algo in (alone, mixed, AlgoConfig())]
    assert facts == [(False, True), (True, True), (True, False)]
    group = [Outcome(reward, 1, 1, 1) for reward in (0, 1)]
    assert [opd(group, algo.reward_weight) for algo in (alone, mixed)] == [[0, 0], [-0.25, 0.25]]


@pytest.mark.parametrize(
    ("model", "table", "message"),
    [
        (AlgoConfig, {"type": "max_rl", "scale_by_std": True}, "which is for grpo"),
        (AlgoConfig, {"type": "max_rl", "length_penalty": {"num_output_tokens_weight": 1}}, "sum to under 1"),
        (AlgoConfig, {"type": "custom"}, "needs this key"),
        (AlgoConfig, {"type": "opd"}, "needs this key"),
        (AlgoConfig, {"teacher": {"name": "big"}}, "which is for opd"),
        (AlgoConfig, {**OPD, "length_penalty": {}}, "unless reward_weight"),
        (AlgoConfig, {**OPD, "kl": "forward", "kl_over": "token"}, "only the reverse KL"),
        (AlgoConfig, {**OPD, "teacher": {"name": "big", "top_k": 2}, "kl_over": "token"}, "widens the mask"),
        (AlgoConfig, {**OPD, "teacher": {"name": "big", "api_key_var": "KEY"}}, "set base_url too"),
        (
            AlgoConfig,
            {**OPD, "teacher": {"name": "big", "base_url": SERVER}, "kl_over": "vocabulary"},
            "in the trainer",
        ),
        (CurriculumConfig, {"sampler": {"pools": {"a": {"threshold": 1, "weight": 1}}}}, "for difficulty_pool"),
        (
            CurriculumConfig,
            {"sampler": {"type": "difficulty_pool", "pools": {"a": {"threshold": 1, "weight": 0}}}},
            "a weight above 0",
        ),
        (CurriculumConfig, {"gates": {"a": {"reject_min": 1}}}, "is above reject_max"),
    ],
)
def test_an_algorithm_or_curriculum_that_cannot_work_is_refused(model, table, message):
    with pytest.raises(ValidationError, match=message):
        model(**table)


def test_the_shipped_arms_cover_every_built_in_loss():
    config = load("@", "paired/loss_arms")
    arms = {arm: each.trainer.loss.type for arm, each in arm_configs(config, config.paired, "group")}
    assert arms == {kind: kind for kind in BUILT_IN}
