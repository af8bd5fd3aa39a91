"""The `sft` command."""

from prime_rl.configs.commands import SFTConfig
from prime_rl.entrypoints.command import command
from prime_rl.launcher.commands import run_training
from prime_rl.launcher.resume import advice_after_stop


def main() -> None:
    command("sft", "Fine-tune a model on demonstrations.", SFTConfig, run_training, advice_after_stop)


if __name__ == "__main__":
    main()
