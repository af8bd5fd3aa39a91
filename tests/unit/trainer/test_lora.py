import json
import shutil
from itertools import cycle

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from prime_rl.checksums import weight_checksums
from prime_rl.configs.shared import CheckpointConfig, ModelConfig
from prime_rl.configs.trainer import LoRAConfig, TrainerConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import filling
from prime_rl.files.records import read_record
from prime_rl.masks import SamplingMasks
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.trainer.model import probe
from prime_rl.trainer.model.frozen import FrozenBase
from prime_rl.trainer.model.loading import load_frozen
from prime_rl.trainer.replay import full_kl, full_scores, mask_logprobs, replay_logprobs, sparse
from prime_rl.trainer.rl import train
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.trainer.state.checkpoint import read_weights
from prime_rl.trainer.state.export import peft_names, save_model
from prime_rl.trainer.state.restoring import broadcast_checkpoints, export_adapter, export_checkpoint
from prime_rl.transport.weights import AdapterChecksums
from tests.distillation_cases import opd, plain_objective
from tests.lora_cases import LORA, lora_policy, lora_trainer, merged_model
from tests.published_models import MODELS, publish
from tests.sft_cases import fine_tune
from tests.trainer_cases import (
    assert_same_gradients,
    chat,
    gradients,
    make_batch,
    make_policy,
    make_run,
    metrics_of,
    plain_loss,
    plain_model,
)
from tests.unit.trainer.test_loop import files_limited_to
from tests.unit.trainer.test_models import ATTENTION, HYBRID, ONE_AT_A_TIME, PACKED, save

pytestmark = pytest.mark.slow

CONFIG = TrainerConfig(loss={"max_prob_gap": 1})
ADAPTER = "adapter_model.safetensors"
TOKENS = torch.arange(10, 30)[None]


def settings(**lora):
    return TrainerConfig(model={"lora": LORA.model_dump() | lora}, optim={"lr": 1e-2}, loss={"reference_kl": 0.1})


def assert_trains_as_merged(folder, config=CONFIG, dtype="float32", lora=LORA, tolerance=1e-4, replay=True, **options):
    trainer = lora_trainer(folder, config, dtype, lora=lora, **options)
    policy = trainer.policy
    model, leaves = merged_model(folder, policy.master_weights, lora)
    batch = make_batch(model, group_size=2, replay=replay)
    metrics = trainer.forward_backward(batch)
    (loss := plain_loss(model, batch, config.loss)).backward()
    assert metrics["loss/mean"] == pytest.approx(loss.item(), abs=tolerance)
    assert_same_gradients(gradients(trainer), leaves, tolerance, dtype)
    assert all(weight.grad is None for name, weight in policy.model.named_parameters() if ".lora_" not in name)
    return policy


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    batches = [make_batch(plain_model(tiny_model), step, group_size=2) for step in (1, 2, 3)]
    run = make_run(tmp_path_factory.mktemp("lora"), tiny_model, batches, "bfloat16", ckpt=CheckpointConfig(interval=2))
    train(settings(), run)
    return run


def resumed(trained, path, model=None, config=None):
    shutil.copytree(trained.folder.path, path, ignore=shutil.ignore_patterns("weights", "step_3"))
    run = make_run(path, model or trained.model.name, dtype="bfloat16", max_steps=3, start_step=2)
    train(config or settings(), run)
    return run


@pytest.mark.parametrize("case", [*PACKED, *ONE_AT_A_TIME])
def test_an_architectures_adapter_gets_the_gradient_of_the_merged_model(case, tmp_path):
    folder = save(tmp_path, *(PACKED | ONE_AT_A_TIME)[case])
    lora = LORA.model_copy(update={"target_modules": ["in_proj", "x_proj"]}) if case == "recurrent" else LORA
    assert_trains_as_merged(folder, lora=lora)
    assert bool(lora_policy(folder, CONFIG, "bfloat16", lora=lora).micro_batch_tokens) == (case in PACKED)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance", "replay"), [("float32", 1e-4, False), ("bfloat16", 0.03, True)])
def test_so_it_does_in_several_recomputed_passes(tiny_model, dtype, tolerance, replay, device):
    config = CONFIG.model_copy(update={"activation_checkpointing": True, "micro_batch_tokens": 24})
    assert_trains_as_merged(tiny_model, config, dtype, tolerance=tolerance, replay=replay, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", ["untied head", "head bias", "learned positions"])
@torch.no_grad()
def test_an_update_far_below_the_spacing_of_bfloat16_still_moves_the_outputs_by_its_size(case, device, tmp_path):
    policy = lora_policy(save(tmp_path, *PACKED[case]), CONFIG, "bfloat16", device=device)
    layer = policy.model.get_submodule(policy.lora.info.settings["target_modules"][0])
    for weight in layer.base_layer.parameters():
        weight.normal_()
    inputs = torch.randn(1, 20_000, 32, dtype=torch.bfloat16, device=device)
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight.mul_(0.05)
    update = 5 / 3 * inputs.float() @ a.float().T @ b.float().T
    with policy.lora.off():
        before = layer(inputs).float()
    assert update.std() < 2**-10 * before.std()
    kept = ((layer(inputs).float() - before) * update).sum() / update.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.05)


def test_a_base_in_bfloat16_is_probed_as_finely_as_in_float32(tmp_path, monkeypatch):
    def loaded(kind, settings):
        return load_frozen(ModelConfig(name=str(save(tmp_path / kind, kind, settings)), dtype="bfloat16"))

    assert probe.head_shape(loaded("granite", {**ATTENTION, "logits_scaling": 3.0})).scale == 0.333333
    monkeypatch.setattr(probe, "_obstacle_in_config", lambda model: None)
    hybrid = loaded("lfm2", {**ATTENTION, **HYBRID, "initializer_range": 0.2})
    assert probe.switch_to_tree_attention(hybrid, 64) == "packing changes its outputs"


def test_only_the_adapter_has_masters_and_optimiser_state(tiny_model):
    trainer = lora_trainer(tiny_model, CONFIG, "bfloat16")
    policy = trainer.policy
    assert {weight.dtype for weight in policy.model.parameters()} == {torch.bfloat16}
    assert len(policy.master_weights) == len(trainer.optimizer.rules["adamw"].state) == 3 * 7 * 2
    assert all(".lora_" in name and master.dtype == torch.float32 for name, master in policy.master_weights.items())


@pytest.mark.parametrize("head", ["dense", "wide", "kl"])
def test_a_frozen_head_skips_the_product_for_its_weight(head):
    hidden, tokens = torch.randn(4, 8, requires_grad=True), torch.arange(4)
    masks = SamplingMasks.from_lists([range(900)] * 4, 1000)
    heads = {
        "dense": lambda weight: full_scores(hidden, weight, tokens)[0],
        "wide": lambda weight: mask_logprobs(hidden, weight, masks),
        "kl": lambda weight: full_kl(hidden, weight, hidden + 1, weight),
    }
    flops = {}
    for trains in (True, False):
        loss = heads[head](torch.randn(1000, 8, requires_grad=trains)).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        flops[trains] = counter.get_total_flops()
    assert flops[True] - flops[False] == 2 * 4 * 8 * 1000


def test_a_frozen_sparse_head_runs_no_kernel_for_its_weight(monkeypatch):
    """Both the numba and the Triton kernel are reached through this one function."""
    calls, masks = [], SamplingMasks.from_lists([[0, 1, 2]] * 2, 1000)
    monkeypatch.setattr(sparse, "_add_weight_gradient", lambda *_: calls.append(trains))
    for trains in (True, False):
        hidden, weight = torch.randn(2, 8, requires_grad=True), torch.randn(1000, 8, requires_grad=trains)
        replay_logprobs(hidden, weight, torch.arange(2), masks).sum().backward()
        assert hidden.grad.any()
    assert calls == [True]


@pytest.mark.parametrize("over", ["mask", "vocabulary"])
def test_the_base_is_the_reference_and_a_teacher_with_no_copy(tiny_model, over):
    config = TrainerConfig(loss={"reference_kl": 0.5, "reference_kl_over": over}, activation_checkpointing=True)
    algos = {"test": opd(tiny_model, kl="forward")}
    trainer = lora_trainer(tiny_model, config, algos=algos)
    reference = trainer.frozen.load_reference()
    assert isinstance(reference, FrozenBase) and trainer.frozen.teachers["test"] is reference
    model, leaves = merged_model(tiny_model, trainer.policy.master_weights)
    batch = make_batch(model, group_size=2)
    metrics = trainer.forward_backward(batch)
    total, expected = plain_objective(model, batch, config.loss, algos, str(tiny_model))
    total.backward()
    assert_same_gradients(gradients(trainer), leaves)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert metrics["reference_kl/all/mean"] > 1e-4


@pytest.mark.parametrize(
    ("targets", "layers"),
    [
        (None, {f"{layer}.self_attn.{name}_proj" for layer in "01" for name in "qkvo"}),
        (["q_proj", r"1\..*v_proj$"], {"0.self_attn.q_proj", "1.self_attn.q_proj", "1.self_attn.v_proj"}),
        (["self_attn"], {f"{layer}.self_attn.{name}_proj" for layer in "01" for name in "qkvo"}),
        (["experts"], "'experts' matches model.layers.0.mlp.experts, and experts and routers can't be adapted"),
        (["gate"], "'gate' matches model.layers.0.mlp.gate, and experts and routers"),
        (["q_proj", "up_proj"], "'up_proj' matches no linear layer, and experts can't be adapted. Choose among q_proj"),
        (["lm_head"], "'lm_head' matches lm_head, and only the decoder layers"),
        (["embed_tokens"], "matches model.embed_tokens, and only the decoder layers"),
        (["proj"], "'proj' matches no linear layer"),
    ],
)
def test_targets_in_a_mixture_of_experts_are_found_or_refused_by_name(tmp_path, targets, layers):
    folder, lora = save(tmp_path, *PACKED["experts"]), LoRAConfig(target_modules=targets)
    if isinstance(layers, str):
        with pytest.raises(UserError, match=layers):
            lora_policy(folder, CONFIG, lora=lora)
    else:
        names = lora_policy(folder, CONFIG, lora=lora).master_weights
        assert {name.removeprefix("model.layers.").partition(".lora_")[0] for name in names} == layers


def test_a_layer_that_peft_refuses_is_named(tmp_path):
    with pytest.raises(UserError, match=r"lora\.target_modules.*out_proj"):
        lora_policy(save(tmp_path, *ONE_AT_A_TIME["recurrent"]), CONFIG)


@pytest.mark.filterwarnings("error::UserWarning:peft")
@pytest.mark.parametrize("name", [*MODELS, "experts beside a dense layer"])
def test_a_published_models_adapter_loads_in_peft_and_merges_to_the_trained_model(name, tmp_path):
    folder = publish(name if name in MODELS else next(iter(MODELS)), tmp_path / "model")
    if name not in MODELS:
        save(folder, "qwen3_moe", PACKED["experts"][1] | {"mlp_only_layers": [0]})
    policy, base = lora_policy(folder, CONFIG), ModelConfig(name=str(folder), dtype="float32")
    expected = merged_model(folder, policy.master_weights)[0](TOKENS).logits
    assert (expected - plain_model(folder)(TOKENS).logits).abs().max() > 1e-3
    save_model(policy, None, tmp_path / "adapter")
    export_checkpoint(tmp_path / "adapter", base, tmp_path / "merged")
    for model in (
        PeftModel.from_pretrained(plain_model(folder), tmp_path / "adapter"),
        plain_model(tmp_path / "merged"),
    ):
        torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-5, rtol=0)
    broadcast(make_policy(folder, CONFIG, "bfloat16"), tmp_path / "whole")
    whole = weight_checksums(load_file(tmp_path / "whole/model.safetensors").items())
    assert lora_policy(folder, CONFIG, "bfloat16").lora.base_checksums == whole.tensors


def test_a_run_stores_and_sends_only_the_adapter(trained):
    folder, master_weights = trained.folder, load_file(trained.folder.weights / ADAPTER)
    assert {path.name for path in folder.weights.iterdir()} == {ADAPTER, "adapter_config.json", "base.json"}
    assert len(master_weights) == 42 and all(
        master.dtype == torch.float32 and master.any() for master in master_weights.values()
    )
    torch.testing.assert_close(peft_names(read_weights(folder.checkpoint(3))), master_weights, atol=0, rtol=0)
    sent = load_file(folder.broadcast(3) / ADAPTER)
    torch.testing.assert_close(
        sent, {name: master.bfloat16() for name, master in master_weights.items()}, atol=0, rtol=0
    )
    checksums = read_record(folder.broadcast(3) / "checksums.json", AdapterChecksums)
    assert (checksums.tensors, checksums.scale) == (weight_checksums(sent.items()).tensors, 5 / 3)
    assert metrics_of(trained, 1)["reference_kl/all/mean"] == 0 < metrics_of(trained, 3)["reference_kl/all/mean"]


def test_a_model_folder_that_also_holds_an_adapter_gives_its_own_weights(trained, tmp_path, caplog):
    both, base = tmp_path / "both", ModelConfig(name=trained.model.name)
    for folder in (base.name, trained.folder.weights):
        shutil.copytree(folder, both, dirs_exist_ok=True)
    policy, expected = make_policy(both, CONFIG), plain_model(base.name)(TOKENS).logits
    assert f"adapter in {both} is ignored" in caplog.text
    save_model(policy, load_tokenizer(base), tmp_path / "saved")
    assert not plain_model(both)(TOKENS).logits.allclose(expected, atol=1e-3)
    assert plain_model(tmp_path / "saved")(TOKENS).logits.equal(expected)
    assert lora_policy(both, CONFIG).lora.info.settings["base_model_name_or_path"] == str(both)
    (both / "model.safetensors").unlink()
    with pytest.raises(UserError, match=f"Can't load {both} .*{both}"):
        make_policy(both, CONFIG)


def test_the_seed_alone_decides_the_first_adapter(trained, tmp_path):
    def first(name, seed):
        shutil.copytree(trained.folder.batches, tmp_path / name / "rollouts")
        train(
            settings(), run := make_run(tmp_path / name, trained.model.name, dtype="bfloat16", max_steps=1, seed=seed)
        )
        return (run.folder.broadcast(1) / ADAPTER).read_bytes()

    assert first("same", 0) == (trained.folder.broadcast(1) / ADAPTER).read_bytes() != first("other", 1)


def test_a_resume_is_exact_even_if_the_base_has_moved(trained, tmp_path):
    run = resumed(trained, tmp_path / "run", shutil.copytree(trained.model.name, tmp_path / "moved"))
    assert (run.folder.weights / ADAPTER).read_bytes() == (trained.folder.weights / ADAPTER).read_bytes()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (settings(rank=4), "another `lora.rank`"),
        (settings(alpha=6), "another `lora.alpha`"),
        (settings(target_modules=["q_proj"]), "another `lora.target_modules`"),
        (TrainerConfig(), "was trained with LoRA"),
    ],
)
def test_a_resume_with_another_adapter_is_refused(trained, tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        resumed(trained, tmp_path / "run", config=config)


def test_another_base_of_the_same_shape_is_refused_everywhere(trained, tmp_path):
    other = shutil.copytree(trained.model.name, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1}, other / "model.safetensors")
    evals = make_run(tmp_path / "evals", other, max_steps=3)
    for use in (
        lambda: resumed(trained, tmp_path / "run", other),
        lambda: export_checkpoint(trained.folder.checkpoint(2), evals.model, tmp_path / "merged"),
        lambda: broadcast_checkpoints(trained.folder, [2], evals),
    ):
        with pytest.raises(UserError, match=r"other is not the base .* model\.safetensors differs"):
            use()


def test_a_checkpoint_is_broadcast_and_exported_as_it_was_in_training(trained, tmp_path):
    evals = make_run(tmp_path / "evals", trained.model.name, dtype="bfloat16", max_steps=3)
    broadcast_checkpoints(trained.folder, [2, 3], evals)
    for name in (ADAPTER, "adapter_config.json", "checksums.json"):
        ours, theirs = ((run.folder.broadcast(2) / name).read_bytes() for run in (evals, trained))
        assert json.loads(ours) == json.loads(theirs) if name.endswith(".json") else ours == theirs
    export_adapter(trained.folder.checkpoint(3), "float32", tmp_path / "adapter")
    assert (tmp_path / "adapter" / ADAPTER).read_bytes() == (trained.folder.weights / ADAPTER).read_bytes()


def test_a_full_disk_is_named_when_an_adapter_is_exported(trained, tmp_path):
    full = pytest.raises(UserError, match=r"Can't write .*adapter: .*File too large")
    with files_limited_to(4096), full, filling(tmp_path / "adapter", last="adapter_config.json") as scratch:
        export_adapter(trained.folder.weights, "float32", scratch)
    assert not (tmp_path / "adapter").exists()


def test_a_merged_export_is_rounded_once(trained, tmp_path):
    checkpoint, exported = trained.folder.checkpoint(2), {}
    for dtype in ("float32", "bfloat16"):
        export_checkpoint(checkpoint, ModelConfig(name=trained.model.name, dtype=dtype), tmp_path / dtype)
        exported[dtype] = load_file(tmp_path / dtype / "model.safetensors")
    model, _ = merged_model(trained.model.name, read_weights(checkpoint))
    for name, weight in exported["float32"].items():
        torch.testing.assert_close(weight, model.get_submodule(name.removesuffix(".weight")).weight, atol=1e-7, rtol=0)
        torch.testing.assert_close(exported["bfloat16"][name].float(), weight, atol=0, rtol=2**-7)


def test_sft_trains_an_adapter_and_dropout_acts_on_it_alone(tiny_model, tmp_path):
    def losses(dropout):
        chats, model = cycle([chat("abc", "cba"), chat("hello", "olleh")]), {"lora": {"dropout": dropout}}
        settings = {"max_steps": 4, "batch_size": 2, "optim": {"lr": 1e-2}, "activation_checkpointing": True}
        rows = fine_tune(tiny_model, tmp_path / str(dropout), chats, model=model, **settings)
        return [row["loss/mean"] for row in rows]

    plain, dropped = losses(0), losses(0.5)
    assert plain[-1] < plain[0] - 0.5 and len(load_file(tmp_path / "0" / ADAPTER)) == 42
    assert dropped[0] == plain[0] and dropped[1] != plain[1]
