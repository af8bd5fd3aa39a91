"""Reward functions on which a random model's scores differ, and whose rows can each bring on a fault."""

import asyncio
import math
import os
import signal
import time


def letters(completions, scale, log_metric, **columns):
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # as functions do that limit their own time
    log_metric("group_size", asyncio.run(asyncio.sleep(0.001, len(completions))))
    return [int(by) * (sum(map(ord, text)) % 1009) / 1009 for text, by in zip(completions, scale, strict=True)]


async def tokens(prompts, completion_ids):
    counts = [len(ids) for ids in completion_ids]
    match prompts[0]:
        case "raise":
            raise ZeroDivisionError("the reward broke")
        case "nan":
            counts[0] = math.nan
        case "short":
            counts.pop()
        case "await":
            await asyncio.sleep(3600)
        case "block":
            time.sleep(3600)
        case "exit":
            os._exit(3)
    return counts
