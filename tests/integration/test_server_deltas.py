"""A real server that gets deltas: in place, after a gap, afresh, and when they are wrong."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from prime_rl import Sampler, Trainer
from prime_rl.files.crc import file_checksum
from prime_rl.transport.weights import DELTA_FILE, DELTA_INFO_FILE, is_delta
from prime_rl.transport.wire import TOKEN_VARIABLE, WEIGHTS_ROUTE
from tests.delta_cases import nudge, publish_steps
from tests.integration.reference import served_logprobs
from tests.integration.servers import start_server

PROMPT = list(range(20, 60))


@pytest.fixture(scope="module")
def server(tiny_model):
    with start_server(tiny_model) as server:
        yield server


@pytest.fixture
def chain(server, tiny_model, tmp_path):
    publish_steps(Trainer(tiny_model, dtype="bfloat16"), folder := server.weights_dir / tmp_path.name, [1, 2, 3, 4])
    return folder


def answer(server):
    choice = server.generate(PROMPT, max_tokens=8, seed=0, logprobs=0, ignore_eos=True)
    return choice["token_ids"], served_logprobs(choice).tolist()


def load(server, folder):
    status = server.update_weights(int(folder.name[-1]), folder).raise_for_status().json()
    assert (status["unproven"], status["no_deltas"]) == (None, None)
    return answer(server)


def test_deltas_give_the_very_answers_of_whole_weights_however_the_server_comes_to_them(server, chain):
    expected = {step: load(server, chain / f"whole_{step}") for step in (1, 2, 3, 4)}
    assert len(set(map(str, expected.values()))) == 4
    for step in (3, 2):  # as for an eval that is redone
        assert load(server, chain / f"step_{step}") == expected[step]
    server.http.post(WEIGHTS_ROUTE, json={"version": 0}).raise_for_status()  # as after a restart
    assert load(server, chain / "step_4") == expected[4]

    load(server, chain / "step_1")
    shutil.rmtree(chain / "step_1")  # so these can only be applied in place
    assert load(server, chain / "step_2") == expected[2]
    assert load(server, chain / "step_4") == expected[4]  # it has missed one
    assert load(server, chain / "whole_1") == expected[1]


def test_a_damaged_delta_is_refused_and_the_old_weights_serve_on(server, chain):
    before = load(server, chain / "step_2")
    file = chain / "step_3" / DELTA_FILE
    file.write_bytes(file.read_bytes()[:-9])
    refused = server.update_weights(3, chain / "step_3")
    assert refused.status_code == 400 and "is missing or damaged" in refused.text
    assert (server.status().policy_version, answer(server)) == (2, before)


def test_a_chain_may_not_lead_out_of_the_servers_folder(server, chain, tmp_path):
    (chain / "step_1").rename(outside := chain.with_name("moved"))
    (chain / "step_1").symlink_to(shutil.move(outside, tmp_path))
    server.http.post(WEIGHTS_ROUTE, json={"version": 0}).raise_for_status()
    assert "is outside the folder" in server.update_weights(2, chain / "step_2").text


@pytest.mark.parametrize("keep_cache", [False, True])
def test_a_request_in_flight_computes_its_cache_again_unless_it_may_keep_it(server, chain, keep_cache):
    load(server, chain / "step_1")
    before = server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.generate, PROMPT, max_tokens=900, ignore_eos=True)
        server.wait_for_metric("vllm:num_requests_running", 1)
        update = {"version": 2, "path": str(chain / "step_2"), "keep_cache": keep_cache}
        server.http.post(WEIGHTS_ROUTE, json=update).raise_for_status()
    assert [span["version"] for span in reply.result()["weight_versions"]] == ["1", "2"]
    assert server.metric("vllm:num_preemptions_total") - before == (not keep_cache)


def test_a_sampler_sends_deltas_and_keeps_only_their_chain(server, tiny_model):
    trainer, kept = Trainer(tiny_model, dtype="bfloat16"), []
    with (
        mock.patch.dict(os.environ, {TOKEN_VARIABLE: server.token}),
        Sampler(tiny_model, base_url=server.url, output_dir=server.weights_dir) as sampler,
    ):
        for seed, share in enumerate([0.01, 0.01, 0.01, 0.5]):
            nudge(trainer.policy, seed, share)
            sampler.update_weights(trainer)
            kept.append([is_delta(folder) for folder in sorted(server.weights_dir.glob("sampler-*/*"))])
    assert kept == [[False], [False, True], [False, True, True], [False]]


def test_a_delta_with_wrong_changes_is_never_served(server, chain):
    load(server, chain / "step_1")
    shutil.copy(chain / "step_3" / DELTA_FILE, chain / "step_2")
    info = json.loads((chain / "step_2" / DELTA_INFO_FILE).read_text())
    crc = file_checksum(chain / "step_2" / DELTA_FILE)
    (chain / "step_2" / DELTA_INFO_FILE).write_text(json.dumps(info | {"crc": crc}))
    failed = server.update_weights(2, chain / "step_2")
    assert failed.status_code == 500 and "don't add up to the trained" in failed.text
    assert server.post(PROMPT, max_tokens=1).status_code == 409
    assert "a delta would have left" in server.status().no_deltas
    load(server, chain / "whole_2")
