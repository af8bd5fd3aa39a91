"""The `evals` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prime_rl.configs.commands import CommandConfig, EvalsConfig, RunConfig, SFTConfig
from prime_rl.configs.layers import Layer, command_line_layers
from prime_rl.configs.loading import named_after_file, validate
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.configs.tree import flatten, merge
from prime_rl.entrypoints.command import command
from prime_rl.launcher.evals import folder_name, run_evals
from prime_rl.launcher.saved_run import defaults_version, open_run, require_run, stored_config
from prime_rl.run.folder import RunFolder

SUMMARY = """\
Score a model on the eval sources, or on the held-out part of the training sources, with no trainer.

  evals @ config.toml                     the model of that config; a training config works as it is
  evals @ config.toml --model.name MODEL  another model, with no warm start
  evals RUN [--steps 10,20]               a run's checkpoints, with its settings unless files or flags follow

The results go to a folder of their own: the run's name with `-evals` added, unless --run.name is given."""

# What a training config says about its trainer and its launch has no bearing here.
NO_TRAINING: dict[str, Any] = {
    "ckpt": None,
    "resume": None,
    "paired": None,
    "slurm": None,
    "deployment": {"remote": []},
    "weight_broadcast": {"type": "filesystem"},
    "orchestrator": {"eval": {}},
}
AS_IT_IS = {"model": {"random": None}, "warm_start": None}  # either would put other weights in the named model's place


def load(model: type[EvalsConfig], arguments: Sequence[str]) -> EvalsConfig:
    if not arguments[0].startswith(("@", "--")) and not Path(arguments[0]).is_file():  # a file needs its `@`
        arguments = ["--from-run", *arguments]
    layers = command_line_layers(model, arguments)
    files, flags = [each for each in layers if each.text is not None], [each for each in layers if each.text is None]
    flagged = {key for flag in flags for key in flatten(flag.data)}
    below, between = named_after_file(files), [Layer("evals", NO_TRAINING)]
    run = next((layer.data["from_run"] for layer in reversed(layers) if "from_run" in layer.data), None)
    if isinstance(run, str):
        folder = require_run(Path(run)) if "model.name" in flagged else open_run(Path(run)).folder
        below = [Layer(str(folder.config), _settings_of(folder))]
    if "model.name" in flagged:
        between.append(Layer("--model.name", AS_IT_IS))
        flags.append(Layer("--model.name", {"from_run": None}))  # a run then gives only its settings
    config = validate(model, [*below, *files, *between, *flags])
    if "run.name" in flagged:
        return config
    return config.model_copy(update={"run": RunConfig.model_construct(name=folder_name(config))})


def _settings_of(folder: RunFolder) -> dict[str, Any]:
    """With the place where the run lies now, and without its servers, which are gone or busy."""
    config = stored_config(folder)
    changes: dict[str, Any] = {
        "output_dir": folder.path.parent,
        "run": {"name": folder.path.name},
        "inference": {"port": None},
        "orchestrator": {"client": {"base_url": []}},
        "deployment": {"num_servers": config.deployment.num_servers or None},
    }
    if defaults_version(folder) == 1:  # it saved 8 whether or not the user had asked
        changes["monitors"] = {"wandb": {"samples": 0}}
    settings = config.as_data()
    if isinstance(config, SFTConfig):
        settings = {key: settings[key] for key in (*CommandConfig.model_fields, "inference") if key in settings}
        settings |= {
            "model": config.model.model_dump(include=set(ModelConfig.model_fields)),
            "seq_len": compile_spec(config, check=False).seq_len,
            "orchestrator": config.orchestrator_settings(),
        }
    return merge(settings, changes)


def main() -> None:
    command("evals", SUMMARY, EvalsConfig, run_evals, load=load)


if __name__ == "__main__":
    main()
