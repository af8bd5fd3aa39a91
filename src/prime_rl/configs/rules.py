"""The rules that span a config's tables. A command is held only to those of the parts that it runs."""

from collections.abc import Iterator

from prime_rl.configs.commands import EvalsConfig, RLConfig, SFTConfig
from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.sampling import NEEDS_DRAWS, TrainSamplingConfig
from prime_rl.configs.shared import DeploymentConfig, SlurmConfig

Rules = dict[str, object]  # each message, and whether it applies

RESUME_OR_CLEAN = "--resume and --clean contradict each other"
NODES_TO_SERVE = "with several trainer nodes, set slurm.num_infer_nodes too"


def num_servers(deployment: DeploymentConfig, orchestrator: OrchestratorConfig) -> int:
    """Those that the launcher starts, on each node that serves."""
    if deployment.num_servers is None:
        return 0 if orchestrator.client.base_url else 1
    return deployment.num_servers


def obstacle_to_routes(config: RLConfig) -> str:
    """The setting, if any, under which the servers can't send a mixture of experts' routes."""
    samplings = config.orchestrator.samplings().items()
    refusing = (f"{key}.routed_experts" for key, each in samplings if getattr(each, "routed_experts", None) is False)
    key = config.inference.obstacle_to_routes or next(refusing, "")
    return key and f"`{key}` rules that out"


def broken_rules(config: RLConfig | SFTConfig, command: str, orchestrator: OrchestratorConfig | None) -> Iterator[str]:
    """`orchestrator` is the one that the command runs, if any."""
    rules: Rules = {}
    if isinstance(config, SFTConfig):
        rules |= _of_sft(config)
    elif isinstance(config, EvalsConfig):
        rules |= _of_evals(config)
    elif command != "inference":
        rules |= _of_a_run(config) | (_of_rollouts(config) if orchestrator else {})
    if orchestrator:
        rules |= _of_serving(orchestrator, config.inference or InferenceConfig(), config.deployment)
    for message, applies in rules.items():
        if applies:
            yield message.replace("orchestrator.client", "eval.client") if command == "sft" else message


def _of_a_run(config: RLConfig) -> Rules:
    slurm, paired, resume, concurrency = config.slurm, config.paired, config.resume, config.orchestrator.concurrency
    return {
        RESUME_OR_CLEAN: resume and config.clean,
        NODES_TO_SERVE: slurm and slurm.num_train_nodes > 1 and not slurm.num_infer_nodes,
        "ckpt.skip_dataloader is for `sft`; to draw other tasks after a resume, change seed": (
            config.ckpt and config.ckpt.skip_dataloader
        ),
        "deployment.take_turns needs every rollout of a step to end before it; leave the concurrency's mode and "
        "spare_groups unset": config.deployment.take_turns and (concurrency.is_continuous or concurrency.spare_groups),
        "deployment.take_turns needs servers that the run starts itself, and weights that come as files": (
            config.deployment.take_turns
            and (config.orchestrator.client.base_url or config.weight_broadcast.type == "nccl")
        ),
        "resume.step can't apply to all arms of a paired run": paired and resume and resume.step,
        "a paired run can't be submitted with [slurm]; call `rl` from a job script of your own": paired and slurm,
    }


def _of_serving(orchestrator: OrchestratorConfig, inference: InferenceConfig, deployment: DeploymentConfig) -> Rules:
    rules: Rules = {
        "deployment.num_servers = 0 needs orchestrator.client.base_url": (
            deployment.num_servers == 0 and not orchestrator.client.base_url
        )
    }
    if inference.mask_path == "stock" and orchestrator.train.replays:
        for key, sampling in orchestrator.samplings().items():
            if not isinstance(sampling, TrainSamplingConfig):
                problem = 'inference.mask_path = "stock" can\'t serve a greedy or unbounded eval'
                unbounded = sampling.temperature == 0 or sampling.top_k_bound <= 0
                rules[f"{problem}; set {key}.temperature and .top_k above 0"] = unbounded
    return rules


def _of_rollouts(config: RLConfig) -> Rules:
    rules, orchestrator, slurm = Rules(), config.orchestrator, config.slurm or SlurmConfig()
    train, algos, servers = orchestrator.train, orchestrator.algos, num_servers(config.deployment, orchestrator)
    for key, sampling in orchestrator.samplings().items():
        if isinstance(sampling, TrainSamplingConfig):
            rules |= _of_a_sampling(config, key, sampling)
    scored = (orchestrator.eval.source or train.source) if orchestrator.eval else []
    rules |= {
        "the warm start would train on eval prompts; "
        "raise warm_start.data.prompts.eval_fraction to that of the source": (
            config.warm_start
            and any(config.warm_start.data.shows_eval_prompts_of(each.env.get("taskset", {})) for each in scored)
        ),
        'an orchestrator on another host can\'t reach a server on loopback; set inference.host = "0.0.0.0"': (
            "orchestrator" in config.deployment.remote
            and servers
            and config.inference.host == InferenceConfig().host
            and not slurm.num_infer_nodes
        ),
        'weight_broadcast.type = "nccl" needs exactly one server, started by `rl`, on GPUs of its own': (
            config.weight_broadcast.type == "nccl"
            and (
                servers != 1
                or orchestrator.client.base_url
                or config.deployment.share_gpus
                or slurm.num_infer_nodes > 1
            )
        ),
    }
    rules |= config.trainer.loss.contradictions(train.replays, any(algo.distils for algo in algos.values()))
    for source in train.source:
        own = algos[source.name].contradictions(train.replays, source.own_sampling(train.sampling).temperature)
        rules |= {f"the source {source.name!r}: {message}": applies for message, applies in own.items()}
    return rules


def _of_a_sampling(config: RLConfig, key: str, sampling: TrainSamplingConfig) -> Rules:
    raw, mask_path = config.inference.logprobs == "raw", config.inference.mask_path
    needs_probabilities = config.needs_mask_logprobs
    return {
        f"{key} {NEEDS_DRAWS}": sampling.constraints and config.takes_dense_mass,
        f"{key}.max_completion_tokens leaves no room for a prompt; raise seq_len": (
            (sampling.max_completion_tokens or 0) >= config.seq_len
        ),
        f'inference.logprobs = "raw" scores the whole vocabulary; set {key}.replay = false': raw and sampling.replays,
        f'inference.logprobs = "raw" ignores the temperature; leave {key}.temperature at 1': (
            raw and sampling.temperature != 1
        ),
        f'inference.mask_path = "stock" needs a bound on masks; set {key}.top_k above 0': (
            mask_path == "stock" and sampling.replays and sampling.top_k_bound <= 0
        ),
        f"the loss or the advantage needs the sampler's probabilities; leave {key}.mask_logprobs unset": (
            needs_probabilities and sampling.mask_logprobs is False
        ),
        f"trainer.enable_router_replay needs the server's routes; leave {key}.routed_experts unset": (
            config.trainer.enable_router_replay and sampling.routed_experts is False
        ),
        f'the sampler\'s probabilities ({key}.mask_logprobs) need inference.mask_path = "sparse"': (
            (needs_probabilities or sampling.mask_logprobs)
            and num_servers(config.deployment, config.orchestrator)
            and mask_path != "sparse"
        ),
        f'tail draws ({key}.tail_samples) need inference.mask_path = "sparse"': (
            sampling.tail_draws and num_servers(config.deployment, config.orchestrator) and mask_path != "sparse"
        ),
    }


def _of_evals(config: EvalsConfig) -> Rules:
    evals = config.orchestrator.eval
    return {
        "`orchestrator.eval` is turned off, so there is nothing to score.": evals is None,
        "there is nothing to score on; add an [[orchestrator.eval.source]] or an [[orchestrator.train.source]]": (
            not ((evals and evals.source) or config.orchestrator.train.source)
        ),
        "--steps chooses among the checkpoints of a run, as in `evals RUN --steps 10,20`, with no --model.name": (
            config.steps and not config.from_run
        ),
        "evals take no --resume, --paired or --slurm": config.resume or config.paired or config.slurm,
    }


def _of_sft(config: SFTConfig) -> Rules:
    slurm, evals = config.slurm or SlurmConfig(), config.eval
    return {
        RESUME_OR_CLEAN: config.resume and config.clean,
        NODES_TO_SERVE: evals and slurm.num_train_nodes > 1 and not slurm.num_infer_nodes,
        "deployment.take_turns is for `rl`; `sft` goes on training during its evals": config.deployment.take_turns,
        "[inference] and slurm.num_infer_nodes only serve evals; add [eval], or leave them out": (
            not evals and (config.inference or slurm.num_infer_nodes)
        ),
        "val.data needs a `path` or a `dataset`, as data has; without one it is the built-in task": (
            config.val and config.data.rows and not config.val.data.rows
        ),
        "there is nothing to score on; add an [[eval.source]]": evals and not evals.source,
        "the run would train on eval prompts; raise data.prompts.eval_fraction to that of the source": (
            evals and any(config.data.shows_eval_prompts_of(each.env.get("taskset", {})) for each in evals.source)
        ),
    }
