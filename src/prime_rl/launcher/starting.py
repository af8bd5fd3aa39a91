"""What `rl` and `sft` do before their processes start: a dry run, a resume, or a job for SLURM."""

from collections.abc import Callable

import msgspec

from prime_rl.configs.commands import RLConfig, TrainingConfig
from prime_rl.files.records import write_record
from prime_rl.launcher import slurm
from prime_rl.launcher.claim import claim, save_config
from prime_rl.launcher.launch_record import launch_path
from prime_rl.launcher.resume import changed_settings, choose_checkpoint, rewind, unfinished_evals
from prime_rl.launcher.saying import say
from prime_rl.run.checkpoints import CheckpointInfo
from prime_rl.run.evals import overdue_evals
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import RunInfo

Launcher = Callable[[RunFolder, RunInfo, CheckpointInfo | None], None]


def start_run(config: TrainingConfig, launch: Launcher, arm: str | None = None) -> bool:
    """Whether the run was launched here and now. `launch` calls `go_back` once it knows that the run can start."""
    with claim(config, resume=config.resume is not None, arm=arm) as (folder, info):
        if config.dry_run:
            save_config(config, folder)
            if config.slurm:
                say(f"Job script: {slurm.write_script(config, folder)}")
            return False
        for change in changed_settings(config, folder) if config.resume else ():
            say(change)
        if config.resume and config.resume.step is None and info.finished_step == config.max_steps:
            say(f"{folder.path} has finished its {config.max_steps} steps. To train on, raise --max-steps.")
            return False
        checkpoint = _checkpoint_to_resume(config.as_rl(), folder) if config.resume else None
        if config.slurm is None or slurm.in_job():
            launch(folder, info, checkpoint)
            write_record(folder.marker, msgspec.structs.replace(info, finished_step=config.max_steps))
            return True
        go_back(config, folder, info, checkpoint)
        script = slurm.write_script(config, folder)
    say(f"Submitted job {slurm.submit(script, folder)}. Its output goes to {folder.logs}.")  # the job needs the lock
    return False


def go_back(config: TrainingConfig, folder: RunFolder, info: RunInfo, checkpoint: CheckpointInfo | None) -> None:
    write_record(folder.marker, msgspec.structs.replace(info, finished_step=None))
    launch_path(folder).unlink(missing_ok=True)
    for aside in rewind(folder, checkpoint.step if checkpoint else 0):
        say(f"The weights of later steps are now in {aside}.")
    save_config(config, folder)


def _checkpoint_to_resume(config: RLConfig, folder: RunFolder) -> CheckpointInfo | None:
    checkpoint = choose_checkpoint(config, folder)
    if checkpoint:
        say(f"Resuming after step {checkpoint.step}.")
        overdue = overdue_evals(folder, config.orchestrator.eval, checkpoint.step, config.max_steps)
        if lost := [step for step in unfinished_evals(config, folder, checkpoint.step) if step not in overdue]:
            say(f"There is no eval of step {', '.join(map(str, lost))}, and the run has moved past those weights.")
    elif folder.config.exists():
        say("There is no checkpoint: starting from step 1.")
    return checkpoint
