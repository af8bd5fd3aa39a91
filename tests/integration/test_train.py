"""`prime_rl.train`, from a script with no main guard."""

import json
import signal
import subprocess
import sys
import time

from prime_rl.run.folder import RunFolder, steps_in
from tests.integration.runs import read_metrics

SCRIPT = """
import json, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import prime_rl
from helper import scaled
from prime_rl.rewards import exact_match

print("The script has started.", flush=True)
rows = [{"prompt": f"{n} + 1?", "answer": n + 1, "wanted": {"letters": "abcdefghij"}} for n in range(40)]

def letters(completions, wanted, **_):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda text, its: scaled(sum(map(text.count, its["letters"]))), completions, wanted))

before = dict(os.environ), signal.getsignal(signal.SIGTERM)
run = prime_rl.train(
    model=sys.argv[1],
    data=rows,
    rewards=[letters, lambda completions, **_: [0.0] * len(completions), exact_match],
    max_steps=int(sys.argv[2]),
    seq_len=64,
    trainer={"loss": lambda inputs: LossOutputs(-(inputs.advantages * inputs.trainer_logprobs).sum())},
    orchestrator={"batch_size": 8, "group_size": 4, "train": {"sampling": {"max_completion_tokens": 12}}},
    inference={"kv_cache_bytes": 2**24},
)
assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before
print(json.dumps([str(run.path), str(run.weights), run.metrics]))
"""


def test_a_script_trains_on_its_own_rows_and_functions_and_goes_on_after_an_interrupt(tiny_model, tmp_path):
    (script := tmp_path / "mine.py").write_text(f"from prime_rl.algorithm import LossOutputs{SCRIPT}")
    (tmp_path / "helper.py").write_text("def scaled(count):\n    return count / 10")
    (home := tmp_path / "elsewhere").mkdir()
    folder = RunFolder(home / "outputs/run")

    def start(steps):
        command = [sys.executable, script, tiny_model, str(steps)]
        return subprocess.Popen(command, cwd=home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    first = start(10_000)
    while len(read_metrics(folder.path)) < 2:
        assert first.poll() is None, first.stdout.read()
        time.sleep(0.05)
    first.send_signal(signal.SIGINT)
    stopped, (saved,) = first.communicate(timeout=60)[0], steps_in(folder.checkpoints)
    assert first.returncode and f"With the same call, the run goes on after step {saved}" in stopped
    assert stopped.count("The script has started.") == 1 and "Step " in stopped

    output = start(saved + 1).communicate(timeout=300)[0]
    assert f"Resuming after step {saved}" in output and "edited" not in output, output
    path, weights, metrics = json.loads(output.splitlines()[-1])
    assert (path, weights) == (str(folder.path), str(folder.weights)) and metrics == read_metrics(folder.path)
    assert [line["step"] for line in metrics] == list(range(1, saved + 2)) and folder.weights.exists()
    assert {f"train/data/rewards/{name}/mean" for name in ("letters", "reward", "exact_match")} < metrics[0].keys()
    assert metrics[0]["train/data/rewards/letters/mean"] > 0

    script.write_text(script.read_text().replace("[0.0]", "[0.5]"))
    output = start(saved + 1).communicate(timeout=300)[0]
    assert "UserError" in output and "holds another run. Changed: <script>:reward has been edited" in output
