"""The prompts that a model has been trained on, as digests, so that no later eval reports one as held out."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prime_rl.errors import UserError
from prime_rl.files.records import Record, read_record, write_record
from prime_rl.run.folder import RunFolder
from prime_rl.run.reports import Report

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
