"""`compare`: set runs side by side."""

import argparse
import os
from pathlib import Path


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="compare",
        description="Compare runs, finished or not: print a table, say which arms are ahead of the baseline, "
        "and write report.html and comparison.json.",
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run's folder, or a folder of runs")
    parser.add_argument("--baseline", metavar="ARM", help="the arm to compare with (default: the pair's, or the first)")
    parser.add_argument("--step", metavar="N", type=int, help="compare the evals of this step (default: the last)")
    parser.add_argument("--baseline-step", metavar="N", type=int, help="take the baseline's eval from another step")
    styles = parser.add_mutually_exclusive_group()
    styles.add_argument("--json", dest="style", action="store_const", const="json", help="print JSON")
    styles.add_argument("--markdown", dest="style", action="store_const", const="markdown", help="print Markdown")
    parser.add_argument(
        "--output-dir",
        metavar="DIR",
        type=Path,
        help="where the files go (default: RUN if there is one and you can write to it, or else outputs/comparison)",
    )
    parser.add_argument("--wandb", action="store_true", help="also log to the W&B project of the first run")
    return parser


def run(arguments: argparse.Namespace) -> None:
    # Imported here so that --help answers at once.
    from prime_rl.analysis.arms import Question
    from prime_rl.analysis.compare.publish import publish, wandb_of
    from prime_rl.analysis.runs import find_runs
    from prime_rl.configs.shared import WandbConfig

    wandb = wandb_of(find_runs(arguments.runs)) if arguments.wandb else WandbConfig(mode="disabled")
    first, *others = arguments.runs
    default = first if not others and os.access(first, os.W_OK, effective_ids=True) else Path("outputs/comparison")
    question = Question(arguments.baseline, arguments.step, arguments.baseline_step)
    publish(arguments.runs, arguments.output_dir or default, wandb, arguments.style or "table", question)


def main() -> None:
    arguments = parser().parse_args()
    from prime_rl.entrypoints.command import plain_errors

    with plain_errors():
        run(arguments)
