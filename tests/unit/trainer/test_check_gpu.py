"""`scripts/check_gpu.py` on the CPU. Its checks of two ranks and of `compile` take too long to run here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[3] / "scripts"
WITH_FAULTS = """
import check_gpu
from unittest.mock import patch
from gpu_checks import kernels
rounding = patch("prime_rl.trainer.replay.tiles.float32_product", lambda left, right: (left @ right.T).float())
kernels.CHECKS |= {"rounded_logits": rounding(kernels.dense_head), "raising": lambda bench: 1 / 0}
check_gpu.main()
"""


def test_every_check_holds_and_a_fault_fails_its_own_row_alone():
    command = [sys.executable, "-c", WITH_FAULTS, "--device", "cpu", "--skip", "two_ranks", "compile"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=SCRIPTS, env=environment, capture_output=True, text=True)
    rows = dict(line[2:].split(" | ")[:2] for line in done.stdout.splitlines()[4:] if line.startswith("|"))
    assert done.returncode == 1 and done.stderr.endswith("--only rounded_logits raising\n"), done.stdout + done.stderr
    assert rows.pop("rounded_logits") == "FAILED" and "ZeroDivisionError" in rows.pop("raising")
    assert set(rows.values()) == {"ok"} and {"sparse_head", "capture", "step", "lora"} < rows.keys()
