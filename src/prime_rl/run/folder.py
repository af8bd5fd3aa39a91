"""The layout of a run folder, and keeping what is in it within its limits."""

import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prime_rl.errors import UserError
from prime_rl.files.atomic import remove, write_atomically
from prime_rl.files.text import read_text
from prime_rl.transport.weights import chain_start

_ROLLOUTS_FILE = re.compile(r"^step_(0|[1-9]\d*)\.(?:jsonl|orchestrator\.json|(eval)\.jsonl?)$", re.MULTILINE)


def step_entries(directory: Path) -> list[tuple[int, Path]]:
    """List the `step_N` entries of a directory, each with its step."""
    matches = ((re.fullmatch(r"step_(\d+)(\..+)?", entry.name), entry) for entry in directory.glob("step_*"))
    return [(int(match[1]), entry) for match, entry in matches if match]


def steps_in(directory: Path) -> list[int]:
    """List the steps, ascending, that have a `step_N` entry in a directory."""
    return sorted({step for step, _ in step_entries(directory)})


def prune_steps(directory: Path, last_step: int) -> None:
    """Delete the entries of the steps up to `last_step`."""
    for step, entry in step_entries(directory):
        if step <= last_step:
            remove(entry)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def marker(self) -> Path:
        """Marks the folder as one of our runs; holds a `RunInfo`."""
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        """The resolved config. Keys that are unset are left out."""
        return self.path / "configs" / "resolved.toml"

    @property
    def shown_config(self) -> Path:
        """The same with its secrets hidden. Only the run's owner can read `config`."""
        return self.config.with_name("shown.toml")

    @property
    def readable_config(self) -> Path:
        is_withheld = not os.access(self.config, os.R_OK, effective_ids=True) and os.path.exists(self.shown_config)
        return self.shown_config if is_withheld else self.config

    @property
    def launch(self) -> Path:
        return self.path / "configs" / "launch.json"

    @property
    def provenance(self) -> Path:
        return self.path / "configs" / "provenance.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def batches(self) -> Path:
        return self.path / "rollouts"

    @property
    def broadcasts(self) -> Path:
        return self.path / "broadcasts"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def reports(self) -> Path:
        return self.path / "reports"

    @property
    def transcripts(self) -> Path:
        return self.path / "transcripts"

    @property
    def weights(self) -> Path:
        """The final model with its tokenizer, as transformers saves them. With LoRA, the adapter as PEFT saves it."""
        return self.path / "weights"

    @property
    def base(self) -> Path:
        """The result of the warm start or of a merged adapter, if it is the base of an adapter or the reference."""
        return self.path / "base"

    @property
    def memory_plan(self) -> Path:
        return self.config.with_name("memory.json")

    @property
    def stop_request(self) -> Path:
        """Asks the trainer to save and stop. Unlike a signal, it reaches ranks on other hosts."""
        return self.logs / "stop"

    @property
    def finishing(self) -> Path:
        """Touched after each micro-batch by a trainer that has to finish its step before it can stop."""
        return self.logs / "finishing"

    @property
    def no_deltas(self) -> Path:
        """Asks the trainer for whole weights, and says why a server needs them."""
        return self.logs / "no_deltas"

    @property
    def notices(self) -> Path:
        """Lines that the processes have for the console."""
        return self.logs / "notices"

    def batch(self, step: int) -> Path:
        return self.batches / f"step_{step}.batch"

    def broadcast(self, version: int) -> Path:
        return self.broadcasts / f"step_{version}"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def report(self, step: int, kind: str) -> Path:
        return self.reports / f"step_{step}.{kind}.json"

    def early_finish(self, step: int) -> Path:
        """Exists before that step's batch and reports do, if the run ends with it. It holds the reason."""
        return self.reports / f"step_{step}.finish.txt"

    def transcript(self, step: int, *, is_eval: bool = False) -> Path:
        return self.transcripts / f"step_{step}{'.eval' if is_eval else ''}.jsonl"

    def status(self, role: str) -> Path:
        return self.logs / f"{role}.status"

    def joined(self, role: str) -> Path:
        """Exists while a process that was started elsewhere is at work."""
        return self.logs / f"{role}.joined"

    def done(self, role: str) -> Path:
        """Such a process has ended well. It lies among the reports, so that NFS can't show it before them."""
        return self.reports / f"{role}.done"


def stored_settings(folder: RunFolder) -> dict[str, Any]:
    """Read its resolved config as plain data. Empty for a run that stopped before it saved one."""
    try:
        return tomllib.loads(read_text(folder.readable_config)) if folder.config.exists() else {}
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{folder.config} is damaged: {error}") from error


def inner_runs(folder: RunFolder) -> list[RunFolder]:
    """List the runs right inside it, as the arms of a pair are."""
    return [RunFolder(marker.parent) for marker in sorted(folder.path.glob(f"*/{folder.marker.name}"))]


def steps_with_rollouts(*directories: Path) -> list[tuple[int, bool]]:
    """List the steps that have transcripts or a report of rollouts there, and for each whether it is an eval."""
    names = []
    for directory in directories:
        with suppress(OSError):
            names += os.listdir(directory)  # a long run has too many files to make a `Path` of each
    return sorted({(int(step), bool(is_eval)) for step, is_eval in _ROLLOUTS_FILE.findall("\n".join(names))})


def stored_transcripts(folder: RunFolder) -> list[tuple[int, bool]]:
    return steps_with_rollouts(folder.transcripts)


def prune_broadcasts(directory: Path, last_step: int) -> None:
    """Delete those up to `last_step`, except what the later ones are deltas from."""
    entries = step_entries(directory)
    start = chain_start(min(entry for entry in entries if entry[0] > last_step)[1])
    prune_steps(directory, min(step for step, path in entries if step > last_step or path == start) - 1)


def stored_broadcasts(folder: RunFolder) -> list[int]:
    """List the steps whose broadcast holds weights. One by NCCL does not."""
    return [step for step in steps_in(folder.broadcasts) if any(folder.broadcast(step).glob("*.safetensors"))]


class TranscriptFiles:
    """Looks at the folder once, as it starts, so that no step waits for a listing of thousands of files."""

    def __init__(self, folder: RunFolder, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._sizes: dict[tuple[int, bool], int] = {}
        for step, is_eval in stored_transcripts(folder):
            with suppress(FileNotFoundError):
                self._sizes[step, is_eval] = folder.transcript(step, is_eval=is_eval).stat().st_size
        self._total = sum(self._sizes.values())

    def add(self, step: int, content: bytes, *, is_eval: bool) -> None:
        """Delete the oldest steps' files until this one fits. It is written whole, even if it alone is too large.

        Evals go only when no step is left, and that of the starting model last of all.
        """
        self._total += len(content) - self._sizes.pop((step, is_eval), 0)
        while self._total > self._max_bytes and self._sizes:
            oldest, was_eval = min(self._sizes, key=lambda file: (file[1], file[0] == 0, file[0]))
            remove(self._folder.transcript(oldest, is_eval=was_eval))
            self._total -= self._sizes.pop((oldest, was_eval))
        write_atomically(self._folder.transcript(step, is_eval=is_eval), content)
        self._sizes[step, is_eval] = len(content)
