"""Checks of the files and names in a config. They are instant, and come before the preflight."""

from pathlib import Path
from typing import Any

from prime_rl import script
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.reverse_text import REVERSE_TEXT_IDS
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.spec import Spec
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.local_models import is_hub_id, local_model, local_teacher
from prime_rl.models.chat import check_renderer
from prime_rl.models.folder import has_experts, model_folder, require_positions
from prime_rl.run.folder import RunFolder, steps_in

CODE_KEYS = (".taskset.id", ".import_path", ".function")


def require_inputs(spec: Spec) -> None:
    """Of the model, its warm start and the parts that run here. A part on another host has its own files."""
    _require_model(spec)
    if spec.warm_start:
        _require_demonstrations(spec.warm_start.data, "warm_start.data")
        check_renderer(spec.warm_start.renderer)
    if spec.sft:
        _require_demonstrations(spec.sft.data, "data")
        if spec.sft.val:
            _require_demonstrations(spec.sft.val.data, "val.data")
        check_renderer(spec.sft.renderer)
    if spec.command in ("rl", "orchestrator", "trainer"):
        _require_batches(spec)
    for name in spec.local_teachers:
        _require_teacher(name, spec)
    if spec.trainer and spec.runs_here("trainer"):
        _require_code(spec.settings["trainer"], "trainer")
    if spec.orchestrator:
        check_renderer(spec.orchestrator.renderer)
        if spec.runs_here("orchestrator"):
            table = "eval" if spec.sft else "orchestrator"
            _require_code(spec.settings[table], table)
            _require_source_data(spec.orchestrator, "" if spec.sft else "orchestrator.")


def served_length(spec: Spec) -> int:
    """The positions that the model needs. A server alone needs none, if vLLM is given a length of its own."""
    has_own = spec.command == "inference" and spec.inference and "max_model_len" in spec.inference.vllm
    return 0 if has_own and not spec.warm_start else spec.seq_len


def _require_batches(spec: Spec) -> None:
    origin = spec.settings["trainer"].get("batches_from")
    if spec.orchestrator and not spec.orchestrator.train.source:
        raise UserError(
            "There is nothing to train on. Add an [[orchestrator.train.source]], or try @ reverse_text/tiny."
        )
    if spec.orchestrator and origin:
        raise UserError("`trainer.batches_from` is for the `trainer` command. Here the orchestrator makes the batches.")
    if not spec.orchestrator:
        if origin is None or not steps_in(RunFolder(origin := Path(origin).expanduser()).batches):
            raise UserError("The trainer alone needs saved batches. Set --trainer.batches-from to a run that has some.")
        if origin.resolve().is_relative_to(spec.run_dir.resolve()):
            raise UserError(f"The batches come from {origin}, so this run needs another folder. Set --run.name.")
    if spec.slurm and spec.command != "rl":
        raise UserError("[slurm] submits whole runs. Add --no-slurm to run one process here.")
    if spec.replays_routes:
        _require_experts(spec)


def _require_source_data(config: OrchestratorConfig, prefix: str) -> None:
    train, evals = config.sources()
    for section, sources in {"train": train, "eval": evals}.items():
        for index, source in enumerate(sources):
            key = f"{prefix}{section}.source.{index}"
            if source.data:
                _require_prompts(source.data.model_dump(), f"{key}.data")
            elif source.env["taskset"]["id"] in REVERSE_TEXT_IDS:  # in another taskset, these keys may mean anything
                _require_prompts(source.env["taskset"].get("prompts"), f"{key}.env.taskset.prompts")


def _require_model(spec: Spec) -> None:
    if spec.model.random is not None:
        return
    if not is_hub_id(spec.model.name):
        require_positions(local_model(spec.model, spec.seed), served_length(spec))
    elif spec.dry_run:
        _refuse_missing_folder(spec.model.name, "model.name")


def _require_experts(spec: Spec) -> None:
    model = spec.model
    if model.random is not None:
        if model.random.num_experts is None:
            raise UserError(
                "`trainer.enable_router_replay` needs a mixture of experts. Set `model.random.num_experts`."
            )
    elif not (spec.dry_run and is_hub_id(model.name)) and not has_experts(model_folder(model.name)):
        raise UserError(
            f"`trainer.enable_router_replay` needs a mixture of experts, and the config.json of {model.name} names "
            "no experts. Leave the key out."
        )


def _require_teacher(name: str, spec: Spec) -> None:
    if not is_hub_id(name):
        if local_teacher(name, spec.model).resolve().is_relative_to(spec.run_dir.resolve()):
            raise UserError(f"The teacher {name} is in this run's own folder. Choose another --run.name.")
    elif spec.dry_run:
        _refuse_missing_folder(name, "teacher.name")


def _refuse_missing_folder(name: str, key: str) -> None:
    """Of a name that could be a hub id. A real run asks the hub before it gives up."""
    if "/" in name and Path(name).parent.is_dir():
        raise UserError(f"{key}: the folder {Path(name).parent} has no {Path(name).name}.")


def _require_demonstrations(data: DemonstrationsConfig, key: str) -> None:
    if data.conversations:
        _require_path(data.conversations, f"{key}.conversations")
    if data.name and not is_hub_id(data.name) and "://" not in data.name:
        _require_path(data.name, f"{key}.name")
    _require_prompts(data.model_dump(), key)
    _require_prompts(data.prompts.model_dump(), f"{key}.prompts")


def _require_prompts(prompts: Any, key: str) -> None:
    match prompts:
        case {"path": str() | Path() as path}:
            _require_path(path, f"{key}.path")
        case {"dataset": str(name)} if not (is_hub_id(name) or "://" in name or script.is_reference(name)):
            _require_path(name, f"{key}.dataset")


def _require_code(settings: dict[str, Any], role: str) -> None:
    """A taskset is named as `file.py`, and a function as `file.py:name`."""
    for key, value in flatten(settings, f"{role}.").items():
        if key.endswith(CODE_KEYS) and (file := str(value).rsplit(":", 1)[0]).endswith(".py"):
            _require_path(file, key)


def _require_path(path: Path | str, key: str) -> None:
    if not (absolute := Path(path).expanduser().absolute()).exists():
        raise UserError(f"{key}: {absolute} does not exist.")
