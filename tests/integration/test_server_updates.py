"""Weight updates and access, on a server of this file's own.

It is cramped on purpose, and its model's generation_config.json asks for sampling that nobody wants.
"""

import base64
import json
import re
import runpy
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from prime_rl.checksums import weight_checksums
from prime_rl.configs.shared import RandomModelConfig
from prime_rl.files.records import write_record
from prime_rl.tiny_model import save_random_model
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE, ADAPTER_FILE, CHECKSUMS_FILE
from prime_rl.transport.wire import MIN_VERSION_HEADER, STATUS_ROUTE, TOKEN_VARIABLE, WEIGHTS_ROUTE
from tests.integration.reference import assert_sampled_from, load_model, logits_of, served_logprobs
from tests.integration.servers import GENERATE_ROUTE, free_port, start_server
from tests.manual import API, ROOT, python_blocks, spans, table_rows
from tests.peft_adapters import read_adapter, save_adapter

PROMPT = list(range(20, 70))
SAMPLING = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0, "seed": 0}
MAX_REQUEST_BYTES = 50_000
NORM = "model.norm.weight"
LORA_A = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    """Two models that differ in every tensor."""
    folders = [tmp_path_factory.mktemp("policies") / "a"]
    folders.append(folders[0].with_name("b"))
    for seed, folder in enumerate(folders):
        save_random_model(RandomModelConfig(), folder, seed)
        tensors = load_file(folder / "model.safetensors")
        for tensor in tensors.values():
            tensor.mul_(torch.empty_like(tensor).uniform_(1, 2, generator=torch.Generator().manual_seed(seed)))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    unwanted = {"do_sample": True, "top_k": 20, "temperature": 0.6, "repetition_penalty": 1.5, "max_new_tokens": 3}
    (folders[0] / "generation_config.json").write_text(json.dumps(unwanted))
    return folders


@pytest.fixture(scope="module")
def cramped_server(policies):
    with start_server(
        policies[0],
        dtype="float32",
        weights_dir=policies[0].parent,
        max_request_bytes=MAX_REQUEST_BYTES,
        vllm={"max_model_len": 1024, "num_gpu_blocks_override": 66, "max_num_batched_tokens": 32, "max_num_seqs": 16},
    ) as server:
        yield server


@pytest.fixture
def server(cramped_server, policies):
    assert cramped_server.update_weights(1, policies[0]).is_success
    return cramped_server


def assert_serves(server, folder):
    assert_sampled_from(load_model(folder), PROMPT, server.generate(PROMPT, top_k=8, **SAMPLING), top_k=8)


def test_the_models_generation_config_does_not_change_sampling(server, policies):
    model = load_model(policies[0])
    assert_sampled_from(model, PROMPT, server.generate(PROMPT, **SAMPLING))

    # Unlike the token route, the OpenAI routes fill in a model's defaults if vLLM is allowed to.
    body = {"prompt": PROMPT, "return_token_ids": True, **SAMPLING}
    (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
    expected = logits_of(model, PROMPT, choice["token_ids"]).log_softmax(-1)[range(8), choice["token_ids"]]
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"]), expected)


def test_chunked_and_preempted_requests_have_one_right_mask_a_token(server, policies):
    prompts, before = [[i, *PROMPT] * 2 for i in range(10, 22)], server.metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(len(prompts)) as pool:
        choices = list(pool.map(lambda p: server.generate(p, top_k=4, **{**SAMPLING, "max_tokens": 100}), prompts))
    assert server.metric("vllm:num_preemptions_total") > before
    model = load_model(policies[0])
    for prompt, choice in zip(prompts, choices, strict=True):
        assert_sampled_from(model, prompt, choice, top_k=4)


def test_an_update_serves_the_given_weights_and_nothing_cached_under_the_old(server, policies):
    assert_serves(server, policies[0])
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert_serves(server, policies[0])
    assert server.metric("vllm:prefix_cache_hits_total") > hits

    assert server.update_weights(2, policies[1]).json()["policy_version"] == server.status().policy_version == 2
    assert_serves(server, policies[1])


def test_a_request_in_flight_goes_on_under_the_new_weights(server, policies):
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.generate, PROMPT, **{**SAMPLING, "max_tokens": 900})
        server.wait_for_metric("vllm:num_requests_running", 1)
        assert server.update_weights(2, policies[1]).is_success
    choice = reply.result()
    tokens = choice["token_ids"]
    assert [span["version"] for span in choice["weight_versions"]] == ["1", "2"]
    for span, folder in zip(choice["weight_versions"], policies, strict=True):
        expected = logits_of(load_model(folder), PROMPT, tokens).log_softmax(-1)[range(900), tokens]
        part = slice(span["start"], span["end"])
        torch.testing.assert_close(served_logprobs(choice)[part], expected[part], atol=1e-4, rtol=0)


def test_repeating_an_update_keeps_the_prefix_cache(server, policies):
    assert_serves(server, policies[0])
    hits = server.metric("vllm:prefix_cache_hits_total")
    assert server.update_weights(1, policies[0]).is_success
    assert_serves(server, policies[0])
    assert server.metric("vllm:prefix_cache_hits_total") > hits


@pytest.mark.parametrize(("header", "status"), [("0", 200), ("1", 200), ("2", 409), ("newest", 400)])
def test_a_request_is_not_served_by_weights_older_than_it_asks_for(server, header, status):
    assert server.post(PROMPT, max_tokens=1, headers={MIN_VERSION_HEADER: header}).status_code == status


def edited(**changes):
    def edit(file):
        tensors = load_file(file) | changes
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)

    return edit


def as_pickle(file):
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()


def linked_from_outside(file):
    outside = file.parents[2] / "outside.safetensors"
    file.symlink_to(file.replace(outside))


def with_checksums_of_one_tensor(file):
    write_record(file.with_name(CHECKSUMS_FILE), weight_checksums([(NORM, load_file(file)[NORM])]))


def announced_by_nccl(file):
    from prime_rl.inference.nccl_sender import NcclSender

    NcclSender("127.0.0.1", 1, 1)(file.parent, load_file(file).items(), wait=Path.exists)


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "Can't read"),
        (lambda file: shutil.rmtree(file.parent), "no safetensors"),
        (as_pickle, "no safetensors"),
        (linked_from_outside, "outside"),
        (edited(**{NORM: None}), f"{NORM} is absent"),
        (edited(**{NORM: torch.ones(64)}), f"{NORM} is (64,)"),
        (edited(extra=torch.ones(1)), "extra is (1,)"),
        (edited(**{NORM: torch.full([128], torch.nan)}), "NaN"),
        (edited(**{"norm.weight": torch.ones(128)}), "twice"),
        (edited(**{"lm_head.weight": torch.ones(128, 128)}), "are tied in the served model"),
        (lambda file: file.with_name(CHECKSUMS_FILE).write_text("{"), f"{CHECKSUMS_FILE} is missing or damaged"),
        (with_checksums_of_one_tensor, f"{CHECKSUMS_FILE} is of other weights"),
        (announced_by_nccl, "weight_broadcast.type"),
    ],
)
def test_a_bad_update_is_refused_and_the_old_weights_serve_on(server, policies, tmp_path, damage, complaint):
    folder = shutil.copytree(policies[1], server.weights_dir / tmp_path.name)
    damage(folder / "model.safetensors")
    response = server.update_weights(2, folder)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]
    assert server.status().policy_version == 1
    assert_serves(server, policies[0])


def test_another_trainers_update_is_served_with_a_warning_that_nothing_proves_it(server, policies, tmp_path):
    """Such a trainer may leave out the prefix, and write the tied head and the rotary frequencies."""
    tensors = {name.removeprefix("model."): each for name, each in load_file(policies[1] / "model.safetensors").items()}
    tensors |= {"lm_head.weight": tensors["embed_tokens.weight"].clone(), "rotary_emb.inv_freq": torch.ones(16)}
    (folder := server.weights_dir / tmp_path.name).mkdir()
    save_file(tensors, folder / "model.safetensors")
    assert server.update_weights(7, folder).is_success
    assert_serves(server, policies[1])
    assert f"version 7 without proof: the update has no {CHECKSUMS_FILE}" in server.log.read_text()


def test_the_example_of_an_outside_loop_learns_with_ratios_of_one(server, policies, monkeypatch, capsys):
    monkeypatch.setenv(TOKEN_VARIABLE, server.token)
    folder = server.weights_dir / "outside"
    runpy.run_path(ROOT / "examples/outside_loop.py")["train"](server.url, str(folder), steps=16, lr=1e-3)
    lines = re.findall(r"reward (\S+), ratios within (\S+) of 1", capsys.readouterr().out)
    rewards, errors = np.array(lines, float).T
    assert len(rewards) == 16 and errors.max() <= 1e-4
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.1, rewards
    assert server.status().policy_version == 16 and server.status().unproven
    assert_serves(server, folder)

    exec(python_blocks(API, "With a trainer of your own")[-1], {"folder": folder})
    assert server.update_weights(17, folder).is_success and server.status().unproven is None


def test_a_reply_is_as_the_api_page_says(server, policies):
    names = {"url": server.url}
    exec("".join(python_blocks(API, "The request") + python_blocks(API, "The reply")), names)
    choice, tokens = names["choice"], names["choice"]["token_ids"]
    assert choice.keys() == {field for row in table_rows(API, "The reply") for field in spans(row[0])}
    assert choice["weight_versions"] == [{"version": "1", "start": 0, "end": len(tokens)}]
    masks_checksum = int.from_bytes(base64.b64decode(choice["sampling_mask"])[-4:], "little")
    assert choice["mask_seal"] == zlib.crc32(np.array(tokens, "<i4").tobytes(), masks_checksum)

    logits = logits_of(load_model(policies[0]), names["request"]["token_ids"], tokens)
    each_token = zip(tokens, names["logprobs"], names["masks"].to_lists(), names["rows"], logits, strict=True)
    for token, logprob, mask, row, own_logits in each_token:
        expected = own_logits[mask].log_softmax(0).numpy()
        assert logprob == pytest.approx(expected[mask.index(token)], abs=1e-4)
        assert row == pytest.approx(expected, abs=1e-2)  # float16


def test_adapters_full_weights_and_the_start_follow_one_another_with_nothing_left_over(server, policies, tmp_path):
    def update(version, path, model):
        """The prompt is in the prefix cache at each update, and no request has a salt."""
        status = server.http.post(WEIGHTS_ROUTE, json={"version": version, "path": path and str(path)}).json()
        assert status["policy_version"] == version
        assert status["unproven"] is None or path == policies[1]
        hits = [server.metric("vllm:prefix_cache_hits_total")]
        for _ in range(2):
            assert_sampled_from(model, PROMPT, choice := server.generate(PROMPT, top_k=8, **SAMPLING), top_k=8)
            hits.append(server.metric("vllm:prefix_cache_hits_total"))
        assert hits[0] == hits[1] < hits[2]
        return choice["logprobs"]

    wide, narrow = (server.weights_dir / f"{tmp_path.name}-{name}" for name in ("wide", "narrow"))
    with_wide = save_adapter(policies[0], wide)
    with_narrow = save_adapter(policies[0], narrow, r=2, target_modules=["v_proj"], modules_to_save=["model.norm"])
    first = update(2, wide, with_wide)
    update(3, narrow, with_narrow)
    update(4, policies[1], load_model(policies[1]))
    assert update(5, wide, with_wide) == first
    update(0, None, load_model(policies[0]))
    update(1, policies[1], load_model(policies[1]))
    update(0, None, load_model(policies[0]))
    assert "needs a path" in server.http.post(WEIGHTS_ROUTE, json={"version": 1}).text

    (narrow / CHECKSUMS_FILE).unlink()  # as from another trainer
    assert server.update_weights(1, narrow).json()["unproven"] == f"the update has no {CHECKSUMS_FILE}"
    assert_sampled_from(with_narrow, PROMPT, server.generate(PROMPT, top_k=8, **SAMPLING), top_k=8)


def configured(**changes):
    def edit(file):
        config = file.with_name(ADAPTER_CONFIG_FILE)
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return edit


def with_checksums_of_a_full_update(file):
    write_record(file.with_name(CHECKSUMS_FILE), weight_checksums(load_file(file).items()))


def on_another_base(file):
    save_adapter(file.parents[1] / "b", file.parent)


def on_the_tied_head(file):
    save_adapter(file.parents[1] / "a", file.parent, target_modules=["lm_head"])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (on_another_base, "another base than the server's: they differ in model.embed_tokens.weight, "),
        (on_the_tied_head, "ties its head to its embedding"),
        (edited(**{LORA_A: torch.ones(4, 128)}), f"not the trained one. It differs in {LORA_A}."),
        (edited(**{LORA_A: torch.ones(4, 64)}), "(128, 64) in it and (128, 128) in the served model"),
        (edited(**{LORA_A: torch.full([4, 128], torch.inf)}), "NaN or infinity"),
        (edited(**{LORA_A: None}), "only one of lora_A and lora_B"),
        (edited(extra=torch.ones(1)), "extra is (1,) in it and absent"),
        (configured(lora_alpha=7), "It differs in its scale."),
        (configured(use_dora=True), "only plain LoRA"),
        (lambda file: file.with_name(ADAPTER_CONFIG_FILE).unlink(), f"{ADAPTER_CONFIG_FILE} is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "Can't read"),
        (lambda file: shutil.copy(file, file.with_name("model.safetensors")), "both an adapter and other weights"),
        (with_checksums_of_a_full_update, "is missing or damaged"),
        (linked_from_outside, "outside"),
    ],
)
def test_a_bad_adapter_is_refused_and_the_old_weights_serve_on(server, policies, tmp_path, damage, complaint):
    save_adapter(policies[0], folder := server.weights_dir / tmp_path.name)
    damage(folder / ADAPTER_FILE)
    response = server.update_weights(2, folder)
    assert response.status_code == 400
    assert complaint in response.json()["error"]["message"]
    assert server.status().policy_version == 1
    assert_serves(server, policies[0])


def test_weights_load_only_from_under_the_servers_folder(server, tiny_model):
    for path in (tiny_model, server.weights_dir / ".." / tiny_model.name, "some/hub-id"):
        assert "outside" in server.update_weights(2, path).json()["error"]["message"]
    assert server.http.post(WEIGHTS_ROUTE, json={"version": "two"}).status_code == 400
    assert server.status().policy_version == 1


def test_on_loopback_only_the_weight_route_needs_the_token(server, policies):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            response = stranger.post(WEIGHTS_ROUTE, json={"version": 2, "path": str(policies[1])}, headers=headers)
            assert response.status_code == 401
        assert stranger.get(STATUS_ROUTE).json()["policy_version"] == 1


def test_the_routes_of_vllms_dev_mode_are_closed(server):
    assert {server.http.post(route).status_code for route in ("/collective_rpc", "/pause", "/update_weights")} == {404}


def test_the_token_is_in_no_log_or_argument_and_all_sockets_are_on_loopback(server):
    api = psutil.Process(server.process.pid)
    processes = [api, *api.children(recursive=True)]
    assert server.token not in server.log.read_text() + str([process.cmdline() for process in processes])
    addresses = {end.ip for p in processes for link in p.net_connections() for end in (link.laddr, link.raddr) if end}
    assert addresses == {"127.0.0.1"}


@pytest.mark.parametrize("declares_length", [True, False])
def test_an_oversized_request_is_refused_by_the_settings_name(server, declares_length):
    body = json.dumps({"token_ids": [20] * MAX_REQUEST_BYTES, "sampling_params": {}}).encode()
    content = body if declares_length else iter([body])
    response = server.http.post(GENERATE_ROUTE, content=content, headers={"Content-Type": "application/json"})
    assert response.status_code == 413
    assert "inference.max_request_bytes" in response.text
    assert server.generate(PROMPT, max_tokens=1)["token_ids"]


def test_a_server_with_raw_logprobs_and_rounded_weights_gives_the_rounded_models_own(policies, tmp_path):
    """Two settings share one server, since its start takes longer than all else here."""
    update = shutil.copytree(policies[1], tmp_path / "update")
    write_record(update / CHECKSUMS_FILE, weight_checksums(load_file(update / "model.safetensors").items()))
    stale = shutil.copytree(update, tmp_path / "stale")
    shutil.copy(policies[0] / "model.safetensors", stale)
    with start_server(policies[0], dtype="float32", logprobs="raw", weight_bits=3, weights_dir=tmp_path) as server:
        assert (server.status().logprobs, server.status().weight_bits) == ("raw", 3)
        assert server.status().no_deltas == "it rounds its weights"
        assert server.post(PROMPT, top_k=2, extra_args={"mask_logprobs": True}).status_code == 400
        choices = [server.generate(PROMPT, top_k=2, temperature=0.5, **SAMPLING)]
        assert "not the trained ones" in server.update_weights(1, stale).text
        assert server.update_weights(1, update).raise_for_status().json()["unproven"] is None
        choices.append(server.generate(PROMPT, top_k=2, temperature=0.5, **SAMPLING))
        save_adapter(policies[0], tmp_path / "adapter")
        assert server.update_weights(2, tmp_path / "adapter").raise_for_status().json()["unproven"] is None
        choices.append(server.generate(PROMPT, top_k=2, temperature=0.5, **SAMPLING))
        assert server.http.post(WEIGHTS_ROUTE, json={"version": 0}).raise_for_status().json()["unproven"] is None
        assert server.generate(PROMPT, top_k=2, temperature=0.5, **SAMPLING)["logprobs"] == choices[0]["logprobs"]

        engines = psutil.Process(server.process.pid).children()
        server.process.kill()
        assert not psutil.wait_procs(engines, timeout=30)[1], "an engine outlived its server"
    merged, adapter = load_model(policies[0]), read_adapter(tmp_path / "adapter")
    for name, weight in merged.named_parameters():  # PEFT's merge differs in the last bit, which may tip a rounding
        weight.copy_(adapter.merge(name, weight))
    for model, choice in zip([*map(load_model, policies), merged], choices, strict=True):
        for matrix in (each for each in model.parameters() if each.ndim == 2):
            step = matrix.abs().amax(1, keepdim=True) / 3
            matrix.copy_(((matrix / step).round() * step).nan_to_num())  # the padding token's row is all zeros
        logits, tokens = logits_of(model, PROMPT, choice["token_ids"]), choice["token_ids"]
        torch.testing.assert_close(served_logprobs(choice), logits.log_softmax(-1)[range(8), tokens])
        assert all(token in top for token, top in zip(tokens, logits.topk(2).indices, strict=True))


@pytest.mark.gpu
def test_weights_and_adapters_sent_by_nccl_are_served(policies, tmp_path):
    from prime_rl.inference.nccl_sender import NcclSender

    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each side")
    vllm = {"weight_transfer_config": {"backend": "nccl"}, "enforce_eager": True, "gpu_memory_utilization": 0.3}
    sender = NcclSender("127.0.0.1", free_port(), num_infer_gpus=1)

    def wait(path):
        while not path.exists():
            server.status()
        return True

    def send(destination, source):
        def describe(folder):
            for name in (ADAPTER_CONFIG_FILE, CHECKSUMS_FILE):
                shutil.copy(source / name, folder)

        with torch.cuda.device(1):
            tensors = load_file(next(source.glob("*.safetensors")), device="cuda:1")
            sender(destination, tensors.items(), wait, describe if source == tmp_path else None)

    models = {folder: load_model(folder) for folder in policies}
    models[tmp_path] = save_adapter(policies[0], tmp_path, dtype=torch.bfloat16).float()
    with start_server(policies[0], vllm=vllm) as server, ThreadPoolExecutor(1) as pool:
        for version, source in enumerate([policies[1], tmp_path, policies[0]], 1):
            destination = Path(server.weights_dir, f"step_{version}")
            sent = pool.submit(send, destination, source)
            while not (destination.exists() or sent.done()):
                server.status()
            assert server.update_weights(version, destination).is_success
            sent.result()
            assert f"version {version}, which matches the trainer's checksums" in server.log.read_text()
            choice = server.generate(PROMPT, **SAMPLING)
            expected = logits_of(models[source], PROMPT, choice["token_ids"]).log_softmax(-1)
            got = served_logprobs(choice)
            torch.testing.assert_close(got, expected[range(8), choice["token_ids"]], atol=0.05, rtol=0)
