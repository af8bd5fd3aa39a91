"""The inside of a `WandbProcess`: one W&B run, online if the user is logged in and offline if not."""

import os
import shlex
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from prime_rl.monitors.wandb_process import (
    ABORT_TIMEOUT_S,
    FAILURE_PREFIX,
    FINISH_TIMEOUT_S,
    WandbJob,
    kill_descendants,
)

if TYPE_CHECKING:
    import wandb


def tell(text: str) -> None:
    with suppress(BrokenPipeError):  # the parent was killed
        os.write(sys.stdout.fileno(), os.fsencode(text.replace("\n", " ") + "\n"))


def leave(code: int) -> NoReturn:
    """Exit now. W&B's own exit hooks wait without limit."""
    kill_descendants(os.getpid())
    os._exit(code)


class Parent:
    """The process that started this one. This one ends soon after it, whatever W&B is busy with."""

    def __init__(self) -> None:
        self.done = threading.Event()
        self.succeeded = False
        self._pid = os.getppid()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        self.succeeded = bool(sys.stdin.buffer.read())
        self.done.set()
        while self.succeeded and os.getppid() == self._pid:
            time.sleep(0.1)
        time.sleep(ABORT_TIMEOUT_S - 1)
        tell(f"{FAILURE_PREFIX}it was still busy when the run ended")
        leave(1)


def open_run(job: WandbJob, job_type: str) -> "wandb.Run":
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        disable_git=True,
        disable_code=True,
        save_code=False,
        disable_job_creation=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
        finish_timeout=FINISH_TIMEOUT_S - 10,
        finish_timeout_raises=True,
    )
    # `login` only looks for stored credentials here. It also says no under WANDB_MODE=offline or `wandb offline`.
    online = not job.offline and wandb.login(prompt=False, verify=False)
    return wandb.init(
        entity=job.entity,
        project=job.project,
        id=job.id,
        name=job.name,
        group=job.group,
        job_type=job_type,
        config=job.config,
        allow_val_change=True,
        dir=job.directory,
        mode="online" if online else "offline",
        resume="allow" if online else None,
        settings=settings,
    )


def run_session(job_type: str, work: Callable[["wandb.Run", WandbJob, Parent], None]) -> NoReturn:
    os.nice(5)
    try:
        job = msgspec.json.decode(sys.stdin.buffer.readline(), type=WandbJob)
        parent = Parent()
        import wandb  # slow, so not before the parent is watched

        run = open_run(job, job_type)
        offline, files = run.offline, Path(run.dir).parent
        if not offline:
            tell(f"W&B: {run.url}")
        work(run, job, parent)
        parent.done.wait()
        run.finish(exit_code=0 if parent.succeeded else 1)
        wandb.teardown()
        if offline:
            tell(f"W&B ran offline. To upload: uv run wandb sync {shlex.quote(str(files))}")
    except BaseException as error:
        traceback.print_exc()
        tell(f"{FAILURE_PREFIX}{(str(error) or type(error).__name__).rstrip('.')[:300]}")
        leave(1)
    leave(0)
