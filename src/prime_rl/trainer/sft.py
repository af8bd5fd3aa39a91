"""The fine-tuning loop: with validation, and weights for the evals."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

import torch

from prime_rl.configs.commands import SFTConfig
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.configs.trainer import OptimizationConfig
from prime_rl.errors import UserError
from prime_rl.run.folder import prune_steps
from prime_rl.run.run import Run
from prime_rl.tasks.messages import Message
from prime_rl.trainer.demonstrations import Demonstration, ExampleStream, Turns, fake_examples
from prime_rl.trainer.loop import RunLoop, open_trainer, run_loop
from prime_rl.trainer.metrics import performance
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.trainer.state.export import use_end_tokens
from prime_rl.trainer.trainer import Trainer

Conversations = Iterator[list[Message]]


def run_fine_tuning(
    config: SFTConfig,
    run: Run,
    conversations: Conversations,
    val_conversations: Conversations | None = None,
    eval_steps: Sequence[int] = (),
) -> None:
    """`conversations` start at their beginning on a resume too. `eval_steps` are those that the servers will score."""
    settings = {key: getattr(config, key) for key in OptimizationConfig.model_fields}
    settings |= {"lora": config.model.lora, "compile": config.model.compile, "enable_router_replay": False}
    with open_trainer(run, seq_len=config.longest, loss="cross_entropy", **settings) as trainer:
        examples = _examples(trainer, config, config.data, conversations, run.seed)
        validation = _Validation(trainer, config, val_conversations or iter(()), run)
        with run_loop(trainer, run) as loop:
            if run.start_step:
                examples.seek(loop.data_position)
                _offer_for_eval(loop, eval_steps)
            for step in loop.steps():
                metrics = {}
                if step == 1:  # a mistake in the evals shows before the training, and a resume never owes this one
                    metrics = validation.metrics("val/initial")
                    _await_eval(loop, eval_steps, 0)
                started = time.perf_counter()
                batch = _next_batch(examples, config)
                metrics |= trainer.forward_backward(batch) | trainer.optim_step()
                loop.data_position, tokens = examples.position, sum(len(example.token_ids) for example in batch)
                metrics |= {f"data/{name}": value for name, value in examples.position.items()}
                metrics |= performance(tokens, time.perf_counter() - started, trainer.ranks.device)
                try:
                    metrics |= validation.metrics("val")
                finally:  # the step will be checkpointed even if that was cut short, so it needs its report
                    loop.report(metrics)
                _offer_for_eval(loop, eval_steps)


def _examples(
    trainer: Trainer, config: SFTConfig, data: DemonstrationsConfig, conversations: Conversations, seed: int
) -> ExampleStream:
    seq_len, packs = data.seq_len or config.train_seq_len, bool(data.batch_size or config.data.batch_size)
    if data.type == "fake":
        fake = partial(fake_examples, data, seq_len + packs, trainer.policy.vocab_size, data.seed_or(seed))
        return ExampleStream(count(), fake, seq_len, truncates=packs)
    turns = Turns(trainer.tokenizer, config.renderer, data.loss_mask)
    use_end_tokens(trainer.policy.model, turns.end_token_ids)
    return ExampleStream(conversations, turns.of, seq_len, truncates=packs)


def _next_batch(examples: ExampleStream, config: SFTConfig) -> list[Demonstration]:
    data = config.data
    if data.batch_size:
        return examples.fill(data.batch_size // data.micro_batch_size, data.micro_batch_size * config.train_seq_len)
    assert config.batch_size is not None
    return examples.take(config.batch_size)


class _Validation:
    """The mean cross-entropy over all of `val.data`."""

    def __init__(self, trainer: Trainer, config: SFTConfig, conversations: Conversations, run: Run) -> None:
        self.trainer, self.config, self.max_steps = trainer, config.val, run.max_steps
        if config.val is None:
            return
        stream = _examples(trainer, config, config.val.data, conversations, run.seed)
        self.examples = stream.rest()
        self.counts = {f"val/{name}": value for name, value in stream.position.items()}
        if not self.examples:
            too_long = f"is longer than `seq_len` = {stream.seq_len}"
            cause = too_long if stream.too_long else "lacks what `loss_mask` names"
            raise UserError(f"Every conversation of `val.data` {cause}.")

    def metrics(self, prefix: str) -> dict[str, float]:
        """Validate the weights as they are now, if that is due."""
        if not (self.config and self.config.due(self.trainer.step, self.max_steps)):
            return {}
        started = time.perf_counter()
        loss = -torch.cat(self.trainer.forward(self.examples)).double().mean().item()
        return {f"{prefix}/loss": loss, f"time/{prefix}": time.perf_counter() - started, **self.counts}


def _offer_for_eval(loop: RunLoop, eval_steps: Sequence[int]) -> None:
    """Training goes on during an eval, but waits for it at the next, so that two versions at most are on disk."""
    if (step := loop.trainer.step) not in eval_steps:
        return
    previous = max((each for each in eval_steps if each < step), default=0)
    _await_eval(loop, eval_steps, previous)
    if loop.ranks.first:
        prune_steps(loop.run.folder.broadcasts, previous - 1)
    broadcast(loop.trainer.policy, loop.run.folder.broadcast(step))


def _await_eval(loop: RunLoop, eval_steps: Sequence[int], step: int) -> None:
    if step in eval_steps:
        with loop.ranks.together():
            loop.wait_for(loop.run.folder.report(step, "eval"), f"the eval of step {step}")
        loop.stop.check()
