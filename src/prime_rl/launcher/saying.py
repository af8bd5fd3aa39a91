"""What the launcher tells the user outside a run's live display."""

from prime_rl.monitors.console import printable_lines


def log(text: str) -> None:
    print(printable_lines(text), flush=True)
