"""A small Qwen3 or Qwen3-MoE model with character tokens, made on the spot."""

import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast, Qwen3Config, Qwen3MoeConfig

from prime_rl.configs.shared import RandomModelConfig
from prime_rl.files.atomic import publishing
from prime_rl.models.folder import apply_umask
from prime_rl.tasks.reverse_text.data import CLOSE_TAG, OPEN_TAG

PAD, UNKNOWN, END = "<|pad|>", "<|unknown|>", "<|end|>"
SPECIAL_TOKENS = [PAD, UNKNOWN, END, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
CHARACTERS = ["\n", *map(chr, range(32, 127))]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' + message.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MAX_POSITIONS = 8192


def character_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    tokens = [*SPECIAL_TOKENS, OPEN_TAG, CLOSE_TAG, *CHARACTERS]
    tokens += [f"<{index}>" for index in range(len(tokens), vocab_size)]  # every id that can be sampled has a text
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token=UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL_TOKENS)
    core.add_tokens([OPEN_TAG, CLOSE_TAG])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token=PAD,
        unk_token=UNKNOWN,
        eos_token=END,
        chat_template=CHAT_TEMPLATE,
        model_max_length=MAX_POSITIONS,
    )


def architecture(config: RandomModelConfig, tokenizer: PreTrainedTokenizerFast) -> PreTrainedConfig:
    heads = config.hidden_size // config.head_dim
    dense: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": 3 * config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": config.head_dim,
        "max_position_embeddings": MAX_POSITIONS,
        "tie_word_embeddings": True,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if config.num_experts is None:
        return Qwen3Config(**dense)
    top_k = min(2, config.num_experts - 1)  # the router must have a choice
    return Qwen3MoeConfig(
        **dense,
        num_experts=config.num_experts,
        num_experts_per_tok=top_k,
        moe_intermediate_size=config.hidden_size,
        norm_topk_prob=top_k > 1,  # a single normalised weight is 1, and gives the router no gradient
    )


def save_random_model(config: RandomModelConfig, directory: Path, seed: int = 0) -> None:
    tokenizer = character_tokenizer(config.vocab_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(architecture(config, tokenizer)).save_pretrained(directory)
    apply_umask(directory)
    tokenizer.save_pretrained(directory)


if __name__ == "__main__":
    with publishing(Path(sys.argv[2])) as scratch:
        save_random_model(RandomModelConfig.model_validate_json(sys.argv[1]), scratch, int(sys.argv[3]))
