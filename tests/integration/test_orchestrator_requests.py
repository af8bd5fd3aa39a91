"""Single requests, through a client to a real server."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoTokenizer

from prime_rl.errors import UserError
from prime_rl.orchestrator.client.client import Affinity
from prime_rl.transport.wire import CLAIM_ROUTE, REPLICA_HEADER, STATUS_ROUTE
from tests.integration.clients import client_of
from tests.integration.orchestrating import REQUEST, proxy


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_ends_with_the_token_that_completes_a_stop_string(tiny_server, stream):
    decode = AutoTokenizer.from_pretrained(tiny_server.model).decode

    async def check():
        async with client_of(tiny_server, stream=stream) as client:
            whole = await client.generate(REQUEST, Affinity())
            tokens = whole.token_ids.tolist()
            assert len(tokens) > 12
            for end in range(3, len(tokens)):
                stop = decode(tokens[end - 3 : end])
                cut = await client.generate(replace(REQUEST, name=str(end), stop=("never said", stop)), Affinity())
                assert (cut.token_ids.tolist(), cut.cut_short, cut.policy_version) == (tokens[:end], False, 0)
                assert cut.masks.to_lists() == whole.masks.to_lists()[:end]
                np.testing.assert_allclose(cut.logprobs, whole.logprobs[:end], atol=1e-5)

    asyncio.run(check())


@pytest.mark.parametrize(("replicas", "expected"), [(1, {None}), (3, {"0", "1", "2"})])
def test_a_group_keeps_to_one_replica_and_groups_share_them_out(tiny_server, replicas, expected):
    def claim_to_have(route, request, reply):  # a CPU server has one
        if route in (STATUS_ROUTE, CLAIM_ROUTE):
            return json.dumps(json.loads(reply) | {"replicas": replicas}).encode()

    async def send(url):
        async with client_of(tiny_server, url=url) as client:
            groups = [Affinity() for _ in range(3)]
            requests = [replace(REQUEST, name=str(number), max_tokens=1) for number in range(9)]
            await asyncio.gather(*(client.generate(each, groups[int(each.name) // 3]) for each in requests))

    with proxy(tiny_server, claim_to_have) as between:
        asyncio.run(send(between.url))
    places = {(int(sent["request_id"]) // 3, at) for sent, at in zip(between.requests, between.replicas, strict=True)}
    assert len(places) == 3
    assert {replica for _, replica in places} == expected


def test_vllm_reads_the_replica_header_and_has_as_many_as_the_status_says(tiny_server):
    replicas = tiny_server.status().replicas
    last, beyond = (tiny_server.post([4], headers={REPLICA_HEADER: str(at)}) for at in (replicas - 1, replicas))
    assert (last.status_code, beyond.status_code) == (200, 400)


def test_held_and_packed_tokens_are_those_of_a_plain_request_and_their_masks_stay_encoded(tiny_server):
    def plain(request):
        for key in ("logprobs", "hold_s"):
            del request["sampling_params"]["extra_args"][key]

    async def send(url):
        async with client_of(tiny_server, url=url) as client:
            gaps = tiny_server.metric("vllm:inter_token_latency_seconds_count")
            completion = await client.generate(REQUEST, Affinity())
            metrics = await client.take_metrics()
            mean_s = metrics["inference/agg/request_decode_time_seconds"] / (len(completion.token_ids) - 1)
            assert metrics["inference/agg/inter_token_latency_seconds"] == pytest.approx(mean_s)
            return completion, tiny_server.metric("vllm:inter_token_latency_seconds_count") - gaps

    ours, our_gaps = asyncio.run(send(tiny_server.url))
    with proxy(tiny_server, rewrite=plain) as between:
        theirs, their_gaps = asyncio.run(send(between.url))
    assert our_gaps < their_gaps == len(theirs.token_ids) - 1
    assert "_decoded" not in vars(ours.masks) and "sections" in vars(ours.masks)
    assert (ours.token_ids.tolist(), ours.masks) == (theirs.token_ids.tolist(), theirs.masks)
    np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-5)


def test_without_stop_strings_the_server_makes_no_text():
    assert json.loads(REQUEST.body("salt", stream=False))["sampling_params"]["detokenize"] is False


def test_a_run_with_no_token_samples_from_a_server_unless_another_has_claimed_it(tiny_server):
    async def sample():
        async with client_of(replace(tiny_server, token="")) as client:
            return await client.generate(REQUEST, Affinity())

    async def beside_another():
        async with client_of(tiny_server, run_id="first"):
            with pytest.RaisesGroup(pytest.RaisesExc(UserError, match="in use by run first"), flatten_subgroups=True):
                await sample()

    asyncio.run(beside_another())
    assert asyncio.run(sample()).policy_version == 0


def test_a_run_that_only_waits_for_its_trainer_keeps_its_server(tiny_server):
    async def check():
        async with client_of(tiny_server, run_id="first") as first:
            with pytest.RaisesGroup(pytest.RaisesExc(UserError, match="in use by run first"), flatten_subgroups=True):
                async with client_of(tiny_server, run_id="second"):
                    pass
            assert (await first.generate(REQUEST, Affinity())).policy_version == 0

    asyncio.run(check())
