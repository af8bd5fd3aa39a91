"""Run folders with made-up numbers, written with the product's own writers."""

from statistics import fmean

import tomli_w

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.tree import merge
from prime_rl.files.atomic import write_atomically
from prime_rl.files.records import write_record
from prime_rl.monitors.monitor import join
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import read_metrics, write_metrics
from prime_rl.run.reports import EvalScores, metric_prefix, read_report, write_report
from prime_rl.run.run import DEFAULTS_VERSION, RunInfo


def sampling(**keys):
    return {"orchestrator": {"train": {"sampling": keys}}}


def settings(overrides=None, **keys):
    """A resolved config with top_p 0.95 and replay, unless told otherwise."""
    return RLConfig.model_validate(merge(sampling(top_p=0.95) | keys, overrides or {})).as_data()


def store_run(path, rows, *, arm=None, overrides=None, histogram=None, samples=(), version=DEFAULTS_VERSION, **keys):
    folder = RunFolder(path)
    write_record(folder.marker, RunInfo(prime_rl_run_id=f"id{abs(hash(path))}", arm=arm, defaults_version=version))
    config = settings(overrides, **{"max_steps": max(len(rows), 1), "run": {"name": "a"}, **keys})
    write_atomically(folder.config, tomli_w.dumps(config).encode())
    write_metrics(folder.metrics, [{"step": step, **row} for step, row in enumerate(rows, start=1)])
    for step in range(1, len(rows) + 1):
        write_report(folder, step, "orchestrator", {}, histogram, samples)
    return path


def store_eval(path, step, rewards, *, in_training=True):
    """Adds an eval to a stored run. `rewards` has a list with one for each prompt, by (source, sampling)."""
    folder, scores, pooled = RunFolder(path), [], {}
    for (source, name), values in rewards.items():
        by_prompt = {str(index): [float(value)] for index, value in enumerate(values) if value is not None}
        scores.append(EvalScores(source, name, by_prompt))
        for prefix in (metric_prefix(name), f"{metric_prefix(name)}/{source}"):
            pooled.setdefault(f"{prefix}/reward/mean", []).extend(value for (value,) in by_prompt.values())
    metrics = {name: fmean(values) for name, values in pooled.items()}
    write_report(folder, step, "eval", metrics, scores=scores)
    if in_training:
        metrics, step = join(max(step, 1), {(step, "eval"): read_report(folder, step, "eval")}), max(step, 1)
    rows = {row["step"]: row for row in read_metrics(folder.metrics)}
    rows[step] = {"step": step, **rows.get(step, {}), **metrics}
    write_metrics(folder.metrics, [rows[each] for each in sorted(rows)])


def store_pair(path, **paired):
    """The folder of a paired run, for its arms' runs to go into."""
    RunFolder(store_run(path, [], paired=paired)).metrics.unlink()
    return path
