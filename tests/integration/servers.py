"""Real inference servers for tests."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import httpx
import msgspec

from prime_rl.configs.inference import InferenceConfig
from prime_rl.models.folder import fetch
from prime_rl.transport.wire import LOOPBACK, STATUS_ROUTE, TOKEN_VARIABLE, WEIGHTS_ROUTE, ServerStatus, usable_port

GENERATE_ROUTE = "/inference/v1/generate"
MODEL_FILES = ["*.json", "*.jinja", "*.safetensors", "merges.txt"]
START_TIMEOUT_S = 300
SERVE = """
import json, pathlib, sys
from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.inference.server import serve
config, model, weights_dir = json.loads(sys.argv[1])
serve(InferenceConfig(**config), ModelConfig(**model), pathlib.Path(weights_dir))
"""


@dataclass(frozen=True)
class Server:
    url: str  # with no /v1
    model: str  # its local folder, and its name in requests
    token: str
    weights_dir: Path
    log: Path
    process: subprocess.Popen  # the API process; the engine is its child
    http: httpx.Client  # sends the token

    def status(self):
        return msgspec.json.decode(self.http.get(STATUS_ROUTE).raise_for_status().content, type=ServerStatus)

    def post(self, prompt, *, headers=None, **sampling):
        """The HTTP response to one unstreamed request."""
        return self.http.post(GENERATE_ROUTE, json={"token_ids": prompt, "sampling_params": sampling}, headers=headers)

    def generate(self, prompt, **sampling):
        """The first choice of one unstreamed request."""
        response = self.post(prompt, **sampling)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    def begin(self, prompt, *, stream, **sampling):
        """Send a request and read nothing. Closing the connection that this returns hangs up."""
        body = json.dumps({"token_ids": prompt, "sampling_params": sampling, "stream": stream})
        connection = HTTPConnection(self.url.removeprefix("http://"))
        connection.request("POST", GENERATE_ROUTE, body, {"Content-Type": "application/json"})
        return closing(connection)

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        (value,) = [float(line.split()[-1]) for line in lines if line.startswith(name + "{")]
        return value

    def wait_for_metric(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} never became {value}"
            time.sleep(0.01)

    def update_weights(self, version, path):
        return self.http.post(WEIGHTS_ROUTE, json={"version": version, "path": str(path)})


def local_folder(model):
    return Path(model) if Path(model).is_dir() else fetch(model, MODEL_FILES)


def free_port():
    return usable_port(LOOPBACK, None)


def shell_commands(page):
    """The `bash` blocks of a page of the docs, each on one line."""
    return [" ".join(block.replace("\\\n", "").split()) for block in re.findall(r"```bash\n(.*?)```", page, re.DOTALL)]


def in_shell(command):
    """The arguments that run a line of the docs in this virtual environment, as `uv run` would."""
    line = f'exec env "PATH={Path(sys.executable).parent}:$PATH" {command.removeprefix("uv run ")}'
    return ["bash", "-c", line]


@contextmanager
def running(command, url, log, env):
    """Run a server's command in a process group of its own, from when `url` is healthy."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        with httpx.Client(trust_env=False) as http:
            while True:
                with suppress(httpx.TransportError):
                    if http.get(f"{url}/health").is_success:
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The server did not start:\n{log.read_text()[-8000:]}")
                time.sleep(0.1)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def start_server(model, *, dtype="bfloat16", weights_dir=None, token=None, env=None, **config):
    """Serve a model folder or hub id on a free loopback port. `config` holds fields of `InferenceConfig`."""
    settings = InferenceConfig(**{"port": free_port(), "kv_cache_bytes": 2**28, **config})
    url, token = f"http://127.0.0.1:{settings.port}", token or secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as scratch:
        log, weights_dir = Path(scratch, "server.log"), Path(weights_dir or scratch)
        arguments = [settings.model_dump(), {"name": str(local_folder(model)), "dtype": dtype}, str(weights_dir)]
        command = [sys.executable, "-c", SERVE, json.dumps(arguments)]
        headers = {"Authorization": f"Bearer {token}"}
        with (
            running(command, url, log, {TOKEN_VARIABLE: token, **(env or {})}) as process,
            httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http,
        ):
            yield Server(url, arguments[1]["name"], token, weights_dir, log, process, http)
