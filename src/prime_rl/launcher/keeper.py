"""Runs one command, and sees to it that nothing which the command starts outlives it or the launcher.

The launcher holds the other end of our standard input, so its death, even by `kill -9`, reads as the end of the file.
vLLM and torchrun start processes of their own, some in new sessions; as a subreaper we stay the ancestor of them all.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from prime_rl.descendants import adopt_orphans, die_with_parent, kill_all_below


def keep(command: list[str]) -> int:
    adopt_orphans()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=die_with_parent)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    child.kill()
    code = child.wait()
    while kill_all_below(psutil.Process()):
        with suppress(ChildProcessError):
            os.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))
