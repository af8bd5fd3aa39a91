"""Users' files in the processes that are not workers: the checks, the orchestrator and the trainer."""

import subprocess
import sys

import pytest

from prime_rl.tasks.functions import UserFunction

POOLED = """
import multiprocessing

def scaled(x):
    return {factor} * x

def f(inputs):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.map(scaled, inputs)
"""
LINGERING = """
import atexit, multiprocessing, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from prime_rl.descendants import exiting

with exiting():
    threading.Thread(target=time.sleep, args=[600]).start()
    (processes := ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))).submit(time.sleep, 600)
    ThreadPoolExecutor().submit(time.sleep, 600)
    atexit.register((log := open("log", "w")).write, "last words")
    {end}
"""


def test_a_spawned_pool_finds_the_functions_of_the_right_file_whatever_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))  # or each pool would import pytest
    for factor, folder in enumerate(["a_2f", "ü.b c"], 2):
        (file := tmp_path / folder / "json.py").parent.mkdir()
        file.write_text(POOLED.format(factor=factor))
        assert UserFunction("advantage", f"{file}:f", {})([1, 10]) == [factor, 10 * factor]


@pytest.mark.parametrize(
    ("end", "code", "said"),
    [("pass", 0, ""), ("raise SystemExit('error: no')", 1, "error: no"), ("1 / 0", 1, "ZeroDivisionError")],
)
@pytest.mark.slow
def test_a_process_ends_though_a_users_threads_and_pools_are_busy(tmp_path, end, code, said):
    command = [sys.executable, "-c", LINGERING.format(end=end)]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, (tmp_path / "log").read_text()) == (code, "last words")
    assert said in ended.stderr
