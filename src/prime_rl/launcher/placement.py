"""What this machine has, whether it is enough, and which devices each process gets."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from prime_rl.configs.shared import DeploymentConfig
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.host import available_memory

GIB = 2**30
DTYPE_BYTES = {"bfloat16": 2, "float32": 4}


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


@dataclass(frozen=True)
class Placement:
    """Empty lists mean the CPU."""

    train_gpus: list[str]
    server_gpus: list[list[str]]  # for each server of a node
    shared: bool = False

    @property
    def on_cpu(self) -> bool:
        return not self.train_gpus and not any(self.server_gpus)

    def vllm_options(self, tensor_parallel: int) -> dict[str, Any]:
        if not any(self.server_gpus):
            return {}
        return {
            "tensor_parallel_size": tensor_parallel,
            "data_parallel_size": len(self.server_gpus[0]) // tensor_parallel,
        }

    def tensor_parallel(self, spec: Spec) -> int:
        """vLLM's own key decides if the GPUs divide by it. Otherwise the data parallel size would not fit them."""
        asked = spec.inference.vllm.get("tensor_parallel_size") if spec.inference else None
        divides = isinstance(asked, int) and asked > 0 and all(len(gpus) % asked == 0 for gpus in self.server_gpus)
        return asked if asked and divides else spec.deployment.tensor_parallel

    @property
    def gpus(self) -> set[str]:
        return {*self.train_gpus, *chain(*self.server_gpus)}


def place(
    config: DeploymentConfig, gpus: list[str], *, num_servers: int, trains: bool, apart: bool = False
) -> Placement:
    """Split `gpus`. With `apart`, servers and trainer are on different nodes that each have such GPUs."""
    default = 1 if gpus else 0
    train = (default if config.num_train_gpus is None else config.num_train_gpus) if trains else 0
    infer = (default * num_servers if config.num_infer_gpus is None else config.num_infer_gpus) if num_servers else 0
    shared = config.is_shared
    if shared is None:
        shared = len(gpus) == 1 and config.num_train_gpus is None and config.num_infer_gpus is None
    needed = max(train, infer) if shared or apart else train + infer
    if needed > len(gpus):
        fix = "Lower them, or set `deployment.share_gpus`." if gpus else "Set both to 0 to use the CPU."
        raise UserError(
            f"`deployment.num_train_gpus` and `num_infer_gpus` need {needed} GPU(s), and there are {len(gpus)}. {fix}"
        )
    each = infer // max(num_servers, 1)
    servers = [gpus[index * each : (index + 1) * each] for index in range(num_servers)]
    return Placement(gpus[needed - train : needed], servers, shared and not apart and min(train, infer) > 0)
