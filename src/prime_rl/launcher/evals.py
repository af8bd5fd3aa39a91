"""Evals with no trainer. They are a run of their own: a folder, the servers, and an orchestrator that makes no batch.

To score checkpoints, a process stands in for the trainer and broadcasts one after the other.
"""

from dataclasses import replace
from itertools import count

import msgspec

from prime_rl.configs.commands import EvalsConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import remove
from prime_rl.files.records import write_record
from prime_rl.launcher.claim import claim, is_used, save_config
from prime_rl.launcher.contamination import contamination_warnings
from prime_rl.launcher.inputs import has_tables, require_rl_inputs
from prime_rl.launcher.launch_record import Launch, launch_path, resolve_dtype
from prime_rl.launcher.models import local_model
from prime_rl.launcher.plan import plan
from prime_rl.launcher.processes import part_process
from prime_rl.launcher.saved_run import SavedRun, listed, open_run
from prime_rl.launcher.saying import say
from prime_rl.launcher.sft import warm_start
from prime_rl.launcher.watching import follow, run_check
from prime_rl.monitors.evals import EvalsMonitor
from prime_rl.monitors.reading import rollouts_command
from prime_rl.run.folder import RunFolder, inner_runs
from prime_rl.run.run import RunInfo

ROLES = ("orchestrator",)


def run_evals(config: EvalsConfig) -> None:
    if config.orchestrator.eval is None:
        raise UserError("`orchestrator.eval` is turned off, so there is nothing to score.")
    saved = open_run(config.from_run) if config.from_run else None
    steps = _steps_to_score(config, saved) if saved else [0]
    config = config.model_copy(update={"max_steps": max(1, steps[-1])})
    served = _with_first_weights(config, saved, steps) if saved else config
    require_rl_inputs(served, ROLES)
    _refuse_training_folder(config)
    for warning in contamination_warnings(config, saved.config) if saved else ():
        say(f"Warning: {warning}")
    with claim(config) as (folder, info):
        save_config(config, folder)
        if config.dry_run:
            return
        say(f"Scoring {saved.folder.path} at step {listed(steps)}." if saved else f"Scoring {_model_name(config)}.")
        try:
            _launch(served, folder, info, steps, saved)
        finally:
            remove(folder.broadcasts)  # copies of what the run has
        write_record(folder.marker, msgspec.structs.replace(info, finished_step=config.max_steps))
        say(f"The results are in {folder.path}")
        if config.orchestrator.transcripts.max_bytes:
            say(f"To read the rollouts: {rollouts_command(folder, '--eval')}")


def folder_name(config: EvalsConfig) -> str:
    """One that training by the same config doesn't use, and that holds no earlier evals unless they are to go."""
    stem = f"{config.run.name}-evals"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in names if config.clean or not is_used(RunFolder(config.run_dir.with_name(name))))


def _launch(config: EvalsConfig, folder: RunFolder, info: RunInfo, steps: list[int], saved: SavedRun | None) -> None:
    planned = plan(config, folder, ROLES)
    if has_tables(config.orchestrator):
        run_check(config, folder, part_process("rewards", folder))
    launch = Launch(
        model_dir=str(warm_start(config, planned.model, say)),
        dtype=resolve_dtype(config.model, on_cpu=planned.on_cpu),
        servers=planned.server_urls,
        vllm=planned.vllm,
        eval_steps=steps,
        from_run=str(saved.folder.path) if saved else None,
    )
    write_record(launch_path(folder), launch)
    processes = [process for process in planned.processes if process.is_server]
    processes.append(replace(part_process("evals", folder), name="orchestrator"))
    if steps[-1] > 0:
        processes.append(part_process("checkpoints", folder))
    monitor = EvalsMonitor(config, folder, info.prime_rl_run_id, steps)
    follow(config, folder, processes, monitor, phase="Starting")


def _steps_to_score(config: EvalsConfig, saved: SavedRun) -> list[int]:
    if config.steps:
        saved.require([step for step in config.steps if step])
        return sorted(set(config.steps))
    if config.evals.skip_first_step:
        return saved.steps
    if saved.starting_model() is None:
        say("The starting weights are not at hand, so step 0 is left out. `--steps 0,...` fetches or makes them anew.")
        return saved.steps
    return [0, *saved.steps]


def _with_first_weights(config: EvalsConfig, saved: SavedRun, steps: list[int]) -> EvalsConfig:
    """The servers start from step 0 if that is to be scored, and otherwise from any weights of the right shape."""
    model = saved.base_model() if steps[0] > 0 or config.dry_run else saved.starting_model()
    if model is None:
        model = warm_start(saved.config, local_model(saved.config.model, saved.config.starting_seed), say)
    own = config.model.model_copy(update={"name": str(model), "random": None})
    return config.model_copy(update={"model": own, "warm_start": None})


def _refuse_training_folder(config: EvalsConfig) -> None:
    """Not even `--clean` lets evals replace a training run, or a folder of them."""
    folder = RunFolder(config.run_dir)
    if inner_runs(folder) or any(path.exists() for path in (folder.checkpoints, folder.batches, folder.weights)):
        raise UserError(f"{folder.path} holds a training run, and evals need their own folder. Change --run.name.")


def _model_name(config: EvalsConfig) -> str:
    name = "a model with random weights" if config.model.random else config.model.name
    return f"{name}, after its warm start" if config.warm_start else name
