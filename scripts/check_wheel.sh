#!/usr/bin/env bash
# Install into a fresh venv outside the checkout, and there train the README's quick start and the example notebook.
#
#   check_wheel.sh [wheel | git] [tutorial]    from a built wheel, or from the local git URL, which has only what is committed
#   check_wheel.sh all                         from each in turn, with the tutorial and the example scripts, which download SmolLM2
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
case "$*" in
    all) "$0" wheel tutorial; exec "$0" git tutorial ;;
    "" | wheel | git | "wheel tutorial" | "git tutorial") ;;
    *) echo "usage: $0 [wheel | git] [tutorial], or $0 all" >&2 && exit 2 ;;
esac
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

if [ "${1:-wheel}" = git ]; then
    package="git+file://$checkout"
else
    uv build --quiet --wheel --out-dir dist "$checkout"
    package=$(echo dist/*.whl)
fi
uv venv --quiet --python "${UV_PYTHON:-$checkout/.venv/bin/python}" venv
uv pip install --quiet --python venv "$package"
unset PYTHONPATH
export PATH="$work/venv/bin:$PATH" PRIME_RL_CACHE="$work/cache" WANDB_MODE=offline

python - <<'PYTHON'
from importlib.metadata import requires, version

pins = dict(line.split("==") for line in requires("prime-rl") if "==" in line)
assert pins.keys() == {"vllm", "verifiers", "renderers"}, pins
assert all(version(name) == pinned for name, pinned in pins.items()), pins
PYTHON

# Outside a checkout, a shipped config goes by its name under configs/.
quick_start=$(grep -m 1 '^uv run rl @' "$checkout/README.md" | sed 's/^uv run //; s| configs/| |')
timeout 600 bash -xc "$quick_start"
compare outputs/tiny
python - <<'PYTHON'
import json

(arm,) = json.load(open("outputs/tiny/comparison.json"))["arms"]
got = {name: figure["mean"] for name, figure in arm["figures"].items()}
assert got["reward"] >= max(0.85, got["first_reward"] + 0.2), got
assert abs(got["first_ratio"] - 1) <= 0.005 and got["first_mismatch_kl"] <= 0.002, got
PYTHON
test -f outputs/tiny/weights/model.safetensors

uv pip install --quiet --python venv ipykernel nbclient
cp "$checkout/examples/train.ipynb" .
timeout 600 jupyter execute --inplace train.ipynb
python - <<'PYTHON'
import json
import re

cells = json.load(open("train.ipynb"))["cells"]
printed = "".join("".join(output.get("text", "")) for cell in cells for output in cell.get("outputs", []))
first, last = re.search(r"reward went from (\S+) to (\S+) in 8 steps", printed).groups()
assert float(last) > float(first) and "Step 8/8" in printed, printed
PYTHON

if [ "${2:-}" = tutorial ]; then
    mkdir tutorial
    cd tutorial
    python "$checkout/scripts/follow_tutorial.py"
    for example in grpo dpo expert_iteration; do
        timeout 900 python "$checkout/examples/$example.py"
    done
fi
echo "Passed: ${*:-wheel}"
