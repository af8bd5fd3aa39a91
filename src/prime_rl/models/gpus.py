"""This machine's GPUs, as `nvidia-smi` lists them. Asking torch would take seconds."""

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prime_rl.errors import UserError

MIB = 2**20
IDLE_FRACTION = 0.05  # of its memory. A GPU that has less in use counts as free


@dataclass(frozen=True)
class Device:
    total_bytes: int
    used_bytes: int

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.used_bytes


def visible_gpus() -> list[str]:
    """Those that we may use, as `CUDA_VISIBLE_DEVICES` names them."""
    present = [str(index) for index in range(sum(line.startswith("GPU ") for line in _ask("-L")))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]


def gpu_memory() -> dict[str, Device]:
    """By index and by UUID. A GPU that doesn't report its memory, such as a MIG slice, is left out."""
    found = {}
    for line in _ask("--query-gpu=index,uuid,memory.total,memory.used", "--format=csv,noheader,nounits"):
        with suppress(ValueError):
            index, uuid, total, used = line.split(", ")
            found[index] = found[uuid] = Device(int(total) * MIB, int(used) * MIB)
    return found


def fullest(gpus: Iterable[str], free_gib: float | None = None) -> Device | None:
    """The one of these with the least free, which the user may state. None if nothing is known of them."""
    known = gpu_memory()
    found = min((known[name] for name in gpus if name in known), key=lambda gpu: gpu.free_bytes, default=None)
    if not free_gib:
        return found
    total = max(free := int(free_gib * 2**30), found.total_bytes if found else 0)
    return Device(total, total - free)


def freest_first(gpus: list[str]) -> list[str]:
    """The free ones in their order, and then the others by how much of them is in use."""
    used = {name: gpu.used_bytes / gpu.total_bytes for name, gpu in gpu_memory().items()}
    return sorted(gpus, key=lambda name: max(used.get(name, 0), IDLE_FRACTION))


def require_usable_gpus() -> None:
    """Refuse GPUs that torch can't use, where it would silently compute on the CPU, or for which Triton can't build."""
    import torch

    if not visible_gpus():
        return
    if not torch.cuda.is_available():
        driver = next(iter(_ask("--query-gpu=driver_version", "--format=csv,noheader")), "unknown")
        built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise UserError(
            f"This machine has a GPU that torch can't use: its driver is {driver}, and torch was built {built}. "
            'Update the driver, or set CUDA_VISIBLE_DEVICES="" to use the CPU.'
        )
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise UserError("Triton needs a C compiler to start its kernels. Install gcc, or name another in CC.")
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        raise UserError(f"Triton needs {header} to start its kernels. Install Python's headers, such as python3-dev.")


def _ask(*arguments: str) -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60).stdout.splitlines()
