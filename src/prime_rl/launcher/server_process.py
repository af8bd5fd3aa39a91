"""An inference server as a child process: how it is started, and what that process runs."""

import json
import math
import os
import secrets
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.host import core_count
from prime_rl.inference.server import serve
from prime_rl.launcher.memory import sharing_with_a_trainer
from prime_rl.launcher.processes import ServerAddress, environment
from prime_rl.launcher.supervisor import OUR_ERROR, Child, Process
from prime_rl.models.folder import has_experts
from prime_rl.models.gpus import visible_gpus
from prime_rl.models.local import resolve_dtype
from prime_rl.run.folder import RunFolder
from prime_rl.transport.wire import TOKEN_VARIABLE, hold_port, usable_port

SETTINGS_VARIABLE = "PRIME_RL_SERVER_SETTINGS"  # every user can read a command line, and settings may hold secrets
# With these, vLLM's own process group would try to join that of the script under torchrun that started it.
TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def server_process(
    config: InferenceConfig,
    model: ModelConfig,
    weights_dir: Path,
    env: Mapping[str, str],
    *,
    name: str = "inference",
    holder: socket.socket | None = None,
) -> Process:
    """The process that serves `model` with these final settings. `holder` keeps `config.port` free for it."""
    settings = [dict(config), model.model_dump(), str(weights_dir), holder is not None]
    own = {SETTINGS_VARIABLE: json.dumps(settings), "PYTHONDONTWRITEBYTECODE": ""}  # or each start compiles vLLM
    command = [sys.executable, "-m", "prime_rl.launcher.server_process"]
    return Process(name, command, {**env, **config.env_vars, **own}, holder=holder)


class LocalServer:
    """A server for a script, with a token of its own. It runs until `stop`, or until the script ends in any way.

    `model.name` is a local folder. Its log goes into `folder`, and it loads weights from there.
    """

    def __init__(self, config: InferenceConfig, model: ModelConfig, folder: Path) -> None:
        gpus, config = settings_for_a_script(config, Path(model.name), visible_gpus())
        model = model.model_copy(update={"dtype": resolve_dtype(model, on_cpu=not gpus)})
        holder = None if config.port else hold_port(config.host)
        port = holder.getsockname()[1] if holder else usable_port(config.host, config.port)
        self.url, self.token = ServerAddress(config.host, port).url, secrets.token_urlsafe(32)
        env = environment(gpus, max(1, core_count() // max(1, len(gpus)))) | {TOKEN_VARIABLE: self.token}
        if "OMP_NUM_THREADS" in os.environ and "LOCAL_RANK" not in os.environ:  # the user's, and not torchrun's
            del env["OMP_NUM_THREADS"]
        process = server_process(config.model_copy(update={"port": port}), model, folder, env, holder=holder)
        self._child = Child(process, RunFolder(folder))

    def require_running(self) -> None:
        """Raise UserError with the cause if the server has ended."""
        if not self._child.running:
            cause = self._child.cause()
            details = cause.removeprefix(OUR_ERROR) if cause.startswith(OUR_ERROR) else self._child.log_tail()
            raise UserError(f"{self._child.fate()}. {details}")

    def stop(self) -> None:
        self._child.kill()
        if holder := self._child.process.holder:
            holder.close()


def settings_for_a_script(config: InferenceConfig, model: Path, gpus: list[str]) -> tuple[list[str], InferenceConfig]:
    """The server's GPUs and its final settings. It takes the last GPUs, since a Trainer's ranks take the first."""
    sizes = [config.vllm.get(f"{kind}_parallel_size") for kind in ("tensor", "pipeline", "data")]
    count = math.prod(size for size in sizes if isinstance(size, int))
    if gpus and count > len(gpus):
        raise UserError(f"The parallel sizes in `vllm` need {count} GPUs, and there are {len(gpus)}.")
    vllm: dict[str, Any] = {"max_model_len": "auto"}  # the model's own, or as much as the KV cache holds
    settled: dict[str, Any] = {}
    if gpus and len(gpus) < count + int(os.environ.get("LOCAL_WORLD_SIZE", 1)):  # a Trainer would share one of them
        config = sharing_with_a_trainer(config, model, gpus[-count:])
    if "routed_experts" not in config.model_fields_set:
        settled["routed_experts"] = has_experts(model) and not config.obstacle_to_routes
    return gpus[-count:], config.model_copy(update={**settled, "vllm": vllm | config.vllm})


def _main() -> None:
    config, model, weights_dir, port_is_held = json.loads(os.environ.pop(SETTINGS_VARIABLE))
    for name in [name for name in os.environ if name in TORCHRUN_VARIABLES or name.startswith("TORCHELASTIC_")]:
        del os.environ[name]
    try:
        serve(InferenceConfig(**config), ModelConfig(**model), Path(weights_dir), port_is_held=port_is_held)
    except UserError as error:
        sys.exit(f"{OUR_ERROR}{error}")


if __name__ == "__main__":
    _main()
