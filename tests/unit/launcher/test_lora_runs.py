"""A LoRA run from the outside: its memory, its base, what may change in a resume, and its exports."""

import shutil
from itertools import cycle

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.launcher import placement
from prime_rl.launcher.folder import begin, claim, save_config
from prime_rl.launcher.plan import frozen_bytes, plan
from prime_rl.launcher.resume import changed_settings
from prime_rl.launcher.saved_run import open_run
from prime_rl.models.local import parameter_count
from prime_rl.run.folder import RunFolder
from prime_rl.trainer.rl import train
from tests.sft_cases import fine_tune
from tests.trainer_cases import chat, make_batch, make_run, plain_model
from tests.unit.launcher.test_saved_runs import ROOT, STORED, export

LORA, TOKENS = "--trainer.model.lora", torch.arange(10, 30)[None]


def load(flags=""):
    return compile_spec(load_config(RLConfig, f"@ reverse_text/tiny {flags}".split()), "trainer")


def assert_exports_agree(run, base, tmp_path):
    """PEFT on the exported adapter gives the logits of the merged export, which are not the base's."""
    export(run, "--output-dir", tmp_path / "merged")
    export(run, "--adapter", "--output-dir", tmp_path / "adapter")
    merged = plain_model(tmp_path / "merged")(TOKENS).logits
    adapted = PeftModel.from_pretrained(plain_model(base), tmp_path / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, merged, atol=1e-5, rtol=0)
    assert (merged - plain_model(base)(TOKENS).logits).abs().max() > 1e-2


def test_the_memory_that_is_asked_for_counts_the_base_once_in_its_dtype(tiny_model, tmp_path, monkeypatch):
    count = parameter_count(tiny_model)
    flags = f"--no-model.random --model.name {tiny_model} --no-warm-start --model.dtype bfloat16"
    config = load(f"{flags} {LORA} --trainer.loss.reference-kl 0.1")
    assert frozen_bytes(config, tiny_model, [tiny_model], on_cpu=True) == 0
    assert frozen_bytes(load(LORA), tiny_model, [tiny_model], on_cpu=True) == 4 * count  # not the warm-started one
    monkeypatch.setattr("prime_rl.launcher.plan.visible_gpus", list)
    monkeypatch.setattr(placement, "available_memory", lambda: placement.GIB + 2 * count)
    plan(config)
    with pytest.raises(UserError, match="Use LoRA, a smaller model"):
        plan(load(flags))
    with pytest.raises(UserError, match="Use a smaller model"):
        plan(load(f"{flags} {LORA} --model.dtype float32"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (f"{LORA}.rank 8", "trainer.model.lora.rank was 16, and is now 8"),
        (f"{LORA}.alpha 8", "trainer.model.lora.alpha was 32"),
        (f"{LORA}.target-modules q_proj", "trainer.model.lora.target_modules was unset"),
        ("", "trainer.model.lora was set, and is now unset"),
        (f"{LORA} --warm-start.max-steps 5", "another base.*warm_start.max_steps was"),
    ],
)
def test_a_resume_with_another_adapter_or_base_is_refused_before_anything_is_changed(tmp_path, change, message):
    begin(load(LORA), folder := RunFolder(tmp_path))
    save_config(load(LORA), folder)
    folder.checkpoint(1).mkdir(parents=True)
    with pytest.raises(UserError, match=message):
        changed_settings(load(change), folder)
    assert len(changed_settings(load(f"{LORA} --trainer.optim.lr 0.1"), folder)) == 1


def test_a_stored_run_is_exported_for_transformers_peft_and_vllm(tmp_path, monkeypatch):
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    monkeypatch.chdir(ROOT)  # its base's path is relative
    monkeypatch.setattr("vllm.lora.lora_model.PIN_MEMORY", False)  # it would ask for a GPU
    assert_exports_agree(STORED / "lora_v1", STORED / "v2/weights", tmp_path)
    helper = PEFTHelper.from_local_dir(str(tmp_path / "adapter"), None)
    names = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    loaded = LoRAModel.from_local_checkpoint(str(tmp_path / "adapter"), names, helper, device="cpu").loras
    merged, base = (load_file(path / "model.safetensors") for path in (tmp_path / "merged", STORED / "v2/weights"))
    assert len(loaded) == 7
    for name, lora in loaded.items():
        update = merged[f"{name}.weight"] - base[f"{name}.weight"]
        torch.testing.assert_close(lora.scaling * lora.lora_b @ lora.lora_a, update, atol=1e-6, rtol=0)


def test_a_stored_run_resumes_from_its_own_adapter(tmp_path):
    stored, base = RunFolder(STORED / "lora_v1"), STORED / "v2/weights"
    shutil.copytree(stored.path, tmp_path / "run", ignore=shutil.ignore_patterns("weights"))
    run = make_run(tmp_path / "run", base, [make_batch(plain_model(base), 3)], max_steps=3, start_step=2)
    train(open_run(stored.path).config.trainer, run)
    folders = stored.weights, run.folder.broadcast(2), run.folder.weights
    old, resumed, new = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    torch.testing.assert_close(resumed, old, atol=0, rtol=0)
    assert not any(new[name].equal(old[name]) for name in old)


def test_the_adapter_of_sft_is_exported_and_a_moved_base_can_be_named(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    flags = f"--model.name {base} --model.dtype float32 --model.lora --optim.lr 0.01 --max-steps 2 --batch-size 1"
    config = load_config(SFTConfig, [*flags.split(), "--output-dir", str(tmp_path)])
    with claim(spec := compile_spec(config)) as folder:
        begin(spec, folder)
        save_config(spec, folder)
    own = {"max_steps": 2, "batch_size": 1, "optim": {"lr": 0.01}, "model": {"lora": {}}}
    fine_tune(base, folder.weights, cycle([chat("abc", "cba")]), **own)
    assert_exports_agree(folder.path, base, tmp_path)

    moved, new = base.rename(tmp_path / "moved"), tmp_path / "new"
    for flags, message in {
        (): "base is gone.*--base",
        ("--base", base): "is not a model folder",
        ("--base", STORED / "v2/weights"): "is not the base that the adapter was trained on",
        ("--step", 1): "no checkpoint of step 1. It has: none",
    }.items():
        with pytest.raises(UserError, match=message):
            export(folder.path, *flags, "--output-dir", new)
    export(folder.path, "--base", moved, "--output-dir", new)
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in (new, tmp_path / "merged")))
    (folder.weights / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="is damaged"):
        export(folder.path, "--adapter", "--output-dir", tmp_path / "other")


def test_a_run_without_lora_has_no_adapter_to_export(tmp_path):
    with pytest.raises(UserError, match="did not use LoRA"):
        export(STORED / "v2", "--adapter", "--output-dir", tmp_path)
