"""Supervised fine-tuning."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prime_rl.configs.lora import LoRAConfig
from prime_rl.configs.sft import FineTuneConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.data.conversations import Message
from prime_rl.models.folder import require_positions
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.trainer.conversations import Example, Examples
from prime_rl.trainer.export import save_model
from prime_rl.trainer.metrics import performance
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.policy import Logits, Policy
from prime_rl.trainer.ranks import join_ranks
from prime_rl.trainer.replay import full_scores

logger = logging.getLogger(__name__)


def fine_tune(
    config: FineTuneConfig,
    model: ModelConfig,
    conversations: Iterator[list[Message]],
    output: Path,
    *,
    seq_len: int,
    seed: int,
    on_step: Callable[[int, dict[str, float]], None],
    lora: LoRAConfig | None = None,
    compile: bool = False,
) -> None:
    """Train on the assistant's tokens and write the model to `output`, or with `lora` only its adapter.

    Under torchrun, every rank must be given the same conversations, and only rank 0 calls `on_step`.
    """
    torch.manual_seed(seed)
    with join_ranks() as ranks:
        require_positions(model.name, seq_len)
        tokenizer = load_tokenizer(model)
        examples = Examples(conversations, tokenizer, seq_len, config.renderer)
        policy = Policy(model, config, seq_len, ranks, lora, compile)
        optimizer = Optimizer(policy, config, config.max_steps)
        for step in range(1, config.max_steps + 1):
            started = time.perf_counter()
            batch = examples.take(config.batch_size)
            loss = _forward_backward(policy, batch)
            metrics = {"loss/mean": loss, **optimizer.step(step, loss), "data/too_long": examples.too_long}
            tokens = sum(len(example.token_ids) for example in batch)
            if ranks.first:
                on_step(step, metrics | performance(tokens, time.perf_counter() - started, ranks.device))
        if examples.too_long:
            logger.warning("Left out %d conversations longer than seq_len = %d.", examples.too_long, seq_len)
        save_model(policy, tokenizer, output)


def _forward_backward(policy: Policy, batch: list[Example]) -> float:
    """Add the gradient of the mean cross-entropy over the batch's answer tokens, and return that mean."""
    predicts = [np.arange(1, len(example.token_ids)) >= example.prompt_length for example in batch]
    token_count = sum(len(example.answer) for example in batch)

    def loss_of(members: list[int], logits: Logits) -> Tensor:
        tokens = torch.from_numpy(np.concatenate([batch[member].answer for member in members]))
        logprobs, _ = full_scores(logits.hidden, logits.weight, tokens.to(logits.hidden.device), 1 / logits.scale)
        return -logprobs.sum() / token_count

    total = torch.zeros((), device=policy.ranks.device)
    for pack in policy.pack([example.token_ids[:-1] for example in batch]):
        loss = policy(pack, pack.nodes(predicts), partial(loss_of, pack.members))
        loss.backward()
        total += loss.detach()
    return policy.ranks.sum(total).item()
