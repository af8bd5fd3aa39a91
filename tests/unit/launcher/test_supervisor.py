"""Supervision, with small real processes that inject the faults."""

import sys
import time

import psutil
import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.entrypoints.command import plain_errors
from prime_rl.errors import UserError
from prime_rl.launcher.plan import plan, processes_of
from prime_rl.launcher.processes import remote_process, trainer_grace_s
from prime_rl.launcher.supervisor import Process, supervising
from prime_rl.run.folder import RunFolder

ENGINE = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:10] "
VLLM_OUTPUT = f"""\
(EngineCore pid=7) WARNING 01-02 03:04:05 [x.py:1] Traceback (most recent call last):
(EngineCore pid=7) WARNING 01-02 03:04:05 [x.py:1] ImportError: harmless
{ENGINE}Traceback (most recent call last):
{ENGINE}  File "layers.py", line 1, in forward
(APIServer pid=6) INFO 01-02 03:04:05 [x.py:1] Still waiting
{ENGINE}AttributeError: no op gelu_new
{ENGINE}  among the compiled ones
(APIServer pid=6) Traceback (most recent call last):
"""
VLLM_OUTPUT += '(APIServer pid=6)   File "x.py"\n' * 40 + "(APIServer pid=6) RuntimeError: See root cause above."
SAVES_SLOWLY = """
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(float(sys.argv[2])), print("saved"), sys.exit()))
pathlib.Path(sys.argv[1]).touch()
time.sleep(600)
"""


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path)


def python(name, code, *arguments, **options):
    return Process(name, [sys.executable, "-c", code, *map(str, arguments)], **options)


def until(children, ready):
    news = []
    while not ready():
        news += children.check(0)
        time.sleep(0.02)
    return news


def failure(folder, process):
    """The message with which the run ends, and the lines before it."""
    news = []
    with pytest.raises(UserError) as caught, supervising(folder, 60, max_server_restarts=3) as children:
        children.start(process)
        while True:
            news += children.check(0)
            time.sleep(0.02)
    return str(caught.value), news


def test_a_server_that_cannot_start_gets_one_more_try_and_then_shows_its_root_cause(folder):
    message, (restart,) = failure(folder, python("inference", "import sys; sys.exit(sys.argv[1])", VLLM_OUTPUT))
    assert "no op gelu_new" in restart and "2 restarts are left" in restart
    assert message.endswith("oldest first:\n    AttributeError: no op gelu_new\n      among the compiled ones")
    assert "See root cause above" in message
    assert (folder.logs / "inference.log").read_text() == f"{VLLM_OUTPUT}\n" * 2


def test_our_own_refusal_is_not_tried_again_and_shows_through_what_torchrun_adds(folder):
    message, news = failure(folder, python("inference", "print('error: No such key.', *range(50), sep='\\n'); exit(1)"))
    assert "error: No such key." in message and news == []


def test_an_orphan_in_a_session_of_its_own_ends_with_the_process_that_started_it(folder):
    start = "import subprocess; print(subprocess.Popen(['sleep', '60'], start_new_session=True).pid)"
    with supervising(folder, 60) as children:
        children.start(python("trainer", start))
        until(children, lambda: children.done)
    assert not psutil.pid_exists(int((folder.logs / "trainer.log").read_text()))


def test_the_cause_shows_when_no_log_can_be_written(folder):
    folder.logs.mkdir()
    (folder.logs / "trainer.log").symlink_to("/dev/full")
    message, _ = failure(folder, python("trainer", "exit('the cause')"))
    assert "could not be written: No space left on device" in message and message.endswith("the cause")


def test_errors_and_tracebacks_print_escapes_as_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit) as ended, plain_errors():
        raise UserError("a\x1b[2J\nb\x9b\r")
    assert ended.value.code == "error: a\\x1b[2J\nb\\x9b\\r"
    sys.excepthook(ValueError, ValueError("\x1b]0;title\x07"), None)
    assert capsys.readouterr().err == "ValueError: \\x1b]0;title\\x07\n"


@pytest.mark.parametrize(("needs_s", "grace_s"), [(0.3, 60), (600, 0.2)])
def test_the_trainer_has_its_grace_to_save_and_the_user_hears_if_that_was_too_short(folder, needs_s, grace_s):
    ready, said = folder.path / "ready", []
    with supervising(folder, 60, log=said.append) as children:
        children.start(python("trainer", SAVES_SLOWLY, ready, needs_s, grace_s=grace_s))
        until(children, ready.exists)
    assert ("saved" in (folder.logs / "trainer.log").read_text()) == (needs_s < grace_s)
    assert any("stop_timeout_s" in line for line in said) == (needs_s > grace_s)


def test_a_trainer_that_is_finishing_its_step_outlasts_its_grace(folder):
    code = "import pathlib, signal, sys, time; signal.signal(15, signal.SIG_IGN); file = pathlib.Path(sys.argv[1])\n"
    code += "for _ in range(100): file.touch(); time.sleep(0.02)\nprint('saved')"
    with supervising(folder, 60) as children:
        children.start(python("trainer", code, folder.finishing, grace_s=1))
        until(children, folder.finishing.exists)
    assert "saved" in (folder.logs / "trainer.log").read_text()


def test_the_grace_fits_the_model_unless_it_is_set_and_torchrun_keeps_to_it(folder, tiny_model):
    assert trainer_grace_s(None, parameters=600_000_000) == 730
    deployment = {"num_cpu_ranks": 2, "num_train_gpus": 0}
    config = RLConfig(model={"name": str(tiny_model)}, seq_len=256, stop_timeout_s=99, deployment=deployment)
    (trainer,) = processes_of(spec := compile_spec(config, "trainer"), plan(spec))
    assert trainer.grace_s == 99 and "--shutdown-timeout=99" in trainer.command


def test_a_run_is_not_done_before_its_delayed_and_remote_processes(folder):
    go, log = folder.path / "go", folder.logs / "orchestrator.log"
    with supervising(folder, 60) as children:
        children.start(python("orchestrator", "print('ran')", after=[go]))
        assert children.check(0) == [] and not children.done and not log.exists()
        go.touch()
        until(children, lambda: children.done)
        children.start(remote_process("trainer", folder, grace_s=60))
        assert children.check(0) == [f"On its host, start: trainer --join {folder.path}"] and not children.done
        folder.reports.mkdir()
        folder.done("trainer").touch()
        assert children.done
    assert log.read_text() == "ran\n"
