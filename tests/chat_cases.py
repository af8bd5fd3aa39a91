"""Character tokenizers that are dressed as those of published models."""

import shutil

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import LossMaskConfig
from prime_rl.tiny_model import character_tokenizer
from prime_rl.trainer.demonstrations import ExampleStream, Turns

GEMMA_TEMPLATE = (
    "{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)


def with_tokens(folder, special, template=None, plain=()):
    tokenizer = character_tokenizer(vocab_size=0)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens(list(plain))
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return tokenizer


def examples_of(conversations, tokenizer, seq_len, renderer=None):
    return ExampleStream(conversations, Turns(tokenizer, renderer or RendererConfig(), LossMaskConfig()).of, seq_len)


def hub_copy(model, cache, name):
    """The model with Qwen3's special tokens, where the hub's cache would keep `name`."""
    folder = shutil.copytree(model, cache / f"models--{name.replace('/', '--')}" / "snapshots" / "0a1b")
    tags = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]
    with_tokens(folder, ["<|im_start|>", "<|im_end|>", "<|endoftext|>"], plain=tags)
    return folder
