"""Checks of the files and names in a config. They are instant, and come before the preflight."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from prime_rl.configs.commands import CommandConfig, RLConfig, SFTConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.reverse_text import REVERSE_TEXT_IDS
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.launcher.models import is_hub_id, local_model, local_teacher
from prime_rl.models.chat import check_renderer
from prime_rl.models.folder import has_experts, model_folder, require_positions

CODE_KEYS = (".taskset.id", ".import_path", ".function")


def require_sft_inputs(config: SFTConfig) -> None:
    _require_model(config, config.as_rl().seq_len)
    _require_demonstrations(config.data, "data")
    if config.val:
        _require_demonstrations(config.val.data, "val.data")
    check_renderer(config.renderer)
    if config.eval:
        _require_code(config.as_data()["eval"], "eval")
        _require_source_data(config.as_rl().orchestrator, prefix="")


def require_rl_inputs(config: RLConfig, roles: Collection[str]) -> None:
    """Of the model, its warm start and `roles`; with none, it is a server alone. A remote role has its own files."""
    _require_model(config, config.seq_len if roles else served_length(config))
    if config.warm_start:
        _require_demonstrations(config.warm_start.data, "warm_start.data")
        check_renderer(config.warm_start.renderer or config.orchestrator.renderer)
    if "orchestrator" in roles:
        check_renderer(config.orchestrator.renderer)
    if "trainer" in roles:
        for name in config.orchestrator.local_teachers:
            _require_teacher(name, config)
    local = [role for role in roles if role not in config.deployment.remote]
    for role in local:
        _require_code(config.as_data()[role], role)
    if "orchestrator" in local:
        _require_source_data(config.orchestrator)


def served_length(config: RLConfig) -> int:
    """The positions that `seq_len` asks of a server alone: none, if vLLM is given a length of its own."""
    return 0 if "max_model_len" in config.inference.vllm and not config.warm_start else config.seq_len


def _require_source_data(config: OrchestratorConfig, prefix: str = "orchestrator.") -> None:
    train, evals = config.sources()
    for section, sources in {"train": train, "eval": evals}.items():
        for index, source in enumerate(sources):
            key = f"{prefix}{section}.source.{index}"
            if source.data:
                _require_prompts(source.data.model_dump(), f"{key}.data")
            elif source.env["taskset"]["id"] in REVERSE_TEXT_IDS:  # in another taskset, these keys may mean anything
                _require_prompts(source.env["taskset"].get("prompts"), f"{key}.env.taskset.prompts")


def _require_model(config: CommandConfig, seq_len: int) -> None:
    name = config.model.name
    if config.model.random is not None:
        return
    if not is_hub_id(name):
        require_positions(local_model(config.model, config.seed), seq_len)
    elif config.dry_run:
        _refuse_missing_folder(name, "model.name")


def require_experts(config: RLConfig) -> None:
    model = config.model
    if model.random is not None:
        if model.random.num_experts is None:
            raise UserError(
                "`trainer.enable_router_replay` needs a mixture of experts. Set `model.random.num_experts`."
            )
    elif not (config.dry_run and is_hub_id(model.name)) and not has_experts(model_folder(model.name)):
        raise UserError(
            f"`trainer.enable_router_replay` needs a mixture of experts, and the config.json of {model.name} names "
            "no experts. Leave the key out."
        )


def _require_teacher(name: str, config: RLConfig) -> None:
    if not is_hub_id(name):
        if local_teacher(name, config.model).resolve().is_relative_to(config.run_dir.resolve()):
            raise UserError(f"The teacher {name} is in this run's own folder. Choose another --run.name.")
    elif config.dry_run:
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
        case {"dataset": str(name)} if not is_hub_id(name) and "://" not in name:
            _require_path(name, f"{key}.dataset")


def _require_code(settings: dict[str, Any], role: str) -> None:
    """A taskset is named as `file.py`, and a function as `file.py:name`."""
    for key, value in flatten(settings, f"{role}.").items():
        if key.endswith(CODE_KEYS) and (file := str(value).rsplit(":", 1)[0]).endswith(".py"):
            _require_path(file, key)


def _require_path(path: Path | str, key: str) -> None:
    if not (absolute := Path(path).expanduser().absolute()).exists():
        raise UserError(f"{key}: {absolute} does not exist.")
