"""`export-model`, and what `evals` settles before it starts anything."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_rl.configs.commands import EvalsConfig
from prime_rl.entrypoints import evals, export_model
from prime_rl.errors import UserError
from prime_rl.files.atomic import filling
from prime_rl.files.records import write_record
from prime_rl.launcher.evals import run_evals
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import LaunchInfo

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests/stored"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # its environment's path is relative
    return RunFolder(shutil.copytree(STORED / "v1", tmp_path / "old"))


def export(*arguments):
    export_model.run(export_model.parser().parse_args(list(map(str, arguments))))


def configured(*arguments):
    return evals.load(EvalsConfig, list(map(str, arguments)))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_checkpoint_is_exported_with_its_tokenizer_and_chat_template(version, tmp_path):
    export(STORED / version, "--output-dir", tmp_path)
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1  # whoever may read one may read all
    (shard,) = (STORED / version).glob("checkpoints/step_2/*.safetensors")
    saved, model = load_file(shard), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert all(torch.equal(weight, saved[f"model.{name}"]) for name, weight in model.named_parameters())
    chat = [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, tokenize=False) == "<|user|>hi<|end|>"
    assert not list(tmp_path.glob(".*"))


def test_an_unfinished_run_is_exported_on_its_starting_model(stored, tmp_path):
    start, trained = stored.weights.rename(tmp_path / "start"), load_file(STORED / "v1/weights/model.safetensors")
    untrained = AutoModelForCausalLM.from_pretrained(start).requires_grad_(False)
    untrained.save_pretrained(start, state_dict={name: 0 * weight for name, weight in trained.items()})
    write_record(stored.launch, LaunchInfo(model_dir=str(start), dtype="float32"))
    export(stored.path, "--step", 2, "--dtype", "bfloat16", "--output-dir", new := tmp_path / "a" / "b")
    halved = {name: weight.bfloat16() for name, weight in trained.items()}
    torch.testing.assert_close(load_file(new / "model.safetensors"), halved, atol=0, rtol=0)
    assert json.loads((new / "config.json").read_text())["dtype"] == "bfloat16"


def test_an_export_that_cannot_be_made_says_why_and_leaves_nothing(stored, tiny_model, tmp_path):
    def refused(message, run=stored.path, *more):
        with pytest.raises(UserError, match=message):
            export(run, *more, "--output-dir", tmp_path / "new")
        assert not (tmp_path / "new").exists()

    refused(r"no checkpoint of step 1\. It has: 2\.", stored.path, "--step", 1)
    refused("does not exist", tmp_path / "absent")
    refused(f"It lies in the run {stored.path}", stored.checkpoint(2))
    shutil.copytree(tiny_model, stored.weights, dirs_exist_ok=True)
    refused("is of another model")
    next(stored.checkpoint(2).glob("*.safetensors")).write_bytes(b"cut")
    refused("is damaged")
    shutil.rmtree(stored.checkpoints)
    refused("has no checkpoints. Its final model is")


def test_an_export_replaces_no_file(stored, tmp_path):
    for taken in (stored.weights, stored.marker):
        with pytest.raises(UserError, match="Name a new or empty folder"):
            export(stored.path, "--output-dir", taken)
    theirs = tmp_path / "new" / "config.json"
    with pytest.raises(UserError, match="already holds config"), filling(theirs.parent, last=theirs.name) as scratch:
        (scratch / theirs.name).write_text("ours")
        theirs.write_text("came meanwhile")
    assert theirs.read_text() == "came meanwhile" and list(theirs.parent.iterdir()) == [theirs]


def test_a_training_config_is_scored_in_a_folder_of_its_own(tmp_path):
    arguments = ["@", "paired/replay_tiny", "--output-dir", tmp_path]
    config = configured(*arguments)
    assert config.run_dir == tmp_path / "replay_tiny-evals" and config.warm_start and not config.paired
    (config.run_dir / "transcripts").mkdir(parents=True)
    assert configured(*arguments).run.name == "replay_tiny-evals-2"
    assert configured(*arguments, "--clean").run.name == "replay_tiny-evals"
    assert configured(*arguments, "--run.name", "mine").run.name == "mine"


def test_a_named_model_is_scored_as_it_is(stored):
    for settings in (["@", "reverse_text/tiny"], [stored.path]):
        config = configured(*settings, "--model.name", stored.weights)
        assert (config.model.random, config.warm_start, config.from_run) == (None, None, None)


def test_a_dense_model_is_scored_by_a_config_that_trains_with_routing_replay(
    tiny_model, tmp_path, capsys, no_preflight
):
    (file := tmp_path / "moe.toml").write_text('extends = "reverse_text/tiny"\ntrainer.enable_router_replay = true')
    run_evals(configured("@", file, "--model.name", tiny_model, "--output-dir", tmp_path, "--dry-run"))
    assert "The config is valid" in capsys.readouterr().out


def test_a_run_is_scored_with_its_own_settings_unless_others_follow(stored):
    config = configured(stored.path, "--steps", "0,2", "--orchestrator.eval.group-size", 4)
    assert (config.orchestrator.eval.num_examples, config.orchestrator.eval.group_size, config.steps) == (4, 4, [0, 2])
    assert config.run_dir == stored.path.with_name("old-evals")
    assert configured(STORED / "lora_v1").monitors.wandb.samples == 0  # its 8 was only the default of its release


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["RUN", "--steps", "1,2,7"], r"no checkpoint of step 1, 7\. It has: 2\."),
        (["RUN", "--run.name", "old", "--clean"], "holds a training run"),
        (["RUN", "--no-orchestrator.eval"], "is turned off"),
        (["RUN", "--resume"], "take no --resume"),
        (["RUN", "--model.name", "RUN/checkpoints/step_2"], "is a checkpoint. `export-model`"),
        (["RUN", "--model.name", "RUN"], "is a run's folder"),
        (["RUN/configs/resolved.toml"], "Give a file as `@ "),
        (["@", "reverse_text/tiny", "--steps", "1"], "checkpoints of a run"),
        (["--seed", "1"], "nothing to score on"),
    ],
)
def test_evals_that_cannot_run_say_why(stored, arguments, message):
    with pytest.raises(UserError, match=message):
        run_evals(configured(*(word.replace("RUN", str(stored.path)) for word in arguments)))
    assert stored.checkpoint(2).exists() and not stored.path.with_name("old-evals").exists()
