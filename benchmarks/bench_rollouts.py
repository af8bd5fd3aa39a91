"""Rollouts a second from the whole orchestrator, against a real server with a small random model.

uv run benchmarks/bench_rollouts.py workers    # one worker process against two, on a reward that computes
uv run benchmarks/bench_rollouts.py tail       # the repeatable mode against the continuous, on log-normal durations

The trainer is simulated: a fixed time after each batch it publishes the same weights, which the server loads. In `tail`
the durations are simulated too, by waits in the environment, and `max_inflight` is the servers' capacity in both arms.
"""

import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import benchlib

sys.path.insert(0, str(Path(__file__).parents[1]))

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.shared import ModelConfig, RandomModelConfig
from prime_rl.orchestrator.loop import orchestrate
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import read_report
from prime_rl.run.run import Run
from prime_rl.tiny_model import save_random_model
from prime_rl.transport.wire import TOKEN_VARIABLE
from tests.integration.servers import start_server

TASKSET = str(Path(__file__).with_name("costly_taskset.py"))
TRAIN_S = 0.1


def settings(batch_size, costs, **concurrency):
    source = {"name": "costly", "env": {"taskset": {"id": TASKSET, **costs}}}
    train = {"sampling": {"top_p": 0.95, "max_completion_tokens": 4}, "source": [source]}
    return OrchestratorConfig(batch_size=batch_size, train=train, concurrency=concurrency)


def workers(options):
    arms = {f"env_workers = {n}": settings(64, {"squares": options.squares}, env_workers=n) for n in (1, 2)}
    return f"A reward that sums {options.squares:,} squares in Python", arms, options.steps or 2, 1.6


def tail(options):
    costs, modes = {"median_s": options.median_s}, ("repeatable", "continuous")
    arms = {mode: settings(32, costs, mode=mode, max_inflight=32) for mode in modes}
    return f"Log-normal durations with sigma 1 and a median of {options.median_s} s", arms, options.steps or 10, 1.5


def measure(server, folder, config, steps, seed):
    """The seconds from the first rollout's start to the last batch, and each step's metrics."""
    run = Run(folder, ModelConfig(name=server.model), steps, 128, seed, servers=[server.url])
    folder.broadcasts.mkdir(parents=True)
    child = multiprocessing.get_context("fork").Process(target=orchestrate, args=(config, run))
    child.start()
    for step in range(1, steps + 1):
        while not folder.batch(step).exists():
            if not child.is_alive():
                raise SystemExit("The orchestrator failed.")
            time.sleep(0.005)
        time.sleep(TRAIN_S)
        folder.broadcast(step).symlink_to(server.model)
    child.join()
    metrics = [read_report(folder, step, "orchestrator").metrics for step in range(1, steps + 1)]
    first, last = (folder.batch(step).stat().st_mtime for step in (1, steps))
    return metrics[0]["time/collect"] + last - first, metrics


def cores_at_hand(squares):
    """What two processes that do nothing else get over one. No number of workers can beat that."""
    context, seconds = multiprocessing.get_context("fork"), []
    for count in (1, 2):
        children = [context.Process(target=lambda: sum(n * n for n in range(8 * squares))) for _ in range(count)]
        started = time.perf_counter()
        for child in children:
            child.start()
        for child in children:
            child.join()
        seconds.append((time.perf_counter() - started) / count)
    return seconds[0] / seconds[1]


def main():
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("comparison", choices=["workers", "tail"])
    parser.add_argument("--steps", type=int, help="of each run")
    parser.add_argument("--squares", type=int, default=1_000_000)
    parser.add_argument("--median-s", type=float, default=0.15)
    options = parser.parse_args()
    title, arms, steps, target = {"workers": workers, "tail": tail}[options.comparison](options)
    rates, reported, ceilings = defaultdict(list), defaultdict(list), []
    with tempfile.TemporaryDirectory() as scratch:
        save_random_model(RandomModelConfig(), model := Path(scratch, "model"))
        with start_server(model, dtype="float32", weights_dir=scratch, env={"OMP_NUM_THREADS": "1"}) as server:
            os.environ[TOKEN_VARIABLE] = server.token
            gc.freeze()  # as our commands do after their imports
            measure(server, RunFolder(Path(scratch, "warm")), settings(32, {}), 1, 0)
            for seed in range(options.rounds):
                for name, config in arms.items():
                    seconds, metrics = measure(server, RunFolder(Path(scratch, f"{name} {seed}")), config, steps, seed)
                    rates[name].append(sum(step["train/rollouts"] for step in metrics) / seconds)
                    reported[name] += metrics
                if options.comparison == "workers":
                    ceilings.append(cores_at_hand(options.squares))
    print(f"\n{title}; {steps} steps of {config.batch_size} rollouts\n{benchlib.hardware('cpu')}\n")
    print("| Arm | Rollouts a second: median (least to most) | Mean staleness | Largest | Dropped |")
    print("|---|---|---|---|---|")
    for name, own in rates.items():
        mean = statistics.fmean(step["train/staleness/mean"] for step in reported[name])
        largest = max(step["train/staleness/max"] for step in reported[name])
        dropped = sum(count for step in reported[name] for key, count in step.items() if "/dropped/" in key)
        rate = f"{statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f})"
        print(f"| {name} | {rate} | {mean:.1f} | {largest:.0f} | {dropped:.0f} |")
    ratios = [ours / base for base, ours in zip(*rates.values(), strict=True)]
    print(f"\nRound by round: {', '.join(f'{ratio:.2f}x' for ratio in ratios)}")
    if ceilings:
        print(f"Two bare processes over one, on the same sum: {', '.join(f'{each:.2f}x' for each in ceilings)}")
    benchlib.verdict("The second arm over the first", statistics.median(ratios), at_least=target)


if __name__ == "__main__":
    main()
