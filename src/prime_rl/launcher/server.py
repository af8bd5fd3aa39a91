"""A server with no run around it."""

import os

from prime_rl.configs.commands import RLConfig
from prime_rl.inference.server import serve
from prime_rl.launcher.inputs import require_rl_inputs, served_length
from prime_rl.launcher.launch_record import Launch, resolve_dtype
from prime_rl.launcher.machine import visible_gpus
from prime_rl.launcher.models import local_model
from prime_rl.launcher.placement import place
from prime_rl.launcher.plan import vllm_options
from prime_rl.launcher.saying import say
from prime_rl.launcher.warm_start import warm_start
from prime_rl.models.folder import has_experts, require_positions


def run_server(config: RLConfig) -> None:
    require_rl_inputs(config, roles=())
    if config.dry_run:
        say("The config is valid.")
        return
    placement = place(config.deployment, visible_gpus(), num_servers=1, trains=False)
    model = local_model(config.model, config.starting_seed)
    require_positions(model, served_length(config))
    model = warm_start(config, model)
    launch = Launch(model_dir=str(model), dtype=resolve_dtype(config.model, on_cpu=placement.on_cpu))
    options = vllm_options(config, placement)
    if "return_sampling_mask" not in config.inference.vllm:  # its clients decide whether they want masks
        options.pop("return_sampling_mask", None)
    os.environ.update(config.env_vars_of("inference"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(placement.server_gpus[0])
    # A run of the same config would replay the routes of a mixture of experts.
    wanted = config.trainer.enable_router_replay is None and config.orchestrator.train.source and has_experts(model)
    routes = config.captures_routes or bool(wanted and not config.obstacle_to_routes)
    serve(
        config.inference.model_copy(update={"vllm": options, "routed_experts": routes}),
        launch.model(config.model),
        config.output_dir.expanduser(),
    )
