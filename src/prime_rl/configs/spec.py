"""What a command runs. Its config is compiled to a `Spec` once, and the launcher and every process read only that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.commands import CommandConfig, EvalsConfig, ResumeConfig, RLConfig, SFTConfig
from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.orchestrator import EvalConfig, OrchestratorConfig
from prime_rl.configs.rules import broken_rules, num_servers, obstacle_to_routes
from prime_rl.configs.sft import FineTuneConfig
from prime_rl.configs.shared import (
    CheckpointConfig,
    DeploymentConfig,
    LogConfig,
    ModelConfig,
    MonitorsConfig,
    SlurmConfig,
    WandbConfig,
    WeightBroadcastConfig,
)
from prime_rl.configs.trainer import LoRAConfig, TrainerConfig
from prime_rl.errors import UserError

Command = Literal["rl", "orchestrator", "trainer", "inference", "sft", "evals"]


class Spec(BaseModel):
    """A part that the command doesn't run is None. The others have all that follows from the rest of the config."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    command: Command
    settings: dict[str, Any]  # the config as the user would write it, for `resolved.toml`, monitors and resumes
    run_dir: Path
    dry_run: bool
    clean: bool
    resume: ResumeConfig | None = None
    arm: str | None = None

    model: ModelConfig  # once launched, `name` is the folder of the starting weights, and `dtype` is never "auto"
    model_seed: int  # of a random model
    seed: int
    seq_len: int
    max_steps: int
    warm_start: SFTConfig | None = None

    inference: InferenceConfig | None = None
    num_servers: int = 0  # on each node that serves

    orchestrator: OrchestratorConfig | None = None
    keep_all_groups: bool = False  # the loss also learns from groups whose advantages are all zero
    takes_dense_mass: bool = False  # so no request may rule ids out
    from_run: Path | None = None  # `evals`: the run whose checkpoints are scored
    eval_steps: list[int] = []  # those to score. A run that makes batches lists only the overdue ones

    trainer: TrainerConfig | None = None
    algos: dict[str, AlgoConfig] = {}  # by the name of each training source
    replays: bool = False
    keep_broadcasts: int = 3
    sft: SFTConfig | None = None  # in place of `trainer`

    replays_routes: bool | None = False  # None: if the model is a mixture of experts and nothing is in the way
    obstacle_to_routes: str = ""

    ckpt: CheckpointConfig | None = None
    weight_broadcast: WeightBroadcastConfig = WeightBroadcastConfig()
    deployment: DeploymentConfig
    slurm: SlurmConfig | None = None
    monitors: MonitorsConfig
    log: LogConfig
    wait_timeout_s: float
    stop_timeout_s: float | None
    env_vars: dict[str, dict[str, str]]  # for "trainer", "orchestrator" and "inference"

    # The launcher fills these in.
    run_id: str = ""
    servers: list[str] = []  # the addresses of those that it starts
    revisions: dict[str, str] = {}  # the commit of the model and of each teacher that is from the hub, by its id
    start_step: int = 0
    data_position: dict[str, int] = {}

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def trains(self) -> bool:
        return bool(self.trainer or self.sft)

    @property
    def takes_turns(self) -> bool:
        return self.deployment.take_turns and self.command == "rl"

    @property
    def makes_batches(self) -> bool:
        return self.command in ("rl", "orchestrator")

    @property
    def evals(self) -> EvalConfig | None:
        return self.orchestrator.eval if self.orchestrator else None

    @property
    def lora(self) -> LoRAConfig | None:
        return self.sft.model.lora if self.sft else self.trainer.model.lora if self.trainer else None

    @property
    def has_reference(self) -> bool:
        reads_hints = any(algo.demo_reader == "reference" for algo in self.algos.values())
        return self.trainer is not None and (self.trainer.loss.needs_reference or reads_hints)

    @property
    def local_teachers(self) -> list[str]:
        """The names of those that the trainer holds, each once."""
        teachers = (algo.teacher for algo in self.algos.values() if self.trainer)
        return list(dict.fromkeys(teacher.name for teacher in teachers if teacher and not teacher.served))

    def runs_here(self, part: Literal["orchestrator", "trainer"]) -> bool:
        return bool(self.trains if part == "trainer" else self.orchestrator) and part not in self.deployment.remote

    def with_local_models(self, model: Path, teachers: Mapping[str, Path]) -> Self:
        """Put these folders in place of the names of the model and the teachers."""
        algos = dict(self.algos)
        for source, algo in algos.items():
            if algo.teacher and algo.teacher.name in teachers and not algo.teacher.served:
                teacher = algo.teacher.model_copy(update={"name": str(teachers[algo.teacher.name])})
                algos[source] = algo.model_copy(update={"teacher": teacher})
        return self.replace(model=self.model.model_copy(update={"name": str(model), "random": None}), algos=algos)

    def with_routes(self) -> Self:
        """Have the servers capture a mixture of experts' routes, and the trainer replay them."""
        changes: dict[str, Any] = {"replays_routes": True}
        if self.inference:
            changes["inference"] = self.inference.model_copy(update={"routed_experts": True})
        if self.orchestrator:
            changes["orchestrator"] = self.orchestrator.with_routes()
        if self.trainer:
            eager = self.trainer.model.model_copy(update={"compile": False})  # replay steps into each router
            changes["trainer"] = self.trainer.model_copy(update={"enable_router_replay": True, "model": eager})
        return self.replace(**changes)


def compile_spec(config: RLConfig | SFTConfig, command: Command | None = None, *, check: bool = True) -> Spec:
    """Work out what `command`, by default the config's own, runs. With `check`, refuse settings that conflict."""
    if isinstance(config, SFTConfig):
        spec = _sft_spec(config)
    elif isinstance(config, EvalsConfig):
        spec = _evals_spec(config)
    else:
        spec = _rl_spec(config, command or "rl")
    if check and (message := next(broken_rules(config, spec.command, spec.orchestrator), None)):
        raise UserError(message)
    return spec


def _shared(config: RLConfig | SFTConfig, command: Command) -> dict[str, Any]:
    same = (CommandConfig.model_fields.keys() & Spec.model_fields.keys()) - {"env_vars"}
    return {key: getattr(config, key) for key in (*same, "max_steps", "run_dir", "resume", "ckpt", "slurm")} | {
        "command": command,
        "settings": config.as_data(),
        "model": ModelConfig(**{key: getattr(config.model, key) for key in ModelConfig.model_fields}),
        "model_seed": config.starting_seed,
        "env_vars": {part: config.env_vars_of(part) for part in ("trainer", "orchestrator", "inference")},
    }


def _rl_spec(config: RLConfig, command: Command) -> Spec:
    loss, routes, own = config.trainer.loss, config.trainer.enable_router_replay, config.orchestrator
    own = own.model_copy(update={"async_level": 0}) if config.deployment.take_turns else own
    parts: dict[str, Any] = {"algos": own.algos, "replays": own.train.replays}
    if command in ("rl", "trainer"):
        parts |= {"trainer": config.trainer, "keep_broadcasts": own.async_level + 2}
    if command != "trainer":
        asked = config.inference.routed_experts or any(each.wants_routes for each in own.samplings().values())
        parts["inference"] = config.inference.model_copy(update={"routed_experts": asked})
        parts["num_servers"] = 1 if command == "inference" else num_servers(config.deployment, own)
    if command in ("rl", "orchestrator"):
        orchestrator = _orchestrator(config, own).with_tail_draws(config.sources_with_tails)
        parts["orchestrator"] = orchestrator.with_mask_logprobs() if config.needs_mask_logprobs else orchestrator
    spec = Spec(
        **_shared(config, command),
        **parts,
        warm_start=_warm_start(config),
        weight_broadcast=config.weight_broadcast,
        keep_all_groups=loss.learns_without_signal,
        takes_dense_mass=config.takes_dense_mass,
        replays_routes=routes if own.train.source or command != "inference" else bool(routes),
        obstacle_to_routes=obstacle_to_routes(config),
    )
    return spec.with_routes() if routes else spec


def _evals_spec(config: EvalsConfig) -> Spec:
    return Spec(
        **_shared(config, "evals"),
        warm_start=_warm_start(config),
        inference=config.inference.model_copy(update={"routed_experts": False}),
        num_servers=num_servers(config.deployment, config.orchestrator),
        orchestrator=_orchestrator(config, config.orchestrator),
        replays=config.orchestrator.train.replays,
        from_run=config.from_run,
        eval_steps=sorted(set(config.steps)),
    )


def _sft_spec(config: SFTConfig) -> Spec:
    parts: dict[str, Any] = {
        "seq_len": config.longest,
        "deployment": config.deployment.model_copy(update={"remote": []}),
    }
    if evals := config.eval:
        try:
            own = OrchestratorConfig(**config.orchestrator_settings())
        except ValidationError as error:
            raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
        parts |= {
            "seq_len": max(config.longest, config.seq_len),
            "orchestrator": _orchestrator(config, own),
            "eval_steps": [step for step in range(config.max_steps + 1) if evals.due(step, config.max_steps)],
            "inference": config.inference or InferenceConfig(),
            "num_servers": num_servers(config.deployment, own),
        }
        tables = [source.data for source in own.sources()[1]]
        trained = config.model_copy(update={"data": config.data.holding_out(tables)})
        return Spec(**_shared(config, "sft") | parts, sft=trained)
    return Spec(**_shared(config, "sft") | parts, sft=config)


def _orchestrator(config: CommandConfig, own: OrchestratorConfig) -> OrchestratorConfig:
    return own.with_eval_limit().model_copy(update={"env_vars": config.env_vars_of("orchestrator")})


def _warm_start(config: RLConfig) -> SFTConfig | None:
    """As a run of `sft`, but for its model and its folder. It leaves out the prompts that the RL run holds out."""
    if (own := config.warm_start) is None:
        return None
    train, named = config.orchestrator.sources() if own.data.rows else ([], [])
    settings: dict[str, Any] = {key: getattr(own, key) for key in FineTuneConfig.model_fields} | {
        "data": own.data.holding_out([source.data for source in (*train, *named)]),
        "renderer": own.renderer or config.orchestrator.renderer,
    }
    return SFTConfig(
        **settings,
        seed=config.starting_seed,
        seq_len=config.seq_len,
        clean=True,
        ckpt=None,
        model={"dtype": own.dtype or config.model.dtype, "trust_remote_code": config.model.trust_remote_code},
        deployment=config.deployment.model_copy(update={"take_turns": False}),
        env_vars=config.env_vars_of("trainer"),
        log=config.log,
        wait_timeout_s=config.wait_timeout_s,
        monitors=MonitorsConfig(wandb=WandbConfig(mode="disabled")),  # the RL run is the one W&B run
    )
