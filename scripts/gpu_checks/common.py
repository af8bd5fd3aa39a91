"""What a check is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import benchlib
from torch import Tensor

COLUMNS = ("Worst error, of that allowed", "Time", "Plain torch", "Extra memory", "Work")


@dataclass(frozen=True)
class Prompts:
    """Groups of answers to one prompt each."""

    groups: int
    prompt_tokens: int
    answers: int
    answer_tokens: int


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    width: int
    head_dim: int
    layers: int
    tokens: int  # for a head
    many_tokens: int
    many_ids: int
    sampled_rows: int
    micro_batch_tokens: int
    window: int
    short: Prompts
    long: Prompts
    rounds: int


FULL = Sizes(
    vocab_size=benchlib.QWEN3_VOCAB_SIZE,
    width=1024,
    head_dim=128,
    layers=28,
    tokens=2048,
    many_tokens=32_000,
    many_ids=4700,
    sampled_rows=256,
    micro_batch_tokens=8192,
    window=512,
    short=Prompts(8, 64, 16, 128),  # the reference job's step
    long=Prompts(1, 8000, 16, 512),
    rounds=3,
)
SMALL = Sizes(
    vocab_size=2100,
    width=32,
    head_dim=16,
    layers=2,
    tokens=6,
    many_tokens=200,
    many_ids=300,
    sampled_rows=2,
    micro_batch_tokens=64,
    window=16,
    short=Prompts(2, 8, 3, 12),
    long=Prompts(1, 150, 3, 20),
    rounds=1,
)


class Unavailable(Exception):
    """This machine can't run the check, which is no fault of the code's."""


@dataclass(frozen=True)
class Result:
    errors: dict[str, tuple[float, float]]  # by what was compared: how far off it is, and how far it may be
    seconds: float
    plain_seconds: float | None
    extra_bytes: int
    work: str

    @property
    def holds(self) -> bool:
        return all(error <= allowed for error, allowed in self.errors.values())

    def cells(self) -> list[str]:
        def share(name: str) -> float:
            error, allowed = self.errors[name]
            return error / (allowed or 1) if error <= allowed else math.inf

        worst = max(self.errors, key=share)
        plain = "" if self.plain_seconds is None else f"{self.plain_seconds * 1e3:,.2f} ms"
        error = "{}: {:.2g} of {:.2g}".format(worst, *self.errors[worst])
        return [error, f"{self.seconds * 1e3:,.2f} ms", plain, f"{self.extra_bytes / 2**20:,.0f} MiB", self.work]


@dataclass(frozen=True)
class Bench:
    device: str
    sizes: Sizes
    folder: Path

    def measure(
        self, ours: Callable[[], object], plain: Callable[[], object] | None = None
    ) -> tuple[float, float | None, int]:
        """The times and the memory of a `Result`. Each is called a fixed number of times, as ranks must agree on it."""
        arms = {"ours": ours} | ({"plain": plain} if plain else {})
        timings = benchlib.interleave(arms, self.sizes.rounds, self.device, turn_s=0)
        plain_seconds = timings["plain"].median if plain else None
        return timings["ours"].median, plain_seconds, benchlib.extra_bytes(ours, self.device)


def largest_gap(found: Tensor, expected: Tensor) -> float:
    return (found.detach().double() - expected.detach().double()).abs().max().item()


def relative_gap(found: Tensor, expected: Tensor) -> float:
    return ((found.detach().float() - expected.detach()).norm() / expected.detach().float().norm()).item()
