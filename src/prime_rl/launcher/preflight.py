"""The checks that need users' code, data or heavy libraries. They run in one process, in a folder of their own.

So a run that fails them has changed nothing. `entrypoints/checks.py` is the other side.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from prime_rl.configs.commands import SFTConfig, TrainingConfig
from prime_rl.configs.secrets import scrub
from prime_rl.errors import UserError
from prime_rl.files.records import Record, read_record, write_record
from prime_rl.launcher.claim import write_config
from prime_rl.launcher.processes import part_process
from prime_rl.launcher.saying import say
from prime_rl.launcher.watching import run_to_its_end
from prime_rl.models.folder import has_experts
from prime_rl.run.folder import RunFolder
from prime_rl.run.provenance import Digests
from prime_rl.run.trained_prompts import prompts_of_model, record_for_run

Check = Literal["demonstrations", "tables", "advantage", "loss", "teachers", "routers", "warm_start", "sources"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


class Checks(Record, frozen=True, kw_only=True):
    names: list[Check]
    trains: bool
    model_dir: str | None  # None if it would have to be downloaded
    teacher_dirs: list[str]


class Findings(Record, frozen=True, kw_only=True):
    error: str = ""
    data: Digests = {}
    trained_prompts: list[str] = []  # the digests of those that `sft` has answers to
    unreplayable: str = ""  # why the model's routes can't be replayed


def checks_path(folder: RunFolder) -> Path:
    return folder.path / "checks.json"


def findings_path(folder: RunFolder) -> Path:
    return folder.path / "findings.json"


def preflight(
    config: TrainingConfig,
    roles: Collection[str],
    model: Path | None,
    teachers: Mapping[str, Path],
    trained_prompts: set[str],
    *,
    thorough: bool,
    downloads: bool = True,
    trains: bool = True,
) -> Findings:
    """Raise `UserError` for the first mistake in what the processes of `roles` will load on this host.

    `thorough` adds the checks that those processes make anyway as they start. They take seconds, which is worth it
    only before something is deleted or a long wait begins.
    """
    names = _checks_for(config, set(roles) - set(config.as_rl().deployment.remote), model, trains, thorough)
    names += ["teachers"] if model and teachers else []
    if not names:
        return Findings()
    with TemporaryDirectory(prefix="prime-rl-") as scratch:
        folder = RunFolder(Path(scratch))
        write_config(config, folder.config)
        record_for_run(folder, trained_prompts | (prompts_of_model(model) if model else set()))
        paths = {"model_dir": model and str(model), "teacher_dirs": list(map(str, teachers.values()))}
        write_record(checks_path(folder), Checks(names=names, trains=trains, **paths))  # type: ignore[arg-type]
        process = part_process("preflight", folder)
        variables = config.env_vars_of("trainer") | config.env_vars_of("orchestrator") | ({} if downloads else OFFLINE)
        run_to_its_end(replace(process, env={**process.env, **variables}), folder, config.wait_timeout_s)
        findings = read_record(findings_path(folder), Findings)
        if findings.error:
            raise UserError(scrub(findings.error))
        if not downloads and folder.notices.exists():  # a run that starts now will have them again
            say("\n".join(dict.fromkeys(folder.notices.read_text().splitlines())))
    return findings


def _checks_for(
    config: TrainingConfig, roles: set[str], model: Path | None, trains: bool, thorough: bool
) -> list[Check]:
    """The quickest first."""
    shared, is_sft = config.as_rl(), isinstance(config, SFTConfig)
    train, evals = shared.orchestrator.sources()
    plays, learns = "orchestrator" in roles, trains and not is_sft
    routes = shared.trainer.enable_router_replay is not False and model and has_experts(model)
    needed: dict[Check, object] = {
        "tables": plays and any(source.data for source in (*train, *evals)),
        "advantage": plays and learns and any(algo.type == "custom" for algo in shared.orchestrator.algos.values()),
        "demonstrations": is_sft,
        "loss": "trainer" in roles and shared.trainer.loss.type == "custom",
        "routers": learns and routes,
        "warm_start": thorough and shared.warm_start,
        "sources": thorough and plays,
    }
    return [name for name, is_needed in needed.items() if is_needed]
