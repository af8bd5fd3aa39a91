"""What the real server samples, held against transformers on the same weights."""

import asyncio

import httpx
import pytest
import torch

from tests.integration.reference import assert_sampled_from, load_model, logits_of
from tests.integration.servers import GENERATE_ROUTE

PROMPT = list(range(20, 57))
TRUNCATED = {"top_k": 16, "top_p": 0.9, "seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model)


@pytest.mark.parametrize(
    "truncation",
    [{"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.5}, {"top_k": 40, "top_p": 0.5, "temperature": 0.7}, {"top_k": 999}, {}],
    ids=str,
)
def test_logprobs_and_masks_are_those_of_the_model(tiny_server, model, truncation):
    choice = tiny_server.generate(PROMPT, max_tokens=20, ignore_eos=True, logprobs=0, seed=0, **truncation)
    assert_sampled_from(model, PROMPT, choice, **truncation)


def test_smollm2_in_bfloat16_agrees_with_transformers_up_to_rounding(smollm2_server):
    prompt = [1, 4093, 198, 19161, 253, 1890, 1977, 30, 2, 198, 1, 520, 9531, 198]
    choice = smollm2_server.generate(prompt, **{**TRUNCATED, "max_tokens": 40})
    logits = logits_of(load_model(smollm2_server.model), prompt, choice["token_ids"])
    steps = zip(logits, choice["token_ids"], choice["sampling_mask"], choice["logprobs"]["content"], strict=True)
    log_ratio = torch.stack([z[token] - z[mask].logsumexp(0) - served["logprob"] for z, token, mask, served in steps])
    assert (log_ratio.exp() - log_ratio - 1).mean() < 0.002


def test_the_likeliest_logits_of_a_bfloat16_model_are_not_rounded_to_it(smollm2_server):
    """Its top logits are over 8, so in bfloat16 any two would differ by a multiple of 1/16."""
    choice = smollm2_server.generate([1, 4093, 198, 19161, 253, 1890], temperature=0, max_tokens=4, logprobs=5)
    top = torch.tensor([[each["logprob"] for each in step["top_logprobs"]] for step in choice["logprobs"]["content"]])
    steps = 64 * top.diff()
    assert (steps - steps.round()).abs().mean() > 0.1


def test_a_greedy_request_takes_the_likeliest_token_and_names_the_runners_up(tiny_server, model):
    choice = tiny_server.generate(PROMPT, temperature=0, max_tokens=5, ignore_eos=True, logprobs=3)
    top = logits_of(model, PROMPT, choice["token_ids"]).log_softmax(-1).topk(3)
    served = [step["top_logprobs"] for step in choice["logprobs"]["content"]]
    assert choice["token_ids"] == top.indices[:, 0].tolist()
    assert [[each["token_id"] for each in step] for step in served] == top.indices.tolist()
    torch.testing.assert_close(torch.tensor([[each["logprob"] for each in step] for step in served]), top.values)


def test_prompt_logprobs_are_those_of_the_model(tiny_server, model):
    served = tiny_server.post(PROMPT, max_tokens=1, prompt_logprobs=0).json()["prompt_logprobs"][1:]
    expected = logits_of(model, PROMPT[:1], PROMPT[1:]).log_softmax(-1)[range(len(served)), PROMPT[1:]]
    got = [step[str(token)]["logprob"] for step, token in zip(served, PROMPT[1:], strict=True)]
    torch.testing.assert_close(torch.tensor(got), expected)


def test_a_seed_fixes_the_draws_and_no_seed_does_not(tiny_server):
    def tokens(seed):
        return tuple(tiny_server.generate(PROMPT, **{**TRUNCATED, "seed": seed})["token_ids"])

    assert tokens(1) == tokens(1)
    assert len({tokens(1), tokens(2), tokens(-2), tokens(None), tokens(None)}) == 5


def test_penalties_bias_and_min_tokens_shape_the_reported_distribution(tiny_server, model):
    end, bias = model.config.eos_token_id, {30: 3.0, 100: 3.0, model.config.eos_token_id: 50.0}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
    choice = tiny_server.generate(PROMPT, top_k=4, seed=0, logprobs=0, logit_bias=bias, min_tokens=10, **penalties)
    tokens = choice["token_ids"]
    assert tokens.index(end) == 10

    def shift(logits):
        logits[:, list(bias)] += torch.tensor(list(bias.values()))
        logits[:10, end] = -torch.inf
        for step, row in enumerate(logits):
            seen, counts = PROMPT + tokens[:step], torch.tensor(tokens[:step], dtype=torch.long).bincount(minlength=128)
            row[seen] = torch.where(row[seen] > 0, row[seen] / 1.3, row[seen] * 1.3)
            row -= 0.4 * counts + 0.2 * (counts > 0)

    assert_sampled_from(model, PROMPT, choice, top_k=4, shift=shift)


def test_only_allowed_tokens_are_in_a_mask(tiny_server):
    choice = tiny_server.generate(PROMPT, allowed_token_ids=[70, 11, 12], top_k=16, max_tokens=4)
    assert choice["sampling_mask"] == [[11, 12, 70]] * 4


def test_a_grammar_that_no_token_can_continue_fails_only_its_own_request(tiny_server):
    reply = tiny_server.post(PROMPT, structured_outputs={"regex": "aé"}, top_k=16, max_tokens=4)
    assert reply.is_error or reply.json()["choices"][0]["finish_reason"] == "error", reply.text
    assert len(tiny_server.generate(PROMPT, max_tokens=4, ignore_eos=True)["token_ids"]) == 4


@pytest.mark.parametrize(
    "sampling",
    [
        {"bad_words": list(map(chr, range(33, 127)))},
        {"logprob_token_ids": [5]},
        {"seed": 2**63},
        {"extra_args": {"min_tokens_to_keep": 0}},
        {"extra_args": {"min_tokens_to_keep": "2"}},
        {"extra_args": {"min_tokens_to_keep": 513}},
        {"extra_args": {"mask_logprobs": "yes"}, "top_k": 5},
        {"extra_args": {"mask_logprobs": True}},
        {"extra_args": {"mask_logprobs": True, "sampling_mask": "none"}, "top_k": 5},
        {"extra_args": {"logprobs": "lists"}},
        {"extra_args": {"logprobs": "packed"}},
        {"extra_args": {"logprobs": "packed"}, "logprobs": 2},
        {"extra_args": {"hold_s": "1"}},
        {"extra_args": {"hold_s": 11}},
        {"max_tokens": 2**40},
        {"logit_bias": {"5": 1e39}},
        {"repetition_penalty": 1e-46},
        {"allowed_token_ids": [5] * 1025},
        {"allowed_token_ids": [2], "min_tokens": 1},
        {"min_tokens": 1, "stop_token_ids": list(range(128))},
    ],
    ids=lambda sampling: "+".join(sampling),
)
def test_what_cannot_be_sampled_is_refused_by_name_and_the_server_goes_on(tiny_server, sampling):
    response = tiny_server.post(PROMPT, **{"max_tokens": 2, **sampling})
    assert response.status_code == 400
    assert next(iter(sampling)) in response.text
    assert tiny_server.generate(PROMPT, max_tokens=1)["token_ids"]


@pytest.mark.parametrize("sampling", [{"top_p": 1e-300}, {"min_p": 1.0}, {"top_k": 1, "temperature": 1e-4}], ids=str)
def test_the_harshest_truncation_leaves_one_token(tiny_server, sampling):
    choice = tiny_server.generate(PROMPT, max_tokens=2, **sampling)
    assert choice["sampling_mask"] == [[token] for token in choice["token_ids"]]


def test_500_requests_at_once_each_get_what_they_would_get_alone(tiny_server):
    async def crowd():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=tiny_server.url, limits=limits, timeout=120, trust_env=False) as http:
            bodies = [{"token_ids": PROMPT, "sampling_params": kinds[i % 5]} for i in range(500)]
            return await asyncio.gather(*(http.post(GENERATE_ROUTE, json=body) for body in bodies))

    kinds = [{**TRUNCATED, "seed": seed} for seed in range(5)]
    kinds[1]["extra_args"], kinds[2]["extra_args"] = {"mask_logprobs": True}, {"min_tokens_to_keep": 16}
    alone = [tiny_server.generate(PROMPT, **sampling) for sampling in kinds]
    for i, response in enumerate(asyncio.run(crowd())):
        (choice,) = response.json()["choices"]
        assert choice["token_ids"] == alone[i % 5]["token_ids"]
        assert choice["sampling_mask"] == alone[i % 5]["sampling_mask"]
        assert len(choice.get("mask_logprobs", "")) == len(alone[i % 5].get("mask_logprobs", ""))
        assert ("mask_logprobs" in choice) == (i % 5 == 1)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_the_engine(tiny_server, stream):
    tiny_server.wait_for_metric("vllm:num_requests_running", 0)
    before = tiny_server.metric("vllm:generation_tokens_total")
    with tiny_server.begin(PROMPT, stream=stream, **{**TRUNCATED, "max_tokens": 8000}):
        tiny_server.wait_for_metric("vllm:num_requests_running", 1)
    tiny_server.wait_for_metric("vllm:num_requests_running", 0)
    assert tiny_server.metric("vllm:generation_tokens_total") - before < 8000
    assert tiny_server.generate(PROMPT, max_tokens=1)["token_ids"]
