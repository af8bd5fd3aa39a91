import pytest

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.loading import load_config
from prime_rl.errors import UserError
from prime_rl.launcher.commands import run_server, run_training

TASKSET = "orchestrator.train.source.0.env.taskset"
COMMANDS = {
    "rl": (RLConfig, "@ reverse_text/tiny", run_training),
    "pair": (RLConfig, "@ paired/replay_tiny", run_training),
    "inference": (RLConfig, "@ reverse_text/tiny", run_server),
    "sft": (SFTConfig, "--model.random", run_training),
}


@pytest.fixture
def dry_run(tmp_path, monkeypatch, no_preflight):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()

    def dry_run(command, flags):
        model, base, action = COMMANDS[command]
        action(load_config(model, f"{base} {flags} --dry-run".split()))

    return dry_run


@pytest.mark.parametrize("command", COMMANDS)
def test_a_dry_run_checks_a_local_model_and_its_positions(dry_run, command, tiny_model, capsys):
    for name in ("./gone", "/gone", "outputs/gone/weights", "models/gone"):
        with pytest.raises(UserError, match="gone"):
            dry_run(command, f"--no-model.random --model.name {name}")
    with pytest.raises(UserError, match="`seq_len` is 10000000"):
        dry_run(command, f"--no-model.random --model.name {tiny_model} --seq-len 10000000")
    assert "valid" not in capsys.readouterr().out
    dry_run(command, f"--no-model.random --model.name {tiny_model} --seq-len 128")
    assert "The config is valid" in capsys.readouterr().out


@pytest.mark.parametrize(("index", "complaint"), [('{"weight_', "Can't read .*index.json"), ("{}", "not a model")])
def test_a_damaged_index_of_shards_is_named(dry_run, tmp_path, index, complaint):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(UserError, match=complaint):
        dry_run("rl", f"--no-model.random --model.name {tmp_path}")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("rl", f"--{TASKSET}.id gone.py"),
        ("rl", f"--{TASKSET}.prompts.generate None --{TASKSET}.prompts.path gone.txt"),
        ("rl", "--no-warm-start --orchestrator.renderer.name gone"),
        ("rl", "--trainer.loss.type custom --trainer.loss.import-path gone.py:loss"),
        ("rl", "--orchestrator.algo.type custom --orchestrator.algo.import-path gone.py:advantage"),
        ("rl", "--warm-start.renderer.name gone"),
        ("pair", "--paired.arms.raw_logprobs.orchestrator.renderer.name gone"),
        ("inference", "--no-warm-start.data.prompts.generate --warm-start.data.prompts.dataset ./gone"),
        ("sft", "--data.conversations gone.jsonl"),
        ("sft", "--data.prompts.path gone.txt"),
        ("sft", "--renderer.name gone"),
    ],
)
def test_a_dry_run_names_a_missing_file_or_renderer(dry_run, command, flags):
    with pytest.raises(UserError, match="gone"):
        dry_run(command, flags)


@pytest.mark.parametrize("command", ["rl", "pair"])
def test_routing_replay_is_refused_for_a_dense_model(dry_run, command, tiny_model):
    on = "--trainer.enable-router-replay"
    with pytest.raises(UserError, match=r"needs a mixture of experts\. Set `model\.random\.num_experts`"):
        dry_run(command, on)
    with pytest.raises(UserError, match=f"{tiny_model} names no experts"):
        dry_run(command, f"{on} --no-model.random --model.name {tiny_model}")
    with pytest.raises(UserError, match=r"leave orchestrator\.train\.sampling\.routed_experts unset"):
        dry_run(command, f"{on} --model.random.num-experts 4 --orchestrator.train.sampling.routed-experts false")
    dry_run(command, f"{on} --model.random.num-experts 4")


def test_a_server_alone_needs_none_of_the_orchestrators_files(dry_run, capsys):
    dry_run("inference", f"--no-warm-start --{TASKSET}.id gone.py --orchestrator.renderer.name gone")
    assert "The config is valid" in capsys.readouterr().out
