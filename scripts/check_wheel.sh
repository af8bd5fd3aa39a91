#!/usr/bin/env bash
# Install outside the checkout, from a built wheel or (with `git`) from the local git URL, and train there to a good reward.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

if [ "${1:-wheel}" = git ]; then
    package="git+file://$checkout"
else
    uv build --quiet --wheel --out-dir dist "$checkout"
    package=$(echo dist/*.whl)
fi
uv venv --quiet --python "$checkout/.venv/bin/python" venv
uv pip install --quiet --python venv "$package"

venv/bin/python - <<'PYTHON'
from importlib.metadata import requires, version

pins = dict(line.split("==") for line in requires("prime-rl") if "==" in line)
assert pins.keys() == {"vllm", "verifiers", "renderers"}, pins
assert all(version(name) == pinned for name, pinned in pins.items()), pins
PYTHON

PRIME_RL_CACHE=cache WANDB_MODE=offline timeout 600 venv/bin/rl @ reverse_text/tiny
venv/bin/compare outputs/tiny
venv/bin/python - <<'PYTHON'
import json

(arm,) = json.load(open("outputs/tiny/comparison.json"))["arms"]
got = {name: figure["mean"] for name, figure in arm["figures"].items()}
assert got["reward"] >= max(0.85, got["first_reward"] + 0.2), got
assert abs(got["first_ratio"] - 1) <= 0.005 and got["first_mismatch_kl"] <= 0.002, got
PYTHON
test -f outputs/tiny/weights/model.safetensors
