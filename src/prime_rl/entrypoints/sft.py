"""The `sft` command."""

from prime_rl.configs.commands import SFTConfig
from prime_rl.entrypoints.command import command
from prime_rl.launcher.saying import say
from prime_rl.launcher.sft import run_sft


def _fine_tune(config: SFTConfig) -> None:
    weights = run_sft(config)
    if not config.dry_run:
        say(f"Finished. The {'adapter' if config.model.lora else 'model'} is in {weights}")


def main() -> None:
    command("sft", "Fine-tune a model on demonstrations.", SFTConfig, _fine_tune)
