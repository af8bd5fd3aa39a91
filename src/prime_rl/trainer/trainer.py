"""The Trainer: a model, its gradient and its optimiser, with no run folder. `rl` and `sft` are loops around it."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.loading import validated
from prime_rl.configs.loss import CrossEntropyConfig, LossConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import LossMaskConfig
from prime_rl.configs.shared import MAX_DELTA_SHARE, ModelConfig
from prime_rl.configs.trainer import LoRAConfig, TrainerConfig
from prime_rl.errors import UserError
from prime_rl.models.folder import max_positions, require_positions, require_unquantised
from prime_rl.models.gpus import require_usable_gpus
from prime_rl.models.local import local_model, resolve_dtype
from prime_rl.models.tokenizer import Tokenizer, load_tokenizer
from prime_rl.rollouts.batch import Batch, Shard
from prime_rl.run.checkpoints import INFO_FILE
from prime_rl.trainer.batch import Items, check_rollouts, check_signals
from prime_rl.trainer.custom_loss import CustomLoss, LossFunction, try_centering
from prime_rl.trainer.demonstrations import Turns
from prime_rl.trainer.model.frozen import FrozenModels
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.optimizer import Optimizer
from prime_rl.trainer.ranks import join_ranks
from prime_rl.trainer.state.broadcaster import Broadcaster
from prime_rl.trainer.state.checkpoint import load_checkpoint, save_checkpoint
from prime_rl.trainer.state.export import save_model_into, use_end_tokens
from prime_rl.trainer.step import ForwardBackward
from prime_rl.transport.weights import CHECKSUMS_FILE

logger = logging.getLogger(__name__)

AnyLoss = str | Mapping[str, Any] | LossConfig | LossFunction

RUN_KEYS = {"env_vars", "keep_batches", "batches_from", "epochs", "mini_batches"}  # of `[trainer]`, for a run's loop
STATE_FOLDER = "checkpoint"  # inside the folder of `save_state`, so that a model can lie beside it


@dataclass(frozen=True)
class _Accumulated:
    """What the gradient since the last optimiser step is the mean over."""

    count: int = 0  # of sampled tokens, or of episodes
    by_sequence: bool = False
    loss: float = 0.0


class Trainer:
    """Trains `model`, a folder or a hub id. Further keywords are the keys of `[trainer]`, with dicts for tables.

    Under torchrun the model is sharded, and every rank must make the same calls with the same arguments.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        dtype: str = "auto",
        lora: Mapping[str, Any] | LoRAConfig | None = None,
        compile: bool = False,
        seq_len: int | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        renderer: Mapping[str, Any] | RendererConfig | None = None,
        trust_remote_code: bool = False,
        device: str | None = None,
        algos: Mapping[str, AlgoConfig] | None = None,
        **settings: Any,
    ) -> None:
        if idle := sorted(RUN_KEYS & settings.keys()):
            raise UserError(f"{idle[0]}: this key is for the `rl` command, and a Trainer has no run folder or loop.")
        self._loss = _read_loss(settings.pop("loss", {}))  # it may be a function, so `config.loss` is not used
        self.config = validated(TrainerConfig, {**settings, "model": {"compile": compile}})
        for name, value in {"seq_len": seq_len, "max_steps": max_steps}.items():
            if value is not None and not (isinstance(value, Integral) and value > 0):
                raise UserError(f"`{name}` must be a whole number above 0, and is {value!r}.")
        if max_steps is None and self.config.scheduler.type != "constant":
            raise UserError(f"A {self.config.scheduler.type} schedule needs `max_steps`, to know where it ends.")
        self._lora = None if lora is None else validated(LoRAConfig, lora, "lora")
        self._renderer, self._seed = validated(RendererConfig, renderer or {}, "renderer"), seed

        if device != "cpu":
            require_usable_gpus()
        self.ranks = replace(join_ranks(), device=torch.device(device)) if device else join_ranks()
        source = validated(ModelConfig, {"name": str(model), "dtype": dtype, "trust_remote_code": trust_remote_code})
        dtype = resolve_dtype(source, on_cpu=self.ranks.device.type == "cpu")
        source = source.model_copy(update={"dtype": dtype})
        self.source = source.model_copy(update={"name": str(local_model(source, seed))})
        self.seq_len = seq_len or max_positions(Path(self.source.name)) or sys.maxsize
        require_positions(self.source.name, self.seq_len)
        require_unquantised(Path(self.source.name))
        with _seeded(seed, torch.device("cpu")):  # every rank draws the same adapter
            self.policy = Policy(self.source, self.config, self.seq_len, self.ranks, self._lora)
            self.frozen = FrozenModels(self.policy, self.source, self.seq_len, algos or {})
            if self._loss[0].needs_reference:
                self.frozen.load_reference()
        self.optimizer = Optimizer(self.policy, self.config, max_steps or sys.maxsize)
        self.broadcaster = Broadcaster(self.policy)
        self.after_micro_batch: Callable[[], None] = lambda: None  # where a run's loop may stop a long step
        self._accumulated = _Accumulated()

    @property
    def step(self) -> int:
        """The number of optimiser steps so far."""
        return self.optimizer.steps

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.source)

    def forward_backward(
        self, rollouts: Sequence[Any] | Batch, advantages: Sequence[Any] | None = None, loss: AnyLoss | None = None
    ) -> dict[str, float]:
        """Add these rollouts or conversations to the gradient of the next step, and return their metrics.

        `advantages` has, for each, a number or one for each sampled token; stored rollouts may keep their own. `loss`
        is a name, a dict of `[trainer.loss]` or a function of `LossInputs`. The gradient is always that of the mean
        loss over all that was given since the last step.
        """
        config, function = self._loss if loss is None else _read_loss(loss)
        if isinstance(rollouts, Batch) and advantages is None and config.type != "cross_entropy":
            batch = Shard.of(rollouts, self.ranks.rank, self.ranks.world_size)
        else:
            batch = self._shard(_items_for_loss(self._items(rollouts), advantages, config))
        before = self._accumulated
        with self.ranks.together():
            check_signals(batch, config, self.frozen.algos)
            if batch.is_sampled and self._lora and self._lora.dropout:
                raise UserError(
                    "lora.dropout must be 0 for sampled rollouts, which have to be scored as they were drawn."
                )
            if before.count and before.by_sequence != config.averages_sequences:
                raise UserError(
                    "One step can't mix a mean over tokens with a mean over episodes. Set the loss's `average`."
                )
        computation = self._make_forward_backward(
            batch, config, CustomLoss(config, function) if config.type == "custom" else None
        )
        count = batch.total_episodes if config.averages_sequences else batch.total_sampled_tokens
        weight = count / (before.count + count)
        try:
            if before.count:
                gradients = [master.grad for master in self.policy.master_weights.values() if master.grad is not None]
                torch._foreach_mul_(gradients, 1 - weight)
            with self._torch_settings(), torch.enable_grad():
                metrics = computation.backward(weight, self.after_micro_batch)
        except BaseException:
            self.policy.reshard_head()
            self.zero_grad()
            if before.count:
                logger.warning(
                    "forward_backward failed midway, so the whole gradient since the last step is discarded."
                )
            raise
        self._accumulated = _Accumulated(
            before.count + count, config.averages_sequences, before.loss + metrics["loss/mean"]
        )
        return metrics

    def check(self, batch: Shard) -> None:
        """Refuse now a batch that `forward_backward` would refuse later."""
        with self.ranks.together():
            check_signals(batch, self._loss[0], self.frozen.algos)
        self._make_forward_backward(batch, self._loss[0])

    def optim_step(self, lr: float | None = None, *, ends_step: bool = True) -> dict[str, float]:
        """Apply the gradient and clear it, and return the optimiser's metrics. `lr` replaces the schedule's rate.

        Without `ends_step`, `step` and the schedule stay where they are, for a further update on the same batch.
        """
        if lr is not None and not (isinstance(lr, Real) and 0 <= lr < math.inf):
            raise UserError(f"`lr` must be a finite number of 0 or more, and is {lr!r}.")
        if not self._accumulated.count:
            raise UserError("There is no gradient to apply. Call `forward_backward` before each `optim_step`.")
        try:
            return self.optimizer.step(self._accumulated.loss, lr, ends_step)
        finally:
            self.zero_grad()

    def zero_grad(self) -> None:
        """Discard the gradient since the last step."""
        self.optimizer.zero_grad()
        self._accumulated = _Accumulated()

    def forward(self, rollouts: Sequence[Any] | Batch) -> list[Tensor]:
        """For each rollout or conversation, the logprobs of its sampled tokens, on the CPU and with no gradient."""
        items = self._items(rollouts)
        batch = self._shard(items)
        computation = self._make_forward_backward(batch, LossConfig())
        with self._torch_settings(), self.policy.evaluating():
            own = [logprobs.numpy().tobytes() for logprobs in computation.logprobs(self.after_micro_batch)]
        found = dict(pair for pairs in self.ranks.gather(list(zip(batch.places, own, strict=True))) for pair in pairs)
        joined = np.frombuffer(b"".join(found[place] for place in range(len(found))), np.float32)
        counts = [sum(len(rollout.logprobs) for rollout in item) for item in items.rollouts]
        return list(torch.from_numpy(joined.copy()).split(counts))

    def save_model(self, folder: str | Path) -> None:
        """Write the model as transformers saves it, in float32, or with LoRA the adapter as PEFT saves it."""
        save_model_into(self.policy, None if self.policy.lora else self.tokenizer, _path(folder))

    def save_weights(self, folder: str | Path, *, delta: bool = False) -> None:
        """Write a weight update for a server: the weights in `dtype`, or the adapter, with their checksums.

        With `delta` it may hold only what has changed since the last such call, whose folder must stay beside it.
        """
        folder = _path(folder)
        self._require_ours(folder, CHECKSUMS_FILE)
        self.broadcaster.publish(folder, max_share=MAX_DELTA_SHARE if delta else 0)

    def save_state(self, folder: str | Path) -> None:
        """Write all that the next step depends on: the weights, the optimiser's state and the step's number."""
        if self._accumulated.count:
            raise UserError("The state does not hold a gradient. Call `optim_step` or `zero_grad` before `save_state`.")
        self._require_ours(_path(folder) / STATE_FOLDER, INFO_FILE)
        save_checkpoint(self.optimizer, _path(folder) / STATE_FOLDER)

    def load_state(self, folder: str | Path) -> None:
        """Go on from the folder of `save_state`, or from one of a run's checkpoints."""
        folder = _path(folder)
        if not (saved := [path for path in (folder / STATE_FOLDER, folder) if (path / INFO_FILE).is_file()]):
            raise UserError(
                f"{folder} holds no saved state. It must be a folder of `save_state`, or a run's checkpoint."
            )
        with torch.random.fork_rng([]):  # a run's checkpoint also restores torch's generator, which is the script's
            load_checkpoint(self.optimizer, saved[0])
        self.zero_grad()

    def _items(self, given: Sequence[Any] | Batch) -> Items:
        rollouts = given.rollouts if isinstance(given, Batch) else given
        return Items.read(rollouts, lambda conversation: self._turns.of(conversation))

    @cached_property
    def _turns(self) -> Turns:
        turns = Turns(self.tokenizer, self._renderer, LossMaskConfig())
        use_end_tokens(self.policy.model, turns.end_token_ids)
        return turns

    def _shard(self, items: Items) -> Shard:
        if not (rollouts := items.flat()):
            raise UserError("None of these conversations has an answer to learn.")
        shard = Shard.of(Batch(self.step + 1, rollouts), self.ranks.rank, self.ranks.world_size)
        return replace(shard, is_sampled=items.is_sampled)

    def _make_forward_backward(
        self, batch: Shard, loss: LossConfig, custom: CustomLoss | None = None
    ) -> ForwardBackward:
        """Set up the passes over a shard, after refusing one that this model can't score."""
        routers, routes = self.policy.routers, None
        with self.ranks.together():
            check_rollouts(batch, self.policy.vocab_size, self.seq_len)
            has_routes = any("routed_experts" in rollout.fields for rollout in batch.whole)
            if routers and batch.is_sampled and (has_routes or self.config.enable_router_replay):
                routes = routers.read(batch)
        return ForwardBackward(self.policy, self.frozen, batch, routes, loss, custom, self.config.full_vocab_tokens)

    @contextmanager
    def _torch_settings(self) -> Iterator[None]:
        """Put torch's global settings as a step needs them, and give the script its own back afterwards."""
        with ExitStack() as stack:
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
            if self._lora and self._lora.dropout:  # it follows from the step, so a resume needs no generator's state
                entropy = [self._seed, self.step + 1, self.ranks.rank, self._accumulated.count]
                stack.enter_context(
                    _seeded(int(np.random.SeedSequence(entropy).generate_state(1)[0]), self.ranks.device)
                )
            yield

    def _require_ours(self, folder: Path, mark: str) -> None:
        """Refuse to replace a folder, unless it is empty or has the file that marks an earlier save of this kind."""
        with self.ranks.together():
            if folder.is_file() or (any(folder.glob("*")) and not (folder / mark).exists()):
                raise UserError(f"{folder} holds something else, so it stays as it is. Name a new or empty folder.")


def _items_for_loss(items: Items, advantages: Sequence[Any] | None, loss: LossConfig) -> Items:
    """The items with the advantages that the loss is to see."""
    if loss.type == "cross_entropy":
        if advantages is not None:
            raise UserError('"cross_entropy" takes no advantages. To weight each item, use loss="reinforce".')
        return items.as_demonstrations()
    if advantages is not None:
        items = items.with_advantages(advantages)
    elif not items.has_advantages:
        if loss.type != "custom":
            raise UserError(f'The loss "{loss.type}" needs `advantages`. To imitate these, use loss="cross_entropy".')
        return items.without_advantages()
    items.require_finite_advantages()
    return items


def _read_loss(loss: AnyLoss) -> tuple[LossConfig, LossFunction | None]:
    """The loss's settings, and its function if it came as one. In a dict, `function` may stand for `import_path`."""
    function: Any = None
    if not isinstance(loss, LossConfig):
        keys = dict(loss) if isinstance(loss, Mapping) else {"function": loss} if callable(loss) else {"type": loss}
        if (function := keys.pop("function", None)) is not None:
            keys = {"type": "custom", "import_path": getattr(function, "__name__", "function"), **keys}
        loss = validated(CrossEntropyConfig if keys.get("type") == "cross_entropy" else LossConfig, keys, "loss")
    try_centering(loss, function)
    return loss, function


def _path(folder: str | Path) -> Path:
    return Path(folder).expanduser().resolve()


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` within it alone."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
