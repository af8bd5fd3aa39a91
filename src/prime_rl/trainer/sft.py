"""A step of supervised fine-tuning, and the loss on validation data."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prime_rl.configs.lora import LoRAConfig
from prime_rl.configs.sft import DemonstrationsConfig, FineTuneConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.data.messages import Message
from prime_rl.models.folder import require_positions
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.trainer.conversations import Turns
from prime_rl.trainer.examples import Example, ExampleStream, fake_examples
from prime_rl.trainer.export import save_model, use_end_tokens
from prime_rl.trainer.metrics import performance
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.policy import Logits, Policy
from prime_rl.trainer.ranks import join_ranks
from prime_rl.trainer.replay import full_scores

logger = logging.getLogger(__name__)

Conversations = Iterator[list[Message]]


def fine_tune(
    config: FineTuneConfig,
    model: ModelConfig,
    conversations: Conversations,
    output: Path,
    *,
    seq_len: int,
    seed: int,
    on_step: Callable[[int, dict[str, float]], None],
    lora: LoRAConfig | None = None,
    compile: bool = False,
) -> None:
    """Train with no run folder, and write the model to `output`, or with `lora` only its adapter.

    Under torchrun, every rank must be given the same conversations, and only rank 0 calls `on_step`.
    """
    torch.manual_seed(seed)
    seq_len = config.data.seq_len or seq_len
    with join_ranks() as ranks:
        require_positions(model.name, seq_len)
        policy = Policy(model, config, seq_len, ranks, lora, compile)
        tuning = FineTuning(config, model, policy, conversations, seq_len, seed)
        for step in range(1, config.max_steps + 1):
            metrics = tuning.step(step)
            if ranks.first:
                on_step(step, metrics)
        if too_long := tuning.examples.too_long:
            logger.warning("Left out %d conversations longer than seq_len = %d.", too_long, seq_len)
        save_model(policy, tuning.tokenizer, output)


class FineTuning:
    def __init__(
        self,
        config: FineTuneConfig,
        model: ModelConfig,
        policy: Policy,
        conversations: Conversations,
        seq_len: int,
        seed: int,
    ) -> None:
        self.config, self.policy, self.seq_len, self.seed = config, policy, seq_len, seed
        self.tokenizer = load_tokenizer(model)
        self.examples = self.stream(config.data, conversations)
        self.optimizer = Optimizer(policy, config, config.max_steps)

    def stream(self, data: DemonstrationsConfig, conversations: Conversations) -> ExampleStream:
        seq_len, packs = data.seq_len or self.seq_len, bool(data.batch_size or self.config.data.batch_size)
        if data.type == "fake":
            fake = partial(fake_examples, data, seq_len + packs, self.policy.vocab_size, data.seed_or(self.seed))
            return ExampleStream(count(), fake, seq_len, truncates=packs)
        turns = Turns(self.tokenizer, self.config.renderer, data.loss_mask)
        use_end_tokens(self.policy.model, turns.end_token_ids)
        return ExampleStream(conversations, turns.of, seq_len, truncates=packs)

    def step(self, step: int, after_pass: Callable[[], None] = lambda: None) -> dict[str, float]:
        started, ranks, data, examples = time.perf_counter(), self.policy.ranks, self.config.data, self.examples
        if data.batch_size:
            batch = examples.fill(data.batch_size // data.micro_batch_size, data.micro_batch_size * self.seq_len)
        else:
            assert self.config.batch_size is not None
            batch = examples.take(self.config.batch_size)
        # An adapter's dropout then follows from the step, on any device, and a resume needs no generator's state.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step, ranks.rank]).generate_state(1)[0]))
        loss = _forward_backward(self.policy, batch, after_pass)
        metrics = {"loss/mean": loss, **self.optimizer.step(step, loss)}
        metrics |= {f"data/{name}": value for name, value in examples.position.items()}
        tokens = sum(len(example.token_ids) for example in batch)
        return metrics | performance(tokens, time.perf_counter() - started, ranks.device)


def validation_loss(policy: Policy, examples: list[Example], after_pass: Callable[[], None]) -> float:
    with policy.evaluating():
        return _forward_backward(policy, examples, after_pass)


def _forward_backward(policy: Policy, batch: list[Example], after_pass: Callable[[], None] = lambda: None) -> float:
    """The mean cross-entropy over the tokens that the batch learns. Unless gradients are off, add its gradient."""
    predicts, targets = [example.predicts for example in batch], [example.targets for example in batch]
    token_count = sum(map(len, targets))

    def loss_of(members: list[int], logits: Logits) -> Tensor:
        tokens = torch.from_numpy(np.concatenate([targets[member] for member in members]))
        logprobs, _ = full_scores(logits.hidden, logits.weight, tokens.to(logits.hidden.device), 1 / logits.scale)
        return -logprobs.sum() / token_count

    total = torch.zeros((), device=policy.ranks.device)
    for pack in policy.pack([example.token_ids[:-1] for example in batch]):
        loss = policy(pack, pack.nodes(predicts), partial(loss_of, pack.members))
        if torch.is_grad_enabled():
            loss.backward()
        total += loss.detach()
        after_pass()
    return policy.ranks.sum(total).item()
