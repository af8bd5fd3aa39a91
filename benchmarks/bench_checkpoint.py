"""How long training waits for a checkpoint of SmolLM2-135M with AdamW: written at once, and written by a thread.

A thread also slows the steps that run beside it, so each arm's total includes as many steps as cover a save. The
thread's first wait also includes getting the memory for the copy.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import benchlib
from bench_weight_update import step

from prime_rl import Trainer
from prime_rl.files.atomic import remove
from prime_rl.trainer.state.checkpoint import Background, Stamp, begin_checkpoint

STEPS = 8


def main() -> None:
    options = benchlib.parser(__doc__).parse_args()
    trainer = Trainer(benchlib.MODEL, device=options.device)
    step(trainer, 0)
    background = Background(trainer.optimizer)
    waits, totals = ({name: benchlib.Timing([]) for name in ("at once", "by a thread", "none")} for _ in range(2))
    with tempfile.TemporaryDirectory(dir=".") as scratch, ThreadPoolExecutor(1) as thread:
        for name in [*waits] * options.rounds:
            folder, saving, started = Path(scratch, "checkpoint"), None, time.perf_counter()
            if name == "at once":
                begin_checkpoint(trainer.optimizer, folder, Stamp())()
            elif name == "by a thread":
                saving = thread.submit(begin_checkpoint(trainer.optimizer, folder, Stamp(), background))
            waits[name].seconds.append(time.perf_counter() - started)
            for _ in range(STEPS):
                step(trainer, 0, ["It is the same text in each step. " * 8] * 4)
            if saving:
                saving.result()
            totals[name].seconds.append(time.perf_counter() - started)
            remove(folder)
    benchlib.report("The wait for a checkpoint", waits, options.device)
    benchlib.report(f"With the {STEPS} steps after it", totals, options.device)
    benchlib.verdict("The wait", waits["by a thread"].median / waits["at once"].median, at_most=0.2)


if __name__ == "__main__":
    main()
