"""The policy version that the servers should hold, and getting it to them."""

import logging
from pathlib import Path

from prime_rl.configs.orchestrator import ClientConfig
from prime_rl.errors import UserError
from prime_rl.files.polling import exists_now
from prime_rl.orchestrator.hangs import patience
from prime_rl.orchestrator.servers.server import Server, ServerStuck
from prime_rl.orchestrator.servers.waiting import wait_until
from prime_rl.run.run import Run
from prime_rl.transport.weights import ADAPTER_FILE

logger = logging.getLogger(__name__)

SLOW_READ_BYTES_PER_S = 20e6  # a busy network disk


class WeightUpdates:
    def __init__(self, config: ClientConfig, run: Run) -> None:
        self._config, self._run = config, run
        self.version: int | None = None

    async def move_to(self, version: int) -> None:
        """Wait for the trainer to publish this version. It is due from then on."""
        if version:
            broadcast = self._run.folder.broadcast(version)
            await wait_until(
                self._run, lambda: exists_now(broadcast), f"the weights of step {version} from the trainer"
            )
        self.version = version

    async def load_anew(self, server: Server) -> None:
        """For a server that joins. Its version may stand for the weights of another run, or of a lost future."""
        if self.version:
            server.policy_version = 0
        await self.load(server)

    async def load(self, server: Server) -> None:
        while (version := self.version) is not None and server.policy_version != version:
            limit_s = self.limit_s(version)
            try:
                async with patience(limit_s, excused=lambda: False):
                    await (
                        server.load_weights(version, self._run.folder.broadcast(version))
                        if version
                        else _restore(server)
                    )
            except TimeoutError:
                raise ServerStuck(f"to load policy version {version}", limit_s, "weight_broadcast.timeout") from None

    def limit_s(self, version: int) -> float:
        """How long a server may take to load this version."""
        if self._run.broadcast.timeout is not None:
            return self._run.broadcast.timeout
        broadcast = self._run.folder.broadcast(version)
        size = _weight_bytes(broadcast)
        # The starting weights give the size of what comes by NCCL, and are read again for an adapter.
        if not size or (broadcast / ADAPTER_FILE).exists():
            size += _weight_bytes(Path(self._run.model.name))
        return self._config.timeout_s + size // SLOW_READ_BYTES_PER_S


async def _restore(server: Server) -> None:
    left = f"holds the weights of step {server.policy_version} of some run, and this run needs the starting weights"
    logger.info("The server at %s %s.", server.url, left)
    try:
        await server.load_weights(0, None)
    except UserError as error:
        raise UserError(f"The server {left}. {error}") from error


def _weight_bytes(folder: Path) -> int:
    try:
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    except OSError:  # the server will say what is wrong with it
        return 0
