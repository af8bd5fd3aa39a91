"""The process that logs a written comparison as a W&B run and, with a login, saves a workspace for its arms."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prime_rl.analysis.compare.comparison import COMPARISON_FILE, REPORT_FILE, Comparison, mask_shares, size_range
from prime_rl.analysis.compare.differences import Difference
from prime_rl.analysis.compare.table import coverage, sections, verdict
from prime_rl.analysis.measures import curves_with
from prime_rl.analysis.runs import StoredRun
from prime_rl.files.records import read_record
from prime_rl.monitors.wandb_process import WandbJob
from prime_rl.monitors.wandb_session import Parent, log_to_parent, run_session
from prime_rl.run.folder import RunFolder

if TYPE_CHECKING:
    import wandb
    from wandb_workspaces.workspaces import Workspace

TABLE, HISTOGRAM, SAMPLES, REPORT = (f"comparison/{name}" for name in ("table", "mask_sizes", "samples", "report"))
DIFFERENCES = "comparison/differences"


def _difference_row(difference: Difference) -> dict[str, Any]:
    low, high = difference.interval or (None, None)
    return {
        "reward": difference.label,
        "arm": difference.arm.name,
        "baseline": difference.baseline.name,
        "verdict": verdict(difference),
        "difference": difference.mean,
        "low_95": low,
        "high_95": high,
        "over": coverage(difference),
        "step": difference.arm.step,
        "baseline_step": difference.baseline.step,
    }


def text_panels(comparison: Comparison, directory: Path) -> dict[str, Any]:
    """Make the panels that have prompts and replies."""
    import wandb

    samples = []
    for arm in comparison.arms:
        run = next(run for run in arm.runs if run.counted)
        step, kept = StoredRun(RunFolder(Path(run.path))).latest_samples(run.steps)
        for sample in kept:
            sizes = " ".join(str(token.mask_size) for token in sample.tokens if token.mask_size)
            samples.append([arm.name, step, sample.source, sample.prompt, sample.answer, sample.reward, sizes])
    return {
        SAMPLES: wandb.Table(columns=["arm", "step", "source", "prompt", "answer", "reward", "masks"], data=samples),
        REPORT: wandb.Html((directory / REPORT_FILE).read_text("utf-8"), inject=False, data_is_not_path=True),
    }


def panels(comparison: Comparison) -> dict[str, Any]:
    import wandb

    names = [arm.name for arm in comparison.arms]
    lines = [[label, *map(str, cells)] for part in sections(comparison).values() for label, cells in part.items()]
    logged = {TABLE: wandb.Table(columns=[".", *names], data=lines)}  # no folder, and so no arm, has that name
    if rows := list(map(_difference_row, comparison.differences)):
        logged[DIFFERENCES] = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
    bounds, shares = mask_shares(comparison.arms)
    bins = [
        [f"{size_range(bound)} ids: {names[index]}", names[index], bound, share[position]]
        for position, bound in enumerate(bounds)
        for index, share in shares.items()
    ]
    if not bins:
        return logged
    histogram = wandb.Table(columns=["bin", "arm", "max_size", "share"], data=bins)
    return {**logged, HISTOGRAM: wandb.plot.bar(histogram, "bin", "share", title="Mask sizes")}


def workspace(comparison: Comparison, entity: str, job: WandbJob) -> "Workspace":
    import wandb_workspaces.reports.v2 as reports
    import wandb_workspaces.workspaces as workspaces

    runs = [run for arm in comparison.arms for run in arm.runs]
    by_arm = all(run.arm for run in runs) and len({run.arm for run in runs}) == len(comparison.arms)
    titles = curves_with(comparison.samplings)
    curves = [reports.LinePlot(title=title, x="step", y=[metric]) for metric, title in titles.items()]
    names = [*[DIFFERENCES] * bool(comparison.differences), TABLE, *[SAMPLES] * bool(job.samples)]
    report = [reports.MediaBrowser(media_keys=[REPORT])] if job.samples else []
    tables = [reports.WeavePanelSummaryTable(table_name=name) for name in names]
    histogram = reports.CustomChart(
        query={"summaryTable": {"tableKey": f"{HISTOGRAM}_table"}},  # where `wandb.plot.bar` puts its data
        chart_name="wandb/bar/v0",
        chart_fields={"label": "bin", "value": "share"},
        chart_strings={"title": "Mask sizes"},
    )
    return workspaces.Workspace(
        entity=entity,
        project=job.project,
        name=re.sub(r"[^\w .-]", "", job.name),  # W&B refuses emoji here
        sections=[
            workspaces.Section(name="Arms", panels=curves, is_open=True),
            workspaces.Section(name="Comparison", panels=[*tables, histogram, *report]),
        ],
        settings=workspaces.WorkspaceSettings(x_axis="step", max_runs=len(runs) + 1),
        runset_settings=workspaces.RunsetSettings(
            filters=workspaces.And(workspaces.Metric("ID").isin([job.id, *(run.id for run in runs)])),
            groupby=[workspaces.Config("arm")] if by_arm else [],
        ),
    )


def log_comparison(run: "wandb.Run", job: WandbJob, parent: Parent) -> None:
    comparison = read_record(Path(job.directory) / COMPARISON_FILE, Comparison)
    run.log(panels(comparison) | (text_panels(comparison, Path(job.directory)) if job.samples else {}))
    if not run.offline:
        try:
            log_to_parent(f"W&B workspace: {workspace(comparison, run.entity, job).save().url}")
        except Exception as error:  # the tables are still worth uploading
            log_to_parent(f"Warning: the W&B workspace was not saved: {error}")


if __name__ == "__main__":
    run_session("compare", log_comparison)
