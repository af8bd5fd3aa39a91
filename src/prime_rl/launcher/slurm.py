"""Running as a SLURM job. The job only starts the launcher again, which places its processes with `srun`."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from prime_rl.configs.shared import SlurmConfig
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import write_atomically
from prime_rl.run.folder import RunFolder

IN_JOB_VARIABLE = "PRIME_RL_SLURM_JOB"


@dataclass(frozen=True)
class Nodes:
    train: list[str] = field(default_factory=list)
    infer: list[str] = field(default_factory=list)


def in_job() -> bool:
    return os.environ.get(IN_JOB_VARIABLE) == "1"


def allocated_nodes(config: SlurmConfig | None) -> Nodes:
    if config is None or not in_job():
        return Nodes()
    names = subprocess.check_output(["scontrol", "show", "hostnames"], text=True).split()
    return Nodes(names[: config.num_train_nodes], names[config.num_train_nodes :])


def write_script(spec: Spec, folder: RunFolder) -> Path:
    """Paths are quoted and options are single words, so nothing but `pre_run_command` is ever run as shell code."""
    slurm, deployment = spec.slurm or SlurmConfig(), spec.deployment
    train, infer = (1 if count is None else count for count in (deployment.num_train_gpus, deployment.num_infer_gpus))
    infer = infer if spec.num_servers else 0
    chosen = {name.replace("_", "-"): str(value) for name, value in slurm.options.items()}
    options = {
        "job-name": slurm.job_name,
        "nodes": slurm.num_train_nodes + slurm.num_infer_nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": max(train, infer) if slurm.num_infer_nodes or deployment.is_shared else train + infer,
        "output": "slurm-%j.log",  # in the folder that sbatch is called from
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        # `--exclusive` gives all of a node's cores, but only the default share of its memory. 0 is all of it.
        "mem": None if chosen.keys() & {"mem-per-cpu", "mem-per-gpu"} else "0",
    } | chosen
    command = [sys.executable, "-m", f"prime_rl.entrypoints.{spec.command}", "@", str(folder.config), "--resume"]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{name}={value}" for name, value in options.items() if value),
        "#SBATCH --exclusive",
        "set -eo pipefail",
        f"cd {shlex.quote(os.getcwd())}",
        *filter(None, [slurm.pre_run_command]),
        f"export {IN_JOB_VARIABLE}=1",
        "# --resume starts a new run too, and lets a requeued job go on from its last checkpoint.",
        f"exec {shlex.join(command)}",
    ]
    script = folder.config.with_name("job.sbatch")
    write_atomically(script, "\n".join([*lines, ""]).encode(), private=True)
    return script


def submit(script: Path, folder: RunFolder) -> str:
    if shutil.which("sbatch") is None:
        raise UserError(f"[slurm] is set, and there is no `sbatch` here. Submit {script} from a login node.")
    folder.logs.mkdir(exist_ok=True)
    folder.logs.chmod(0o700)  # SLURM makes the job's log, which has the output of `pre_run_command`
    result = subprocess.run(["sbatch", "--parsable", str(script)], cwd=folder.logs, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"sbatch refused {script}: {result.stderr.strip()}")
    return result.stdout.strip()
