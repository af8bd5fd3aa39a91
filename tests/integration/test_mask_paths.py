"""The two baselines, `stock` and `bitset`, from a real server to a batch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from prime_rl.errors import UserError
from tests.integration.orchestrating import Reference, play, rollouts, settings
from tests.integration.servers import GENERATE_ROUTE, start_server

# A short way to write 127.0.0.1 that the server does not take for loopback, so that it guards its routes.
UNTRUSTED_HOST = "127.1"


@pytest.fixture(scope="module")
def servers(tiny_model):
    with ExitStack() as stack, ThreadPoolExecutor() as threads:

        def start(path):
            return stack.enter_context(start_server(tiny_model, dtype="float32", mask_path=path, host=UNTRUSTED_HOST))

        yield dict(zip(("stock", "bitset"), threads.map(start, ("stock", "bitset")), strict=True))


@pytest.mark.parametrize("stream", [False, True])
def test_both_baselines_give_the_same_batch_and_it_replays(servers, tiny_model, tmp_path, stream):
    config, reference = settings(client={"stream": stream}), Reference(tiny_model)
    stock, bitset = (rollouts(play(server, tmp_path / path, config)) for path, server in servers.items())
    assert [(r.token_ids.tolist(), r.masks) for r in stock] == [(r.token_ids.tolist(), r.masks) for r in bitset]
    for rollout in stock + bitset:
        reference.assert_replays(rollout)


def test_all_three_paths_give_the_same_first_mask(servers, tiny_server):
    sampling = {"top_p": 0.5, "top_k": 40, "max_tokens": 1}
    masks = [each.generate([4, 50, 51], **sampling)["sampling_mask"] for each in (tiny_server, *servers.values())]
    assert masks[0] == masks[1] == masks[2] and 1 < len(masks[0][0]) < 40


def test_a_stock_server_is_refused_for_masks_with_no_bound(servers, tmp_path):
    with pytest.raises(UserError, match="lacks the patch per_request_masks"):
        play(servers["stock"], tmp_path, settings(sampling={"top_p": 0.9, "top_k": -1}))


def test_off_loopback_only_the_health_check_needs_no_token(servers):
    with httpx.Client(base_url=servers["bitset"].url, trust_env=False) as anonymous:
        assert anonymous.get("/health").status_code == 200
        assert {anonymous.get(route).status_code for route in ("/metrics", "/prime/status", "/v1/models")} == {401}
        assert anonymous.post(GENERATE_ROUTE, json={"token_ids": [4]}).status_code == 401
