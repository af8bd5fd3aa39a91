"""Real processes, really killed. A run takes long to start, so each test puts one run through several faults."""

import json
import signal

import psutil

from prime_rl.launcher.machine import usable_port
from prime_rl.transport.batch import read_batch
from prime_rl.transport.folder import RunFolder, steps_in
from tests.integration.runs import SHORT, run, running, survivors

ENDLESS = [*SHORT, "--max-steps", "10000", "--no-orchestrator.eval", "--trainer.optim.lr", "1e-4"]
ON_POLICY = ["--orchestrator.async-level", "0"]  # so that every step's KL shows whether the server has its weights


def addresses(processes):
    """Every address that the processes listen on or talk to."""
    connections = [connection for process in processes for connection in process.net_connections("inet")]
    return {end.ip for connection in connections for end in (connection.laddr, connection.raddr) if end}


def test_a_run_survives_a_dead_server_a_sigterm_and_a_killed_launcher(tmp_path):
    port, folder, token = usable_port("127.0.0.1", None), RunFolder(tmp_path / "run"), "a-secret-of-this-test"
    arguments = [*ENDLESS, *ON_POLICY, "--inference.port", port]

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
    assert saved == first.metrics[-1]["step"]
    assert usable_port("127.0.0.1", port) == port
    assert not any(token.encode() in path.read_bytes() for path in folder.path.rglob("*") if path.is_file())

    with running("rl", [*arguments, "--resume", "--ckpt.interval", 2, "--ckpt.keep-last", 2], tmp_path) as second:
        second.wait_for_step(saved + 5)
        processes = second.descendants()
        second.process.kill()
        assert not survivors(processes, timeout_s=15)
    assert "Changed: ckpt.interval" in second.output

    last = steps_in(folder.checkpoints)[-1] + 2
    lines = run("rl", [*arguments, "--resume", "--max-steps", last], tmp_path).metrics
    assert [line["step"] for line in lines] == list(range(1, last + 1))
    assert max(line["mismatch_kl/all/mean"] for line in lines) < 1e-6
    batches = [read_batch(folder.batch(step)) for step in steps_in(folder.batches)]
    groups = [group for batch in batches for group in {rollout.group for rollout in batch.rollouts}]
    assert len(groups) == len(set(groups))  # no prompt was trained on twice
    assert len(steps_in(folder.broadcasts)) <= 2
    run_id = json.loads(folder.marker.read_text())["prime_rl_run_id"]
    assert {path.name for path in folder.path.glob("wandb/*/*.wandb")} == {f"run-{run_id}.wandb"}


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
    assert "orchestrator.client.timeout_s" in started.output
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
