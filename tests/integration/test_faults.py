"""Real processes, really killed. A run takes long to start, so each test puts one run through several faults."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager

import psutil
import pytest

from prime_rl.deltas import read_weights
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.metrics import write_metrics
from prime_rl.transport.wire import usable_port
from tests.integration.audit import AUDITABLE, DELTAS, audit
from tests.integration.runs import BIN, SHORT, run, running, survivors

ENDLESS = [*SHORT, "--max-steps", "10000", "--no-orchestrator.eval", "--trainer.optim.lr", "1e-4"]
EVALS = ["--orchestrator.eval.interval", "2", "--orchestrator.eval.num-examples", "8"]


def addresses(processes):
    """Every address that the processes listen on or talk to."""
    connections = [connection for process in processes for connection in process.net_connections("inet")]
    return {end.ip for connection in connections for end in (connection.laddr, connection.raddr) if end}


def freeze_during_a_checkpoint(launch):
    """Returns the half-written folder."""
    trainer, folder = launch.part("trainer"), RunFolder(launch.folder)
    while launch.process.poll() is None:
        for partial in folder.checkpoints.glob(".step_*.partial"):
            trainer.suspend()
            launch.wait_for(lambda: trainer.status() == psutil.STATUS_STOPPED)
            if partial.exists() and int(partial.name.split(".")[1][5:]) > steps_in(folder.checkpoints)[-1]:
                return partial
            trainer.resume()
        time.sleep(0.002)
    raise AssertionError(launch.output)


def test_a_run_survives_a_dead_server_a_sigterm_and_a_killed_launcher(tmp_path):
    port, folder, token = usable_port("127.0.0.1", None), RunFolder(tmp_path / "run"), "a-secret-of-this-test"
    arguments = [*SHORT, *AUDITABLE, *EVALS, "--max-steps", 10000, "--trainer.optim.lr", 1e-4, "--inference.port", port]
    arguments += DELTAS

    with running("rl", arguments, tmp_path, env={"PRIME_RL_TOKEN": token}) as first:
        first.wait_for_step(2)
        assert "Another launcher" in run("rl", [*ENDLESS, "--clean"], tmp_path, succeeds=False).output
        first.part("inference").kill()
        first.wait_for_step(len(first.metrics) + 4)
        processes = first.descendants()
        assert not any(token in " ".join(process.cmdline()) for process in processes)
        first.process.send_signal(signal.SIGTERM)
        assert not survivors([*processes, psutil.Process(first.process.pid)], timeout_s=15)
        assert first.process.wait() == 128 + signal.SIGTERM
    (saved,) = steps_in(folder.checkpoints)
    assert folder.report(saved, "trainer").exists() and not folder.report(saved + 1, "trainer").exists()
    assert f"With --resume, the run goes on after step {saved}." in first.output
    assert usable_port("127.0.0.1", port) == port
    assert not any(token.encode() in path.read_bytes() for path in folder.path.rglob("*") if path.is_file())

    overtaken = (saved - 1) // 2 * 2  # as if the stop had cut short the last eval before the checkpoint
    folder.report(overtaken, "eval").unlink(missing_ok=True)
    write_metrics(folder.metrics, first.metrics[: overtaken - 1])
    with running("rl", [*arguments, "--resume", "--ckpt.interval-s", 0.001], tmp_path) as second:
        second.wait_for_step(saved + 5)
        processes = second.descendants()
        partial = freeze_during_a_checkpoint(second)
        second.process.kill()
        assert not survivors(processes, timeout_s=15)
    assert second.output.count("Changed: ") == 1 and partial.exists()
    assert steps_in(folder.checkpoints)[0] == saved and len(steps_in(folder.checkpoints)) == 3  # and two timed ones

    last = steps_in(folder.checkpoints)[-1] + 2
    run("rl", [*arguments, "--resume", "--max-steps", last], tmp_path)
    audit(folder)
    assert not steps_in(folder.broadcasts)
    assert dict(read_weights(next(folder.broadcasts.glob(f"set_aside_*/{partial.name.split('.')[1]}"))))
    sizes = [line["weight_broadcast/bytes"] for line in first.metrics]
    assert max(sizes[1:3]) < 0.9 * sizes[0]
    assert "whole chain" not in (folder.logs / "inference.log").read_text()
    run_id = json.loads(folder.marker.read_text())["prime_rl_run_id"]
    assert {path.name for path in folder.path.glob("wandb/*/*.wandb")} == {f"run-{run_id}.wandb"}


@pytest.mark.cold
def test_a_run_talks_only_over_loopback_and_ends_when_its_orchestrator_dies(tmp_path):
    with running("rl", ENDLESS, tmp_path) as started:
        started.wait_for_step(2)
        processes = started.descendants()
        assert addresses(processes) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        orchestrator = started.part("orchestrator")
        orchestrator.suspend()
        status = RunFolder(started.folder).status("trainer")
        started.wait_for(lambda: status.exists() and steps_in(started.folder / "rollouts")[-1] <= len(started.metrics))
        orchestrator.kill()
        assert started.process.wait(15) == 1
    assert "The orchestrator process was ended by signal 9" in started.output
    assert "The trainer was waiting for batch" in started.output
    assert (started.folder / "logs/orchestrator.log").read_text().splitlines()[-1] in started.output
    assert not survivors(processes, timeout_s=0)


def test_a_frozen_server_ends_the_run_with_who_waits_for_what(tmp_path):
    with running("rl", [*ENDLESS, "--orchestrator.client.timeout-s", 5], tmp_path) as started:
        started.wait_for_step(1)
        processes = started.descendants()
        for engine in started.part("inference").children():
            engine.suspend()
        assert started.process.wait(5 + 15) == 1
    in_an_update = "to load policy version" in started.output
    assert f"is `{'weight_broadcast.timeout' if in_an_update else 'orchestrator.client.timeout_s'}`" in started.output
    assert "The trainer was waiting for batch" in started.output
    assert not survivors(processes, timeout_s=0)


def test_a_dead_trainer_ends_the_run(tmp_path):
    with running("rl", ENDLESS, tmp_path) as started:
        started.wait_for(lambda: started.part("inference") and started.part("orchestrator") and started.part("trainer"))
        processes = started.descendants()
        started.part("trainer").kill()
        assert started.process.wait(15) == 1
    assert "The trainer process was ended by signal 9" in started.output
    assert not survivors(processes, timeout_s=0)


def test_a_server_that_dies_before_step_one_is_restarted_but_only_so_often(tmp_path):
    with running("rl", [*ENDLESS, "--deployment.max-server-restarts", 1], tmp_path) as started:
        started.wait_for(started.engine)
        started.engine().kill()
        started.wait_for(lambda: "0 restarts are left" in started.output and started.part("inference"))
        started.part("inference").kill()
        assert started.process.wait(15) == 1
    assert "`deployment.max_server_restarts` is used up" in started.output


def test_a_frozen_fine_tuning_does_not_hang_its_launcher(tmp_path):
    arguments = ["--model.random", "--data.prompts.generate", "--wait-timeout-s", 1]
    with running("sft", arguments, tmp_path) as started:
        started.wait_for(lambda: started.part("trainer"))
        frozen = started.part("trainer")
        frozen.suspend()
        assert started.process.wait(2 + 15) == 1
    assert "with trainer still running" in started.output
    assert not survivors([frozen], timeout_s=0)


@contextmanager
def joined_by_a_trainer(arguments, output_dir):
    with running("rl", [*ENDLESS, "--deployment.remote", "trainer", *arguments], output_dir) as started:
        started.wait_for(lambda: "trainer --join" in started.output)
        with subprocess.Popen([BIN / "trainer", "--join", started.folder]) as trainer:
            try:
                yield started, trainer
            finally:
                trainer.kill()


def test_the_launcher_waits_for_a_remote_trainer_to_save_after_ctrl_c_and_at_the_end(tmp_path):
    folder = RunFolder(tmp_path / "run")
    with joined_by_a_trainer([], tmp_path) as (started, trainer):
        started.wait_for_step(2)
        started.process.send_signal(signal.SIGINT)
        assert (started.process.wait(15), trainer.wait(15)) == (128 + signal.SIGINT, 128 + signal.SIGTERM)
    (saved,) = steps_in(folder.checkpoints)
    assert folder.report(saved, "trainer").exists() and not folder.report(saved + 1, "trainer").exists()
    assert f"goes on after step {saved}." in started.output

    with joined_by_a_trainer(["--resume", "--max-steps", saved + 1], tmp_path) as (started, trainer):
        while not folder.report(saved + 1, "trainer").exists():  # the last checkpoint and weights/ come next
            assert started.process.poll() is None, started.output
            time.sleep(0.001)
        trainer.send_signal(signal.SIGSTOP)
        started.wait_for(lambda: len(started.metrics) > saved and not started.part("orchestrator"))
        with pytest.raises(subprocess.TimeoutExpired):
            started.process.wait(2)
        assert json.loads(folder.marker.read_text())["finished_step"] is None
        trainer.send_signal(signal.SIGCONT)
        assert started.process.wait(60) == 0
    assert steps_in(folder.checkpoints) == [saved, saved + 1] and folder.weights.exists()
