"""Paired runs: the arms of one config, one after the other, and then their comparison."""

import os
from collections.abc import Iterator

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.layers import Layer
from prime_rl.configs.loading import validate
from prime_rl.configs.paired import WARM_UP, PairedConfig
from prime_rl.files.atomic import remove
from prime_rl.launcher.claim import claim, save_config
from prime_rl.launcher.rl import require_inputs, run_rl, try_custom_functions
from prime_rl.launcher.saying import say


def arm_configs(config: RLConfig, paired: PairedConfig, group: str) -> Iterator[tuple[str, RLConfig]]:
    """Seed by seed, so that a slow hour on the machine falls on all arms and a cut-short pair still compares."""
    base = config.as_data()
    del base["paired"]
    if config.warm_start is not None:
        base["warm_start"].setdefault("seed", config.seed)  # all arms and seeds start from the same weights
    for seed in paired.seeds or [config.seed]:
        for arm, overrides in paired.arms.items():
            name = f"{arm}-seed{seed}" if len(paired.seeds) > 1 else arm
            place = {
                "seed": seed,
                "output_dir": os.fspath(config.run_dir),
                "run": {"name": name},
                "resume": {},
                "monitors": {
                    "wandb": {"group": group, "name": f"{config.monitors.wandb.name or config.run.name}-{name}"}
                },
            }
            layers = [Layer("the base", base), Layer(f"paired.arms.{arm}", overrides), Layer("the pair", place)]
            yield arm, validate(RLConfig, layers)


def run_pair(config: RLConfig, paired: PairedConfig) -> None:
    # A mistake in the last arm shows before the first runs.
    for _, arm_config in arm_configs(config, paired, "unnamed"):
        require_inputs(arm_config.model_copy(update={"dry_run": config.dry_run}))
    with claim(config, resume=config.resume is not None) as (folder, info):
        save_config(config, folder)
        wandb = config.monitors.wandb
        wandb = wandb.model_copy(update={"group": wandb.group or f"{config.run.name}-{info.prime_rl_run_id[:6]}"})
        arms = list(arm_configs(config, paired, wandb.group or ""))
        if config.dry_run:
            say(f"Runs: {', '.join(arm_config.run.name for _, arm_config in arms)}")
            return
        for arm_config in dict(arms).values():
            try_custom_functions(arm_config)
        if paired.warm_up and not arms[0][1].run_dir.exists():
            _warm_caches(arms[0][1])
        for number, (arm, arm_config) in enumerate(arms, 1):
            say(f"\nRun {number} of {len(arms)}: {arm_config.run.name}")
            run_rl(arm_config, arm=arm)

        from prime_rl.compare.publish import publish  # slow to import

        publish([arm_config.run_dir for _, arm_config in arms], folder.path, wandb)


def _warm_caches(first: RLConfig) -> None:
    """One thrown-away step, or the first arm alone would pay for compiling kernels and reading cold files."""
    say("Warming the caches with one step that is not kept.")
    one_step = {
        "max_steps": 1,
        "clean": True,
        "ckpt": None,
        "run": {"name": WARM_UP},
        "orchestrator": {"eval": None},
        "monitors": {"wandb": {"mode": "disabled"}},
    }
    config = validate(RLConfig, [Layer("the first arm", first.as_data()), Layer("the warm-up", one_step)])
    run_rl(config)
    remove(config.run_dir)
