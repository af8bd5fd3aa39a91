"""Small random models, stored in the ways that published ones are."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from prime_rl.tiny_model import character_tokenizer

VOCAB_SIZE = 130  # which vLLM pads
SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {**SMALL, "intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True}
WINDOWED = {**GROUPED, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {
    f"linear_{key}": size
    for key, size in {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 16, "value_head_dim": 32}.items()
}
ROTARY = {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 1e4}
HYBRID = {
    **GROUPED,
    **LINEAR,
    "layer_types": ["linear_attention", "full_attention"],
    "initializer_range": 0.05,
    "rope_parameters": ROTARY,
}
QWEN3_5 = {**HYBRID, "rope_parameters": {**ROTARY, "mrope_section": [2, 1, 1], "mrope_interleaved": True}}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
QWEN_TOWER = {**TOWER, "depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
GEMMA_TOWER = {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "vision_use_head": False}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def head_twice(tensors):
    return tensors | {HEAD: tensors[EMBEDDING].clone()}


def own_head(tensors):
    return tensors | {HEAD: tensors[EMBEDDING].flip(0)}


def unused(*names):
    return lambda tensors: tensors | {name: torch.ones(4, 4) for name in names}


def beside_a_tower(tensors):
    return unused("model.vision_tower.stem.weight")(
        {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    )


def no_prefix(tensors):
    return {name.removeprefix("model.").removeprefix("transformer."): tensor for name, tensor in tensors.items()}


# name -> (model type, settings, number of files, changes to the stored tensors)
MODELS = {
    "qwen3, tied with the head stored twice, unused tensors": (
        "qwen3",
        GROUPED,
        1,
        [head_twice, unused("mtp.fc.weight", "model.layers.0.self_attn.spare")],
    ),
    "qwen2, untied, sharded": ("qwen2", {**GROUPED, "tie_word_embeddings": False}, 3, []),
    "llama, tied in name only, no prefix": ("llama", GROUPED, 1, [own_head, no_prefix]),
    "gemma3, tied, sharded": ("gemma3_text", WINDOWED, 2, []),
    "gpt2, tied, no prefix, unused tensors": ("gpt2", SMALL, 1, [no_prefix, unused("h.0.attn.bias", "h.1.attn.bias")]),
    "gemma2, soft caps": (
        "gemma2",
        {**WINDOWED, "query_pre_attn_scalar": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
        1,
        [],
    ),
    "gemma3 with a tower": (
        "gemma3",
        {"text_config": WINDOWED, "vision_config": GEMMA_TOWER, "mm_tokens_per_image": 4},
        2,
        [],
    ),
    "qwen3.5 with a tower": (
        "qwen3_5",
        {"text_config": QWEN3_5, "vision_config": QWEN_TOWER, "tie_word_embeddings": True},
        2,
        [unused("mtp.fc.weight")],
    ),
    "qwen3.5 with experts": (
        "qwen3_5_moe",
        {"text_config": {**QWEN3_5, **EXPERTS, "tie_word_embeddings": False}, "vision_config": QWEN_TOWER},
        1,
        [],
    ),
    "qwen3-next": ("qwen3_next", {**HYBRID, **EXPERTS, "tie_word_embeddings": False}, 1, []),
}


GEMMA3N = {
    **{**WINDOWED, "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8, "laurel_rank": 4},
    **{"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.5, 0.0], "final_logit_softcapping": 2.0},
}
GEMMA4 = {
    **{**WINDOWED, "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
    "final_logit_softcapping": 2.0,
}
LLAMA4 = {**GROUPED, "intermediate_size_mlp": 96, "num_local_experts": 2, "attention_chunk_size": 8}
QWEN3_VL = {**GROUPED, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
# The tests train these, and don't serve them.
TRAINED_ONLY = {
    "gemma3n with a tower": ("gemma3n_text", GEMMA3N, 1, [beside_a_tower]),
    "gemma4 with a tower": (
        "gemma4",
        {
            "text_config": GEMMA4,
            "vision_config": {**GEMMA_TOWER, "num_key_value_heads": 2, "head_dim": 16},
            **dict.fromkeys(("image_token_id", "video_token_id", "audio_token_id"), 129),
        },
        1,
        [],
    ),
    "llama4 with a tower": (
        "llama4",
        {
            "text_config": LLAMA4,
            "vision_config": {
                **GEMMA_TOWER,
                "vision_output_dim": 32,
                "projector_input_dim": 32,
                "projector_output_dim": 32,
            },
        },
        1,
        [],
    ),
    "llama4": ("llama4_text", LLAMA4, 1, []),
    "qwen3-vl": (
        "qwen3_vl",
        {"text_config": QWEN3_VL, "vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0]}},
        1,
        [],
    ),
}


def publish(name, folder, **changed):
    kind, settings, files, changes = (MODELS | TRAINED_ONLY)[name]
    settings = settings | changed
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if "text_config" in settings else AutoModelForCausalLM
    auto.from_config(AutoConfig.for_model(kind, **copy.deepcopy(settings))).save_pretrained(folder)
    if beside_a_tower in changes:
        text = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": kind.removesuffix("_text"), "text_config": text}))
    character_tokenizer(VOCAB_SIZE).save_pretrained(folder)
    tensors = load_file(whole := folder / "model.safetensors")
    whole.unlink()
    # As in a trained hybrid, a recurrent state lasts for many tokens.
    tensors = {key: each - 5 if key.endswith("A_log") else each for key, each in tensors.items()}
    for change in changes:
        tensors = change(tensors)
    homes = dict.fromkeys(tensors, whole.name)
    if files > 1:
        homes = {key: f"model-{i % files + 1:05}-of-{files:05}.safetensors" for i, key in enumerate(tensors)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    for file in set(homes.values()):
        save_file({key: each for key, each in tensors.items() if homes[key] == file}, folder / file, {"format": "pt"})
    return folder
