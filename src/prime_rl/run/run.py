"""What every process knows about its run, and how it waits for the others."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Self

from prime_rl.configs.shared import CheckpointConfig, ModelConfig, WeightBroadcastConfig
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.files.records import Record
from prime_rl.run.folder import RunFolder

DEFAULTS_VERSION = 4  # raise it when a default changes, and extend `launcher/saved_run.py`
POLL_S = 0.01
LONGEST_POLL_S = 0.25


class RunInfo(Record, frozen=True, kw_only=True):
    """The content of `run.json`."""

    prime_rl_run_id: str  # also the id of the W&B run
    arm: str | None = None  # the name of the arm, in a paired run
    finished_step: int | None = None  # set once the run has ended well
    early_finish: str | None = None  # why that was before `max_steps`, if it was
    defaults_version: int = 1  # of the release that began it
    slurm_job: str | None = None  # the id of the job that launched it last
    launched_at_step: int = 0  # the step that this launch went on from


class LaunchInfo(Record, frozen=True, kw_only=True):
    """The content of `launch.json`, which anyone who can read the run may read."""

    model_dir: str  # of the starting weights
    dtype: str
    revisions: dict[str, str] = {}  # the commit of each model from the hub, by its id
    servers: list[str] = []


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    model: ModelConfig  # `name` is the local folder of the starting weights, and `dtype` is never "auto"
    max_steps: int
    seq_len: int
    seed: int = 0
    id: str = ""
    servers: list[str] = field(default_factory=list)  # base URLs, ours and those started elsewhere
    # Steps already done. Above 0, the trainer loads that checkpoint and broadcasts that version before anything else.
    start_step: int = 0
    data_position: dict[str, int] = field(default_factory=dict)  # of batch `start_step`
    ckpt: CheckpointConfig | None = None
    broadcast: WeightBroadcastConfig = field(default_factory=WeightBroadcastConfig)
    keep_broadcasts: int = 3  # the trainer prunes older ones; more than rollouts can lag by
    wait_timeout_s: float = 3600  # for a batch or for weights
    takes_dense_mass: bool = False  # so no request may rule ids out
    takes_turns: bool = False  # the servers sleep while the trainer works
    solo: bool = False  # the trainer with no orchestrator, or the reverse: don't wait for the other

    @classmethod
    def of(cls, spec: Spec, folder: RunFolder) -> Self:
        same = ("model", "max_steps", "seq_len", "seed", "start_step", "data_position", "ckpt", "keep_broadcasts")
        return cls(
            folder,
            **{name: getattr(spec, name) for name in same},
            id=spec.run_id,
            servers=spec.servers + (spec.orchestrator.client.base_url if spec.orchestrator else []),
            broadcast=spec.weight_broadcast,
            wait_timeout_s=spec.wait_timeout_s,
            takes_dense_mass=spec.takes_dense_mass,
            takes_turns=spec.takes_turns,
            solo=spec.command in ("orchestrator", "trainer"),
        )

    @property
    def last_version(self) -> int:
        """The last that the orchestrator will ever be given."""
        return self.start_step if self.solo else self.max_steps


@contextmanager
def waiting(folder: RunFolder, role: str, what: str) -> Iterator[None]:
    """Note what a process waits for, such as "batch 3 from the orchestrator". The launcher shows it on a failure."""
    with suppress(OSError):  # the note is a courtesy: a full disk is reported by the write that matters
        folder.logs.mkdir(parents=True, exist_ok=True)
        folder.status(role).write_text(what)
    yield
    folder.status(role).unlink(missing_ok=True)


def waited_too_long(role: str, what: str, timeout_s: float) -> UserError:
    return UserError(f"The {role} waited {timeout_s:g} s for {what}. The limit is `wait_timeout_s`.")


def wait_until(ready: Callable[[], bool], folder: RunFolder, role: str, what: str, timeout_s: float) -> None:
    """Block until `ready()`, which may raise to end the wait."""
    started = time.monotonic()
    with waiting(folder, role, what):
        while not ready():
            if (waited_s := time.monotonic() - started) > timeout_s:
                raise waited_too_long(role, what, timeout_s)
            time.sleep(min(max(POLL_S, waited_s / 100), LONGEST_POLL_S))  # every rank asks the file server each time
