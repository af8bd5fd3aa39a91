"""Released names that have moved or been retired stay importable from their old places, through this one table."""

import importlib.abc
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Old module -> the modules that now hold its names, searched in order. "module:New=Old" is a name that has changed too.
MOVED: dict[str, tuple[str, ...]] = {
    "configs.commands": ("configs.paired",),
    "configs.data": ("configs.reverse_text", "configs.sft"),
    "configs.mistakes": ("configs.translation",),
    "configs.orchestrator": ("configs.sampling", "configs.sources"),
    "configs.trainer": ("configs.sft",),
    "data.demonstrations": ("data.reverse_text",),
    "data.prompts": ("data.reverse_text",),
    "data.text": ("files.text", "compat.text"),
    "entrypoints.command": ("entrypoints.command:Interrupted=Stopped",),
    "inference.cpu.vectors": ("compat.vectors",),
    "launcher.keeper": ("descendants",),
    "orchestrator.batching": ("compat.harvests",),
    "orchestrator.collector": ("compat.harvests",),
    "orchestrator.compatibility": ("orchestrator.servers.compatibility",),
    "orchestrator.episode": (
        "orchestrator.groups:Episode=Attempt",
        "compat.episodes",
        "orchestrator.groups",
        "orchestrator.environments.interception",
    ),
    "orchestrator.evals": ("compat.harvests",),
    "orchestrator.generation": ("orchestrator.servers.generation",),
    "orchestrator.hangs": ("compat.episodes",),
    "orchestrator.pool": (
        "orchestrator.servers.pool",
        "orchestrator.servers.roster",
        "orchestrator.servers.routing",
    ),
    "orchestrator.rendering": ("orchestrator.environments.rendering", "models.tokenizer"),
    "orchestrator.server": ("orchestrator.servers.server",),
    "orchestrator.server_metrics": ("orchestrator.servers.metrics",),
    "orchestrator.sources": ("orchestrator.environments.sources",),
    "orchestrator.summary": ("compat.harvests", "orchestrator.samples"),
    "orchestrator.tasks": ("compat.tasks", "orchestrator.environments.tasks"),
    "trainer.attention": ("compat.attention",),
    "trainer.conversations": ("trainer.examples",),
    "trainer.export": ("compat.tokenizer", "trainer.broadcast"),
    "trainer.loss": ("compat.loss",),
    "trainer.replay.dense": ("trainer.replay:mask_mass=dense_mass", "compat.heads"),
    "trainer.replay.sparse": ("trainer.replay:replay_scores=sparse_scores",),
    "trainer.rl": (),
    "trainer.rl.loss": ("algorithm",),  # where Prime Intellect's prime-rl has `LossInputs` and `LossOutputs`
    "trainer.tokens": ("trainer.checks",),
    "transport.batch": ("rollouts.batch",),
    "transport.checkpoints": ("run.checkpoints",),
    "transport.files": ("files.atomic",),
    "transport.folder": ("run.folder",),
    "transport.records": ("files.records",),
    "transport.reports": ("run.reports",),
    "transport.run": ("run.run",),
    "transport.waiting": ("run.waiting",),
}
_PREFIX = "prime_rl."


def _forward(module: ModuleType) -> None:
    """Let the module answer for the names that it no longer holds. Their new homes are imported only when asked for."""

    homes = MOVED[module.__name__.removeprefix(_PREFIX)]

    def find(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return names()
        for home in () if name.startswith("_") else homes:
            target, renamed, old = home.partition("=")
            if renamed and old == name:
                return pkgutil.resolve_name(_PREFIX + target)
            if not renamed and name in (held := vars(importlib.import_module(_PREFIX + home))):
                return held[name]
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    def names() -> list[str]:
        found = set(vars(module))
        for home in homes:
            found.update([home.partition("=")[2]] if "=" in home else vars(importlib.import_module(_PREFIX + home)))
        return sorted(name for name in found if not name.startswith("_"))

    vars(module).update(__getattr__=find, __dir__=names)


class _StillThere(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward(module)


class _Gone(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        _forward(module)


class Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX) not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _Gone())
        spec.loader = _StillThere(name, spec.origin)
        if any(f"{_PREFIX}{old}".startswith(f"{name}.") for old in MOVED):
            spec.submodule_search_locations = spec.submodule_search_locations or []  # only a package has submodules
        return spec


def install() -> None:
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)
