"""The sampler's probabilities, tail draws and `min_tokens_to_keep`, from a real server to a batch."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest

from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.errors import UserError
from prime_rl.masks import TailDraws
from prime_rl.orchestrator.client.generation import join_chunks, parse_reply
from prime_rl.rollouts.episodes import Episode, Turn
from prime_rl.rollouts.fields import npy_header, read_field
from tests.integration.orchestrating import REQUEST, SAMPLING, Reference, play, rollouts, settings
from tests.integration.reference import load_model, logits_of
from tests.integration.servers import GENERATE_ROUTE
from tests.tail_checks import assert_drawn_from, tail_of

SCORED = replace(REQUEST, sampling=TrainSamplingConfig(top_p=0.9, mask_logprobs=True, tail_samples=2), max_tokens=5)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Reference(tiny_model)


def reply_to(server, request):
    body = request.body("salt", stream=False)
    return server.http.post(GENERATE_ROUTE, content=body, headers={"Content-Type": "application/json"}).content


def completion_of(request, reply, vocab_size=128):
    return join_chunks(request, parse_reply(reply), vocab_size, 0)


@pytest.mark.parametrize(
    ("stream", "truncation"),
    [(False, {"temperature": 0.7}), (True, {"top_p": 0.001, "min_tokens_to_keep": 3})],
)
def test_a_batch_holds_the_whole_distribution_of_each_token(tiny_server, tmp_path, reference, stream, truncation):
    config = settings(sampling=SAMPLING | truncation | {"mask_logprobs": True}, client={"stream": stream})
    for rollout in rollouts(play(tiny_server, tmp_path, config)):
        assert rollout.fields.keys() == {"mask_logprobs"}
        assert not stream or set(rollout.masks.counts) == {3}
        reference.assert_replays(rollout)


def test_they_last_through_a_stop_string_a_token_limit_and_the_joining_of_turns(tiny_server, reference):
    whole = completion_of(SCORED, reply_to(tiny_server, SCORED))
    text = tiny_server.http.post("/detokenize", json={"tokens": whole.token_ids[2:3].tolist()}).json()["prompt"]
    stopped = replace(SCORED, stop=(text,))
    first = completion_of(stopped, reply_to(tiny_server, stopped))
    later = replace(SCORED, prompt_ids=[*SCORED.prompt_ids, *first.token_ids.tolist(), 60, 61])
    second = completion_of(later, reply_to(tiny_server, later))
    assert len(first.token_ids) <= 3 and second.cut_short

    turns = [Turn(np.int32(asked.prompt_ids), got, 0.0) for asked, got in ((stopped, first), (later, second))]
    (rollout,) = Episode(turns=turns).rollouts(0, group=0, source="a", temperature=1.0)
    assert "mask_logprobs" in rollout.fields
    reference.assert_replays(rollout)


def test_masks_that_are_kept_as_bitsets_have_a_logprob_for_each_id(smollm2_server):
    sampling = TrainSamplingConfig(top_p=0.99, top_k=-1, temperature=2, mask_logprobs=True)
    request = replace(SCORED, sampling=sampling, max_tokens=3)
    completion = completion_of(request, reply_to(smollm2_server, request), 49_152)
    counts = completion.masks.counts
    assert counts.min() > 2000
    sums = np.add.reduceat(np.exp(completion.fields["mask_logprobs"], dtype=float), counts.cumsum() - counts)
    np.testing.assert_allclose(sums, 1, atol=2e-3)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda values: None, "no `mask_logprobs`"),
        (lambda values: values[1:], "rows of `mask_logprobs`"),
        (lambda values: np.roll(values, 1), "in `mask_logprobs`"),
        (lambda values: values * np.float16("nan"), "not one finite number"),
    ],
)
def test_a_reply_whose_logprobs_are_missing_or_out_of_line_stops_the_run(tiny_server, damage, complaint):
    (choice,) = (reply := json.loads(reply_to(tiny_server, SCORED)))["choices"]
    if (values := damage(read_field("mask_logprobs", [choice.pop("mask_logprobs")]))) is not None:
        choice["mask_logprobs"] = base64.b64encode(npy_header("<f2", values.shape) + values.tobytes()).decode()
    with pytest.raises(UserError, match=complaint):
        completion_of(SCORED, json.dumps(reply).encode())


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_holds_draws_from_each_tokens_tail_and_the_same_tokens_as_without(
    tiny_server, tiny_model, tmp_path, stream
):
    configs = [
        settings(sampling=SAMPLING | {"temperature": 0.7, "tail_samples": draws}, client={"stream": stream})
        for draws in (0, 4)
    ]
    plain, drawn = (rollouts(play(tiny_server, tmp_path / str(at), config)) for at, config in enumerate(configs))
    model = load_model(tiny_model)
    for without, rollout in zip(plain, drawn, strict=True):
        assert np.array_equal(without.token_ids, rollout.token_ids) and without.masks == rollout.masks
        assert not without.fields and rollout.fields["tail_ids"].shape == (len(rollout.logprobs), 4)
        prompt, tokens = (rollout.token_ids[part].tolist() for part in (~rollout.sampled, rollout.sampled))
        for n, row in enumerate(logits_of(model, prompt, tokens)):
            draws = rollout.fields["tail_ids"][n], rollout.fields["tail_logprobs"][n]
            assert_drawn_from(tail_of(row / 0.7, rollout.masks.row(n)), *draws, 1e-4)


def test_no_draw_is_an_id_that_the_request_ruled_out(tiny_server):
    asked = {"top_k": 2, "max_tokens": 20, "seed": 0, "extra_args": {"tail_samples": 8}}
    choice = tiny_server.generate([20, 21], allowed_token_ids=[30, 31, 32, 33], **asked)
    ids, _ = TailDraws.from_bytes(base64.b64decode(choice["tail"]), 8)
    assert all({*row} <= {30, 31, 32, 33} - {*mask} for row, mask in zip(ids, choice["sampling_mask"], strict=True))


@pytest.mark.parametrize(("draws", "top_k"), [(65, 2), (-1, 2), ("4", 2), (1.5, 2), (4, -1)])
def test_draws_that_cannot_be_made_are_refused(tiny_server, draws, top_k):
    response = tiny_server.post([20], top_k=top_k, extra_args={"tail_samples": draws})
    assert response.status_code == 400 and "extra_args.tail_samples" in response.text


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"", "0 rows of tail draws for 5"),
        (lambda data: data[1:], "tail draws can't be read"),
        (lambda data: b"\xff" * len(data), "outside the vocabulary"),
    ],
)
def test_a_reply_whose_draws_are_missing_or_damaged_stops_the_run(tiny_server, damage, complaint):
    (choice,) = (reply := json.loads(reply_to(tiny_server, SCORED)))["choices"]
    choice["tail"] = base64.b64encode(damage(base64.b64decode(choice["tail"]))).decode()
    with pytest.raises(UserError, match=complaint):
        completion_of(SCORED, json.dumps(reply).encode())
