"""`export-model`: a checkpoint as a model folder."""

import argparse
from pathlib import Path


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="export-model",
        description="Write a run's checkpoint as a model folder with its tokenizer and chat template, "
        "which transformers and vLLM load. The run stays as it is, and may still be going.",
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder, or an adapter's, ours or PEFT's")
    parser.add_argument("--step", metavar="N", type=int, help="the checkpoint's step (default: the newest)")
    parser.add_argument("--output-dir", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="float32 (the default) is exactly what was trained; bfloat16 is half the size",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with an adapter's base"
    )
    lora = parser.add_argument_group("a LoRA run, which by default is merged").add_mutually_exclusive_group()
    lora.add_argument("--adapter", action="store_true", help="write only the adapter, as PEFT's files")
    lora.add_argument("--base", metavar="DIR", type=Path, help="the folder of the base, if it has moved")
    return parser


def run(arguments: argparse.Namespace) -> None:
    # Imported here so that --help, and then a mistake in the arguments, answer at once.
    from prime_rl.configs.shared import ModelConfig
    from prime_rl.errors import UserError
    from prime_rl.files.atomic import filling
    from prime_rl.launcher.console import log
    from prime_rl.launcher.saved_run import open_final_adapter, open_run
    from prime_rl.models.adapter_info import is_adapter
    from prime_rl.models.local import base_of, is_whole, local_model, names_adapter
    from prime_rl.run.provenance import prompts_of_model, prompts_of_run, record_for_model
    from prime_rl.transport.weights import ADAPTER_CONFIG_FILE

    source, saved, step = arguments.run.expanduser().absolute(), None, arguments.step
    model = ModelConfig(name=str(source), dtype=arguments.dtype, trust_remote_code=arguments.trust_remote_code)
    if not names_adapter(model):
        saved = open_final_adapter(arguments.run) or open_run(arguments.run)
        step = max(saved.steps, default=None) if step is None else step
        saved.require([] if step is None else [step])
        source = saved.folder.weights if step is None else saved.folder.checkpoint(step)
        model.trust_remote_code |= saved.config.model.trust_remote_code
    elif step is not None or arguments.adapter:
        raise UserError(f"{arguments.run} is an adapter and not a run, so --step and --adapter don't apply to it.")
    if (arguments.adapter or arguments.base) and not is_adapter(source):
        raise UserError(f"{arguments.run} did not use LoRA, so --adapter and --base don't apply to it.")
    if (base := arguments.base and arguments.base.expanduser().absolute()) and not is_whole(base):
        raise UserError(f"--base {arguments.base} is not a model folder with config.json and safetensors weights.")
    what, last = ("adapter", ADAPTER_CONFIG_FILE) if arguments.adapter else ("model", "config.json")
    with filling(arguments.output_dir.expanduser().resolve(), last=last) as scratch:
        from prime_rl.trainer.state.restoring import export_adapter, export_checkpoint

        if arguments.adapter:
            export_adapter(source, arguments.dtype, scratch)
        else:
            base = base or (saved.base_model() if saved else local_model(base_of(source, model), seed=0))
            export_checkpoint(
                source, model.model_copy(update={"name": str(base)}), scratch, saved.renderer if saved else None
            )
        if saved:
            record_for_model(scratch, prompts_of_run(saved.folder, saved.config.max_steps if step is None else step))
        else:
            record_for_model(scratch, prompts_of_model(source) | prompts_of_model(base))
    which = "" if not saved else " of the last step" if step is None else f" of step {step}"
    log(f"The {what}{which} is in {arguments.output_dir}")


def main() -> None:
    arguments = parser().parse_args()
    from prime_rl.entrypoints.command import allow_bytecode, stoppable

    allow_bytecode()
    with stoppable():
        run(arguments)


if __name__ == "__main__":
    main()
