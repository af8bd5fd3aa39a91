"""The `evals` command: a run of its own, whose orchestrator makes no batch, on a model or on a run's checkpoints."""

from itertools import count

from prime_rl.configs.commands import EvalsConfig, RLConfig
from prime_rl.configs.spec import Spec, compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher.console import log
from prime_rl.launcher.folder import is_used
from prime_rl.launcher.launch import launch
from prime_rl.launcher.saved_run import SavedRun, defaults_version, open_run, starting_model_of
from prime_rl.launcher.warm_start import warm_start
from prime_rl.models.local import local_model
from prime_rl.monitors.transcript_text import rollouts_command
from prime_rl.run.folder import RunFolder, inner_runs
from prime_rl.run.provenance import prompt_digest, prompts_of_run
from prime_rl.tasks.tables import load_table, marks_of


def run_evals(config: EvalsConfig) -> None:
    spec, folder = compile_spec(config), RunFolder(config.run_dir)
    saved = open_run(config.from_run) if config.from_run else None
    steps = _steps_to_score(spec, saved) if saved else [0]
    if inner_runs(folder) or any(path.exists() for path in (folder.checkpoints, folder.batches, folder.weights)):
        raise UserError(f"{folder.path} holds a training run, and evals need their own folder. Change --run.name.")
    last = max(1, steps[-1])
    spec = spec.replace(eval_steps=steps, max_steps=last, settings=spec.settings | {"max_steps": last})
    if saved:
        spec = _with_first_weights(spec, saved).replace(from_run=saved.folder.path, warm_start=None)
    if launch(spec, trained_prompts=_trained_by(saved, steps[-1]) if saved else set()):
        log(f"The results are in {folder.path}")
        if config.orchestrator.transcripts.max_bytes:
            log(f"To read the rollouts: {rollouts_command(folder, '--eval')}")


def folder_name(config: EvalsConfig) -> str:
    """One that training by the same config doesn't use, and that holds no earlier evals unless they are to go."""
    stem = f"{config.run.name}-evals"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in names if config.clean or not is_used(RunFolder(config.run_dir.with_name(name))))


def _trained_by(saved: SavedRun, step: int) -> set[str]:
    """A run of a release that recorded no prompts may have trained on any row of its tables that it didn't hold out."""
    digests = prompts_of_run(saved.folder, step)
    if step and defaults_version(saved.folder) == 1:
        train, evals = saved.config.orchestrator.sources() if isinstance(saved.config, RLConfig) else ([], [])
        try:
            tables = [load_table(source.data) for source in (*train, *evals) if source.data]
        except UserError as error:
            log(f"Warning: can't tell which rows the run has trained on. {error}")
            return digests
        held_out = marks_of(example for table in tables for example in table.held_out)
        digests.update(map(prompt_digest, marks_of(each for table in tables for each in table.train) - held_out))
        if not train or any(source.env for source in train):
            log("Warning: the run is older than the record of trained prompts, so only its own evals are held out.")
    return digests


def _steps_to_score(spec: Spec, saved: SavedRun) -> list[int]:
    if spec.eval_steps:
        saved.require([step for step in spec.eval_steps if step])
        return spec.eval_steps
    if spec.evals and spec.evals.skip_first_step:
        return saved.steps
    if starting_model_of(saved.folder) is None:
        log("The starting weights are not at hand, so step 0 is left out. `--steps 0,...` fetches or makes them anew.")
        return saved.steps
    return [0, *saved.steps]


def _with_first_weights(spec: Spec, saved: SavedRun) -> Spec:
    """The servers start from step 0 if that is to be scored, and otherwise from any weights of the right shape."""
    model = saved.base_model() if spec.eval_steps[0] > 0 or spec.dry_run else starting_model_of(saved.folder)
    if model is None:
        trained = compile_spec(saved.config, check=False)
        model = warm_start(trained, local_model(trained.model, trained.model_seed), launch)
    return spec.with_local_models(model, {})
