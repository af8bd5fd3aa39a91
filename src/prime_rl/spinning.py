"""Keeping torch's threads from spinning while other programs want the cores.

Threads meet after every operation, and each spins for a while before it sleeps. That is quickest on idle cores. On busy
ones it takes the core from the very thread that is awaited, and a step lasts six times as long. Fewer threads would
round differently. But GNU OpenMP hardly spins while it has more threads than cores, so this holds a few idle ones.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby

import psutil
import torch

from prime_rl.host import core_count
from prime_rl.jit import on_threads

TICK_S = 0.25
BUSY_CORES = 0.4  # a use of this much counts


def yield_busy_cores() -> None:
    _start_watch(os.getpid())


@cache
def _start_watch(_pid: int) -> None:
    threading.Thread(target=_watch, name="spinning", daemon=True).start()


def _watch() -> None:
    for is_crowded, ticks in groupby(crowded(_cores_in_use())):
        with ThreadPoolExecutor(1) as holder:  # a thread keeps its team until it ends
            if is_crowded:
                holder.submit(on_threads, lambda: None, max(2, core_count() - torch.get_num_threads() + 2))
            for _ in ticks:
                pass


def crowded(uses: Iterable[tuple[float, float]]) -> Iterator[bool]:
    """Whether others took cores that its threads need, in each of the last two ticks in which it worked."""
    in_a_row = 0
    for ours, others in uses:
        if ours > BUSY_CORES:
            threads = torch.get_num_threads()
            in_a_row = (in_a_row + 1) * (threads > 1 and others > core_count() - threads + BUSY_CORES)
        yield in_a_row > 1


def _cores_in_use() -> Iterator[tuple[float, float]]:
    """In each tick, by this process and by all others, of the cores that it may run on."""

    def clocks() -> tuple[float, float, float]:
        allowed, cores = os.sched_getaffinity(0), enumerate(psutil.cpu_times(percpu=True))
        busy = sum(core.user + core.nice + core.system for number, core in cores if number in allowed)
        return time.monotonic(), time.process_time(), busy

    before = clocks()
    while True:
        time.sleep(TICK_S)
        after = clocks()
        elapsed_s, ours_s, all_s = (now - then for now, then in zip(after, before, strict=True))
        before = after
        yield ours_s / elapsed_s, (all_s - ours_s) / elapsed_s
