"""The client of a run's servers."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from prime_rl.configs.orchestrator import ClientConfig
from prime_rl.files.polling import exists_now
from prime_rl.orchestrator.servers.client import Affinity, InferenceClient, Weights
from prime_rl.orchestrator.servers.waiting import wait_until
from prime_rl.run.run import Run

__all__ = ["Affinity", "ServerPool"]


class ServerPool(InferenceClient):
    def __init__(self, config: ClientConfig, run: Run, check: Any) -> None:
        requirements: Any = SimpleNamespace(check=check)
        super().__init__(run.servers, config, run.id, requirements, partial(wait_until, run))
        self._run = run

    async def serve(self, version: int) -> None:
        run, folder = self._run, self._run.folder.broadcast(version)
        if version != self.version:
            if version:
                await wait_until(run, lambda: exists_now(folder), f"the weights of step {version} from the trainer")
            base = Path(run.model.name)
            await self.update_weights(Weights(version, folder if version else None, base, run.broadcast.timeout))
