"""The layout of the key reference. tests/unit/test_docs.py holds the page to it."""

from typing import Literal

from pydantic import BaseModel, Field

from prime_rl.configs.reference import help_text, markdown


class Log(BaseModel):
    """The log."""

    level: Literal["info", "debug"] = Field("info", description="How much.")


class Optim(BaseModel):
    """The optimiser.

    Its details.
    """

    type: Literal["adamw", "sgd"] = Field("adamw", description="`adamw` or `sgd`.")
    lr: float = Field(0.1, description="The rate.")


class Loop(BaseModel):
    optim: Optim = Optim()
    tokens: int = Field(1, description="Tokens.")


class WarmStart(Loop):
    """The warm start."""

    steps: int = Field(2, description="Steps.")


class Trainer(Loop):
    """The trainer."""

    epochs: int = Field(3, description="Epochs.")


class Command(BaseModel):
    """The command."""

    seed: int = Field(0, description="The seed.")
    log: Log = Log()
    warm_start: WarmStart | None = None
    trainer: Trainer = Trainer()


def test_each_key_is_listed_once_and_named_wherever_else_it_applies():
    lines = [line for line in markdown(Command).splitlines() if line and not line.startswith(("| Key", "|---"))]
    assert lines == [
        "### Top level",
        "The command.",
        "| `seed` | `0` | The seed. |",
        '| `log.level` | `"info"` | How much. One of `info`, `debug`. |',
        "### `[trainer]`",
        "The trainer.",
        "| `tokens` | `1` | Tokens. |",
        "| `epochs` | `3` | Epochs. |",
        "### `[trainer.optim]`",
        "The optimiser.",
        '| `type` | `"adamw"` | `adamw` or `sgd`. |',
        "| `lr` | `0.1` | The rate. |",
        "### `[warm_start]`",
        "The warm start.",
        "Its `optim` has the keys of `[trainer.optim]`.",
        "It has `tokens` as in `[trainer]`.",
        "| `steps` | `2` | Steps. |",
    ]


def test_the_help_has_every_key_and_whole_docstrings():
    text = help_text("rl", "", Command)
    assert "--warm-start.optim.lr" in text and "[trainer.optim] The optimiser. Its details." in text
