"""What this machine has, and whether it is enough."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from prime_rl.errors import UserError

GIB = 2**30
DTYPE_BYTES = {"bfloat16": 2, "float32": 4}


def visible_gpus() -> list[str]:
    """The GPUs that we may use, as `CUDA_VISIBLE_DEVICES` names them. Asking torch would take seconds."""
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
    present = [str(index) for index in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def available_memory() -> int:
    """Bytes, within the container's limit if there is one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def require_memory(
    *,
    trained: int = 0,
    served: int = 0,
    kv_cache_bytes: int = 0,
    frozen_bytes: int = 0,
    lora_dtype: str | None = None,
    moments: int = 2,
) -> None:
    """A lower bound, from the numbers of parameters that are trained and served in this machine's memory.

    `lora_dtype` says that the trained model is only the frozen base of an adapter, and in which dtype.
    """
    needed = trained * (DTYPE_BYTES[lora_dtype] if lora_dtype else 4 * (2 + moments))  # with its gradient, in float32
    needed += 2 * served + kv_cache_bytes + frozen_bytes + GIB
    if needed > (available := available_memory()):
        frozen = f"Its teachers and reference take {frozen_bytes / GIB:.1f} GiB. " if frozen_bytes else ""
        lora = "LoRA, " if trained and not lora_dtype else ""
        raise UserError(
            f"This run needs at least {needed / GIB:.1f} GiB of memory, and {available / GIB:.1f} GiB is free. {frozen}"
            f"Use {lora}a smaller model or a smaller `inference.kv_cache_bytes`, or stop other programs."
        )
