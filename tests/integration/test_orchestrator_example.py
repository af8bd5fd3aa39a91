from pathlib import Path

import pytest

from tests.integration.orchestrating import REWARD
from tests.integration.runs import run


def test_the_multi_turn_example_trains(tmp_path):
    arguments = ["@", "examples/unscramble.toml", "--max-steps", "12", "--deployment.cpu-threads", "1"]
    first, *_, last = run("rl", arguments, tmp_path, cwd=Path(__file__).parents[2]).metrics
    assert first["train/turns/mean"] > 2.9
    assert first["replay/ratio/mean"] == pytest.approx(1, abs=0.005)
    assert first["mismatch_kl/all/mean"] < 0.002
    assert last[REWARD] > first[REWARD] + 0.05
