"""From a source's `env` table to a verifiers environment that runs on this machine."""

import copy
import sys
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils import loaders

from prime_rl.configs.orchestrator import SourceConfig
from prime_rl.envs import in_process, reverse_text
from prime_rl.errors import UserError


def load_env(source: SourceConfig) -> vf.Env:
    # verifiers finds a plugin by importing its id, and looks among its own first.
    sys.modules["verifiers.v1.tasksets.reverse_text"] = reverse_text
    sys.modules["verifiers.v1.harnesses.in_process"] = in_process
    try:
        config = loaders.resolve_env_config(_with_local_defaults(source.env))
        _refuse_own_sampling(config)
        return loaders.load_environment(config)
    except ValidationError as error:
        problems = (f"env.{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise UserError(f"The source {source.name!r} is not valid: {'; '.join(problems)}") from error
    except (ImportError, AttributeError, TypeError, ValueError, OSError) as error:  # all raised by verifiers' loaders
        raise UserError(f"Can't load the source {source.name!r}: {error}") from error


def _with_local_defaults(table: dict[str, Any]) -> dict[str, Any]:
    """Left alone, verifiers gives each agent a shell in a remote sandbox."""
    table = copy.deepcopy(table)
    taskset_id = table["taskset"]["id"] = _importable(table["taskset"]["id"])
    for role, field in loaders.env_config_type(taskset_id, table.get("id", "")).model_fields.items():
        if isinstance(field.default, vf.AgentConfig):
            agent = table.setdefault(role, {})
            if "runtime" not in field.default.model_fields_set:
                agent.setdefault("runtime", {}).setdefault("type", "subprocess")
            if field.default.harness is None:
                agent.setdefault("harness", {}).setdefault("id", _default_harness(taskset_id))
    return table


def _importable(taskset_id: str) -> str:
    """The id of a taskset that may be given as the path of a Python file."""
    if not taskset_id.endswith(".py"):
        return taskset_id
    path = Path(taskset_id).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    name = path.stem.replace("-", "_").lower()
    module = loaders.file_module(str(path))
    sys.modules[f"verifiers.v1.tasksets.{name}"] = sys.modules[f"verifiers.v1.harnesses.{name}"] = module
    return name


def _default_harness(taskset_id: str) -> str:
    if loaders.default_harness_id(taskset_id) == taskset_id:
        return taskset_id  # it brings its own
    taskset = loaders.taskset_class(taskset_id)
    owners = ((taskset, vf.Taskset), (taskset.task_type(), vf.Task))
    has_tools = any(kind.toolsets.__func__ is not base.toolsets.__func__ for kind, base in owners)  # type: ignore[attr-defined]
    return "null" if has_tools else "in-process"


def _refuse_own_sampling(config: vf.EnvConfig) -> None:
    """An agent with no client of its own is played by the policy, whose sampling the trainer has to know."""
    for role, agent in agent_config_fields(config).items():
        sampling = agent.sampling.model_dump(exclude_none=True) if agent.sampling else {}
        keys = [f"sampling.{key}" for key in sampling if key != "max_tokens"] + ["model"] * (agent.model is not None)
        if agent.client is None and keys:
            raise ValueError(
                f"env.{role}.{keys[0]} can't be set for an agent that the policy plays. "
                f"Use orchestrator.train.sampling, or give the agent its own env.{role}.client"
            )
