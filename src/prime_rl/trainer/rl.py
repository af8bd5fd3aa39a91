"""The RL trainer's loop: take a batch, step, and publish the weights."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now
from prime_rl.rollouts.batch import Shard, read_shards
from prime_rl.run.folder import RunFolder, prune_broadcasts, prune_steps, steps_in
from prime_rl.run.run import Run
from prime_rl.trainer.loop import RunLoop, open_trainer, run_loop
from prime_rl.trainer.metrics import over_updates, performance
from prime_rl.trainer.state.export import use_end_tokens
from prime_rl.trainer.trainer import RUN_KEYS, Trainer
from prime_rl.transport.weights import WeightSender


def train(
    config: TrainerConfig,
    run: Run,
    send_weights: WeightSender | None = None,
    algos: Mapping[str, AlgoConfig] | None = None,
    end_token_ids: list[int] | None = None,
) -> None:
    """Train to `run.max_steps`. `algos` has each source's algorithm by its name; without it, none has a teacher.

    The final model names `end_token_ids` besides its own.
    """
    settings = {key: value for key, value in config if key not in {"model", *RUN_KEYS}} | dict(config.model)
    settings["enable_router_replay"] = bool(config.enable_router_replay)  # the launcher has decided it
    saved = RunFolder(config.batches_from.expanduser()) if config.batches_from else run.folder if run.solo else None
    with open_trainer(run, algos=algos, **settings) as trainer, run_loop(trainer, run) as loop:
        if run.broadcast.type == "nccl" and send_weights is None and trainer.ranks.first:
            raise UserError('`weight_broadcast.type = "nccl"` needs a server to send to. Use "filesystem".')
        if end_token_ids:
            use_end_tokens(trainer.policy.model, end_token_ids)
        if run.start_step:
            _publish(loop, send_weights)
        for step in loop.steps():
            started = time.perf_counter()
            mini_batches = _receive(loop, step, saved, config.mini_batches)
            received = time.perf_counter()
            metrics = _learn(trainer, mini_batches, config.epochs)
            loop.data_position, updated = mini_batches[0].data_position, time.perf_counter()
            try:
                metrics["weight_broadcast/bytes"] = _publish(loop, send_weights)
            finally:  # the step will be checkpointed even if that failed, so it needs its report
                finished = time.perf_counter()
                tokens = config.epochs * sum(rollout.tokens for each in mini_batches for rollout in each.whole)
                metrics["time/wait_for_batch"] = received - started
                metrics["time/broadcast_weights"] = finished - updated
                loop.report(metrics | performance(tokens, finished - started, trainer.ranks.device))
            with trainer.ranks.together():
                if trainer.ranks.first:
                    _prune(run, step, None if saved else config.keep_batches)


def _learn(trainer: Trainer, mini_batches: Sequence[Shard], epochs: int) -> dict[str, float]:
    """Take an optimiser step on each mini-batch, `epochs` times over."""
    for later in mini_batches[1:]:  # while the weights are still those of a whole step, which can be saved
        trainer.check(later)
    updates, metrics = [*mini_batches] * epochs, []
    for number, batch in enumerate(updates, 1):
        started = time.perf_counter()
        own = trainer.forward_backward(batch) | {"time/forward_backward": time.perf_counter() - started}
        metrics.append(own | trainer.optim_step(ends_step=number == len(updates)))
    return over_updates(metrics)


def _receive(loop: RunLoop, step: int, saved: RunFolder | None, mini_batches: int) -> list[Shard]:
    """This rank's shard of each mini-batch, from the orchestrator or else from those that a run has `saved`."""
    path, ranks = (saved or loop.run.folder).batch(step), loop.ranks
    with ranks.together():
        if saved is None:
            loop.wait_for(path, f"batch {step} from the orchestrator")
        elif not path.exists():
            steps = steps_in(saved.batches)
            held = f"only batches {steps[0]} to {steps[-1]}" if steps else "no batches"
            raise UserError(f"The trainer needs batch {step}, and {saved.batches} has {held}.")
    loop.stop.check()
    with ranks.together():
        shards = read_shards(path, ranks.rank, ranks.world_size, mini_batches)
        if shards[0].step != step:
            raise UserError(f"{path} holds the batch of step {shards[0].step}.")
    return shards


def _publish(loop: RunLoop, sender: WeightSender | None) -> int:
    """Write the step's broadcast, and return its size. With NCCL the tensors go through `sender`."""
    run, step, send = loop.run, loop.trainer.step, None
    if sender and run.broadcast.type == "nccl":
        send = partial(sender, wait=partial(loop.wait_for, what=f"the server to take the weights of step {step}"))
    if run.takes_turns:  # the servers wake as soon as the weights appear
        torch.cuda.empty_cache()
    max_share = 0 if exists_now(run.folder.no_deltas) else run.broadcast.max_delta_share
    return loop.trainer.broadcaster.publish(run.folder.broadcast(step), send, max_share)


def _prune(run: Run, step: int, keep_batches: int | None) -> None:
    """Drop the weights that are too old to be served again, and the old batches if they are this run's to delete."""
    if run.folder.broadcast(step).exists():  # a sender that was stopped leaves none, and the old ones are all there is
        prune_broadcasts(run.folder.broadcasts, step - run.keep_broadcasts)
    if keep_batches is not None:
        prune_steps(run.folder.batches, step - keep_batches)
