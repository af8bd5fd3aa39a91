"""The whole config of each command, as the user writes it. `spec.py` compiles it to what runs."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.base import Section, Settings
from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.paired import PairedConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import FineTuneConfig, SFTEvalConfig, SFTModelConfig, ValConfig
from prime_rl.configs.shared import (
    ACTIONS,
    CheckpointConfig,
    DeploymentConfig,
    EnvVars,
    FolderName,
    LogConfig,
    ModelConfig,
    MonitorsConfig,
    Seed,
    SlurmConfig,
    WeightBroadcastConfig,
)
from prime_rl.configs.trainer import TrainerConfig


class RunConfig(Section):
    """The run's identity."""

    name: FolderName = Field(
        "run", description="The run's folder under `output_dir`. Unset: the last config file's name."
    )


class ResumeConfig(Section):
    """Go on from a checkpoint."""

    step: int | None = Field(None, ge=1, description="The checkpoint that `--resume` goes on from. Unset: the newest.")


class WarmStartConfig(FineTuneConfig):
    """Fine-tune all the weights before RL, by default with the orchestrator's renderer.

    The result is cached. If the run uses LoRA, it is the adapter's base.
    """

    seed: Seed | None = Field(None, description="It also seeds a random model. Unset: the run's seed.")
    dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="`bfloat16` or `float32`. Unset: the model's."
    )
    renderer: RendererConfig | None = None  # type: ignore[assignment]


class CommandConfig(Settings):
    seq_len: int = Field(2048, ge=2, description="Most tokens in a sequence, prompt included.")
    seed: Seed = Field(0, description="Seeds the order of prompts and the sampling.")
    output_dir: Path = Field(Path("outputs"), description="Where run folders go.")
    wait_timeout_s: float = Field(3600, gt=0, description="How long a process may wait for another.")
    stop_timeout_s: float | None = Field(
        None,
        gt=0,
        description="How long the trainer may take to save and stop. Unset: 10 s, plus the time to write two "
        "checkpoints at 20 MB/s.",
    )
    dry_run: bool = Field(False, description="Check and save the config, and stop.")
    clean: bool = Field(False, description="Delete the run's folder first.")
    defaults: Literal["own", "prime-rl"] | None = Field(
        None,
        description="Whose defaults apply: `own` or `prime-rl`. Unset: ours, with a notice if a file looks like "
        "prime-rl's.",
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

    max_steps: int = Field(20, ge=1, description="Steps, each on one batch.")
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
    def sources_with_tails(self) -> list[str]:
        """The names of those whose loss has a use for tail draws, if the servers can make them."""
        loss, algos = self.trainer.loss.resolved(replay=True), self.orchestrator.algos
        if not self.orchestrator.train.replays or self.inference.mask_path != "sparse":
            return []

        def uses_tail(algo: AlgoConfig) -> bool:
            terms = algo.teacher_term(replay=True), loss.reference_term(replay=True)
            has_term = loss.kept_mass_coef and algo.uses_rewards  # it is zero without advantages
            return bool(has_term or "log_kept_mass" in (loss.needs or ()) or any(t and t.uses_tail for t in terms))

        return [name for name, algo in algos.items() if uses_tail(algo)]

    @property
    def needs_mask_logprobs(self) -> bool:
        """Whether the loss or a custom advantage needs the sampler's probability of each id of each mask."""
        algos = self.orchestrator.algos.values()
        return self.trainer.loss.needs_sampler_probabilities or any(algo.needs for algo in algos)

    @property
    def takes_dense_mass(self) -> bool:
        """Whether the loss needs the kept mass of a source that will have no tail draws."""
        own, train = self.orchestrator.with_tail_draws(self.sources_with_tails), self.orchestrator.train
        without = [each.name for each in own.train.source if not each.own_sampling(train.sampling).tail_draws]
        needs_mass = "log_kept_mass" in self.trainer.loss.resolved(train.replays).inputs
        return needs_mass and any(own.algos[name].uses_rewards for name in without)

    @property
    def starting_seed(self) -> int:
        """The seed of the starting weights: of a random model, and of the warm start."""
        return self.seed if self.warm_start is None or self.warm_start.seed is None else self.warm_start.seed


class EvalsConfig(RLConfig):
    """Evals with no trainer."""

    from_run: Path | None = Field(None, description="Score this run's checkpoints. `evals RUN` is short for it.")
    steps: list[Annotated[int, Field(ge=0)]] = Field(
        [], description="The steps to score, as in `10,20`. 0 is the starting model. Unset: 0 and every checkpoint."
    )

    def as_data(self) -> dict[str, Any]:
        """As a training run's, so that whatever reads those reads these too."""
        return {key: value for key, value in super().as_data().items() if key not in ("from_run", "steps")}


class SFTConfig(CommandConfig, FineTuneConfig):
    """Supervised fine-tuning."""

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
    def starting_seed(self) -> int:
        return self.seed

    def orchestrator_settings(self) -> dict[str, Any]:
        """Those of its settings that `rl` has under `[orchestrator]`."""
        if self.eval is None:
            return {"renderer": self.renderer.model_dump()}
        evals = self.eval.model_dump()
        served = {key: evals.pop(key) for key in ("client", "concurrency")}
        return {"renderer": self.renderer.model_dump(), "eval": evals, **served}
