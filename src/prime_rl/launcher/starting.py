"""What `rl` and `sft` do before their processes start: every check, then a dry run, a job for SLURM, or the launch."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from prime_rl.configs.commands import RLConfig, TrainingConfig
from prime_rl.errors import UserError
from prime_rl.files.records import read_record, write_record
from prime_rl.launcher import slurm
from prime_rl.launcher.claim import begin, claim, is_used, save_config
from prime_rl.launcher.launch_record import launch_path
from prime_rl.launcher.models import model_at_hand
from prime_rl.launcher.plan import Plan, place_processes, plan
from prime_rl.launcher.preflight import Findings, preflight
from prime_rl.launcher.provenance import edits_since_launch, record_inputs, take_inputs
from prime_rl.launcher.resume import changed_settings, choose_checkpoint, rewind, slurm_job, unfinished_evals
from prime_rl.launcher.saved_run import starting_model_of
from prime_rl.launcher.saying import say
from prime_rl.run.checkpoints import CheckpointInfo
from prime_rl.run.evals import overdue_evals
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import RunInfo
from prime_rl.run.trained_prompts import prompts_of_model, prompts_of_run, record_for_run


@dataclass(frozen=True)
class Start:
    """A run that has passed its checks, in a folder that is new or has been rewound to `checkpoint`."""

    folder: RunFolder
    info: RunInfo
    checkpoint: CheckpointInfo | None
    plan: Plan
    findings: Findings
    earlier_model: Path | None  # the starting weights of the launch that is being resumed

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def start_run(
    config: TrainingConfig,
    roles: Collection[str],
    launch: Callable[[Start], None],
    arm: str | None = None,
    long_wait: Callable[[Path], bool] = lambda model: False,
) -> bool:
    """Whether the run was launched here and now. `long_wait` says whether one comes before its processes start."""
    shared = config.as_rl()
    with claim(config) as folder:
        ended = read_record(folder.marker, RunInfo) if config.resume and folder.marker.exists() else None
        changes = changed_settings(config, folder) if config.resume else []
        from_newest = config.resume and config.resume.step is None
        if from_newest and ended and ended.finished_step == config.max_steps and not config.dry_run:
            done = f"{folder.path} has finished its {config.max_steps} steps. To train on, raise --max-steps."
            say("\n".join([*changes, done]))
            return False
        checkpoint = choose_checkpoint(shared, folder) if config.resume else None
        step = checkpoint.step if checkpoint else 0

        trained = prompts_of_run(folder, step) if step else set()
        if config.dry_run or (config.slurm and not slurm.in_job()):
            planned, (model, teachers, findings) = None, check_without_downloads(config, roles, folder, trained)
        else:
            planned = plan(shared, folder, roles, step)
            model, teachers = planned.model, planned.teachers
            thorough = is_used(folder) or long_wait(model)
            findings = preflight(config, roles, model, teachers, trained, thorough=thorough)
        inputs = model and take_inputs(shared, model, teachers, findings.data)
        for change in (changes := changes + (edits_since_launch(inputs, folder) if inputs and checkpoint else [])):
            say(change)
        if from_newest and ended and ended.early_finish and not (changes or config.dry_run):
            say(f"{folder.path} finished at step {ended.finished_step}, since {ended.early_finish}.")
            return False

        info = begin(config, folder, arm)
        if config.dry_run:
            save_config(config, folder)
            if config.slurm:
                say(f"Job script: {slurm.write_script(config, folder)}")
            return False
        earlier_model = starting_model_of(folder) if checkpoint else None
        info = _rewind(config, folder, info, checkpoint)
        if planned and inputs:
            record_inputs(inputs, folder, step)
            record_for_run(folder, prompts_of_model(planned.model) | set(findings.trained_prompts))
            launch(Start(folder, info, checkpoint, planned, findings, earlier_model))
            _finish(config, folder, info)
            return True
        script = slurm.write_script(config, folder)
    say(f"Submitted job {slurm.submit(script, folder)}. Its output goes to {folder.logs}.")  # the job needs the lock
    return False


def check_without_downloads(
    config: TrainingConfig, roles: Collection[str], folder: RunFolder, trained: set[str], *, trains: bool = True
) -> tuple[Path | None, dict[str, Path], Findings]:
    """For a run that doesn't start here and now. Returns the model and the teachers, as far as they are at hand."""
    shared = config.as_rl()
    names = shared.orchestrator.local_teachers if "trainer" in roles else []
    model = model_at_hand(shared.model, shared.starting_seed)
    found = {name: model_at_hand(shared.model.model_copy(update={"name": name, "random": None}), 0) for name in names}
    teachers = {name: path for name, path in found.items() if path}
    findings = preflight(config, roles, model, teachers, trained, thorough=True, downloads=False, trains=trains)
    if absent := [*([] if model else [shared.model.name]), *(found.keys() - teachers.keys())]:
        say(f"Not checked, since that takes a download: {', '.join(absent)}.")
    try:
        if not shared.slurm:
            place_processes(shared, roles) if absent else plan(shared, folder, roles)
    except UserError as error:  # the config may be meant for another machine
        say(f"On this machine, the run would not start: {error}")
    return model, teachers, findings


def _rewind(config: TrainingConfig, folder: RunFolder, info: RunInfo, checkpoint: CheckpointInfo | None) -> RunInfo:
    step, job = checkpoint.step if checkpoint else 0, slurm_job()
    if config.resume:
        _announce_resume(config.as_rl(), folder, step)
    info = replace(info, finished_step=None, early_finish=None, slurm_job=job, launched_at_step=step)
    write_record(folder.marker, info)
    if not step:
        launch_path(folder).unlink(missing_ok=True)
    for aside in rewind(folder, step):
        say(f"The weights of later steps are now in {aside}.")
    save_config(config, folder)
    return info


def _announce_resume(config: RLConfig, folder: RunFolder, step: int) -> None:
    if step:
        say(f"Resuming after step {step}.")
        overdue = overdue_evals(folder, config.orchestrator.eval, step, config.max_steps)
        if lost := [each for each in unfinished_evals(config, folder, step) if each not in overdue]:
            say(f"There is no eval of step {', '.join(map(str, lost))}, and the run has moved past those weights.")
    elif folder.config.exists():
        say("There is no checkpoint: starting from step 1.")


def _finish(config: TrainingConfig, folder: RunFolder, info: RunInfo) -> None:
    step = next((step for step in range(1, config.max_steps) if folder.early_finish(step).exists()), config.max_steps)
    reason = folder.early_finish(step).read_text() if step < config.max_steps else None
    write_record(folder.marker, replace(info, finished_step=step, early_finish=reason))
    if reason:
        say(f"The run ends at step {step} of {config.max_steps}, since {reason}.")
