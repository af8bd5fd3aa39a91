import json

import pytest

from prime_rl.errors import UserError
from prime_rl.run.metrics import MetricsReader, last_logged_step, read_metrics, write_metrics

ROWS = [{"step": step, "loss/mean": 1 / step} for step in (1, 2, 3)]
LINES = [json.dumps(row).encode() for row in ROWS]


def test_each_row_comes_once_wherever_a_write_is_cut(tmp_path):
    content, path = b"\n".join([LINES[0], b"", LINES[1], b"damaged", LINES[2], b""]), tmp_path / "metrics.jsonl"
    for cut in range(len(content)):
        path.write_bytes(content[:cut])
        rows = list((reader := MetricsReader(path)).new_rows())
        with path.open("ab") as file:
            file.write(content[cut:])
        assert ([*rows, *reader.new_rows()], reader.damaged_lines) == (ROWS, [4])
    with pytest.raises(UserError, match="line 4"):
        read_metrics(path)


def test_a_file_that_is_replaced_is_read_again(tmp_path):
    path, restarts = tmp_path / "metrics.jsonl", []
    write_metrics(path, ROWS[:2])
    reader = MetricsReader(path, on_restart=lambda: restarts.append(True))
    assert (list(reader.new_rows()), list(reader.new_rows()), restarts) == (ROWS[:2], [], [])
    write_metrics(path, ROWS[::2])
    assert (list(reader.new_rows()), restarts) == (ROWS[::2], [True])


def test_the_last_step_is_found_from_the_end_alone(tmp_path, monkeypatch):
    path = tmp_path / "metrics.jsonl"
    assert last_logged_step(path) is None
    path.write_bytes(b"\n".join(LINES)[:-1])
    monkeypatch.setattr(f"{last_logged_step.__module__}.TAIL_BYTES", len(LINES[1] + LINES[2]) + 5)
    assert last_logged_step(path) == 2
