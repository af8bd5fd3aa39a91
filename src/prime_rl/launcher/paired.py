"""Paired runs: the arms of one config, one after the other, and then their comparison."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.layers import Layer
from prime_rl.configs.loading import validate
from prime_rl.configs.paired import WARM_UP, PairedConfig, PlannedArm, as_tables
from prime_rl.configs.spec import Spec, compile_spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import remove
from prime_rl.files.records import read_record, write_record
from prime_rl.launcher.console import log
from prime_rl.launcher.folder import begin, claim, save_config
from prime_rl.launcher.launch import launch
from prime_rl.launcher.plan import plan, plan_ahead
from prime_rl.launcher.preflight import Findings, preflight, preflight_without_downloads, require_inputs
from prime_rl.launcher.provenance import edits_since_launch, take_inputs
from prime_rl.launcher.resume import as_resumed, changes_since_launch, describe_change, slurm_job
from prime_rl.launcher.saved_run import stored_config, with_stored_revisions
from prime_rl.run.folder import RunFolder, steps_in, stored_settings
from prime_rl.run.provenance import Inputs
from prime_rl.run.run import RunInfo

# Keys and tables that say which repeat a run is, where it runs and what it keeps. None changes what it learns.
FREE_TO_CHANGE = (
    *("seed", "run", "output_dir", "monitors", "log", "ckpt", "wait_timeout_s", "stop_timeout_s"),
    *("deployment", "weight_broadcast", "inference.host", "inference.port", "inference.kv_cache_bytes"),
    *("orchestrator.client", "orchestrator.transcripts", "orchestrator.concurrency.env_workers"),
    *("trainer.micro_batch_tokens", "trainer.micro_batch_stretch"),
    *("trainer.keep_batches", "trainer.activation_checkpointing", "trainer.offload_optimizer"),
)
MAX_NAMES_SHOWN = 4


def arm_configs(config: RLConfig, paired: PairedConfig, group: str) -> Iterator[tuple[str, RLConfig]]:
    """Seed by seed, so that a slow hour on the machine falls on all arms and a cut-short pair still compares."""
    arms = paired.planned_arms()
    for seed in paired.seeds or [config.seed]:
        for arm in arms:
            name = _run_name(config.run_dir, arm.name, seed, is_only_seed=len(paired.seeds) < 2)
            wandb = {
                "group": group,
                "name": f"{config.monitors.wandb.with_environment().name or config.run.name}-{name}",
            }
            place = {"seed": seed, "run": {"name": name}, "resume": {}, "monitors": {"wandb": wandb}}
            yield arm.name, arm_config(config, arm, place)


def arm_config(config: RLConfig, arm: PlannedArm, place: dict[str, Any]) -> RLConfig:
    base: dict[str, Any] = {**config.as_data(), "output_dir": os.fspath(config.run_dir)}
    del base["paired"]
    if config.warm_start is not None:
        base["warm_start"].setdefault("seed", config.seed)  # all arms and seeds start from the same weights
    # The arm and its point are one layer, so that a `type` in one can't quietly drop a key of the other.
    # The point comes again only to be named for its own mistakes.
    own = Layer(f"paired.arms.{arm.named_arm}", arm.overrides), Layer("paired.grid", as_tables(arm.point))
    return validate(RLConfig, [Layer("the base", base), *own, Layer("the pair", place)])


def _run_name(pair: Path, arm: str, seed: int, *, is_only_seed: bool) -> str:
    """A pair of one seed leaves it out of the names. A run keeps its folder when seeds are added or taken away."""
    numbered, plain = f"{arm}-seed{seed}", RunFolder(pair / arm)
    if (pair / numbered).exists():
        return numbered
    if plain.config.exists():
        return arm if stored_config(plain).seed == seed else numbered
    return arm if is_only_seed else numbered


def require_valid_arms(config: RLConfig, paired: PairedConfig) -> None:
    """Names the mistakes of all arms at once, and each mistake once."""
    mistakes = defaultdict(list)
    for arm in paired.planned_arms():
        try:
            require_inputs(compile_spec(arm_config(config, arm, {"dry_run": config.dry_run})))
        except UserError as error:
            mistakes[str(error)].append(arm.name)
    if mistakes:
        raise UserError(by_cause(mistakes))


def by_cause(names: Mapping[str, Sequence[str]]) -> str:
    """A line for each cause, after the arms or runs that have it."""

    def some(all_names: Sequence[str]) -> str:
        more = len(all_names[MAX_NAMES_SHOWN:])
        return "; ".join(all_names[:MAX_NAMES_SHOWN]) + (f" and {more} more" if more else "")

    return "\n".join(f"In {some(its_names)}: {cause}" for cause, its_names in names.items())


def is_finished(config: RLConfig) -> bool:
    marker = RunFolder(config.run_dir).marker
    info = read_record(marker, RunInfo) if marker.exists() else None
    return info is not None and (info.finished_step == config.max_steps or info.early_finish is not None)


def resume_warnings(runs: Iterable[tuple[str, RLConfig]], inputs: Mapping[str, Inputs]) -> list[str]:
    """List the runs that have learnt under other settings, data or code. Only another model is refused."""
    changed = defaultdict(list)
    for arm, run in runs:
        folder = RunFolder(run.run_dir)
        if not folder.config.exists() or not (is_finished(run) or steps_in(folder.checkpoints)):
            continue  # with nothing to go on from, it starts again under the new settings
        for edit in edits_since_launch(inputs[arm], folder) if arm in inputs else ():
            changed[edit.removeprefix("Changed: ")].append(run.run.name)
        for key, old, new in changes_since_launch(compile_spec(as_resumed(run)), folder):  # before any other run starts
            if any(f"{key}.".startswith(f"{free}.") for free in FREE_TO_CHANGE) and key != "deployment.take_turns":
                continue
            change = describe_change(key, old, new)
            if key != "max_steps":
                changed[f"{change}. The steps that are done keep the old value."].append(run.run.name)
            elif run.trainer.scheduler.type != "constant":
                changed[f"{change}, so the learning rates will differ from a new run's."].append(run.run.name)
    advice = ["To have those runs done again under the new settings, delete their folders."] if changed else []
    return [*(f"Warning: {line}" for line in by_cause(changed).splitlines()), *advice]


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
            from prime_rl.analysis.compare.publish import publish  # slow to import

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
        algos = [algo for algo in run.orchestrator.algos.values() if algo.type == "custom" or algo.distils]
        tasks = [(source.env, source.data, source.rewards, source.agent) for source in (*train, *evals)]
        rendering = run.model, run.seq_len, run.orchestrator.renderer, run.warm_start and run.warm_start.data
        loss = run.trainer.loss
        return repr([tasks, algos, rendering, loss.type == "custom" and loss, run.trainer.enable_router_replay])

    def check(spec: Spec) -> tuple[Path | None, Mapping[str, Path], Findings]:
        if config.dry_run:
            found = preflight_without_downloads(spec, set())
            if memory := plan_ahead(spec, is_at_hand=found[0] is not None):
                memory.require_fit()
                log(str(memory))
            return found
        earlier = (RunFolder(marker.parent) for marker in sorted(config.run_dir.glob("*/run.json")) if config.resume)
        planned = plan(reduce(with_stored_revisions, earlier, spec))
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
