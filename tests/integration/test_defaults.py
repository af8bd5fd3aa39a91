"""Whole runs with default settings, in the situations where a wrong default would lose work or mislead."""

import json
import socket
import subprocess

import pytest

from prime_rl.rollouts.batch import read_batch
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.provenance import prompt_digest, prompts_of_model
from tests.integration.runs import BIN, run, running

REWARD = """
def mastered_by_step_2(completions, trainer_state):
    return [1.0 if trainer_state.global_step >= 2 else float(n % 2) for n in range(len(completions))]
"""
RL = """
max_steps = 30
seq_len = 160
model = { random = { num_experts = 4, num_layers = 1 }, dtype = "float32" }
inference.kv_cache_bytes = 16_000_000
[orchestrator]
batch_size = 8
group_size = 4
max_top_ups = 1
eval = { num_examples = 4, group_size = 2 }
train.source = [{ data.path = "sums.csv", rewards = ["reward.py:mastered_by_step_2"] }]
"""


def write_sums(folder, numbers):
    """Every fifth prompt is longer than `seq_len`."""
    rows = [f"{n} + 1?{'?' * 200 * (n % 5 == 0)},{n + 1}\n" for n in numbers]
    (folder / "sums.csv").write_text("".join(["prompt,answer\n", *rows]))


@pytest.fixture(scope="module")
def mastered(tmp_path_factory):
    """A mixture of experts on a table, while another program tries to take the server's port."""
    home = tmp_path_factory.mktemp("mastered")
    write_sums(home, range(60))
    (home / "reward.py").write_text(REWARD)
    (home / "rl.toml").write_text(RL)
    with running("rl", ["@", "rl.toml"], home, cwd=home) as started:
        started.wait_for((launch := started.folder / "configs/launch.json").exists)
        with pytest.raises(OSError, match="already in use"):
            socket.create_server(("127.0.0.1", int(json.loads(launch.read_text())["servers"][0].rpartition(":")[2])))
        assert started.process.wait(300) == 0, started.output
    return started


def test_a_run_with_nothing_left_to_learn_finishes_early_with_weights_and_a_last_eval(mastered):
    folder, lines = RunFolder(mastered.folder), mastered.metrics
    assert [line["step"] for line in lines] == [1, 2, 3, 4] and "The run ends at step 4 of 30" in mastered.output
    assert lines[-1]["train/agg/all/agent/reward/mean"] == 1
    assert lines[-1]["eval/reward/mean"] == 1 - lines[-1]["eval/dropped_fraction"]
    assert (folder.weights / "model.safetensors").exists() and steps_in(folder.checkpoints) == [4]
    again = run("rl", ["@", "rl.toml", "--resume"], folder.path.parent, cwd=folder.path.parent)
    assert "finished at step 4, since nothing is left to learn" in again.output and again.metrics == lines


def test_replies_may_fill_seq_len_and_prompts_that_do_are_counted_and_replaced(mastered):
    folder = RunFolder(mastered.folder)
    assert [len(read_batch(folder.batch(step)).rollouts) for step in (1, 2, 3)] == [8, 8, 8]
    assert "prompts of sums leave no room for a reply" in mastered.output
    for is_eval in (False, True):
        played = read_transcripts(folder.transcript(4, is_eval=is_eval))
        assert max(each.output_tokens for each in played) > 128


def test_routes_are_replayed_unasked(mastered):
    assert mastered.metrics[0]["routing/mismatch_fraction"] < 0.01 and "mixture of experts" not in mastered.output


def test_the_model_lists_the_prompts_that_it_was_trained_on(mastered):
    folder = RunFolder(mastered.folder)
    trained, scored = (
        {prompt_digest(each.task["prompt"]) for each in read_transcripts(path) if not each.dropped}
        for path in (folder.transcript(2), folder.transcript(0, is_eval=True))
    )
    assert trained <= (listed := prompts_of_model(folder.weights)) and scored and not scored & listed


def test_edits_are_listed_at_a_resume_and_no_verdict_is_given_across_them(mastered):
    home = mastered.folder.parent
    (home / "reward.py").write_text(REWARD.replace(">= 2", ">= 9").replace("(n % 2)", "(n % 2) + 0.5"))
    write_sums(home, range(70))
    resumed = run("rl", ["@", "rl.toml", "--resume", "--max-steps", 5], home, cwd=home)
    assert all(f"Changed: {name} has been edited" in resumed.output for name in ("reward.py", "the table sums"))
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4, 5]
    compared = subprocess.check_output([BIN / "compare", resumed.folder, "--baseline-step", "0"], text=True)
    assert "reward.py" in compared and "ahead" not in compared


def test_a_stopped_sft_keeps_its_steps(tmp_path):
    flags = "--model.random --model.dtype float32 --seq-len 128 --max-steps 100000 --batch-size 2"
    with running("sft", [*flags.split(), "--data.prompts.generate", "--data.instruction", ""], tmp_path) as started:
        started.wait_for_step(3)
        started.process.terminate()
        assert started.process.wait(60) != 0
    (saved,) = steps_in(RunFolder(started.folder).checkpoints)
    assert saved >= 3 and f"the run goes on after step {saved}" in started.output
