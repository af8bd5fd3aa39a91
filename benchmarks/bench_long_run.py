"""Step time, each process's memory and the run folder's size over a long run of the tiny model."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.runs import Command, running

# A learning rate too low to change the answers, so that every step is the same work.
ARGUMENTS = "@ reverse_text/tiny --orchestrator.batch-size 32 --no-orchestrator.eval --trainer.optim.lr 1e-7"
ROLES = ("inference", "orchestrator", "trainer")


def resident_mib(launch: Command, role: str) -> float:
    """Pages that several processes share, as forks do, are divided among them."""
    process = launch.part(role)
    return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    span = steps // 6
    print(f"| Steps | Median step | {' | '.join(ROLES)} | Run folder |\n|---|---|---|---|---|---|")
    arguments = [*ARGUMENTS.split(), "--max-steps", 2 * steps]
    with tempfile.TemporaryDirectory() as output, running("rl", arguments, output) as launch:
        for last in range(span, steps + 1, span):
            launch.wait_for(launch.folder.joinpath(f"reports/step_{last + 1}.trainer.json").exists, timeout_s=3600)
            launch.wait_for_step(last)
            step_s = statistics.median(line["time/step"] for line in launch.metrics[last - span : last])
            memory = " | ".join(f"{resident_mib(launch, role):.0f} MiB" for role in ROLES)
            du = subprocess.run(["du", "-sk", launch.folder], capture_output=True, text=True).stdout
            print(f"| {last - span + 1} to {last} | {step_s:.3f} s | {memory} | {int(du.split()[0]) / 1024:.1f} MiB |")
        launch.process.terminate()
        launch.process.wait()


if __name__ == "__main__":
    main()
