"""Write the versions of the lock file into pyproject.toml as uv constraints, so that a fresh clone gets the tested set.

uv run scripts/refresh_constraints.py            # after adding a dependency
uv run scripts/refresh_constraints.py --upgrade  # the newest that the bounds allow; then run .ci/run
"""

import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MARKER = "# The tested versions. Written by scripts/refresh_constraints.py; keep them last in this file.\n"


def main() -> None:
    project = ROOT / "pyproject.toml"
    before = project.read_text()
    head = before.partition(MARKER)[0]
    try:
        if "--upgrade" in sys.argv:
            project.write_text(head)
        subprocess.run(["uv", "lock", *sys.argv[1:]], cwd=ROOT, check=True)
    finally:
        project.write_text(before)
    packages = [
        each for each in tomllib.loads((ROOT / "uv.lock").read_text())["package"] if "registry" in each["source"]
    ]
    versions = Counter(package["name"] for package in packages)
    pins = []
    for package in packages:
        markers = " or ".join(f"({marker})" for marker in package.get("resolution-markers", []))
        pins.append(
            f"{package['name']}=={package['version']}" + (f"; {markers}" if versions[package["name"]] > 1 else "")
        )
    project.write_text(
        head + MARKER + "constraint-dependencies = [\n" + "".join(f'    "{pin}",\n' for pin in pins) + "]\n"
    )


if __name__ == "__main__":
    main()
