"""The inside of a `WandbProcess`: one W&B run, online if the user is logged in and W&B answers, or else offline."""

import os
import shlex
import ssl
import sys
import threading
import time
import traceback
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from prime_rl.configs.secrets import scrub
from prime_rl.monitors.wandb_process import (
    ABORT_TIMEOUT_S,
    FAILURE_PREFIX,
    FINISH_TIMEOUT_S,
    WandbJob,
    kill_descendants,
)

if TYPE_CHECKING:
    import wandb

ANSWER_TIMEOUT_S = 5


def log_to_parent(text: str) -> None:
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
        log_to_parent(f"{FAILURE_PREFIX}it was still busy when the run ended")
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
    start = partial(
        wandb.init,
        entity=job.entity,
        project=job.project,
        id=job.id,
        name=job.name,
        group=job.group,
        job_type=os.environ.get("WANDB_JOB_TYPE") or job_type,
        config=job.config,
        allow_val_change=True,
        dir=job.directory,
        settings=settings,
    )
    # `login` only looks for stored credentials here. It also says no after `wandb offline`.
    if job.offline or not wandb.login(prompt=False, verify=False):
        return start(mode="offline")
    if answers(url := wandb.setup().settings.base_url):
        return start(mode="online", resume="allow")
    run = start(mode="offline")
    log_to_parent(
        f"W&B does not answer at {scrub(url)}, so this run is recorded offline. To upload: {sync_command(run)}"
    )
    return run


def answers(url: str) -> bool:
    """Whether a request gets through to a service. W&B's client would retry for 90 s, and then record nothing."""
    answered = threading.Event()

    def ask() -> None:
        try:
            urllib.request.urlopen(url).close()
        except urllib.error.HTTPError as error:
            if error.code >= 500:  # a proxy's word that it has no route either
                return
        except OSError as error:
            if not isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):  # its client has others
                return
        answered.set()

    asking = threading.Thread(target=ask, daemon=True)  # no timeout of a socket covers the look-up of a name
    asking.start()
    asking.join(ANSWER_TIMEOUT_S)
    return answered.is_set()


def sync_command(run: "wandb.Run") -> str:
    return f"uv run wandb sync {shlex.quote(str(Path(run.dir).parent))}"


def run_session(job_type: str, work: Callable[["wandb.Run", WandbJob, Parent], None]) -> NoReturn:
    os.nice(5)
    sync = None
    try:
        job = msgspec.json.decode(sys.stdin.buffer.readline(), type=WandbJob)
        parent = Parent()
        import wandb  # slow, so not before the parent is watched

        run = open_run(job, job_type)
        offline, sync = run.offline, sync_command(run)
        if not offline:
            log_to_parent(f"W&B: {run.url}")
        work(run, job, parent)
        parent.done.wait()
        run.finish(exit_code=0 if parent.succeeded else 1)
        wandb.teardown()
        if offline:
            log_to_parent(f"W&B ran offline. To upload: {sync}")
    except BaseException as error:
        traceback.print_exc()
        if sync:  # the route may have been lost on the way
            log_to_parent(f"To upload what was recorded: {sync}")
        log_to_parent(f"{FAILURE_PREFIX}{(str(error) or type(error).__name__).rstrip('.')[:300]}")
        leave(1)
    leave(0)
