"""The two baselines, `stock` and `bitset`, from a real server to a batch."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.transport.wire import TOKEN_VARIABLE
from tests.integration.orchestrating import Reference, play, rollouts, settings
from tests.integration.servers import GENERATE_ROUTE, start_server
from tests.integration.test_teacher_server import rollout, score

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
    for each in stock + bitset:
        reference.assert_replays(each)


def test_all_three_paths_give_the_same_first_mask(servers, tiny_server):
    sampling = {"top_p": 0.5, "top_k": 40, "max_tokens": 1}
    masks = [each.generate([4, 50, 51], **sampling)["sampling_mask"] for each in (tiny_server, *servers.values())]
    assert masks[0] == masks[1] == masks[2] and 1 < len(masks[0][0]) < 40


def test_vllms_cpu_sampler_keeps_as_many_tokens_as_ours(servers, tiny_server):
    sampling = {"top_p": 0.001, "top_k": 40, "max_tokens": 1, "extra_args": {"min_tokens_to_keep": 3}}
    masks = [each.generate([4, 50, 51], **sampling)["sampling_mask"] for each in (tiny_server, servers["bitset"])]
    assert masks[0] == masks[1] and len(masks[0][0]) == 3


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [("stock", "mask_logprobs", True), ("bitset", "mask_logprobs", True), ("stock", "min_tokens_to_keep", 2)],
)
def test_a_baseline_refuses_what_it_would_ignore(servers, path, name, value):
    response = servers[path].post([4], top_k=5, extra_args={name: value})
    assert response.status_code == 400 and f"needs the patch {name}" in response.text


def test_a_stock_server_is_refused_for_masks_with_no_bound(servers, tmp_path):
    with pytest.raises(UserError, match="lacks the patch per_request_masks"):
        play(servers["stock"], tmp_path, settings(sampling={"top_p": 0.9, "top_k": -1}))


def test_an_unpatched_server_can_be_a_teacher_given_its_key(servers, tiny_server, tiny_model, monkeypatch):
    stock, tokenizer, given = servers["stock"], load_tokenizer(ModelConfig(name=str(tiny_model))), [rollout([3, 30])]
    monkeypatch.setenv(TOKEN_VARIABLE, stock.token)  # the run's own token is never sent to a teacher
    with pytest.raises(UserError, match="api_key_var"):
        score(stock.url, tokenizer)
    monkeypatch.setenv("TEACHER_KEY", stock.token)
    (theirs,), (ours,) = (
        score(stock.url, tokenizer, given, api_key_var="TEACHER_KEY"),
        score(tiny_server.url, tokenizer, given),
    )
    assert theirs.fields["teacher_logprobs"] == pytest.approx(ours.fields["teacher_logprobs"], abs=1e-4)


def test_off_loopback_only_the_health_check_needs_no_token(servers):
    with httpx.Client(base_url=servers["bitset"].url, trust_env=False) as anonymous:
        assert anonymous.get("/health").status_code == 200
        assert {anonymous.get(route).status_code for route in ("/metrics", "/prime/status", "/v1/models")} == {401}
        assert anonymous.post(GENERATE_ROUTE, json={"token_ids": [4]}).status_code == 401
