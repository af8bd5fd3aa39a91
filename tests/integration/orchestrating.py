"""Run the orchestrator in this process, and put faults between it and a real server."""

import asyncio
import json
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import aiohttp
import numpy as np
import torch
from aiohttp import web
from transformers import AutoModelForCausalLM

from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.orchestrator.client.generation import Request
from prime_rl.orchestrator.loop import orchestrate
from prime_rl.rollouts.batch import read_batch
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import read_report
from prime_rl.run.run import Run
from prime_rl.transport.wire import CLAIM_HEADER, MIN_VERSION_HEADER, REPLICA_HEADER, TOKEN_VARIABLE
from tests.integration.servers import GENERATE_ROUTE

PROBE = str(Path(__file__).with_name("probe_taskset.py"))
REWARD = "train/agg/all/agent/reward/mean"
SAMPLING = {"top_p": 0.9, "max_completion_tokens": 6}
REQUEST = Request("whole", [4, 50, 51, 52, 2, 5], [], 40, TrainSamplingConfig(top_p=0.99), seed=3)


def probe(*prompts, name="probe", **source):
    return {"name": name, "env": {"taskset": {"id": PROBE, **({"prompts": prompts} if prompts else {})}}, **source}


def settings(*sources, sampling=SAMPLING, **config):
    train = {"sampling": sampling, "source": list(sources) or [probe()]}
    return OrchestratorConfig(**{"batch_size": 8, "group_size": 4, "train": train, **config})


def play(server, folder, config, keep_all_groups=False, **fields):
    """One step with no trainer, unless `fields` of Run say otherwise. Returns the run folder."""
    defaults = {"max_steps": 1, "seq_len": 128, "servers": [server.url], "solo": True, "wait_timeout_s": 120}
    run = Run(RunFolder(folder), ModelConfig(name=server.model), id=folder.name, **defaults | fields)
    with mock.patch.dict(os.environ, {TOKEN_VARIABLE: server.token}):
        orchestrate(config.with_eval_limit(), run, keep_all_groups)
    return run.folder


def rollouts(folder, step=1):
    return read_batch(folder.batch(step)).rollouts


def metrics(folder, step=1, part="orchestrator"):
    return read_report(folder, step, part).metrics


def prompt_of(rollout):
    return tuple(rollout.token_ids[: rollout.sampled.argmax()].tolist())


class Reference:
    def __init__(self, weights):
        self.model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).requires_grad_(False)

    def assert_replays(self, rollout):
        """Checks weights, tokens, positions and masks at once: transformers must get the rollout's logprobs."""
        tokens, sampled = torch.tensor(rollout.token_ids).long(), torch.tensor(rollout.sampled)
        logits = self.model(tokens[None]).logits[0, :-1][sampled[1:]] / rollout.temperature
        kept = torch.full_like(logits, -torch.inf)
        for row, ids in enumerate(rollout.masks.to_lists()):
            kept[row, ids] = logits[row, ids]
        expected = kept.log_softmax(-1).gather(1, tokens[sampled, None])[:, 0]
        np.testing.assert_allclose(rollout.logprobs, expected, atol=1e-4)
        if (sent := rollout.fields.get("mask_logprobs")) is not None:
            assert sent.dtype == np.float16
            np.testing.assert_allclose(sent, kept.log_softmax(-1)[kept.isfinite()], rtol=2**-11, atol=1e-4)


class Proxy:
    """Passes everything on to a real server. `tamper(route, request, reply)` may return another reply's bytes.

    `rewrite(request)` may change a request to generate before it is passed on.
    """

    def __init__(self, target, tamper, rewrite=None):
        self.target, self.tamper, self.rewrite = target, tamper, rewrite
        self.requests = []  # the bodies sent to the generate route
        self.replicas = []  # the one that each of those asked for
        self.abandoned = 0  # requests whose client hung up

    async def handle(self, request):
        body = await request.read()
        sent = json.loads(body or "{}")
        if request.path == GENERATE_ROUTE:
            self.requests.append(sent)
            self.replicas.append(request.headers.get(REPLICA_HEADER))
            if self.rewrite:
                self.rewrite(sent)
                body = json.dumps(sent)
        names = ("Authorization", "Content-Type", CLAIM_HEADER, MIN_VERSION_HEADER)
        headers = {name: request.headers[name] for name in names if name in request.headers}
        try:
            async with aiohttp.request(request.method, self.target + request.path, data=body, headers=headers) as real:
                reply = await real.read()
            reply = (self.tamper(request.path, sent, reply) if self.tamper else None) or reply
            response = web.StreamResponse(status=real.status)
            await response.prepare(request)
            await response.write(reply)
            if isinstance(reply, Unfinished):
                await asyncio.Event().wait()
            return response
        except asyncio.CancelledError:
            self.abandoned += 1
            raise


class Unfinished(bytes):
    """A reply after which the connection stays open, and silent."""


@contextmanager
def proxy(server, tamper=None, rewrite=None):
    between, loop = Proxy(server.url, tamper, rewrite), asyncio.new_event_loop()

    async def start():
        runner = web.ServerRunner(web.Server(between.handle, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = loop.run_until_complete(start())
    between.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield between
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
