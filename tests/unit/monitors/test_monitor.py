import json
import os
import pty
import subprocess
import sys

import pytest

from prime_rl.configs.shared import MonitorsConfig, WandbConfig
from prime_rl.errors import UserError
from prime_rl.monitors.console import Display
from prime_rl.monitors.monitor import Monitor
from prime_rl.run.folder import RunFolder
from prime_rl.run.metrics import REWARD, append_metrics
from prime_rl.run.reports import Sample, write_report
from prime_rl.run.settings import summarize_settings
from tests.stored_runs import settings


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


def monitor(folder, *, start_step=0, max_steps=4, evals=()):
    def parts(step):
        return (["orchestrator", "trainer"] if step else []) + (["eval"] if step in evals else [])

    config = MonitorsConfig(wandb=WandbConfig(mode="disabled"))
    return Monitor(
        config, folder, run_id="id", settings=settings(), max_steps=max_steps, start_step=start_step, report_kinds=parts
    )


def report(folder, *steps):
    for step in steps:
        write_report(folder, step, "orchestrator", {REWARD: step / 10})
        write_report(folder, step, "trainer", {"loss/mean": -step})


def row(step, **more):
    return {"step": step, REWARD: step / 10, "loss/mean": -step, **more}


def logged(folder):
    return [json.loads(line) for line in folder.metrics.read_text().splitlines()]


def test_steps_are_logged_in_order_once_all_their_parts_are_in(folder):
    with monitor(folder, evals=(0, 2)) as watching:
        report(folder, 1, 2, 3)
        assert watching.poll() == 0
        write_report(folder, 0, "eval", {"eval/reward/mean": 0.25, "eval/a/reward/mean": 0.5, "time/eval": 9})
        assert watching.poll() == 1
        write_report(folder, 2, "eval", {"eval/reward/mean": 0.75})
        write_report(folder, 4, "trainer", {"loss/mean": 0})
        assert watching.poll() == watching.poll() == 3
    initial = {"eval/initial/reward/mean": 0.25, "eval/initial/a/reward/mean": 0.5, "time/eval/initial": 9}
    assert logged(folder) == [row(1, **initial), row(2, **{"eval/reward/mean": 0.75}), row(3)]


def test_an_evals_line_has_the_standard_error_under_each_sampling(capsys):
    scores = {"reward/mean": 0.5, "reward/stderr": 0.04, "greedy/reward/mean": 0.75, "a_source/reward/mean": 0.1}
    evals = {f"{prefix}/{name}": value for prefix in ("eval", "eval/initial") for name, value in scores.items()}
    summary = summarize_settings(settings({"orchestrator": {"eval": {"samplings": {"greedy": {}}}}}))
    Display(4, 0, summary.eval_samplings).step(row(1, **evals))
    before, _, after = capsys.readouterr().out.splitlines()
    assert before == "Held-out reward before training: 0.500 ± 0.040, greedy 0.750"
    assert after == "Held-out reward after step 1: 0.500 ± 0.040, greedy 0.750"


def test_a_failing_run_logs_what_is_complete_and_keeps_its_own_error(folder):
    with pytest.raises(KeyboardInterrupt), monitor(folder):
        report(folder, 1, 2)
        folder.report(2, "trainer").write_text("{")
        raise KeyboardInterrupt
    assert logged(folder) == [row(1)]


def test_a_signal_just_after_a_line_is_written_does_not_repeat_the_line(folder, monkeypatch):
    def interrupted(path, row):
        monkeypatch.undo()
        append_metrics(path, row)
        raise KeyboardInterrupt

    monkeypatch.setattr("prime_rl.monitors.monitor.append_metrics", interrupted)
    with pytest.raises(KeyboardInterrupt), monitor(folder) as watching:
        report(folder, 1, 2)
        watching.poll()
    assert logged(folder) == [row(1), row(2)]


def test_a_damaged_report_is_named(folder):
    with pytest.raises(UserError, match=r"step_1\.trainer\.json"), monitor(folder):
        report(folder, 1)
        folder.report(1, "trainer").write_text("{")


def test_a_resume_from_any_cut_of_the_file_leaves_each_step_once(folder):
    with monitor(folder):
        report(folder, 1, 2, 3, 4)
    whole = folder.metrics.read_bytes()
    for cut in range(0, len(whole) + 1, 7):
        folder.metrics.write_bytes(whole[:cut])
        with monitor(folder, start_step=3) as watching:
            assert logged(folder) == [row(1), row(2), row(3)]
            assert watching.poll() == 4
        assert folder.metrics.read_bytes() == whole


def test_a_resume_mends_damaged_lines_and_keeps_those_whose_reports_are_gone(folder):
    report(folder, 2, 3)
    folder.report(3, "trainer").write_bytes(b"")
    folder.metrics.write_bytes(json.dumps(row(1)).encode() + b"\n\0\0\xff\n")
    with monitor(folder, start_step=3):
        assert logged(folder) == [row(1), row(2), {"step": 3, REWARD: 0.3}]


def test_an_eval_that_was_cut_short_joins_its_step_after_any_number_of_resumes(folder):
    report(folder, 1, 2)
    with monitor(folder, start_step=2, evals=(2,)):
        pass
    assert logged(folder) == [row(1), row(2)]
    with monitor(folder, start_step=2, evals=(2,)) as watching:
        report(folder, 3)
        assert watching.poll() == 1
        write_report(folder, 2, "eval", {"eval/reward/mean": 0.5})
        assert watching.poll() == 3
    assert logged(folder) == [row(1), row(2, **{"eval/reward/mean": 0.5}), row(3)]


def test_lines_wait_in_order_for_the_evals_that_a_checkpoint_has_overtaken(folder):
    report(folder, 1, 2, 3)
    with monitor(folder, start_step=3, evals=(0, 2)):  # stopped again before any of them is redone
        assert logged(folder) == []
    assert logged(folder) == [row(1), row(2), row(3)]
    with monitor(folder, start_step=3, evals=(0, 2)) as watching:
        report(folder, 4)
        assert watching.poll() == 0
        write_report(folder, 0, "eval", {"eval/reward/mean": 0.25})
        assert watching.poll() == len(logged(folder)) == 1
        write_report(folder, 2, "eval", {"eval/reward/mean": 0.5})
        assert watching.poll() == 4
    evaluated = [row(1, **{"eval/initial/reward/mean": 0.25}), row(2, **{"eval/reward/mean": 0.5})]
    assert logged(folder) == [*evaluated, row(3), row(4)]


def test_a_full_disk_is_a_plain_error(folder):
    with pytest.raises(UserError, match="No space left"), monitor(folder):
        folder.metrics.unlink()
        folder.metrics.symlink_to("/dev/full")
        report(folder, 1)


def test_the_console_shows_progress_and_model_text_as_text(folder, capsys):
    answer = "[/bold] [red]x :smile: \x1b[2J\x9b \u202e"
    with monitor(folder):
        report(folder, 1, 2)
        write_report(folder, 2, "orchestrator", {REWARD: 0.2}, samples=[Sample("words", "a\nb", answer, 0.5)])
        write_report(folder, 2, "trainer", {"mismatch_kl/all/mean": 0.0015})
    out = capsys.readouterr().out
    (line,) = (line for line in out.splitlines() if line.startswith("Step 2/4"))
    assert "reward 0.200" in line and "mismatch KL 1.5e-03" in line and line.endswith("left")
    assert r"[/bold] [red]x :smile: \x1b[2J\x9b \u202e" in out
    assert not {"\x1b", "\x9b", "\u202e"} & set(out)


LIVE = """
from prime_rl.monitors.console import Display
display = Display(10, 0)
display.start()
for step in (1, 2):
    display.step({"step": step, "train/agg/all/agent/reward/mean": 0.5, "mismatch_kl/all/mean": 0.001})
display.phase("[/odd] phase")
display.log("\u4e16")
display.stop()
"""


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_terminal_gets_a_live_bar_and_its_cursor_back(encoding):
    reader, terminal = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": encoding}
    subprocess.run([sys.executable, "-c", LIVE], stdout=terminal, env=env, check=True)
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError):  # how a closed terminal ends
        while True:
            shown += os.read(reader, 65536)
    os.close(reader)
    bar = next(line for line in shown.decode().splitlines() if "[/odd] phase" in line)
    assert all(text in bar for text in ("2/10", "reward 0.500", "mismatch KL 1.0e-03", "left"))
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
