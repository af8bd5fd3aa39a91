"""Our entry points in vLLM. Every vLLM process in the environment loads them, so they do nothing unless switched on."""

import os
from importlib.metadata import version

from prime_rl.errors import UserError
from prime_rl.guards import RECORDED

SUPPORTED_VLLM = RECORDED["versions"]["vllm"]


def require_supported_vllm() -> None:
    if (installed := version("vllm")).partition("+")[0] != SUPPORTED_VLLM:
        raise UserError(
            f"prime_rl supports vLLM {SUPPORTED_VLLM}, but {installed} is installed. Install vllm=={SUPPORTED_VLLM}."
        )


def cpu_platform() -> str | None:
    if os.environ.get("PRIME_RL_CPU") != "1":
        return None
    require_supported_vllm()
    return "prime_rl.inference.cpu.platform.PortableCpuPlatform"


def patches() -> None:
    # Imported in here: vLLM only logs a plugin that fails to import, but stops for one that fails to run.
    if os.environ.get("PRIME_RL_WEIGHTS_DIR"):
        require_supported_vllm()
        from prime_rl.inference.weights.worker import install

        install()
    elif os.environ.get("PRIME_RL_WEIGHT_BITS"):
        raise UserError("PRIME_RL_WEIGHT_BITS needs our weight loader. Set PRIME_RL_WEIGHTS_DIR to switch that on.")
    if os.environ.get("PRIME_RL_PATCHES") == "1":
        require_supported_vllm()
        from prime_rl.inference.patches import apply_shared_vllm_patches

        apply_shared_vllm_patches()
