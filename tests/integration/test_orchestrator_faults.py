"""Bad replies and bad servers."""

import json
from dataclasses import replace

import pytest

from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.transport.wire import CLAIM_ROUTE, MISSING_MASK, STATUS_ROUTE
from tests.integration.orchestrating import Unfinished, metrics, play, proxy, rollouts, settings
from tests.integration.servers import GENERATE_ROUTE, free_port

VICTIM = "probe-1-2-1"  # the first call of the third rollout of the second group


def spoil(change, hits=lambda name: name == VICTIM):
    def tamper(route, request, reply):
        if route == GENERATE_ROUTE and hits(request["request_id"]):
            parsed = json.loads(reply)
            parsed["choices"][0] |= change(parsed["choices"][0])
            return json.dumps(parsed).encode()

    return tamper


def masks_of(choice):
    return SamplingMasks.from_base64(choice["sampling_mask"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda choice: {"sampling_mask": None}, "0 masks for 6 tokens"),
        (lambda choice: {"sampling_mask": masks_of(choice)[1:].to_base64()}, "5 masks for 6 tokens"),
        (lambda choice: {"sampling_mask": [[token ^ 1] for token in choice["token_ids"]]}, "not in its mask"),
        (lambda choice: {"sampling_mask": choice["sampling_mask"][:-8]}, "damaged"),
        (lambda choice: {"sampling_mask": SamplingMasks.from_lists([[0]] * 6, 128).to_base64()}, "not in its mask"),
        (lambda choice: {"token_ids": [128] * 6}, "not in its mask"),
        (lambda choice: {"logprobs": None}, "0 logprobs for 6 tokens"),
        (lambda choice: {"logprobs": choice["logprobs"][:-4]}, "logprobs can't be read"),
        (lambda choice: {"logprobs": "/" * len(choice["logprobs"])}, "token 0 has no logprob"),
        (lambda choice: {"weight_versions": None}, "no `weight_versions`"),
        (lambda choice: {"weight_versions": [{"version": "default"}]}, "version default, and this run asked for 0"),
        (lambda choice: {"weight_versions": [{"version": "0"}, {"version": "1"}]}, "version 1, and this run asked"),
    ],
)
def test_a_bad_reply_is_named_and_nothing_is_trained(tiny_server, tmp_path, change, complaint):
    with proxy(tiny_server, spoil(change)) as between, pytest.raises(UserError, match=f"{VICTIM} .*{complaint}"):
        play(tiny_server, tmp_path, settings(), servers=[between.url])
    assert not list(tmp_path.glob("rollouts/*"))


def test_a_mask_that_the_server_itself_misses_stops_the_run(tiny_server, tmp_path):
    def tamper(route, request, reply):
        if request.get("request_id") == VICTIM:
            return json.dumps({"error": {"message": f"{MISSING_MASK}: request {VICTIM}", "code": 500}}).encode()

    with proxy(tiny_server, tamper) as between, pytest.raises(UserError, match=VICTIM):
        play(tiny_server, tmp_path, settings(), servers=[between.url])
    assert not list(tmp_path.glob("rollouts/*"))


def aborted(choice):
    return {"finish_reason": "abort", "token_ids": choice["token_ids"][:2]}


def test_an_aborted_request_is_done_again_and_counted(tiny_server, tmp_path):
    with proxy(tiny_server, spoil(aborted)) as between:
        folder = play(tiny_server, tmp_path / "aborted", settings(), servers=[between.url])
    clean = play(tiny_server, tmp_path / "clean", settings())
    assert [r.token_ids.tolist() for r in rollouts(folder)] == [r.token_ids.tolist() for r in rollouts(clean)]
    assert metrics(folder)["inference/retries/interrupted"] == 1


def test_a_request_that_is_always_aborted_is_dropped(tiny_server, tmp_path):
    with proxy(tiny_server, spoil(aborted, lambda name: name.startswith(VICTIM))) as between:
        folder = play(tiny_server, tmp_path, settings(), servers=[between.url])
    assert len(rollouts(folder)) == 7
    assert metrics(folder)["train/dropped/error"] == 1


@pytest.mark.parametrize("kind", [Unfinished, bytes], ids=["stalls", "ends"])
def test_a_stream_that_breaks_off_is_done_again(tiny_server, tmp_path, kind):
    def tamper(route, request, reply):
        if request.get("request_id") == VICTIM:
            return kind(reply.split(b"\n\n")[0].replace(b'"length"', b"null") + b"\n\n")

    with proxy(tiny_server, tamper) as between:
        folder = play(
            tiny_server, tmp_path, settings(client={"stream": True, "stall_timeout_s": 0.5}), servers=[between.url]
        )
    assert [len(rollout.logprobs) for rollout in rollouts(folder)][6] == 6
    assert metrics(folder)["inference/retries/interrupted"] == 1


@pytest.mark.parametrize(
    ("status", "config", "complaint"),
    [
        ({"patches": ["sparse_capture"]}, {}, "lacks the patch packed_masks"),
        ({"patches": ["sparse_capture", "packed_masks"]}, {"client": {"stream": True}}, "lacks the patch streaming"),
        ({"patches": [], "mask_path": "stock"}, {"sampling": {"top_p": 0.9, "top_k": -1}}, "per_request_masks"),
        ({"patches": [], "mask_path": "stock"}, {"eval": {"num_examples": 2}}, "orchestrator.eval.sampling"),
        ({"logprobs": "raw"}, {}, "reports raw logprobs"),
        ({"vocab_size": 64}, {}, "another model"),
    ],
)
def test_an_unfit_server_is_refused_before_any_rollout(tiny_server, tmp_path, status, config, complaint):
    def tamper(route, request, reply):
        return json.dumps(json.loads(reply) | status).encode() if route in (STATUS_ROUTE, CLAIM_ROUTE) else None

    with proxy(tiny_server, tamper) as between, pytest.raises(UserError, match=complaint):
        play(tiny_server, tmp_path, settings(**config), servers=[between.url])
    assert not between.requests


def test_a_used_server_is_refused_by_a_run_that_may_not_restore_its_starting_weights(tiny_server, tmp_path):
    def used(route, request, reply):
        return json.dumps(json.loads(reply) | {"policy_version": 7}).encode() if route == STATUS_ROUTE else None

    with proxy(tiny_server, used) as between, pytest.raises(UserError, match=r"weights of step 7.*wants its token"):
        play(replace(tiny_server, token=""), tmp_path, settings(), servers=[between.url])
    assert not between.requests


def test_the_wait_for_a_server_that_never_comes_has_an_end(tiny_server, tmp_path):
    absent = replace(tiny_server, url=f"http://127.0.0.1:{free_port()}")
    with pytest.raises(UserError, match=f"orchestrator waited 0.3 s for a server at {absent.url}"):
        play(absent, tmp_path, settings(), wait_timeout_s=0.3)


def test_the_wait_for_a_trainer_that_never_comes_has_an_end(tiny_server, tmp_path):
    with pytest.raises(UserError, match="orchestrator waited 2 s for the weights of step 1 from the trainer"):
        play(tiny_server, tmp_path, settings(), solo=False, max_steps=5, wait_timeout_s=2)
    assert sorted(path.name for path in tmp_path.glob("rollouts/*")) == ["step_1.batch", "step_2.batch"]
