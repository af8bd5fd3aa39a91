"""`tests/stored/` has a run in each format version. Every release must open them all."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from prime_rl.configs.shared import ModelConfig
from prime_rl.rollouts.batch import read_batch
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.run.provenance import prompts_of_model, prompts_of_run, read_inputs
from prime_rl.trainer.state.restoring import export_checkpoint
from prime_rl.transport.weights import ADAPTER_FILE
from tests.integration.orchestrating import Reference
from tests.integration.runs import BIN, read_metrics, run

ROOT = Path(__file__).parents[2]
STORED = {name: RunFolder(ROOT / "tests/stored" / name) for name in ("v1", "v2")}


@pytest.mark.parametrize(
    ("version", "rollouts", "episodes", "tokens", "mask_ids", "logprobs"),
    [("v1", 39, 39, 154_510, 2_726_928, -1724.178), ("v2", 40, 16, 159_774, 2_756_546, -1747.478)],
)
def test_its_batch_and_masks_read_as_they_were_written(version, rollouts, episodes, tokens, mask_ids, logprobs):
    batch = read_batch(STORED[version].batch(2))
    assert (len(batch.rollouts), len(set(batch.episodes()))) == (rollouts, episodes)
    assert batch.data_position == {"unscramble": 4}
    assert sum(rollout.token_ids.sum() for rollout in batch.rollouts) == tokens
    assert sum(rollout.masks.to_ids()[0].sum() for rollout in batch.rollouts) == mask_ids
    assert sum(float(rollout.logprobs.sum()) for rollout in batch.rollouts) == pytest.approx(logprobs, abs=0.01)


@pytest.mark.parametrize(("version", "first_reward"), [("v1", 0.1271606), ("v2", 0.1218926)])
def test_compare_reads_it(tmp_path, version, first_reward):
    command = [BIN / "compare", STORED[version].path, "--json", "--output-dir", tmp_path]
    (arm,) = json.loads(subprocess.check_output(command))["arms"]
    assert arm["figures"]["first_reward"]["mean"] == pytest.approx(first_reward)
    assert arm["mask_histogram"].keys() == {"128"}


@pytest.mark.parametrize("version", STORED)
def test_it_resumes_from_its_own_weights(tmp_path, version):
    stored = STORED[version]
    folder = RunFolder(shutil.copytree(stored.path, tmp_path / version))
    lines = run("rl", ["@", folder.config, "--resume", "--max-steps", 3], tmp_path, version, cwd=ROOT).metrics
    assert lines[:2] == read_metrics(stored.path) and lines[2]["mismatch_kl/all/mean"] < 1e-6
    assert steps_in(folder.checkpoints) == [2, 3]
    reference = Reference(stored.weights)
    for rollout in read_batch(folder.batch(3)).rollouts:
        reference.assert_replays(rollout)


def test_a_lora_run_resumes_and_the_server_samples_from_each_adapter(tmp_path):
    folder = RunFolder(shutil.copytree(ROOT / "tests/stored/lora_v1", tmp_path / "run"))
    base = ModelConfig(name=str(STORED["v2"].weights), dtype="float32")
    export_checkpoint(folder.checkpoint(2), base, tmp_path / "merged")
    arguments = ["@", folder.config, "--resume", "--max-steps", 4, "--orchestrator.async-level", 0]
    lines = run("rl", arguments, tmp_path, cwd=ROOT).metrics
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert all(line["mismatch_kl/all/mean"] < 1e-6 and not line["inference/unproven_servers"] for line in lines[2:])
    assert lines[2]["weight_broadcast/bytes"] < 2 * (folder.weights / ADAPTER_FILE).stat().st_size
    reference = Reference(tmp_path / "merged")
    for rollout in read_batch(folder.batch(3)).rollouts:
        reference.assert_replays(rollout)
    with pytest.raises(AssertionError):  # so step 4 would have shown a stale adapter
        reference.assert_replays(read_batch(folder.batch(4)).rollouts[0])


def test_a_run_keeps_its_provenance_and_trained_prompts_across_a_resume(tmp_path):
    stored = RunFolder(ROOT / "tests/stored/provenance_v1")
    folder = RunFolder(shutil.copytree(stored.path, tmp_path / "run"))
    run("rl", ["@", folder.config, "--resume", "--max-steps", 3], tmp_path, cwd=ROOT)
    first, second = read_inputs(folder)
    assert first.code == {"reward.py": "e220de70d8f08163"} and second.digests == first.digests
    before = prompts_of_model(stored.weights)
    assert len(before) == 2 * 4  # two digests for each task: of its prompt, and of the whole
    assert before == prompts_of_run(stored, 2) and before < prompts_of_model(folder.weights)
