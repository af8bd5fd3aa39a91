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
from pathlib import Path

from prime_rl.configs.commands import (
    EvalsConfig,
    RLConfig,
    ServerOnlyConfig,
    SFTConfig,
    TrainerOnlyConfig,
    TrainingConfig,
)
from prime_rl.configs.loading import C, load_config
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.descendants import exiting
from prime_rl.entrypoints.command import allow_bytecode, command, plain_errors
from prime_rl.errors import MAX_LOGGED_CHARS, shortened
from prime_rl.files.records import read_record
from prime_rl.launcher.launch_record import Launch, launch_path
from prime_rl.launcher.saved_run import is_sft
from prime_rl.monitors.console import printable_lines
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run, RunInfo
from prime_rl.transport.ports import LOOPBACK
from prime_rl.transport.wire import withhold_token

# The other roles read an RLConfig.
CONFIGS = {
    "trainer": TrainerOnlyConfig,
    "inference": ServerOnlyConfig,
    "evals": EvalsConfig,
    "checkpoints": EvalsConfig,
}


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(shortened(super().format(record), MAX_LOGGED_CHARS))


def trainer() -> None:
    _alone("trainer", "Train on the saved batches of --trainer.batches-from RUN_FOLDER, with no server.")


def orchestrator() -> None:
    _alone("orchestrator", "Make batches from the starting weights, with no trainer.")


def _alone(role: str, summary: str) -> None:
    if sys.argv[1:2] == ["--join"] and len(sys.argv) == 3:
        with exiting():
            join(role, sys.argv[2])
    from prime_rl.launcher.resume import advice_after_stop
    from prime_rl.launcher.rl import run_rl

    summary += f"\n`{role} --join RUN_FOLDER` joins a run that lists it in deployment.remote."
    command(role, summary, CONFIGS.get(role, RLConfig), lambda config: run_rl(config, [role]), advice_after_stop)


def join(role: str, path: str, *arguments: str) -> None:
    allow_bytecode()
    if role != "inference":
        withhold_token()
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    with plain_errors():
        folder = RunFolder(Path(path).absolute())
        if role == "preflight":
            from prime_rl.entrypoints.checks import run_checks

            model: type[TrainingConfig] = SFTConfig if is_sft(folder) else ServerOnlyConfig
            run_checks(load_config(model, ["@", str(folder.config)]), folder)  # type: ignore[arg-type]
        elif is_sft(folder):
            _join_sft(_adopt(SFTConfig, folder, role), role, folder, *arguments)
        else:
            config = _adopt(CONFIGS.get(role, RLConfig), folder, role)
            with _signing_in(folder, role) if role in config.deployment.remote else nullcontext():
                ROLES[role](read_record(launch_path(folder), Launch).settle(config), folder, *arguments)


def _adopt(model: type[C], folder: RunFolder, role: str) -> C:
    """The run's config, with what it says about this process put into effect."""
    config = load_config(model, ["@", str(folder.config)])
    logging.getLogger("prime_rl").setLevel(config.log.level.upper())
    if role in config.deployment.remote:  # any other has them from the launcher
        os.environ.update(config.env_vars_of(role))
    return config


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


def _run(config: RLConfig, folder: RunFolder) -> Run:
    launch = read_record(launch_path(folder), Launch)
    return Run(
        folder=folder,
        model=launch.model(config.model),
        max_steps=config.max_steps,
        seq_len=config.seq_len,
        seed=config.seed,
        id=read_record(folder.marker, RunInfo).prime_rl_run_id,
        servers=launch.servers + config.orchestrator.client.base_url,
        start_step=launch.start_step,
        data_position=launch.data_position,
        ckpt=config.ckpt,
        broadcast=config.weight_broadcast,
        keep_broadcasts=config.orchestrator.async_level + 2,
        wait_timeout_s=config.wait_timeout_s,
        solo=launch.solo,
    )


def _train(config: RLConfig, folder: RunFolder) -> None:
    with _importing():
        from prime_rl.trainer.rl import train

    sender = None
    if config.weight_broadcast.type == "nccl":
        from prime_rl.inference.nccl_sender import NcclSender

        apart = "trainer" in config.deployment.remote or (config.slurm and config.slurm.num_infer_nodes)
        host = config.weight_broadcast.host or (socket.gethostname() if apart else LOOPBACK)
        sender = NcclSender(host, config.weight_broadcast.port, config.deployment.num_infer_gpus or 1)
    launch = read_record(launch_path(folder), Launch)
    algos = {source: launch.algo(algo) for source, algo in config.orchestrator.algos.items()}
    train(config.trainer, _run(config, folder), sender, algos)


def _orchestrator_settings(config: RLConfig) -> OrchestratorConfig:
    return config.orchestrator.model_copy(update={"env_vars": config.env_vars_of("orchestrator")})


def _orchestrate(config: RLConfig, folder: RunFolder) -> None:
    with _importing():
        from prime_rl.orchestrator.loop import orchestrate

    loss, settings = config.trainer.loss, _orchestrator_settings(config)
    settings = settings.with_mask_logprobs() if loss.needs_sampler_probabilities else settings
    settings = settings.with_routes() if config.trainer.enable_router_replay else settings
    orchestrate(settings, _run(config, folder), loss.learns_without_signal)


def _evaluate(config: RLConfig, folder: RunFolder, *, only_due: bool = False) -> None:
    with _importing():
        from prime_rl.orchestrator.loop import evaluate_only

    steps = read_record(launch_path(folder), Launch).eval_steps
    evaluate_only(_orchestrator_settings(config), _run(config, folder), steps, only_due=only_due)


def _broadcast_checkpoints(config: RLConfig, folder: RunFolder) -> None:
    with _importing():
        from prime_rl.trainer.restoring import broadcast_checkpoints

    launch = read_record(launch_path(folder), Launch)
    saved, steps = RunFolder(Path(str(launch.from_run))), [step for step in launch.eval_steps if step]
    broadcast_checkpoints(saved, steps, _run(config, folder))


def _serve(config: RLConfig, folder: RunFolder, host: str, port: str) -> None:
    from prime_rl.inference.server import serve

    launch = read_record(launch_path(folder), Launch)
    routes = config.captures_routes and not launch.eval_steps  # evals never ask for them
    settings = {"host": host, "port": int(port), "vllm": launch.vllm | config.inference.vllm, "routed_experts": routes}
    held = config.inference.port is None and not (config.slurm and config.slurm.num_infer_nodes)
    own = config.inference.model_copy(update=settings)
    serve(own, launch.model(config.model), folder.broadcasts, port_is_held=held)


def _join_sft(config: SFTConfig, role: str, folder: RunFolder, *arguments: str) -> None:
    if role in ("trainer", "sft"):
        _fine_tune(config, folder)
    elif role == "orchestrator":  # it waits through many steps for its weights, and the launcher minds each one
        patient = config.as_rl().model_copy(update={"wait_timeout_s": config.wait_timeout_s * config.max_steps})
        _evaluate(patient, folder, only_due=True)
    else:
        ROLES[role](config.as_rl(), folder, *arguments)


def _fine_tune(config: SFTConfig, folder: RunFolder) -> None:
    from prime_rl.data.demonstrations import demonstrations, validation_set

    conversations = demonstrations(config.train_data, config.seed)  # a mistake in the data shows before the slow import
    held_out = validation_set(config.val.data, config.seed) if config.val else []

    with _importing():
        from prime_rl.trainer.sft_loop import run_fine_tuning

    eval_steps = read_record(launch_path(folder), Launch).eval_steps
    run_fine_tuning(config, _run(config.as_rl(), folder), conversations, iter(held_out), eval_steps)


ROLES: dict[str, Callable[..., None]] = {
    "trainer": _train,
    "orchestrator": _orchestrate,
    "inference": _serve,
    "evals": _evaluate,
    "checkpoints": _broadcast_checkpoints,
}

if __name__ == "__main__":
    with nullcontext() if sys.argv[1] == "inference" else exiting():  # vLLM has a shutdown of its own
        join(*sys.argv[1:])
