"""The `sft` command."""

from prime_rl.configs.commands import SFTConfig
from prime_rl.entrypoints.command import command
from prime_rl.launcher.resume import advice_after_stop
from prime_rl.launcher.saying import say
from prime_rl.launcher.sft import start_sft
from prime_rl.run.folder import RunFolder


def _fine_tune(config: SFTConfig) -> None:
    if config.deployment.remote:
        say("deployment.remote has no effect in `sft`, which starts all its processes itself.")
    if start_sft(config):
        say(f"Finished. The {'adapter' if config.model.lora else 'model'} is in {RunFolder(config.run_dir).weights}")


def _advice(config: SFTConfig) -> str:
    return advice_after_stop(config.as_rl()) + ("" if config.ckpt else " `sft` saves checkpoints only with --ckpt.")


def main() -> None:
    command("sft", "Fine-tune a model on demonstrations.", SFTConfig, _fine_tune, _advice)


if __name__ == "__main__":
    main()
