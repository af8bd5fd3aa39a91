"""From a spec to the processes that will run it, refusing early whatever can't work on this machine."""

import os
import secrets
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from prime_rl.configs.inference import CACHE_SIZES, CPU_KV_CACHE_BYTES, DEFAULT_PORT, UPDATING_GPU_FRACTION
from prime_rl.configs.orchestrator import ConcurrencyConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.spec import Spec
from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now
from prime_rl.host import available_memory, core_count
from prime_rl.launcher.memory import Job, MemoryPlan
from prime_rl.launcher.placement import DTYPE_BYTES, Placement, place, require_memory
from prime_rl.launcher.processes import (
    ServerAddress,
    environment,
    on_nodes,
    part_process,
    remote_process,
    threads_each,
    trainer_grace_s,
    trainer_process,
)
from prime_rl.launcher.server_process import server_process
from prime_rl.launcher.slurm import Nodes, allocated_nodes
from prime_rl.launcher.supervisor import Process
from prime_rl.launcher.warm_start import is_still_to_do
from prime_rl.models.folder import require_positions, require_unquantised
from prime_rl.models.gpus import Device, freest_first, fullest, visible_gpus
from prime_rl.models.local import (
    config_folder,
    has_only_config,
    local_model,
    local_teacher,
    model_at_hand,
    parameter_count,
    resolve_dtype,
)
from prime_rl.models.sizes import ModelSizes
from prime_rl.run.folder import RunFolder, steps_in
from prime_rl.transport.wire import LOOPBACK, TOKEN_VARIABLE, hold_port, usable_port


@dataclass(frozen=True)
class Plan:
    model: Path  # before any warm start
    teachers: dict[str, Path]  # those that the trainer holds, by their names
    placement: Placement
    memory: MemoryPlan | None  # of the GPUs
    addresses: list[ServerAddress]
    token: dict[str, str]  # as an environment variable, if the user has set none


def place_processes(spec: Spec) -> Placement:
    apart, trains_here = bool(allocated_nodes(spec.slurm).infer), spec.runs_here("trainer")
    placement = place(
        spec.deployment, freest_first(visible_gpus()), num_servers=spec.num_servers, trains=trains_here, apart=apart
    )
    on_gpus = any(placement.server_gpus) and (placement.train_gpus or not trains_here)
    if spec.weight_broadcast.type == "nccl" and (placement.shared or not on_gpus):
        raise UserError('weight_broadcast.type = "nccl" needs GPUs of their own for both sides. Use "filesystem".')
    return placement


def plan(spec: Spec) -> Plan:
    """Place the processes, and fetch the models if this machine can run them."""
    nodes, placement = allocated_nodes(spec.slurm), place_processes(spec)
    token, addresses = _token(spec), _addresses(spec, nodes)
    if spec.trains:
        require_unquantised(config_folder(spec.model, spec.model_seed))
    if memory := None if placement.on_cpu else plan_memory(spec, placement):
        memory.require_fit()
    model = local_model(spec.model, spec.model_seed)
    require_positions(model, spec.seq_len)
    teachers = {name: local_teacher(name, spec.model, spec.revisions.get(name)) for name in spec.local_teachers}
    frozen = frozen_bytes(spec, model, teachers.values(), placement.on_cpu)
    _require_memory(spec, placement, parameter_count(model), frozen)
    return Plan(model, teachers, placement, memory, addresses, token)


def plan_ahead(spec: Spec, *, is_at_hand: bool) -> MemoryPlan | None:
    """For a run that doesn't start here and now. The hub is asked for a config.json only to plan for GPUs."""
    if (config := spec.deployment).gpu_memory_gib:
        is_unspecified = config.num_train_gpus is config.num_infer_gpus is None and not spec.slurm
        count = 1 if is_unspecified else (config.num_train_gpus or 1) + (config.num_infer_gpus or spec.num_servers)
        needs = {"trains": spec.runs_here("trainer"), "apart": bool(spec.slurm and spec.slurm.num_infer_nodes)}
        return plan_memory(spec, place(config, list(map(str, range(count))), num_servers=spec.num_servers, **needs))
    with suppress(UserError):  # the config may be meant for another machine, and the preflight has said so
        placement = place_processes(spec)
        if not spec.slurm and (not placement.on_cpu or is_at_hand or has_only_config(spec.model)):
            return plan_memory(spec, placement)
    return None


def plan_memory(spec: Spec, placement: Placement) -> MemoryPlan | None:
    """It needs only each model's config.json. None if that, or the GPUs, give too little to go by."""
    models = [spec.model, *(ModelConfig(name=name, revision=spec.revisions.get(name)) for name in spec.local_teachers)]
    own, *frozen = (ModelSizes.of(config_folder(model, spec.model_seed)) for model in models)
    device = (
        Device(available_memory(), 0) if placement.on_cpu else fullest(placement.gpus, spec.deployment.gpu_memory_gib)
    )
    if own is None or device is None or (spec.inference and spec.inference.vllm.get("quantization")):
        return None
    held = [*filter(None, frozen), *[own] * (spec.has_reference and not spec.lora)]
    job = Job.of(spec, own, held, placement, device)
    if spec.warm_start and job.training and not (placement.on_cpu or spec.start_step):
        first = replace(job, training=spec.warm_start, lora_rank=0, frozen=(), tensor_parallel=0, take_turns=None)
        model = model_at_hand(spec.model, spec.model_seed)
        if not (warm := MemoryPlan.of(first)).fits and (model is None or is_still_to_do(spec, model)):
            return warm
    return MemoryPlan.of(job)


def processes_of(spec: Spec, planned: Plan) -> list[Process]:
    """`spec` is final, as the processes will read it."""
    folder, deployment, nodes = RunFolder(spec.run_dir), spec.deployment, allocated_nodes(spec.slurm)
    placement, gpus, parameters = planned.placement, planned.placement.server_gpus, parameter_count(planned.model)
    together = placement.on_cpu and bool(gpus) and spec.runs_here("trainer") and not nodes.infer
    cores, grace_s = cores_each(spec, core_count(), together=together), trainer_grace_s(spec.stop_timeout_s, parameters)
    processes = [
        _server_process(spec, index, address, gpus[index % len(gpus)], cores)
        for index, address in enumerate(planned.addresses)
    ]
    if spec.runs_here("orchestrator"):
        processes.append(part_process("orchestrator", folder))
    elif spec.orchestrator:  # only the trainer reads the stop request, so there is no point in waiting for this one
        processes.append(remote_process("orchestrator", folder, 0))
    if spec.runs_here("trainer"):
        trainer = trainer_process(folder, deployment, placement.train_gpus, cores, nodes.train, grace_s)
        if spec.trainer and spec.trainer.epochs * spec.trainer.mini_batches > 1:
            # After a signal, torchrun would not wait for its ranks to finish their step.
            trainer = replace(trainer, takes_signals="torch.distributed.run" not in trainer.command)
        if spec.runs_here("orchestrator") and core_count() <= len(processes):
            # The server takes longest to start, so it keeps a core to itself: the trainer follows the orchestrator.
            trainer = replace(trainer, after=[folder.status("orchestrator"), folder.batch(spec.start_step + 1)])
        processes.append(trainer)
    elif spec.trains:
        processes.append(remote_process("trainer", folder, grace_s))
    elif any(spec.eval_steps):  # in the trainer's place, it broadcasts one checkpoint after the other
        processes.append(part_process("checkpoints", folder))
    return [replace(each, env={**each.env, **planned.token, **spec.env_vars[each.part]}) for each in processes]


def _server_process(spec: Spec, index: int, address: ServerAddress, gpus: Sequence[str], cores: int) -> Process:
    assert spec.inference is not None
    process = server_process(
        spec.inference.model_copy(update={"host": address.bind, "port": address.port}),
        spec.model,
        RunFolder(spec.run_dir).broadcasts,
        environment(gpus, threads_each(spec.deployment, max(spec.num_servers, len(gpus)), cores)),
        name=f"inference_{index}" if index else "inference",
        holder=address.holder,
    )
    if spec.takes_turns:
        process = replace(process, may_start=partial(_is_servers_turn, RunFolder(spec.run_dir), spec.start_step))
    return replace(process, command=on_nodes([address.node] if address.node else [], gpus, process.command))


def _is_servers_turn(folder: RunFolder, start_step: int) -> bool:
    """The trainer's lasts from a batch until the weights that it makes of it."""
    step = max(steps_in(folder.batches), default=0)
    return step <= start_step or exists_now(folder.broadcast(step))


def _require_memory(spec: Spec, placement: Placement, parameters: int, frozen: int) -> None:
    training = spec.sft or spec.trainer
    trains_on_cpu = spec.runs_here("trainer") and not placement.train_gpus
    cpu_servers = sum(not gpus for gpus in placement.server_gpus)
    require_memory(
        trained=parameters if trains_on_cpu else 0,
        frozen_bytes=frozen if trains_on_cpu else 0,
        lora_dtype=resolve_dtype(spec.model, on_cpu=placement.on_cpu) if spec.lora else None,
        moments=training.optim.moments if training else 0,
        served=parameters * cpu_servers,
        kv_cache_bytes=(spec.inference.kv_cache_bytes or CPU_KV_CACHE_BYTES) * cpu_servers if spec.inference else 0,
    )


def frozen_bytes(spec: Spec, model: Path, teachers: Iterable[Path], on_cpu: bool) -> int:
    """Of the teachers and the reference. A model with several of these roles is held once, as is a LoRA run's base."""
    folders = list({folder.resolve() for folder in teachers})
    if spec.lora:
        folders = [folder for folder in folders if spec.warm_start or folder != model.resolve()]
    elif spec.has_reference and (spec.warm_start or model.resolve() not in folders):
        folders.append(model)
    return DTYPE_BYTES[resolve_dtype(spec.model, on_cpu=on_cpu)] * sum(map(parameter_count, folders))


def cores_each(spec: Spec, cores: int, *, together: bool) -> int:
    """For the servers, and for the trainer. `together`: both compute on this machine's CPU.

    Threads meet after every operation, so one that has lost its core holds up the rest. Two sides that work at the
    same time are twice as fast on half the cores each as on all of them.
    """
    return cores // 2 if together and spec.orchestrator and spec.orchestrator.overlaps_training else cores


def vllm_options(spec: Spec, placement: Placement) -> dict[str, Any]:
    """What the rest of the config implies for vLLM. `inference.vllm` has the last word."""
    assert spec.inference is not None
    options: dict[str, Any] = {"max_model_len": spec.seq_len, "seed": spec.seed}
    if spec.orchestrator and not spec.replays:  # with no orchestrator, its clients decide whether they want masks
        options["return_sampling_mask"] = False
    if spec.takes_turns:
        options["enable_sleep_mode"] = True
    concurrency = ConcurrencyConfig(**spec.settings.get("orchestrator", {}).get("concurrency", {}))
    is_sized = spec.inference.kv_cache_bytes or CACHE_SIZES & spec.inference.vllm.keys()
    if concurrency.keeps_kv_cache and any(placement.server_gpus) and not is_sized:
        options["gpu_memory_utilization"] = UPDATING_GPU_FRACTION
    if spec.weight_broadcast.type == "nccl":
        options["weight_transfer_config"] = {"backend": "nccl"}
    return options | placement.vllm_options(placement.tensor_parallel(spec)) | spec.inference.vllm


def _token(spec: Spec) -> dict[str, str]:
    """The servers' token, if the user has set none. It is passed on in the environment, and never written down."""
    if spec.orchestrator is None or os.environ.get(TOKEN_VARIABLE):
        return {}
    if spec.orchestrator.client.base_url or "orchestrator" in spec.deployment.remote:
        raise UserError(f"Set {TOKEN_VARIABLE} to the same secret here and wherever the other processes start.")
    return {TOKEN_VARIABLE: secrets.token_urlsafe(32)}


def _addresses(spec: Spec, nodes: Nodes) -> list[ServerAddress]:
    if spec.inference is None:
        return []
    host, first, servers = spec.inference.host, spec.inference.port, range(spec.num_servers)
    if nodes.infer:
        return [ServerAddress("0.0.0.0", (first or DEFAULT_PORT) + at, node) for node in nodes.infer for at in servers]
    name = socket.gethostname() if "orchestrator" in spec.deployment.remote else LOOPBACK
    if first:
        return [ServerAddress(host, usable_port(host, first + index), own_name=name) for index in servers]
    holders = [hold_port(host) for _ in servers]
    return [ServerAddress(host, holder.getsockname()[1], own_name=name, holder=holder) for holder in holders]
