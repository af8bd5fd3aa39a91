"""What a run was made from: digests of its data, code and frozen models, and of the prompts that it has trained on."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from prime_rl.errors import UserError
from prime_rl.files.records import Record, read_record, write_record
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Report

Digests = dict[str, str]  # by the name that the config gives the file, folder, module or dataset
History = dict[str, tuple[str, ...]]  # the digests that each input has had, oldest first


class Inputs(msgspec.Struct, frozen=True, kw_only=True):
    """As one launch found them. It made the steps after `start_step`, and every eval but `earlier_evals`."""

    start_step: int = 0
    earlier_evals: list[int] = []
    data: Digests = {}
    code: Digests = {}
    models: Digests = {}  # by role: "starting model", or "teacher NAME"
    scoring: list[str] = []  # the names, in `data` and `code`, of those that decide an eval's prompts and rewards
    rewards: dict[str, Any] = {}  # the settings of each eval table's rewards, without their secrets

    @property
    def digests(self) -> Digests:
        return self.data | self.code | self.models

    def edited_since(self, earlier: "Inputs") -> list[str]:
        """The names that both have, with different contents. A name that only one has is a change of settings."""
        return [name for name, digest in self.digests.items() if earlier.digests.get(name, digest) != digest]


class Provenance(Record, frozen=True, kw_only=True):
    launches: list[Inputs]  # oldest first


def read_inputs(folder: RunFolder) -> list[Inputs]:
    """Read those of each launch whose steps the run still has. Those of a release that recorded none are missing."""
    return read_record(folder.provenance, Provenance).launches if folder.provenance.exists() else []


def history(launches: Sequence[Inputs]) -> History:
    digests = [inputs.digests for inputs in launches]
    names = sorted({name for each in digests for name in each})
    return {name: tuple(dict.fromkeys(each[name] for each in digests if name in each)) for name in names}


def inputs_of_eval(launches: Sequence[Inputs], step: int) -> Inputs | None:
    """Find the inputs of the launch that made an eval. None if it is older than the record."""
    return next((inputs for inputs in reversed(launches) if step not in inputs.earlier_evals), None)


FILE = "trained_prompts.json"


class TrainedPrompts(Record, frozen=True, kw_only=True):
    """The prompts that a model has been trained on, so that no later eval reports one as held out.

    A model's folder lists them all. A run lists those of its starting model and of its demonstrations, and the report
    of each RL step adds its own.
    """

    digests: list[str]


def prompt_digest(text: str) -> str:
    return hashlib.blake2b(text.strip().encode(errors="surrogatepass"), digest_size=8).hexdigest()


def prompts_of_model(directory: Path) -> set[str]:
    return set(read_record(directory / FILE, TrainedPrompts).digests) if (directory / FILE).exists() else set()


def prompts_of_run(folder: RunFolder, last_step: int) -> set[str]:
    """Collect those that the weights after that step have been trained on."""
    digests = prompts_of_model(folder.config.parent)
    for step in range(1, last_step + 1):
        with suppress(UserError):  # `sft` has no such reports, and a resume warns of one that is lost
            digests.update(read_record(folder.report(step, "orchestrator"), Report).prompts)
    return digests


def record_for_model(directory: Path, digests: Iterable[str]) -> None:
    if listed := sorted(digests):
        write_record(directory / FILE, TrainedPrompts(digests=listed))


def record_for_run(folder: RunFolder, digests: set[str]) -> None:
    record_for_model(folder.config.parent, digests | prompts_of_model(folder.config.parent))
