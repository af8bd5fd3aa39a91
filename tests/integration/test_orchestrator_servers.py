"""Weights, resumes and losses, on two real servers of this module's own. The last tests kill them."""

import asyncio
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest

from prime_rl.configs.shared import RandomModelConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.client.client import Affinity, Weights
from prime_rl.orchestrator.client.generation import Request
from prime_rl.rollouts.batch import read_batch, write_batch
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import read_report, write_report
from prime_rl.tiny_model import save_random_model
from prime_rl.transport.wire import CLAIM_ROUTE, WEIGHTS_ROUTE
from tests.integration.clients import client_of
from tests.integration.orchestrating import (
    REQUEST,
    SAMPLING,
    Reference,
    Unfinished,
    metrics,
    play,
    probe,
    prompt_of,
    proxy,
    rollouts,
    settings,
)
from tests.integration.runs import survivors
from tests.integration.servers import GENERATE_ROUTE, start_server

VERSIONS = range(1, 6)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A folder with unrelated weights for each policy version, so that a logprob shows which of them gave it."""
    root = tmp_path_factory.mktemp("runs")
    for version in VERSIONS:
        save_random_model(RandomModelConfig(), root / f"version_{version}", seed=version)
    return root


@pytest.fixture(scope="module")
def start(tiny_model, weights):
    with ExitStack() as stack:
        options = {"dtype": "float32", "weights_dir": weights, "token": "of-the-run"}
        yield lambda **config: stack.enter_context(start_server(tiny_model, **options, **config))


@pytest.fixture(scope="module")
def servers(start):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda _: start(), range(2)))


@pytest.fixture
def folder(weights, request):
    """A run folder in which the trainer has already published every version."""
    folder = RunFolder(weights / request.node.name)
    folder.broadcasts.mkdir(parents=True)
    for version in VERSIONS:
        folder.broadcast(version).symlink_to(weights / f"version_{version}")
    return folder


def assert_sampled_from(folder, step, version):
    reference = Reference(folder.broadcast(version))
    for rollout in rollouts(folder, step):
        assert rollout.policy_version == version
        reference.assert_replays(rollout)


def test_both_servers_follow_the_trainer_and_each_group_stays_on_one(servers, folder):
    # One prompt all along: what it left in the prefix cache under older weights would spoil the logprobs.
    config = settings(probe("the same prompt, long enough to fill several blocks of the cache"))
    with proxy(servers[0]) as one, proxy(servers[1]) as other:
        play(servers[0], folder.path, config, solo=False, max_steps=5, servers=[one.url, other.url])
    for step in (3, 4, 5):
        assert_sampled_from(folder, step, version=step - 2)
    assert [metrics(folder, step)["train/staleness/max"] for step in VERSIONS] == [0, 1, 1, 1, 1]
    assert [server.status().policy_version for server in servers] == [5, 5]
    assert [metrics(folder, step)["inference/unproven_servers"] for step in (2, 5)] == [0, 2]  # these have no checksums
    groups = [{sent["request_id"].split("-")[1] for sent in between.requests} for between in (one, other)]
    assert all(groups) and not groups[0] & groups[1]
    assert len({sent["cache_salt"] for sent in one.requests + other.requests}) == 4


def test_a_resumed_run_has_its_weights_first_and_goes_on_in_the_data(servers, folder, tiny_server, tmp_path):
    unbroken = play(tiny_server, tmp_path, settings(), max_steps=3)
    position = read_batch(unbroken.batch(2)).data_position
    play(servers[0], folder.path, settings(), solo=False, max_steps=3, start_step=2, data_position=position)
    assert not folder.batch(2).exists()
    assert_sampled_from(folder, step=3, version=2)
    assert list(map(prompt_of, rollouts(folder, 3))) == list(map(prompt_of, rollouts(unbroken, 3)))


def test_a_run_from_the_start_gets_the_starting_weights_back_on_a_used_server(servers, folder, tiny_model):
    assert servers[0].update_weights(3, folder.broadcast(3)).is_success
    play(servers[0], folder.path, settings(), max_steps=1)
    reference = Reference(tiny_model)
    for rollout in rollouts(folder):
        reference.assert_replays(rollout)


def test_each_eval_runs_on_the_weights_of_its_own_step(servers, folder):
    served = {}

    def note(route, request, reply):
        if route == GENERATE_ROUTE and request["sampling_params"]["temperature"] == 0:
            spans = json.loads(reply)["choices"][0]["weight_versions"]
            served.setdefault(request["cache_salt"][-1], set()).update(span["version"] for span in spans)

    config = settings(
        eval={"interval": 2, "num_examples": 2, "sampling": {"temperature": 0, "max_completion_tokens": 3}}
    )
    with proxy(servers[0], note) as between:
        play(servers[0], folder.path, config, solo=False, start_step=2, max_steps=5, servers=[between.url])
    assert served == {"2": {"2"}, "4": {"4"}, "5": {"5"}}
    assert [step for step in range(6) if read_report(folder, step, "eval")] == [2, 4, 5]


def test_an_eval_source_keeps_its_own_interval_and_size(servers, folder):
    sources = [probe(*"abc", name="shared"), probe(*"def", name="own", interval=3, num_examples=1)]
    evals = {"interval": 4, "num_examples": 2, "sampling": SAMPLING, "source": sources}
    play(servers[0], folder.path, settings(eval=evals), solo=False, start_step=3, max_steps=5)
    reports = {step: read_report(folder, step, "eval") for step in (3, 4, 5)}
    scored = {step: {each.source: len(each.rewards) for each in report.scores} for step, report in reports.items()}
    assert scored == {3: {"own": 1}, 4: {"shared": 2}, 5: {"shared": 2, "own": 1}}


def test_a_straggler_goes_into_a_later_step_or_is_cancelled_when_stale(servers, folder):
    def hang(route, request, reply):
        return Unfinished(b": wait\n\n") if request.get("request_id", "").startswith("probe-0-") else None

    config = settings(async_level=0, max_off_policy_steps=1, concurrency={"spare_groups": 2}, client={"stream": True})
    with proxy(servers[0], hang) as between:
        play(servers[0], folder.path, config, solo=False, start_step=1, max_steps=5, servers=[between.url])
        assert between.abandoned >= 4
    batches = [read_batch(folder.batch(step)) for step in (2, 3, 4, 5)]
    assert [metrics(folder, step)["train/dropped/stale"] for step in (2, 3, 4)] == [0, 0, 4]
    assert {batch.staleness(rollout) for batch in batches for rollout in batch.rollouts} == {0, 1}
    assert all(rollout.group != 0 for batch in batches for rollout in batch.rollouts)


def resume(server, folder, config, after, max_steps, **fields):
    position = read_batch(folder.batch(after)).data_position
    return play(server, folder.path, config, start_step=after, max_steps=max_steps, data_position=position, **fields)


def taken(folder, steps):
    return [group.number for step in steps for group in read_report(folder, step, "orchestrator").groups]


def test_a_resume_with_spare_groups_takes_each_group_once(servers, folder):
    def hang(route, request, reply):
        return Unfinished(b": wait\n\n") if request.get("request_id", "").startswith("probe-0-") else None

    config = settings(concurrency={"spare_groups": 1})
    with proxy(servers[0], hang) as between:
        play(servers[0], folder.path, config, start_step=1, max_steps=3, servers=[between.url])
    assert read_batch(folder.batch(3)).data_position == {"probe": 0}
    resume(servers[0], folder, settings(), after=3, max_steps=5)
    assert taken(folder, (2, 3, 4, 5)) == [1, 2, 3, 4, 0, 5, 6, 7]


CONTINUOUS = {"mode": "continuous", "max_inflight": 12}


def test_the_continuous_mode_plays_through_updates_and_evals_and_resumes_with_no_group_lost(servers, folder):
    evaluated, keeps_cache = {}, []

    def tamper(route, request, reply):
        if route == WEIGHTS_ROUTE:
            keeps_cache.append(request["keep_cache"])
        if route == GENERATE_ROUTE and request["request_id"].startswith("probe-eval"):
            (span,) = json.loads(reply)["choices"][0]["weight_versions"]
            evaluated[request["cache_salt"][-1]] = span["version"]
        return Unfinished(b": wait\n\n") if request.get("request_id", "").startswith("probe-0-") else None

    def stop_after_step_3(path, batch):
        write_batch(path, batch)
        if batch.step == 3:
            raise UserError("stopped")

    evals = {"interval": 1, "num_examples": 2, "sampling": {"max_completion_tokens": 3}}
    config = settings(async_level=0, max_off_policy_steps=2, concurrency=CONTINUOUS, eval=evals)
    with proxy(servers[0], tamper) as between:
        stopping = mock.patch("prime_rl.orchestrator.loop.write_batch", stop_after_step_3)
        with stopping, pytest.raises(UserError, match="stopped"):
            play(servers[0], folder.path, config, solo=False, start_step=1, max_steps=5, servers=[between.url])
        assert 0 not in taken(folder, (2, 3)) and metrics(folder, 3)["train/ahead"] >= 4
        between.tamper = lambda route, request, reply: tamper(route, request, reply) and None
        resume(servers[0], folder, config, after=3, max_steps=5, solo=False, servers=[between.url])
    assert sorted(taken(folder, (2, 3, 4, 5))) == list(range(8))
    assert evaluated == {version: version for version in "012345"}
    assert keeps_cache[-4:] == [False, True, True, True]  # a launch's first update empties the cache
    batches = [read_batch(folder.batch(step)) for step in (2, 3, 4, 5)]
    assert {batch.staleness(rollout) for batch in batches for rollout in batch.rollouts} <= {0, 1}
    assert len({prompt_of(rollout) for batch in batches for rollout in batch.rollouts}) == 8
    for batch in batches:
        written = [each.group for each in read_transcripts(folder.transcript(batch.step))]
        assert written == [rollout.group for rollout in batch.rollouts] and len(written) == 8


def test_a_server_that_takes_no_deltas_has_the_trainer_asked_for_whole_weights(servers, folder):
    def tamper(route, request, reply):
        return reply.replace(b'"no_deltas":null', b'"no_deltas":"it rounds its weights"')

    play(servers[0], folder.path, settings(), max_steps=1)
    assert not folder.no_deltas.exists()
    with proxy(servers[0], tamper) as between:
        play(servers[0], folder.path, settings(), max_steps=1, servers=[between.url])
    assert folder.no_deltas.read_text() == "it rounds its weights"


def test_an_eval_that_the_checkpoint_has_overtaken_is_redone_on_its_own_weights(servers, folder):
    sampled_by = []

    def note(route, request, reply):
        if route == GENERATE_ROUTE and request["sampling_params"]["temperature"] == 0:
            sampled_by.extend(span["version"] for span in json.loads(reply)["choices"][0]["weight_versions"])

    config = settings(
        eval={"interval": 2, "num_examples": 1, "sampling": {"temperature": 0, "max_completion_tokens": 3}}
    )
    with proxy(servers[0], note) as between:
        play(servers[0], folder.path, config, start_step=3, max_steps=4, servers=[between.url])
    assert sampled_by == ["2"] and read_report(folder, 2, "eval")
    assert_sampled_from(folder, step=4, version=3)


def test_refills_and_difficulty_pools_go_on_after_a_resume_as_if_unbroken(servers, folder):
    def tokens(steps):
        return [rollout.token_ids.tolist() for step in steps for rollout in rollouts(folder, step)]

    pools = {"hard": {"threshold": 0.1, "weight": 0}, "rest": {"threshold": 1, "weight": 1}}
    source = probe(*["flat"] * 4, *"abcd", curriculum={"sampler": {"type": "difficulty_pool", "pools": pools}})
    config = settings(source, refill=True)
    write_report(folder, 1, "orchestrator", {})
    play(servers[0], folder.path, config, start_step=1, max_steps=7)
    assert all(len(rollouts(folder, step)) == 8 for step in range(2, 8))
    assert all(rollout.advantage for step in range(2, 8) for rollout in rollouts(folder, step))
    played = [metrics(folder, step)["train/rollouts"] for step in range(2, 8)]
    assert sum(played[:3]) >= 3 * 8 + 4 * 4 and played[3:] == [8] * 3  # the flat tasks are soon played no more
    assert metrics(folder, 7)["train/probe/pools/hard"] == 0.5

    unbroken = tokens((5, 6, 7))
    folder.broadcast(4).unlink()
    folder.broadcast(4).symlink_to(folder.broadcast(1).resolve())
    resume(servers[0], folder, config, after=4, max_steps=7)
    assert tokens((5, 6, 7)) == unbroken

    folder.report(2, "orchestrator").unlink()
    with pytest.raises(UserError, match="curriculum is rebuilt"):
        resume(servers[0], folder, config, after=4, max_steps=7)


class Endless(Request):
    def body(self, cache_salt, stream):
        body = json.loads(super().body(cache_salt, stream))
        body["sampling_params"] |= {"ignore_eos": True, "max_tokens": 500}
        return json.dumps(body).encode()


def published(folder, version, timeout_s=None):
    return Weights(version, folder.broadcast(version), folder.path, timeout_s)


async def begin(server, client):
    """A request that is in flight by the time this returns."""
    reply = asyncio.create_task(client.generate(Endless(**vars(REQUEST)), Affinity()))
    await asyncio.to_thread(server.wait_for_metric, "vllm:num_requests_running", 1)
    return reply


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_has_the_oldest_version_that_sampled_it(servers, folder, stream):
    async def check():
        async with client_of(servers[0], published(folder, 3), stream=stream) as client:
            across = await begin(servers[0], client)
            # Backwards, so that the version served when it was sent is the wrong answer.
            await client.update_weights(published(folder, 2))
            assert (await across).policy_version == 2
            await client.update_weights(published(folder, 4))
            assert (await client.generate(REQUEST, Affinity())).policy_version == 4

    asyncio.run(check())


def test_of_two_runs_started_together_one_is_refused_and_the_other_is_unharmed(servers, folder):
    async def run(name, version):
        async with client_of(servers[0], published(folder, version), run_id=name) as client:
            while not any(each.done() for each in runs):
                assert (await client.generate(REQUEST, Affinity())).policy_version == version
            assert servers[0].update_weights(5, folder.broadcast(5)).status_code == 423
            assert (await client.generate(REQUEST, Affinity())).policy_version == version
            return name

    async def both():
        runs.extend(asyncio.create_task(run(*each)) for each in (("one", 1), ("other", 2)))
        return await asyncio.gather(*runs, return_exceptions=True)

    runs = []
    winner, refused = sorted(asyncio.run(both()), key=lambda outcome: isinstance(outcome, Exception))
    assert pytest.RaisesGroup(UserError, flatten_subgroups=True).matches(refused)
    assert f"in use by run {winner}," in repr(refused)
    assert servers[0].status().claimed_by is None
    assert servers[0].update_weights(5, folder.broadcast(5)).is_success


@pytest.mark.parametrize("stream", [False, True])
def test_a_resume_takes_the_server_and_the_earlier_start_gets_nothing_from_its_weights(servers, folder, stream):
    async def earlier():
        with mock.patch("prime_rl.orchestrator.client.roster.RENEW_S", 600):  # so that only its request can tell
            async with client_of(servers[0], published(folder, 1), stream=stream) as client:
                reply = await begin(servers[0], client)
                async with client_of(servers[0], published(folder, 1)) as resumed:
                    await asyncio.wait([reply])
                    assert (await resumed.generate(REQUEST, Affinity())).policy_version == 1
                with pytest.raises(UserError, match="has lost its claim on the server: another start of run"):
                    reply.result()

    asyncio.run(earlier())


def test_a_run_waits_out_the_lease_of_one_that_crashed(servers, folder):
    claim = {"run": "crashed", "holder": "gone", "lease_s": 1}
    assert servers[0].http.post(CLAIM_ROUTE, json=claim).json()["claimed_by"] == "crashed"

    async def check():
        async with client_of(servers[0], published(folder, 1), run_id="next"):
            assert servers[0].status().claimed_by == "next"

    asyncio.run(check())
    assert "run next has taken it over" in servers[0].http.post(CLAIM_ROUTE, json=claim).text


@pytest.mark.parametrize("first", [True, False], ids=["as it joins", "later"])
def test_a_weight_update_has_a_time_limit_of_its_own(servers, folder, first):
    def hang(route, request, reply):
        return Unfinished(b" ") if route == WEIGHTS_ROUTE and request["version"] == 2 else None

    async def check(url):
        async with client_of(servers[0], published(folder, 2 if first else 1, 2), url=url, timeout_s=1) as client:
            await client.update_weights(published(folder, 2, 2))

    stuck = pytest.RaisesExc(UserError, match="Waited 2 s .* to load policy version 2.*`weight_broadcast.timeout`")
    with proxy(servers[0], hang) as between, pytest.RaisesGroup(stuck, flatten_subgroups=True):
        asyncio.run(check(between.url))


def test_a_frozen_server_ends_the_run_with_who_waits_for_what(servers, folder):
    engine = psutil.Process(servers[0].process.pid).children(recursive=True)

    def freeze(route, request, reply):
        if route == GENERATE_ROUTE:
            for process in engine:
                process.suspend()

    try:
        with proxy(servers[0], freeze) as between, pytest.raises(UserError) as failure:
            config = settings(client={"timeout_s": 2}, concurrency={"max_inflight": 1})
            play(servers[0], folder.path, config, start_step=1, max_steps=2, servers=[between.url])
    finally:
        for process in engine:
            process.resume()
    assert f"Waited 2 s for the server at {between.url} to get on with 1 requests" in str(failure.value)


def kill_at_work(server):
    for _ in range(2000):
        if re.search(r"num_requests_running\{.*\} [1-9]", server.http.get("/metrics").text):
            break
        time.sleep(0.02)
    os.killpg(server.process.pid, signal.SIGKILL)


LONG = {"top_p": 0.9, "max_completion_tokens": 80}


def test_the_run_goes_on_when_one_of_two_servers_dies(servers, folder):
    with ThreadPoolExecutor() as threads:
        threads.submit(kill_at_work, servers[1])
        urls = [server.url for server in servers]
        config = settings(sampling=LONG, concurrency=CONTINUOUS)  # the next test loses one in the repeatable mode
        play(servers[0], folder.path, config, start_step=1, max_steps=4, servers=urls)
    assert sorted(taken(folder, (2, 3, 4))) == list(range(6))
    assert [len(rollouts(folder, step)) for step in (2, 3, 4)] == [8, 8, 8]
    assert sum(metrics(folder, step)["inference/retries/server_lost"] for step in (2, 3, 4)) > 0
    assert metrics(folder, 4)["inference/servers"] == 1


def test_a_restarted_server_gets_the_current_weights_and_its_rollouts_are_redone(servers, start, folder):
    def restart():
        processes = [server := psutil.Process(servers[0].process.pid), *server.children()]
        kill_at_work(servers[0])
        assert not survivors(processes, timeout_s=30)  # they hold the port until they are gone
        again = start(port=servers[0].http.base_url.port)
        while not (status := again.status()).policy_version:
            time.sleep(0.01)
        return status.claimed_by

    with ThreadPoolExecutor() as threads:
        restarted = threads.submit(restart)
        restarted.add_done_callback(lambda future: print(future.exception()))  # or the run's own error hides it
        play(servers[0], folder.path, settings(sampling=LONG), start_step=3, max_steps=5)
        assert restarted.result() == folder.path.name
    for step in (4, 5):
        assert len(rollouts(folder, step)) == 8
        assert_sampled_from(folder, step, version=3)
    assert sum(metrics(folder, step)["inference/retries/server_lost"] for step in (4, 5)) > 0
