"""The quick start's fine-tuning steps beside busy programs: with its default threads, and with one.

Its RL steps have one thread on each side of a machine with two cores, so only the warm start is timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from unittest import mock

import benchlib

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.launcher.launch import launch
from prime_rl.launcher.warm_start import warm_start
from prime_rl.models.local import local_model

ARMS = {"default": [], "one thread": ["--deployment.cpu-threads", "1"]}


def seconds_a_step(flags: list[str], steps: int) -> float:
    spec = compile_spec(load_config(RLConfig, ["@", "reverse_text/tiny", "--warm-start.max-steps", str(steps), *flags]))
    model = local_model(spec.model, spec.model_seed)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, PRIME_RL_CACHE=cache):
        lines = (warm_start(spec, model, launch).parent / "metrics.jsonl").read_text().splitlines()
    return statistics.mean(json.loads(line)["time/step"] for line in lines[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2], help="numbers of other programs")
    options, rows = parser.parse_args(), []
    for count in options.busy:
        others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
        try:
            rounds = [[seconds_a_step(flags, options.steps) for flags in ARMS.values()] for _ in range(options.rounds)]
        finally:
            for other in others:
                other.kill()
        default, alone = zip(*rounds, strict=True)
        cells = [str(benchlib.Timing(list(each))) for each in (default, alone)]
        rows.append(f"| {count} | {' | '.join(cells)} | {statistics.median(default) / statistics.median(alone):.2f}x |")
    print("\n| Busy programs | Default | One thread | Ratio |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
