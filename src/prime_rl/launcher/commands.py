"""What `rl`, `sft`, `trainer`, `orchestrator` and `inference` do with their configs."""

import os

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.spec import Command, compile_spec
from prime_rl.launcher.console import log
from prime_rl.launcher.launch import launch, on_this_machine
from prime_rl.launcher.memory import sharing_with_a_trainer
from prime_rl.launcher.paired import run_pair
from prime_rl.launcher.placement import place
from prime_rl.launcher.preflight import require_inputs, served_length
from prime_rl.launcher.processes import gpu_variables
from prime_rl.launcher.resume import as_resumed
from prime_rl.launcher.warm_start import warm_start
from prime_rl.models.folder import has_experts, require_positions
from prime_rl.models.gpus import freest_first, visible_gpus
from prime_rl.models.local import local_model
from prime_rl.run.folder import RunFolder


def run_training(config: RLConfig | SFTConfig, command: Command | None = None) -> None:
    """Compile the config and launch it. `command` is given for the trainer or the orchestrator alone."""
    if isinstance(config, SFTConfig):
        if config.deployment.remote:
            log("deployment.remote has no effect in `sft`, which starts all its processes itself.")
        if launch(compile_spec(as_resumed(config))):
            weights = RunFolder(config.run_dir).weights
            log(f"Finished. The {'adapter' if config.model.lora else 'model'} is in {weights}")
    elif config.paired and command is None:
        run_pair(as_resumed(config))
    elif launch(compile_spec(as_resumed(config), command)):
        log(f"Finished. The run is in {config.run_dir}")


def run_server(config: RLConfig) -> None:
    """Serve in this process, with no run around it."""
    from prime_rl.inference.server import serve

    require_inputs(spec := compile_spec(config, "inference"))
    if spec.dry_run:
        log("The config is valid.")
        return
    placement = place(spec.deployment, freest_first(visible_gpus()), num_servers=1, trains=False)
    model = local_model(spec.model, spec.model_seed)
    require_positions(model, served_length(spec))
    if spec.replays_routes is None and has_experts(model) and not spec.obstacle_to_routes:
        spec = spec.with_routes()  # as a run of the same config will want
    spec = on_this_machine(spec, warm_start(spec, model, launch), {}, placement)
    os.environ.update(spec.env_vars["inference"], **gpu_variables(gpus := placement.server_gpus[0]))
    own = spec.inference
    assert own is not None
    own = sharing_with_a_trainer(own, model, gpus) if gpus and spec.deployment.share_gpus else own
    serve(own, spec.model, config.output_dir.expanduser())
