"""The whole config of each command, and the rules that span its tables."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from prime_rl.configs.base import Section, Settings
from prime_rl.configs.deployment import DeploymentConfig, SlurmConfig
from prime_rl.configs.evals import EvalConfig
from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.monitors import MonitorsConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.paired import PairedConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sampling import SamplingConfig, TrainSamplingConfig
from prime_rl.configs.sft import DemonstrationsConfig, FineTuneConfig, SFTEvalConfig, SFTModelConfig, ValConfig
from prime_rl.configs.shared import (
    ACTIONS,
    CheckpointConfig,
    EnvVars,
    FolderName,
    LogConfig,
    ModelConfig,
    Seed,
    WeightBroadcastConfig,
)
from prime_rl.configs.trainer import TrainerConfig

NO_SERVER = "deployment.num_servers = 0 needs orchestrator.client.base_url"
RESUME_OR_CLEAN = "--resume and --clean contradict each other"
NODES_TO_SERVE = "with several trainer nodes, set slurm.num_infer_nodes too"


def _refuse(contradictions: dict[str, object]) -> None:
    for message, found in contradictions.items():
        if found:
            raise ValueError(message)


class RunConfig(Section):
    """The run's identity."""

    name: FolderName = Field("run", description="Its folder under `output_dir`. Unset: the last config file's name.")


class ResumeConfig(Section):
    """Go on from a checkpoint."""

    step: int | None = Field(None, ge=1, description="Unset: the newest.")


class WarmStartConfig(FineTuneConfig):
    """Fine-tune the model before RL, by default with the orchestrator's renderer. The result is cached.

    It trains all the weights even if the run uses LoRA, whose base it then is.
    """

    seed: Seed | None = Field(None, description="It also seeds a random model. Unset: the run's seed.")
    dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="Its precision, so that runs in several can start from the same weights. Unset: the model's."
    )
    renderer: RendererConfig | None = None  # type: ignore[assignment]


class CommandConfig(Settings):
    resumes: ClassVar[bool] = False  # whether the command takes --resume

    seq_len: int = Field(2048, ge=2, description="Most tokens in a sequence, prompt included.")
    seed: Seed = Field(0, description="Seeds the order of prompts and the sampling.")
    output_dir: Path = Field(Path("outputs"), description="Where run folders go.")
    wait_timeout_s: float = Field(
        3600, gt=0, description="How long a process may wait for another. The launcher waits twice that for a step."
    )
    stop_timeout_s: float | None = Field(
        None,
        gt=0,
        description="How long the trainer may take to save and stop before it is killed. "
        "Unset: 10 s, and the time to write a checkpoint at 20 MB/s.",
    )
    dry_run: bool = Field(
        False, description="Make every check that needs no server or download, save the config, and stop."
    )
    clean: bool = Field(False, description="Delete the run's folder first.")
    defaults: Literal["own", "prime-rl"] | None = Field(
        None,
        description="Whose defaults fill in the keys that are left out. "
        "Unset: our own, with a notice of those that differ if a file looks like one of prime-rl's.",
    )
    env_vars: EnvVars = Field(
        {}, description="Environment variables for the trainer, the orchestrator and the servers."
    )
    log: LogConfig = LogConfig()
    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    deployment: DeploymentConfig = DeploymentConfig()
    monitors: MonitorsConfig = MonitorsConfig()

    @property
    def run_dir(self) -> Path:
        return (self.output_dir.expanduser() / self.run.name).absolute()

    def as_data(self) -> dict[str, Any]:
        """The settings as plain data that validates back to them."""
        data = self.model_dump(mode="json", exclude_none=True, exclude=ACTIONS)
        return {**data, "ckpt": data.get("ckpt", False)}  # left out, it would be on

    def env_vars_of(self, part: str) -> dict[str, str]:
        """`part` is "trainer", "orchestrator" or "inference". Its own table, if there is one, has the last word."""
        return self.env_vars | getattr(getattr(self, part, None), "env_vars", {})


class RLConfig(CommandConfig):
    """RL with sampling replay."""

    roles: ClassVar[tuple[str, ...]] = ("orchestrator", "trainer")  # only their rules can refuse the config
    resumes = True

    max_steps: int = Field(20, ge=1, description="Optimiser steps.")
    resume: ResumeConfig | None = None
    warm_start: WarmStartConfig | None = None
    orchestrator: OrchestratorConfig = OrchestratorConfig()
    trainer: TrainerConfig = TrainerConfig()
    inference: InferenceConfig = InferenceConfig()
    weight_broadcast: WeightBroadcastConfig = WeightBroadcastConfig()
    ckpt: CheckpointConfig | None = CheckpointConfig()
    paired: PairedConfig | None = None
    slurm: SlurmConfig | None = None

    @property
    def num_servers(self) -> int:
        """Servers that the launcher starts, on each node that serves."""
        if self.deployment.num_servers is None:
            return 0 if self.orchestrator.client.base_url else 1
        return self.deployment.num_servers

    @property
    def captures_routes(self) -> bool:
        """Whether the servers that start from this config do."""
        asked = any(sampling.wants_routes for sampling in self.orchestrator.samplings().values())
        return bool(self.inference.routed_experts or self.trainer.enable_router_replay or asked)

    @property
    def obstacle_to_routes(self) -> str:
        """The setting, if any, under which the servers can't send a mixture of experts' routes."""
        vllm = self.inference.vllm
        parallel = (f"{kind}_parallel_size" for kind in ("pipeline", "decode_context", "prefill_context"))
        keys = [key for key in parallel if vllm.get(key, 1) != 1]
        keys += [
            key for key in ("kv_transfer_config", "kv_offloading_size", "no_enable_prefix_caching") if vllm.get(key)
        ]
        keys += ["enable_prefix_caching"] * (vllm.get("enable_prefix_caching") is False)
        found = [f"inference.vllm.{key}" for key in keys]
        found += ["inference.mask_path"] * (self.inference.mask_path == "stock")
        samplings = self.orchestrator.samplings().items()
        found += [f"{key}.routed_experts" for key, each in samplings if getattr(each, "routed_experts", None) is False]
        return f"`{found[0]}` rules that out" if found else ""

    @property
    def starting_seed(self) -> int:
        """The seed of the starting weights: of a random model, and of the warm start."""
        return self.seed if self.warm_start is None or self.warm_start.seed is None else self.warm_start.seed

    @property
    def keeps_base(self) -> bool:
        """Whether the run's folder holds its warm start, as the base of its adapter or as its reference."""
        return bool(self.warm_start and (self.trainer.model.lora or self.trainer.loss.needs_reference))

    def as_rl(self) -> Self:
        return self

    def _warm_start_sees_eval_prompts(self) -> bool:
        if not self.warm_start or not self.orchestrator.eval:
            return False
        sources = self.orchestrator.eval.source or self.orchestrator.train.source
        return any(self.warm_start.data.shows_eval_prompts_of(source.env.get("taskset", {})) for source in sources)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        contradictions = self._run_contradictions() if self.roles else {}
        if "orchestrator" in self.roles:
            for key, sampling in self.orchestrator.samplings().items():
                contradictions |= self._sampling_contradictions(key, sampling)
            contradictions |= self._rollout_contradictions() | self._algorithm_contradictions()
        _refuse(contradictions)
        return self

    def _run_contradictions(self) -> dict[str, object]:
        return {
            RESUME_OR_CLEAN: self.resume and self.clean,
            NODES_TO_SERVE: self.slurm and self.slurm.num_train_nodes > 1 and not self.slurm.num_infer_nodes,
            "ckpt.skip_dataloader is for `sft`; to draw other tasks after a resume, change seed": (
                self.ckpt and self.ckpt.skip_dataloader
            ),
            "resume.step can't apply to all arms of a paired run": self.paired and self.resume and self.resume.step,
            "a paired run can't be submitted with [slurm]; call `rl` from a job script of your own": (
                self.paired and self.slurm
            ),
        }

    def _sampling_contradictions(self, key: str, sampling: SamplingConfig) -> dict[str, object]:
        raw = self.inference.logprobs == "raw"
        stock = self.inference.mask_path == "stock" and self.orchestrator.train.replays
        if not isinstance(sampling, TrainSamplingConfig):
            return {
                'inference.mask_path = "stock" can\'t serve a greedy or unbounded eval; '
                f"set {key}.temperature and .top_k above 0": (
                    stock and (sampling.temperature == 0 or sampling.top_k_bound <= 0)
                )
            }
        needs_probabilities = self.trainer.loss.needs_sampler_probabilities
        return {
            f"{key}.max_completion_tokens leaves no room for a prompt; raise seq_len": (
                (sampling.max_completion_tokens or 0) >= self.seq_len
            ),
            f'inference.logprobs = "raw" scores the whole vocabulary; set {key}.replay = false': (
                raw and sampling.replays
            ),
            f'inference.logprobs = "raw" ignores the temperature; leave {key}.temperature at 1': (
                raw and sampling.temperature != 1
            ),
            f'inference.mask_path = "stock" needs a bound on masks; set {key}.top_k above 0': (
                stock and sampling.top_k_bound <= 0
            ),
            f"trainer.loss needs the sampler's probabilities; leave {key}.mask_logprobs unset": (
                needs_probabilities and sampling.mask_logprobs is False
            ),
            f"trainer.enable_router_replay needs the server's routes; leave {key}.routed_experts unset": (
                self.trainer.enable_router_replay and sampling.routed_experts is False
            ),
            f'the sampler\'s probabilities ({key}.mask_logprobs) need inference.mask_path = "sparse"': (
                (needs_probabilities or sampling.mask_logprobs)
                and self.num_servers
                and self.inference.mask_path != "sparse"
            ),
        }

    def _eval_contradictions(self) -> dict[str, object]:
        """Of a run that only scores."""
        contradictions: dict[str, object] = {NO_SERVER: self.num_servers == 0 and not self.orchestrator.client.base_url}
        for key, sampling in self.orchestrator.samplings().items():
            if not isinstance(sampling, TrainSamplingConfig):
                contradictions |= self._sampling_contradictions(key, sampling)
        return contradictions

    def _algorithm_contradictions(self) -> dict[str, object]:
        train, algos = self.orchestrator.train, self.orchestrator.algos
        found = self.trainer.loss.contradictions(train.replays, any(algo.teacher for algo in algos.values()))
        for source in train.source:
            own = algos[source.name].contradictions(train.replays, source.own_sampling(train.sampling).temperature)
            found |= {f"the source {source.name!r}: {message}": clash for message, clash in own.items()}
        return found

    def _rollout_contradictions(self) -> dict[str, object]:
        nccl = self.weight_broadcast.type == "nccl"
        return {
            "the warm start would train on eval prompts; "
            "raise warm_start.data.prompts.eval_fraction to that of the source": self._warm_start_sees_eval_prompts(),
            'an orchestrator on another host can\'t reach a server on loopback; set inference.host = "0.0.0.0"': (
                "orchestrator" in self.deployment.remote
                and self.num_servers
                and self.inference.host == InferenceConfig().host
                and not (self.slurm and self.slurm.num_infer_nodes)
            ),
            NO_SERVER: self.num_servers == 0 and not self.orchestrator.client.base_url,
            'weight_broadcast.type = "nccl" needs exactly one server, started by `rl`, on GPUs of its own': nccl
            and (
                self.num_servers != 1
                or self.orchestrator.client.base_url
                or self.deployment.share_gpus
                or (self.slurm and self.slurm.num_infer_nodes > 1)
            ),
        }


class EvalsConfig(RLConfig):
    """Evals with no trainer."""

    roles = ()
    resumes = False

    from_run: Path | None = Field(None, description="Score this run's checkpoints. `evals RUN` is short for it.")
    steps: list[Annotated[int, Field(ge=0)]] = Field(
        [], description="The steps to score, as in `10,20`. 0 is the starting model. Unset: 0 and every checkpoint."
    )

    @property
    def evals(self) -> EvalConfig:
        return self.orchestrator.eval or EvalConfig()

    def as_data(self) -> dict[str, Any]:
        """As a training run's, so that whatever reads those reads these too. `launch.json` has the other two keys."""
        return {key: value for key, value in super().as_data().items() if key not in ("from_run", "steps")}

    @model_validator(mode="after")
    def _only_scores(self) -> Self:
        contradictions: dict[str, object] = {
            "there is nothing to score on; add an [[orchestrator.eval.source]] or an [[orchestrator.train.source]]": (
                not (self.evals.source or self.orchestrator.train.source)
            ),
            "--steps chooses among the checkpoints of a run, as in `evals RUN --steps 10,20`, with no --model.name": (
                self.steps and not self.from_run
            ),
            "evals take no --resume, --paired or --slurm": self.resume or self.paired or self.slurm,
        }
        _refuse(contradictions | self._eval_contradictions())
        return self


class TrainerOnlyConfig(RLConfig):
    """A run's config, as the trainer reads it."""

    roles = ("trainer",)


class ServerOnlyConfig(RLConfig):
    """A run's config, as a server reads it."""

    roles = ()


class SFTConfig(CommandConfig, FineTuneConfig):
    """Supervised fine-tuning."""

    resumes = True

    model: SFTModelConfig = SFTModelConfig()
    val: ValConfig | None = None
    eval: SFTEvalConfig | None = None
    inference: InferenceConfig | None = None
    ckpt: CheckpointConfig | None = CheckpointConfig()
    resume: ResumeConfig | None = None
    slurm: SlurmConfig | None = None

    @property
    def train_seq_len(self) -> int:
        return self.data.seq_len or self.seq_len

    @property
    def longest(self) -> int:
        """Of the sequences that the trainer takes."""
        return max(self.train_seq_len, (self.val and self.val.data.seq_len) or 0)

    @property
    def train_data(self) -> DemonstrationsConfig:
        """`data`, without the prompts that the evals take from tables."""
        return self.data.holding_out([source.data for source in self.as_rl().orchestrator.sources()[1]])

    def as_rl(self) -> RLConfig:
        """The same run with no training source, for all that `sft` shares with `rl` and `evals`."""
        shared = {key: getattr(self, key) for key in (*CommandConfig.model_fields, "max_steps", "ckpt", "resume")}
        orchestrator: dict[str, Any] = {"renderer": self.renderer}
        if self.eval:
            evals = {key: getattr(self.eval, key) for key in EvalConfig.model_fields}
            orchestrator |= {"eval": evals, "client": self.eval.client, "concurrency": self.eval.concurrency}
        lora = self.model.lora and self.model.lora.model_copy(update={"dropout": 0.0})
        own = {
            "seq_len": max(self.longest, self.seq_len if self.eval else 0),
            "deployment": self.deployment.model_copy(update={"remote": []}),
            "model": self.model.model_dump(include=set(ModelConfig.model_fields)),
            "trainer": {"model": {"lora": lora}, "optim": self.optim},
            "orchestrator": orchestrator,
            "inference": self.inference or {},
            "slurm": self.slurm,
        }
        return ServerOnlyConfig.model_validate(shared | own)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        slurm, evals = self.slurm or SlurmConfig(), self.eval
        contradictions: dict[str, object] = {
            RESUME_OR_CLEAN: self.resume and self.clean,
            NODES_TO_SERVE: evals and slurm.num_train_nodes > 1 and not slurm.num_infer_nodes,
            "[inference] and slurm.num_infer_nodes only serve evals; add [eval], or leave them out": (
                not evals and (self.inference or slurm.num_infer_nodes)
            ),
            "val.data needs a `path` or a `dataset`, as data has; without one it is the built-in task": (
                self.val and self.data.rows and not self.val.data.rows
            ),
            "there is nothing to score on; add an [[eval.source]]": evals and not evals.source,
            "the run would train on eval prompts; raise data.prompts.eval_fraction to that of the source": (
                evals and any(self.data.shows_eval_prompts_of(each.env.get("taskset", {})) for each in evals.source)
            ),
        }
        try:
            served = self.as_rl()._eval_contradictions() if evals else {}
        except ValidationError as error:
            served = {error.errors()[0]["msg"].removeprefix("Value error, "): True}
        _refuse(contradictions | {in_sft_terms(message): found for message, found in served.items()})
        return self


def in_sft_terms(message: str) -> str:
    """A message about the keys of `SFTConfig.as_rl`, with those that the user wrote."""
    return message.replace("orchestrator.eval", "eval").replace("orchestrator.client", "eval.client")


TrainingConfig = RLConfig | SFTConfig
