"""The `rl` command."""

from prime_rl.configs.commands import RLConfig
from prime_rl.entrypoints.command import command
from prime_rl.launcher.commands import run_training
from prime_rl.launcher.resume import advice_after_stop


def main() -> None:
    summary = "Train with RL: starts the inference server, the orchestrator and the trainer, and watches them."
    command("rl", summary, RLConfig, run_training, advice_after_stop)


if __name__ == "__main__":
    main()
