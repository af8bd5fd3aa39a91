"""The shared servers as teachers, held against transformers. Their `max_logprobs` is vLLM's default of 20."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.orchestrator.client import teacher
from prime_rl.orchestrator.client.teacher import TeacherServer
from prime_rl.rollouts.batch import Batch, Rollout, read_batch, write_batch
from tests.integration.orchestrating import proxy
from tests.integration.reference import load_model
from tests.integration.servers import GENERATE_ROUTE


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(ModelConfig(name=str(tiny_model)))


def rollout(sizes, prompt=40):
    """A size of 0 is a token that was not sampled, as a tool's are. All rollouts begin with the same prompt."""
    rng = np.random.default_rng(len(sizes))
    masks = [rng.permutation(128)[:size].tolist() for size in sizes]
    token_ids = np.int32([*range(20, 20 + prompt), *(mask[0] if mask else 9 for mask in masks)])
    sampled = np.array([False] * prompt + [size > 0 for size in sizes])
    masks = SamplingMasks.from_lists([mask for mask in masks if mask], 128)
    return Rollout(token_ids, sampled, np.zeros(len(masks), np.float32), masks, 0.7, 0.0, 0.0, 0, 0, "a")


def score(url, tokenizer, rollouts=(), seq_len=128, **settings):
    async def main():
        async with TeacherServer.connect(url, tokenizer, seq_len, **settings) as server:
            return await server.score(rollouts)

    return asyncio.run(main())


@pytest.mark.parametrize("top_k", [0, 4])
def test_the_teachers_logprobs_are_those_of_transformers(tiny_server, tiny_model, tokenizer, tmp_path, top_k):
    given = [rollout([1, 20, 0, 0, 21, 3, 128, 2, 0]), rollout([5]), rollout([2, 41], prompt=1)]
    draws = np.arange(18, dtype=np.int32).reshape(6, 3)
    given += [replace(given[0], masks=None), replace(given[0], fields={"tail_ids": draws})]
    scored = score(f"{tiny_server.url}/v1", tokenizer, given, name=tiny_server.model, top_k=top_k)
    write_batch(tmp_path / "batch", Batch(1, scored))
    model = load_model(tiny_model)
    for each in read_batch(tmp_path / "batch").rollouts:
        tokens, sampled = torch.tensor(each.token_ids).long(), torch.tensor(each.sampled)
        dense = model(tokens[None]).logits[0, :-1][sampled[1:]].log_softmax(-1)
        expected = {"teacher_token_logprobs": dense.gather(1, tokens[sampled, None])[:, 0]}
        if each.masks is not None:
            expected["teacher_logprobs"] = torch.cat([dense[i, ids] for i, ids in enumerate(each.masks.to_lists())])
        if "tail_ids" in each.fields:
            expected |= {"tail_ids": draws, "teacher_tail_logprobs": dense.gather(1, torch.tensor(draws).long())}
        if top_k:
            expected["teacher_top_logprobs"], expected["teacher_top_ids"] = dense.topk(top_k)
        assert each.fields.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(each.fields[name], values, atol=1e-4)


def test_end_tokens_are_scored_if_the_student_ends_replies_with_another(tiny_server, tiny_model):
    student = load_tokenizer(ModelConfig(name=str(tiny_model)))
    student.eos_token = "<|tool|>"
    (scored,) = score(tiny_server.url, student, [rollout([3, 0, 30, 1])])
    ends = student.convert_tokens_to_ids(["<|end|>", "<|tool|>"])
    logits = load_model(tiny_model)(torch.tensor(scored.token_ids).long()[None]).logits[0, :-1][scored.sampled[1:]]
    assert scored.fields["teacher_end_ids"].tolist() == [ends] * 3
    np.testing.assert_allclose(scored.fields["teacher_end_logprobs"], logits.log_softmax(-1)[:, ends], atol=1e-4)


def test_a_mask_that_needs_too_many_requests_fails_and_names_the_remedy(tiny_server, tokenizer, monkeypatch):
    monkeypatch.setattr(teacher, "MAX_REQUESTS_PER_ROLLOUT", 2)
    with pytest.raises(UserError, match=r"20 ids a token.*41 ids needs 3 requests.*max_logprobs"):
        score(tiny_server.url, tokenizer, [rollout([40]), rollout([41])])


def test_a_real_tokenizer_is_accepted_and_another_is_refused(smollm2_server, tiny_server, tokenizer):
    smollm2 = load_tokenizer(ModelConfig(name=smollm2_server.model))
    assert score(smollm2_server.url, smollm2) == []
    for server, student in ((smollm2_server, tokenizer), (tiny_server, smollm2)):
        with pytest.raises(UserError, match="has another tokenizer"):
            score(server.url, student)
    smollm2.add_tokens(["<only the student's>"])
    with pytest.raises(UserError, match=r"has another tokenizer.*49152"):
        score(smollm2_server.url, smollm2)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"name": "another"}, "teacher.name is 'another'"),
        ({"top_k": 21}, "top 20 ids at most"),
        ({"seq_len": 10**6}, "max_model_len"),
        ({"api_key_var": "NO_SUCH_VARIABLE"}, "NO_SUCH_VARIABLE, which is not set"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_at_start(tiny_server, tokenizer, settings, complaint):
    with pytest.raises(UserError, match=complaint):
        score(tiny_server.url, tokenizer, **settings)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"prompt_token_id_logprobs": None}, "gives no scores"),
        ({"choices": [{"finish_reason": "length"}]}, "`eos_token` that is none of the student's"),
        ({"prompt_logprobs": None}, "gives 0 of its top 1"),
        ({"prompt_logprobs": [None, {"7": {"logprob": 12.5}}]}, "they are logits"),
    ],
)
def test_a_server_that_gives_no_logprobs_is_refused_at_start(tiny_server, tokenizer, change, complaint):
    def tamper(route, request, reply):
        return route == GENERATE_ROUTE and json.dumps(json.loads(reply) | change).encode()

    with proxy(tiny_server, tamper) as between, pytest.raises(UserError, match=complaint):
        score(between.url, tokenizer)


def test_a_request_that_fails_is_sent_again_until_the_time_is_up(tiny_server, tokenizer):
    faults = ["once"]

    def tamper(route, request, reply):
        if faults and route == "/v1/models":
            raise RuntimeError(faults.pop())  # the proxy answers 500

    with proxy(tiny_server, tamper) as between:
        assert score(between.url, tokenizer) == [] and not faults
        faults += ["for good"] * 100
        with pytest.raises(UserError, match=r"has not answered /v1/models in 0.1 s"):
            score(between.url, tokenizer, timeout_s=0.1)
