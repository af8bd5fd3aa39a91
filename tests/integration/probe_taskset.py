"""A taskset on which a random model's rewards differ, and whose prompts can each bring on a fault."""

import asyncio
import atexit
import itertools
import math
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import verifiers.v1 as vf

__all__ = ["ProbeTaskset"]

SOMETIMES_NONE = itertools.cycle([None, 6, None, None, 2, None, 6, None])
ONE_IN_FOUR = itertools.cycle([True, False, False, False])


def backtrack():
    re.match(r"(\w+\s?)+$", "word " * 30 + "!")


class ProbeConfig(vf.TasksetConfig):
    prompts: tuple[str, ...] = tuple(f"prompt number {index:02} of the probe" for index in range(40))


class ProbeTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=0)
    async def only_logged(self) -> float:
        return 1.0

    @vf.reward
    async def letters(self, trace: vf.Trace) -> float:
        fault, starts_a_process, _ = self.data.prompt.partition("@")
        if starts_a_process:
            child = subprocess.Popen(["sleep", "3600"], start_new_session=True)
            Path(os.environ["PROBE_PIDS"], str(child.pid)).touch()
        if workers := os.environ.get("PROBE_WORKERS"):
            with Path(workers).open("a") as noted:
                print(os.getpid(), np.random.random(), self.data.prompt, file=noted)
        match fault:
            case "raise":
                raise ZeroDivisionError("the reward broke")
            case "half a character":
                raise ValueError("\ud83d")
            case "write":
                atexit.register((log := open(os.environ["PROBE_LOG"], "a")).write, "!")  # noqa: SIM115
                log.write(".")
                print(end="-")
            case "nan":
                return math.nan
            case "await":
                await asyncio.sleep(3600)
            case "block":
                time.sleep(3600)
            case "thread":
                await asyncio.to_thread(time.sleep, 3600)
            case "regex":
                backtrack()
            case "regex in a thread":
                await asyncio.to_thread(backtrack)
            case "power":
                return 9**9**9
            case "native":
                sum(range(10**15))  # never looks for a signal
            case "retry":
                while True:
                    with suppress(BaseException):
                        time.sleep(3600)
            case "async retry":
                while True:
                    with suppress(BaseException):
                        await asyncio.sleep(3600)
            case "exit":
                os._exit(3)
            case "slow":
                time.sleep(0.3)
            case "none":
                return next(SOMETIMES_NONE)
            case "never":
                return None
            case "flaky":
                return math.nan if next(ONE_IN_FOUR) else 0.1
            case "flat":
                return 0.1
            case "negative":
                return -1 - len(trace.last_reply)
        return sum(map(ord, trace.last_reply)) % 1009 / 1009


class ProbeTaskset(vf.Taskset[ProbeTask, ProbeConfig]):
    def load(self):
        return (ProbeTask(vf.TaskData(prompt=prompt), self.config.task) for prompt in self.config.prompts)
