"""A server that sleeps while the trainer works."""

import time

import httpx
import psutil
from msgspec.structs import replace

from prime_rl.files.records import read_record, write_record
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.run import RunInfo
from prime_rl.transport.wire import SLEEP_ROUTE, WEIGHTS_ROUTE, usable_port
from tests.integration.runs import SHORT, run, running
from tests.integration.servers import GENERATE_ROUTE, start_server


def test_a_sleeping_server_frees_its_cache_refuses_requests_and_wakes_as_it_was(tiny_model):
    with start_server(tiny_model, dtype="float32") as server:
        request = {"prompt": list(range(10, 90)), "max_tokens": 20, "seed": 1, "top_p": 0.9, "ignore_eos": True}
        before, engine = server.generate(**request), psutil.Process(server.process.pid).children()[-1]
        assert httpx.post(server.url + SLEEP_ROUTE, trust_env=False).status_code == 401
        for wake in (
            lambda: server.http.delete(SLEEP_ROUTE),
            lambda: server.http.post(WEIGHTS_ROUTE, json={"version": 0}),
        ):
            server.post([10], n=200, max_tokens=100, ignore_eos=True).raise_for_status()  # about 30 MB of cache
            awake = engine.memory_info().rss
            server.http.post(SLEEP_ROUTE).raise_for_status()
            assert engine.memory_info().rss < awake - 2**24 and server.post(**request).status_code == 503
            wake().raise_for_status()
            assert server.generate(**request) == before


def test_server_and_trainer_take_turns_through_a_kill_in_each_phase(tmp_path):
    port, folder = usable_port("127.0.0.1", None), RunFolder(tmp_path / "run")
    arguments = [*SHORT, "--deployment.take-turns", "--inference.port", port, "--trainer.offload-optimizer"]
    arguments += ["--max-steps", 9, "--ckpt.interval", 1, "--orchestrator.eval.interval", 3]
    arguments += ["--orchestrator.batch-size", 32, "--trainer.optim.lr", 1e-4]

    def in_the_trainers_turn(launch):
        """Freeze the trainer between a batch and its weights."""
        trainer = launch.part("trainer")
        while True:
            trainer.suspend()
            launch.wait_for(lambda: trainer.status() == psutil.STATUS_STOPPED)
            if not folder.broadcast(step := steps_in(folder.batches)[-1]).exists():
                return trainer, step
            trainer.resume()
            time.sleep(0.01)

    with running("rl", arguments, tmp_path) as first:
        first.wait_for_step(1)
        trainer, step = in_the_trainers_turn(first)
        request = {"token_ids": [10], "sampling_params": {"max_tokens": 1}}
        assert httpx.post(f"http://127.0.0.1:{port}{GENERATE_ROUTE}", json=request, trust_env=False).status_code == 503
        first.part("inference").kill()
        first.wait_for(lambda: "Restarting it" in first.output)
        time.sleep(1)
        assert first.part("inference") is None, "it would take the trainer's memory"
        trainer.resume()

        first.wait_for_step(step + 1)
        trainer, step = in_the_trainers_turn(first)
        (server := first.part("inference")).suspend()
        trainer.resume()
        first.wait_for(folder.broadcast(step).exists)
        server.kill()  # in its own turn
        first.wait_for_step(step + 1)
        in_the_trainers_turn(first)[0].kill()
        assert first.process.wait(60) == 1

    metrics = run("rl", [*arguments, "--resume"], tmp_path).metrics
    assert [line["step"] for line in metrics] == list(range(1, 10))
    assert all(line["train/staleness/max"] == 0 and line["mismatch_kl/all/mean"] < 1e-6 for line in metrics)
    assert [line["step"] for line in metrics if "eval/reward/mean" in line] == [3, 6, 9]

    folder.report(9, "eval").unlink()  # as if it had been stopped during its last eval
    write_record(folder.marker, replace(read_record(folder.marker, RunInfo), finished_step=None))
    run("rl", [*arguments, "--resume"], tmp_path)
    assert folder.report(9, "eval").exists()
