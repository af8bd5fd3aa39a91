"""W&B works in a process of its own, so that no import, hang or crash of its can reach a run.

The job is the first line of the process's stdin. A second line says that all went well, and the end of stdin says to
finish: a killed parent closes it too. Each line of its stdout is a message for the user. Its side is `wandb_session`.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from prime_rl.configs.secrets import hide_secrets
from prime_rl.configs.shared import DEFAULT_PROJECT, WandbConfig
from prime_rl.descendants import kill_all_below

FINISH_TIMEOUT_S = 60
ABORT_TIMEOUT_S = 4
FAILURE_PREFIX = "failed: "


class WandbJob(msgspec.Struct, frozen=True, kw_only=True):
    directory: str  # holds `wandb/`, `logs/` and what is to be logged
    id: str
    name: str
    project: str
    entity: str | None
    group: str | None
    offline: bool
    config: dict[str, Any]
    start_step: int
    samples: int = 0
    sample_interval: int = 1


def kill_descendants(pid: int) -> None:
    """W&B's service process is in a session of its own, where no signal to a group reaches it."""
    kill_all_below(psutil.Process(pid))


class WandbProcess:
    """Runs `module` as one W&B run. Whatever goes wrong with it costs one warning."""

    def __init__(self, module: str, log: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self._module, self._log, self._warn = module, log, warn
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""
        self._reason = ""

    def start(
        self, wandb: WandbConfig, directory: Path, run_id: str, name: str, config: dict[str, Any], start_step: int = 0
    ) -> None:
        wandb = wandb.with_environment()
        if wandb.mode == "disabled":
            return
        job = WandbJob(
            directory=str(directory.absolute()),
            id=run_id,
            name=name,
            project=wandb.project or DEFAULT_PROJECT,
            entity=wandb.entity,
            group=wandb.group,
            offline=wandb.mode == "offline",
            config=hide_secrets(config),
            start_step=start_step,
            samples=wandb.samples,
            sample_interval=wandb.sample_interval,
        )
        withheld = ("PRIME_RL_TOKEN", "WANDB_SERVICE", "WANDB_MODE")  # the job has the last word on the mode
        env = {key: value for key, value in os.environ.items() if key not in withheld}
        # Tables wait there for their upload. In the home folder, those of offline runs would never be deleted.
        env.setdefault("WANDB_DATA_DIR", str(directory.absolute() / "wandb"))
        self._log_file = directory / "logs" / "wandb.log"
        try:
            self._log_file.parent.mkdir(parents=True, exist_ok=True)
            with self._log_file.open("ab") as log_file:
                self._process = process = subprocess.Popen(
                    [sys.executable, "-P", "-m", self._module],  # -P: a `wandb/` folder here is not the package
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log_file,
                    env={**env, "WANDB_ERROR_REPORTING": "false", "PYTHONIOENCODING": "utf-8:backslashreplace"},
                    start_new_session=True,  # Ctrl-C is for the parent, which has steps left to log
                )
        except OSError as error:
            self._warn(f"W&B did not start ({error}). Nothing else is affected.")
            return
        assert process.stdin and process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        with suppress(BrokenPipeError):  # it has died already, as `poll` will find
            process.stdin.write(msgspec.json.encode(job) + b"\n")
            process.stdin.flush()

    def poll(self) -> None:
        """Pass on the process's messages, and notice its end."""
        if self._process is None:
            return
        process, code = self._process, self._process.poll()
        assert process.stdin and process.stdout
        *lines, self._unread = (self._unread + (process.stdout.read() or b"")).split(b"\n")
        for line in (line.decode(errors="replace") for line in lines):
            if line.startswith(FAILURE_PREFIX):
                self._reason = line.removeprefix(FAILURE_PREFIX)
            else:
                self._log(line)
        if code is None:
            return
        self._process = None
        process.stdout.close()
        with suppress(BrokenPipeError):
            process.stdin.close()
        if code:
            reason = self._reason or f"its process ended with code {code}"
            self._warn(f"W&B logging stopped: {reason}. Nothing else is affected. See {self._log_file}.")

    def finish(self, *, success: bool) -> None:
        if self._process is None:
            return
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(b"success\n" if success else b"")
        timeout_s = FINISH_TIMEOUT_S if success else ABORT_TIMEOUT_S
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self._reason = f"it did not finish within {timeout_s} s"
        finally:
            if self._process.poll() is None:
                kill_descendants(self._process.pid)
            self._process.kill()
            self._process.wait()
        self.poll()
