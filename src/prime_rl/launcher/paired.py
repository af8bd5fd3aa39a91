"""Paired runs: the arms of one config, one after the other, and then their comparison."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.layers import Layer
from prime_rl.configs.loading import validate
from prime_rl.configs.paired import WARM_UP, PairedConfig
from prime_rl.configs.spec import Spec, compile_spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import remove
from prime_rl.files.records import write_record
from prime_rl.launcher.arms import arm_config, arm_configs, by_cause, is_finished, require_valid_arms, resume_warnings
from prime_rl.launcher.claim import begin, claim, save_config
from prime_rl.launcher.launch import launch
from prime_rl.launcher.plan import plan
from prime_rl.launcher.preflight import Findings, preflight, preflight_without_downloads
from prime_rl.launcher.provenance import take_inputs
from prime_rl.launcher.resume import as_resumed, slurm_job
from prime_rl.launcher.saying import log
from prime_rl.run.folder import RunFolder, stored_settings
from prime_rl.run.provenance import Inputs

Runs = Sequence[tuple[str, RLConfig]]  # each with the name of its arm


def run_pair(config: RLConfig) -> None:
    spec, paired = compile_spec(config), config.paired
    assert paired is not None
    require_valid_arms(config, paired)
    with claim(spec) as folder:
        if config.resume and (before := stored_settings(folder).get("paired")):
            paired.refuse_moved_secrets(before.get("grid", {}))
        inputs = _check_each(config, paired)
        info = begin(spec, folder)
        wandb = config.monitors.wandb.with_environment()
        wandb = wandb.model_copy(update={"group": wandb.group or f"{config.run.name}-{info.prime_rl_run_id[:6]}"})
        runs = list(arm_configs(config, paired, wandb.group or ""))
        if warnings := "\n".join(resume_warnings(runs, inputs) if config.resume else ()):
            log(warnings)
        save_config(spec, folder)
        pending = [(arm, run) for arm, run in runs if not (config.resume and is_finished(run))]
        if len(pending) < len(runs):
            log(f"{len(runs) - len(pending)} of {len(runs)} runs have finished, and are kept.")
        if config.dry_run:
            log("\n  ".join([f"Runs to do: {len(pending)}", *(run.run.name for _, run in pending)]))
            return
        write_record(folder.marker, replace(info, slurm_job=slurm_job()))  # so that a requeue goes on
        if paired.warm_up and not any(run.run_dir.exists() for _, run in runs):
            _warm_caches(runs[0][1])
        failures = _run_each(pending, total=len(runs))

        if started := [run.run_dir for _, run in runs if RunFolder(run.run_dir).metrics.exists()]:
            from prime_rl.compare.publish import publish  # slow to import

            samples = min(run.monitors.wandb.samples for _, run in runs)
            publish(started, folder.path, wandb.model_copy(update={"samples": samples}))
        if warnings and pending:  # they bear on the verdicts, and have scrolled out of sight
            log(warnings)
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
        log(f"\nRun {done + tried} of {total}: {run.run.name}")
        try:
            _launch(run, arm)
        except UserError as error:
            log(f"{run.run.name} failed: {error}")
            failures[str(error).partition("\n")[0]].append(run.run.name)
        if not done and sum(map(len, failures.values())) == tried == num_arms < total:
            log("Every arm has failed, so the other seeds are not tried.")
            break
    return failures


def _check_each(config: RLConfig, paired: PairedConfig) -> dict[str, Inputs]:
    """Check each arm, and for a resume take its inputs. Arms that load the same things share one preflight."""

    def loads(run: RLConfig) -> str:
        train, evals = run.orchestrator.sources()
        algos = [algo for algo in run.orchestrator.algos.values() if algo.type == "custom" or algo.teacher]
        tasks = [(source.env, source.data, source.rewards) for source in (*train, *evals)]
        rendering = run.model, run.seq_len, run.orchestrator.renderer, run.warm_start and run.warm_start.data
        loss = run.trainer.loss
        return repr([tasks, algos, rendering, loss.type == "custom" and loss, run.trainer.enable_router_replay])

    def check(spec: Spec) -> tuple[Path | None, Mapping[str, Path], Findings]:
        if config.dry_run:
            return preflight_without_downloads(spec, set())
        planned = plan(spec)
        return planned.model, planned.teachers, preflight(spec, planned.model, planned.teachers, set(), thorough=True)

    runs = {arm.name: arm_config(config, arm, {"dry_run": config.dry_run}) for arm in paired.planned_arms()}
    checked = {key: check(compile_spec(run)) for key, run in {loads(run): run for run in runs.values()}.items()}
    inputs = {}
    for arm, run in runs.items():
        model, teachers, findings = checked[loads(run)]
        if model and config.resume:
            inputs[arm] = take_inputs(compile_spec(run), model, teachers, findings.data)
    return inputs


def _launch(config: RLConfig, arm: str | None = None) -> None:
    launch(compile_spec(as_resumed(config)).replace(arm=arm))


def _warm_caches(first: RLConfig) -> None:
    """One thrown-away step, or the first arm alone would pay for compiling kernels and reading cold files."""
    log("Warming the caches with one step that is not kept.")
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
        _launch(config)
    except UserError as error:  # the fault may be the first arm's alone
        log(f"The warm-up failed: {error}")
    else:
        remove(config.run_dir)
