"""Follow docs/tutorial.md in the current folder, with the commands that are on the PATH. check_wheel.sh runs this."""

import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.manual import ROOT, snippets

VERDICT = "ahead in these runs"  # what the page promises of `compare`


def run(script: str) -> str:
    """Shows the output as it comes, and returns it."""
    lines = []
    with subprocess.Popen(["bash", "-euxo", "pipefail", "-c", script], stdout=subprocess.PIPE, text=True) as shell:
        for line in shell.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if shell.returncode:
        sys.exit(f"This block of the tutorial failed:\n{script}")
    return "".join(lines)


def main() -> None:
    output = ""
    for snippet in snippets((ROOT / "docs/tutorial.md").read_text()):
        if snippet.file:
            Path(snippet.file).write_text(snippet.text)
        elif snippet.kind == "sh":
            output += run(snippet.text)
    if VERDICT not in " ".join(output.split()):
        sys.exit(f"The tutorial's model has not learnt: no command said {VERDICT!r}.")


if __name__ == "__main__":
    main()
