"""Paired runs: the arms of one config, one after the other, and then their comparison."""

from collections import defaultdict
from collections.abc import Sequence

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.layers import Layer
from prime_rl.configs.loading import validate
from prime_rl.configs.paired import WARM_UP, PairedConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import remove
from prime_rl.launcher.arms import arm_configs, by_cause, is_finished, require_valid_arms, resume_warnings
from prime_rl.launcher.claim import claim, save_config
from prime_rl.launcher.rl import run_rl, try_custom_functions
from prime_rl.launcher.saying import say
from prime_rl.run.folder import RunFolder

Runs = Sequence[tuple[str, RLConfig]]  # each with the name of its arm


def run_pair(config: RLConfig, paired: PairedConfig) -> None:
    require_valid_arms(config, paired)
    with claim(config, resume=config.resume is not None) as (folder, info):
        wandb = config.monitors.wandb
        wandb = wandb.model_copy(update={"group": wandb.group or f"{config.run.name}-{info.prime_rl_run_id[:6]}"})
        runs = list(arm_configs(config, paired, wandb.group or ""))
        if warnings := "\n".join(resume_warnings(run for _, run in runs) if config.resume else ()):
            say(warnings)
        save_config(config, folder)
        pending = [(arm, run) for arm, run in runs if not (config.resume and is_finished(run))]
        if len(pending) < len(runs):
            say(f"{len(runs) - len(pending)} of {len(runs)} runs have finished, and are kept.")
        if config.dry_run:
            say("\n  ".join([f"Runs to do: {len(pending)}", *(run.run.name for _, run in pending)]))
            return
        _try_custom_functions(pending)
        if paired.warm_up and not any(run.run_dir.exists() for _, run in runs):
            _warm_caches(runs[0][1])
        failures = _run_each(pending, total=len(runs))

        if started := [run.run_dir for _, run in runs if RunFolder(run.run_dir).metrics.exists()]:
            from prime_rl.compare.publish import publish  # slow to import

            publish(started, folder.path, wandb)
        if warnings and pending:  # they bear on the verdicts, and have scrolled out of sight
            say(warnings)
        if failures:
            count = sum(map(len, failures.values()))
            raise UserError(
                f"{count} of {len(runs)} runs failed.\n{by_cause(failures)}\n"
                "With --resume, finished runs are kept and the others are tried again."
            )


def _run_each(pending: Runs, total: int) -> dict[str, list[str]]:
    """Returns the names of the runs that failed, by cause."""
    failures = defaultdict(list)
    done, num_arms = total - len(pending), len(dict(pending))
    for tried, (arm, run) in enumerate(pending, 1):
        say(f"\nRun {done + tried} of {total}: {run.run.name}")
        try:
            run_rl(run, arm=arm)
        except UserError as error:
            say(f"{run.run.name} failed: {error}")
            failures[str(error).partition("\n")[0]].append(run.run.name)
        if not done and sum(map(len, failures.values())) == tried == num_arms < total:
            say("Every arm has failed, so the other seeds are not tried.")
            break
    return failures


def _try_custom_functions(runs: Runs) -> None:
    """A try costs a process that imports torch, so arms that call the same functions in the same way share one."""

    def calls(config: RLConfig) -> str:
        sources = config.orchestrator.train.source
        algos = config.orchestrator.algos.values()
        evaluated = config.orchestrator.eval.source if config.orchestrator.eval else []
        tables = [(source.data, source.rewards) for source in (*sources, *evaluated) if source.data]
        loss = config.trainer.loss
        return repr([loss.type == "custom" and loss, *(algo for algo in algos if algo.type == "custom"), *tables])

    for config in {calls(run): run for _, run in runs}.values():
        try_custom_functions(config)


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
    try:
        run_rl(config)
    except UserError as error:  # the fault may be the first arm's alone
        say(f"The warm-up failed: {error}")
    else:
        remove(config.run_dir)
