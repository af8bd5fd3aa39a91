"""`export-model`: a checkpoint as a model folder."""

import argparse
from pathlib import Path


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="export-model",
        description="Write a run's checkpoint as a model folder with its tokenizer and chat template, "
        "which transformers and vLLM load. The run stays as it is, and may still be going.",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder")
    parser.add_argument("--step", metavar="N", type=int, help="the checkpoint's step (default: the newest)")
    parser.add_argument("--output-dir", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="float32 (the default) is exactly what was trained; bfloat16 is half the size",
    )
    return parser


def run(arguments: argparse.Namespace) -> None:
    # Imported here so that --help, and then a mistake in the arguments, answer at once.
    from prime_rl.configs.shared import ModelConfig
    from prime_rl.files.filling import filling
    from prime_rl.launcher.saved_run import open_run
    from prime_rl.launcher.saying import say

    saved = open_run(arguments.run)
    step = saved.steps[-1] if arguments.step is None else arguments.step
    saved.require([step])
    with filling(arguments.output_dir.expanduser().resolve(), last="config.json") as scratch:
        from prime_rl.trainer.restoring import export_checkpoint

        trusted = saved.config.model.trust_remote_code
        base = ModelConfig(name=str(saved.base_model()), dtype=arguments.dtype, trust_remote_code=trusted)
        export_checkpoint(saved.folder.checkpoint(step), base, scratch)
    say(f"The model of step {step} is in {arguments.output_dir}")


def main() -> None:
    arguments = parser().parse_args()
    from prime_rl.entrypoints.command import allow_bytecode, stoppable

    allow_bytecode()
    with stoppable():
        run(arguments)


if __name__ == "__main__":
    main()
