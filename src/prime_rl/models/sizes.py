"""How much a model holds and computes, from its config.json alone. Sizes count numbers, and not bytes."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from prime_rl.models.folder import EXPERT_KEYS, text_config

GPT2_KEYS = {"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
NEEDED_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
NORMS_QUERIES = ("qwen3", "gemma3", "gemma4", "olmo2", "olmo3")  # and keys
WIDE_NORMS = ("qwen3_5", "qwen3_next", "gemma")  # theirs are not fused, and keep two copies in float32
CHUNK = 64  # tokens between two states that the delta rule keeps


@dataclass(frozen=True)
class Part:
    """The attention or the MLP of one layer."""

    matrices: list[tuple[int, int]]  # the plain ones, which LoRA adapts
    kept: int  # for the backward pass, for each token, in the model's dtype
    kept_wide: int = 0  # the same in float32
    experts: int = 0  # their weights
    cached: int = 0  # by a server, for each token
    state: int = 0  # by a server, for each sequence, in float32

    @property
    def parameters(self) -> int:
        return self.experts + sum(inputs * outputs for inputs, outputs in self.matrices)


@dataclass(frozen=True)
class ModelSizes:
    width: int
    vocab_size: int
    is_tied: bool
    layers: list[tuple[Part, Part]]

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """None if config.json is not that of an unquantised transformer in the usual terms."""
        config = {GPT2_KEYS.get(key, key): value for key, value in text_config(folder).items() if value is not None}
        if "quantization_config" in config or not all(isinstance(config.get(key), int) for key in NEEDED_KEYS):
            return None
        interval = config.get("full_attention_interval", 4 if "linear_num_value_heads" in config else 1)
        kinds = config.get("layer_types") or [
            "linear_attention" if (at + 1) % interval else "" for at in range(config["num_hidden_layers"])
        ]
        recurs = [kind == "linear_attention" and "linear_num_value_heads" in config for kind in kinds]
        layers = [((_delta_rule if each else _attention)(config), _mlp(config, at)) for at, each in enumerate(recurs)]
        return cls(config["hidden_size"], config["vocab_size"], config.get("tie_word_embeddings", True), layers)

    @property
    def parts(self) -> list[Part]:
        return [part for layer in self.layers for part in layer]

    @property
    def table(self) -> int:
        """The size of the embedding, and of the head."""
        return self.width * self.vocab_size

    @property
    def parameters(self) -> int:
        return self.table * (2 - self.is_tied) + sum(part.parameters for part in self.parts)

    @property
    def largest_layer(self) -> int:
        return max(mixer.parameters + mlp.parameters for mixer, mlp in self.layers)

    def adapter(self, rank: int) -> int:
        return rank * sum(inputs + outputs for part in self.parts for inputs, outputs in part.matrices)

    def kept_bytes(self, dtype_bytes: int) -> list[int]:
        """For each layer and token."""
        return [sum(dtype_bytes * part.kept + 4 * part.kept_wide for part in layer) for layer in self.layers]

    def cache_bytes(self, tokens: int, dtype_bytes: int) -> int:
        """Of one sequence. It keeps a second state for the prefix cache, and a sliding window saves nothing here."""
        return sum(tokens * dtype_bytes * part.cached + 2 * 4 * part.state for part in self.parts)


def _normed(config: dict[str, Any], size: int) -> int:
    """What a norm keeps in float32."""
    return 2 * size * config.get("model_type", "").startswith(WIDE_NORMS)


def _attention(config: dict[str, Any]) -> Part:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim", width // heads)
    queries, keys = heads * head_size, config.get("num_key_value_heads", heads) * head_size
    gates = queries * ("linear_num_value_heads" in config)
    normed = (queries + keys) * config.get("model_type", "").startswith(NORMS_QUERIES)
    matrices = [(width, queries + gates), (width, keys), (width, keys), (queries, width)]
    kept = 2 * (width + queries + keys + gates) + normed
    return Part(matrices, kept, _normed(config, width + normed), cached=2 * keys)


def _delta_rule(config: dict[str, Any]) -> Part:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    values = heads * value_size
    mixed, state = 2 * config["linear_num_key_heads"] * key_size + values, values * key_size
    matrices = [(width, mixed), (width, values), (width, 2 * heads), (values, width)]
    plain = 0 if find_spec("fla") else heads * (9 * key_size + 3 * value_size + 5 * CHUNK) + state // CHUNK
    return Part(matrices, width + 2 * mixed + 3 * values, _normed(config, width) + 3 * values + plain, state=state)


def _mlp(config: dict[str, Any], layer: int) -> Part:
    width = config["hidden_size"]
    inner = config.get("intermediate_size", 4 * width)
    inner = max(inner) if isinstance(inner, list) else inner
    count = next((config[key] for key in EXPERT_KEYS if config.get(key, 0) > 1), 0)
    if layer in config.get("mlp_only_layers", ()) or layer < config.get("first_k_dense_replace", 0):
        count = 0
    each, taken = config.get("moe_intermediate_size", inner), config.get("num_experts_per_tok", 1) * bool(count)
    if count:
        inner = config.get("shared_expert_intermediate_size", config.get("n_shared_experts", 0) * each)
    matrices = [(width, inner)] * (2 + ("intermediate_size" in config or bool(count))) * bool(inner)
    kept = 2 * width + 4 * inner + taken * (4 * each + 2 * width)
    return Part(matrices, kept, _normed(config, width), experts=count * (3 * each + 1) * width)
