"""Kill a random process of a tiny run at a random moment and resume, again and again; then check that nothing was lost.

uv run scripts/chaos.py --kills 30
uv run scripts/chaos.py --kills 30 --spare-groups 2
uv run scripts/chaos.py --kills 30 --mode continuous
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.run.folder import RunFolder, steps_in

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.audit import AUDITABLE, DELTAS, audit
from tests.integration.runs import SHORT, Command, read_metrics, run, running, survivors

# Checkpoints come by the clock, so a kill finds weights that are newer than the last one, and evals that are older.
FLAGS = """--resume --orchestrator.batch-size 32 --orchestrator.max-off-policy-steps 2 --trainer.optim.lr 2e-5
    --orchestrator.eval.interval 2 --orchestrator.eval.num-examples 8 --ckpt.interval-s 0.5
    --deployment.max-server-restarts 1000 --monitors.wandb.mode disabled""".split()  # noqa: SIM905


def saved_step(folder: RunFolder) -> int:
    return max(steps_in(folder.checkpoints), default=0)


def victims(launch: Command) -> dict[str, psutil.Process]:
    found = {role: launch.part(role) for role in ("trainer", "orchestrator", "inference")}
    found |= {"launcher": psutil.Process(launch.process.pid), "engine": launch.engine()}
    return {name: process for name, process in found.items() if process is not None}


def kill_once(launch: Command, rng: random.Random, start_step: int) -> str:
    """Two kills in three fall among the steps, where batches and checkpoints are written. The rest come sooner."""
    folder = RunFolder(launch.folder)
    if rng.random() < 2 / 3:
        launch.wait_for(lambda: saved_step(folder) > start_step)
        time.sleep(rng.uniform(0, 2))
    else:
        time.sleep(rng.uniform(0, 12))
    moment = "training" if saved_step(folder) > start_step else "start-up"
    name, victim = rng.choice(sorted(victims(launch).items()))
    everyone = launch.descendants()
    with suppress(psutil.NoSuchProcess):
        victim.kill()
    if name not in ("inference", "engine"):
        assert launch.process.wait(30) != 0, launch.output
        assert not survivors(everyone, timeout_s=15), "orphans"
    return f"{name} in {moment}"


def goes_on(launch: Command, restarts: int, timeout_s: float = 240) -> bool:
    """Whether the launcher restarts its server once more. If not, it must have ended, and said why."""
    deadline = time.monotonic() + timeout_s
    while launch.output.count("Restarting it") == restarts and launch.process.poll() is None:
        assert time.monotonic() < deadline, f"the run hangs:\n{launch.output}"
        time.sleep(0.05)
    code = launch.process.poll()
    assert code in (None, -signal.SIGKILL) or "error: The " in launch.output, launch.output
    return code is None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--async-level", type=int, default=OrchestratorConfig().async_level)
    parser.add_argument("--spare-groups", type=int, default=0)
    parser.add_argument("--mode", choices=["repeatable", "continuous"], default="repeatable")
    options = parser.parse_args()
    arguments = [*SHORT, *AUDITABLE, *DELTAS, *FLAGS, "--orchestrator.async-level", options.async_level]
    arguments += ["--orchestrator.concurrency.spare-groups", options.spare_groups]
    arguments += ["--orchestrator.concurrency.mode", options.mode]
    rng, output = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="chaos-"))
    folder, kills = RunFolder(output / "run"), Counter[str]()
    print(f"Run: {folder.path}", flush=True)
    while kills.total() < options.kills:
        with running("rl", [*arguments, "--max-steps", 10**6], output) as launch:
            while kills.total() < options.kills:  # a killed server is restarted, and the same launch goes on
                step, restarts = saved_step(folder), launch.output.count("Restarting it")
                kill = kill_once(launch, rng, step)
                kills[kill] += 1
                print(f"{kills.total():3}: {kill}, after step {step}", flush=True)
                if not goes_on(launch, restarts):
                    break
    last = saved_step(folder) + 3
    run("rl", [*arguments, "--max-steps", last], output)
    error, miss = audit(folder)
    print(f"Killed: {dict(sorted(kills.items()))}")
    print(f"{last} steps and their evals, each once; no orphans; no prompt twice; no rollout too stale.")
    sizes = [line["weight_broadcast/bytes"] for line in read_metrics(folder.path)]
    assert not steps_in(folder.broadcasts)
    assert "whole chain" not in (folder.logs / "inference.log").read_text(), "a delta failed in place"
    print(f"{sum(size < 0.9 * sizes[0] for size in sizes)} of the updates were deltas, and no broadcast is left.")
    print("The final weights are those of an unbroken pass over the batches, bit for bit.")
    print(f"Logprobs are within {error:.1e} of their version's, and the next version's miss by {miss:.1e} or more.")


if __name__ == "__main__":
    main()
