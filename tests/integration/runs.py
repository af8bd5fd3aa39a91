"""Running the real commands, and reading what they leave behind."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
SERVER = ["prime_rl.launcher.server_process"]
# tiny.toml cut down: a warm start just long enough for rewards to differ, and small steps.
SHORT = [
    *("@", str(Path(__file__).with_name("short.toml"))),
    *("--warm-start.max-steps", "150"),
    *("--orchestrator.batch-size", "64"),
    *("--orchestrator.eval.num-examples", "16"),
    *("--max-steps", "3"),
    *("--deployment.cpu-threads", "1"),
]


class Command:
    """One of our commands, with its run in `output_dir/name`."""

    def __init__(self, command, arguments, output_dir, name="run", env=None, **popen):
        self.folder = Path(output_dir) / name
        self._console = Path(output_dir) / f"{name}-{time.monotonic_ns()}.console"
        words = [BIN / command, *arguments, "--output-dir", output_dir, "--run.name", name]
        with self._console.open("w") as console:
            self.process = subprocess.Popen(
                list(map(str, words)), stdout=console, stderr=console, env={**os.environ, **(env or {})}, **popen
            )

    @property
    def output(self):
        return self._console.read_text()

    @property
    def metrics(self):
        return read_metrics(self.folder)

    def wait_for(self, ready, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not ready():
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.05)

    def wait_for_step(self, step):
        self.wait_for(lambda: any(line["step"] >= step for line in self.metrics))

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def part(self, role):
        """The process of "trainer", "orchestrator" or "inference"."""
        for process in self.descendants():
            with suppress(psutil.Error):
                words = list(filter(None, process.cmdline()))[2:4]
                if words == (SERVER if role == "inference" else ["prime_rl.entrypoints.parts", role]):
                    return process
        return None

    def engine(self):
        """On a CPU, vLLM's engine is a fork of the server."""
        with suppress(psutil.Error):
            server = self.part("inference")
            return server and next((child for child in server.children() if child.cmdline() == server.cmdline()), None)


@contextmanager
def running(command, arguments, output_dir, name="run", **options):
    started = Command(command, arguments, output_dir, name, **options)
    try:
        yield started
    finally:
        started.process.kill()
        started.process.wait()


def run(command, arguments, output_dir, name="run", *, succeeds=True, **options):
    with running(command, arguments, output_dir, name, **options) as started:
        assert (started.process.wait(500) == 0) == succeeds, started.output
    return started


def read_metrics(folder):
    path = Path(folder) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def survivors(processes, timeout_s):
    """Those still running after the time."""
    deadline = time.monotonic() + timeout_s
    while (alive := [process for process in processes if _runs(process)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return alive


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
