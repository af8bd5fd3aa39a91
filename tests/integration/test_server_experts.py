"""A mixture of experts on real servers: its logprobs, its weight updates and its routes, against transformers."""

import base64
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.orchestrator.client.generation import join_chunks, parse_reply
from prime_rl.rollouts.batch import read_batch
from prime_rl.rollouts.fields import join_fields, npy_header, read_field
from prime_rl.run.folder import RunFolder
from prime_rl.tiny_model import character_tokenizer
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.transport.wire import MISSING_ROUTES
from tests.integration.orchestrating import REQUEST, play, settings
from tests.integration.reference import assert_sampled_from, load_model, logits_of, served_logprobs
from tests.integration.servers import GENERATE_ROUTE, start_server
from tests.integration.test_orchestrator_rollouts import unscramble
from tests.published_models import GROUPED, VOCAB_SIZE
from tests.trainer_cases import make_policy, make_trainer

LAYERS, DENSE_LAYER, TOP_K = 3, 1, 2
ARCHITECTURE = GROUPED | {
    "num_hidden_layers": LAYERS,
    "mlp_only_layers": [DENSE_LAYER],
    "num_experts": 6,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 48,
    "max_position_embeddings": 1024,
}
PROMPT = list(range(20, 70))  # two chunks of prefill, and three whole pages of the prefix cache
SAMPLING = {"max_tokens": 20, "ignore_eos": True, "logprobs": 0, "seed": 0, "extra_args": {"routed_experts": True}}
CRAMPED = {"max_model_len": 512, "num_gpu_blocks_override": 34, "max_num_batched_tokens": 32, "max_num_seqs": 16}
TIE = 1e-4  # router logits that are closer may be ranked either way in float32


def save_model(folder, seed, **changes):
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(Qwen3MoeConfig(**ARCHITECTURE | changes)).save_pretrained(folder)
    character_tokenizer(VOCAB_SIZE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    """Two unrelated models, each as the trainer broadcasts it, with its checksums."""
    root = tmp_path_factory.mktemp("experts")
    for seed in (0, 1):
        start = save_model(root / f"start_{seed}", seed, norm_topk_prob=True)
        broadcast(make_policy(start, TrainerConfig()), root / f"step_{seed}")
    return [root / "step_0", root / "step_1"]


@pytest.fixture(scope="module")
def models(policies):
    return [load_model(folder) for folder in policies]


@pytest.fixture(scope="module")
def cramped_server(policies):
    root = policies[0].parent
    with start_server(root / "start_0", dtype="float32", weights_dir=root, routed_experts=True, vllm=CRAMPED) as server:
        yield server


@pytest.fixture
def server(cramped_server, policies):
    assert cramped_server.update_weights(1, policies[0]).is_success
    return cramped_server


def routes_of(*chunks):
    return read_field("routed_experts", [chunk["routed_experts"] for chunk in chunks])


def shortfall(model, tokens, routes):
    """For each token that was read, how far its worst route's logit is under those that transformers would choose."""
    assert routes.shape == (len(tokens) - 1, LAYERS, TOP_K)
    assert not routes[:, DENSE_LAYER].any()
    taken = torch.from_numpy(np.delete(routes, DENSE_LAYER, axis=1).astype(np.int64))
    assert (taken[..., 0] != taken[..., 1]).all()
    logits = torch.stack(model.model(torch.tensor([tokens[:-1]]), output_router_logits=True).router_logits, 1)
    return (logits.topk(TOP_K).values[..., -1] - logits.gather(2, taken).amin(2)).amax(1)


def assert_routed_by(model, prompt, choice):
    assert shortfall(model, prompt + choice["token_ids"], routes_of(choice)).max() < TIE


@pytest.mark.parametrize("truncation", [{"top_k": 8}, {}], ids=["masks", "no masks"])
def test_logprobs_and_routes_are_those_of_transformers(server, models, truncation):
    choice = server.generate(PROMPT, **SAMPLING, **truncation)
    assert_sampled_from(models[0], PROMPT, choice, **truncation)
    assert_routed_by(models[0], PROMPT, choice)
    assert routes_of(choice).dtype == np.uint8
    assert "routed_experts" in server.status().patches


def test_routes_go_only_to_the_requests_that_ask(server, models):
    prompt = PROMPT[::-1]
    assert server.generate(prompt, max_tokens=2)["routed_experts"] is None
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert_routed_by(models[0], prompt, server.generate(prompt, **SAMPLING))  # from the KV of the first
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 48


@pytest.mark.parametrize("length", [1, 16, 17, 32, 33])
def test_prompts_that_end_at_or_near_a_pages_edge(server, models, length):
    for max_tokens in (1, 3):  # the second finds the prompt cached
        choice = server.generate(PROMPT[:length], **SAMPLING | {"max_tokens": max_tokens, "temperature": 0})
        assert_routed_by(models[0], PROMPT[:length], choice)


def test_a_later_turn_has_the_routes_of_the_earlier_one_from_the_cache(server, models):
    first = server.generate(PROMPT, **SAMPLING)
    prompt, hits = [*PROMPT, *first["token_ids"], 7, 8, 9], server.metric("vllm:prefix_cache_hits_total")
    second = server.generate(prompt, **SAMPLING)
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 64
    joined = join_fields([{"routed_experts": routes_of(turn)} for turn in (first, second)])["routed_experts"]
    assert shortfall(models[0], prompt + second["token_ids"], joined).max() < TIE

    rest = server.generate(prompt, **SAMPLING, routed_experts_prompt_start=69)
    np.testing.assert_array_equal(routes_of(rest), routes_of(second)[69:])


def test_each_choice_of_a_stream_ends_with_its_routes_also_at_a_stop_string(server, models):
    sampling = SAMPLING | {"n": 3, "top_k": 40, "max_tokens": 60, "stop": list("aeiou"), "detokenize": True}
    reply = server.http.post(GENERATE_ROUTE, json={"token_ids": PROMPT, "sampling_params": sampling, "stream": True})
    events = [json.loads(line.removeprefix("data: ")) for line in reply.text.splitlines() if line.startswith("data: {")]
    chunks = [chunk for event in events for chunk in event["choices"]]
    assert any(isinstance(chunk.get("stop_reason"), str) for chunk in chunks)
    for index in range(3):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        tokens = [token for chunk in own for token in chunk["token_ids"]]
        assert_routed_by(models[0], PROMPT, {"token_ids": tokens, "routed_experts": own[-1]["routed_experts"]})
        assert not any(chunk.get("routed_experts") for chunk in own[:-1])


def test_preempted_requests_have_one_right_row_a_token(server, models):
    prompts, before = [[i, *PROMPT] for i in range(10, 18)], server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(len(prompts)) as pool:
        choices = list(pool.map(lambda prompt: server.generate(prompt, **SAMPLING | {"max_tokens": 80}), prompts))
    assert server.metric("vllm:num_preemptions_total") > before
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_sampled_from(models[0], prompt, choice)
        assert_routed_by(models[0], prompt, choice)


def test_an_update_is_proven_and_leaves_no_routes_of_the_old_weights_in_the_cache(server, policies, models):
    server.generate(PROMPT, **SAMPLING)
    status = server.update_weights(2, policies[1]).json()
    assert (status["policy_version"], status["unproven"]) == (2, None)
    choice = server.generate(PROMPT, **SAMPLING)
    assert_sampled_from(models[1], PROMPT, choice)
    assert_routed_by(models[1], PROMPT, choice)


def test_the_proof_sees_one_wrong_value_in_one_expert(server, policies):
    folder = shutil.copytree(policies[1], policies[1].with_name("damaged"))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.2.mlp.experts.4.up_proj.weight"][3, 5] += 1e-6
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    response = server.update_weights(2, folder)
    assert response.status_code == 500
    assert re.search(r"Checksums differ in model\.layers\.2\.mlp\.experts\.\S*w13_weight\.", response.text)


def test_after_an_update_in_mid_reply_each_token_keeps_the_routes_that_sampled_it(server, policies, models):
    body = {"token_ids": PROMPT, "sampling_params": SAMPLING | {"max_tokens": 460}, "stream": True}
    with server.http.stream("POST", GENERATE_ROUTE, json=body) as reply:
        events = (line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: {"))
        first = next(events)
        assert server.update_weights(2, policies[1]).is_success
        chunks = [chunk for event in (first, *events) for chunk in json.loads(event)["choices"]]
    old, new = chunks[-1]["weight_versions"]
    assert (old["version"], new["version"]) == ("1", "2")
    tokens = PROMPT + [token for chunk in chunks for token in chunk["token_ids"]]
    under_old, under_new = (shortfall(model, tokens, routes_of(chunks[-1])) for model in models)
    edge = len(PROMPT) - 1 + new["start"]  # the row that sampled the first token of the new weights
    assert under_old[:edge].max() < TIE < under_new[:edge].median()
    assert under_new[edge:].max() < TIE < under_old[edge:].median()


@pytest.mark.parametrize("stream", [False, True])
def test_the_routes_of_several_turns_reach_the_trainer_which_then_agrees_with_the_server(server, policies, stream):
    folder, asking = RunFolder(server.weights_dir / f"run_{stream}"), settings(unscramble(), client={"stream": stream})
    shutil.copytree(policies[0], folder.broadcast(1))  # the server is past its starting weights, so the run resumes
    play(server, folder.path, asking.with_routes(), start_step=1, max_steps=2)
    batch, config = read_batch(folder.batch(2)), TrainerConfig(enable_router_replay=True)
    assert any(np.count_nonzero(np.diff(rollout.sampled)) > 1 for rollout in batch.rollouts), "no turns were joined"
    trainer = make_trainer(server.model, config, seq_len=128)
    metrics = trainer.forward_backward(batch)
    assert metrics["mismatch_kl/all/mean"] < 1e-6 and metrics["routing/mismatch_fraction"] < 0.01

    late = [replace(r, fields={"routed_experts": np.roll(r.fields["routed_experts"], 1, 0)}) for r in batch.rollouts]
    metrics = trainer.forward_backward(replace(batch, rollouts=late))
    assert metrics["mismatch_kl/all/mean"] > 1e-5 and metrics["routing/mismatch_fraction"] > 0.3


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda routes: None, "it has no `routed_experts`"),
        (lambda routes: routes[1:], "7 rows of `routed_experts` for 8 input tokens"),
        (lambda routes: routes[:, 0], "not a list of ids for each layer"),
        (np.float32, "not a list of ids for each layer"),
    ],
)
def test_a_reply_whose_routes_are_missing_or_out_of_line_stops_the_run(server, damage, complaint):
    sampling = REQUEST.sampling.model_copy(update={"routed_experts": True})
    request = replace(REQUEST, sampling=sampling, max_tokens=3)
    reply = server.http.post(GENERATE_ROUTE, json=json.loads(request.body("salt", stream=False))).json()
    (choice,) = reply["choices"]
    if (routes := damage(routes_of({"routed_experts": choice.pop("routed_experts")}))) is not None:
        file = npy_header(routes.dtype.str, routes.shape) + routes.tobytes()
        choice["routed_experts"] = base64.b64encode(file).decode()
    with pytest.raises(UserError, match=f"request whole .*{complaint}"):
        join_chunks(request, parse_reply(json.dumps(reply).encode()), VOCAB_SIZE, 1)


def test_a_server_that_has_lost_routes_stops_the_run():
    with pytest.raises(UserError, match=MISSING_ROUTES):
        parse_reply(json.dumps({"error": {"message": f"{MISSING_ROUTES}: request whole"}}).encode())


def test_a_bad_request_for_routes_gets_a_400(server, tiny_server):
    for refuser, value, reason in ((server, "yes", "true or false"), (tiny_server, True, "the served model is dense")):
        response = refuser.post(PROMPT, max_tokens=1, extra_args={"routed_experts": value})
        assert response.status_code == 400
        assert reason in response.text
    assert "routed_experts" not in tiny_server.status().patches


def check_bfloat16(server, folder):
    """On the server's routes, its logprobs are about as near to float32's as those of transformers in bfloat16."""
    prompt = PROMPT * 2
    choice = server.generate(prompt, **SAMPLING | {"max_tokens": 100, "top_k": VOCAB_SIZE - 1})
    tokens, routes = choice["token_ids"], torch.from_numpy(routes_of(choice).astype(np.int64))
    assert (shortfall(load_model(folder), prompt + tokens, routes.numpy()) < TIE).float().mean() > 0.9

    def replayed_logprobs(dtype):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
        for index in set(range(LAYERS)) - {DENSE_LAYER}:

            def replay(_router, _inputs, output, taken=routes[:, index]):
                return output[0], output[0].float().softmax(-1).gather(1, taken).to(dtype), taken

            model.model.layers[index].mlp.gate.register_forward_hook(replay)
        logits = logits_of(model, prompt, tokens).float()
        kept = torch.zeros_like(logits, dtype=torch.bool)
        for row, mask in enumerate(choice["sampling_mask"]):
            kept[row, mask] = True
        return logits.where(kept, -torch.inf).log_softmax(-1)[range(len(tokens)), tokens]

    exact, rounded = replayed_logprobs(torch.float32), replayed_logprobs(torch.bfloat16)
    assert (served_logprobs(choice) - exact).abs().mean() < 1.5 * (rounded - exact).abs().mean()


@pytest.mark.parametrize(
    ("device", "mask_path"), [("cpu", "stock"), pytest.param("gpu", "sparse", marks=pytest.mark.gpu)]
)
def test_bfloat16_with_gate_weights_that_are_not_normalised(tmp_path, device, mask_path):
    start, other = (save_model(tmp_path / str(seed), seed, norm_topk_prob=False, head_dim=64) for seed in (0, 1))
    broadcast(make_policy(other, TrainerConfig(), dtype="bfloat16"), update := tmp_path / "step_1")
    env = {"PRIME_RL_CPU": "1" if device == "cpu" else ""}
    settings = {"routed_experts": True, "mask_path": mask_path, "vllm": CRAMPED}
    with start_server(start, weights_dir=tmp_path, env=env, **settings) as server:
        check_bfloat16(server, start)
        check_bfloat16(server, start)  # from the prefix cache
        assert server.update_weights(1, update).json()["unproven"] is None
        check_bfloat16(server, other)
