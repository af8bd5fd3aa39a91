"""Mixtures of experts, batches whose routes they would not have chosen, and the plain way to follow those."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from prime_rl.configs.trainer import TrainerConfig
from tests.trainer_cases import make_episodes, plain_model, plain_scores

LAYERS, EXPERTS, TOP_K = 3, 8, 2
SHAPE = {
    **{"vocab_size": 128, "hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16},
    **{"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8},
    **{"num_experts_per_tok": TOP_K, "pad_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1},
}
OWN, LOCAL = {"num_experts": EXPERTS}, {"num_local_experts": EXPERTS}
GROUPS = {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


def among_all(logits, chosen):
    return logits.softmax(1).gather(1, chosen)


def among_chosen(logits, chosen):
    return logits.gather(1, chosen).softmax(1)


def sigmoid(logits, chosen, scale=1.0):
    weights = logits.gather(1, chosen).sigmoid()
    return scale * weights / weights.sum(1, keepdim=True)


# By model type: its settings, and its gate weights by hand.
FAMILIES = {
    "qwen3_moe": (OWN | {"norm_topk_prob": True, "mlp_only_layers": [1]}, among_chosen),
    "qwen2_moe": (OWN | {"shared_expert_intermediate_size": 16}, among_all),
    "olmoe": (OWN, among_all),
    "mixtral": (LOCAL, among_chosen),
    "gpt_oss": (LOCAL, among_chosen),
    "granitemoe": (LOCAL, among_chosen),
    "minimax_m2": (LOCAL, sigmoid),
    "deepseek_v3": (GROUPS | LATENT, partial(sigmoid, scale=2.5)),
    "glm4_moe": (GROUPS | {"n_group": 1, "topk_group": 1}, sigmoid),
}


def routing_config(**settings):
    return TrainerConfig(**{"enable_router_replay": True, "micro_batch_tokens": 40} | settings)


def save_experts(folder, kind="qwen3_moe", settings=None):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE | (settings or FAMILIES[kind][0]))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


class Following:
    """Runs one rollout of a batch at a time. Its experts are handed the rollout's routes, and weights made by hand."""

    def __init__(self, folder, batch, model=None):
        self.model, self.overruled = model or plain_model(folder), []
        self.routes = {tuple(each.token_ids.tolist()): each.fields["routed_experts"] for each in batch.rollouts}
        for index, layer in enumerate(self.model.model.layers):
            for block in layer.modules():
                if hasattr(block, "experts"):
                    router = block.gate if hasattr(block, "gate") else block.router
                    block.experts.register_forward_pre_hook(partial(self._hand_over, index, router))

    def __call__(self, ids, **options):
        self.chosen = torch.tensor(self.routes[tuple(ids[0].tolist())].astype(np.int64))
        self.chosen = torch.cat([self.chosen, self.chosen[-1:]])  # what follows the last token is never used
        return self.model(ids, **options)

    def _hand_over(self, layer, router, _experts, args):
        (hidden, own, _), chosen = args, self.chosen[:, layer]
        self.overruled += [set(a) != set(b) for a, b in zip(own[:-1].tolist(), chosen.tolist(), strict=False)]
        logits = torch.nn.functional.linear(hidden, router.weight, getattr(router, "bias", None))
        return hidden, chosen, FAMILIES[self.model.config.model_type][1](logits, chosen)


@torch.no_grad()
def routed_batch(folder, noise=0.1):
    """As from a server with routes of its own. Rollouts mostly agree on those of a position, in any order."""
    batch, rng = make_episodes(plain_model(folder)), np.random.default_rng(0)

    def drawn(tokens):
        return rng.random((tokens, LAYERS, EXPERTS)).argsort()[..., :TOP_K].astype(np.uint8)

    usual, rollouts = drawn(64), []
    for rollout in batch.rollouts:
        tokens = len(rollout.token_ids) - 1
        routes = np.where(rng.random((tokens, LAYERS, 1)) < 0.05, drawn(tokens), usual[:tokens])
        rollouts.append(replace(rollout, fields={"routed_experts": rng.permuted(routes, axis=2)}))
    server = Following(folder, replace(batch, rollouts=rollouts))
    for index, rollout in enumerate(rollouts):
        errors = noise * rng.normal(size=len(rollout.logprobs)) * (rollout.masks.counts > 1)
        rollouts[index] = replace(rollout, logprobs=np.float32(plain_scores(server, rollout)[0].numpy() + errors))
    return replace(batch, rollouts=rollouts)
