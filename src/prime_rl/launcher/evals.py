"""Evals with no trainer. They are a run of their own: a folder, the servers, and an orchestrator that makes no batch.

To score checkpoints, a process stands in for the trainer and broadcasts one after the other.
"""

from dataclasses import replace
from itertools import count

import msgspec

from prime_rl.configs.commands import EvalsConfig
from prime_rl.data.tables import load_table, marks_of
from prime_rl.errors import UserError
from prime_rl.files.atomic import remove
from prime_rl.files.records import read_record, write_record
from prime_rl.launcher.claim import begin, claim, is_used, save_config
from prime_rl.launcher.inputs import require_rl_inputs
from prime_rl.launcher.launch_record import Launch, launch_path, resolve_dtype
from prime_rl.launcher.models import local_model
from prime_rl.launcher.plan import Plan, plan
from prime_rl.launcher.preflight import preflight
from prime_rl.launcher.processes import part_process
from prime_rl.launcher.provenance import record_inputs, take_inputs
from prime_rl.launcher.saved_run import SavedRun, listed, open_run, starting_model_of
from prime_rl.launcher.saying import say
from prime_rl.launcher.starting import check_without_downloads
from prime_rl.launcher.warm_start import is_still_to_do, warm_start
from prime_rl.launcher.watching import follow
from prime_rl.monitors.evals import EvalsMonitor
from prime_rl.monitors.reading import rollouts_command
from prime_rl.run.folder import RunFolder, inner_runs
from prime_rl.run.run import RunInfo
from prime_rl.run.trained_prompts import prompt_digest, prompts_of_model, prompts_of_run, record_for_run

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
    with claim(config) as folder:
        trained = _trained_by(saved, steps[-1]) if saved else set()
        if config.dry_run:
            check_without_downloads(served, ROLES, folder, trained, trains=False)
            begin(config, folder)
            save_config(config, folder)
            return
        planned = plan(served, folder, ROLES)
        thorough = is_used(folder) or is_still_to_do(served, planned.model)
        findings = preflight(served, ROLES, planned.model, {}, trained, thorough=thorough, trains=False)
        info = begin(config, folder)
        save_config(config, folder)
        inputs = take_inputs(served, planned.model, {}, findings.data)
        record_inputs(msgspec.structs.replace(inputs, models={}) if saved else inputs, folder)
        record_for_run(folder, trained)
        say(f"Scoring {saved.folder.path} at step {listed(steps)}." if saved else f"Scoring {_model_name(config)}.")
        try:
            _launch(served, folder, info, planned, steps, saved)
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


def _trained_by(saved: SavedRun, step: int) -> set[str]:
    """A run of a release that recorded no prompts may have trained on any row of its tables that it didn't hold out."""
    digests = prompts_of_run(saved.folder, step)
    if step and read_record(saved.folder.marker, RunInfo).defaults_version < 2:
        train, evals = saved.config.orchestrator.sources()
        try:
            tables = [load_table(source.data) for source in (*train, *evals) if source.data]
        except UserError as error:
            say(f"Warning: can't tell which rows the run has trained on. {error}")
            return digests
        held_out = marks_of(example for table in tables for example in table.held_out)
        digests.update(map(prompt_digest, marks_of(each for table in tables for each in table.train) - held_out))
        if not train or any(source.env for source in train):
            say("Warning: the run is older than the record of trained prompts, so only its own evals are held out.")
    return digests


def _launch(
    config: EvalsConfig, folder: RunFolder, info: RunInfo, planned: Plan, steps: list[int], saved: SavedRun | None
) -> None:
    weights = warm_start(config, planned.model)
    record_for_run(folder, prompts_of_model(weights))
    launch = Launch(
        model_dir=str(weights),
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
    if starting_model_of(saved.folder) is None:
        say("The starting weights are not at hand, so step 0 is left out. `--steps 0,...` fetches or makes them anew.")
        return saved.steps
    return [0, *saved.steps]


def _with_first_weights(config: EvalsConfig, saved: SavedRun, steps: list[int]) -> EvalsConfig:
    """The servers start from step 0 if that is to be scored, and otherwise from any weights of the right shape."""
    model = saved.base_model() if steps[0] > 0 or config.dry_run else starting_model_of(saved.folder)
    if model is None:
        model = warm_start(saved.config, local_model(saved.config.model, saved.config.starting_seed))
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
