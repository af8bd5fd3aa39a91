"""`rollouts`: print what the model wrote."""

import argparse
import io
import signal
import sys
from pathlib import Path

TERMINAL_LIMIT = 20


def _steps(text: str) -> range:
    if text == "all":
        return range(sys.maxsize)
    first, dash, last = text.partition("-")
    if not (first.isdecimal() and (not dash or (last.isdecimal() and int(first) <= int(last)))):
        raise argparse.ArgumentTypeError(f"expected a step such as 7, a range such as 5-9, or all, but got {text!r}")
    return range(int(first), int(last or first) + 1)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, but got {text!r}")
    return min(int(text), sys.maxsize - 1)  # more than any run has, and the most that can be sliced


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rollouts",
        description="Print the transcripts of a run, finished or not: each task's fields, the conversation, and each "
        "reward. With no --step, it prints the newest step, or searches all of them if it is given a filter other "
        "than --source.",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder")
    parser.add_argument("--step", metavar="N", type=_steps, help="a step, a range such as 5-9, or all")
    parser.add_argument("--eval", action="store_true", help="the evals' rollouts; step 0 has the starting weights")
    filters = parser.add_argument_group("filters")
    filters.add_argument("--source", metavar="NAME", help="only this source")
    filters.add_argument("--group", metavar="N", type=_count, help="only this group: the rollouts of one prompt")
    filters.add_argument("--text", default="", help="in a message, a task's field or the reason for a drop; any case")
    filters.add_argument("--dropped", action="store_true", help="only those that were dropped")
    filters.add_argument("--truncated", action="store_true", help="only those that a length limit cut off")
    filters.add_argument("--malformed", action="store_true", help="only those with a malformed tool call")
    output = parser.add_argument_group("output")
    orders = output.add_mutually_exclusive_group()
    orders.add_argument("--worst", dest="order", action="store_const", const="worst", help="lowest reward first")
    orders.add_argument("--best", dest="order", action="store_const", const="best", help="highest reward first")
    output.add_argument(
        "--limit",
        metavar="N",
        type=_count,
        help=f"at most so many; 0 for all (default: {TERMINAL_LIMIT} as text on a terminal, and otherwise all)",
    )
    output.add_argument("--json", action="store_true", help="print a line of JSON for each, with its step")
    return parser


def run(arguments: argparse.Namespace) -> None:
    # Imported here so that --help answers at once.
    from prime_rl.analysis.rollouts import choose_files, print_json, print_text
    from prime_rl.rollouts.transcripts import Selection
    from prime_rl.run.folder import RunFolder

    selection = Selection(
        source=arguments.source,
        group=arguments.group,
        text=arguments.text,
        only_dropped=arguments.dropped,
        only_truncated=arguments.truncated,
        only_malformed=arguments.malformed,
        order=arguments.order or "sampled",
    )
    is_search = selection != Selection(source=selection.source, order=selection.order)
    steps = arguments.step or (_steps("all") if is_search else None)
    files = choose_files(RunFolder(arguments.run), steps, is_eval=arguments.eval)
    limit = arguments.limit
    if limit is None and sys.stdout.isatty() and not arguments.json:
        limit = TERMINAL_LIMIT
    (print_json if arguments.json else print_text)(files, selection, limit or None)


def main() -> None:
    arguments = parser().parse_args()
    from prime_rl.entrypoints.command import plain_errors

    for number in (signal.SIGPIPE, signal.SIGINT):  # there is nothing to clear up after `| head` or Ctrl-C
        signal.signal(number, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with plain_errors():
        run(arguments)


if __name__ == "__main__":
    main()
