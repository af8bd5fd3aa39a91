"""Evals in a run folder: what their metrics are called, and which ones a stop has cut short."""

from prime_rl.configs.evals import EvalConfig
from prime_rl.run.folder import RunFolder, stored_broadcasts


def metric_prefix(sampling: str) -> str:
    """Give the prefix of an eval's metrics. `sampling` names a further one, or is empty for the main one."""
    return f"eval/{sampling}" if sampling else "eval"


def overdue_evals(folder: RunFolder, evals: EvalConfig | None, start_step: int, max_steps: int) -> list[int]:
    """List the steps before `start_step` whose eval is due, has no report, and still has weights to run on.

    An eval runs beside the next steps, so a checkpoint can be ahead of it. Step 0 has the starting weights. Batch 2
    waits for their eval, so only step 1 can overtake it, and a server that outlives the run still holds them then.
    """
    if evals is None:
        return []
    available = [0] * (start_step == 1) + stored_broadcasts(folder)
    due = (step for step in available if step < start_step and evals.due(step, max_steps))
    return [step for step in due if not folder.report(step, "eval").exists()]
