import subprocess

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.shared import DeploymentConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher.paired import arm_configs
from prime_rl.launcher.placement import place, require_memory
from prime_rl.launcher.plan import cores_each, plan
from prime_rl.launcher.slurm import write_script
from prime_rl.run.folder import RunFolder


def placed(gpus, num_servers=1, apart=False, **settings):
    return place(DeploymentConfig(**settings), list(gpus), num_servers=num_servers, trains=True, apart=apart)


def test_gpus_are_split_or_shared_by_what_there_is():
    assert placed("").on_cpu
    assert placed("01", num_train_gpus=0, num_infer_gpus=0).on_cpu
    one, two = placed("3"), placed("01")
    assert (one.train_gpus, one.server_gpus, one.shared) == (["3"], [["3"]], True)
    assert (two.train_gpus, two.server_gpus, two.shared) == (["1"], [["0"]], False)


def test_nccl_is_refused_for_a_trainer_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("prime_rl.launcher.plan.visible_gpus", lambda: ["0", "1"])
    config = RLConfig(weight_broadcast={"type": "nccl"}, deployment={"num_train_gpus": 0})
    with pytest.raises(UserError, match="GPUs of their own"):
        plan(compile_spec(config))


def test_a_server_and_a_trainer_that_work_at_once_split_the_cores():
    assert cores_each(compile_spec(RLConfig()), 8, together=True) == 4
    assert cores_each(compile_spec(RLConfig()), 8, together=False) == 8
    assert cores_each(compile_spec(RLConfig(orchestrator={"async_level": 0})), 8, together=True) == 8
    continuous = {"async_level": 0, "concurrency": {"mode": "continuous"}}
    assert cores_each(compile_spec(RLConfig(orchestrator=continuous)), 8, together=True) == 4


def test_inference_gpus_become_tensor_and_data_parallelism():
    placement = placed("01234567", num_train_gpus=2, num_infer_gpus=6, tensor_parallel=2)
    assert (placement.train_gpus, placement.server_gpus) == (["6", "7"], [list("012345")])
    assert placement.vllm_options(2) == {"tensor_parallel_size": 2, "data_parallel_size": 3}
    assert placed("0123", 2, apart=True, num_train_gpus=4, num_infer_gpus=4).server_gpus == [["0", "1"], ["2", "3"]]


def test_too_few_gpus_or_too_little_memory_is_refused_with_the_fix():
    with pytest.raises(UserError, match=r"need 2 GPU.*there are 1.*share_gpus"):
        placed("0", num_train_gpus=1, num_infer_gpus=1)
    with pytest.raises(UserError, match="smaller model"):
        require_memory(trained=10**13)


def test_arms_share_their_warm_start_and_flags_but_not_their_overrides():
    arguments = ["@", "paired/replay_tiny", "--max-steps", "4", "--paired.seeds", "1,2"]
    config = load_config(RLConfig, [*arguments, "--orchestrator.train.sampling.top-p", "0.6"])
    runs = {run.run.name: run for _, run in arm_configs(config, config.paired, "group")}
    assert len(runs) == 8
    assert {(run.max_steps, run.starting_seed, run.monitors.wandb.group) for run in runs.values()} == {(4, 0, "group")}
    assert (runs["replay-seed2"].seed, runs["replay-seed2"].orchestrator.train.sampling.top_p) == (2, 0.6)
    assert not runs["no_truncation-seed1"].orchestrator.train.sampling.truncates


@pytest.mark.parametrize(
    ("options", "expected"), [({}, "--mem=0"), ({"mem": "9G"}, "--mem=9G"), ({"mem_per_gpu": 7}, "--mem-per-gpu=7")]
)
def test_a_job_has_all_of_a_nodes_memory_unless_it_names_an_amount(options, expected, tmp_path):
    script = write_script(compile_spec(RLConfig(slurm={"options": options})), RunFolder(tmp_path))
    assert [word for word in script.read_text().split() if word.startswith("--mem")] == [expected]


def test_config_values_stay_data_in_a_job_script(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "a b'$(touch pwned)`touch pwned`\n#SBATCH --x")
    monkeypatch.setattr("sys.executable", "echo")
    monkeypatch.chdir(tmp_path)
    config = RLConfig(slurm={"num_infer_nodes": 3, "time": "1:00:00"}, deployment={"num_infer_gpus": 8})
    script = write_script(compile_spec(config), folder)
    assert {"#SBATCH --nodes=4", "#SBATCH --gpus-per-node=8", "#SBATCH --time=1:00:00"} < set(
        script.read_text().split("\n")
    )
    assert str(folder.config) in subprocess.check_output(["bash", script], text=True)
    assert not (tmp_path / "pwned").exists()
    with pytest.raises(ValueError, match="partition"):
        RLConfig(slurm={"partition": "a\ntouch pwned"})
