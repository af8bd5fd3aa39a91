"""One run of supervised fine-tuning."""

from functools import partial

from prime_rl.configs.commands import SFTConfig
from prime_rl.files.records import write_record
from prime_rl.launcher.inputs import require_sft_inputs
from prime_rl.launcher.launch_record import Launch, launch_path, resolve_dtype
from prime_rl.launcher.resume import as_resumed
from prime_rl.launcher.starting import Start, start_run
from prime_rl.launcher.watching import watch
from prime_rl.run.evals import overdue_evals
from prime_rl.run.folder import RunFolder, prune_steps
from prime_rl.run.reports import Part


def run_sft(config: SFTConfig) -> bool:
    """Whether it ran here and now."""
    config = as_resumed(config)
    require_sft_inputs(config)
    return start_run(config, ("orchestrator", "trainer") if config.eval else ("trainer",), partial(_launch, config))


def _launch(config: SFTConfig, start: Start) -> None:
    folder, planned = start.folder, start.plan
    eval_steps = _evals_to_come(config, folder, start.step)
    launch = Launch(
        model_dir=str(planned.model),
        dtype=resolve_dtype(config.model, on_cpu=planned.on_cpu),
        servers=planned.server_urls,
        vllm=planned.vllm,
        start_step=start.step,
        data_position=start.checkpoint.data_position if start.checkpoint else {},
        eval_steps=eval_steps,
    )
    write_record(launch_path(folder), launch)

    def parts(step: int) -> list[Part]:
        coming: dict[Part, bool] = {"trainer": step > start.step, "eval": step in eval_steps}
        return [part for part in coming if coming[part] or folder.report(step, part).exists()]

    processes = [process for process in planned.processes if eval_steps or process.name == "trainer"]
    watch(config, folder, start.info, processes, phase="Fine-tuning", parts=parts, start_step=start.step)
    prune_steps(folder.broadcasts, config.max_steps)  # they were only for the evals


def _evals_to_come(config: SFTConfig, folder: RunFolder, start_step: int) -> list[int]:
    if config.eval is None:
        return []
    first = start_step + bool(start_step and folder.report(start_step, "eval").exists())
    due = [step for step in range(first, config.max_steps + 1) if config.eval.due(step, config.max_steps)]
    return overdue_evals(folder, config.eval, start_step, config.max_steps) + due
