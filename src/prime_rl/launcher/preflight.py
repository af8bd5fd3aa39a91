"""The checks that need users' code, data or heavy libraries. They run in one process, in a folder of their own.

So a run that fails them has changed nothing. `entrypoints/checks.py` is the other side.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from prime_rl.configs.secrets import scrub
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.files.records import Record, read_record
from prime_rl.launcher.children import POLL_S, supervising
from prime_rl.launcher.claim import save_spec
from prime_rl.launcher.machine import visible_gpus
from prime_rl.launcher.plan import place_processes, plan
from prime_rl.launcher.processes import part_process
from prime_rl.launcher.saying import log
from prime_rl.local_models import model_at_hand
from prime_rl.models.folder import has_experts
from prime_rl.run.folder import RunFolder
from prime_rl.run.provenance import Digests
from prime_rl.run.trained_prompts import prompts_of_model, record_for_run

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
        log(f"Not checked, since that takes a download: {', '.join(absent)}.")
    try:
        if not spec.slurm:
            place_processes(spec) if absent else plan(spec)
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
        "sources": thorough and orchestrator,
        "vllm": thorough and spec.num_servers and spec.inference and spec.inference.vllm,
    }
    return [name for name, is_needed in needed.items() if is_needed]
