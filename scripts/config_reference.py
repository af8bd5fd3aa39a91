"""Rewrite the key reference in docs/configuration.md from the config models."""

from pathlib import Path

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.reference import markdown

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- Written by scripts/config_reference.py from here on. -->\n\n"


def current_page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + markdown(RLConfig)


if __name__ == "__main__":
    PAGE.write_text(current_page())
