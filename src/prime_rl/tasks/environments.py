"""From a source's `env` table to a verifiers environment that runs on this machine."""

import copy
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import DEFAULT_PRIME_INFERENCE_URL
from verifiers.v1.utils import loaders

from prime_rl.configs.sources import SourceConfig
from prime_rl.errors import UserError, shortened
from prime_rl.tasks import agents, harness, table_taskset
from prime_rl.tasks.functions import import_file
from prime_rl.tasks.reverse_text import taskset as reverse_text

OWNER = "prime_rl"
BUILT_IN: dict[str, dict[str, ModuleType]] = {
    "tasksets": {"reverse_text": reverse_text},
    "harnesses": {"in_process": harness},
}
OLD_API = (
    "it is written for verifiers' older API (`SingleTurnEnv`, `load_environment`), and prime_rl needs the v1 API. "
    'docs/environments.md has an example under "Porting an older environment".'
)


def load_env(source: SourceConfig) -> vf.Env:
    # verifiers' own loader, which it uses for a `file.py:function` in the table, makes modules that can't be pickled.
    loaders.file_module = _file_module
    _offer_harness("in-process", harness)
    try:
        config = loaders.resolve_env_config(_with_local_defaults(source.env or _env_of_table(source)))
        _refuse_own_sampling(config)
        _refuse_unnamed_endpoints(config.taskset.task, source)
        _import_plugged_functions(config.taskset.task)
        return loaders.load_environment(config)
    except ValidationError as error:
        problems = (f"env.{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise UserError(f"The source {source.name!r} is not valid: {'; '.join(problems)}") from error
    except (ImportError, AttributeError, TypeError, ValueError, OSError) as error:  # all raised by verifiers' loaders
        problem = OLD_API if _is_old_api(error) else shortened(str(error))
        raise UserError(f"Can't load the source {source.name!r}: {problem}") from error


def _file_module(path: Path | str) -> ModuleType:
    return import_file(Path(path).resolve())


def _refuse_unnamed_endpoints(task: vf.TaskConfig, source: SourceConfig) -> None:
    """Left alone, a judge sends every rollout to the hosted service that is verifiers' default."""
    for judge in task.judges:
        if judge.base_url == DEFAULT_PRIME_INFERENCE_URL and judge.base_url not in repr(source.env):
            raise ValueError(
                f"the judge {judge.name or judge.id!r} would send rollouts to {judge.base_url}. "
                "Set its `base_url` under env.taskset.task.judges, to that or to a server of your own"
            )


def _import_plugged_functions(task: vf.TaskConfig) -> None:
    """Import them now. verifiers would import each in the first episode that calls it, under the event loop."""
    for each in (*task.rewards.values(), *task.metrics.values(), *task.stops.values()):
        if each.fn:
            loaders.plugged_fn(each.fn)


def _env_of_table(source: SourceConfig) -> dict[str, Any]:
    taskset = {"data": source.data, "rewards": source.rewards, "agent": source.agent}
    agent = {"agent": {"harness": {"id": _register("prime-rl-agent", agents)}}} if source.agent else {}
    return {"taskset": {"id": _register("prime-rl-table", table_taskset), **taskset}, **agent}


def has_tools(taskset: type[vf.Taskset]) -> bool:
    owners = ((taskset, vf.Taskset), (taskset.task_type(), vf.Task))
    return any(kind.toolsets.__func__ is not base.toolsets.__func__ for kind, base in owners)  # type: ignore[attr-defined]


def _is_old_api(error: Exception) -> bool:
    """Whether the code asked verifiers for a name from before `verifiers.v1`."""
    module = getattr(error.obj, "__name__", "") if isinstance(error, AttributeError) else getattr(error, "name", "")
    return str(module).partition(".")[0] == "verifiers" and not str(module).startswith("verifiers.v1")


def _with_local_defaults(table: dict[str, Any]) -> dict[str, Any]:
    """The table with a local runtime and harness for each agent, where verifiers would use a remote sandbox."""
    table = copy.deepcopy(table)
    given = table["taskset"]["id"]
    taskset_id = table["taskset"]["id"] = _plugin_id(given, "tasksets")
    module = loaders.import_taskset(taskset_id)
    if hasattr(module, "load_environment") and not any(map(_is_taskset, vars(module).values())):
        raise TypeError(OLD_API)
    for role, field in loaders.env_config_type(taskset_id, table.get("id", "")).model_fields.items():
        if isinstance(field.default, vf.AgentConfig):
            agent = table.setdefault(role, {})
            if "runtime" not in field.default.model_fields_set:
                agent.setdefault("runtime", {}).setdefault("type", "subprocess")
            if field.default.harness is None:
                agent.setdefault("harness", {}).setdefault("id", _default_harness(taskset_id))
            if isinstance(harness := agent.get("harness"), dict) and isinstance(harness.get("id"), str):
                of_its_file = given.endswith(".py") and _module_name(harness["id"]) == _module_name(Path(given).stem)
                harness["id"] = taskset_id if of_its_file else _plugin_id(harness["id"], "harnesses")
    return table


def _is_taskset(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, vf.Taskset)


def _module_name(plugin_id: str) -> str:
    return plugin_id.replace("-", "_").lower()


def _plugin_id(given: str, kind: str) -> str:
    """The id by which verifiers finds a file or one of our own, without hiding anything that is installed."""
    if given.endswith(".py"):
        if not (path := Path(given).expanduser()).is_file():
            raise ValueError(f"there is no file {path}")
        _offer_harness(path.stem, own := _file_module(path))
        return _register(f"file_{zlib.crc32(bytes(path.resolve())):08x}", own)
    owner, _, name = given.rpartition("/")
    module = BUILT_IN[kind].get(_module_name(name))
    if module is None or owner not in ("", OWNER):
        return given
    if not owner and (installed := importlib.util.find_spec(_module_name(name))) and installed.origin:
        raise ValueError(
            f"{given!r} is both built in and installed, at {installed.origin}. "
            f'Write "{OWNER}/{given}" for the built-in one, or "installed/{given}" for the other'
        )
    return _register(f"prime-rl-{name}", module)


def _register(plugin_id: str, module: ModuleType) -> str:
    """Let verifiers find the module by this id. It imports a plugin's id, and looks among its own first."""
    for kind in BUILT_IN:
        sys.modules[f"verifiers.v1.{kind}.{_module_name(plugin_id)}"] = module
    return plugin_id


def _offer_harness(harness_id: str, module: ModuleType) -> None:
    """Register a harness by its plain name, which an environment's code may use, unless that would hide another."""
    name = _module_name(harness_id)
    if name.isidentifier() and f"verifiers.v1.harnesses.{name}" not in sys.modules:
        found = (importlib.util.find_spec(each) for each in (f"verifiers.v1.harnesses.{name}", name))
        if {Path(spec.origin).resolve() for spec in found if spec and spec.origin} <= {Path(module.__file__ or "")}:
            sys.modules[f"verifiers.v1.harnesses.{name}"] = module


def _default_harness(taskset_id: str) -> str:
    if loaders.default_harness_id(taskset_id) == taskset_id:
        return taskset_id  # it brings its own
    return "null" if has_tools(loaders.taskset_class(taskset_id)) else f"{OWNER}/in-process"


def _refuse_own_sampling(config: vf.EnvConfig) -> None:
    """Refuse sampling settings on an agent that uses the policy, whose sampling the trainer has to know."""
    for role, agent in agent_config_fields(config).items():
        sampling = agent.sampling.model_dump(exclude_none=True) if agent.sampling else {}
        keys = [f"sampling.{key}" for key in sampling if key != "max_tokens"] + ["model"] * (agent.model is not None)
        if agent.client is None and keys:
            raise ValueError(
                f"env.{role}.{keys[0]} can't be set for an agent that uses the policy. "
                f"Use orchestrator.train.sampling, or give the agent its own env.{role}.client"
            )
