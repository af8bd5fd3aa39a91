"""The CPU time and memory of the orchestrator with its workers, against a real server with a small random model."""

import argparse
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.shared import ModelConfig, RandomModelConfig
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.reports import read_report
from prime_rl.run.run import Run
from prime_rl.transport.wire import TOKEN_VARIABLE

TASKSET = str(Path(__file__).parents[1] / "tests" / "integration" / "probe_taskset.py")
ARMS = [(16, 4, False), (160, 4, False), (16, 100, False), (16, 100, True)]  # rollouts a step, their tokens, streamed


@dataclass(frozen=True)
class Usage:
    """Of the orchestrator and all its descendants, which are the workers and the processes that start them."""

    steps: int
    cpu_s: float
    mib: float  # pages that forks share count once
    workers_cpu_s: float
    workers_mib: float


def usage(process, folder):
    family = [process, *process.children(recursive=True)]
    steps, cpu_s = max(steps_in(folder.batches)), [sum(each.cpu_times()[:2]) for each in family]
    mib = [each.memory_full_info().pss / 2**20 for each in family]
    return Usage(steps, sum(cpu_s), sum(mib), sum(cpu_s[1:]), sum(mib[1:]))


def work(config, run):
    from prime_rl.orchestrator.loop import orchestrate

    gc.freeze()  # as our commands do after their imports
    orchestrate(config, run)


def measure(server, folder, workers, steps, batch_size, tokens, stream=False):
    """The usage as each batch appears."""
    sampling = {"top_p": 0.95, "max_completion_tokens": tokens}
    train = {"sampling": sampling, "source": [{"name": "probe", "env": {"taskset": {"id": TASKSET}}}]}
    sizes = {"batch_size": batch_size, "group_size": 8, "concurrency": {"env_workers": workers}}
    config = OrchestratorConfig(**sizes, train=train, client={"stream": stream})
    endless = 10**9  # so that no worker has ended by the last reading
    run = Run(folder, ModelConfig(name=server.model), endless, 512, servers=[server.url], solo=True)
    child = multiprocessing.get_context("spawn").Process(target=work, args=(config, run))
    child.start()
    process, readings, done = psutil.Process(child.pid), [], 0
    try:
        while done < steps:
            while not folder.batch(done + 1).exists():
                if not child.is_alive():
                    raise SystemExit("The orchestrator failed.")
                time.sleep(0.005)
            readings.append(usage(process, folder))
            done = readings[-1].steps
    finally:
        child.terminate()
        child.join()
    return readings


def growth(server, scratch, workers):
    print("| Rollouts a step | Tokens a rollout | Streamed | CPU a rollout | Of that, in the workers ", end="")
    print("| Memory | Of that, in the workers | CPU to the first batch |\n|---|---|---|---|---|---|---|---|")
    totals = []
    for index, (batch_size, tokens, stream) in enumerate(ARMS):
        folder = RunFolder(Path(scratch, str(index)))
        first, *_, last = measure(server, folder, workers, 5, batch_size, tokens, stream)
        length = read_report(folder, 2, "orchestrator").metrics["train/completion_tokens/mean"]
        to_ms = 1000 / (last.steps - first.steps) / batch_size
        cpu_ms, workers_ms = to_ms * (last.cpu_s - first.cpu_s), to_ms * (last.workers_cpu_s - first.workers_cpu_s)
        cpu, memory = f"{cpu_ms:.1f} ms | {workers_ms:.1f} ms", f"{last.mib:.0f} MiB | {last.workers_mib:.0f} MiB"
        arm = f"{batch_size} | {length:.0f} | {'yes' if stream else 'no'}"
        print(f"| {arm} | {cpu} | {memory} | {first.cpu_s:.1f} s |", flush=True)
        totals.append((batch_size, length, cpu_ms * batch_size, last.mib))
    for what, column, grown in (("batch", 0, totals[1]), ("completion length", 1, totals[2])):
        size, cpu, memory = (grown[each] / totals[0][each] for each in (column, 2, 3))
        print(f"\nAt {size:.0f} times the {what}: {cpu:.1f}x the CPU time, {memory:.2f}x the memory")


def long_run(server, scratch, workers, steps):
    readings = measure(server, RunFolder(Path(scratch, "long")), workers, steps, 8, 3)
    tenth = max(1, len(readings) // 10)
    for which, part in (("second", readings[tenth : 2 * tenth]), ("last", readings[-tenth:])):
        mib, workers_mib = (statistics.median(getattr(each, name) for each in part) for name in ("mib", "workers_mib"))
        print(f"\nIn the {which} tenth of {steps} steps: {mib:.1f} MiB, of which the workers have {workers_mib:.1f}")


def main():
    from prime_rl.tiny_model import save_random_model
    from tests.integration.servers import start_server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="of the run that watches memory")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        save_random_model(RandomModelConfig(), Path(scratch, "model"))
        with start_server(Path(scratch, "model"), dtype="float32") as server:
            os.environ[TOKEN_VARIABLE] = server.token
            growth(server, scratch, options.workers)
            long_run(server, scratch, options.workers, options.steps)


if __name__ == "__main__":
    main()
