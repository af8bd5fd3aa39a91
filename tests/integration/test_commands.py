"""The commands one by one, and what they answer before any long work."""

import json
import socket
import subprocess
import sys

import pytest

from prime_rl.rollouts.batch import read_batch
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.reports import read_report
from tests.integration.runs import BIN, SHORT, run, running
from tests.integration.servers import free_port

SFT = """
max_steps = 8
seq_len = 128
model = { random = {}, dtype = "float32" }
optim.lr = 2e-3
data = { prompts.generate = {}, instruction = "", batch_size = 4 }
ckpt.interval = 4
val = { eval_on_start = true, data = { prompts.generate.count = 200, instruction = "" } }
inference.kv_cache_bytes = 16_000_000

[eval]
interval = 3
num_examples = 4
sampling.max_completion_tokens = 8
source = [
    { env.taskset = { id = "reverse-text", prompts.generate = {}, instruction = "" } },
    { env.taskset = { id = "reverse-text", prompts.generate = {}, instruction = "" }, name = "rare", interval = 6 },
]
"""


@pytest.mark.parametrize("command", ["rl", "sft", "inference", "orchestrator", "trainer"])
def test_help_lists_the_keys(command):
    assert "--model.name" in subprocess.check_output([BIN / command, "--help"], text=True)


@pytest.mark.cold
def test_a_dry_run_writes_the_config_and_imports_nothing_slow(tmp_path):
    code = "import sys; from prime_rl.entrypoints.rl import main; main(); print(*sys.modules)"
    arguments = ["@", "reverse_text/qwen3", "--dry-run", "--slurm", "--output-dir", tmp_path]
    modules = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split()
    assert "prime_rl.launcher.launch" in modules
    assert not {"torch", "vllm", "transformers", "verifiers", "wandb"} & set(modules)
    assert "top_k = 512" in (tmp_path / "qwen3/configs/resolved.toml").read_text()
    assert "#SBATCH --gpus-per-node=2" in (tmp_path / "qwen3/configs/job.sbatch").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max-step 3", "`max_steps`"),
        ("--deployment.num-train-gpus 999", "GPU(s)"),
        ("--no-model.random --model.name ./nowhere", "model.name"),
        ("--no-model.random --model.name nobody/nothing", "Can't fetch the model nobody/nothing"),
        ("--inference.port {port}", "Address already in use"),
    ],
)
def test_a_run_that_cannot_start_says_why_in_one_line(tmp_path, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = arguments.format(port=taken.getsockname()[1]).split()
        refused = run("rl", [*SHORT, *words], tmp_path, succeeds=False, env={"HF_HUB_OFFLINE": "1"})
    (line,) = refused.output.splitlines()
    assert message in line


@pytest.mark.parametrize("table", ["trainer.loss", "orchestrator.algo"])
def test_a_mistake_in_a_users_function_shows_as_text_before_any_server_starts(tmp_path, table):
    (tmp_path / "mine.py").write_text("def mine(inputs):\n    raise ValueError('\\x1b[2J')\n")
    flags = [f"--{table}.type", "custom", f"--{table}.import-path", f"{tmp_path}/mine.py:mine"]
    refused = run("rl", [*SHORT, *flags], tmp_path, succeeds=False)
    assert "mine.py, line 2" in refused.output and "\\x1b[2J" in refused.output and "\x1b" not in refused.output
    assert not (refused.folder / "logs/inference.log").exists()


def test_a_mistake_in_the_last_arms_function_shows_before_the_first_arm_runs(tmp_path):
    (tmp_path / "mine.py").write_text("def other(group): ...")
    algo = f'{{ type = "custom", import_path = "{tmp_path}/mine.py:mine" }}'
    (tmp_path / "pair.toml").write_text(f"[paired.arms]\na = {{}}\nb.orchestrator.algo = {algo}")
    refused = run("rl", [*SHORT, "@", tmp_path / "pair.toml"], tmp_path, succeeds=False)
    assert "has no function `mine`" in refused.output and not (refused.folder / "a").exists()


def test_the_orchestrator_runs_alone_on_a_server_started_elsewhere(tmp_path):
    port, env = free_port(), {"PRIME_RL_TOKEN": "of-both"}
    no_room = ["--orchestrator.train.sampling.max-completion-tokens", 128]  # no concern of a server's
    with running("inference", [*SHORT, *no_room, "--inference.port", port], tmp_path, env=env):
        arguments = [*SHORT, "--orchestrator.client.base-url", f"http://127.0.0.1:{port}"]
        flat = ["--orchestrator.train.sampling.top-k", 1, "--trainer.loss.entropy-coef", 0.1]  # equal rewards stay
        alone = run("orchestrator", [*arguments, *flat], tmp_path, env=env)
    assert [rollout.advantage for rollout in read_batch(RunFolder(alone.folder).batch(1)).rollouts] == [0] * 64
    assert [line["step"] for line in alone.metrics] == steps_in(RunFolder(alone.folder).batches) == [1, 2, 3]
    assert "eval/initial/reward/mean" in alone.metrics[0]


def test_sft_learns_on_two_ranks_while_a_server_scores_it_and_one_rank_resumes_it(tmp_path):
    (tmp_path / "sft.toml").write_text(SFT)
    config = ["@", tmp_path / "sft.toml"]
    tuned = run("sft", [*config, "--deployment.num-cpu-ranks", 2], tmp_path)
    lines, folder = tuned.metrics, RunFolder(tuned.folder)
    assert len(lines) == 8 and lines[-1]["loss/mean"] < lines[0]["loss/mean"] - 0.5
    assert lines[-1]["val/loss"] < lines[0]["val/initial/loss"] - 0.5 and "Validation loss after step 8" in tuned.output
    assert "eval/initial/reward/mean" in lines[0]
    assert [line["step"] for line in lines if "eval/reverse-text/reward/mean" in line] == [3, 6, 8]
    assert [line["step"] for line in lines if "eval/reward/mean" in line] == [6, 8]  # the steps that score all sources
    assert "Held-out reward of reverse-text after step 3: " in tuned.output
    assert [len(read_report(folder, step, "eval").scores) for step in (0, 3, 6, 8)] == [2, 1, 2, 2]
    assert json.loads(folder.transcript(6, is_eval=True).read_text().splitlines()[0])["policy_version"] == 6
    assert steps_in(folder.checkpoints) == [4, 8] and not steps_in(folder.broadcasts)

    resumed = run("sft", [*config, "--resume.step", 4, "--no-eval", "--no-inference"], tmp_path).metrics
    assert resumed[:4] == lines[:4]
    for name in ("loss/mean", "data/conversations"):
        assert [line[name] for line in resumed] == pytest.approx([line[name] for line in lines], rel=1e-4)
    assert resumed[-1]["val/loss"] == pytest.approx(lines[-1]["val/loss"], rel=1e-4)
