import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.trainer.model import probe
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.trainer.state.restoring import export_checkpoint
from tests.published_models import HEAD, MODELS, publish
from tests.trainer_cases import assert_trains_as_plain, make_batch, make_policy, make_trainer, plain_model

pytestmark = pytest.mark.slow

CONFIG = TrainerConfig()
SMALL = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 1}
ATTENTION = {**SMALL, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
HYBRID = {"layer_types": ["conv", "full_attention"]}
WINDOWED = {**ATTENTION, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
PACKED = {
    "untied head": ("llama", {**ATTENTION, "tie_word_embeddings": False}),
    "learned positions": ("gpt2", {**SMALL, "num_attention_heads": 4}),
    "head bias": ("phi", ATTENTION),
    "logit scale": ("granite", {**ATTENTION, "logits_scaling": 0.25}),
    "scaled embedding": ("gemma3_text", {**ATTENTION, "sliding_window": 512}),
    "short window": ("mistral", {**ATTENTION, "sliding_window": 6}),
    "a window in one layer": ("gemma3_text", WINDOWED),
    "a window that only its mask has": ("phimoe", {**ATTENTION, "sliding_window": 6, "num_local_experts": 4}),
    "experts": ("qwen3_moe", {**ATTENTION, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
}
ONE_AT_A_TIME = {
    "a mask that it rewrites": ("doge", {**ATTENTION, "sliding_window": 6}),
    "attention soft cap": ("gemma2", {**ATTENTION, "attn_logit_softcapping": 0.01, "final_logit_softcapping": None}),
    "alibi": ("bloom", {**SMALL, "num_attention_heads": 4}),
    "recurrent": ("mamba", SMALL),
    "hybrid": ("lfm2", {**ATTENTION, **HYBRID}),
}


def save(folder, kind, settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", [*PACKED, *ONE_AT_A_TIME])
def test_an_architecture_trains_as_plain_and_is_broadcast_as_stored(case, tmp_path):
    folder = save(tmp_path / "model", *(PACKED | ONE_AT_A_TIME)[case])
    assert_trains_as_plain(folder, make_batch(plain_model(folder), group_size=2), CONFIG)
    policy = make_policy(folder, CONFIG)
    assert bool(policy.micro_batch_tokens) == (case in PACKED)
    broadcast(policy, tmp_path / "broadcast")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("broadcast", "model")))


@pytest.mark.parametrize("name", MODELS)
def test_a_published_models_export_and_broadcast_load_as_the_trained_model(name, tmp_path):
    folder, config = publish(name, tmp_path / "model"), TrainerConfig(optim={"lr": 1e-2})
    trainer = make_trainer(folder, config)
    trainer.forward_backward(make_batch(plain_model(folder), group_size=2))
    trainer.optim_step()
    trainer.save_weights(tmp_path / "broadcast")
    trainer.save_model(tmp_path / "export")
    trainer.save_state(tmp_path / "state")
    export_checkpoint(tmp_path / "state/checkpoint", trainer.source, tmp_path / "restored")
    policy = trainer.policy
    for saved in ("broadcast", "export", "restored"):
        torch.testing.assert_close(
            dict(plain_model(tmp_path / saved).named_parameters()), policy.master_weights, atol=0, rtol=0
        )
        assert AutoConfig.from_pretrained(tmp_path / saved).tie_word_embeddings == (HEAD not in policy.master_weights)


def test_running_the_model_finds_mixing_that_its_config_does_not_show(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_obstacle_in_config", lambda model: None)
    model = plain_model(save(tmp_path, "lfm2", {**ATTENTION, **HYBRID, "initializer_range": 0.2}))
    assert probe.switch_to_tree_attention(model, 64) == "packing changes its outputs"


def test_a_model_is_not_packed_if_its_window_reaches_no_layer(tmp_path):
    model = plain_model(save(tmp_path, "llama", {**ATTENTION, "sliding_window": 32}))
    assert "not told of its sliding window of 32" in probe.switch_to_tree_attention(model, 64)
    assert probe.switch_to_tree_attention(model, 32) is None


def test_a_model_that_keeps_its_own_attention_does_not_get_cudnns(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)  # as it is until vLLM is imported
    trainer, seen = make_trainer(save(tmp_path, *ONE_AT_A_TIME["hybrid"]), CONFIG), set()
    trainer.policy.register_forward_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    trainer.forward_backward(make_batch(plain_model(tmp_path), groups=1))
    assert not trainer.policy.micro_batch_tokens and seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_soft_capped_head_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"Gemma2ForCausalLM.*soft cap.*final_logit_softcapping"):
        make_policy(save(tmp_path, "gemma2", ATTENTION), CONFIG)


def test_a_model_with_missing_or_unreadable_weights_is_refused(tmp_path):
    path = save(tmp_path, "llama", ATTENTION) / "model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(UserError, match=r"lacks 1 of its weights, such as model\.norm\.weight"):
        make_policy(tmp_path, CONFIG)
    path.write_bytes(b"damaged")
    with pytest.raises(UserError, match="Can't load"):
        make_policy(tmp_path, CONFIG)
