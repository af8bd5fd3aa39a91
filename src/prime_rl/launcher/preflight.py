"""The checks before a run: of the files and names in its config at once, and of the rest in a process of their own.

So a run that fails them has changed nothing. `entrypoints/checks.py` is the other side.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from prime_rl import script
from prime_rl.configs.data import REVERSE_TEXT_IDS
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.secrets import scrub
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import Spec
from prime_rl.configs.tree import flatten
from prime_rl.errors import UserError
from prime_rl.files.records import Record, read_record
from prime_rl.launcher.console import log
from prime_rl.launcher.folder import save_spec
from prime_rl.launcher.plan import place_processes, plan
from prime_rl.launcher.processes import part_process
from prime_rl.launcher.supervisor import POLL_S, supervising
from prime_rl.models.chat import check_renderer
from prime_rl.models.folder import has_experts, model_folder, require_positions, require_unquantised
from prime_rl.models.gpus import visible_gpus
from prime_rl.models.local import (
    base_of,
    has_only_config,
    is_hub_id,
    local_model,
    local_teacher,
    model_at_hand,
    names_adapter,
)
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.provenance import Digests, prompts_of_model, record_for_run

CODE_KEYS = (".taskset.id", ".import_path", ".function", ".agent")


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
    if names_adapter(spec.model):
        base_of(Path(spec.model.name).expanduser(), spec.model)
    elif not is_hub_id(spec.model.name):
        is_planning = spec.dry_run and has_only_config(spec.model)
        folder = Path(spec.model.name).expanduser() if is_planning else local_model(spec.model, spec.seed)
        require_positions(folder, served_length(spec))
        if spec.trains:
            require_unquantised(folder)
    elif spec.dry_run:
        _refuse_missing_folder(spec.model.name, "model.name")


def _require_experts(spec: Spec) -> None:
    model = spec.model
    if model.random is not None:
        if model.random.num_experts is None:
            raise UserError(
                "`trainer.enable_router_replay` needs a mixture of experts. Set `model.random.num_experts`."
            )
    elif not (names_adapter(model) or (spec.dry_run and is_hub_id(model.name))) and not has_experts(
        model_folder(model.name)
    ):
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


Check = Literal[
    "demonstrations", "tables", "advantage", "loss", "teachers", "routers", "warm_start", "lora", "sources", "vllm"
]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


class Findings(Record, frozen=True, kw_only=True):
    error: str = ""
    data: Digests = {}
    trained_prompts: list[str] = []  # the digests of those that `sft` has answers to
    unreplayable: str = ""  # why the model's routes can't be replayed


def findings_path(folder: RunFolder) -> Path:
    return folder.path / "findings.json"


def preflight(
    spec: Spec,
    model: Path | None,
    teachers: Mapping[str, Path],
    trained_prompts: set[str],
    *,
    thorough: bool,
    downloads: bool = True,
) -> Findings:
    """Raise `UserError` for the first mistake in what the spec's processes will load on this host.

    `model` is None if it would have to be downloaded. `thorough` adds the checks that the processes make anyway as
    they start. Those take seconds, which is worth it only before something is deleted or a long wait begins.
    """
    if not (names := _checks_for(spec, model, teachers, thorough)):
        return Findings()
    with TemporaryDirectory(prefix="prime-rl-") as scratch:
        folder = RunFolder(Path(scratch))
        save_spec(spec.with_local_models(model, teachers) if model else spec, folder)
        record_for_run(folder, trained_prompts | (prompts_of_model(model) if model else set()))
        _run_checks(spec, folder, names, downloads)
        findings = read_record(findings_path(folder), Findings)
        if findings.error:
            raise UserError(scrub(findings.error))
        if not downloads and folder.notices.exists():  # a run that starts now will have them again
            log(scrub("\n".join(dict.fromkeys(folder.notices.read_text().splitlines()))))
    return findings


def preflight_without_downloads(spec: Spec, trained_prompts: set[str]) -> tuple[Path | None, dict[str, Path], Findings]:
    """For a run that doesn't start here and now. Also returns the model and the teachers that are at hand."""
    model = model_at_hand(spec.model, spec.model_seed)
    found = {name: model_at_hand(ModelConfig(name=name), 0) for name in spec.local_teachers}
    teachers = {name: path for name, path in found.items() if path}
    findings = preflight(spec, model, teachers, trained_prompts, thorough=True, downloads=False)
    if absent := [*([] if model else [spec.model.name]), *(found.keys() - teachers.keys())]:
        why = "its folder has no weights" if has_only_config(spec.model) else "that takes a download"
        log(f"Not checked, since {why}: {', '.join(absent)}.")
    try:
        if not (spec.slurm or spec.deployment.gpu_memory_gib) and place_processes(spec).on_cpu and not absent:
            plan(spec)
    except UserError as error:  # the config may be meant for another machine
        log(f"On this machine, the run would not start: {error}")
    return model, teachers, findings


def _run_checks(spec: Spec, folder: RunFolder, names: list[Check], downloads: bool) -> None:
    process = part_process("preflight", folder, *names)
    variables = spec.env_vars["trainer"] | spec.env_vars["orchestrator"] | ({} if downloads else OFFLINE)
    if "vllm" in names and not visible_gpus():  # its parser needs a platform
        variables["PRIME_RL_CPU"] = "1"
    with supervising(folder, spec.wait_timeout_s) as children:
        children.start(replace(process, env={**process.env, **variables}))
        while not children.done:
            children.check(step=0)
            time.sleep(POLL_S)


def _checks_for(spec: Spec, model: Path | None, teachers: Mapping[str, Path], thorough: bool) -> list[Check]:
    """The quickest first."""
    orchestrator = spec.orchestrator if spec.runs_here("orchestrator") else None
    needed: dict[Check, object] = {
        "tables": orchestrator and any(source.data for sources in orchestrator.sources() for source in sources),
        "advantage": orchestrator and any(algo.type == "custom" for algo in spec.algos.values()),
        "demonstrations": spec.sft,
        "loss": spec.trainer and spec.runs_here("trainer") and spec.trainer.loss.type == "custom",
        "teachers": model and teachers and len(teachers) == len(spec.local_teachers),
        "routers": spec.replays_routes is not False and model and has_experts(model),
        "warm_start": thorough and spec.warm_start,
        "lora": thorough and model and spec.lora and spec.lora.target_modules,
        "sources": orchestrator and (thorough or _is_tried_on_tasks(orchestrator)),
        "vllm": thorough and spec.num_servers and spec.inference and spec.inference.vllm,
    }
    return [name for name, is_needed in needed.items() if is_needed]


def _is_tried_on_tasks(config: OrchestratorConfig) -> bool:
    """Whether it has a curriculum of the user's own, or hints, whose mistakes show only with the tasks at hand."""
    curricula = (source.curriculum.sampler.import_path for source in config.train.source if source.curriculum)
    return any(curricula) or any(algo.type == "opsd" for algo in config.algos.values())
