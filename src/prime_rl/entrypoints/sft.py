"""The `sft` command."""

from prime_rl.configs.commands import SFTConfig
from prime_rl.entrypoints.command import command
from prime_rl.launcher.resume import advice_after_stop
from prime_rl.launcher.saying import say
from prime_rl.launcher.sft import run_sft
from prime_rl.run.folder import RunFolder


def _fine_tune(config: SFTConfig) -> None:
    if config.deployment.remote:
        say("deployment.remote has no effect in `sft`, which starts all its processes itself.")
    if run_sft(config):
        say(f"Finished. The {'adapter' if config.model.lora else 'model'} is in {RunFolder(config.run_dir).weights}")


def main() -> None:
    command("sft", "Fine-tune a model on demonstrations.", SFTConfig, _fine_tune, advice_after_stop)


if __name__ == "__main__":
    main()
