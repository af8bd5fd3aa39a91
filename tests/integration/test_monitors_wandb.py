"""The real W&B client: offline, and against a stand-in for its service."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

from prime_rl.analysis.compare.publish import publish
from prime_rl.configs.shared import MonitorsConfig, WandbConfig
from prime_rl.entrypoints import compare
from prime_rl.monitors import wandb_session
from prime_rl.monitors.monitor import Monitor
from prime_rl.rollouts.transcripts import Transcript, write_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Sample, write_report
from prime_rl.run.run import DEFAULTS_VERSION
from tests import wandb_log
from tests.stored_runs import store_run
from tests.wandb_service import Service


@pytest.fixture(autouse=True)
def service(monkeypatch, tmp_path):
    """A user who is not logged in. Whatever W&B sends, to any host, comes to the stand-in."""
    with Service() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in [name for name in os.environ if name.startswith("WANDB_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "my run")


TABLE = {"wandb": {"project": "tests", "group": "pair"}}


def monitor(folder, start_step=0, settings=None, config=TABLE):
    return Monitor(
        MonitorsConfig(**config),
        folder,
        run_id="abc123",
        settings=settings or {},
        max_steps=3,
        start_step=start_step,
        report_kinds=lambda step: ["trainer"] if step else [],
        arm="replay",
    )


def report(folder, *steps, loss=0.1):
    for step in steps:
        write_report(folder, step, "trainer", {"loss/mean": loss / step})


def rows(folder):
    return [json.loads(line) for line in folder.metrics.read_text().splitlines()]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def helpers(pid, folder):
    """Our W&B process and W&B's own service, once the run is open."""
    wait_for(lambda: list(folder.path.glob("wandb/*/*.wandb")))
    alive = (child for child in psutil.Process(pid).children() if not is_gone(child))  # a zombie has no cmdline
    (ours,) = (child for child in alive if "wandb_metrics" in " ".join(child.cmdline()))
    return {"ours": ours, "service": ours.children()[0]}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_without_a_login_the_offline_run_holds_the_metrics_and_nothing_private(folder, service, capsys, monkeypatch):
    monkeypatch.setenv("PRIME_RL_TOKEN", "hush-token")
    monkeypatch.setenv("SOMETHING_ELSE", "hush-env")
    monkeypatch.setenv("WANDB_PROJECT", "overruled")
    source = {"rewards": [{"kwargs": {"url": "http://host/judge?key=hush-query"}}]}
    private = {"env_vars": {"OPENAI_KEY": "hush-key"}, "orchestrator": {"train": {"source": [source]}}}
    with monitor(folder, settings={"seed": 3, **private}):
        report(folder, 1, 2)
    assert wandb_log.history(folder.path) == rows(folder) != []
    assert f"wandb sync '{wandb_log.log_file(folder.path).resolve().parent}'" in capsys.readouterr().out

    run = wandb_log.run_record(folder.path)
    assert (run.run_id, run.project, run.run_group, run.display_name) == ("abc123", "tests", "pair", "my run-replay")
    assert wandb_log.values(run.config.update).items() >= {"seed": 3, "arm": "replay"}.items()
    axes = {(record.metric.glob_name, record.metric.step_metric) for record in wandb_log.records(folder.path)}
    assert ("*", "step") in axes
    assert not [path for path in folder.path.rglob("*") if path.is_file() and b"hush" in path.read_bytes()]

    folder.report(2, "trainer").unlink()
    with monitor(folder, start_step=1):
        report(folder, 2, 3, loss=0.6)
    assert [row["loss/mean"] for row in rows(folder)] == [0.1, 0.6 / 2, 0.6 / 3]
    assert wandb_log.history(folder.path) == rows(folder)
    assert wandb_log.run_record(folder.path).run_id == "abc123"
    assert service.requests == []


def test_with_a_login_a_resumed_run_sends_the_steps_that_the_service_lacks(folder, service, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    played = Transcript(source="a", group=0, messages=[], task={"api_key": "hush", "answer": 4242})
    write_transcripts(folder.transcript(1), [played])
    with monitor(folder):
        report(folder, 1)
    report(folder, 2)
    with monitor(folder, start_step=2):
        report(folder, 3)
    sent = [{key: value for key, value in json.loads(line).items() if key[0] != "_"} for line in service.history]
    assert sent[0].pop("samples/train")["nrows"] == 1
    (table,) = folder.path.glob("wandb/run-*/files/media/table/samples/*")
    assert "4242" in table.read_text() and "hush" not in table.read_text()
    assert sent == rows(folder) and len(sent) == 3
    assert capsys.readouterr().out.count(f"W&B: {service.url}/team/tests/runs/abc123") == 2


def test_with_a_login_a_comparison_saves_a_workspace_of_its_runs_grouped_by_arm(tmp_path, service, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    runs = [store_run(tmp_path / arm, [{"loss/mean": 1}], arm=arm) for arm in ("on", "off")]
    publish(runs, tmp_path, WandbConfig(project="tests", name="pair\N{ROCKET}"))
    (view,) = service.views
    assert (view["entityName"], view["projectName"], view["displayName"]) == ("team", "tests", "pair-comparison")
    spec = json.loads(view["spec"])["section"]
    (shown,) = spec["runSets"]
    assert all(json.loads((run / "run.json").read_text())["prime_rl_run_id"] in str(shown["filters"]) for run in runs)
    assert shown["grouping"] == [{"section": "config", "name": "arm.value"}]
    plots = [panel["config"] for panel in spec["panelBankConfig"]["sections"][0]["panels"]]
    assert ("step", ["loss/mean"]) in [(plot["xAxis"], plot["metrics"]) for plot in plots]


def test_with_no_table_and_no_route_the_run_is_offline_without_text(folder, capsys, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        variables = {"API_KEY": "0" * 40, "PROJECT": "p", "ENTITY": "e", "NAME": "n", "RUN_GROUP": "g", "TAGS": "t"}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        played = Transcript(source="a", group=0, task={}, messages=[{"role": "user", "content": "hush"}])
        write_transcripts(folder.transcript(1), [played])
        with monitor(folder, config={}):
            report(folder, 1, 2)
    assert wandb_log.history(folder.path) == rows(folder) != []
    assert not [path for path in folder.path.glob("wandb/**/*") if path.is_file() and b"hush" in path.read_bytes()]
    run, out = wandb_log.run_record(folder.path), capsys.readouterr().out
    assert (run.project, run.entity, run.display_name, run.run_group, run.tags) == ("p", "e", "n-replay", "g", ["t"])
    assert "does not answer" in out and f"wandb sync '{wandb_log.log_file(folder.path).resolve().parent}'" in out


def test_a_host_that_stays_silent_does_not_answer_and_one_that_refuses_does(service, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert wandb_session.answers(service.url)
    monkeypatch.setattr(wandb_session, "ANSWER_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert not wandb_session.answers(f"http://127.0.0.1:{silent.getsockname()[1]}")


def test_a_comparison_with_a_run_of_an_earlier_release_sends_no_text(tmp_path, monkeypatch):
    for arm, version in {"a": 1, "b": DEFAULTS_VERSION}.items():
        samples = [Sample("s", "hush", "hush", 1)]
        store_run(tmp_path / arm, [{"loss/mean": 1}], arm=arm, samples=samples, monitors=TABLE, version=version)
    monkeypatch.setattr(sys, "argv", ["compare", str(tmp_path), "--wandb"])
    compare.main()
    assert "hush" in (tmp_path / "report.html").read_text() and "comparison/table" in str(wandb_log.history(tmp_path))
    assert not [path for path in tmp_path.glob("wandb/**/*") if path.is_file() and b"hush" in path.read_bytes()]


def test_a_refused_login_costs_one_warning(folder, service, capfd, monkeypatch):
    service.refuses = True
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with monitor(folder):
        report(folder, 1, 2, 3)
    out, err = capfd.readouterr()
    assert service.requests
    assert (out.count("Warning: W&B"), out.count("W&B"), err) == (1, 1, "")
    assert len(rows(folder)) == 3


@pytest.mark.parametrize("victim", ["ours", "service"])
def test_a_crash_mid_run_costs_one_warning(folder, capfd, victim):
    with monitor(folder) as watching:
        report(folder, 1)
        watching.poll()
        processes = helpers(os.getpid(), folder)
        processes[victim].kill()
        report(folder, 2, 3)
    out, err = capfd.readouterr()
    assert (out.count("Warning: W&B"), out.count("W&B"), err) == (1, 1, "")
    assert len(rows(folder)) == 3
    wait_for(lambda: all(map(is_gone, processes.values())))


def test_a_hang_does_not_hold_up_the_run(folder, capfd, monkeypatch):
    monkeypatch.setattr("prime_rl.monitors.wandb_process.FINISH_TIMEOUT_S", 0.2)
    with monitor(folder) as watching:
        processes = helpers(os.getpid(), folder)
        processes["service"].send_signal(signal.SIGSTOP)
        report(folder, 1, 2, 3)
        assert watching.poll() == 3
    assert capfd.readouterr().out.count("Warning: W&B") == 1
    wait_for(lambda: all(map(is_gone, processes.values())))


LAUNCHER = """
import pathlib, sys
from prime_rl.configs.shared import MonitorsConfig
from prime_rl.monitors.monitor import Monitor
from prime_rl.run.folder import RunFolder
folder = RunFolder(pathlib.Path(sys.argv[1]))
steps = dict(max_steps=3, start_step=1, report_kinds=lambda _: ["trainer"])
with Monitor(MonitorsConfig(), folder, run_id="a", settings={}, **steps):
    sys.stdin.read()
"""


def test_a_killed_launcher_leaves_no_process_and_a_whole_offline_run(folder):
    report(folder, 1)
    with subprocess.Popen([sys.executable, "-c", LAUNCHER, folder.path], stdin=subprocess.PIPE) as launcher:
        processes = helpers(launcher.pid, folder)
        launcher.kill()
    wait_for(lambda: all(map(is_gone, processes.values())))
    assert wandb_log.history(folder.path) == [{"step": 1, "loss/mean": 0.1}]
