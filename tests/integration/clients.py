"""The inference client with no orchestrator around it."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

from prime_rl.configs.orchestrator import ClientConfig
from prime_rl.orchestrator.client.client import InferenceClient, Requirements, Weights

STARTING_WEIGHTS = Weights(0, None, Path())


async def wait(ready, what):
    async with asyncio.timeout(120):
        while not ready():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def client_of(server, weights=STARTING_WEIGHTS, *, run_id="run", url=None, **config):
    """A client whose server holds `weights`. What stops its watch is raised in an ExceptionGroup."""
    urls, requirements = [url or server.url], Requirements({}, token_count=0)
    client = InferenceClient(urls, ClientConfig(**config), run_id, requirements, wait, server.token)
    async with asyncio.TaskGroup() as background:
        watch = background.create_task(client.keep_watch())
        await client.update_weights(weights)
        yield client
        watch.cancel()
