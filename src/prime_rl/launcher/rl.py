"""One RL run: prepare its folder, start its processes, and watch them to the end."""

from collections.abc import Collection
from functools import partial

from prime_rl.configs.commands import RLConfig
from prime_rl.errors import UserError
from prime_rl.files.polling import exists_now
from prime_rl.files.records import write_record
from prime_rl.launcher.inputs import require_experts, require_rl_inputs
from prime_rl.launcher.launch_record import Launch, launch_path, resolve_dtype
from prime_rl.launcher.resume import as_resumed
from prime_rl.launcher.saying import say
from prime_rl.launcher.starting import Start, start_run
from prime_rl.launcher.warm_start import is_still_to_do, starting_weights
from prime_rl.launcher.watching import watch
from prime_rl.models.folder import has_experts
from prime_rl.rollouts.batch import read_batch
from prime_rl.run.evals import overdue_evals
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.reports import Part
from prime_rl.run.trained_prompts import prompts_of_model, record_for_run

BOTH: tuple[Part, ...] = ("orchestrator", "trainer")


def run_rl(config: RLConfig, roles: Collection[str] = BOTH, arm: str | None = None) -> None:
    config = as_resumed(config)
    require_inputs(config, roles)
    if start_run(config, roles, partial(_launch, config, roles), arm, long_wait=partial(is_still_to_do, config)):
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


def _launch(config: RLConfig, roles: Collection[str], start: Start) -> None:
    folder, planned = start.folder, start.plan
    routes = _replays_routes(config, start)
    weights = starting_weights(config, folder, planned.model, start.earlier_model)
    record_for_run(folder, prompts_of_model(weights))
    launch = Launch(
        model_dir=str(weights),
        dtype=resolve_dtype(config.model, on_cpu=planned.on_cpu),
        servers=planned.server_urls,
        vllm=planned.vllm,
        start_step=start.step,
        data_position=start.checkpoint.data_position if start.checkpoint else {},
        solo=len(roles) == 1,
        teachers={name: str(path) for name, path in planned.teachers.items()},
        replays_routes=routes,
    )
    write_record(launch_path(folder), launch)
    overdue = overdue_evals(folder, config.orchestrator.eval, start.step, config.max_steps)
    parts = partial(_parts, config, folder, roles, start.step, overdue)
    watch(config, folder, start.info, planned.processes, phase="Starting", parts=parts, start_step=start.step)


def _replays_routes(config: RLConfig, start: Start) -> bool:
    """Unless the config says otherwise, the routes of a mixture of experts are replayed wherever they can be."""
    if config.trainer.enable_router_replay is not None or not has_experts(start.plan.model):
        return bool(config.trainer.enable_router_replay)
    obstacle = start.findings.unreplayable or config.obstacle_to_routes
    if origin := config.trainer.batches_from:
        saved = RunFolder(origin.expanduser())
        if "routed_experts" not in read_batch(saved.batch(steps_in(saved.batches)[-1])).rollouts[0].fields:
            obstacle = "the saved batches have none"
    if obstacle:
        say(
            f"Warning: the routes of this mixture of experts can't be replayed: {obstacle}. Where the trainer chooses "
            "other experts than the server did, the importance ratio is wrong."
        )
    elif config.trainer.model.compile:
        say("The trainer replays the routes of this mixture of experts, so it runs uncompiled.")
    return not obstacle


def _parts(
    config: RLConfig, folder: RunFolder, roles: Collection[str], start_step: int, overdue: list[int], step: int
) -> list[Part]:
    """The reports that a step has, or will have."""
    parts: list[Part] = [role for role in BOTH if role in roles and step > 0]
    evals = config.orchestrator.eval
    last_step = step if exists_now(folder.early_finish(step)) else config.max_steps
    due = "orchestrator" in roles and evals is not None and evals.due(step, last_step)
    served = step in (*overdue, start_step) or (step > start_step and "trainer" in roles)  # no trainer, no new weights
    if (due and served) or folder.report(step, "eval").exists():
        parts.append("eval")
    return parts if step > start_step else [p for p in parts if p == "eval" or folder.report(step, p).exists()]
