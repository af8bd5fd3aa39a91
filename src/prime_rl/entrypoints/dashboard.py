"""`dashboard`: look into runs in a browser."""

import argparse
from pathlib import Path


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dashboard",
        description="Serve a read-only page, on this machine only, with the curves, groups, conversations and tokens "
        "of runs, finished or not.",
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="a run's folder, or a folder of runs")
    parser.add_argument("--port", type=int, help="0 for any (default: the first free one from 7400)")
    return parser


def main() -> None:
    arguments = parser().parse_args()
    # Imported here so that --help answers at once.
    from prime_rl.analysis.dashboard.runs import Runs
    from prime_rl.analysis.dashboard.server import listen, serve
    from prime_rl.entrypoints.command import plain_errors

    with plain_errors():
        runs = Runs(arguments.runs)
        with listen(arguments.port) as listener:
            host, port = listener.getsockname()
            print(f"The dashboard is at http://{host}:{port}/ (Ctrl-C stops it)", flush=True)
            serve(runs, listener)


if __name__ == "__main__":
    main()
