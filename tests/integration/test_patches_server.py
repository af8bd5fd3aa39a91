"""Masks from real servers, as clients see them."""

import asyncio
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import psutil
import pytest
from transformers import AutoTokenizer

from prime_rl.configs.shared import RandomModelConfig
from prime_rl.masks import SamplingMasks
from prime_rl.tiny_model import save_random_model
from tests.integration.servers import GENERATE_ROUTE, free_port, in_shell, running, shell_commands, start_server
from tests.manual import API, ROOT, python_blocks

DOCS = (ROOT / "docs/internals/server.md").read_text()
PROMPT = [4, 50, 51, 52, 2, 5]
WIDE_VOCAB_SIZE = 49_152
NEARLY_EVERYTHING = {"top_k": -1, "top_p": 0.999, "ignore_eos": True}


@dataclass
class Choice:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    masks: list = field(default_factory=list)
    events: int = field(default=0, compare=False)

    def add(self, reply):
        mask = reply["sampling_mask"] or []
        rows = SamplingMasks.from_base64(mask).to_lists() if isinstance(mask, str) else mask
        assert len(rows) in (0, len(reply["token_ids"]))
        self.tokens += reply["token_ids"]
        self.logprobs += [entry["logprob"] for entry in reply["logprobs"]["content"]]
        self.masks += rows
        self.events += 1

    def has_each_token_in_its_mask(self):
        return all(token in mask for token, mask in zip(self.tokens, self.masks, strict=True))


def body(prompt, form, stream, sampling):
    # With a new salt each request computes its whole prompt, so that equal requests round alike.
    extra_args = {"sampling_mask": form} if form else None
    sampling = {"logprobs": 0, "max_tokens": 12, "extra_args": extra_args, **sampling}
    return {"token_ids": prompt, "sampling_params": sampling, "stream": stream, "cache_salt": os.urandom(8).hex()}


def messages(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if "{" in line)


def generate(http, prompt=PROMPT, *, form=None, stream=False, after_each_event=lambda: None, **sampling):
    choices = [Choice() for _ in range(sampling.get("n", 1))]
    with http.stream("POST", GENERATE_ROUTE, json=body(prompt, form, stream, sampling)) as response:
        for message in messages(response):
            assert "error" not in message, message
            for reply in message["choices"]:
                assert isinstance(reply["sampling_mask"], (str if form == "packed" else list) | None)
                choices[reply["index"]].add(reply)
            after_each_event()
    return choices


def metric(http, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", http.get("/metrics").text, re.MULTILINE)[1])


@pytest.fixture(scope="module")
def qwen3_server():
    with start_server("Qwen/Qwen3-0.6B", vllm={"max_model_len": 256}) as server:
        yield server


@pytest.mark.parametrize("name", ["smollm2_server", pytest.param("qwen3_server", marks=pytest.mark.gpu)])
def test_every_client_of_one_seeded_request_gets_the_same_tokens_logprobs_and_masks(request, name, monkeypatch):
    server = request.getfixturevalue(name)
    sampling = {"top_k": 16, "top_p": 0.9, "seed": 7, "max_tokens": 12}
    monkeypatch.setenv("TEST_SERVER_TOKEN", server.token)
    turn = asyncio.run(ask_verifiers_train_client(server, sampling))
    prompt = turn.prompt_ids.tolist()

    (whole,) = generate(server.http, prompt, **sampling)
    assert whole.has_each_token_in_its_mask() and max(map(len, whole.masks)) > 1
    for form, stream in [(None, True), ("packed", False), ("packed", True)]:
        assert generate(server.http, prompt, form=form, stream=stream, **sampling) == [whole]
    assert turn.completion_ids.tolist() == whole.tokens
    assert turn.sampling_mask.counts.tolist() == list(map(len, whole.masks))
    assert turn.sampling_mask.ids.tolist() == [token for mask in whole.masks for token in mask]


async def ask_verifiers_train_client(server, sampling):
    from renderers import DefaultRendererConfig
    from verifiers.v1.clients.train import TrainClient
    from verifiers.v1.configs.client import TrainClientConfig
    from verifiers.v1.configs.sampling import SamplingConfig
    from verifiers.v1.dialects import ChatDialect

    url = f"{server.url}/v1"
    client = TrainClient(
        TrainClientConfig(base_url=url, api_key_var="TEST_SERVER_TOKEN", renderer=DefaultRendererConfig())
    )
    chat = {"model": server.model, "messages": [{"role": "user", "content": "Write a poem about autumn."}]}
    try:
        return (await client.get_response(ChatDialect(), chat, SamplingConfig(**sampling, cache_salt="own"))).tokens
    finally:
        await client.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [None, "packed"])
def test_each_of_three_choices_has_its_own_masks(tiny_server, form, stream):
    sampling = {"top_k": 8, "ignore_eos": True}
    choices = generate(tiny_server.http, form=form, stream=stream, n=3, seed=1, **sampling)
    alone = [generate(tiny_server.http, seed=1 + index, **sampling)[0] for index in range(3)]
    assert [(each.tokens, each.masks) for each in choices] == [(each.tokens, each.masks) for each in alone]
    assert choices[0].masks != choices[1].masks != choices[2].masks


@pytest.mark.parametrize("stop", ["token", "string"])
def test_a_stop_inside_a_streamed_chunk_ends_tokens_logprobs_and_masks_together(tiny_server, stop):
    sampling = {"top_k": 64, "seed": 3, "max_tokens": 40, "ignore_eos": True}
    (full,) = generate(tiny_server.http, **sampling)
    # Chunks end at tokens 0, 8, 16 and so on. Ids from 10 to 104 are single characters.
    last = next(
        i for i, token in enumerate(full.tokens) if i % 8 > 2 and full.tokens.index(token) == i and 9 < token < 105
    )
    text = AutoTokenizer.from_pretrained(tiny_server.model).decode(
        full.tokens[last - 1 : last + 1], skip_special_tokens=True
    )
    stops = {"stop_token_ids": [full.tokens[last]]} if stop == "token" else {"stop": [text]}
    (cut,) = generate(tiny_server.http, form="packed", stream=True, stream_interval=8, **sampling, **stops)
    assert cut == Choice(full.tokens[: last + 1], full.logprobs[: last + 1], full.masks[: last + 1])
    assert cut.events < len(cut.tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_requests_that_truncate_and_want_masks_get_them(tiny_server, stream):
    without = [{"temperature": 0}, {"temperature": 0, "top_k": 5, "form": "packed"}, {}, {"top_k": 5, "form": "none"}]
    with_masks = [{"top_k": 5}, {"top_k": -1, "top_p": 0.5}, {"min_p": 0.6, "form": "packed"}]
    with ThreadPoolExecutor(8) as pool:
        choices = list(
            pool.map(
                lambda ask: generate(tiny_server.http, stream=stream, ignore_eos=True, **ask)[0], without + with_masks
            )
        )
    assert all(len(choice.tokens) == 12 for choice in choices)
    assert all(choice.masks == [] for choice in choices[: len(without)])
    assert all(choice.has_each_token_in_its_mask() for choice in choices[len(without) :])


def test_an_unknown_form_is_refused_by_name(tiny_server):
    response = tiny_server.post(PROMPT, temperature=0, extra_args={"sampling_mask": "zip"})
    assert response.status_code == 400
    assert "extra_args.sampling_mask" in response.text


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The docs' CPU command, with SmolLM2's vocabulary, nearly flat logits, short steps and a small KV cache."""
    model, port = tmp_path_factory.mktemp("wide-model"), free_port()
    save_random_model(RandomModelConfig(num_layers=1, hidden_size=64, vocab_size=WIDE_VOCAB_SIZE), model)
    on_gpus, command = shell_commands(DOCS)[-2:]
    assert on_gpus in command
    command += f" --port {port} --dtype float32 --block-size 16 --num-gpu-blocks-override 130"
    command += " --max-num-seqs 16 --max-num-batched-tokens 64"
    environment = {"MODEL": str(model), "PRIME_RL_MAX_MASK_BYTES": str(13 * 2**20)}
    url = f"http://127.0.0.1:{port}"
    with (
        running(in_shell(command), url, model / "server.log", environment) as process,
        httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
    ):
        yield http, psutil.Process(process.pid)


def test_2000_wide_masks_grow_the_api_process_by_at_most_twice_their_packed_size(wide):
    """It comes first: memory that other requests had freed would hide the growth."""
    http, process = wide

    def ask(tokens):
        request = body(PROMPT, "packed", False, {**NEARLY_EVERYTHING, "max_tokens": tokens})
        return http.post(GENERATE_ROUTE, json=request).raise_for_status().json()["choices"][0]

    ask(4)
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, 2000)
        while not reply.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
    masks = SamplingMasks.from_base64(reply.result()["sampling_mask"])
    assert len(masks) == 2000 and masks.counts.min() > 0.99 * WIDE_VOCAB_SIZE
    assert masks.contains(reply.result()["token_ids"]).all()
    print(f"grew by {(peak - before) / masks.nbytes:.2f} times {masks.nbytes} bytes")
    assert 0.5 * masks.nbytes < peak - before <= 2 * masks.nbytes


def test_the_docs_client_reads_packed_masks_from_plain_vllm_serve(wide):
    names = {"url": str(wide[0].base_url).rstrip("/")}
    exec("".join(python_blocks(API, "The request") + python_blocks(API, "The reply")), names)
    assert names["masks"].contains(names["choice"]["token_ids"]).all()


def test_a_slow_reader_gets_merged_chunks_with_the_same_masks(wide):
    http, _ = wide
    sampling = {**NEARLY_EVERYTHING, "seed": 5, "max_tokens": 60}
    (whole,) = generate(http, form="packed", **sampling)
    finished = metric(http, "e2e_request_latency_seconds_count")

    def stall_until_generated():
        while metric(http, "e2e_request_latency_seconds_count") == finished:
            time.sleep(0.1)

    (slow,) = generate(http, stream=True, after_each_event=stall_until_generated, **sampling)
    assert slow == whole and slow.has_each_token_in_its_mask()
    assert slow.events < 60


def test_masks_stay_in_order_through_chunked_prefill_and_preemption(wide):
    http, _ = wide

    def ask(seed):
        prompt = list(range(200 + seed, 420))
        return generate(http, prompt, form="packed", stream=seed % 2 == 0, top_k=8, seed=seed, max_tokens=100)[0]

    with ThreadPoolExecutor(9) as pool:
        choices = list(pool.map(ask, range(9)))
    assert metric(http, "num_preemptions_total") > 0
    assert all(len(choice.tokens) == 100 and choice.has_each_token_in_its_mask() for choice in choices)
    assert all(len({tuple(mask) for mask in choice.masks}) > 10 for choice in choices)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_past_max_mask_bytes_fails_alone_and_stops_generating(wide, stream):
    http, _ = wide
    generated = metric(http, "generation_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(generate, http, top_k=8, max_tokens=150)
        ask = body(PROMPT, "lists", stream, {**NEARLY_EVERYTHING, "max_tokens": 1500})
        response = http.post(GENERATE_ROUTE, json=ask)
    last_message = json.loads(response.text[response.text.rindex('{"error"') :].splitlines()[0])
    assert last_message["error"]["code"] == 400
    assert "inference.max_mask_bytes" in last_message["error"]["message"]
    assert len(neighbour.result()[0].masks) == 150
    assert generate(http, top_k=8)[0].has_each_token_in_its_mask()
    assert metric(http, "generation_tokens_total") - generated < 1000
    assert metric(http, "num_requests_running") == 0
