"""One RL run: prepare its folder, start its processes, and watch them to the end."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from prime_rl.configs.commands import RLConfig
from prime_rl.errors import UserError
from prime_rl.files.records import write_record
from prime_rl.launcher.claim import save_config
from prime_rl.launcher.inputs import has_tables, require_experts, require_rl_inputs
from prime_rl.launcher.launch_record import Launch, launch_path, resolve_dtype
from prime_rl.launcher.plan import plan
from prime_rl.launcher.processes import part_process
from prime_rl.launcher.saying import say
from prime_rl.launcher.sft import starting_weights
from prime_rl.launcher.starting import go_back, start_run
from prime_rl.launcher.watching import run_check, watch
from prime_rl.models.folder import has_experts
from prime_rl.run.checkpoints import CheckpointInfo
from prime_rl.run.evals import overdue_evals
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.reports import Part
from prime_rl.run.run import RunInfo

BOTH: tuple[Part, ...] = ("orchestrator", "trainer")


def run_rl(config: RLConfig, roles: Collection[str] = BOTH, arm: str | None = None) -> None:
    require_inputs(config, roles)
    if start_run(config, lambda folder, info, checkpoint: _launch(config, folder, info, roles, checkpoint), arm):
        say(f"Finished. The run is in {config.run_dir}")


def require_inputs(config: RLConfig, roles: Collection[str] = BOTH) -> None:
    origin = config.trainer.batches_from and config.trainer.batches_from.expanduser()
    if "orchestrator" in roles and not config.orchestrator.train.source:
        raise UserError(
            "There is nothing to train on. Add an [[orchestrator.train.source]], or try @ reverse_text/tiny."
        )
    if "orchestrator" in roles and origin:
        raise UserError("`trainer.batches_from` is for the `trainer` command. Here the orchestrator makes the batches.")
    if "orchestrator" not in roles:
        if origin is None or not steps_in(RunFolder(origin).batches):
            raise UserError("The trainer alone needs saved batches. Set --trainer.batches-from to a run that has some.")
        if origin.resolve().is_relative_to(config.run_dir.resolve()):
            raise UserError(f"The batches come from {origin}, so this run needs another folder. Set --run.name.")
    if config.slurm and len(roles) == 1:
        raise UserError("[slurm] submits whole runs. Add --no-slurm to run one process here.")
    require_rl_inputs(config, roles)
    if config.trainer.enable_router_replay:
        require_experts(config)


def _launch(
    config: RLConfig, folder: RunFolder, info: RunInfo, roles: Collection[str], checkpoint: CheckpointInfo | None
) -> None:
    start_step = checkpoint.step if checkpoint else 0
    planned = plan(config, folder, roles, start_step)
    go_back(config, folder, info, checkpoint)
    _try_custom_functions(config, folder, roles)
    _check_routers(config, folder, roles, planned.model)
    teachers = {name: str(path) for name, path in planned.teachers.items()}
    if teachers:
        run_check(config, folder, part_process("teacher", folder, str(planned.model), *teachers.values()))
    # A mistake in the sources should show in seconds, not once a long warm start is over.
    checks = [part_process("sources", folder, str(planned.model))] if "orchestrator" in roles else []
    launch = Launch(
        model_dir=str(starting_weights(config, folder, planned.model, checks, resumed=checkpoint is not None)),
        dtype=resolve_dtype(config.model, on_cpu=planned.on_cpu),
        servers=planned.server_urls,
        vllm=planned.vllm,
        start_step=start_step,
        data_position=checkpoint.data_position if checkpoint else {},
        solo=len(roles) == 1,
        teachers=teachers,
    )
    write_record(launch_path(folder), launch)
    overdue = overdue_evals(folder, config.orchestrator.eval, start_step, config.max_steps)
    parts = partial(_parts, config, folder, roles, start_step, overdue)
    watch(config, folder, info, planned.processes, phase="Starting", parts=parts, start_step=start_step)


def _check_routers(config: RLConfig, folder: RunFolder, roles: Collection[str], model: Path) -> None:
    if "trainer" not in roles:
        return
    if config.trainer.enable_router_replay:
        run_check(config, folder, part_process("routers", folder, str(model)))
    elif has_experts(model):
        say(
            "Warning: the model is a mixture of experts, and the trainer may choose other experts than the server "
            "did, which makes the importance ratio wrong. Set `trainer.enable_router_replay = true`."
        )


def try_custom_functions(config: RLConfig) -> None:
    """Of a run that has no folder yet."""
    with TemporaryDirectory() as scratch:
        save_config(config, folder := RunFolder(Path(scratch)))
        _try_custom_functions(config, folder, BOTH)


def _try_custom_functions(config: RLConfig, folder: RunFolder, roles: Collection[str]) -> None:
    """Those that will run on this host are tried on made-up inputs, before any server starts."""
    local = set(roles) - set(config.deployment.remote)
    algos = config.orchestrator.algos.values()
    if "orchestrator" in local and any(algo.type == "custom" for algo in algos):
        run_check(config, folder, part_process("advantage", folder))
    if "orchestrator" in local and has_tables(config.orchestrator):
        run_check(config, folder, part_process("rewards", folder))
    if "trainer" in local and config.trainer.loss.type == "custom":
        run_check(config, folder, part_process("loss", folder))


def _parts(
    config: RLConfig, folder: RunFolder, roles: Collection[str], start_step: int, overdue: list[int], step: int
) -> list[Part]:
    """The reports that a step has, or will have."""
    parts: list[Part] = [role for role in BOTH if role in roles and step > 0]
    evals = config.orchestrator.eval
    due = "orchestrator" in roles and evals is not None and evals.due(step, config.max_steps)
    served = step in (*overdue, start_step) or (step > start_step and "trainer" in roles)  # no trainer, no new weights
    if (due and served) or folder.report(step, "eval").exists():
        parts.append("eval")
    return parts if step > start_step else [p for p in parts if p == "eval" or folder.report(step, p).exists()]
