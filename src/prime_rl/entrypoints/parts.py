"""The `trainer` and `orchestrator` commands, and the way into each process that a launcher starts.

Each role imports its libraries as it starts, so that no process pays for another's.
"""

import gc
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.spec import Command, Spec
from prime_rl.descendants import exiting
from prime_rl.entrypoints.command import allow_bytecode, command, plain_errors
from prime_rl.errors import MAX_LOGGED_CHARS, shortened
from prime_rl.launcher.folder import load_spec
from prime_rl.monitors.console import printable_lines
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run
from prime_rl.transport.wire import LOOPBACK, withhold_token


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(shortened(super().format(record), MAX_LOGGED_CHARS))


def trainer() -> None:
    _alone("trainer", "Train on the saved batches of --trainer.batches-from RUN_FOLDER, with no server.")


def orchestrator() -> None:
    _alone("orchestrator", "Make batches from the starting weights, with no trainer.")


def _alone(role: Command, summary: str) -> None:
    if sys.argv[1:2] == ["--join"] and len(sys.argv) == 3:
        return join(role, sys.argv[2])
    from prime_rl.launcher.commands import run_training
    from prime_rl.launcher.resume import advice_after_stop

    summary += f"\n`{role} --join RUN_FOLDER` joins a run that lists it in deployment.remote."
    command(role, summary, RLConfig, lambda config: run_training(config, role), advice_after_stop)


def join(role: str, path: str, *arguments: str) -> None:
    """Be that process of the run in that folder, and exit."""
    allow_bytecode()
    withhold_token()
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    with exiting(), plain_errors():
        folder = RunFolder(Path(path).absolute())
        spec = load_spec(folder)
        logging.getLogger("prime_rl").setLevel(spec.log.level.upper())
        if is_remote := role in spec.deployment.remote:  # any other has its variables from the launcher
            os.environ.update(spec.env_vars[role])
        with _signing_in(folder, role) if is_remote else nullcontext():
            ROLES[role](spec, folder, *arguments)


@contextmanager
def _signing_in(folder: RunFolder, role: str) -> Iterator[None]:
    """Tell a launcher on another host what it would learn from an exit code."""
    folder.logs.mkdir(exist_ok=True)
    folder.joined(role).touch()
    try:
        yield
        folder.reports.mkdir(exist_ok=True)
        folder.done(role).touch()
    finally:
        folder.joined(role).unlink(missing_ok=True)


@contextmanager
def _importing() -> Iterator[None]:
    """Imports make millions of objects that never die. Searching them for garbage would double the time."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _train(spec: Spec, folder: RunFolder) -> None:
    if spec.trainer is None:
        _fine_tune(spec, folder)
        return
    with _importing():
        from prime_rl.trainer.rl import train

    sender = None
    if spec.weight_broadcast.type == "nccl":
        from prime_rl.inference.nccl_sender import NcclSender

        apart = "trainer" in spec.deployment.remote or (spec.slurm and spec.slurm.num_infer_nodes)
        host = spec.weight_broadcast.host or (socket.gethostname() if apart else LOOPBACK)
        sender = NcclSender(host, spec.weight_broadcast.port, spec.deployment.num_infer_gpus or 1)
    end_token_ids = None
    if spec.orchestrator and spec.orchestrator.renderer.name != "default":  # any export names the template's own
        from prime_rl.models.chat import Chat

        end_token_ids = Chat(spec.model, spec.orchestrator.renderer).stop_token_ids
    train(spec.trainer, Run.of(spec, folder), sender, spec.algos, end_token_ids)


def _fine_tune(spec: Spec, folder: RunFolder) -> None:
    with _importing():
        from prime_rl.tasks.demonstrations import demonstrations, validation_set
        from prime_rl.trainer.sft import run_fine_tuning

    config = spec.sft
    assert config is not None
    conversations = demonstrations(config.data, config.seed)
    held_out = validation_set(config.val.data, config.seed) if config.val else []
    run_fine_tuning(config, Run.of(spec, folder), conversations, iter(held_out), spec.eval_steps)


def _orchestrate(spec: Spec, folder: RunFolder) -> None:
    with _importing():
        from prime_rl.orchestrator.loop import evaluate_only, orchestrate

    assert spec.orchestrator is not None
    run = Run.of(spec, folder)
    if spec.makes_batches:
        orchestrate(spec.orchestrator, run, spec.keep_all_groups)
    elif spec.sft:  # it waits through many steps for its weights, and the launcher minds each one
        patient = replace(run, wait_timeout_s=run.wait_timeout_s * run.max_steps)
        evaluate_only(spec.orchestrator, patient, spec.eval_steps, only_due=True)
    else:
        evaluate_only(spec.orchestrator, run, spec.eval_steps)


def _broadcast_checkpoints(spec: Spec, folder: RunFolder) -> None:
    with _importing():
        from prime_rl.trainer.state.restoring import broadcast_checkpoints

    assert spec.from_run is not None
    broadcast_checkpoints(RunFolder(spec.from_run), [step for step in spec.eval_steps if step], Run.of(spec, folder))


def _check(spec: Spec, folder: RunFolder, *names: str) -> None:
    gc.disable()  # for good: the checks import as they go, and the process ends with them
    from prime_rl.entrypoints.checks import run_checks

    run_checks(spec, folder, *names)


ROLES: dict[str, Callable[..., None]] = {
    "trainer": _train,
    "orchestrator": _orchestrate,
    "checkpoints": _broadcast_checkpoints,
    "preflight": _check,
}

if __name__ == "__main__":
    join(*sys.argv[1:])
