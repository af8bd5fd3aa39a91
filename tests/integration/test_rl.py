"""Whole runs of the `rl` command on the tiny model."""

import dataclasses
import json
import re
import resource
import statistics
from functools import partial
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file

from prime_rl.deltas import read_weights
from prime_rl.rollouts.batch import read_batch, write_batch
from prime_rl.rollouts.transcripts import read_transcripts
from prime_rl.run.checkpoints import verify_checkpoint
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.trainer.state import checkpoint
from tests.integration import servers
from tests.integration.runs import BIN, SHORT, read_metrics, run, running
from tests.wandb_log import history, log_file

REWARD, RATIO, KL = "train/agg/all/agent/reward/mean", "replay/ratio/mean", "mismatch_kl/all/mean"
ALWAYS = {
    *(REWARD, RATIO, KL, "entropy/all/mean", "is_masked/mean", "loss/mean", "optim/lr", "optim/grad_norm"),
    *("time/step", "time/wait_for_batch", "time/forward_backward", "time/broadcast_weights", "time/model_call"),
    "weight_broadcast/bytes",
    *("perf/throughput", "perf/peak_memory", "replay/ratio/max", "replay/abs_log_ratio/p99"),
    *("inference/request_time", "inference/decode_time_per_token"),
}
WITH_REPLAY = {
    *(f"replay/mask_size/{name}" for name in ("mean", "p50", "p99", "max")),
    *("replay/singleton_fraction", "replay/wide_fraction", "replay/bytes_per_token", "replay/kept_mass/mean"),
}
PAIR = """
[monitors.wandb]
[paired]
warm_up = false
arms.on = {}
arms.off.orchestrator.train.sampling.replay = false
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Replay on and off, as a paired run that is interrupted in its second arm and resumed."""
    output = tmp_path_factory.mktemp("my runs é")
    (output / "pair.toml").write_text(PAIR)
    arguments = [*SHORT, "@", output / "pair.toml"]
    with running("rl", arguments, output) as first:
        first.wait_for((first.folder / "off/logs/trainer.log").exists)
        first.process.terminate()
        assert first.process.wait(15) != 0
    return run("rl", [*arguments, "--resume"], output).folder


def first_batch(folder):
    return read_batch(RunFolder(folder).batch(1))


def test_with_replay_the_trainer_scores_what_was_sampled(pair):
    first = read_metrics(pair / "on")[0]
    assert first[RATIO] == pytest.approx(1, abs=0.005)
    assert first[KL] <= 0.002
    assert first["replay/abs_log_ratio/p99"] < 1e-3


def test_without_replay_the_ratio_falls_to_the_kept_mass(pair):
    kept_mass = read_metrics(pair / "on")[0]["replay/kept_mass/mean"]
    assert 0.95 < kept_mass < 0.99
    assert read_metrics(pair / "off")[0][RATIO] == pytest.approx(kept_mass, abs=0.005)


def test_replay_changes_nothing_but_the_masks_in_the_first_batch(pair):
    on, off = first_batch(pair / "on").rollouts, first_batch(pair / "off").rollouts
    assert [rollout.token_ids.tolist() for rollout in on] == [rollout.token_ids.tolist() for rollout in off]
    assert all(rollout.masks.contains(rollout.token_ids[rollout.sampled]).all() for rollout in on)
    assert {rollout.masks for rollout in off} == {None}


@pytest.mark.parametrize(("arm", "names"), [("on", ALWAYS | WITH_REPLAY), ("off", ALWAYS)])
def test_each_step_has_one_line_with_every_metric(pair, arm, names):
    lines = read_metrics(pair / arm)
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert all(names <= line.keys() for line in lines)
    assert "eval/initial/reward/mean" in lines[0] and "eval/reward/mean" in lines[-1]


def test_the_offline_wandb_file_holds_what_metrics_jsonl_holds(pair):
    lines, logged = read_metrics(pair / "on"), history(pair / "on")
    assert [{name: row[name] for name in line} for line, row in zip(lines, logged, strict=True)] == lines


def test_wandb_gets_tables_of_transcripts_with_their_rewards_and_advantages(pair):
    folder, logged = RunFolder(pair / "on"), history(pair / "on")

    def table(step, name):
        content = json.loads((log_file(folder.path).parent / "files" / logged[step - 1][f"{name}.path"]).read_text())
        return [dict(zip(content["columns"], line, strict=True)) for line in content["data"]]

    played = read_transcripts(folder.transcript(1))
    (part,) = played[0].rewards
    known = {(each.group, each.messages[-1]["content"] or "", each.rewards[part], each.advantage) for each in played}
    sent = [
        (line["group"], line["completion"], line[f"rewards/{part}"], line["advantage"])
        for line in table(1, "samples/train")
    ]
    assert len(sent) == 8 and set(sent) <= known
    assert [{line["step"] for line in table(step, "samples/eval")} for step in (1, 3)] == [{0}, {3}]
    assert not [name for name in logged[1] if name.startswith("samples/")]


def test_the_pairs_table_agrees_with_the_arms_own_metrics(pair):
    arms = {arm["name"]: arm["figures"] for arm in json.loads((pair / "comparison.json").read_text())["arms"]}
    assert arms.keys() == {"on", "off"}
    for name, figures in arms.items():
        lines = read_metrics(pair / name)
        assert figures["reward"]["mean"] == pytest.approx(statistics.mean(line[REWARD] for line in lines))
        assert figures["first_ratio"]["mean"] == pytest.approx(lines[0][RATIO])
        assert figures["eval_reward"]["mean"] == pytest.approx(lines[-1]["eval/reward/mean"])
        assert figures["model_call_s"]["mean"] == pytest.approx(
            statistics.mean(x["time/model_call"] for x in lines[1:])
        )
    assert (pair / "report.html").exists()


def test_the_pairs_verdict_is_over_the_prompts_that_both_arms_scored(pair):
    difference = json.loads((pair / "comparison.json").read_text())["differences"][0]
    on, off = (read_metrics(pair / arm)[-1]["eval/reward/mean"] for arm in ("on", "off"))
    assert (difference["prompts"], difference["mean"]) == (16, pytest.approx(off - on))


def test_resuming_a_pair_leaves_its_finished_arms_alone(pair):
    assert len(list(pair.glob("on/wandb/offline-run-*"))) == 1
    assert (pair / "on/logs/orchestrator.log").read_text().count("Step 1:") == 1


def test_the_final_model_differs_from_the_start_and_no_broadcast_is_kept(pair):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = RunFolder(pair / "on")
    start = Path(json.loads((folder.path / "configs/launch.json").read_text())["model_dir"])
    final = AutoModelForCausalLM.from_pretrained(folder.weights).state_dict()
    before, trained = load_file(start / "model.safetensors"), checkpoint.read_weights(folder.checkpoint(3))
    assert all(
        torch.equal(final[name], trained[name]) and not torch.equal(final[name], before[name]) for name in before
    )
    assert not steps_in(folder.broadcasts)
    assert AutoTokenizer.from_pretrained(folder.weights).chat_template
    assert steps_in(folder.checkpoints) == [3]


def test_plain_vllm_serve_answers_with_the_final_weights(pair, tmp_path):
    """With no GPU it needs our CPU platform, and nothing else of ours."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    weights, port, chat = pair / "on/weights", servers.free_port(), [{"role": "user", "content": "red door"}]
    options = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 128"
    command = [BIN / "vllm", "serve", weights, *options.split(), "--kv-cache-memory-bytes", "4194304"]
    with servers.running(command, url := f"http://127.0.0.1:{port}", tmp_path / "log", {"PRIME_RL_CPU": "1"}):
        request = {"messages": chat, "temperature": 0, "max_tokens": 8}
        reply = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=120, trust_env=False).json()
    tokenizer = AutoTokenizer.from_pretrained(weights)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    tokens = AutoModelForCausalLM.from_pretrained(weights).generate(prompt, max_new_tokens=8)[0, prompt.shape[1] :]
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_nan_a_damaged_batch_and_a_full_disk_each_leave_the_checkpoint_whole(pair, tmp_path):
    origin, folder = RunFolder(tmp_path / "batches"), RunFolder(tmp_path / "run")
    first, second, third = (read_batch(RunFolder(pair / "on").batch(step)) for step in (1, 2, 3))
    second.rollouts[0] = dataclasses.replace(second.rollouts[0], advantage=float("nan"))
    write_batch(origin.batch(1), first)
    write_batch(origin.batch(2), second)
    origin.batch(3).write_bytes(origin.batch(1).read_bytes()[:-9])
    arguments = [*SHORT, "--trainer.batches-from", origin.path]

    stopped = run("trainer", arguments, tmp_path, succeeds=False)
    assert "step_3.batch: it is damaged" in stopped.output and "A step was skipped" in stopped.output
    assert [line["optim/skipped_steps"] for line in stopped.metrics] == [0, 1]
    torch.testing.assert_close(*(dict(read_weights(folder.broadcast(step))) for step in (1, 2)), rtol=0, atol=0)

    write_batch(origin.batch(3), third)
    room = 2 * (folder.broadcast(1) / "model.safetensors").stat().st_size  # for a broadcast, and not for a checkpoint
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    (folder.logs / "trainer.log").unlink()
    (folder.logs / "trainer.log").symlink_to("/dev/full")
    full = run("trainer", [*arguments, "--resume"], tmp_path, succeeds=False, preexec_fn=limit)
    assert "Can't write the checkpoint" in full.output and "Traceback" not in full.output
    assert "trainer.log could not be written: No space left on device" in full.output
    assert steps_in(folder.checkpoints) == [verify_checkpoint(folder.checkpoint(2)).step]


def test_a_trainer_at_the_wrong_temperature_trips_the_kl_check_and_not_the_ratio(pair, tmp_path):
    batch = first_batch(pair / "on")
    wrong = [dataclasses.replace(rollout, temperature=0.7) for rollout in batch.rollouts]
    write_batch(RunFolder(tmp_path / "wrong").batch(1), dataclasses.replace(batch, rollouts=wrong))
    alone = run("trainer", [*SHORT, "--trainer.batches-from", tmp_path / "wrong", "--max-steps", 1], tmp_path)
    (line,) = alone.metrics
    assert line[KL] > 0.002
    assert line[RATIO] == pytest.approx(1, abs=0.05)
    (warning,) = re.findall("Warning: .*mismatch KL is (.*?)\\. ", alone.output)
    assert float(warning) == pytest.approx(line[KL], rel=0.05)


def test_the_reference_config_runs_on_qwen3s_architecture_and_vocabulary(tmp_path):
    """Qwen3-0.6B's own weights, tokenizer and dataset are swapped for local ones, and its GPUs for the CPU."""
    (tmp_path / "data").mkdir()
    words = ["ab", "ba", "aa", "bb", "a", "b"]
    rows = [json.dumps({"prompt": f"{first} {second}"}) for first in words for second in words]
    (tmp_path / "data/train.jsonl").write_text("\n".join(rows))
    flags = f"""
        --model.random.vocab-size 151936 --model.random.num-layers 2 --model.random.hidden-size 64
        --deployment.num-train-gpus 0 --deployment.num-infer-gpus 0 --orchestrator.renderer.name default
        --warm-start.data.prompts.dataset {tmp_path / "data"} --warm-start.max-steps 30 --warm-start.batch-size 4
        --warm-start.optim.lr 1e-2 --orchestrator.train.source.0.env.taskset.prompts.dataset {tmp_path / "data"}
        --max-steps 2 --orchestrator.batch-size 32 --orchestrator.train.sampling.max-completion-tokens 10
        --no-orchestrator.eval --inference.kv-cache-bytes 67108864 --deployment.cpu-threads 1
    """
    first, _ = run("rl", ["@", "reverse_text/qwen3", *flags.split()], tmp_path).metrics
    assert {rollout.masks.vocab_size for rollout in first_batch(tmp_path / "run").rollouts} == {151_936}
    assert 1 < first["replay/mask_size/max"] <= 512
    assert first[RATIO] == pytest.approx(1, abs=0.005)
    assert first[KL] <= 0.002
