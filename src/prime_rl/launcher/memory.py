"""The memory plan: what a run will hold on each device, the settings that follow from that, and whether it fits."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from prime_rl.configs.inference import CPU_KV_CACHE_BYTES, InferenceConfig
from prime_rl.configs.spec import Spec
from prime_rl.configs.trainer import MICRO_BATCH_STRETCH, MICRO_BATCH_TOKENS, OptimizationConfig
from prime_rl.errors import UserError
from prime_rl.launcher.placement import DTYPE_BYTES, GIB, Placement
from prime_rl.models.gpus import Device, fullest
from prime_rl.models.local import resolve_dtype
from prime_rl.models.sizes import ModelSizes
from prime_rl.transport.weights import MAX_CHAIN_SIZE

USABLE = 0.95  # of a GPU. The rest is for fragmentation, and for what the plan misses
GPU_RUNTIME, CPU_RUNTIME = 3 * GIB // 2, 3 * GIB // 4  # of a process: its context, kernels, and the head's tiles
GPU_MICRO_BATCH_TOKENS = (8192, 4096, MICRO_BATCH_TOKENS)
SERVED_TOKENS, SERVED_SEQUENCES = 8192, 256  # in one of vLLM's steps
FEW_SEQUENCES = 16  # the trainer gives up speed rather than leave the server fewer
CACHE = "KV cache"

Parts = dict[str, int]  # bytes


@dataclass(frozen=True)
class Job:
    """All that decides how much memory a run takes."""

    sizes: ModelSizes
    dtype_bytes: int
    seq_len: int
    device: Device  # each GPU, or the host
    on_cpu: bool = False
    is_shared: bool = False
    take_turns: bool | None = None  # None where the command has no turns
    training: OptimizationConfig | None = None
    ranks: int = 1
    nodes: int = 1  # that the ranks are on
    saves_checkpoints: bool = False
    sends_deltas: bool = False
    lora_rank: int = 0
    frozen: Sequence[ModelSizes] = ()  # teachers and the reference
    tensor_parallel: int = 0  # 0 if nothing is served
    cache_bytes: int | None = None
    sequences: int = SERVED_SEQUENCES  # that a server would sample at once, given the room

    @classmethod
    def of(
        cls, spec: Spec, sizes: ModelSizes, frozen: Sequence[ModelSizes], placement: Placement, device: Device
    ) -> "Job":
        """Of the GPUs alone, if there are any."""
        on_cpu, own = placement.on_cpu, spec.orchestrator
        trains = spec.runs_here("trainer") and (on_cpu or placement.train_gpus)
        serves = spec.num_servers and (on_cpu or any(placement.server_gpus))
        nodes, sent = spec.slurm.num_train_nodes if spec.slurm else 1, spec.weight_broadcast
        return cls(
            sizes,
            DTYPE_BYTES[resolve_dtype(spec.model, on_cpu=on_cpu)],
            spec.seq_len,
            device,
            on_cpu,
            is_shared=placement.shared or on_cpu,
            take_turns=spec.takes_turns if spec.command == "rl" else None,
            training=(spec.sft or spec.trainer) if trains else None,
            ranks=max(1, len(placement.train_gpus)) * nodes,
            nodes=nodes,
            saves_checkpoints=spec.ckpt is not None,
            sends_deltas=bool(spec.trainer and not spec.lora and sent.max_delta_share and sent.type == "filesystem"),
            lora_rank=spec.lora.rank if spec.lora else 0,
            frozen=frozen,
            tensor_parallel=placement.tensor_parallel(spec) if serves else 0,
            cache_bytes=(spec.inference or InferenceConfig()).kv_cache_bytes
            or (CPU_KV_CACHE_BYTES if on_cpu else None),
            sequences=min(own.concurrency.max_inflight, own.batch_size) if own else SERVED_SEQUENCES,
        )

    @property
    def capacity(self) -> int:
        return self.device.free_bytes

    @property
    def runtime(self) -> int:
        return CPU_RUNTIME if self.on_cpu else GPU_RUNTIME

    @property
    def trained(self) -> int:
        return self.sizes.adapter(self.lora_rank) if self.lora_rank else self.sizes.parameters

    @property
    def sequence_bytes(self) -> int:
        return self.sizes.cache_bytes(self.seq_len, self.dtype_bytes) // self.tensor_parallel

    def with_training(self, **keys: Any) -> "Job":
        return replace(self, training=self.training and self.training.model_copy(update=keys))


def trainer_parts(job: Job) -> Parts:
    """On one of its devices, at the peak."""
    if not (config := job.training):
        return {}
    sizes, width, ranks = job.sizes, job.dtype_bytes, job.ranks
    held = sum(each.parameters for each in (*job.frozen, *[sizes] * bool(job.lora_rank)))
    copy = width * job.trained if ranks == 1 and width < 4 else 0
    # A sharded model gathers its embedding and head, and two layers at a time. Their gradients are whole at first.
    gathered = (sizes.table * (2 - sizes.is_tied) + 2 * sizes.largest_layer) * (ranks > 1)
    is_offloaded = config.offload_optimizer and ranks == 1 and not job.on_cpu
    moments = 4 * config.optim.moments * (min(job.trained, sizes.table) if is_offloaded else job.trained // ranks)
    tokens = max(config.micro_batch_tokens or 0, int((config.micro_batch_stretch or 1) * job.seq_len))
    kept = sizes.kept_bytes(width)
    waiting = len(kept) * width * sizes.width + max(kept) if config.activation_checkpointing else sum(kept)
    return {
        "weights": (4 * job.trained + width * held) // ranks + copy + width * gathered,
        "gradients": 4 * job.trained // ranks + (0 if job.lora_rank else (width + 4) * gathered),
        "optimiser": moments,
        "activations": tokens * (waiting + max(kept)),  # the backward pass works on one layer at a time
        "runtime": job.runtime,
    }


def host_parts(job: Job) -> Parts:
    """What the trainer holds on each of its hosts, besides `trainer_parts`."""
    if not (config := job.training):
        return {}
    is_offloaded, share = config.offload_optimizer and job.ranks == 1 and not job.on_cpu, job.trained // job.nodes
    parts = {
        "optimiser": is_offloaded * 4 * config.optim.moments * share,
        "last broadcast": job.sends_deltas * job.dtype_bytes * share,
        "checkpoint's copy": job.saves_checkpoints * 4 * (1 + config.optim.moments) * share,
    }
    return {name: size for name, size in parts.items() if size}


def server_parts(job: Job, cache_bytes: int) -> Parts:
    if not job.tensor_parallel:
        return {}
    sizes, copies = job.sizes, 2 if job.on_cpu else 1
    logits = 4 * 4 * min(job.sequences, SERVED_SEQUENCES) * sizes.vocab_size
    return {
        "weights": copies * job.dtype_bytes * sizes.parameters // job.tensor_parallel,
        "activations": SERVED_TOKENS * job.dtype_bytes * max(part.kept for part in sizes.parts) // job.tensor_parallel
        + logits,
        CACHE: cache_bytes,
        "runtime": 2 * job.runtime if job.on_cpu else job.runtime,
    }


@dataclass(frozen=True)
class MemoryPlan:
    job: Job  # with every key of its training set
    trainer: Parts
    server: Parts

    @classmethod
    def of(cls, job: Job) -> "MemoryPlan":
        """The fastest settings that leave the server a fair cache, or else the leanest."""
        plans = [cls._with_cache(each) for each in _from_fastest(job)]
        fair = min(job.sequences, FEW_SEQUENCES) if job.is_shared and job.tensor_parallel and not job.cache_bytes else 0
        return next((plan for plan in plans if plan.fits and plan.sequences >= fair), plans[-1])

    @classmethod
    def _with_cache(cls, job: Job) -> "MemoryPlan":
        bare = cls(job, trainer_parts(job), server_parts(job, 0))
        if not job.tensor_parallel:
            return bare
        room = int(USABLE * job.capacity) - bare.serving_bytes
        cache = min(room, job.sequences * job.sequence_bytes) if job.is_shared else room
        least = job.sequence_bytes * 11 // 10  # vLLM fills whole blocks, and keeps one for itself
        return replace(bare, server=server_parts(job, job.cache_bytes or max(cache, least)))

    @property
    def sequences(self) -> int:
        """Of `seq_len` tokens each, that one server's cache holds."""
        return self.server[CACHE] // self.job.sequence_bytes if self.server else 0

    @property
    def serving_bytes(self) -> int:
        """On a server's device while it samples."""
        idle = self.trainer.get("activations", 0) * bool(self.job.take_turns)
        return sum(self.server.values()) + (sum(self.trainer.values()) - idle) * self.job.is_shared

    @property
    def training_bytes(self) -> int:
        beside = self.server.get("runtime", 0) if self.job.take_turns else sum(self.server.values())
        return sum(self.trainer.values()) + beside * self.job.is_shared

    @property
    def peak_bytes(self) -> int:
        return max(self.serving_bytes, self.training_bytes)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= USABLE * self.job.capacity and (not self.server or self.sequences > 0)

    def require_fit(self) -> None:
        if self.fits or self.job.on_cpu:  # a host can swap, so only `require_memory` refuses there
            return
        changes = [change for change, job in _changes(self.job) if MemoryPlan.of(job).fits]
        advice = "".join(f"\n- {change}" for change in changes) or " a smaller model."
        problem = f"needs about {self.peak_bytes / GIB:.0f} GiB on a GPU that has {self.job.capacity / GIB:.0f} GiB"
        if self.server and not self.sequences:
            problem = f"needs a KV cache of at least {self.job.sequence_bytes} bytes, for one sequence of `seq_len`"
        raise UserError(f"This run {problem}.\n{self}\nIt would fit with{':' * bool(changes)}{advice}")

    def settle(self, spec: Spec) -> Spec:
        """The spec, with the plan's values for the keys that were unset."""
        if self.settings:
            own = spec.sft or spec.trainer
            spec = spec.replace(**{"sft" if spec.sft else "trainer": own and own.model_copy(update=self.settings)})
        if spec.inference and self.server and self.job.is_shared:
            spec = spec.replace(inference=_sharing(spec.inference, self.job, self.server[CACHE]))
        return spec

    def as_json(self, disk_bytes: int) -> bytes:
        def in_gib(parts: Parts) -> dict[str, float]:
            return {name: round(size / GIB, 2) for name, size in parts.items()}

        totals = {"trainer_gib": sum(self.trainer.values()), "server_gib": sum(self.server.values())}
        totals |= {"host_gib": sum((host := host_parts(self.job)).values())}
        totals |= {"peak_gib": self.peak_bytes, "capacity_gib": self.job.capacity, "disk_gib": disk_bytes}
        parts = {"trainer": in_gib(self.trainer), "server": in_gib(self.server), "host": in_gib(host)}
        figures = {"fits": self.fits, **in_gib(totals), **parts, "sequences": self.sequences, "settings": self.settings}
        return json.dumps({"format_version": 1, **figures}, indent=2).encode()

    @property
    def settings(self) -> dict[str, Any]:
        keys = {"micro_batch_tokens", "micro_batch_stretch", "activation_checkpointing"}
        return self.job.training.model_dump(include=keys) if self.job.training else {}

    def __str__(self) -> str:
        job, lines = self.job, []
        for name, parts, total in (
            ("Trainer", self.trainer, self.training_bytes),
            ("Server", self.server, self.serving_bytes),
        ):
            if parts:
                lines.append(f"  {name}: {_summed(parts)}. Headroom: {(job.capacity - total) / GIB:.1f}")
        if host := host_parts(job):
            lines.append(f"  In the memory of the trainer's host, besides: {_summed(host)}")
        if self.server:
            lines.append(
                f"  The cache holds {self.sequences} sequences of {job.seq_len} tokens, and more of shorter ones."
            )
        if self.settings:
            lines.append("  With " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in self.settings.items()))
        place = "on this machine" if job.on_cpu else "on each GPU"
        sharing = ", which they take turns with" if job.take_turns else ", which they share"
        sharing *= bool(job.is_shared and self.trainer and self.server)
        return "\n".join([f"Memory in GiB, out of {job.capacity / GIB:.1f} {place}{sharing}:", *lines])


def _summed(parts: Parts) -> str:
    return (
        " + ".join(f"{part} {size / GIB:.1f}" for part, size in parts.items()) + f" = {sum(parts.values()) / GIB:.1f}"
    )


def _from_fastest(job: Job) -> Iterator[Job]:
    """The job with each choice of its unset keys. On a CPU they stay at their usual values."""
    if not (config := job.training):
        yield job
        return
    choices: dict[str, Sequence[Any]] = {
        "activation_checkpointing": (False,) if job.on_cpu else (False, True),
        "micro_batch_stretch": (MICRO_BATCH_STRETCH,) if job.on_cpu else (MICRO_BATCH_STRETCH, 1.0),
        "micro_batch_tokens": (MICRO_BATCH_TOKENS,) if job.on_cpu else GPU_MICRO_BATCH_TOKENS,
    }
    unset = {key: values for key, values in choices.items() if getattr(config, key) is None}
    for values in product(*unset.values()):
        yield job.with_training(**dict(zip(unset, values, strict=True)))


def _changes(job: Job) -> Iterator[tuple[str, Job]]:
    """Each comes on top of the leanest settings, and of a cache that the plan sizes."""
    job = replace(job, cache_bytes=None).with_training(
        activation_checkpointing=True, micro_batch_stretch=1.0, micro_batch_tokens=MICRO_BATCH_TOKENS
    )
    if MemoryPlan.of(job).fits:
        yield "`kv_cache_bytes`, `micro_batch_tokens`, `micro_batch_stretch` and `activation_checkpointing` unset", job
        return

    def first_that_fits(change: str, values: Sequence[int], changed: Callable[[int], Job]) -> list[tuple[str, Job]]:
        return [(f"`{change} = {each}`", changed(each)) for each in values if MemoryPlan.of(changed(each)).fits][:1]

    offloaded, turns = (
        job.with_training(offload_optimizer=True),
        job if job.take_turns is None else replace(job, take_turns=True),
    )
    yield "`offload_optimizer = true`", offloaded
    yield "`deployment.take_turns = true`", turns
    if turns is not job and not (MemoryPlan.of(offloaded).fits or MemoryPlan.of(turns).fits):
        yield "`offload_optimizer = true` and `deployment.take_turns = true`", replace(offloaded, take_turns=True)
    yield "LoRA", replace(job, lora_rank=job.lora_rank or 16)
    apart = replace(job, is_shared=False, take_turns=False)
    more = [2**power for power in range(10)]
    if job.training:
        counts = [each for each in more if each >= job.ranks + (not job.is_shared)]
        for change, changed in first_that_fits(
            "deployment.num_train_gpus", counts, lambda each: replace(apart, ranks=each)
        ):
            yield (
                change + ", and a GPU of its own for the server" * bool(job.is_shared and job.tensor_parallel),
                changed,
            )
    if job.tensor_parallel:
        yield from first_that_fits(
            "deployment.tensor_parallel", more[1:4], lambda each: replace(job, tensor_parallel=each)
        )
    yield from first_that_fits("seq_len", [job.seq_len // 2, job.seq_len // 4], lambda each: replace(job, seq_len=each))


def disk_bytes(spec: Spec, job: Job) -> int:
    """Of the checkpoints, the broadcasts and the final weights, at the most."""
    if not job.training:
        return 0
    ckpt, checkpoints = spec.ckpt, 0
    if ckpt:
        by_steps = -(-spec.max_steps // (ckpt.interval or spec.max_steps))
        forever = spec.max_steps // ckpt.keep_interval if ckpt.keep_interval else 0
        checkpoints = min(by_steps + 2, ckpt.keep_last + 1 + forever) if ckpt.keep_last else by_steps + 2
    broadcasts = (spec.keep_broadcasts + 1) * bool(spec.orchestrator and spec.weight_broadcast.type != "nccl")
    broadcasts += MAX_CHAIN_SIZE * job.sends_deltas
    return job.trained * (checkpoints * 4 * (1 + job.training.optim.moments) + broadcasts * job.dtype_bytes + 4)


def sharing_with_a_trainer(config: InferenceConfig, model: Path, gpus: list[str]) -> InferenceConfig:
    """For a server that can't know what it shares its GPUs with.

    Its cache takes a third of what its weights and those of a trainer with AdamW would leave.
    """
    if not (sizes := ModelSizes.of(model)) or not (device := fullest(gpus)):
        return without_a_plan(config)
    job = Job(sizes, DTYPE_BYTES["bfloat16"], 0, device, tensor_parallel=len(gpus))
    left = min(device.total_bytes - 18 * sizes.parameters, job.capacity) - sum(server_parts(job, 0).values())
    return _sharing(config, job, config.kv_cache_bytes or max(left // 3, job.capacity // 16))


def without_a_plan(config: InferenceConfig) -> InferenceConfig:
    """For a shared GPU whose memory is unknown, or a model whose sizes are."""
    return config.sharing(4 * GIB, 0.3, SERVED_SEQUENCES)


def _sharing(config: InferenceConfig, job: Job, cache_bytes: int) -> InferenceConfig:
    """vLLM refuses to run more of a hybrid's sequences than its cache has recurrent states for."""
    states = cache_bytes * job.tensor_parallel // max(1, job.sizes.cache_bytes(0, job.dtype_bytes))
    fraction = sum(server_parts(job, cache_bytes).values()) / job.device.total_bytes
    return config.sharing(cache_bytes, fraction, max(1, min(SERVED_SEQUENCES, states)))
