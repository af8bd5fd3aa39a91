"""An inference server as a child process: how it is started, and what that process runs."""

import json
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.inference.server import serve
from prime_rl.launcher.children import Process
from prime_rl.launcher.logs import OUR_ERROR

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
