"""The `inference` command: a server alone, for runs that name it in `orchestrator.client.base_url`."""

from prime_rl.configs.commands import RLConfig
from prime_rl.entrypoints.command import command
from prime_rl.launcher.commands import run_server


def main() -> None:
    summary = "Serve a run's starting model. With PRIME_RL_TOKEN set, it takes weight updates from under output_dir."
    command("inference", summary, RLConfig, run_server)
