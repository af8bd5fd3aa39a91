"""Who may ask for what, and malformed requests, on a server started as the docs say. The last test kills it."""

import json
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
import pytest

from prime_rl.transport.wire import CLAIM_HEADER, CLAIM_ROUTE, STATUS_ROUTE, TOKEN_VARIABLE, WEIGHTS_ROUTE
from tests.integration.runs import BIN
from tests.integration.servers import GENERATE_ROUTE, Server, free_port, running, shell_commands

DOCS = (Path(__file__).parents[2] / "docs/internals/server.md").read_text()
TOKEN = "of-the-server"
ABORT_ROUTE = "/inference/v1/abort_requests"
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    config, log, url = folder / "your.toml", folder / "server.log", f"http://127.0.0.1:{port}"
    table = re.search(r"```toml\n(.*?)```", DOCS, re.DOTALL)[1]
    config.write_text(f'output_dir = "{folder}"\nmodel.name = "{tiny_model}"\n{table}')
    command, *_ = shell_commands(DOCS)
    words = f"{command.replace(config.name, str(config))} --inference.port {port}".split()
    with (
        running([BIN / words[2], *words[3:]], url, log, {TOKEN_VARIABLE: TOKEN}) as process,
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120, trust_env=False) as http,
    ):
        yield Server(url, str(tiny_model), TOKEN, folder, log, process, http)


@pytest.fixture
def keyless(server):
    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        yield http


def test_whatever_changes_the_server_needs_the_token(server, keyless):
    paths = server.http.get("/openapi.json").json()["paths"]
    closed = {path for path in paths if "post" in paths[path] and keyless.post(path, json={}).status_code == 401}
    assert closed == {
        WEIGHTS_ROUTE,
        CLAIM_ROUTE,
        ABORT_ROUTE,
        "/prime/sleep",
        "/scale_elastic_ep",
        "/v1/responses/{response_id}/cancel",
    }
    for method, route in [("POST", "/a_later_route"), ("PUT", "/v1/completions"), ("DELETE", CLAIM_ROUTE)]:
        assert keyless.request(method, route).status_code == 401
    assert server.http.post(ABORT_ROUTE, json={"request_ids": ["none"]}).status_code == 200


def test_others_may_sample_from_a_claimed_server_but_not_change_it(server, keyless):
    holder, abort = {CLAIM_HEADER: "secret"}, {"request_ids": ["none"]}
    assert server.http.get(STATUS_ROUTE, headers=holder).status_code == 409
    assert server.http.post(CLAIM_ROUTE, json={"run": "mine", "holder": "secret"}).is_success
    assert keyless.post("/v1/chat/completions", json=CHAT).status_code == 200
    assert "in use by run mine" in server.http.post(ABORT_ROUTE, json=abort).text
    assert server.http.post(ABORT_ROUTE, json=abort, headers=holder).status_code == 200
    assert server.http.delete(CLAIM_ROUTE, headers={CLAIM_HEADER: "another"}).json()["claimed_by"] == "mine"
    assert server.http.delete(CLAIM_ROUTE, headers=holder).json()["claimed_by"] is None
    assert server.http.post(ABORT_ROUTE, json=abort).status_code == 200


def test_a_silent_run_keeps_its_claim_until_somebody_else_changes_the_server(server):
    holder = {CLAIM_HEADER: "silent"}
    assert server.http.post(CLAIM_ROUTE, json={"run": "slow", "holder": "silent", "lease_s": 1e-6}).is_success
    assert server.post([5], max_tokens=1, headers=holder).status_code == 200
    assert server.http.post(ABORT_ROUTE, json={"request_ids": ["none"]}).status_code == 200
    assert "Run slow has lost its claim" in server.post([5], max_tokens=1, headers=holder).text


MANY = 2_000_000
TOKENS = {"token_ids": [5], "sampling_params": {}}
MALFORMED = {
    "strings as ids": (GENERATE_ROUTE, lambda: TOKENS | {"token_ids": ["a"] * MANY}, "1 validation error"),
    "only the last": (GENERATE_ROUTE, lambda: TOKENS | {"token_ids": [5] * MANY + ["a"]}, f"token_ids.{MANY}"),
    "nested": (GENERATE_ROUTE, lambda: TOKENS | {"sampling_params": {"stop": [1] * MANY}}, "sampling_params.stop"),
    "a union": ("/v1/completions", lambda: {"prompt": [None] * MANY}, "prompt"),
    "a mapping": ("/v1/completions", lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(60_000))}, "logit_bias"),
    "many objects": ("/v1/chat/completions", lambda: {"messages": [{}] * MANY}, "at most 65536 fields"),
    "dozens of types": ("/v1/responses", lambda: {"input": [1] * MANY}, "input"),
    "parsed by its route": (ABORT_ROUTE, lambda: {"request_ids": [1] * MANY}, "request_ids"),
    "either of two types": ("/invocations", lambda: {"prompt": [None] * MANY}, "prompt"),
    "sound as another type": ("/invocations", lambda: {"messages": [{"role": "user", "content": [5] * MANY}]}, "error"),
}


@pytest.mark.parametrize(("route", "body", "complaint"), MALFORMED.values(), ids=MALFORMED)
def test_a_large_malformed_body_is_refused_without_describing_every_item(server, route, body, complaint):
    response = server.http.post(route, content=json.dumps(body()), headers={"Content-Type": "application/json"})
    assert response.status_code == 400
    assert complaint in response.text
    assert int(re.search(r"(\d+) validation error|$", response.text)[1] or 1) < 1000
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    assert int(peak_kib) * 1024 < psutil.Process(server.process.pid).memory_info().rss + 2**28


def test_an_error_quotes_only_the_ends_of_a_long_value(server):
    response = server.http.post("/v1/completions", json={"prompt": "a", "model": "/a" * MANY + "."})
    assert response.status_code == 404
    assert "does not exist" in response.text and len(response.text) < 5000


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/invocations"])
def test_a_large_sound_body_is_served_whole(server, route):
    parts = [{"type": "text", "text": "word"}] * 100
    body = CHAT | {"messages": [{"role": "user", "content": parts}]}
    assert server.http.post(route, json=body).json()["usage"]["prompt_tokens"] > 400
    assert server.post([5] * 2000, max_tokens=1).json()["usage"]["prompt_tokens"] == 2000


def test_the_command_fails_when_its_engine_is_killed_even_during_an_update(server):
    engines = psutil.Process(server.process.pid).children()
    for engine in engines:
        engine.suspend()
    with ThreadPoolExecutor(1) as thread:
        update = thread.submit(server.update_weights, 1, server.weights_dir)
        assert not wait([update], timeout=1).done
        for engine in engines:
            engine.kill()
        assert server.process.wait(timeout=60) == 1
    assert update.result().status_code == 500 and "engine has died" in server.log.read_text()
