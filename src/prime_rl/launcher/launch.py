"""From a spec to a finished run: check it, prepare its folder, start its processes, and watch them to the end."""

import time
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from prime_rl.configs.secrets import scrub
from prime_rl.configs.spec import Spec
from prime_rl.files.atomic import exists_now, remove, write_atomically
from prime_rl.files.records import read_record, write_record
from prime_rl.host import core_count
from prime_rl.launcher import slurm
from prime_rl.launcher.console import log
from prime_rl.launcher.folder import begin, claim, is_used, save_config, save_spec
from prime_rl.launcher.memory import MemoryPlan, disk_bytes, without_a_plan
from prime_rl.launcher.placement import GIB, Placement
from prime_rl.launcher.plan import Plan, plan, plan_ahead, processes_of, vllm_options
from prime_rl.launcher.preflight import Findings, preflight, preflight_without_downloads, require_inputs
from prime_rl.launcher.provenance import edits_since_launch, record_inputs, take_inputs
from prime_rl.launcher.resume import (
    changed_settings,
    choose_checkpoint,
    evals_to_come,
    is_requeued,
    lost_evals,
    rewind,
    slurm_job,
)
from prime_rl.launcher.saved_run import listed, starting_model_of, with_stored_revisions
from prime_rl.launcher.supervisor import POLL_S, Process, supervising
from prime_rl.launcher.warm_start import is_still_to_do, kept_if_needed, warm_start
from prime_rl.models.folder import has_experts, revision_of
from prime_rl.models.local import names_adapter, resolve_dtype
from prime_rl.monitors.monitor import EvalsMonitor, Monitor
from prime_rl.rollouts.batch import read_batch
from prime_rl.run.folder import RunFolder, prune_steps, steps_in
from prime_rl.run.provenance import prompts_of_model, prompts_of_run, record_for_run
from prime_rl.run.reports import ReportKind
from prime_rl.run.run import RunInfo

WANDB_DELAY_S = 20  # on a machine with few cores, where its start would hold up that of the server


def announce(changes: Sequence[str]) -> None:
    for change in changes:
        log(change)


def launch(
    spec: Spec, *, trained_prompts: Set[str] = frozenset(), on_changes: Callable[[Sequence[str]], None] = announce
) -> bool:
    """Check the spec and run it to its end. Return False for a dry run, a job for SLURM or a finished run.

    `trained_prompts` are further ones that evals must leave out. `on_changes` is told what differs in a resume.
    """
    require_inputs(spec)
    with claim(spec) as folder:
        # Nothing changes in the folder until every check has passed.
        changes = changed_settings(spec, folder) if spec.resume else []
        finished = _already_finished(spec, folder)
        checkpoint = choose_checkpoint(spec, folder) if spec.resume and not finished else None
        if checkpoint:
            spec = spec.replace(start_step=checkpoint.step, data_position=checkpoint.data_position)
        spec = with_stored_revisions(spec, folder) if checkpoint or finished else spec
        trained = {*trained_prompts, *(prompts_of_run(folder, spec.start_step) if checkpoint else ())}
        if spec.dry_run or (spec.slurm and not slurm.in_job()):
            planned, (model, teachers, findings) = None, preflight_without_downloads(spec, trained)
        else:
            planned = plan(spec)
            model, teachers = planned.model, planned.teachers
            thorough = not finished and (is_used(folder) or is_still_to_do(spec, model))
            findings = preflight(spec, model, teachers, trained, thorough=thorough)
        inputs = model and take_inputs(spec, model, teachers, findings.data)
        on_changes(changes := changes + (edits_since_launch(inputs, folder) if inputs and spec.resume else []))
        if finished or (not changes and (finished := _already_finished_early(spec, folder))):
            log(f"{folder.path} {finished}")
            return False

        memory = planned.memory if planned else plan_ahead(spec, is_at_hand=model is not None)
        if memory and not spec.dry_run:
            memory.require_fit()
        info = begin(spec, folder)
        if memory:
            _report_memory(memory, spec, folder)
        if spec.dry_run:
            save_config(spec, folder)
            if spec.slurm:
                log(f"Job script: {slurm.write_script(spec, folder)}")
            return False
        info = _rewind(spec, folder, info)
        if planned and inputs:
            record_inputs(inputs, folder, spec.start_step)
            record_for_run(folder, {*trained_prompts, *findings.trained_prompts})
            _run(spec.replace(run_id=info.prime_rl_run_id), folder, planned, findings)
            _finish(spec, folder, info)
            return True
        script = slurm.write_script(spec, folder)
    log(f"Submitted job {slurm.submit(script, folder)}. Its output goes to {folder.logs}.")  # the job needs the lock
    return False


def on_this_machine(spec: Spec, model: Path, teachers: Mapping[str, Path], placement: Placement) -> Spec:
    """The spec with the folders of its models, its precision, and all of vLLM's arguments."""
    spec = spec.with_local_models(model, teachers)
    dtype = resolve_dtype(spec.model, on_cpu=placement.on_cpu)
    inference = spec.inference and spec.inference.model_copy(update={"vllm": vllm_options(spec, placement)})
    return spec.replace(model=spec.model.model_copy(update={"dtype": dtype}), inference=inference)


def _report_memory(memory: MemoryPlan, spec: Spec, folder: RunFolder) -> None:
    disk = disk_bytes(spec, memory.job)
    write_atomically(folder.memory_plan, memory.as_json(disk))
    memory.require_fit()
    log(f"{memory}\nIts weights and checkpoints take up to {disk / GIB:.1f} GiB of disk.")


def _last_launch(spec: Spec, folder: RunFolder) -> RunInfo | None:
    """The last launch's `run.json`, if this one resumes from the latest step."""
    goes_on = spec.resume and spec.resume.step is None and not spec.dry_run and folder.marker.exists()
    return read_record(folder.marker, RunInfo) if goes_on else None


def _already_finished(spec: Spec, folder: RunFolder) -> str:
    if (info := _last_launch(spec, folder)) and info.finished_step == spec.max_steps:
        return f"has finished its {spec.max_steps} steps. To train on, raise --max-steps."
    return ""


def _already_finished_early(spec: Spec, folder: RunFolder) -> str:
    info = _last_launch(spec, folder)
    return f"finished at step {info.finished_step}, since {info.early_finish}." if info and info.early_finish else ""


def _rewind(spec: Spec, folder: RunFolder, info: RunInfo) -> RunInfo:
    if step := spec.start_step:
        log(f"Resuming after step {step}.")
        if lost := lost_evals(spec, folder, step):
            log(f"There is no eval of step {listed(lost)}, and the run has moved past those weights.")
    elif spec.resume and folder.config.exists():
        log("There is no checkpoint: starting from step 1.")
    began = info.launched_at_step if is_requeued(info) else step
    info = replace(info, finished_step=None, early_finish=None, slurm_job=slurm_job(), launched_at_step=began)
    write_record(folder.marker, info)
    for aside in rewind(folder, step):
        log(f"The weights of later steps are now in {aside}.")
    save_config(spec, folder)
    return info


def _run(spec: Spec, folder: RunFolder, planned: Plan, findings: Findings) -> None:
    if spec.replays_routes is None and has_experts(planned.model):
        spec = _with_routes_if_possible(spec, findings)
    is_derived = spec.warm_start or names_adapter(spec.model)
    earlier = starting_model_of(folder) if spec.start_step and is_derived else None
    weights = kept_if_needed(spec, earlier or warm_start(spec, planned.model, launch), folder)
    record_for_run(folder, prompts_of_model(weights))
    if planned.memory:
        spec = planned.memory.settle(spec)
    elif planned.placement.shared and spec.inference:
        spec = spec.replace(inference=without_a_plan(spec.inference))
    fetched = {spec.model.name: planned.model, **planned.teachers}
    spec = spec.replace(revisions={name: commit for name, path in fetched.items() if (commit := revision_of(path))})
    spec = on_this_machine(spec, weights, planned.teachers, planned.placement)
    spec = spec.replace(servers=[address.url for address in planned.addresses])
    spec = spec.replace(eval_steps=evals_to_come(spec, folder))
    save_spec(spec, folder)
    if spec.command == "evals":
        log(f"Scoring {spec.from_run} at step {listed(spec.eval_steps)}." if spec.from_run else "Scoring the model.")
        try:
            _watch(spec, folder, processes_of(spec, planned), EvalsMonitor(spec, folder))
        finally:
            remove(folder.broadcasts)  # copies of what the run has
        return
    processes = processes_of(spec, planned)
    monitor = Monitor(
        spec.monitors,
        folder,
        run_id=spec.run_id,
        settings=spec.settings,
        max_steps=spec.max_steps,
        start_step=spec.start_step,
        report_kinds=partial(_reports_of, spec, folder),
        arm=spec.arm,
        wandb_delay_s=WANDB_DELAY_S if core_count() < len(processes) else 0,
    )
    _watch(spec, folder, processes, monitor)


def _with_routes_if_possible(spec: Spec, findings: Findings) -> Spec:
    obstacle = findings.unreplayable or spec.obstacle_to_routes
    if spec.trainer and spec.trainer.batches_from:
        saved = RunFolder(spec.trainer.batches_from.expanduser())
        if "routed_experts" not in read_batch(saved.batch(steps_in(saved.batches)[-1])).rollouts[0].fields:
            obstacle = "the saved batches have none"
    if obstacle:
        log(
            f"Warning: the routes of this mixture of experts can't be replayed: {obstacle}. Where the trainer chooses "
            "other experts than the server did, the importance ratio is wrong."
        )
        return spec
    if spec.trainer and spec.trainer.model.compile:
        log("The trainer replays the routes of this mixture of experts, so it runs uncompiled.")
    return spec.with_routes()


def _reports_of(spec: Spec, folder: RunFolder, step: int) -> list[ReportKind]:
    """The kinds of report that a step has, or will have."""
    is_new, scored = step > spec.start_step, step in spec.eval_steps
    if spec.makes_batches and spec.evals and (step == spec.start_step or (is_new and spec.trains)):
        scored = spec.evals.due(step, step if exists_now(folder.early_finish(step)) else spec.max_steps)
    coming: dict[ReportKind, bool] = {
        "orchestrator": is_new and spec.makes_batches,
        "trainer": is_new and spec.trains,
        "eval": scored,
    }
    return [part for part in coming if coming[part] or folder.report(step, part).exists()]


def _watch(spec: Spec, folder: RunFolder, processes: Sequence[Process], monitor: Monitor | EvalsMonitor) -> None:
    restarts, notices_logged = spec.deployment.max_server_restarts, 0
    with monitor, supervising(folder, spec.wait_timeout_s, restarts, monitor.log) as children:
        for process in processes:
            children.start(process)
        monitor.phase("Fine-tuning" if spec.sft else "Starting")
        while not children.done:
            notices = folder.notices.read_text().split("\n")[:-1] if folder.notices.exists() else []
            for notice in notices[notices_logged:]:
                monitor.log(scrub(notice))
            step, notices_logged = monitor.poll(), len(notices)
            for news in children.check(step, servers_have_worked=step > spec.start_step):
                monitor.log(news)
            time.sleep(POLL_S)


def _finish(spec: Spec, folder: RunFolder, info: RunInfo) -> None:
    step = next((step for step in range(1, spec.max_steps) if folder.early_finish(step).exists()), spec.max_steps)
    reason = folder.early_finish(step).read_text() if step < spec.max_steps else None
    write_record(folder.marker, replace(info, finished_step=step, early_finish=reason))
    prune_steps(folder.broadcasts, spec.max_steps)  # every eval is done, and a resume starts from a checkpoint
    if reason:
        log(f"The run ends at step {step} of {spec.max_steps}, since {reason}.")
