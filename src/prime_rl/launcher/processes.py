"""The command and environment of each process."""

import math
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from prime_rl.configs.shared import DeploymentConfig
from prime_rl.launcher.supervisor import GRACE_S, Process
from prime_rl.run.folder import RunFolder
from prime_rl.transport.wire import LOOPBACK, usable_port

PART_MODULE = "prime_rl.entrypoints.parts"
CHECKPOINT_BYTES_PER_PARAMETER = 12  # the weight and two moments, all float32
SLOW_DISK_BYTES_PER_S = 20e6
# Unless the user has set them.
ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's own pool would only compete with torch's
    "GOMP_SPINCOUNT": "10000",  # idle threads soon sleep, and leave the cores to the other processes
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages, or each step's fresh tensors cost many page faults
}


@dataclass(frozen=True)
class ServerAddress:
    bind: str
    port: int
    node: str | None = None  # a SLURM node other than ours
    own_name: str = LOOPBACK  # of this machine, to the orchestrator
    holder: socket.socket | None = None  # keeps a port that we chose for the server

    @property
    def url(self) -> str:
        host = self.node or (self.own_name if self.bind in ("0.0.0.0", "::") else self.bind)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


def environment(gpus: Sequence[str], threads: int) -> dict[str, str]:
    defaults = {name: value for name, value in ENVIRONMENT.items() if name not in os.environ}
    return defaults | gpu_variables(gpus) | {"OMP_NUM_THREADS": str(threads)}


def gpu_variables(gpus: Sequence[str]) -> dict[str, str]:
    """Unless the user has chosen them, their numbers are those of `nvidia-smi`."""
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpus and "CUDA_VISIBLE_DEVICES" not in os.environ else {}
    return order | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def threads_each(config: DeploymentConfig, siblings: int, cores: int) -> int:
    return config.cpu_threads or max(1, cores // siblings)


def on_nodes(nodes: Sequence[str], gpus: Sequence[str], command: list[str]) -> list[str]:
    if not nodes:
        return command
    srun = ["srun", "--overlap", "--kill-on-bad-exit", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    # srun sets CUDA_VISIBLE_DEVICES to all of the job's GPUs on the node.
    return [*srun, f"--nodelist={','.join(nodes)}", "env", f"CUDA_VISIBLE_DEVICES={','.join(gpus)}", *command]


def part_process(role: str, folder: RunFolder, *arguments: str) -> Process:
    """The orchestrator, the preflight, or another process that needs no GPU."""
    return Process(role, [sys.executable, "-m", PART_MODULE, role, str(folder.path), *arguments], environment([], 1))


def remote_process(role: str, folder: RunFolder, grace_s: float) -> Process:
    return Process(role, [role, "--join", str(folder.path)], grace_s=grace_s, remote=True)


def trainer_grace_s(stop_timeout_s: float | None, parameters: int) -> float:
    """A checkpoint may be under way when the stop asks for another."""
    return stop_timeout_s or GRACE_S + 2 * parameters * CHECKPOINT_BYTES_PER_PARAMETER / SLOW_DISK_BYTES_PER_S


def trainer_process(
    folder: RunFolder,
    config: DeploymentConfig,
    gpus: Sequence[str],
    cores: int,
    nodes: Sequence[str] = (),
    grace_s: float = GRACE_S,
) -> Process:
    """The first of `nodes`, if any, is the one that we are on."""
    ranks = len(gpus) or config.num_cpu_ranks
    env = environment(gpus, threads_each(config, ranks, cores))
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += [f"--shutdown-timeout={math.ceil(grace_s)}"]  # left alone, it kills its ranks 30 s after a signal
    if len(nodes) > 1:
        meeting = f"{nodes[0]}:{usable_port('0.0.0.0', None)}"
        torchrun += [f"--nnodes={len(nodes)}", "--rdzv-backend=c10d", f"--rdzv-endpoint={meeting}"]
    elif ranks > 1:
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={LOOPBACK}:0", f"--local-addr={LOOPBACK}"]  # any port
        env |= {"GLOO_SOCKET_IFNAME": "lo"}
    else:
        torchrun = []
    command = [sys.executable, *torchrun, "-m", PART_MODULE, "trainer", str(folder.path)]
    return Process("trainer", on_nodes(nodes, gpus, command), env, grace_s)
